"""`LongStrawTrainer`: from settings to a finished run folder."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import set_seed

from longstraw.budget.guard import Guard
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.load.locating import KEPT_BASE
from longstraw.models.save.saving import SavesModel, save_base
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs, UserInputs, with_num_steps
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.parallel.shards import is_shard
from longstraw.plan.budget import Sizing
from longstraw.records.launcher import Launcher, is_restart
from longstraw.records.log import has_supervisor
from longstraw.rewards.conventions import RewardFunction
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.logging.diagnosis import debugging
from longstraw.train.optimizer import Optimizer
from longstraw.train.run_folder import RunFolder
from longstraw.train.setup.assembly import assembled
from longstraw.train.setup.checks import check_settings
from longstraw.train.setup.description import describe, tell_of_resuming
from longstraw.train.setup.identity import Identity, identity_of_inputs
from longstraw.train.setup.model_setup import LESS_MEMORY, LoadedModel
from longstraw.train.setup.provenance import provenance
from longstraw.train.setup.resuming import PreviousRun
from longstraw.train.stopping import Stopper
from longstraw.train.workers import worker
from longstraw.train.workers.handover import export_model, given_settings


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
        self._held = LoadedModel(model, {})
        self.tokenizer = tokenizer
        self._loaded_by = LongStrawConfig()  # the settings that were asked for in the last run
        self._saver: SavesModel | None = None
        self._sharded_run: Path | None = None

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
        if self._sharded_run and not config.resume:
            raise UserError(f"No rank holds the trained model. Give {self._sharded_run} as a new trainer's model_name.")
        terminal, started, launcher = Terminal(), time.time(), Launcher.find()
        config = launcher.settled(config) if launcher else config
        with (
            Stopper() as stopper,
            debugging(terminal.warn) if config.debug else nullcontext(),
            Rendezvous(config, stopper) as rendezvous,
            ExitStack() as last,
        ):
            last.callback(self._drop_sharded_model)
            if not rendezvous.world.is_rank0:
                folder, settings, *scores = worker.follow(rendezvous.world, self._held, stopper)
                result = TrainResult(Path(folder), LongStrawConfig(**settings), *scores)
                self._loaded_by = config
            else:
                config = config.updated({"resume": True}) if is_restart(config, rendezvous.launchers) else config
                with RunFolder(config, started) as run_folder:
                    result = self._lead(config, given, run_folder, terminal, stopper, rendezvous)
                scores = list(vars(result).values())[2:]
                with rendezvous.world.command("finish", str(result.output_dir), given_settings(result.config), *scores):
                    pass
            self._sharded_run = result.output_dir if rendezvous.world.layout.divides_weights else None
        return result

    def _lead(
        self,
        asked: LongStrawConfig,
        given: dict[str, Any],
        folder: RunFolder,
        terminal: Terminal,
        stopper: Stopper,
        rendezvous: Rendezvous,
    ) -> TrainResult:
        earlier, earlier_peak, was_loaded = folder.earlier, peak_bytes(HOST), self.model is not None
        config = earlier.completed(asked, bool(self.reward_funcs)) if earlier else asked
        terminal.on_progress = [stopper.check, lambda: rendezvous.world.note_progress()]
        set_seed(config.seed)
        bound_kernel_caches()
        check_settings(config)
        user_inputs = UserInputs(self.reward_funcs, self.model, self.tokenizer, given)
        inputs = config.objective_spec.inputs_class.read(config, user_inputs, terminal)
        with explaining_memory(LESS_MEMORY), closing(inputs):
            inputs.require_room()
            identity = identity_of_inputs(inputs)
            if earlier:
                earlier.is_continued_by(identity, inputs)  # most differences show before the weights load
            # A refusal comes before there is a run folder.
            sizing = self._size(inputs, earlier, terminal)
            resolved, sizing, of_weights = self._load(inputs, sizing, rendezvous, terminal)
            # Kept graphs take whatever is left and change no bit of the result, so a rerun finds its own number.
            resolved = resolved.updated({**sizing.sizes.settings, "kept_tokens": config.kept_tokens})
            resolved = with_num_steps(resolved, len(inputs.train), terminal)
            self._loaded_by, terminal.device = asked, self.model.device
            self._saver = inputs.model_spec.saver(self._saver)
            ends = inputs.model_spec.end_tokens(self.model, self.tokenizer)
            identity |= {"settings": resolved.model_dump(mode="json"), "end_tokens": list(ends), **of_weights}
            continues = earlier is not None and earlier.is_continued_by(identity, inputs, was_loaded)
            facts = {**inputs.facts, "model_was_loaded": was_loaded, "launchers": rendezvous.launchers}
            with (
                closing(
                    Optimizer(self.model, resolved.optimizer, self._held.master_weights, rendezvous.world.world_group)
                ) as optimizer,
                folder.opened(resolved, identity, {**provenance(self.model), **facts}, continues) as resolved,
            ):
                stopper.before_exit = folder.note_abrupt_end
                terminal.copy_to((lambda message: None) if has_supervisor() else folder.log.write)
                terminal.show_settings(describe(resolved, self.model, inputs, sizing))
                if earlier:
                    tell_of_resuming(earlier, resolved, continues, terminal)
                if inputs.model_spec.needs_base(self.model):
                    self._keep_base(folder)
                guard = Guard(terminal, sizing, self.model.device, earlier_peak)
                context = RunContext(self.model, self.tokenizer, resolved, guard, sizing.sizes, rendezvous.world, ends)
                parts = (inputs, optimizer, self._saver, folder, terminal, stopper)
                with assembled(context, guard, sizing, *parts) as loop:
                    loop.run(earlier.progress if earlier else None)
        steps = (0, resolved.num_steps or 0)
        return TrainResult(
            folder.path, resolved, *(loop.held_out.mean(s, m) for m in ("reward", "loss") for s in steps)
        )

    def _size(self, inputs: Inputs, earlier: PreviousRun | None, terminal: Terminal) -> Sizing:
        model_spec, sizes = inputs.model_spec, earlier.sizes(inputs.config) if earlier else {}
        sizing = model_spec.size(inputs.config.updated(sizes), self.model, inputs.workload)
        if sizes and not model_spec.fits(sizing):
            terminal.warn("The run's sizes do not fit here, so they are chosen anew. That changes it by rounding.")
            sizing = model_spec.size(inputs.config.updated(dict.fromkeys(sizes, "auto")), self.model, inputs.workload)
        model_spec.require_room(sizing, terminal.warn)
        return sizing

    def _keep_base(self, folder: RunFolder) -> None:
        if not (folder.path / KEPT_BASE).exists():
            folder.publish(KEPT_BASE, lambda path: save_base(path, self.model))
        self.model.active_peft_config.base_model_name_or_path = str(folder.path / KEPT_BASE)

    def _load(
        self, inputs: Inputs, sizing: Sizing, rendezvous: Rendezvous, terminal: Terminal
    ) -> tuple[LongStrawConfig, Sizing, Identity]:
        """Start any other ranks, and get the model on all."""
        config, model_spec, workload = sizing.config, inputs.model_spec, inputs.workload
        has_started = rendezvous.start_workers(config, worker.__name__)
        world = rendezvous.world
        with (
            export_model(self.model if has_started else None, config) as loan,
            world.command("load", given_settings(config), loan, vars(workload), is_timed=False),
        ):
            config, sizing, identity = self._held.ready(config, model_spec, sizing, world, terminal.say)
            self.tokenizer, longest = inputs.tokenizer, inputs.longest_example
            config, sizing = self._held.probe(config, model_spec, sizing, workload, world, self.tokenizer, longest)
        if config.replay_batch_size not in ("auto", rows := sizing.sizes.replay_batch_size):
            terminal.warn(f"replay_batch_size is {rows:,}, as {config.replay_batch_size:,} rows do not fit here.")
        return config, sizing, identity

    def _drop_sharded_model(self) -> None:
        if self.model is not None and any(map(is_shard, self.model.parameters())):
            self._held = LoadedModel(None, {})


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
