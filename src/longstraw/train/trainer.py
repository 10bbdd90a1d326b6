"""`LongStrawTrainer`, which takes a run from its settings to a finished run folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from longstraw.agents.loading import split_harness, with_implied_rows
from longstraw.config.settings import LongStrawConfig, config_or_default
from longstraw.errors import UserError
from longstraw.models.devices import explaining_memory
from longstraw.models.targets import peft_fields
from longstraw.monitor.streams import dropping_unread_output
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import UserInputs, split_datasets, with_num_steps
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.records.launcher import Launcher, is_restart
from longstraw.rewards.conventions import RewardFunction
from longstraw.train.callbacks import Callbacks
from longstraw.train.checkpoint.rewind import warn_of_changed_rewards
from longstraw.train.logging.diagnosis import debugging
from longstraw.train.logging.run_record import RunRecord
from longstraw.train.result import TrainResult, result_as_message
from longstraw.train.run_folder import RunFolder
from longstraw.train.setup.assembly import build_loop
from longstraw.train.setup.checks import check_settings, warn_of_dropout
from longstraw.train.setup.description import announce_resume, describe_run
from longstraw.train.setup.identity import digests_for_snapshots, identity_of_inputs
from longstraw.train.setup.loading import choose_sizes, keep_base_model, load_on_all_ranks
from longstraw.train.setup.model_setup import LoadedModel
from longstraw.train.setup.provenance import provenance
from longstraw.train.setup.rank import OUT_OF_MEMORY_ADVICE, RankSetup
from longstraw.train.stopping import Stopper
from longstraw.train.workers.handover import RunSpec
from longstraw.train.workers.worker import run_worker


class LongStrawTrainer:
    """Trains `model`, or the model that `config.model_name` names.

    A model that is passed in is trained in place, and gets a LoRA adapter unless it has one or `lora_rank`
    is 0. `reward_funcs` takes functions in TRL's calling convention, sequence-classification models, whose
    tokenizers `reward_processing_classes` may list, and anything the setting `reward` takes.
    `tools`, `environment_factory` and `rollout_func` are as in TRL, and `agent` runs an episode against an endpoint.
    `callbacks` are transformers' `TrainerCallback`s, and `peft_config` is the PEFT config of the new adapter.
    """

    def __init__(
        self,
        config: LongStrawConfig | None = None,
        reward_funcs: str | RewardFunction | Sequence[str | RewardFunction] | None = None,
        model: Any = None,
        tokenizer: Any = None,
        *,
        tools: Sequence[str | Callable[..., Any]] | None = None,
        environment_factory: Any = None,
        rollout_func: str | Callable[..., Any] | None = None,
        agent: str | Callable[..., Any] | None = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | Callbacks | None = None,
        peft_config: Any = None,
    ) -> None:
        self.config = config_or_default(config)
        arguments = {
            "tools": tools,
            "environment_factory": environment_factory,
            "rollout_func": rollout_func,
            "agent": agent,
        }
        settings, self._harness = split_harness({name: value for name, value in arguments.items() if value})
        if peft_config is not None:
            settings["peft_config"] = peft_fields(peft_config)
        if settings:
            self.config = self.config.updated(settings)
        if isinstance(model, str | os.PathLike):
            self.config = self.config.updated({"model_name": model})
            model = None
        if reward_funcs is None:
            reward_funcs = []
        elif isinstance(reward_funcs, str) or not isinstance(reward_funcs, Sequence):
            reward_funcs = [reward_funcs]
        self.reward_funcs = list(reward_funcs)
        self._reward_tokenizers = reward_processing_classes
        if not isinstance(reward_processing_classes, list | tuple):
            self._reward_tokenizers = [] if reward_processing_classes is None else [reward_processing_classes]
        self._callbacks = callbacks if isinstance(callbacks, Callbacks) else Callbacks(callbacks or ())
        self._loaded = LoadedModel(model, tokenizer)
        self._sharded_run: Path | None = None  # the folder of the last run, if that run sharded its weights

    @property
    def model(self) -> Any:
        """The model. It is None after a run that sharded its weights, because no one rank holds them all."""
        return self._loaded.model

    @model.setter
    def model(self, model: Any) -> None:
        self._loaded.model = model

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that was passed in, or the one that a run has loaded."""
        return self._loaded.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._loaded.tokenizer = tokenizer

    @property
    def state(self) -> Any:
        """The `transformers.TrainerState` of the present or the last run, with its `log_history`. Rank 0 keeps it."""
        return self._callbacks.state

    def user_inputs(self, datasets: Mapping[str, Any], harness: Mapping[str, Any] | None = None) -> UserInputs:
        """Return all that was passed in Python, with one run's own data sets and harness."""
        harness = {**self._harness, **(harness or {})}
        return UserInputs(self.reward_funcs, self.model, self.tokenizer, datasets, harness, self._reward_tokenizers)

    def train(self, train_data: Any = None, **settings: Any) -> TrainResult:
        """Do one run, in a folder of its own. Any setting may be overridden for it.

        `train_data` and `eval_data` may also be a `datasets.Dataset` or a list of dicts. For grpo, `train_data` may
        be a list of data sets, or a stream: an iterable of dicts, or a function that returns one.
        A second call goes on from the weights that the first one left, with a new optimizer, unless it resumes.
        """
        if train_data is not None:
            settings["train_data"] = train_data
        settings, harness = split_harness(settings)
        settings, datasets = split_datasets(settings)
        config = self._config_for_run(settings)

        record = RunRecord()
        stopper = Stopper(before_exit=record.note_abrupt_end)
        rendezvous = Rendezvous(config.parallel, stopper)

        def on_progress() -> None:
            stopper.check()
            rendezvous.world.note_progress()

        terminal = Terminal(on_message=record.log, on_progress=on_progress)

        with ExitStack() as stack:
            stack.enter_context(dropping_unread_output())
            stack.enter_context(stopper)
            if config.debug:
                stack.enter_context(debugging(terminal.warn))
            stack.enter_context(rendezvous)  # under a launcher, the ranks connect here
            stack.callback(self._loaded.drop_if_sharded)

            if rendezvous.world.is_rank0:
                if is_restart(config, rendezvous.launchers):
                    config = config.updated({"resume": True})
                with RunFolder(config, record) as folder:
                    result = self._run_rank0(config, datasets, harness, folder, rendezvous, terminal, stopper)
                with rendezvous.world.command("finish", result_as_message(result)):
                    pass
            else:
                result = run_worker(self._loaded, rendezvous, stopper)
                self._loaded.requested = config
            self._sharded_run = result.output_dir if rendezvous.world.layout.divides_weights else None
        return result

    def _run_rank0(
        self,
        requested: LongStrawConfig,
        datasets: dict[str, Any],
        harness: dict[str, Any],
        folder: RunFolder,
        rendezvous: Rendezvous,
        terminal: Terminal,
        stopper: Stopper,
    ) -> TrainResult:
        """Set up the run and train. Rank 0 alone has the data, the rewards and the folder."""
        setup = RankSetup(self._loaded, rendezvous, terminal)
        previous = folder.previous_run
        model_was_loaded = self.model is not None
        config = previous.fill_in(requested, bool(self.reward_funcs)) if previous else requested
        requested_kept_tokens = config.kept_tokens
        setup.seed(config)

        # Read and check all that needs no weights, so that most mistakes show at once.
        config, datasets = with_implied_rows(config, datasets)
        check_settings(config)
        inputs = config.objective_spec.inputs_class.read(config, self.user_inputs(datasets, harness), terminal)
        model_spec = inputs.model_spec
        with explaining_memory(OUT_OF_MEMORY_ADVICE), closing(inputs), ExitStack() as stack:
            inputs.require_room()
            identity = identity_of_inputs(inputs)
            if previous:
                previous.check_changes(identity, inputs)
            sizing = choose_sizes(inputs, self.model, previous, terminal)
            inputs.try_servers(self.model, terminal)

            # Load the model on all ranks.
            load = load_on_all_ranks(setup, inputs, sizing, rendezvous, terminal)
            sizing = load.sizing
            # Kept graphs take whatever is left and change no bit of the result, so a rerun finds its own number.
            config = load.config.updated({**sizing.sizes.settings, "kept_tokens": requested_kept_tokens})
            config = with_num_steps(config, len(inputs.train), terminal)
            self._loaded.requested = requested
            self._loaded.saver = model_spec.saver(self._loaded.saver)
            terminal.device = self.model.device
            warn_of_dropout(config, self.model, terminal.warn)

            # Check what needed the weights. Up to here, a refusal leaves the folder as it was.
            end_tokens = model_spec.end_tokens(self.model, self.tokenizer)
            identity["settings"] = config.model_dump(mode="json")
            identity |= {"end_tokens": list(end_tokens), **load.weights_identity}
            continues = previous is not None and not previous.check_changes(identity, inputs, model_was_loaded)
            optimizer = stack.enter_context(closing(setup.create_optimizer(config)))

            # Open the folder, and say what is about to run.
            facts = {**inputs.facts, "model_was_loaded": model_was_loaded, "launchers": rendezvous.launchers}
            config = stack.enter_context(folder.opened(config, identity, provenance(self.model) | facts, continues))
            terminal.show_settings(describe_run(config, self.model, inputs, sizing))
            if previous:
                announce_resume(previous, config, continues, terminal)
            if previous and continues:
                warn_of_changed_rewards(previous, facts, terminal.warn)
            if model_spec.needs_base(self.model):
                keep_base_model(self.model, folder)

            # Train.
            digests = digests_for_snapshots(identity, folder.record.run_id)
            spec = RunSpec(config, sizing.sizes, end_tokens, self.tokenizer, folder.record.kernels, digests)
            with build_loop(setup, spec, sizing, optimizer, inputs, self._callbacks, folder, terminal, stopper) as loop:
                loop.run(previous.progress if previous else None)

        return TrainResult(
            output_dir=folder.path,
            config=config,
            reward_before=loop.evaluation.mean(0, "reward"),
            reward_after=loop.evaluation.mean(loop.steps_done, "reward"),
            loss_before=loop.evaluation.mean(0, "loss"),
            loss_after=loop.evaluation.mean(loop.steps_done, "loss"),
        )

    def _config_for_run(self, settings: dict[str, Any]) -> LongStrawConfig:
        """Apply one run's `settings` and any launcher's, and raise if this trainer's model cannot do that run."""
        config = self.config.updated(settings)
        self._loaded.require_no_reload(config)
        if self._sharded_run and not config.resume:
            raise UserError(f"No rank holds the trained model. Give {self._sharded_run} as a new trainer's model_name.")
        launcher = Launcher.find()
        return launcher.settled(config) if launcher else config
