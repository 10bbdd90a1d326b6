"""What the training loop and an objective know of each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float | None]
    samples: list[dict[str, Any]]
    # The weights' gradient is still to be multiplied by this. A divisor that spans the whole step is known
    # only at its end, and waiting for it would mean reading every prompt twice.
    gradient_factor: float = 1.0


class Objective(Protocol):
    """All ranks make the same calls. Only the leader is given the examples, and only its result is used."""

    phases: tuple[str, ...]  # that a step is timed in

    def backward(self, step: int, examples: Sequence[Any], loss_scale: float) -> StepResult:
        """Add the gradient of `loss_scale` times the loss of step number `step`, from 1, to the weights.

        Each rank adds its own part, and the optimizer sums them. If it runs out of memory, it is called again for the
        same step, with the gradient cleared.
        """
        ...

    def state(self, step: int) -> dict[str, Any]:
        """All that the steps after `step`, which is done, depend on. It is JSON, and shares nothing that changes."""
        ...

    def restore(self, step: int, state: Mapping[str, Any], examples: Sequence[Any]) -> None:
        """`examples` are those of `step`."""
        ...

    def release(self) -> None:
        """Give back the memory that it holds between steps to save time."""
        ...
