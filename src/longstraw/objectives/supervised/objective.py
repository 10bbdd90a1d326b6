"""What those objectives share: dealing a step's examples to the ranks, and one mean however they are split."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.records import Progress
from longstraw.engine.decode.sampling import noise_key
from longstraw.objectives.interface import StepResult
from longstraw.parallel.groups import RankGroup

SAMPLED_ROWS = 4  # where no prompts are given


@dataclass(frozen=True)
class Reading:
    """What it takes to make examples of rows."""

    config: LongStrawConfig
    source: Any  # of the model
    tokenizer: Any
    progress: Progress


class Supervised(ABC):
    """An `Objective`. Its random draws are keyed by the seed, the step and the example, and so need no state."""

    phases: tuple[str, ...] = ("batch",)
    unit: ClassVar[str] = "tokens"  # that the loss is a mean over
    samples_unasked: ClassVar[bool] = False

    def __init__(self, context: RunContext) -> None:
        self.context, self.config, self.world = context, context.config, context.world
        self.step = self._tokens_seen = 0  # step 0 is for all that is not training

    @staticmethod
    @abstractmethod
    def read(data: Any, setting: str, reading: Reading) -> ArraySet: ...

    @staticmethod
    def new_tokenizer(data: Any, reading: Reading) -> Any:
        """Where the settings name none. None leaves it to the model."""
        return None

    @abstractmethod
    def count(self, example: Arrays) -> int:
        """Its terms in the mean."""

    @abstractmethod
    def summed(self, examples: Sequence[Arrays], weight: float) -> float:
        """This rank's part of the sum of their terms. If gradients are on, it adds that of `weight` times it."""

    @abstractmethod
    def prompts(self, examples: ArraySet) -> list[Arrays]:
        """To sample from: of `sample_prompts`, or else of the first examples. Only the leader is asked."""

    @abstractmethod
    def draw(self, prompts: Sequence[Arrays]) -> Any:
        """On all ranks."""

    @abstractmethod
    def shown(self, prompts: Sequence[Arrays], drawn: Any) -> list[dict[str, Any]]:
        """Lines for `samples.jsonl`, each with a prompt and a completion or an image. Only the leader is asked."""

    def backward(self, step: int, examples: Sequence[Arrays], loss_scale: float) -> StepResult:
        examples, self.step = told_to_all(examples, self.world.world_group), step
        count, tokens = sum(map(self.count, examples)), sum(map(_length, examples))
        metrics = self.learn(examples, count, loss_scale)
        self._tokens_seen += tokens
        counts = {"rows": len(examples), "prompt_tokens": tokens, "num_tokens": self._tokens_seen}
        return StepResult({**metrics, **counts, **({"trained_tokens": count} if self.unit == "tokens" else {})}, [])

    def learn(self, examples: Sequence[Arrays], count: int, loss_scale: float) -> dict[str, float | None]:
        return self.metrics(self.joined(self.summed(self.own(examples), loss_scale / count)) / count)

    @torch.no_grad()
    def measure(self, examples: Sequence[Arrays]) -> tuple[float, int]:
        """The sum of their terms, and their count. The draws are the same each time."""
        examples, self.step = told_to_all(examples, self.world.world_group), 0
        return self.joined(self.summed(self.own(examples), 0.0)), sum(map(self.count, examples))

    def dry_run(self, example: Arrays, rows: int) -> None:
        """Take as much memory as so many rows can, of which this is the longest."""
        self.step = 1
        self.summed([example] * rows, 0.0)
        self.world.scheduler.barrier()

    def metrics(self, loss: float) -> dict[str, float | None]:
        return {"loss": loss, **({"perplexity": math.exp(min(loss, 700))} if self.unit == "tokens" else {})}

    def state(self, step: int) -> dict[str, Any]:
        return {"tokens_seen": self._tokens_seen}

    def restore(self, step: int, state: Mapping[str, Any], examples: Sequence[Arrays]) -> None:
        self._tokens_seen = state["tokens_seen"]

    def release(self) -> None:  # noqa: B027
        """Nothing is held between steps."""

    def generator(self, example: Arrays, purpose: int = 0) -> torch.Generator:
        """On the host, so that every device draws the same."""
        return torch.Generator().manual_seed(self.key(example, purpose))

    def key(self, example: Arrays, purpose: int) -> int:
        return noise_key(self.config.seed, self.step, int(example["index"][0]), purpose)

    def own(self, examples: Sequence[Arrays]) -> list[Arrays]:
        """This team's. The longest goes first, each to the team with the least so far."""
        loads, found = [0] * self.world.layout.dp_size, []
        for example in sorted(examples, key=_length, reverse=True):
            cp_group = loads.index(min(loads))
            loads[cp_group] += 1 + _length(example)
            found += [example] * (cp_group == self.world.dp_rank)
        return found

    def joined(self, own: Any) -> Any:
        """The sum over all ranks of a number, or of a list as an array."""
        self.world.scheduler.barrier()
        return np.sum(self.world.world_group.all_gather_json(own), axis=0).tolist()


def told_to_all(examples: Sequence[Arrays], world_group: RankGroup) -> Sequence[Arrays]:
    """The leader's."""
    if world_group.size == 1:
        return examples
    forms = world_group.broadcast_json([{name: [a.dtype.str, a.shape] for name, a in one.items()} for one in examples])
    blanks = ({name: np.empty(shape, kind) for name, (kind, shape) in form.items()} for form in forms)
    found = [{name: a.copy() for name, a in one.items()} for one in examples] or list(blanks)
    world_group.broadcast([torch.from_numpy(a.reshape(-1).view(np.uint8)) for one in found for a in one.values()])
    return found


def _length(example: Arrays) -> int:
    return len(example.get("ids", ()))
