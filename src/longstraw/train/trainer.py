"""`LongStrawTrainer`: from settings to a finished run folder."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.engine.admission import attach
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.prepare import prepare_model, unrounded_weights
from longstraw.models.saving import Saver, save_base
from longstraw.objectives.policy import Policy
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.fitting import fit_job, memory_warnings, refit, require_room
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.description import describe
from longstraw.train.inputs import Inputs, check_inputs, check_settings
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from longstraw.train.provenance import provenance
from longstraw.train.run_folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    config: LongStrawConfig  # every setting as resolved
    reward_before: float | None  # the mean over the sets that are scored, if there are any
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
        self._init_from: str | None = None
        self._saver = Saver()
        self._unrounded: dict[str, Tensor] = {}  # the fp32 values of trained 16-bit weights, between runs

    def train(self, train_data: Any = None, **settings: Any) -> TrainResult:
        """One run, in its own folder. Any setting may be overridden for it.

        `train_data` and `eval_data` may also be a `datasets.Dataset` or a list of dicts.
        A second call goes on from the weights that the first one left, with a new optimizer.
        """
        settings = settings if train_data is None else {**settings, "train_data": train_data}
        given = {name: settings[name] for name in ("train_data", "eval_data") if _is_rows(settings.get(name))}
        config = self.config.updated({**settings, **dict.fromkeys(given, FROM_PYTHON)})
        if self.model is not None and config.init_from and config.init_from != self._init_from:
            raise UserError("init_from is set, but the model is loaded already. Give model_name in place of the model.")
        if self.model is not None and self._model_name not in (None, config.model_name):
            raise UserError(f"This trainer holds {self._model_name}. Make a new trainer for {config.model_name}.")
        terminal = Terminal()
        set_seed(config.seed)
        bound_kernel_caches()
        earlier_peak = peak_bytes(HOST)
        check_settings(config)
        inputs = check_inputs(config, self.reward_funcs, self.model, self.tokenizer, terminal, given)
        inputs.require_room()
        fit = fit_job(
            inputs.config, inputs.source, self.model, inputs.tokenized.longest_prompt, True, inputs.recurring_tokens
        )
        require_room(fit)
        for warning in memory_warnings(fit):
            terminal.warn(warning)
        record = {"reward_was_unset": inputs.data.reward_was_unset, "model_was_loaded": self.model is not None}
        with explaining_memory("Use LoRA, or set quantization to nf4."):
            resolved = self._prepare(inputs, terminal)
            fit = refit(fit, attach(self.model).plan)  # a refusal comes before there is a run folder
            # Kept graphs take whatever is left and change no bit of the result, so a rerun finds its own number.
            resolved = resolved.updated({**fit.sizes.settings, "kept_tokens": config.kept_tokens})
            self._model_name, self._init_from, terminal.device = config.model_name, config.init_from, self.model.device
            with (
                closing(inputs.data.scorer),
                closing(Optimizer(self.model, resolved, self._unrounded)) as optimizer,
                RunFolder(resolved, {**provenance(self.model), **record}) as folder,
            ):
                terminal.show_settings(describe(folder.config, self.model, inputs, fit))
                if inputs.source.foreign and isinstance(self.model, PeftModel):
                    base = folder.save_model("base", lambda path: save_base(path, self.model))
                    self.model.active_peft_config.base_model_name_or_path = str(base)
                guard = Guard(terminal, fit, self.model.device, earlier_peak)
                policy = Policy(self.model, self.tokenizer, folder.config, guard, fit.sizes)
                before, after = Loop(policy, inputs, optimizer, folder, self._saver, terminal, guard).run()
        return TrainResult(folder.path, folder.config, before, after)

    def _prepare(self, inputs: Inputs, terminal: Terminal) -> LongStrawConfig:
        """Get the model, and return the settings with all that it decides filled in."""
        loads = self.model is None
        self.model, resolved = prepare_model(inputs.config, inputs.source, self.model, terminal.say)
        self.tokenizer = inputs.tokenizer
        self._saver = self._saver.after_loading(inputs.source)
        if loads:
            self._unrounded = unrounded_weights(inputs.config, inputs.source, self.model)
        return resolved


def _is_rows(data: Any) -> bool:
    """As against one location, or several."""
    is_location = isinstance(data, str | os.PathLike | None)
    return not (is_location or (isinstance(data, list | tuple) and all(isinstance(d, str | os.PathLike) for d in data)))
