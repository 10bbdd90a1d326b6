"""`LongStrawTrainer`: from settings to a finished run folder."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.admission import attach
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.prepare import prepare_model, unrounded_weights
from longstraw.models.saving import Saver
from longstraw.objectives.policy import Policy
from longstraw.rewards.loading import RewardFunction
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.description import describe
from longstraw.train.fitting import fit_job, memory_warnings, refit, require_room
from longstraw.train.guard import Guard
from longstraw.train.inputs import Inputs, check_inputs
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from longstraw.train.provenance import provenance
from longstraw.train.run_folder import RunFolder
from longstraw.train.terminal import Terminal


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    config: LongStrawConfig  # every setting as resolved
    reward_before: float | None  # on `eval_data`, if there is any
    reward_after: float | None


class LongStrawTrainer:
    """Trains `model`, or the model that `config.model_name` names.

    A model that is passed in is trained in place, and gets a LoRA adapter unless it has one or `lora_rank`
    is 0. `reward_funcs` takes functions in TRL's calling convention, and anything the setting `reward` takes.
    """

    def __init__(
        self,
        config: LongStrawConfig | None = None,
        reward_funcs: str | RewardFunction | Sequence[str | RewardFunction] | None = None,
        model: Any = None,
        tokenizer: Any = None,
    ) -> None:
        if not isinstance(config, LongStrawConfig | None):
            raise UserError(f"config must be a LongStrawConfig, not a {type(config).__name__}.")
        self.config = config or LongStrawConfig()
        if isinstance(model, str | os.PathLike):
            self.config, model = self.config.updated({"model_name": model}), None
        if isinstance(reward_funcs, str) or not isinstance(reward_funcs, Sequence):
            reward_funcs = [] if reward_funcs is None else [reward_funcs]
        self.reward_funcs = list(reward_funcs)
        self.model = model
        self.tokenizer = tokenizer
        self._model_name: str | None = None
        self._saver = Saver()
        self._unrounded: dict[str, Tensor] = {}  # the fp32 values of trained 16-bit weights, between runs

    def train(self, train_data: str | os.PathLike[str] | None = None, **settings: Any) -> TrainResult:
        """One run, in its own folder. Any setting may be overridden for it.

        A second call goes on from the weights that the first one left, with a new optimizer.
        """
        config = self.config.updated(settings if train_data is None else {**settings, "train_data": train_data})
        if self.model is not None and self._model_name not in (None, config.model_name):
            raise UserError(f"This trainer holds {self._model_name}. Make a new trainer for {config.model_name}.")
        terminal = Terminal()
        set_seed(config.seed)
        bound_kernel_caches()
        earlier_peak = peak_bytes(HOST)
        inputs = check_inputs(config, self.reward_funcs, self.model, self.tokenizer, terminal)
        fit = fit_job(inputs.config, inputs.source, self.model, inputs.longest_prompt)
        require_room(fit)
        for warning in memory_warnings(fit):
            terminal.warn(warning)
        with explaining_memory("Use LoRA, or set quantization to nf4."):
            resolved = self._prepare(inputs)
            fit = refit(fit, attach(self.model).plan)  # a refusal comes before there is a run folder
            resolved = resolved.updated(fit.sizes.settings)
            self._model_name, terminal.device = config.model_name, self.model.device
            with (
                closing(inputs.scorer),
                closing(Optimizer(self.model, resolved, self._unrounded)) as optimizer,
                RunFolder(resolved, provenance(self.model)) as folder,
            ):
                terminal.show_settings(describe(folder.config, self.model, inputs, fit))
                guard = Guard(terminal, fit, self.model.device, earlier_peak)
                policy = Policy(self.model, self.tokenizer, folder.config, guard, fit.sizes)
                before, after = Loop(policy, inputs, optimizer, folder, self._saver, terminal, guard).run()
        return TrainResult(
            folder.path, folder.config, before.reward if before else None, after.reward if after else None
        )

    def _prepare(self, inputs: Inputs) -> LongStrawConfig:
        """Get the model, and return the settings with all that it decides filled in."""
        loads = self.model is None
        self.model, resolved = prepare_model(inputs.config, inputs.source, self.model)
        self.tokenizer = inputs.tokenizer
        self._saver = self._saver.after_loading(inputs.source)
        if loads:
            self._unrounded = unrounded_weights(inputs.source, self.model)
        return resolved
