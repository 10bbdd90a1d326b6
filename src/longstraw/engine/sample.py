"""The sample phase: a group of responses decodes as one batch against one copy of its parent's pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from longstraw.engine.memory import DecodeMemory
from longstraw.engine.sampling import Sampling
from longstraw.engine.span import Progress, Span
from longstraw.errors import UserError


@dataclass
class Response:
    ids: list[int] = field(default_factory=list)  # with the end token, if it drew one
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one a token; none if they are not known
    truncated: bool = True  # it reached the length limit without ending
    mask: list[int] | None = None  # for a supplied one: 0 at a token that the model did not write


@torch.no_grad()
def sample(parent: Span, head: int, sampling: Sampling, keys: Sequence[int], progress: Progress) -> list[Response]:
    """One response for each noise key. `head` is the token that follows `parent` and starts each of them."""
    model = parent.model
    responses = [Response() for _ in keys]
    live = list(range(len(keys)))
    decoder = _Decoder(parent)
    tokens = torch.full((len(keys),), head, device=model.device)
    with model.running():
        for position in range(sampling.max_new_tokens):
            tokens, logprobs = sampling.draw(decoder.step(tokens), [keys[i] for i in live], position)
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
                live, tokens = [live[row] for row in rows], tokens[rows]
                decoder.keep(rows)
    return responses


class _Decoder:
    """Runs one token a row."""

    def __init__(self, parent: Span) -> None:
        self._parent = parent
        self._position = parent.stop
        self._memories: dict[int, DecodeMemory] = {}

    def step(self, tokens: Tensor) -> Tensor:
        model = self._parent.model
        hidden = model.hidden_states(tokens.unsqueeze(1), self._position, self._memory)
        self._position += 1
        return model.logits(hidden.squeeze(1))

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._parent.model.device)
        for memory in self._memories.values():
            memory.keep_rows(index)

    def _memory(self, layer: int) -> DecodeMemory:
        if layer not in self._memories:
            self._memories[layer] = DecodeMemory(self._parent, layer, self._position)
        self._memories[layer].start = self._position
        return self._memories[layer]


def _require_finite(logprob: float, dtype: torch.dtype) -> None:
    if not math.isfinite(logprob):
        remedy = (
            "float16 overflows on some models: use bfloat16 or float32"
            if dtype == torch.float16
            else ("check its weights, and lower the learning rate if training led here")
        )
        raise UserError(f"The model's logits are not finite; {remedy}.")
