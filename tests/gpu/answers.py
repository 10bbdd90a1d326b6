"""What the stand-in computes for the operators that only CUDA has."""

import torch
from torch.nn.functional import pad

aten = torch.ops.aten


def _scores(q, k, scale, causal=False, bias=None, window=None):
    scores = q.float() @ k.float().repeat_interleave(q.size(1) // k.size(1), 1).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        ages = torch.arange(q.size(2)).unsqueeze(1) - torch.arange(k.size(2))
        scores = scores.masked_fill((ages < 0) | (ages >= (window or q.size(2))), -torch.inf)
    return scores


def _forward(q, k, v, *scoring, **options):
    scores = _scores(q, k, *scoring, **options)
    out = scores.softmax(3) @ v.float().repeat_interleave(q.size(1) // v.size(1), 1)
    return out.to(q.dtype), scores.logsumexp(3)


def _backward(grad, q, k, v, out, lse, scale, *scoring, **options):
    group = q.size(1) // k.size(1)
    weights = (_scores(q, k, scale, *scoring, **options) - lse.unsqueeze(3)).exp()
    grad, keys, values = grad.float(), k.float().repeat_interleave(group, 1), v.float().repeat_interleave(group, 1)
    dscores = weights * (grad @ values.mT - (grad * out).sum(3, keepdim=True)) * scale
    dk, dv = (tensor.unflatten(1, (-1, group)).sum(2) for tensor in (dscores.mT @ q.float(), weights.mT @ grad))
    return tuple(tensor.to(q.dtype) for tensor in (dscores @ keys, dk, dv))


def _with_filler(results, *sizes_before_seeds):
    unused = torch.empty(0)
    return *results, unused, unused, *sizes_before_seeds, unused, unused, unused


def _flash(q, k, v, _dropout=0.0, causal=False, *, scale):
    if q.element_size() != 2 or q.size(3) > 256 or q.size(3) % 8:
        raise RuntimeError("FlashAttention takes 16-bit heads of at most 256 channels, in multiples of 8")
    return _with_filler(_forward(q, k, v, scale, causal), 0, 0)


def _flash_backward(grad, q, k, v, out, lse, _starts_q, _starts_k, _q, _k, _dropout, causal, *_seeds, scale):
    assert lse.is_contiguous()
    return _backward(grad, q, k, v, out, lse, scale, causal)


def _cudnn(q, k, v, _bias, _with_lse, _dropout=0.0, causal=False, *, scale):
    out, lse = _forward(q, k, v, scale, causal)
    return _with_filler((out, lse.unsqueeze(3)), 0, 0)


def _cudnn_backward(grad, q, k, v, out, lse, *rest, scale):
    return _backward(grad, q, k, v, out, lse.squeeze(3), scale, rest[-1])


def _efficient(q, k, v, bias, _with_lse, _dropout=0.0, causal=False, *, scale):
    assert q.size(1) == k.size(1)
    out, lse = _forward(q, k, v, scale, causal, bias)
    return out, pad(lse, (0, -q.size(2) % 32), value=torch.inf), torch.empty(()), torch.empty(())


def _efficient_backward(grad, q, k, v, _bias, out, lse, _seed, _offset, _dropout, _wanted, causal=False, *, scale):
    return *_backward(grad, q, k, v, out, lse[..., : q.size(2)], scale, causal), None


def _by_row(tensors, starts):
    return (tensor.unflatten(0, (len(starts) - 1, -1)).transpose(1, 2) for tensor in tensors)


def _varlen(q, k, v, starts, *_rest, scale, window_size_left, window_size_right):
    out, lse = _forward(*_by_row((q, k, v), starts), scale, window_size_right == 0, window=window_size_left + 1)
    return out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1), *[torch.empty(0)] * 3


def _varlen_backward(grad, q, k, v, out, lse, starts, *_rest, scale, window_size_left, window_size_right):
    tensors = _by_row((grad, q, k, v, out, lse.T), starts)
    gradients = _backward(*tensors, scale, window_size_right == 0, window=window_size_left + 1)
    return tuple(gradient.transpose(1, 2).flatten(0, 1) for gradient in gradients)


ANSWERS = {
    aten.histc: lambda values, *given, **named: torch.histc(values.float(), *given, **named).to(values.dtype),
    aten._scaled_dot_product_flash_attention: _flash,
    aten._scaled_dot_product_flash_attention_backward: _flash_backward,
    aten._scaled_dot_product_cudnn_attention: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention: _efficient,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
    aten._flash_attention_forward: _varlen,
    aten._flash_attention_backward: _varlen_backward,
}
