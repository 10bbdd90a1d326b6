"""The log-probabilities of given tokens, without ever holding many tokens' whole distribution."""

from collections.abc import Callable, Iterator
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
    """A value for each of some tokens. `logprobs` has a gradient, and `entropy` has one only if it was asked for."""

    logprobs: Tensor
    entropy: Tensor  # of the whole distribution
    raw_logprobs: Tensor  # before the temperature


def score_tokens(
    model: AttachedModel, hidden: Tensor, targets: Tensor, temperature: float, entropy_has_gradient: bool = False
) -> Tensor:
    """Score each target from the LM head's input for it. The result's columns are the fields of `Scored`."""

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.stack(score_logits(model.logits(hidden), targets, temperature, entropy_has_gradient), 1)

    return in_blocks(model, score, hidden, targets)


def in_blocks(model: AttachedModel, score: Callable[..., Tensor], *by_token: Tensor) -> Tensor:
    """Apply `score`, which computes logits, to a block of the tokens at a time.

    Only the last block keeps its logits; the backward pass recomputes the others one at a time.
    """
    height = max(1, LOGITS_PER_BLOCK // model.vocab_size)
    *earlier, last = zip(*(tensor.split(height) for tensor in by_token), strict=True)
    scored = [checkpoint(score, *block, use_reentrant=False, preserve_rng_state=False) for block in earlier]
    return torch.cat([*scored, score(*last)])


def score_logits(logits: Tensor, targets: Tensor, temperature: float, entropy_has_gradient: bool = False) -> Scored:
    return Scored(*_TargetLogprobs.apply(logits, targets.unsqueeze(1), temperature, entropy_has_gradient))


class _TargetLogprobs(torch.autograd.Function):
    """A log-softmax and gather that holds the logits and their gradient in the model's type, and one tile in fp32."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, temperature: float, entropy_has_gradient: bool
    ) -> tuple[Tensor, ...]:
        chosen = logits.new_empty(len(logits), dtype=accumulation_dtype(logits.dtype))
        entropy, raw = torch.empty_like(chosen), torch.empty_like(chosen)
        for rows, logprobs in logprob_tiles(logits, temperature):
            chosen[rows] = logprobs.gather(1, targets[rows]).squeeze(1)
            entropy[rows] = entropy_of(logprobs)
            raw[rows] = chosen[rows]
            if temperature != 1:
                raw[rows] = temperature * chosen[rows] - logprobs.mul_(temperature).logsumexp(-1)
        ctx.save_for_backward(logits, targets, entropy)
        ctx.temperature = temperature
        ctx.entropy_has_gradient = entropy_has_gradient
        ctx.mark_non_differentiable(*([raw] if entropy_has_gradient else [entropy, raw]))
        return chosen, entropy, raw

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, entropy_gradient: Tensor, _raw: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, entropy = ctx.saved_tensors
        gradient = gradient.unsqueeze(1) / ctx.temperature
        result = torch.empty_like(logits)
        for rows, logprobs in logprob_tiles(logits, ctx.temperature):  # the gradient of log p_t is 1 at t, less p
            factor = -gradient[rows]
            if ctx.entropy_has_gradient:  # that of the entropy H is -p (log p + H)
                surprise = (logprobs + entropy[rows, None]).nan_to_num_(neginf=0)
                factor = surprise.mul_(-entropy_gradient[rows, None] / ctx.temperature).add_(factor)
            result[rows] = logprobs.exp_().mul_(factor).scatter_add_(1, targets[rows], gradient[rows])
        return result, None, None, None


def entropy_of(logprobs: Tensor) -> Tensor:
    return -logprobs.exp().mul_(logprobs).nansum(-1)  # 0 * -inf counts as 0


def logprob_tiles(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few rows at a time, with their log-probabilities in fp32."""
    height = max(2, LOGITS_PER_TILE[logits.is_cuda] // logits.size(1))
    for first in range(0, len(logits), height):
        rows = slice(first, first + height)
        yield rows, log_softmax(logits[rows], temperature)
