"""`LongStrawTrainer`: from settings to a finished run folder."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.locating import KEPT_BASE
from longstraw.models.saving import SavesModel, save_base
from longstraw.objectives.policy import Policy
from longstraw.parallel.crew import Crew
from longstraw.parallel.shards import is_shard
from longstraw.plan.budget import Sizing
from longstraw.records.launcher import Launcher, is_restart
from longstraw.records.log import is_supervised
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train import follower
from longstraw.train.assembly import assembled
from longstraw.train.description import describe, tell_of_resuming
from longstraw.train.diagnosis import debugging
from longstraw.train.handover import given_settings, lending
from longstraw.train.identity import Identity, identity_of_inputs
from longstraw.train.inputs import Given, Inputs, check_inputs, check_settings, with_num_steps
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
    loss_before: float | None = None  # the same for the other objectives
    loss_after: float | None = None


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
        self._loaded_by = LongStrawConfig()  # the settings that were asked for in the last run
        self._saver: SavesModel | None = None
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
        if self.model is not None:
            _require_same_start(self._loaded_by, config)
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
                folder, settings, *scores = follower.follow(crew.world, self._held, stopper)
                result = TrainResult(Path(folder), LongStrawConfig(**settings), *scores)
                self._loaded_by = config
            else:
                config = config.updated({"resume": True}) if is_restart(config, crew.launchers) else config
                with RunFolder(config, started) as run_folder:
                    result = self._lead(config, given, run_folder, terminal, stopper, crew)
                scores = list(vars(result).values())[2:]
                with crew.world.order("finish", str(result.output_dir), given_settings(result.config), *scores):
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
        inputs = check_inputs(config, Given(self.reward_funcs, self.model, self.tokenizer, given), terminal)
        with explaining_memory(LESS_MEMORY), closing(inputs):
            inputs.require_room()
            identity = identity_of_inputs(inputs.config, inputs)
            if earlier:
                earlier.is_continued_by(identity, inputs)  # most differences show before the weights load
            # A refusal comes before there is a run folder.
            sizing = self._size(inputs, earlier, terminal)
            resolved, sizing, of_weights = self._load(inputs, sizing, crew, terminal, stopper)
            # Kept graphs take whatever is left and change no bit of the result, so a rerun finds its own number.
            resolved = resolved.updated({**sizing.sizes.settings, "kept_tokens": config.kept_tokens})
            resolved = with_num_steps(resolved, len(inputs.train), terminal)
            self._loaded_by, terminal.device = asked, self.model.device
            self._saver, ends = inputs.blueprint.saver(self._saver), inputs.blueprint.ends(self.model, self.tokenizer)
            identity |= {"settings": resolved.model_dump(mode="json"), "end_tokens": list(ends), **of_weights}
            continues = earlier is not None and earlier.is_continued_by(identity, inputs, was_loaded)
            facts = {**inputs.facts, "model_was_loaded": was_loaded, "launchers": crew.launchers}
            with (
                closing(Optimizer(self.model, resolved, self._held.unrounded, crew.world.everyone)) as optimizer,
                folder.opened(resolved, identity, {**provenance(self.model), **facts}, continues) as resolved,
            ):
                stopper.last_words = crew.last_words = folder.note_abrupt_end
                terminal.copy_to((lambda message: None) if is_supervised() else folder.log.write)
                terminal.show_settings(describe(resolved, self.model, inputs, sizing))
                if earlier:
                    tell_of_resuming(earlier, resolved, continues, terminal)
                if inputs.blueprint.needs_base(self.model):
                    self._keep_base(folder)
                guard = Guard(terminal, sizing, self.model.device, earlier_peak)
                policy = Policy(self.model, self.tokenizer, resolved, guard, sizing.sizes, crew.world, ends)
                parts = (inputs, optimizer, self._saver, folder, terminal, stopper)
                with assembled(policy, guard, sizing, *parts) as loop:
                    loop.run(earlier.progress if earlier else None)
        steps = (0, resolved.num_steps or 0)
        return TrainResult(
            folder.path, resolved, *(loop.held_out.mean(s, m) for m in ("reward", "loss") for s in steps)
        )

    def _size(self, inputs: Inputs, earlier: Earlier | None, terminal: Terminal) -> Sizing:
        blueprint, sizes = inputs.blueprint, earlier.sizes(inputs.config) if earlier else {}
        sizing = blueprint.size(inputs.config.updated(sizes), self.model, inputs.demand)
        if sizes and not blueprint.fits(sizing):
            terminal.warn("The run's sizes do not fit here, so they are chosen anew. That changes it by rounding.")
            sizing = blueprint.size(inputs.config.updated(dict.fromkeys(sizes, "auto")), self.model, inputs.demand)
        blueprint.require_room(sizing, terminal.warn)
        return sizing

    def _keep_base(self, folder: RunFolder) -> None:
        if not (folder.path / KEPT_BASE).exists():
            folder.publish(KEPT_BASE, lambda path: save_base(path, self.model))
        self.model.active_peft_config.base_model_name_or_path = str(folder.path / KEPT_BASE)

    def _load(
        self, inputs: Inputs, sizing: Sizing, crew: Crew, terminal: Terminal, stopper: Stopper
    ) -> tuple[LongStrawConfig, Sizing, Identity]:
        """Start any other ranks, and get the model on all."""
        config, blueprint, demand = sizing.config, inputs.blueprint, inputs.demand
        has_started = crew.start(config, follower.__name__)
        if watch := (world := crew.world).watch:
            watch.on_signal, watch.interrupt = stopper.ask, stopper.interrupt
        with (
            lending(self.model if has_started else None, config) as loan,
            world.order("load", given_settings(config), loan, vars(demand), is_timed=False),
        ):
            config, sizing, identity = self._held.ready(config, blueprint, sizing, world, terminal.say)
            self.tokenizer, longest = inputs.tokenizer, inputs.longest_example
            config, sizing = self._held.probe(config, blueprint, sizing, demand, world, self.tokenizer, longest)
        if config.replay_batch_size not in ("auto", rows := sizing.sizes.replay_batch_size):
            terminal.warn(f"replay_batch_size is {rows:,}, as {config.replay_batch_size:,} rows do not fit here.")
        return config, sizing, identity

    def _drop_spread_model(self) -> None:
        if self.model is not None and any(map(is_shard, self.model.parameters())):
            self._held = Held(None, {})


def _require_same_start(was: LongStrawConfig, now: LongStrawConfig) -> None:
    """For a model that is loaded already."""
    for name in ("init_from", "init", "config_overrides"):
        if getattr(now, name) not in (getattr(was, name), LongStrawConfig.model_fields[name].default):
            raise UserError(f"{name} is set, but the model is loaded already. Give model_name in place of the model.")
    if was.model_name not in (None, now.model_name):
        raise UserError(f"This trainer holds {was.model_name}. Make a new trainer for {now.model_name}.")


def _is_rows(data: Any) -> bool:
    """As against one location, or several."""
    is_location = isinstance(data, str | os.PathLike | None)
    return not (is_location or (isinstance(data, list | tuple) and all(isinstance(d, str | os.PathLike) for d in data)))
