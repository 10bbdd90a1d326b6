"""How one token is drawn from logits, and when a response ends."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from longstraw.errors import UserError

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


def noise_key(*parts: int) -> int:
    """Return a seed that depends on every one of `parts` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class Noise:
    """The random numbers of each slot's next draw. They depend only on its row's key and its count of earlier draws."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        self._wanted: Sequence[tuple[int, int] | None] = ()
        self._held: list[tuple[int, int] | None] = [None] * slots
        self._uniform: Tensor | None = None  # made at the first draw, which shows how many logits a row has

    def prepare(self, draws: Sequence[tuple[int, int] | None]) -> None:
        """Make the numbers for each slot's key and count, unless it has them. An empty slot has None."""
        self._wanted = draws
        if self._uniform is None:
            return
        for slot, draw in enumerate(draws):
            if draw and draw != self._held[slot]:
                self._uniform[slot].uniform_(generator=self._generator.manual_seed(noise_key(*draw)))
                self._held[slot] = draw

    def gumbel(self, rows: int, logits: int) -> Tensor:
        """Return the prepared noise of the first `rows` slots."""
        if self._uniform is None:
            self._uniform = torch.zeros(len(self._held), logits, dtype=torch.float32, device=self._generator.device)
            self.prepare(self._wanted)
        # A draw of exactly 0 would give -inf, and rule out even the only token that a filter has left.
        return self._uniform[:rows].clamp(min=2.0**-25).log_().neg_().log_().neg_()


@dataclass(frozen=True)
class Sampling:
    """The settings of sampling. Bad ones raise `UserError`."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    end_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    tokenizer: Any = None
    # A server reports a draw's log-probability as vLLM does: from before the temperature, or from after the filters.
    logprobs_mode: LogprobsMode | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens must be at least 1": self.max_new_tokens >= 1,
            "min_new_tokens must be from 0 to max_new_tokens": 0 <= self.min_new_tokens <= self.max_new_tokens,
            "temperature must be 0 or more": 0 <= self.temperature < torch.inf,
            "top_k must be 0 or more": self.top_k >= 0,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "min_p must be from 0 to 1": 0 <= (self.min_p or 0) <= 1,
            "a stop string cannot be empty": all(self.stop_strings),
            "stop_strings needs tokenizer=": self.tokenizer is not None or not self.stop_strings,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"Cannot sample: {rule}.")

    def draw(self, logits: Tensor, noise: Noise, drawn: Tensor, seen: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a token for each row of `logits`, and its log-probability before any filter, as replay gives it.

        `drawn` counts each row's earlier draws. The draw is Gumbel-max, with noise set by the row's key and that count.
        So a response does not depend on its batch, and rounding changes a draw only where two scores nearly tie.
        `seen` marks each row's earlier tokens, for the repetition penalty.
        """
        scores = logprobs = log_softmax(logits, self.temperature or 1.0)
        if seen is not None:
            wide = logits.to(logprobs.dtype)
            penalized = torch.where(wide < 0, wide * self.repetition_penalty, wide / self.repetition_penalty)
            scores = log_softmax(penalized.where(seen[: len(wide), : wide.size(1)], wide), self.temperature or 1.0)
        if self.min_new_tokens:
            scores = scores.clone()
            is_too_early = drawn < self.min_new_tokens
            for token in self.end_tokens:
                if token < scores.size(1):
                    scores[:, token].masked_fill_(is_too_early, -torch.inf)
        if self.temperature:
            scores = self._filter(scores)
        if self.logprobs_mode == "processed_logprobs":
            logprobs = scores.log_softmax(-1)
        elif self.logprobs_mode == "raw_logprobs" and self.temperature not in (0, 1):
            logprobs = log_softmax(logits, 1)
        if self.temperature:
            scores = scores + noise.gumbel(*scores.shape)
        tokens = scores.argmax(-1)
        return tokens, logprobs.gather(1, tokens.unsqueeze(1)).squeeze(1)

    def ends(self, ids: Sequence[int]) -> bool:
        """Return whether the newest of a response's `ids` is an end token or completes a stop string."""
        if ids[-1] in self.end_tokens:
            return True
        if not self.stop_strings or len(ids) < self.min_new_tokens:
            return False
        # A token is at least one byte. The margin takes what decoding does to the start of a text.
        tail_tokens = max(len(stop.encode()) for stop in self.stop_strings) + 4
        tail = list(ids[-tail_tokens:])
        before = self.tokenizer.decode(tail[:-1])
        after = self.tokenizer.decode(tail)
        return any(after.rfind(stop) > before.rfind(stop) for stop in self.stop_strings)

    def _filter(self, scores: Tensor) -> Tensor:
        """Apply top-k, then top-p, then min-p, which is the order of transformers' `generate`."""
        if 0 < self.top_k < scores.size(1):
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            ranked, order = scores.softmax(-1).sort(descending=True, stable=True)
            beyond = ranked.cumsum(-1) - ranked >= self.top_p
            scores = scores.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
        if self.min_p:
            relative = (scores - scores.amax(-1, keepdim=True)).exp()
            scores = scores.masked_fill(relative < self.min_p, -torch.inf)
        return scores


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Return the policy's log-probabilities, in fp32 or wider. Sampling and replay both take them from here."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def end_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Return every end token of the model's generation config, and the tokenizer's."""
    listed = model.generation_config.eos_token_id
    if not isinstance(listed, list | tuple):
        listed = [listed]
    tokens = [*listed, getattr(tokenizer, "eos_token_id", None)]
    return tuple(sorted({token for token in tokens if token is not None}))
