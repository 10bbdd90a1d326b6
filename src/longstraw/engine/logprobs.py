"""The log-probabilities of given tokens, without ever holding many tokens' whole distribution."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from longstraw.engine.decode.sampling import log_softmax
from longstraw.models.attach import AttachedModel
from longstraw.specs.tiles import LOGITS_PER_BLOCK, LOGITS_PER_TILE
from longstraw.state.pages import accumulation_dtype


class Scored(NamedTuple):
    """A value for each of some tokens. Only `logprobs` has a gradient."""

    logprobs: Tensor
    entropy: Tensor  # of the whole distribution
    raw_logprobs: Tensor  # before the temperature


def score_tokens(model: AttachedModel, hidden: Tensor, targets: Tensor, temperature: float) -> Scored:
    """Score each target from the LM head's input for it.

    Only the last block keeps its logits; the backward pass recomputes the others one at a time.
    """

    def score(hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        return _TargetLogprobs.apply(model.logits(hidden), targets.unsqueeze(1), temperature)

    height = max(1, LOGITS_PER_BLOCK // model.vocab_size)
    *earlier, last = zip(hidden.split(height), targets.split(height), strict=True)
    scored = [checkpoint(score, *block, use_reentrant=False, preserve_rng_state=False) for block in earlier]
    return concatenate([*scored, score(*last)])


def concatenate(parts: Sequence[Sequence[Tensor]]) -> Scored:
    return Scored(*map(torch.cat, zip(*parts, strict=True)))


class _TargetLogprobs(torch.autograd.Function):
    """A log-softmax and gather that holds the logits and their gradient in the model's type, and one tile in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, ...]:
        chosen = logits.new_empty(len(logits), dtype=accumulation_dtype(logits.dtype))
        entropy, raw = torch.empty_like(chosen), torch.empty_like(chosen)
        for rows, logprobs in logprob_tiles(logits, temperature):
            chosen[rows] = logprobs.gather(1, targets[rows]).squeeze(1)
            entropy[rows] = -logprobs.exp().mul_(logprobs).nansum(-1)  # 0 * -inf counts as 0
            raw[rows] = chosen[rows]
            if temperature != 1:
                raw[rows] = temperature * chosen[rows] - logprobs.mul_(temperature).logsumexp(-1)
        ctx.save_for_backward(logits, targets)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(entropy, raw)
        return chosen, entropy, raw

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_others: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        gradient = gradient.unsqueeze(1) / ctx.temperature
        result = torch.empty_like(logits)
        for rows, logprobs in logprob_tiles(logits, ctx.temperature):  # the gradient of log p_t is 1 at t, less p
            result[rows] = logprobs.exp_().mul_(-gradient[rows]).scatter_add_(1, targets[rows], gradient[rows])
        return result, None, None


def logprob_tiles(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few rows at a time, with their log-probabilities in fp32."""
    height = max(2, LOGITS_PER_TILE[logits.is_cuda] // logits.size(1))
    for first in range(0, len(logits), height):
        rows = slice(first, first + height)
        yield rows, log_softmax(logits[rows], temperature)
