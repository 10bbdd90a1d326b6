"""The sample phase: responses decode as one batch against one copy of their parents' pages."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Progress, Span
from longstraw.errors import UserError


@dataclass(frozen=True)
class Start:
    """The place where a response begins."""

    parent: Span
    last_token: int  # the token that follows `parent`
    key: int  # seeds the response's noise


def sample(
    starts: Sequence[Start],
    sampling: Sampling,
    batch_size: int,
    progress: Progress,
    merges_lora: bool = False,
    captures: bool = False,
) -> list[Trajectory]:
    """Decode one response for each of `starts`, at most `batch_size` at a time. `captures` turns on CUDA graphs."""
    responses = []
    with starts[0].parent.model.decoding(merges_lora):
        for first in range(0, len(starts), batch_size):
            batch = starts[first : first + batch_size]
            with closing(Decoder([start.parent for start in batch], captures)) as decoder:
                responses += _sample_batch(decoder, batch, sampling, progress)
    return responses


@torch.no_grad()
def _sample_batch(
    decoder: Decoder, starts: Sequence[Start], sampling: Sampling, progress: Progress
) -> list[Trajectory]:
    model = starts[0].parent.model
    responses = [Trajectory(truncated=True) for _ in starts]
    live = list(range(len(starts)))  # the response that each row of the batch decodes
    tokens = torch.tensor([start.last_token for start in starts], device=model.device)
    for position in range(sampling.max_new_tokens):
        tokens, logprobs = sampling.draw(decoder.step(tokens), [starts[i].key for i in live], position)
        model.cp_group.broadcast([tokens, logprobs])  # or rounding could make the ranks draw different tokens
        for i, token, logprob in zip(live, tokens.tolist(), logprobs.tolist(), strict=True):
            _require_finite(logprob, model.lm.dtype)
            responses[i].ids.append(token)
            responses[i].logprobs.append(logprob)
            responses[i].truncated = not sampling.ends(responses[i].ids)
        progress(len(live))
        rows = [row for row, i in enumerate(live) if responses[i].truncated]
        if not rows:
            break
        if len(rows) < len(live):
            live = [live[row] for row in rows]
            tokens = tokens[rows]
            decoder.keep(rows)
    return responses


def _require_finite(logprob: float, dtype: torch.dtype) -> None:
    if math.isfinite(logprob):
        return
    if dtype == torch.float16:
        remedy = "float16 overflows on some models: use bfloat16 or float32"
    else:
        remedy = "check its weights, and lower the learning rate if training led here"
    raise UserError(f"The model's logits are not finite; {remedy}.")
