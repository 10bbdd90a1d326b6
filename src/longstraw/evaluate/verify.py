"""Comparing the engine with plain autograd on a user's own model."""

from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.verify.admission import attach
from longstraw.engine.verify.comparison import (
    ATTEMPTS,
    FLOAT32_TOLERANCE,
    CheckText,
    Difference,
    by_autograd,
    by_engine,
    draw_text,
    float32_tolerance,
)
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel
from longstraw.models.load.prepare import prepare_model
from longstraw.models.load.source import ModelSource, find_source
from longstraw.models.stock import in_float32, selecting_at_most

RESPONSES = 2
RESPONSE_TOKENS = 16
_ADAPTER_NOISE = 0.002


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. Each difference is from the stock model in fp32."""

    config: LongStrawConfig  # the resolved settings
    layers: str
    text: str  # what the tokens are
    prompt_tokens: int
    index_topk: int | None  # the lowered value, or None if it was not lowered
    attempt: int  # from 1
    exact: Difference
    detached: Difference
    sampled: Difference | None  # one draw, if that gradient is set
    stock: Difference | None  # the stock model's own, in a 16-bit type
    tolerance: float  # the largest relative error that the exact gradient may have

    @property
    def passed(self) -> bool:
        logprob_tolerance = max(FLOAT32_TOLERANCE, 2 * self.stock.logprob_error) if self.stock else self.tolerance
        return self.exact.relative_error <= self.tolerance and self.exact.logprob_error <= logprob_tolerance


def verify(config: LongStrawConfig, prompt_tokens: int) -> Verification:
    if not config.objective_spec.model.uses_engine:
        raise UserError(f"verify checks the engine, which {config.objective} does not use: it runs the stock model.")
    source = find_source(config, None)
    config = source.settled(config)
    tokens = prompt_tokens + RESPONSES * RESPONSE_TOKENS
    if prompt_tokens + RESPONSE_TOKENS > source.context_length:
        raise UserError(f"prompt_tokens must be at most {source.context_length - RESPONSE_TOKENS:,} for this model.")
    set_seed(config.seed)
    ids, kind_of_text = _tokens(source, config, ATTEMPTS * tokens)
    model, config = prepare_model(config, source, None)
    for name, parameter in model.named_parameters():
        # B starts at zero, which would leave half of the adapter with no gradient.
        if "lora_B" in name and not parameter.any():
            torch.nn.init.normal_(parameter, std=_ADAPTER_NOISE)
    several_chunks = max(1, prompt_tokens // 4 - 1)
    config.chunk_size = several_chunks if config.chunk_size == "auto" else min(config.chunk_size, several_chunks)

    attached = attach(model)
    with selecting_at_most(attached.lm, max(1, prompt_tokens // 2)) as index_topk:
        for attempt, part in enumerate(ids.view(ATTEMPTS, -1), start=1):
            differences = _compare(attached, draw_text(part, RESPONSES, RESPONSE_TOKENS), config)
            found = Verification(
                config, str(source.plan), kind_of_text, prompt_tokens, index_topk, attempt, *differences
            )
            if found.passed:
                break
    return found


def _compare(
    model: AttachedModel, text: CheckText, config: LongStrawConfig
) -> tuple[Difference, Difference, Difference | None, Difference | None, float]:
    """Return the differences of the exact, detached, sampled and stock 16-bit gradients, and the tolerance."""
    trained = [parameter for parameter in model.lm.parameters() if parameter.requires_grad]
    with in_float32(model.lm):
        wanted = by_autograd(model, text, trained)

    def error(exact: bool, sweep_share: float | None = None, seed: int = 0) -> Difference:
        found = by_engine(model, text, trained, int(config.chunk_size), exact, sweep_share, seed)
        return Difference.between(found, wanted)

    exact = error(exact=True)
    detached = error(exact=False)
    sampled = error(True, config.sweep_share, config.seed) if config.gradient == "sampled" else None
    if model.lm.dtype.itemsize < 4:
        stock = Difference.between(by_autograd(model, text, trained), wanted)
        return exact, detached, sampled, stock, 2 * stock.relative_error
    tolerance = FLOAT32_TOLERANCE
    if not exact.is_within(tolerance):
        tolerance = float32_tolerance(model, text, trained, wanted)
    return exact, detached, sampled, None, tolerance


def _tokens(source: ModelSource, config: LongStrawConfig, count: int) -> tuple[Tensor, str]:
    vocabulary = source.config.get_text_config().vocab_size
    try:
        tokenizer: Any = source.load_tokenizer(config)
    except UserError:
        return torch.randint(vocabulary, (count,)), "random tokens (no tokenizer was found)"
    english = "\n".join(topics.values())[: 16 * count]
    ids = torch.tensor(tokenizer(english, add_special_tokens=False, verbose=False).input_ids)
    if ids.max() >= vocabulary:
        raise UserError(f"The tokenizer gives id {int(ids.max()):,}, but the model has {vocabulary:,} tokens.")
    return ids[torch.arange(count) % len(ids)], "English text"
