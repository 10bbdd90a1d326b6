"""Getting the model ready to train, as every rank does."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays
from longstraw.errors import UserError
from longstraw.models.load.opening import Say, say_nothing
from longstraw.monitor.interface import QuietMonitor
from longstraw.objectives.model_specs.base import ModelSpec, Workload
from longstraw.parallel.data_parallel import broadcast_arrays
from longstraw.parallel.world import World
from longstraw.plan.budget import Sizing
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.sizes import Sizes
from longstraw.train.optimizer import Optimizer
from longstraw.train.setup.identity import Identity, identity_of_weights

LESS_MEMORY = "Use LoRA, or set quantization to nf4."


@dataclass
class LoadedModel:
    """What a trainer keeps between runs."""

    model: Any
    master_weights: dict[str, Tensor]  # the fp32 values of trained 16-bit weights

    def ready(
        self, config: LongStrawConfig, model_spec: ModelSpec, sizing: Sizing, world: World, say: Say = say_nothing
    ) -> tuple[LongStrawConfig, Sizing, Identity]:
        """Returns the settings and sizes with all that the model decides, and what tells its weights from others."""
        world.set_layout(ParallelLayout.of(config))
        loads = self.model is None
        self.model, resolved = model_spec.prepare(config, self.model, world, say)
        if loads:
            self.master_weights = model_spec.master_weights(config, self.model, world)
        sizing = model_spec.resize(sizing, self.model, world.world_group)
        identity = identity_of_weights(self.model, world.world_group)
        trained = [[name, list(p.shape)] for name, p in self.model.named_parameters() if p.requires_grad]
        first, *others = world.world_group.all_gather_json([identity["frozen_weights"], trained])
        if odd := next((rank for rank, own in enumerate(others, 1) if own != first), None):
            raise UserError(f"Rank {odd} has another model than rank 0. Give every rank the same weights.")
        return resolved, sizing, identity

    def probe(
        self,
        config: LongStrawConfig,
        model_spec: ModelSpec,
        sizing: Sizing,
        workload: Workload,
        world: World,
        tokenizer: Any = None,
        longest: Sequence[Arrays] = (),
    ) -> tuple[LongStrawConfig, Sizing]:
        """Measure what the plan cannot tell, beside an optimizer's state. The leader gives the last two."""
        if not model_spec.needs_probe(config):
            return config, sizing
        (example,) = broadcast_arrays(longest, world.world_group)

        def dry_run(sizes: Sizes, rows: int) -> None:
            in_one = config.updated({"batch_size": None, "prompts_per_step": rows * config.accumulation(0)})
            context = RunContext(self.model, tokenizer, in_one, QuietMonitor(world.note_progress), sizes, world)
            config.objective_spec.objective_class(context).dry_run(example, rows)

        with closing(Optimizer(self.model, config.optimizer, None, world.world_group)) as optimizer:
            sizing = model_spec.probe(sizing, dry_run, workload, self.model.device, world)
            optimizer.clear_gradient()
        return config.updated({"batch_size": sizing.config.batch_size}), sizing
