"""The inputs of `dpo`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from longstraw.config.settings import LongStrawConfig
from longstraw.config.uses import require_own_loss
from longstraw.data.supervised.arrays import Arrays
from longstraw.data.supervised.pairs import Pair, Pairs
from longstraw.errors import UserError
from longstraw.monitor.interface import Monitor
from longstraw.objectives.inputs import EvalData, UserInputs
from longstraw.objectives.model_specs.base import Workload
from longstraw.objectives.sets import decode_ends, with_chosen_device
from longstraw.objectives.supervised.inputs import SupervisedEvalData, SupervisedInputs
from longstraw.specs.sizes import LEAST_SHARED_TOKENS


@dataclass(frozen=True)
class DpoInputs(SupervisedInputs):
    @classmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        _require_loss(config)
        if config.finds_batch_size:
            raise UserError("batch_size is auto, but the memory of dpo does not depend on it. Give a number of pairs.")
        return super().read(config, given, monitor)

    @classmethod
    def eval_data(
        cls, config: LongStrawConfig, given: UserInputs, seed: int, inherited: Collection[str], monitor: Monitor
    ) -> EvalData:
        _require_loss(config)
        return _EvalData(given.rows, seed, monitor)

    def show(self, example: Arrays) -> str:
        pair = Pair.from_arrays(example)
        prompt, chosen, rejected = (
            decode_ends(ids.tolist(), self.tokenizer) for ids in (pair.prompt, pair.chosen, pair.rejected)
        )
        return f"{prompt}\n\nChosen: [[{chosen}]]\n\nRejected: [[{rejected}]]"

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        return super().description(config) | {"loss_type": f"{config.loss_type}, with beta {config.beta:g}"}

    @property
    def workload(self) -> Workload:
        return replace(_workload(self.config, self.sets), rows=len(self.train or ()))


class _EvalData(SupervisedEvalData):
    def workload(self, config: LongStrawConfig, sets: Mapping[str, Pairs]) -> Workload:
        return replace(_workload(config, sets.values()), trains=False)


def _workload(config: LongStrawConfig, sets: Collection[Pairs]) -> Workload:
    least_shared = LEAST_SHARED_TOKENS[with_chosen_device(config).device != "cpu"]
    replayed = max(pairs.longest_replayed(least_shared) for pairs in sets)
    return Workload(max(pairs.longest_prompt for pairs in sets), response_tokens=replayed)


def _require_loss(config: LongStrawConfig) -> None:
    require_own_loss(config)
    if not config.beta:
        raise UserError("beta is 0, at which DPO has no gradient. Its default is 0.1.")
