"""Running a stock transformers model with the engine's layers patched in, and leaving it as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.compat.registries import child_slots
from longstraw.errors import StalePagesError
from longstraw.models.fused.find import FusedForwards
from longstraw.models.fused.lora import FusedLora
from longstraw.models.layers.attention import ATTEND, IMPLEMENTATION
from longstraw.models.layers.find import find_layers, plan_of, text_decoder
from longstraw.models.patching import repeatable, replaced
from longstraw.models.refusal import refuse
from longstraw.models.sharding.weights import sharding_of
from longstraw.models.support import causal_lm, require_real_weights
from longstraw.models.version import WeightsVersion
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.parallel.groups import RankGroup
from longstraw.specs.placement import StateShape
from longstraw.state.memory import Memory

# Returns the memory for a layer's number, which counts the stateful calls of one forward pass.
Memories = Callable[[int], Memory]


class AttachedModel:
    """One version of a model's weights, as the engine runs them.

    The model is changed only inside `running()`. Between engine calls it is the stock model, so several
    prompts can be open on it and its owner can call it.
    """

    def __init__(self, model: nn.Module, fused: FusedForwards) -> None:
        """Use `attach`, which checks the model first."""
        self.outermost = model  # what its owner calls: `lm`, or PEFT's wrapper around it
        self.lm = causal_lm(model)
        require_real_weights(self.lm)
        self.config = self.lm.config.get_text_config()
        self.layers = find_layers(self.lm)
        self._modules = list(self.lm.modules())
        self._fused_forwards = fused.find(self._modules)
        self.plan = plan_of(self.lm, self.layers, self._fused_forwards)
        # How many layer calls keep state. Some models run a layer twice, so the first whole pass counts them.
        self.num_states: int | None = None
        self.vocab_size: int = self.lm.get_input_embeddings().weight.size(0)
        self.device: torch.device = self.lm.device
        self.cp_group = RankGroup()
        self._sharding = sharding_of(self.lm)
        self._decoder = text_decoder(self.lm)
        # The name of the child that holds the decoder. With an image encoder, it holds that too.
        self._trunk = next(name for name, part in self.lm.named_children() if self._decoder in part.modules())
        self._version = WeightsVersion(self._modules)
        # The sweep must recompute what the read computed, whatever autocast says by then.
        self._autocast = torch.is_autocast_enabled(self.device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self.device.type)
        self._running = False
        self._memories: Memories | None = None
        self._calls = 0

    def require_same_weights(self) -> None:
        """Raise `StalePagesError` if the weights or adapters have changed since the model was attached."""
        if not self._version.is_current():
            raise StalePagesError(
                "The model's weights or adapters changed after this prompt was read. Call prompt.backward() "
                "before optimizer.step(), and read the prompt again after every update."
            )

    def state_shape(self, tokens: int, chunk_size: int, page_size: int, keeps_gradient: bool) -> StateShape:
        """Return the sizes of the state that a span of so many tokens keeps."""
        item_bytes = self.lm.dtype.itemsize
        return StateShape(self.plan, item_bytes, tokens, chunk_size, page_size, keeps_gradient, self.cp_group.size)

    def note_roots(self, tensors: Iterable[Tensor]) -> None:
        """Say, from inside a layer, that a backward pass may begin at these, so that its weights are gathered then."""
        if self._sharding:
            self._sharding.units.note_roots(tensors)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Patch the engine's layers and the fused forwards into the model. Nested uses change nothing more."""
        with ExitStack() as undo:
            if not self._running:
                undo.enter_context(replaced(vars(self), "_running", True))
                undo.enter_context(repeatable(self._modules, IMPLEMENTATION))
                if self._sharding:
                    undo.enter_context(self._sharding.running())
                for module, forward in self._fused_forwards.items():
                    undo.enter_context(replaced(vars(module), "forward", forward))
                for layer in self.layers:
                    for name, value in layer.patches(self._next_memory).items():
                        undo.enter_context(replaced(vars(layer.module), name, value))
            yield

    @contextmanager
    def decoding(self, merges_lora: bool) -> Iterator[None]:
        """Run the model for many small passes with no gradient. Merging LoRA takes a copy of the adapted weights."""
        with self.running(), ExitStack() as undo:
            for module, forward in self._fused_forwards.items():
                if isinstance(forward, FusedLora):
                    prepared = forward.for_decoding(merges_lora and not self._autocast)
                    undo.enter_context(replaced(vars(module), "forward", prepared))
            yield

    def hidden_states(self, ids: Tensor, start: int | Tensor, memories: Memories) -> Tensor:
        """Return the input of the LM head for `ids`, `[batch, tokens]`, whose first column is at position `start`.

        As a tensor of `[batch, 1]`, `start` gives each row its own position.
        """
        positions = (torch.arange(ids.size(1), device=self.device) + start).expand_as(ids)
        with self.remembering(memories):
            output = self._decoder(input_ids=ids, position_ids=positions, use_cache=False, return_dict=True)
        return output.last_hidden_state

    def own_hidden_states(self, ids: Tensor, start: int, share: SequenceShard, memories: Memories) -> Tensor:
        """Return `hidden_states` for this rank's shard of the tokens."""
        return self.hidden_states(share.take(ids, 1), start + share.own(ids.size(1)).start, memories)

    @contextmanager
    def remembering(self, memories: Memories) -> Iterator[None]:
        """Run the model for one pass, in which each layer that keeps state gets its memory from `memories`."""
        self._calls = 0
        with self.running(), self._precision(), replaced(vars(self), "_memories", memories):
            yield
        self.num_states = self.num_states or self._calls
        if self._calls != self.num_states or not self._calls:
            refuse(f"one pass called {self._calls} layers that keep state, and another {self.num_states}")

    @contextmanager
    def wrapping_layers(self, wrapper: Callable[..., Tensor]) -> Iterator[None]:
        """Send each call that uses a memory to `wrapper`, which gets the function and then its arguments."""
        with self.running(), ExitStack() as undo:
            for layer in self.layers:
                attributes = vars(layer.module)
                name = ATTEND if ATTEND in attributes else "forward"
                undo.enter_context(replaced(attributes, name, partial(wrapper, attributes[name])))
            yield

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, `[tokens, vocabulary]`, for the LM head's input, `[tokens, width]`.

        Some families scale or cap their logits after the LM head. So this runs the model's own forward, with
        a stand-in for the layers that hands it `hidden`.
        """
        stand_in = _TrunkStandIn(child_slots(self.lm)[self._trunk], _TrunkOutput(hidden.unsqueeze(0)))
        with self.running(), self._precision(), replaced(child_slots(self.lm), self._trunk, stand_in):
            return self.lm(inputs_embeds=hidden.unsqueeze(0), use_cache=False, return_dict=True).logits.squeeze(0)

    def next_logits(self, ids: Tensor, starts: Tensor, memories: Memories) -> Tensor:
        """Return the logits, `[batch, vocabulary]`, after one more token in each row."""
        return self.logits(self.hidden_states(ids, starts, memories).squeeze(1))

    def _next_memory(self) -> Memory:
        assert self._memories is not None
        self._calls += 1
        return self._memories(self._calls - 1)

    def _precision(self) -> torch.autocast:
        # Autocast's cache would hand a cast made without a graph to a later pass that needs one.
        return torch.autocast(self.device.type, self._autocast_dtype, self._autocast, cache_enabled=False)


class _TrunkStandIn:
    """Stands in for the trunk, with its attributes and a given output. Some heads call its `decoder` instead."""

    def __init__(self, trunk: nn.Module, output: Any) -> None:
        self._trunk = trunk
        self._output = output

    def __call__(self, *_args: Any, **_kwargs: Any) -> Any:
        return self._output

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else getattr(self._trunk, name)


class _TrunkOutput:
    """A trunk's output that holds only the hidden states. Any other field that its family has is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
