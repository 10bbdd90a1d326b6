"""The sparse kernel in Triton. It visits every page, and so need not ask the device which ones hold a selected key."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import copy

import torch
from torch import Tensor

from longstraw.attention.kernel import Attended
from longstraw.attention.merge import over_no_keys
from longstraw.attention.selected.kernel import SparseBackward
from longstraw.kernels.triton import sparse
from longstraw.state.pages import Page, accumulating


class ByPages:
    def attend(self, q: Tensor, selection: Tensor, pages: Sequence[Page], value_width: int, scale: float) -> Attended:
        out, lse = over_no_keys(q, value_width)
        q, selection = q.contiguous(), selection.sort().values
        for page in _one_at_a_time(pages):
            sparse.attend(q, page.tensors[0].squeeze(1), page.local_range.start, selection, out, lse, scale)
        return out, lse

    def backward(self, queries: SparseBackward, selection: Tensor, pages: Sequence[Page], scale: float) -> Tensor:
        grad, q, expected, lse, keys_need_gradient = queries
        dq = torch.zeros_like(q, dtype=lse.dtype)
        selection = selection.sort().values
        for page in _one_at_a_time(pages):
            latents, start = page.tensors[0].squeeze(1), page.local_range.start
            with accumulating(page, slice(0, latents.size(1))) if keys_need_gradient else nullcontext(()) as totals:
                dlatents = totals[0].squeeze(1) if totals else None
                sparse.add_gradients(grad, q, latents, start, selection, expected, lse, dq, dlatents, scale)
        return dq


def _one_at_a_time(pages: Sequence[Page]) -> Iterator[Page]:
    """Yield a copy of each page that has tokens. The page itself would hold on to what it has fetched."""
    return (copy(page) for page in pages if page.local_range)
