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


class Balancing:
    """With f an expert's share of the choices and P its mean probability, over all layers, the loss is E sum(f P).

    f has no gradient, but belongs to the whole step. So a pass with no graph counts it first, and then each graph adds
    its own part of P.
    """

    def __init__(self, routers: Sequence[nn.Module], output: int, chosen: int, weight: float) -> None:
        self._routers, self._output, self._chosen, self._weight = routers, output, chosen, weight
        self._logits: dict[nn.Module, Tensor] = {}  # of the last pass
        self._sums, self._slope = torch.zeros(()), torch.zeros(())
        self.is_watching = False

    @classmethod
    def of(cls, model: nn.Module, config: LongStrawConfig) -> Self | None:
        lm = causal_lm(model)
        if not (weight := balancing_weight(lm, config)):
            return None
        recorder = _recorder(lm)
        routers = [
            part
            for name, part in lm.named_modules()
            if isinstance(part, recorder.target_class) and (recorder.layer_name or "").strip(".") in name
        ]
        return cls(routers, recorder.index, lm.config.get_text_config().num_experts_per_tok, weight)

    @property
    def counts(self) -> Any:
        """Each expert's choices and summed probability so far."""
        return self._sums.tolist()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            self._sums, self.is_watching = torch.zeros(2, self._experts, dtype=torch.float64), True
            undo.callback(setattr, self, "is_watching", False)
            undo.callback(self._logits.clear)
            for router in self._routers:
                undo.enter_context(router.register_forward_hook(self._note))
            yield

    def settle(self, counts: Sequence[Sequence[float]], loss_scale: float) -> float:
        """Given all ranks' counts. Returns the loss, before its weight."""
        choices, probabilities = torch.tensor(counts, dtype=torch.float64)
        slope = self._experts * choices / (choices.sum() / self._chosen) ** 2
        self._slope = (slope * self._weight * loss_scale).float()
        return float(slope @ probabilities)

    def take(self, is_real: Tensor) -> Tensor | int:
        """Of the pass just made: count it, or with a graph return its part of the weighted loss."""
        logits = torch.cat([own.reshape(-1, self._experts)[is_real.flatten().bool()] for own in self._logits.values()])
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
    """`lm` may be on the meta device."""
    own, weight = lm.config.get_text_config(), config.balancing_weight
    if weight is None:
        weight = getattr(own, "router_aux_loss_coef", 0.0) if getattr(own, "output_router_logits", False) else 0.0
    has_loss = hasattr(sys.modules[type(lm).__module__], "load_balancing_loss_func")
    if weight and not (has_loss and hasattr(_recorder(lm), "index") and hasattr(own, "num_experts_per_tok")):
        raise UserError(f"{own.model_type} has no balancing loss that is implemented. Set balancing_weight to 0.")
    return weight


def _recorder(lm: Any) -> Any:
    """transformers' own note of which modules are routers, and which of their outputs has the logits."""
    return getattr(text_decoder(lm), "can_record_outputs", {}).get("router_logits")
