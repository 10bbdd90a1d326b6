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
    # b's share of the softmax is e^b / (e^a + e^b) = sigmoid(b - a). Two empty parts give inf - inf.
    share_b = torch.sigmoid(lse_b - lse_a).nan_to_num(0.0).unsqueeze(-1)
    return torch.lerp(output_a.to(dtype), output_b.to(dtype), share_b), torch.logaddexp(lse_a, lse_b)


def merge_ranks(
    share: SequenceShard, output: Tensor, lse: Tensor, axis: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """From all tokens' attention over this rank's keys to this rank's tokens' over all. Outputs travel in `dtype`."""
    if share.is_alone:
        return output, lse
    outputs, lses = share.together(lambda both: share.parts(both, axis), output.to(dtype), lse.unsqueeze(-1))
    (output, lse), *others = zip(outputs, lses.squeeze(-1), strict=True)
    for part in others:
        output, lse = merge_lse(output, lse, *part)
    return output, lse
