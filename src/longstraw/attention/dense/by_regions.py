"""A page kernel that calls a library's kernel for each rectangle and triangle, and merges the results by their LSE.

Where every query sees the same keys, batch rows and grouped heads fold into the query axis, so a page takes one call.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from longstraw.attention.dense.regions import Region, Shape, regions
from longstraw.attention.kernel import Attended, Backward, Gradients, Kernel, KeyRun, Scoring
from longstraw.attention.merge import merge_lse, merge_rows, over_no_keys


class ByRegions:
    def __init__(self, kernel: Kernel, key_unit: int = 1) -> None:
        """A rectangle is cut in two at a multiple of `key_unit`, for a kernel that is faster on such lengths."""
        self.kernel = kernel
        self._key_unit = key_unit

    def attend(self, q: Tensor, positions: range, run: KeyRun, scoring: Scoring, so_far: Attended | None) -> Attended:
        for region in self._regions(positions, run.positions, scoring.window):
            k, v = run.part(region.keys).keys_and_values
            part = _region_forward(self.kernel, region.shape, scoring.scale, q[:, :, region.queries], k, v)
            if region.queries == slice(0, len(positions)):
                so_far = merge_lse(*so_far, *part) if so_far else part
            else:
                so_far = merge_rows(so_far or over_no_keys(q, v.size(3)), region.queries, part)
        return so_far or over_no_keys(q, run.keys_and_values[1].size(3))

    def add_gradients(self, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
        for region in self._regions(queries.positions, run.positions, scoring.window):
            part = run.part(region.keys)
            grad, q, out, lse = queries.at(region.queries)
            inputs = (grad, q, *part.keys_and_values, out, lse)
            dq, dk, dv = _region_backward(self.kernel, region.shape, scoring.scale, *inputs)
            queries.dq[:, :, region.queries].add_(dq)
            if queries.keys_need_gradient:
                part.add_gradient(dk, dv)

    def _regions(self, queries: range, keys: range, window: int | None) -> Iterator[Region]:
        """Yield the regions of the queries that lie among the keys, and then those of the later ones."""
        among = keys if keys.start >= queries.start else range(0)
        for rows in (among, range(max(queries.start, keys.stop), queries.stop)):
            for region in regions(rows, keys, window):
                yield from self._cut(region.shifted(by_queries=rows.start - queries.start))

    def _cut(self, region: Region) -> list[Region]:
        start, stop = region.keys.start, region.keys.stop
        middle = stop - (stop - start) % self._key_unit
        if region.shape != "full" or middle in (start, stop):
            return [region]
        return [Region(region.queries, keys, "full") for keys in (slice(start, middle), slice(middle, stop))]


def _region_forward(
    kernel: Kernel, shape: Shape, scale: float, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of one region, from one call of the kernel."""
    if shape == "upper":  # the region is causal once its tokens are reversed
        q, k, v = _reversed(q.size(0), q, k, v)
        out, lse = kernel.forward(q, k, v, True, scale)
        return out.flip(2), lse.flip(2)
    if shape == "full" and k.size(0) == 1:  # all batch rows see the same keys
        out, lse = kernel.forward(_fold(q, k.size(1)), k, v, False, scale)
        return _unfold(out, q.shape), _unfold(lse, q.shape)
    return kernel.forward(q, k, v, shape == "lower", scale)


def _region_backward(
    kernel: Kernel, shape: Shape, scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> Gradients:
    """Return one region's contribution to the gradients. The cases are those of `_region_forward`."""
    if shape == "upper":
        grad, q, reversed_k, reversed_v, out, lse = _reversed(q.size(0), grad, q, k, v, out, lse)
        dq, dk, dv = kernel.backward(grad, q, reversed_k, reversed_v, out, lse, True, scale)
        dq = dq.flip(2)
        dk = dk.flip(2).to(lse.dtype).sum_to_size(k.shape)  # over the batch rows, if they share the keys
        dv = dv.flip(2).to(lse.dtype).sum_to_size(v.shape)
        return dq, dk, dv
    if shape == "full" and k.size(0) == 1:
        grad, folded_q, out, lse = (_fold(tensor, k.size(1)) for tensor in (grad, q, out, lse))
        dq, dk, dv = kernel.backward(grad, folded_q, k, v, out, lse, False, scale)
        return _unfold(dq, q.shape), dk, dv
    return kernel.backward(grad, q, k, v, out, lse, shape == "lower", scale)


def _reversed(batch: int, *tensors: Tensor) -> list[Tensor]:
    """Return each tensor with `batch` rows, and with its tokens in reverse order."""
    return [tensor.expand(batch, *tensor.shape[1:]).flip(2).contiguous() for tensor in tensors]


def _fold(tensor: Tensor, key_heads: int) -> Tensor:
    """Reshape `[batch, heads, tokens, ...]` to `[1, key_heads, batch * group * tokens, ...]`."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 3).unsqueeze(0).contiguous()


def _unfold(tensor: Tensor, query_shape: torch.Size) -> Tensor:
    """Undo `_fold`."""
    batch, _, tokens, _ = query_shape
    return tensor[0].unflatten(1, (batch, -1, tokens)).transpose(0, 1).flatten(1, 2)
