"""Attention in which only some of a pass's queries see a run of keys, as in chunked and in compressed attention."""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstraw.attention.dense.regions import slice_of
from longstraw.attention.kernel import Attended, Backward, KeyRun, PageKernel, Scoring
from longstraw.attention.merge import merge_rows, over_no_keys


def attend_from(
    viewers: range,
    kernel: PageKernel,
    q: Tensor,
    positions: range,
    run: KeyRun,
    scoring: Scoring,
    so_far: Attended | None,
) -> Attended:
    """Compute `kernel.attend`, where only the queries at the positions `viewers` see the run."""
    if viewers == positions:
        return kernel.attend(q, positions, run, scoring, so_far)
    rows = slice_of(viewers, positions)
    part = kernel.attend(q[:, :, rows], viewers, run, scoring, None)
    return merge_rows(so_far or over_no_keys(q, part[0].size(3)), rows, part)


def add_gradients_from(viewers: range, kernel: PageKernel, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
    """Compute the backward pass of `attend_from`."""
    if viewers == queries.positions:
        kernel.add_gradients(queries, run, scoring)
        return
    rows = slice_of(viewers, queries.positions)
    grad, q, out, lse = queries.at(rows)
    dq = torch.zeros_like(q, dtype=lse.dtype)
    kernel.add_gradients(
        Backward(grad, q, out, lse.contiguous(), dq, viewers, queries.keys_need_gradient), run, scoring
    )
    queries.dq[:, :, rows].add_(dq)


def within_a_window(scoring: Scoring) -> Scoring:
    """Return how chunked attention scores the keys in a query's own window, which hides none of them."""
    return Scoring(scoring.scale, softcap=scoring.softcap)


class InFixedWindows:
    """The page kernel of chunked attention (Llama 4), which is plain causal attention within each window."""

    def __init__(self, kernel: PageKernel, window: int) -> None:
        self._kernel = kernel
        self._window = window

    def attend(self, q: Tensor, positions: range, run: KeyRun, scoring: Scoring, so_far: Attended | None) -> Attended:
        plain = within_a_window(scoring)
        for viewers, keys in self._by_window(positions, run):
            so_far = attend_from(viewers, self._kernel, q, positions, keys, plain, so_far)
        return so_far or over_no_keys(q, run.keys_and_values[1].size(3))

    def add_gradients(self, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
        plain = within_a_window(scoring)
        for viewers, keys in self._by_window(queries.positions, run):
            add_gradients_from(viewers, self._kernel, queries, keys, plain)

    def _by_window(self, positions: range, run: KeyRun) -> Iterator[tuple[range, KeyRun]]:
        first_key = run.positions.start
        for start in range(positions.start - positions.start % self._window, run.positions.stop, self._window):
            stop = start + self._window
            if stop > first_key:
                keys = run.part(slice(max(0, start - first_key), stop - first_key))
                yield range(max(start, positions.start), min(stop, positions.stop)), keys
