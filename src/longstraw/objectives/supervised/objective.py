"""The base of the supervised objectives. It divides a step's examples among the ranks, and takes one mean over all."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.records import ReportFraction
from longstraw.engine.decode.sampling import noise_key
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import MeanLoss, StepResult, Sums
from longstraw.parallel.data_parallel import assign_by_load, broadcast_arrays
from longstraw.records.journal import RunJournal

SAMPLED_ROWS = 4  # how many rows give the prompts for samples, where `sample_prompts` is unset
_LARGEST_EXPONENT = 700  # keeps `math.exp` from overflowing a float64


@dataclass(frozen=True)
class ReadingContext:
    """What it takes to turn rows into examples."""

    config: LongStrawConfig
    source: Any  # where the model comes from
    tokenizer: Any
    progress: ReportFraction


class Supervised(MeanLoss):
    """The base of the supervised objectives.

    Its random draws are keyed by the seed, the step and the example, and so need no state.
    """

    phases: ClassVar[tuple[str, ...]] = ("batch",)
    unit: ClassVar[str] = "tokens"  # what the loss is a mean over
    samples_by_default: ClassVar[bool] = False

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        self.step = 0  # which also stands for all that is not training
        self._tokens_seen = 0

    @staticmethod
    @abstractmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        """Read the data set that `setting` names."""

    @staticmethod
    def new_tokenizer(data: Any, reading: ReadingContext) -> Any:
        """Return a tokenizer made from the training data, or None to use the model's own."""
        return None

    @abstractmethod
    def count_terms(self, example: Arrays) -> int:
        """Return how many terms the example adds to the mean."""

    @abstractmethod
    def summed_loss(self, examples: Sequence[Arrays], weight: float) -> float:
        """Return this rank's part of the summed loss. If gradients are on, backpropagate `weight` times it."""

    @abstractmethod
    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        """Return the prompts of the setting `sample_prompts`, or else some from the first examples. Only on rank 0."""

    @abstractmethod
    def sample(self, prompts: Sequence[Arrays]) -> Any:
        """Return what the model makes of the prompts. All ranks call it."""

    @abstractmethod
    def sample_lines(self, prompts: Sequence[Arrays], samples: Any) -> list[dict[str, Any]]:
        """Return lines for `samples.jsonl`, each with a prompt and a completion or an image. Only on rank 0."""

    def backward(self, step: int, examples: Sequence[Arrays], loss_scale: float) -> StepResult:
        examples = broadcast_arrays(examples, self.world.world_group)
        self.step = step
        terms = sum(map(self.count_terms, examples))
        metrics = self.backward_mean(examples, terms, loss_scale)
        self.context.step_state.confirm()

        tokens = sum(map(self.count_tokens, examples))
        self._tokens_seen += tokens
        metrics |= {"rows": len(examples), "prompt_tokens": tokens, "num_tokens": self._tokens_seen}
        if self.unit == "tokens":
            metrics["trained_tokens"] = terms
        return StepResult(metrics, [])

    def count_tokens(self, example: Arrays) -> int:
        return _length(example)

    def backward_mean(self, examples: Sequence[Arrays], terms: int, loss_scale: float) -> dict[str, float | None]:
        """Backpropagate this rank's part of the mean loss over all `examples`, and return its metrics."""
        local_loss = self.summed_loss(self.local_examples(examples), loss_scale / terms)
        return self.metrics(self.sum_over_ranks(local_loss) / terms)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Arrays]) -> Sums:
        """Return the examples' summed loss and its number of terms. The random draws are the same each time."""
        examples = broadcast_arrays(examples, self.world.world_group)
        self.step = 0
        local_loss = self.summed_loss(self.local_examples(examples), 0.0)
        return {"loss": self.sum_over_ranks(local_loss), self.unit: sum(map(self.count_terms, examples))}

    def summary(self, sums: Sums) -> dict[str, float | None]:
        return {**self.metrics(sums["loss"] / sums[self.unit]), self.unit: sums[self.unit]}

    def dry_run(self, example: Arrays, rows: int) -> None:
        self.step = 1
        self.summed_loss([example] * rows, 0.0)
        self.world.scheduler.barrier()

    def metrics(self, loss: float) -> dict[str, float | None]:
        if self.unit == "tokens":
            return {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}
        return {"loss": loss}

    def state(self, step: int) -> dict[str, Any]:
        return {"tokens_seen": self._tokens_seen}

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._tokens_seen = state["tokens_seen"]

    def generator(self, example: Arrays, purpose: int = 0) -> torch.Generator:
        """Return the example's generator for this step. It is on the host, so that every device draws the same."""
        return torch.Generator().manual_seed(self.seed(example, purpose))

    def seed(self, example: Arrays, purpose: int) -> int:
        return noise_key(self.config.seed, self.step, int(example["index"][0]), purpose)

    def local_examples(self, examples: Sequence[Arrays]) -> list[Arrays]:
        """Return this data-parallel rank's examples, longest first."""
        loads = [1 + _length(example) for example in examples]
        return [examples[index] for index in assign_by_load(loads, self.world.layout.dp_size)[self.world.dp_rank]]

    def sum_over_ranks(self, local: Any) -> Any:
        """Return the sum over all ranks of a number, or of a list element by element."""
        self.world.scheduler.barrier()
        return np.sum(self.world.world_group.all_gather_json(local), axis=0).tolist()


def supervised_class(config: LongStrawConfig) -> type[Supervised]:
    """Return the class of the configured objective, which must be a supervised one."""
    objective_class = config.objective_spec.objective_class
    assert issubclass(objective_class, Supervised)
    return objective_class


def _length(example: Arrays) -> int:
    return len(example.get("ids", ()))
