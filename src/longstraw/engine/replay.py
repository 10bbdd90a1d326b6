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
from longstraw.engine.memory import SpanMemory
from longstraw.engine.span import Span, no_progress
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.state.store import require_whole_backward


@dataclass(frozen=True)
class Replay:
    """Each is `[responses, longest]`, padded on the right with zeros."""

    logprobs: Tensor
    entropy: Tensor  # of the whole next-token distribution; no gradient
    mask: Tensor  # true at a response's own tokens


def replay(parent: Span, head: int, responses: Sequence[Tensor], temperature: float, longest: int) -> Replay:
    """`head` is the token that follows `parent`, and whose logits give each response's first token.

    A response of more than `longest` tokens gets no graph of its own.
    """
    model = parent.model
    targets = pad_sequence(list(responses), batch_first=True).to(model.device, torch.long)
    lengths = torch.tensor([len(response) for response in responses], device=model.device)
    mask = torch.arange(targets.size(1), device=model.device) < lengths.unsqueeze(1)
    # Padding comes last, so under causal attention no real token sees it.
    inputs = torch.cat([torch.full_like(targets[:, :1], head), targets[:, :-1]], dim=1)
    if inputs.size(1) > longest:
        rows = zip(inputs, targets, mask, strict=True)
        scored = [_score_as_span(parent, ids[own], wanted[own], temperature) for ids, wanted, own in rows]
        logprobs, entropy = (_placed(torch.cat(parts), mask) for parts in zip(*scored, strict=True))
        return Replay(logprobs, entropy, mask)
    share, start = SequenceShard.of(model.cp_group, inputs.size(1)), parent.stop
    with model.running():
        hidden = model.own_hidden_states(inputs, start, share, lambda layer: SpanMemory(parent, layer, start, share))
        logprobs, entropy = _score(model, hidden, targets, mask, share, temperature)
    return Replay(logprobs, entropy, mask)


def _score(
    model: AttachedModel, hidden: Tensor, targets: Tensor, mask: Tensor, share: SequenceShard, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each rank scores the tokens that it has `hidden` of, and all get the whole result."""
    own = share.take(mask, 1).clone()
    own[0, 0] = True  # a rank with none to score still takes part in the backward pass
    scored = score_tokens(model, hidden[own], share.take(targets, 1)[own], temperature)
    logprobs, entropy = (share.whole(_placed(values, own), 1).where(mask, 0) for values in scored)
    return logprobs, entropy


def _placed(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def blocks(
    lengths: Sequence[int], max_tokens: int, max_responses: int, most_padding: float = math.inf
) -> list[list[int]]:
    """Indices of responses to replay together: similar in length, and at most `max_tokens` with padding.

    A longer response makes a block alone. A block also ends where it would take over `most_padding` to go on.
    """
    found: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[found[-1][0]] if found else 0
        padding = sum(longest - lengths[i] for i in (*found[-1], index)) if found else 0
        if found and len(found[-1]) < min(max_responses, max_tokens // longest) and padding <= most_padding:
            found[-1].append(index)
        else:
            found.append([index])
    return found


def _score_as_span(parent: Span, ids: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For a response too long for one graph: it is read like a prompt, and its backward pass is a sweep."""
    trained = [weight for weight in parent.model.lm.parameters() if weight.requires_grad]
    learns = torch.is_grad_enabled() and bool(trained)
    span = Span(parent.model, ids, parent.chunk_size, parent.page_size, keeps_gradient=learns, parent=parent)
    scored: list[tuple[Tensor, Tensor]] = []

    def score(tokens: slice, hidden: Tensor, share: SequenceShard) -> tuple[Tensor, Tensor]:
        wanted = targets[None, tokens]
        logprobs, entropy = _score(span.model, hidden, wanted, torch.ones_like(wanted).bool(), share, temperature)
        return logprobs[0], entropy[0]

    def sweep(gradient: Tensor) -> None:
        span.store.require_open()
        span.model.require_same_weights()
        with closing(span):
            span.sweep(no_progress, lambda tokens, *chunk: score(tokens, *chunk)[0] @ gradient[tokens])

    span.read(no_progress, lambda *chunk: scored.append(score(*chunk)))
    logprobs, entropy = (torch.cat(parts) for parts in zip(*scored, strict=True))
    if not learns:
        span.close()
    return _Swept.apply(logprobs, sweep, *trained) if learns else logprobs, entropy


class _Swept(torch.autograd.Function):
    """Gives values that were computed with no graph a backward pass, which adds to `weights` by itself."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sweep: Callable[[Tensor], None], *weights: Tensor) -> Tensor:
        ctx.sweep = sweep
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        require_whole_backward()
        sweep, ctx.sweep = ctx.sweep, None  # the response's pages go now, though its graph may be held
        if sweep is None:
            raise UserError("A response longer than chunk_size takes one backward pass. Add up its losses first.")
        sweep(gradient)
        return (None,) * len(ctx.needs_input_grad)
