"""The first pass through a model, which shows what its layers are given and what they keep."""

import torch

from longstraw.engine.memory import LayerState, SpanMemory
from longstraw.engine.span import Span
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import LayerPlan


@torch.no_grad()
def observe(model: AttachedModel) -> LayerPlan:
    """Run one token, and return the model's plan, corrected by the state that its layers kept.

    A layer refuses here any argument that it does not implement.
    """
    ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    empty_span = Span(model, ids[0, :0], 1, 1, keeps_gradient=False)
    states: list[LayerState] = []

    def memory(layer: int) -> SpanMemory:
        return SpanMemory(empty_span, layer, 0, SequenceShard(model.cp_group), states.append)

    model.hidden_states(ids, 0, memory)
    paged_per_token = 0
    for state in states:
        if state.paged:
            paged_per_token += ceil_div(sum(each.size(1) * each.size(3) for each in state.tensors), state.stride)
    return model.plan.as_observed(len(states), paged_per_token)
