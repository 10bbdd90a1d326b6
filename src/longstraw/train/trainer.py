"""`LongStrawTrainer`: from settings to a finished run folder."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.engine.sampling import end_tokens
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.locating import KEPT_BASE
from longstraw.models.saving import Saver, save_base
from longstraw.objectives.policy import Policy
from longstraw.parallel.crew import Crew
from longstraw.parallel.shards import is_shard
from longstraw.plan.budget import Fit
from longstraw.records.launcher import Launcher, is_restart
from longstraw.records.log import is_supervised
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.fitting import fit_job, memory_warnings, require_room
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train import follower
from longstraw.train.assembly import assembled
from longstraw.train.description import describe, tell_of_resuming
from longstraw.train.diagnosis import debugging
from longstraw.train.handover import given_settings, lending
from longstraw.train.identity import Identity, identity_of_inputs
from longstraw.train.inputs import Inputs, check_inputs, check_settings
from longstraw.train.optimizer import Optimizer
from longstraw.train.provenance import provenance
from longstraw.train.readying import LESS_MEMORY, Held
from longstraw.train.resuming import Earlier
from longstraw.train.run_folder import RunFolder
from longstraw.train.stopping import Stopper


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
        self._held = Held(model, {})
        self.tokenizer = tokenizer
        self._model_name: str | None = None
        self._init_from: str | None = None
        self._saver = Saver()
        self._spread_run: Path | None = None

    @property
    def model(self) -> Any:
        """None after a run that spread its weights, which no one rank holds."""
        return self._held.model

    @model.setter
    def model(self, model: Any) -> None:
        self._held.model = model

    def train(self, train_data: Any = None, **settings: Any) -> TrainResult:
        """One run, in its own folder. Any setting may be overridden for it.

        `train_data` and `eval_data` may also be a `datasets.Dataset` or a list of dicts.
        A second call goes on from the weights that the first one left, with a new optimizer, unless it resumes.
        """
        settings = settings if train_data is None else {**settings, "train_data": train_data}
        given = {name: settings[name] for name in ("train_data", "eval_data") if _is_rows(settings.get(name))}
        config = self.config.updated({**settings, **dict.fromkeys(given, FROM_PYTHON)})
        if self.model is not None and config.init_from and config.init_from != self._init_from:
            raise UserError("init_from is set, but the model is loaded already. Give model_name in place of the model.")
        if self.model is not None and self._model_name not in (None, config.model_name):
            raise UserError(f"This trainer holds {self._model_name}. Make a new trainer for {config.model_name}.")
        if self._spread_run and not config.resume:
            raise UserError(f"No rank holds the trained model. Give {self._spread_run} as a new trainer's model_name.")
        terminal, started, launcher = Terminal(), time.time(), Launcher.find()
        config = launcher.settled(config) if launcher else config
        with (
            Stopper() as stopper,
            debugging(terminal.warn) if config.debug else nullcontext(),
            Crew(config) as crew,
            ExitStack() as last,
        ):
            last.callback(self._drop_spread_model)
            if not crew.world.is_leader:
                folder, settings, *rewards = follower.follow(crew.world, self._held, stopper)
                result = TrainResult(Path(folder), LongStrawConfig(**settings), *rewards)
            else:
                config = config.updated({"resume": True}) if is_restart(config, crew.launchers) else config
                with RunFolder(config, started) as run_folder:
                    result = self._lead(config, given, run_folder, terminal, stopper, crew)
                rewards = [result.reward_before, result.reward_after]
                with crew.world.order("finish", str(result.output_dir), given_settings(result.config), *rewards):
                    pass
            self._spread_run = result.output_dir if crew.world.layout.spreads_weights else None
        return result

    def _lead(
        self,
        asked: LongStrawConfig,
        given: dict[str, Any],
        folder: RunFolder,
        terminal: Terminal,
        stopper: Stopper,
        crew: Crew,
    ) -> TrainResult:
        earlier, earlier_peak, was_loaded = folder.earlier, peak_bytes(HOST), self.model is not None
        config = earlier.completed(asked, bool(self.reward_funcs)) if earlier else asked
        terminal.on_progress = [stopper.check, lambda: crew.world.note_progress()]
        set_seed(config.seed)
        bound_kernel_caches()
        check_settings(config)
        inputs = check_inputs(config, self.reward_funcs, self.model, self.tokenizer, terminal, given)
        inputs.require_room()
        identity = identity_of_inputs(inputs.config, inputs)
        if earlier:
            earlier.is_continued_by(identity, inputs)  # most differences show before the weights load
        fit = self._fit(inputs, earlier, terminal)
        with explaining_memory(LESS_MEMORY), closing(inputs.data.scorer):
            # A refusal comes before there is a run folder.
            resolved, fit, of_weights = self._load(inputs, fit, crew, terminal, stopper)
            # Kept graphs take whatever is left and change no bit of the result, so a rerun finds its own number.
            resolved = resolved.updated({**fit.sizes.settings, "kept_tokens": config.kept_tokens})
            self._model_name, self._init_from, terminal.device = asked.model_name, asked.init_from, self.model.device
            ends = list(end_tokens(self.model, self.tokenizer))
            identity |= {"settings": resolved.model_dump(mode="json"), "end_tokens": ends, **of_weights}
            continues = earlier is not None and earlier.is_continued_by(identity, inputs, was_loaded)
            facts = {"reward_was_unset": inputs.data.reward_was_unset, "model_was_loaded": was_loaded}
            record = {**provenance(self.model), **facts, "launchers": crew.launchers}
            with (
                closing(Optimizer(self.model, resolved, self._held.unrounded, crew.world.everyone)) as optimizer,
                folder.opened(resolved, identity, record, continues) as resolved,
            ):
                stopper.last_words = crew.last_words = folder.note_abrupt_end
                terminal.copy_to((lambda message: None) if is_supervised() else folder.log.write)
                terminal.show_settings(describe(resolved, self.model, inputs, fit))
                if earlier:
                    tell_of_resuming(earlier, resolved, continues, terminal)
                self._keep_base(inputs, folder)
                guard = Guard(terminal, fit, self.model.device, earlier_peak)
                policy = Policy(self.model, self.tokenizer, resolved, guard, fit.sizes, crew.world)
                with assembled(policy, guard, fit, inputs, optimizer, self._saver, folder, terminal, stopper) as loop:
                    loop.run(earlier.progress if earlier else None)
        rewards = (loop.held_out.reward(step) for step in (0, resolved.num_steps or 0))
        return TrainResult(folder.path, resolved, *rewards)

    def _fit(self, inputs: Inputs, earlier: Earlier | None, terminal: Terminal) -> Fit:
        def fit_of(config: LongStrawConfig) -> Fit:
            longest = inputs.tokenized.longest_prompt
            return fit_job(config, inputs.source, self.model, longest, True, inputs.recurring_tokens)

        sizes = earlier.sizes(inputs.config) if earlier else {}
        fit = fit_of(inputs.config.updated(sizes))
        if sizes and fit.excess_bytes:
            terminal.warn("The run's sizes do not fit here, so they are chosen anew. That changes it by rounding.")
            fit = fit_of(inputs.config.updated(dict.fromkeys(sizes, "auto")))
        require_room(fit)
        for warning in memory_warnings(fit):
            terminal.warn(warning)
        return fit

    def _keep_base(self, inputs: Inputs, folder: RunFolder) -> None:
        if inputs.source.foreign and isinstance(self.model, PeftModel):
            if not (folder.path / KEPT_BASE).exists():
                folder.publish(KEPT_BASE, lambda path: save_base(path, self.model))
            self.model.active_peft_config.base_model_name_or_path = str(folder.path / KEPT_BASE)

    def _load(
        self, inputs: Inputs, fit: Fit, crew: Crew, terminal: Terminal, stopper: Stopper
    ) -> tuple[LongStrawConfig, Fit, Identity]:
        """Start any other ranks, and get the model on all."""
        config = inputs.config
        has_started = crew.start(config, follower.__name__)
        if watch := crew.world.watch:
            watch.on_signal, watch.interrupt = stopper.ask, stopper.interrupt
        with (
            lending(self.model if has_started else None, config) as loan,
            crew.world.order("load", given_settings(config), loan, fit.job.prompt_tokens, is_timed=False),
        ):
            found = self._held.ready(config, inputs.source, fit, crew.world, terminal.say)
        self.tokenizer, self._saver = inputs.tokenizer, self._saver.after_loading(inputs.source)
        return found

    def _drop_spread_model(self) -> None:
        if self.model is not None and any(map(is_shard, self.model.parameters())):
            self._held = Held(None, {})


def _is_rows(data: Any) -> bool:
    """As against one location, or several."""
    is_location = isinstance(data, str | os.PathLike | None)
    return not (is_location or (isinstance(data, list | tuple) and all(isinstance(d, str | os.PathLike) for d in data)))
