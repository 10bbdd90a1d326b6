"""The targets that one walk over episodes has visited, with their scores, as a snapshot has them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstraw.data.episode import Branches
from longstraw.engine.logprobs import Scored
from longstraw.snapshots.record import Part, Record
from longstraw.snapshots.step_state import StepState

# Takes some targets' numbers and scores. In a backward walk it returns their loss.
Visit = Callable[[np.ndarray, Scored], Tensor | None]


class Visits:
    """A `Visit` that records its calls. Those in the step's snapshot are repeated at once, with no graph."""

    def __init__(self, state: StepState, episodes: Sequence[Branches], visit: Visit, *content: Any) -> None:
        """`content` is whatever else the walk's result depends on. It has a gradient if gradients are on."""
        self._state = state
        self._visit = visit
        has_gradient = torch.is_grad_enabled()
        key = state.key("visits", [list(branches) for branches in episodes], content, has_gradient)
        record = state.recall(key)
        self._parts = dict(record.parts) if record else {}
        # For each target, whether the snapshot has its visit.
        self.is_recorded = np.zeros(sum(branch.trained.sum() for each in episodes for branch in each), bool)
        with torch.no_grad():
            for part in self._parts.values():
                numbers, *scores = part.load(state.device)
                own = numbers.cpu().numpy()
                self.is_recorded[own] = True
                visit(own, Scored(*scores))
        parts = self._parts
        state.keep(key, lambda: Record(None, dict(parts), has_gradient and bool(parts)))

    def __call__(self, numbers: np.ndarray, scored: Scored) -> Tensor | None:
        if self._state.is_active:
            scores = (scored.logprobs.detach(), scored.entropy.detach(), scored.raw_logprobs.detach())
            self._parts[str(len(self._parts))] = Part.of(torch.from_numpy(numbers.copy()), *scores)
        return self._visit(numbers, scored)
