"""Getting the model ready to train, as every rank does."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.admission import attach
from longstraw.errors import UserError
from longstraw.models.opening import Say, say_nothing
from longstraw.models.prepare import prepare_model, unrounded_weights
from longstraw.models.source import ModelSource
from longstraw.parallel.world import World
from longstraw.plan.budget import Fit
from longstraw.plan.layout import Layout
from longstraw.runtime.fitting import refit
from longstraw.train.identity import Identity, identity_of_weights

LESS_MEMORY = "Use LoRA, or set quantization to nf4."


@dataclass
class Held:
    """What a trainer keeps between runs."""

    model: Any
    unrounded: dict[str, Tensor]  # the fp32 values of trained 16-bit weights

    def ready(
        self, config: LongStrawConfig, source: ModelSource, fit: Fit, world: World, say: Say = say_nothing
    ) -> tuple[LongStrawConfig, Fit, Identity]:
        """Returns the settings and the fit with all that the model decides, and what tells its weights from others."""
        world.arrange(Layout.of(config))
        loads = self.model is None
        self.model, resolved = prepare_model(config, source, self.model, say, world)
        if loads:
            self.unrounded = unrounded_weights(config, source, self.model, world)
        fit = refit(fit, attach(self.model).plan, world.everyone)
        identity = identity_of_weights(self.model, world.everyone)
        trained = [[name, list(p.shape)] for name, p in self.model.named_parameters() if p.requires_grad]
        first, *others = world.everyone.each([identity["frozen_weights"], trained])
        if odd := next((rank for rank, own in enumerate(others, 1) if own != first), None):
            raise UserError(f"Rank {odd} has another model than rank 0. Give every rank the same weights.")
        return resolved, fit, identity
