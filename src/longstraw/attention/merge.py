"""The log-sum-exp (LSE) merge of partial attention results."""

import torch
from torch import Tensor

from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.pages import accumulation_dtype


def merge_lse(output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Join the attention of the same queries over two disjoint sets of keys.

    Outputs are `[..., queries, width]`; each `lse`, `[..., queries]`, is the log of the sum of that part's
    exponentiated scores. A part without keys has an `lse` of `-inf` and any finite output. Returns the
    output and LSE over both sets, in fp32 or wider, so that a chain of merges rounds to 16 bits only once.
    """
    dtype = accumulation_dtype(output_a.dtype)
    lse_a, lse_b = lse_a.to(dtype), lse_b.to(dtype)
    # b's weight in the softmax is e^b / (e^a + e^b) = sigmoid(b - a). Two empty parts give inf - inf.
    weight_b = torch.sigmoid(lse_b - lse_a).nan_to_num(0.0).unsqueeze(-1)
    return torch.lerp(output_a.to(dtype), output_b.to(dtype), weight_b), torch.logaddexp(lse_a, lse_b)


def over_no_keys(q: Tensor, value_width: int) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of attention over no keys, which a merge leaves without effect."""
    dtype = accumulation_dtype(q.dtype)
    return q.new_zeros(*q.shape[:3], value_width, dtype=dtype), q.new_full(q.shape[:3], -torch.inf, dtype=dtype)


def merge_rows(so_far: tuple[Tensor, Tensor], rows: slice, part: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge the result of only some queries, the `rows` of the third axis, into `so_far`, which it may overwrite."""
    out, lse = so_far
    out = out.to(lse.dtype)
    out[:, :, rows], lse[:, :, rows] = merge_lse(out[:, :, rows], lse[:, :, rows], *part)
    return out, lse


def merge_ranks(
    shard: SequenceShard, output: Tensor, lse: Tensor, axis: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Merge the ranks' partial results, and return the attention of this rank's tokens over all keys.

    `output` and `lse` are the attention of all tokens, which lie along `axis`, over this rank's keys. Outputs are sent
    between the ranks in `dtype`.
    """
    if shard.is_alone:
        return output, lse
    outputs, lses = shard.together(lambda packed: shard.parts(packed, axis), output.to(dtype), lse.unsqueeze(-1))
    by_rank = list(zip(outputs, lses.squeeze(-1), strict=True))
    output, lse = by_rank[0]
    for other_output, other_lse in by_rank[1:]:
        output, lse = merge_lse(output, lse, other_output, other_lse)
    return output, lse
