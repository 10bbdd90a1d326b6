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

from longstraw.engine.logprobs import score_tokens
from longstraw.engine.span import Span, no_progress
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.store import require_whole_backward

# Takes the LM head's input for some tokens, `[tokens, width]`, and their flat places in `[responses, longest]`.
# Returns some values for each of them, `[tokens, values]`.
Head = Callable[[AttachedModel, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Replay:
    """The result of a replay. Each tensor is `[responses, longest]`, padded on the right with zeros."""

    logprobs: Tensor
    entropy: Tensor  # the entropy of the whole next-token distribution, with no gradient unless a loss needs one
    mask: Tensor  # true at a response's own tokens
    raw_logprobs: Tensor | None = None  # before the temperature, with no gradient


def replay(
    through: Callable[[Head], Tensor],
    responses: Sequence[Tensor],
    device: torch.device,
    temperature: float,
    entropy_has_gradient: bool,
) -> Replay:
    """Return the log-probabilities of responses. `through` replays them through a head, as `replay_through` does."""
    targets, mask = padded(responses, device)

    def score(model: AttachedModel, hidden: Tensor, places: Tensor) -> Tensor:
        return score_tokens(model, hidden, targets.flatten()[places], temperature, entropy_has_gradient)

    logprobs, entropy, raw = through(score).unbind(2)
    return Replay(logprobs, entropy if entropy_has_gradient else entropy.detach(), mask, raw.detach())


def replay_through(head: Head, parent: Span, last_token: int, responses: Sequence[Tensor], longest: int) -> Tensor:
    """Return the values of `head` for responses in one padded batch, as `[responses, longest, values]`.

    `last_token` follows `parent`, and predicts each response's first token. A response of more than `longest` tokens is
    too long for one graph, and becomes a span.
    """
    model = parent.model
    targets, mask = padded(responses, model.device)
    places = torch.arange(mask.numel(), device=model.device).view_as(mask)
    # Padding comes last, so under causal attention no real token sees it.
    inputs = torch.cat([torch.full_like(targets[:, :1], last_token), targets[:, :-1]], dim=1)
    if inputs.size(1) <= longest:
        with model.running():
            hidden, shard = parent.forward_after(inputs)
            return _score(head, model, hidden, places, mask, shard)

    scored = []
    for row_inputs, row_places, is_real in zip(inputs, places, mask, strict=True):
        scored.append(_score_as_span(head, parent, row_inputs[is_real], row_places[is_real]))
    return _scatter(torch.cat(scored), mask)


def padded(responses: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the responses' ids as `[responses, longest]`, and a mask of their own tokens."""
    ids = pad_sequence(list(responses), batch_first=True).to(device, torch.long)
    lengths = torch.tensor([len(response) for response in responses], device=device)
    return ids, torch.arange(ids.size(1), device=device) < lengths.unsqueeze(1)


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
    head: Head, model: AttachedModel, hidden: Tensor, places: Tensor, mask: Tensor, shard: SequenceShard
) -> Tensor:
    """Apply the head. Each rank scores its own tokens, and all get the whole result."""
    local_mask = shard.take(mask, 1).clone()
    local_mask[0, 0] = True  # a rank with none to score still takes part in the backward pass
    values = head(model, hidden[local_mask], shard.take(places, 1)[local_mask])
    return shard.whole(_scatter(values, local_mask), 1).where(mask.unsqueeze(2), 0)


def _scatter(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(*mask.shape, values.size(1)).masked_scatter(mask.unsqueeze(2), values)


def _score_as_span(head: Head, parent: Span, ids: Tensor, places: Tensor) -> Tensor:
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
    scored: list[Tensor] = []

    def score(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Tensor:
        chunk_places = places[None, tokens]
        return _score(head, model, hidden, chunk_places, torch.ones_like(chunk_places).bool(), shard)[0]

    def record(tokens: slice, hidden: Tensor, shard: SequenceShard) -> None:
        scored.append(score(tokens, hidden, shard))

    def sweep(gradient: Tensor) -> None:
        def loss(tokens: slice, hidden: Tensor, shard: SequenceShard) -> Tensor:
            return (score(tokens, hidden, shard) * gradient[tokens]).sum()

        span.store.require_open()
        model.require_same_weights()
        with closing(span):
            span.sweep(no_progress, loss)

    span.read(no_progress, record)
    whole = torch.cat(scored)
    if not keeps_gradient:
        span.close()
        return whole
    return _SweepOnBackward.apply(whole, sweep, *trained)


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
