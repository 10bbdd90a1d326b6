"""The interface between the training loop and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from longstraw.context import RunContext
from longstraw.data.batches import Batches
from longstraw.objectives.inputs import Inputs
from longstraw.records.journal import RunJournal
from longstraw.rollouts.vllm.publishing import SaveWeights

Sums = Mapping[str, float]  # of a loss, of its number of terms, and of whatever else is averaged with it


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float | None]
    samples: list[dict[str, Any]]
    # The weights' gradient is still to be multiplied by this. A divisor that spans the whole step is known
    # only at its end, and waiting for it would mean reading every prompt twice.
    gradient_factor: float = 1.0


class Objective(ABC):
    """Turns a step's examples into a gradient.

    All ranks make the same calls. Only rank 0 is given the examples, and only its result is used.
    """

    phases: ClassVar[tuple[str, ...]]  # the phases in which a step is timed

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        """Only rank 0 of a training run has the `inputs` and the `journal`."""
        self.context = context
        self.config = context.config
        self.world = context.world
        self._batches = Batches(self.config, inputs.train) if inputs else None

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        """Return the methods that a worker runs for any commands of the objective's own, by the command's name."""
        return {}

    @property
    def reference_model(self) -> nn.Module | None:
        """Return the copy of the weights that `sync_ref_model` moves, if there is one."""
        return None

    def take(self, step: int, save_weights: SaveWeights) -> Sequence[Any]:
        """Return the examples of `step`. Only rank 0 is asked, once for each step and in their order."""
        assert self._batches is not None
        return self._batches.take(step)

    @abstractmethod
    def backward(self, step: int, examples: Sequence[Any], loss_scale: float) -> StepResult:
        """Add the gradient of `loss_scale` times the loss of step number `step`, from 1, to the weights.

        Each rank adds its own part, and the optimizer sums them. If it runs out of memory, it is called again for the
        same step, with the gradient cleared. Call `context.step_state.confirm` before anything that must happen once.
        """

    def confirm(self, step: int, save_weights: SaveWeights) -> None:  # noqa: B027
        """Raise `UserError` if the gradient that `backward` has left must not be applied. Only rank 0 is asked."""

    @abstractmethod
    def state(self, step: int) -> dict[str, Any]:
        """Return all that the steps after `step` depend on, as JSON that shares nothing mutable with the objective."""

    @abstractmethod
    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """Go on from the `state` after `step`."""

    def dry_run(self, example: Any, rows: int) -> None:
        """Take as much memory as a batch of `rows` copies of `example` does, to find a batch size.

        Only an objective whose inputs offer a `longest_example` is asked.
        """
        raise NotImplementedError

    def release(self) -> None:  # noqa: B027
        """Free any memory that is held between steps to save time."""

    def close(self) -> None:
        """Stop any threads, as the run ends."""
        if self._batches:
            self._batches.close()


class MeanLoss(Objective):
    """An objective whose own loss scores held-out data."""

    @abstractmethod
    def evaluate(self, examples: Sequence[Any]) -> Sums:
        """Return the sums of a batch over all ranks. All ranks call it, and only rank 0 has the examples."""

    @abstractmethod
    def summary(self, sums: Sums) -> dict[str, float | None]:
        """Return the "loss" and the other metrics that follow from the sums of all batches."""
