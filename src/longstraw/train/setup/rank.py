"""The set-up that is the same on every rank. Rank 0 drives it from `trainer.py`, and a worker from `worker.py`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import set_seed

from longstraw.budget.guard import Guard
from longstraw.config.runs import is_run
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays
from longstraw.errors import UserError
from longstraw.evaluate.evaluator import Evaluator
from longstraw.kernels.registry import REGISTRY
from longstraw.models.devices import bound_kernel_caches
from longstraw.models.load.opening import Say, say_nothing
from longstraw.monitor.interface import Monitor, QuietMonitor
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.model_specs.base import ModelSpec, Workload
from longstraw.parallel.data_parallel import broadcast_arrays
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.parallel.world import World
from longstraw.plan.budget import Sizing
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.sizes import Sizes
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.checkpoint.snapshots import SnapshotLog, Snapshots
from longstraw.train.learner import Learner
from longstraw.train.optimizer import Optimizer
from longstraw.train.setup.identity import Identity, identity_of_weights
from longstraw.train.setup.model_setup import LoadedModel
from longstraw.train.workers.handover import RunSpec

OUT_OF_MEMORY_ADVICE = "Use LoRA, or set quantization to nf4."


@dataclass(frozen=True)
class LoadResult:
    """What is known once the model has loaded."""

    config: LongStrawConfig  # the settings, including those that the model decides
    sizing: Sizing
    weights_identity: Identity


class RankSetup:
    """Sets up one rank for one run. Call `seed`, `load_model`, `create_optimizer` and `start`, one after another.

    `unsent_warnings` is the list in which a worker's `monitor` keeps its warnings for rank 0.
    """

    def __init__(
        self, loaded: LoadedModel, rendezvous: Rendezvous, monitor: Monitor, unsent_warnings: list[str] | None = None
    ) -> None:
        self.loaded = loaded
        self._rendezvous = rendezvous
        self._monitor = monitor
        self._unsent_warnings = [] if unsent_warnings is None else unsent_warnings
        self._host_peak_before_run = peak_bytes(HOST)

    @property
    def world(self) -> World:
        """Return the ranks. Rank 0 may be alone until it has started its workers."""
        return self._rendezvous.world

    def seed(self, config: LongStrawConfig) -> None:
        """Seed the global generators and bound the kernel caches, before anything uses either."""
        set_seed(config.seed)
        bound_kernel_caches()

    def load_model(
        self,
        config: LongStrawConfig,
        model_spec: ModelSpec,
        sizing: Sizing,
        workload: Workload,
        inputs: Inputs | None = None,
        say: Say = say_nothing,
    ) -> LoadResult:
        """Load the model or adapt the user's, and choose the final sizes. Only rank 0 has `inputs`.

        All ranks call this together, in the command "load".
        """
        loaded, world = self.loaded, self.world
        world.set_layout(ParallelLayout.of(config.parallel))
        loads_weights = loaded.model is None
        loaded.model, resolved = model_spec.prepare(config, loaded.model, world, say)
        if loads_weights:
            loaded.master_weights = model_spec.master_weights(config, loaded.model, world)
        sizing = model_spec.resize(sizing, loaded.model, world.world_group)
        identity = identity_of_weights(loaded.model, world.world_group)
        self._require_same_model_on_all_ranks(identity)
        if inputs:
            loaded.tokenizer = inputs.tokenizer
        if model_spec.needs_probe(resolved):
            sizing = self._probe_batch_size(resolved, model_spec, sizing, workload, inputs)
            resolved = resolved.updated({"batch_size": sizing.config.batch_size})
        return LoadResult(resolved, sizing, identity)

    def create_optimizer(self, config: LongStrawConfig) -> Optimizer:
        return Optimizer(self.loaded.model, config.optimizer, self.loaded.master_weights, self.world.world_group)

    def start(
        self,
        spec: RunSpec,
        sizing: Sizing,
        optimizer: Optimizer,
        inputs: Inputs | None = None,
        journal: StepJournal | None = None,
        log: SnapshotLog | None = None,
    ) -> tuple[Learner, Evaluator]:
        """Create the objects that train and evaluate. Only rank 0 has `inputs`, a `journal` and a `log`.

        All ranks call this together, in the command "start". The objective's reference is the model as it is now,
        before any checkpoint loads.
        """
        model, world = self.loaded.model, self.world
        REGISTRY.begin_run(spec.kernels)
        objective_spec = spec.config.objective_spec
        guard = Guard(self._monitor, sizing, model.device, self._host_peak_before_run)
        context = RunContext(model, spec.tokenizer, spec.config, guard, spec.sizes, world, spec.end_tokens)
        message = spec.as_message(world) if world.is_rank0 else None
        with world.command("start", message, is_timed=False):
            if optimizer.shards:
                self._require_shared_folder(Path(spec.config.output_dir or ""))
            optimizer.broadcast_from_rank0()
            objective = objective_spec.objective_for(spec.config)(context, inputs, journal)
            snapshots = Snapshots(context, optimizer, sizing, spec.digests, self._rendezvous.signals, log)
        if spec.config.sync_ref_model and objective.reference_model:
            optimizer.synchronize(objective.reference_model)
        learner = Learner(context, objective, optimizer, guard, snapshots, self._unsent_warnings)
        evaluator = objective_spec.evaluator_class(context, guard, objective, inputs.scorer if inputs else None)
        return learner, evaluator

    def _probe_batch_size(
        self, config: LongStrawConfig, model_spec: ModelSpec, sizing: Sizing, workload: Workload, inputs: Inputs | None
    ) -> Sizing:
        """Measure how many copies of the longest example fit in one batch, beside an optimizer's state."""
        model, world = self.loaded.model, self.world
        tokenizer: Any = None
        longest: Sequence[Arrays] = ()
        if inputs:
            tokenizer, longest = inputs.tokenizer, inputs.longest_example
        (example,) = broadcast_arrays(longest, world.world_group)

        def dry_run(sizes: Sizes, rows: int) -> None:
            one_batch = config.updated({"batch_size": None, "prompts_per_step": rows * config.accumulation(0)})
            context = RunContext(model, tokenizer, one_batch, QuietMonitor(world.note_progress), sizes, world)
            config.objective_spec.objective_class(context).dry_run(example, rows)

        with closing(Optimizer(model, config.optimizer, None, world.world_group)) as optimizer:
            sizing = model_spec.probe(sizing, dry_run, workload, model.device, world)
            optimizer.clear_gradient()
        return sizing

    def _require_same_model_on_all_ranks(self, identity: Identity) -> None:
        """Raise `UserError` if any rank's model differs from rank 0's.

        Trained weights need only the same shapes, since they are broadcast from rank 0.
        """
        parameters = self.loaded.model.named_parameters()
        trained_shapes = [[name, list(weight.shape)] for name, weight in parameters if weight.requires_grad]
        by_rank = self.world.world_group.all_gather_json([identity["frozen_weights"], trained_shapes])
        for rank, description in enumerate(by_rank):
            if description != by_rank[0]:
                raise UserError(f"Rank {rank} has another model than rank 0. Give every rank the same weights.")

    def _require_shared_folder(self, folder: Path) -> None:
        sees_folder = self.world.world_group.all_gather_json(is_run(folder))
        if not all(sees_folder):
            raise UserError(
                f"Rank {sees_folder.index(False)} cannot see {folder}, and has trained weights of its own to save "
                "there. Choose an output_dir that all machines share."
            )
