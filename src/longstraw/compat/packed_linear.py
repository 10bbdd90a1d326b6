"""oneDNN's matrix product for weights that are packed in its own layout, which is the fastest on a CPU for few rows."""

import torch
from torch import Tensor


def pack_weight(weight: Tensor, rows: int) -> Tensor:
    """Return an opaque copy of an `[outputs, inputs]` weight, laid out for inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def packed_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear(x, weight, bias)` from what `pack_weight` returned, or from the weight itself."""
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def can_pack(dtype: torch.dtype) -> bool:
    """Return whether oneDNN multiplies in `dtype` on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32
