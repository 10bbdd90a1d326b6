"""The replay phase: log-probabilities of given responses, with a graph that reaches their parent's pages."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence

from longstraw.engine.logprobs import Scored, concatenate, score_tokens
from longstraw.engine.span import Span, no_progress
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.store import require_whole_backward


@dataclass(frozen=True)
class Replay:
    """The result of a replay. Each tensor is `[responses, longest]`, padded on the right with zeros."""

    logprobs: Tensor
    entropy: Tensor  # the entropy of the whole next-token distribution, with no gradient
    mask: Tensor  # true at a response's own tokens
    raw_logprobs: Tensor | None = None  # before the temperature, with no gradient


def replay(
    parent: Span,
    last_token: int,
    responses: Sequence[Tensor],
    temperature: float,
    longest: int,
) -> Replay:
    """Score responses in one padded batch. `last_token` follows `parent`, and predicts each response's first token.

    A response of more than `longest` tokens is too long for one graph. It becomes a span.
    """
    model = parent.model
    targets = pad_sequence(list(responses), batch_first=True).to(model.device, torch.long)
    lengths = torch.tensor([len(response) for response in responses], device=model.device)
    mask = torch.arange(targets.size(1), device=model.device) < lengths.unsqueeze(1)
    # Padding comes last, so under causal attention no real token sees it.
    inputs = torch.cat([torch.full_like(targets[:, :1], last_token), targets[:, :-1]], dim=1)
    if inputs.size(1) <= longest:
        with model.running():
            hidden, shard = parent.forward_after(inputs)
            logprobs, entropy, raw = _score(model, hidden, targets, mask, shard, temperature)
        return Replay(logprobs, entropy, mask, raw)

    scored = []
    for row_inputs, row_targets, is_real in zip(inputs, targets, mask, strict=True):
        scored.append(_score_as_span(parent, row_inputs[is_real], row_targets[is_real], temperature))
    logprobs, entropy, raw = (_scatter(values, mask) for values in concatenate(scored))
    return Replay(logprobs, entropy, mask, raw)


def plan_blocks(
    lengths: Sequence[int], max_tokens: int, max_responses: int, most_padding: float = math.inf
) -> list[list[int]]:
    """Return the indices of responses to replay together: similar in length, and at most `max_tokens` with padding.

    A longer response makes a block alone. A block also ends where it would take over `most_padding` to go on.
    """

    def can_join(block: list[int], index: int) -> bool:
        longest = lengths[block[0]]
        padding = sum(longest - lengths[i] for i in (*block, index))
        return len(block) < min(max_responses, max_tokens // longest) and padding <= most_padding

    blocks: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if blocks and can_join(blocks[-1], index):
            blocks[-1].append(index)
        else:
            blocks.append([index])
    return blocks


def _score(
    model: AttachedModel, hidden: Tensor, targets: Tensor, mask: Tensor, shard: SequenceShard, temperature: float
) -> Scored:
    """Score the targets. Each rank scores its own tokens, and all get the whole result."""
    local_mask = shard.take(mask, 1).clone()
    local_mask[0, 0] = True  # a rank with none to score still takes part in the backward pass

    def gather(values: Tensor) -> Tensor:
        return shard.whole(_scatter(values, local_mask), 1).where(mask, 0)

    return Scored(
        *map(gather, score_tokens(model, hidden[local_mask], shard.take(targets, 1)[local_mask], temperature))
    )


def _scatter(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def _score_as_span(parent: Span, ids: Tensor, targets: Tensor, temperature: float) -> Scored:
    """Score one long response. It is read like a prompt, and its backward pass is a sweep."""
    model = parent.model
    trained = [weight for weight in model.lm.parameters() if weight.requires_grad]
    keeps_gradient = torch.is_grad_enabled() and bool(trained)
    if keeps_gradient:
        parent.place_gradient()  # every chunk of every response adds to it, so it comes before this span's state
    span = Span(
        model,
        ids,
        parent.chunk_size,
        parent.page_size,
        keeps_gradient,
        parent,
        recomputes_layers=parent.recomputes_layers,
    )
    scored: list[Scored] = []

    def score(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Scored:
        chunk_targets = targets[None, tokens]
        mask = torch.ones_like(chunk_targets).bool()
        return Scored(*(values[0] for values in _score(model, hidden, chunk_targets, mask, shard, temperature)))

    def record(tokens: slice, hidden: Tensor, shard: SequenceShard) -> None:
        scored.append(score(tokens, hidden, shard))

    def sweep(gradient: Tensor) -> None:
        def loss(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Tensor:
            return score(tokens, hidden, shard).logprobs @ gradient[tokens]

        span.store.require_open()
        model.require_same_weights()
        with closing(span):
            span.sweep(no_progress, loss)

    span.read(no_progress, record)
    whole = concatenate(scored)
    if not keeps_gradient:
        span.close()
        return whole
    return whole._replace(logprobs=_SweepOnBackward.apply(whole.logprobs, sweep, *trained))


class _SweepOnBackward(torch.autograd.Function):
    """Gives values that were computed with no graph a backward pass, which adds to the `weights`' gradient itself."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sweep: Callable[[Tensor], None], *weights: Tensor) -> Tensor:
        ctx.sweep = sweep
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        require_whole_backward()
        sweep = ctx.sweep
        ctx.sweep = None  # frees the response's pages, even if the caller holds on to the graph
        if sweep is None:
            raise UserError(
                "A response longer than chunk_size (in the trainer, replay_tokens) takes one backward pass. "
                "Add up its losses first."
            )
        sweep(gradient)
        return (None,) * len(ctx.needs_input_grad)
