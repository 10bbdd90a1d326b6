"""The Switch Transformer's balancing loss for routed experts, as transformers defines it, over a whole step."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.layers.find import text_decoder
from longstraw.models.support import causal_lm
from longstraw.snapshots.step_state import StepState


class Balancing:
    """Computes the balancing loss of a model's routers.

    The loss is E sum(f P), with f an expert's share of the choices and P its mean probability, over all layers.

    f has no gradient, but belongs to the whole step. So a pass with no graph counts it first, and then each graph adds
    its own part of P.
    """

    def __init__(self, routers: Sequence[nn.Module], output: int, chosen: int, weight: float) -> None:
        """Output number `output` of each router holds its logits, and each token goes to `chosen` experts."""
        self._routers = routers
        self._output = output
        self._chosen = chosen
        self._weight = weight
        self._logits: dict[nn.Module, Tensor] = {}  # each router's logits in the last pass
        self._sums = torch.zeros(())
        # The derivative of the weighted loss with respect to each expert's summed probability.
        self._slope = torch.zeros(())
        self.is_watching = False

    @classmethod
    def of(cls, model: nn.Module, config: LongStrawConfig) -> Self | None:
        """Return the model's balancing loss, or None if its weight is 0."""
        lm = causal_lm(model)
        weight = balancing_weight(lm, config)
        if not weight:
            return None
        recorder = _recorder(lm)
        layer_name = (recorder.layer_name or "").strip(".")
        routers = []
        for name, module in lm.named_modules():
            if isinstance(module, recorder.target_class) and layer_name in name:
                routers.append(module)
        return cls(routers, recorder.index, lm.config.get_text_config().num_experts_per_tok, weight)

    @property
    def counts(self) -> Any:
        """Return each expert's choices and summed probability so far."""
        return self._sums.tolist()

    @contextmanager
    def watching(self, state: StepState) -> Iterator[None]:
        """Record the routers' logits during one step."""
        with ExitStack() as undo:
            self._sums = state.accumulator("routing", torch.zeros(2, self._experts, dtype=torch.float64))
            self.is_watching = True
            undo.callback(setattr, self, "is_watching", False)
            undo.callback(self._logits.clear)
            for router in self._routers:
                undo.enter_context(router.register_forward_hook(self._note))
            yield

    def finish_counting(self, counts: Sequence[Sequence[float]], loss_scale: float) -> float:
        """Take the sum of all ranks' counts, and return the loss before its weight."""
        choices, probabilities = torch.tensor(counts, dtype=torch.float64)
        slope = self._experts * choices / (choices.sum() / self._chosen) ** 2
        self._slope = (slope * self._weight * loss_scale).float()
        return float(slope @ probabilities)

    def take(self, is_real: Tensor) -> Tensor | int:
        """Count the pass that was just made. If it has a graph, return its part of the weighted loss instead."""
        is_real = is_real.flatten().bool()
        logits = torch.cat([layer.reshape(-1, self._experts)[is_real] for layer in self._logits.values()])
        self._logits.clear()
        probabilities = logits.softmax(-1, torch.float32)
        if torch.is_grad_enabled():
            return probabilities.sum(0) @ self._slope.to(logits.device)
        choices = probabilities.topk(self._chosen).indices.flatten().bincount(minlength=self._experts)
        self._sums += torch.stack([choices.double(), probabilities.sum(0, dtype=torch.float64)]).cpu()
        return 0

    @property
    def _experts(self) -> int:
        return len(next(self._routers[0].parameters()))

    def _note(self, router: nn.Module, _inputs: Any, output: Any) -> None:
        self._logits[router] = output[self._output] if isinstance(output, tuple) else output


def balancing_weight(lm: Any, config: LongStrawConfig) -> float:
    """Return the setting, or else the model's own weight. `lm` may be on the meta device."""
    text_config = lm.config.get_text_config()
    if config.balancing_weight is not None:
        weight = config.balancing_weight
    elif getattr(text_config, "output_router_logits", False):
        weight = getattr(text_config, "router_aux_loss_coef", 0.0)
    else:
        weight = 0.0
    has_loss = hasattr(sys.modules[type(lm).__module__], "load_balancing_loss_func")
    if weight and not (has_loss and hasattr(_recorder(lm), "index") and hasattr(text_config, "num_experts_per_tok")):
        raise UserError(
            f"{text_config.model_type} has no balancing loss that is implemented. Set balancing_weight to 0."
        )
    return weight


def _recorder(lm: Any) -> Any:
    """Return transformers' own record of which modules are routers, and which of their outputs has the logits."""
    return getattr(text_decoder(lm), "can_record_outputs", {}).get("router_logits")
