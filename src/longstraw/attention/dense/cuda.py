"""The attention kernels that libraries have for CUDA."""

from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.dense.by_regions import ByRegions
from longstraw.attention.kernel import Attended, Backward, Gradients, KeyRun, Scoring, repeat_heads, sum_heads
from longstraw.attention.merge import merge_lse
from longstraw.compat import attention_ops
from longstraw.specs.arithmetic import round_up

CUDNN_UNIT = 4096  # tokens


class CudaFlash:
    """FlashAttention 2, as torch has it."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
        return attention_ops.cuda_flash_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        return attention_ops.cuda_flash_backward(grad, q, k, v, out, lse, causal, scale)


class Flash3:
    """FlashAttention 3, a package of its own for Hopper."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
        return attention_ops.flash3_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        return attention_ops.flash3_backward(grad, q, k, v, out, lse, causal, scale)


class Cudnn(CudaFlash):
    """cuDNN's attention for large, round lengths, and FlashAttention 2 for the others.

    cuDNN compiles for each new shape. So it gets only keys in multiples of `CUDNN_UNIT`, and queries padded to one of
    four lengths between two powers of two.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
        if not _is_round(q, k):
            return super().forward(q, k, v, causal, scale)
        out, lse = attention_ops.cudnn_forward(_padded(q, causal), k, v, causal, scale)
        return out[:, :, : q.size(2)], lse[:, :, : q.size(2)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        if not _is_round(q, k):
            return super().backward(grad, q, k, v, out, lse, causal, scale)
        queries = q.size(2)
        grad, q, out, lse = (_padded(tensor, causal) for tensor in (grad, q, out, lse))  # a zero gradient adds nothing
        dq, dk, dv = attention_ops.cudnn_backward(grad, q, k, v, out, lse, causal, scale)
        return dq[:, :, :queries], dk, dv


def _is_round(q: Tensor, k: Tensor) -> bool:
    return q.size(2) >= CUDNN_UNIT and k.size(2) % CUDNN_UNIT == 0


def _padded(tensor: Tensor, causal: bool) -> Tensor:
    tokens = tensor.size(2)
    missing = 0 if causal else round_up(tokens, 1 << (tokens.bit_length() - 3)) - tokens
    return pad(tensor, (0, 0) * (tensor.ndim - 3) + (0, missing)) if missing else tensor


class CudaEfficient:
    """Memory-efficient attention, which also takes fp32 and older GPUs. It needs a key head for each query head."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        return attention_ops.cuda_efficient_forward(q, k, v, causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
    ) -> Gradients:
        key_heads = k.size(1)
        k, v = repeat_heads(k, q.size(1)), repeat_heads(v, q.size(1))
        dq, dk, dv = attention_ops.cuda_efficient_backward(grad, q, k, v, out, lse, causal, scale)
        return dq, sum_heads(dk, key_heads), sum_heads(dv, key_heads)


class VarlenFlash(ByRegions):
    """torch's variable-length flash attention, which takes a chunk's own keys under a window in one call."""

    def __init__(self) -> None:
        super().__init__(CudaFlash())

    def attend(self, q: Tensor, positions: range, run: KeyRun, scoring: Scoring, so_far: Attended | None) -> Attended:
        if run.positions != positions or not scoring.window:
            return super().attend(q, positions, run, scoring, so_far)
        part = attention_ops.varlen_forward(q, *run.keys_and_values, scoring.window, scoring.scale)
        return merge_lse(*so_far, *part) if so_far else part

    def add_gradients(self, queries: Backward, run: KeyRun, scoring: Scoring) -> None:
        if run.positions != queries.positions or not scoring.window:
            super().add_gradients(queries, run, scoring)
            return
        tensors = (queries.grad, queries.q, *run.keys_and_values, queries.out, queries.lse)
        dq, dk, dv = attention_ops.varlen_backward(*tensors, scoring.window, scoring.scale)
        queries.dq.add_(dq)
        if queries.keys_need_gradient:
            run.add_gradient(dk, dv)
