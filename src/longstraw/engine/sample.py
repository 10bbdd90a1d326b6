"""The sample phase: a group of responses decodes as one batch against one copy of its parent's pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from longstraw.attention.paged import decode_attention
from longstraw.engine.sampling import Sampling
from longstraw.engine.span import Progress, Span
from longstraw.errors import UserError

_GROWTH = 128  # tokens by which the responses' own state is extended when full


@dataclass
class Response:
    ids: list[int] = field(default_factory=list)  # with the end token, if it drew one
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one a token
    truncated: bool = True  # it reached the length limit without ending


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
    """Runs one token a row, and holds the keys and values of the rows' own tokens."""

    def __init__(self, parent: Span) -> None:
        self._parent = parent
        self._length = 0
        self._own: dict[int, list[Tensor]] = {}  # by layer, each [rows, heads, capacity, width]

    def step(self, tokens: Tensor) -> Tensor:
        model = self._parent.model
        hidden = model.hidden_states(tokens.unsqueeze(1), self._parent.stop + self._length, self._attend)
        self._length += 1
        return model.logits(hidden.squeeze(1))

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._parent.model.device)
        for layer, tensors in self._own.items():
            self._own[layer] = [tensor.index_select(0, index) for tensor in tensors]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if self._length % _GROWTH == 0:
            held = self._own.get(layer, [k[:, :, :0], v[:, :, :0]])
            self._own[layer] = [torch.nn.functional.pad(tensor, (0, 0, 0, _GROWTH)) for tensor in held]
        keys, values = (tensor[:, :, : self._length + 1] for tensor in self._own[layer])
        keys[:, :, -1:], values[:, :, -1:] = k, v
        return decode_attention(q, keys, values, partial(self._parent.past, layer), scale)


def _require_finite(logprob: float, dtype: torch.dtype) -> None:
    if not math.isfinite(logprob):
        remedy = (
            "float16 overflows on some models: use bfloat16 or float32"
            if dtype == torch.float16
            else ("check its weights, and lower the learning rate if training led here")
        )
        raise UserError(f"The model's logits are not finite; {remedy}.")
