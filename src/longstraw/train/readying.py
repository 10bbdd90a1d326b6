"""Getting the model ready to train, as every rank does."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.arrays import Arrays
from longstraw.errors import UserError
from longstraw.models.opening import Say, say_nothing
from longstraw.objectives.interface import QuietMonitor
from longstraw.objectives.policy import Policy
from longstraw.objectives.supervised.objective import told_to_all
from longstraw.objectives.supervised.table import SUPERVISED
from longstraw.parallel.world import World
from longstraw.plan.budget import Sizing
from longstraw.plan.layout import Layout
from longstraw.plan.sizes import Sizes
from longstraw.runtime.blueprints import Blueprint, Demand
from longstraw.train.identity import Identity, identity_of_weights
from longstraw.train.optimizer import Optimizer

LESS_MEMORY = "Use LoRA, or set quantization to nf4."


@dataclass
class Held:
    """What a trainer keeps between runs."""

    model: Any
    unrounded: dict[str, Tensor]  # the fp32 values of trained 16-bit weights

    def ready(
        self, config: LongStrawConfig, blueprint: Blueprint, sizing: Sizing, world: World, say: Say = say_nothing
    ) -> tuple[LongStrawConfig, Sizing, Identity]:
        """Returns the settings and sizes with all that the model decides, and what tells its weights from others."""
        world.arrange(Layout.of(config))
        loads = self.model is None
        self.model, resolved = blueprint.prepare(config, self.model, world, say)
        if loads:
            self.unrounded = blueprint.unrounded(config, self.model, world)
        sizing = blueprint.resize(sizing, self.model, world.everyone)
        identity = identity_of_weights(self.model, world.everyone)
        trained = [[name, list(p.shape)] for name, p in self.model.named_parameters() if p.requires_grad]
        first, *others = world.everyone.each([identity["frozen_weights"], trained])
        if odd := next((rank for rank, own in enumerate(others, 1) if own != first), None):
            raise UserError(f"Rank {odd} has another model than rank 0. Give every rank the same weights.")
        return resolved, sizing, identity

    def probe(
        self,
        config: LongStrawConfig,
        blueprint: Blueprint,
        sizing: Sizing,
        demand: Demand,
        world: World,
        tokenizer: Any = None,
        longest: Sequence[Arrays] = (),
    ) -> tuple[LongStrawConfig, Sizing]:
        """Measure what the plan cannot tell, beside an optimizer's state. The leader gives the last two."""
        if not blueprint.needs_probe(config):
            return config, sizing
        (example,) = told_to_all(longest, world.everyone)

        def rehearse(sizes: Sizes, rows: int) -> None:
            in_one = config.updated({"batch_size": None, "prompts_per_step": rows * config.accumulation(0)})
            policy = Policy(self.model, tokenizer, in_one, QuietMonitor(world.note_progress), sizes, world)
            SUPERVISED[config.objective](policy).rehearse(example, rows)

        with closing(Optimizer(self.model, config, None, world.everyone)) as optimizer:
            sizing = blueprint.probe(sizing, rehearse, demand, self.model.device, world)
            optimizer.clear_gradient()
        return config.updated({"batch_size": sizing.config.batch_size}), sizing
