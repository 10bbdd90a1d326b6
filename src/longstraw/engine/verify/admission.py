"""A model's first contact with the engine. A family that the tests do not cover must match plain autograd here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from longstraw.engine.memory import LayerState, SpanMemory
from longstraw.engine.span import Span
from longstraw.engine.verify.comparison import (
    ATTEMPTS,
    FLOAT32_TOLERANCE,
    Difference,
    by_autograd,
    by_engine,
    draw_text,
    float32_tolerance,
)
from longstraw.models.attach import AttachedModel
from longstraw.models.refusal import refuse, refusing_failures
from longstraw.models.stock import in_float32, selecting_at_most
from longstraw.models.support import FAMILIES, causal_lm
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.parallel.groups import RankGroup
from longstraw.specs.layers import LayerPlan

_PROMPT_TOKENS, _CHUNK_SIZE, _RESPONSES, _RESPONSE_TOKENS, _SELECTED_KEYS = 40, 16, 2, 4, 12

# The models that have been admitted, each with its count of layers and its plan. A model is read again and again.
_admitted: WeakKeyDictionary[nn.Module, tuple[int, LayerPlan]] = WeakKeyDictionary()


def attach(model: nn.Module, cp_group: RankGroup | None = None) -> AttachedModel:
    """Raises `UnsupportedModelError` unless the engine runs `model` exactly. The ranks of `team` share its spans."""
    lm = causal_lm(model)
    with refusing_failures("attaching to it"):
        attached = AttachedModel(model)
    layers, plan = _admitted.get(lm, (0, attached.plan))
    if layers != len(attached.layers):
        with refusing_failures("running it in chunks"), torch.inference_mode(False):
            plan = _observe(attached)
            if lm.config.model_type not in FAMILIES:
                with torch.autocast(attached.device.type, enabled=False):
                    _require_agreement(AttachedModel(model, attached.num_states))  # one that knows no autocast
        _admitted[lm] = len(attached.layers), plan
    attached.plan, attached.num_states, attached.cp_group = plan, len(plan.layers), cp_group or attached.cp_group
    return attached


@torch.no_grad()
def _observe(model: AttachedModel) -> LayerPlan:
    """Run one token. Every layer sees its arguments, and is counted with what it keeps."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    nothing = Span(model, ids[0, :0], 1, 1, keeps_gradient=False)
    states: list[LayerState] = []
    model.hidden_states(
        ids, 0, lambda layer: SpanMemory(nothing, layer, 0, SequenceShard(model.cp_group), states.append)
    )
    paged = sum(tensor.numel() for state in states if state.paged for tensor in state.tensors)
    return model.plan.as_observed(len(states), paged)


def _require_agreement(model: AttachedModel) -> None:
    """In fp32 whatever the model's type, so that rounding cannot hide a fault."""
    generator = torch.Generator().manual_seed(0)
    tokens = _PROMPT_TOKENS + _RESPONSES * _RESPONSE_TOKENS
    for _ in range(ATTEMPTS):
        # From the middle of the vocabulary, where there are no tokens for padding or images.
        ids = torch.randint(model.vocab_size // 4, model.vocab_size // 2, (tokens,), generator=generator, device="cpu")
        text = draw_text(ids, _RESPONSES, _RESPONSE_TOKENS)
        with (
            _probing_embeddings(model, ids) as probe,
            in_float32(model.lm),
            selecting_at_most(model.lm, _SELECTED_KEYS),
        ):
            wanted = by_autograd(model, text, [probe])
            gap = Difference.between(by_engine(model, text, [probe], _CHUNK_SIZE, exact=True), wanted)
            if gap.is_within(FLOAT32_TOLERANCE) or gap.is_within(float32_tolerance(model, text, [probe], wanted)):
                return
    refuse(
        "it mixes tokens or counts positions in a way that is not implemented: read in chunks, its gradient is "
        f"off by {gap.relative_error:.2%}"
    )


@contextmanager
def _probing_embeddings(model: AttachedModel, ids: Tensor) -> Iterator[Tensor]:
    """Freeze the weights, and yield a leaf whose gradient is that of the embeddings of `ids`.

    That gradient passes through every layer, takes little memory, and leaves the weights' own untouched.
    """
    embedding, distinct = model.lm.get_input_embeddings(), ids.unique().to(model.device)
    probe = torch.zeros(len(distinct), embedding.weight.size(1), device=model.device, requires_grad=True)

    def add_probe(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + probe[torch.searchsorted(distinct, inputs[0].contiguous()).clamp_(max=len(distinct) - 1)]

    with embedding.register_forward_hook(add_probe), ExitStack() as undo:
        for parameter in model.lm.parameters():
            if parameter.requires_grad:
                undo.callback(parameter.requires_grad_)
                parameter.requires_grad_(False)
        yield probe
