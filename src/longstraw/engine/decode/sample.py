"""The sample phase: responses decode in one batch against one copy of their parents' pages.

The batching is continuous: a response that ends gives its slot to the next one in the queue.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.rows import Row
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Progress, Span
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel

FLOPS_WORTH_COMPILING = 2e10


@dataclass(frozen=True)
class Start:
    """The place where a response begins."""

    parent: Span
    last_token: int  # the token that follows `parent`
    key: int  # seeds the response's noise
    on_end: Callable[[Trajectory], None] = field(default=lambda response: None, compare=False)


@torch.no_grad()
def sample(
    starts: Sequence[Start],
    sampling: Sampling,
    batch_size: int,
    progress: Progress,
    copies_weights: bool = False,
    captures: bool = False,
) -> list[Trajectory]:
    """Decode one response for each of `starts`, at most `batch_size` at a time.

    `copies_weights` allows a faster copy of the weights, and `captures` allows CUDA graphs.
    """
    model = starts[0].parent.model
    start_of = {Row(start.parent, start.key, [start.last_token]): start for start in starts}
    responses = {row: Trajectory(truncated=True) for row in start_of}
    for start in starts:
        model.rope.require_within(start.parent.rope_length, start.parent.stop + sampling.max_new_tokens)
    queue = deque(sorted(responses, key=lambda row: row.parent.rope_length))
    slots = min(batch_size, len(starts))
    with model.decoding(slots, copies_weights):
        compiles = is_worth_compiling(model, [start.parent.stop for start in starts], sampling.max_new_tokens)
        decoder = Decoder(model, sampling, slots, captures=captures, compiles=compiles)
        while queue or decoder.rows:
            while queue and decoder.can_add(queue[0]):
                decoder.add(queue.popleft())
            draws = decoder.step()
            for row, token, logprob in draws:
                if add_draw(responses[row], token, logprob, sampling, model):
                    decoder.remove(row)
                    start_of[row].on_end(responses[row])
            progress(len(draws))
    return list(responses.values())


def add_draw(response: Trajectory, token: int, logprob: float, sampling: Sampling, model: AttachedModel) -> bool:
    """Add a token to a response, and return whether that has ended."""
    _require_finite(logprob, model.lm.dtype)
    response.ids.append(token)
    response.logprobs.append(logprob)
    response.truncated = not sampling.ends(response.ids)
    return not response.truncated or len(response.ids) == sampling.max_new_tokens


def is_worth_compiling(model: AttachedModel, prompt_lengths: Sequence[int], tokens: int) -> bool:
    """Return whether a CPU has so much attention to do that a compiled kernel repays its second of compiling."""
    flops_per_pair = sum(layer.pairs.flops for layer in model.plan.layers if layer.pairs and layer.sees_all)
    pairs = sum(tokens * (length + tokens // 2) for length in prompt_lengths)
    return model.device.type == "cpu" and flops_per_pair * pairs >= FLOPS_WORTH_COMPILING


def _require_finite(logprob: float, dtype: torch.dtype) -> None:
    if math.isfinite(logprob):
        return
    if dtype == torch.float16:
        remedy = "float16 overflows on some models: use bfloat16 or float32"
    else:
        remedy = "check its weights, and lower the learning rate if training led here"
    raise UserError(f"The model's logits are not finite; {remedy}.")
