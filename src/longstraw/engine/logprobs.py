"""The log-probabilities of given tokens, without ever holding many tokens' whole distribution."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from longstraw.engine.decode.sampling import log_softmax
from longstraw.models.attach import AttachedModel
from longstraw.specs.tiles import LOGITS_PER_BLOCK, LOGITS_PER_TILE
from longstraw.state.pages import accumulation_dtype


def score_tokens(model: AttachedModel, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy of its distribution, from the LM head's input for it.

    Only the last block keeps its logits; the backward pass recomputes the others one at a time.
    """

    def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return _Chosen.apply(model.logits(hidden), targets.unsqueeze(1), temperature)

    height = max(1, LOGITS_PER_BLOCK // model.vocab_size)
    *earlier, last = zip(hidden.split(height), targets.split(height), strict=True)
    scored = [checkpoint(score, *block, use_reentrant=False, preserve_rng_state=False) for block in earlier]
    logprobs, entropy = zip(*scored, score(*last), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


class _Chosen(torch.autograd.Function):
    """Holds the logits and their gradient in the model's type. All that is in fp32 is one tile."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        chosen, entropy = (logits.new_empty(len(logits), dtype=accumulation_dtype(logits.dtype)) for _ in range(2))
        for rows, logprobs in tiles(logits, temperature):
            chosen[rows] = logprobs.gather(1, targets[rows]).squeeze(1)
            entropy[rows] = -logprobs.exp().mul_(logprobs).nansum(-1)  # 0 * -inf counts as 0
        ctx.save_for_backward(logits, targets)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        gradient, found = gradient.unsqueeze(1) / ctx.temperature, torch.empty_like(logits)
        for rows, logprobs in tiles(logits, ctx.temperature):  # the slope of log p_t is (1 at t) - p
            found[rows] = logprobs.exp_().mul_(-gradient[rows]).scatter_add_(1, targets[rows], gradient[rows])
        return found, None, None


def tiles(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    height = max(2, LOGITS_PER_TILE[logits.is_cuda] // logits.size(1))
    for first in range(0, len(logits), height):
        rows = slice(first, first + height)
        yield rows, log_softmax(logits[rows], temperature)
