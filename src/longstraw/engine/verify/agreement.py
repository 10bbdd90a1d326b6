"""The check that the engine gives a model's own log-probabilities and gradient, run on a miniature of the model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.engine.verify.comparison import (
    ATTEMPTS,
    FLOAT32_TOLERANCE,
    Difference,
    by_autograd,
    by_engine,
    draw_text,
    float32_tolerance,
)
from longstraw.engine.verify.first_pass import observe
from longstraw.engine.verify.miniature import miniature
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel
from longstraw.models.code import CodeIndex, custom_hook_ids
from longstraw.models.devices import is_out_of_memory
from longstraw.models.fused.find import FusedForwards
from longstraw.models.refusal import refuse
from longstraw.models.rope import position_limit
from longstraw.models.stock import in_float32, selecting_at_most

_PROMPT_TOKENS = 33  # two chunks, and the token that starts the responses
_CHUNK_SIZE = 16
_RESPONSES = 2
_RESPONSE_TOKENS = 4
_SELECTED_KEYS = 12
_MOST_NAMED_MODULES = 3


def require_agreement(model: nn.Module, lm: Any, fused: FusedForwards, repeated: Collection[nn.Module]) -> None:
    """Refuse the model unless the engine, with these fused forwards, agrees with plain autograd on it.

    `lm` is the transformers model inside `model`, and its `repeated` blocks need not run. The check involves no other
    rank, and leaves no trace.
    """
    try:
        with miniature(model, lm, repeated, cuts_vocabulary=True) as weights:
            _compare(model, lm, fused, weights)
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        # Some models cannot do without a block, such as one whose keys later blocks share, or without a token.
        with miniature(model, lm, (), cuts_vocabulary=False) as weights:
            _compare(model, lm, fused, weights)


def _compare(model: nn.Module, lm: Any, fused: FusedForwards, weights: Sequence[Tensor]) -> None:
    """Compare in fp32 whatever the model's type, so that rounding cannot hide a fault."""
    generator = torch.Generator().manual_seed(0)
    with in_float32(lm), selecting_at_most(lm, _SELECTED_KEYS):
        attached = AttachedModel(model, fused)
        observe(attached)  # a longer pass could fail before a layer has named the cause
        for _ in range(ATTEMPTS):
            ids = _draw_ids(attached, generator)
            text = draw_text(ids, _RESPONSES, _RESPONSE_TOKENS)
            with _probing_embeddings(attached, ids) as probe:
                leaves = [probe, *weights]
                found = by_engine(attached, text, leaves, _CHUNK_SIZE, exact=True)
                wanted = by_autograd(attached, text, leaves)
                if not wanted.logprobs.isfinite().all():
                    raise UserError("The model's own logits are not finite. Look for NaN or infinity in its weights.")
                # Apart, since the embeddings' gradient is usually far larger than the weights'.
                gaps = [Difference.between(found, wanted, part) for part in (slice(0, 1), slice(1, None))]
                if all(gap.is_within(FLOAT32_TOLERANCE) for gap in gaps):
                    return
                tolerance = float32_tolerance(attached, text, leaves, wanted)
                if all(gap.is_within(tolerance) for gap in gaps):
                    return
    error = max(gap.relative_error for gap in gaps)
    refuse(
        "it mixes tokens or counts positions in a way that is not implemented: read in chunks, its gradient is "
        f"off by {error:.2%}. {_likely_cause(model, lm)}"
    )


def _likely_cause(model: nn.Module, lm: Any) -> str:
    """Return a sentence that names the modules which have a user's code or hook, if there are any."""
    index = CodeIndex()
    paths = {module: path for path, module in lm.named_modules()}
    suspects = []
    for module in model.modules():
        if index.is_custom(module) or custom_hook_ids(module):
            name = type(module).__name__
            suspects.append(f"{paths[module]} ({name})" if paths.get(module) else name)
    if not suspects:
        return "If this model was accepted before, the cause is a patch to transformers or a new release of it"
    return f"There is custom code or a hook on {', '.join(suspects[:_MOST_NAMED_MODULES])}"


def _draw_ids(model: AttachedModel, generator: torch.Generator) -> Tensor:
    """Draw a prompt and responses from the middle of the vocabulary, which has no tokens for padding or images."""
    prompt_tokens = _PROMPT_TOKENS
    if limit := position_limit(model.config):
        prompt_tokens = min(prompt_tokens, limit - _RESPONSE_TOKENS)
    tokens = prompt_tokens + _RESPONSES * _RESPONSE_TOKENS
    return torch.randint(model.vocab_size // 4, model.vocab_size // 2, (tokens,), generator=generator, device="cpu")


@contextmanager
def _probing_embeddings(model: AttachedModel, ids: Tensor) -> Iterator[Tensor]:
    """Yield a leaf whose gradient is that of the embeddings of `ids`. It passes through every layer, and is small."""
    embedding = model.lm.get_input_embeddings()
    distinct = ids.unique().to(model.device)
    probe = torch.zeros(len(distinct), embedding.weight.size(1), device=model.device, requires_grad=True)

    def add_probe(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = torch.searchsorted(distinct, inputs[0].contiguous()).clamp_(max=len(distinct) - 1)
        return output + probe[rows]

    with embedding.register_forward_hook(add_probe):
        yield probe
