"""The page kernel in Triton, which has windows and soft-caps, and adds to the running output and to gradient pages."""

from torch import Tensor

from longstraw.attention.kernel import Attended, Backward, KeyRun, Scoring
from longstraw.attention.merge import over_no_keys
from longstraw.kernels.triton import paged


class Accumulating:
    def attend(self, q: Tensor, positions: range, run: KeyRun, scoring: Scoring, so_far: Attended | None) -> Attended:
        k, v = run.keys_and_values
        out, lse = so_far or over_no_keys(q, v.size(3))
        distance = positions.start - run.positions.start
        paged.attend(q, k, v, out, lse, distance, scoring.scale, scoring.window, scoring.softcap)
        return out, lse

    def add_gradients(self, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
        tensors = (queries.grad, queries.q, *run.keys_and_values, queries.out, queries.lse)
        options = (queries.positions.start - run.positions.start, scoring.scale, scoring.window, scoring.softcap)
        if not queries.keys_need_gradient:
            paged.add_gradients(*tensors, (queries.dq,), *options)
            return
        with run.gradients() as (dk, dv):
            paged.add_gradients(*tensors, (queries.dq, dk, dv), *options)
