"""One chunk's forward pass, which gives each layer's state for it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from longstraw.engine.memory import History, KeptResults, LayerState, SpanMemory
from longstraw.models.attach import AttachedModel
from longstraw.models.recompute import PassEnded
from longstraw.parallel.context_parallel import SequenceShard

# Called with the LM head's input for this rank's shard of the chunk, and with that shard.
HiddenOutput = Callable[[Tensor, SequenceShard], Tensor | None]


def run_chunk(
    model: AttachedModel,
    history: History,
    ids: Tensor,
    start: int,
    output: HiddenOutput | None = None,
    kept_results: KeptResults | None = None,
    recomputes_layers: bool = False,
) -> tuple[list[LayerState], Tensor | None]:
    """Run `ids` from position `start` on. Return each layer's state for them, and what `output` makes of them."""
    ids = ids.to(model.device, torch.long)
    found: list[LayerState] = []
    shard = SequenceShard.of(model.cp_group, len(ids))

    def record(state: LayerState) -> None:
        found.append(state)
        model.note_roots(state.tensors)
        if output is None and len(found) == model.num_states:
            raise PassEnded  # nothing after the last layer's state is ever used

    def memory(layer: int) -> SpanMemory:
        return SpanMemory(history, layer, start, shard, record, kept_results)

    value = None
    with suppress(PassEnded):
        hidden = model.own_hidden_states(ids[None], start, shard, memory, recomputes_layers, history.rope_length)
        if output:
            value = output(hidden, shard)
    states, found = found, []  # the graph holds `record`, which must not hold the graph
    return states, value
