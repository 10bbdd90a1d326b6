"""Running a stock transformers model with the engine's layers patched in, and leaving it as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.compat.registries import child_slots
from longstraw.errors import StalePagesError
from longstraw.models.code import family_namespaces, is_custom
from longstraw.models.fused.find import FusedForwards
from longstraw.models.fused.frozen import frozen_forward
from longstraw.models.fused.gated import fused_mlp, mlp_saving_all
from longstraw.models.fused.interface import Forward
from longstraw.models.fused.lora import FusedLora
from longstraw.models.fused.norm import decoding_norm, fused_norm
from longstraw.models.fused.projections import decoding_projections, is_stock_linear
from longstraw.models.fused.rotary import ROTARY_FUNCTION, RotaryMatrices
from longstraw.models.layers.attention import IMPLEMENTATION
from longstraw.models.layers.find import find_layers, plan_of, text_decoder
from longstraw.models.layers.masks import never_packed, without_padding
from longstraw.models.patching import repeatable, replaced
from longstraw.models.recompute import Reentrant, blocks_of, call_recomputing
from longstraw.models.refusal import refuse
from longstraw.models.rope_by_length import LengthDependentRope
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
        self.rope = LengthDependentRope(self._modules)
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
        self._pass: _Pass | None = None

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
                undo.enter_context(without_padding())
                if self.device.type == "cuda":  # Triton launches on the current GPU, wherever its tensors are
                    undo.enter_context(torch.cuda.device(self.device))
                if self._sharding:
                    undo.enter_context(self._sharding.running())
                for module, forward in self._fused_forwards.items():
                    undo.enter_context(replaced(vars(module), "forward", forward))
                head = self.lm.get_output_embeddings()
                if self.device.type == "cpu" and is_stock_linear(head):
                    undo.enter_context(replaced(vars(head), "forward", partial(frozen_forward, head)))
                for layer in self.layers:
                    for name, value in layer.patches(self._next_memory).items():
                        undo.enter_context(replaced(vars(layer.module), name, value))
            yield

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer carries state from token to token."""
        return self.plan.boundary_bytes(self.lm.dtype.itemsize) > 0

    @property
    def decodes_from_tables(self) -> bool:
        """Whether all of its layer kinds do, so that rows may come and go while it decodes."""
        return all(layer.decodes_from_tables for layer in self.layers)

    def decoding(self, rows: int, copies_weights: bool) -> AbstractContextManager[None]:
        """Run the model for many passes of one token in about so many rows, with no gradient and few operators."""
        return self.decoding_with(self.decoding_forwards(rows, copies_weights))

    def decoding_forwards(self, rows: int, copies_weights: bool) -> dict[nn.Module, Forward]:
        """Return the modules' forwards for decoding. With `copies_weights`, they may hold a faster copy of those."""
        forwards: dict[nn.Module, Forward] = {}
        gathers_weights = self._sharding is not None and self._sharding.gathers_weights
        if gathers_weights:  # an adapted layer must call its base layer, and not read that one's weight
            adapted = (module for module, forward in self._fused_forwards.items() if isinstance(forward, FusedLora))
            forwards = {module: partial(type(module).forward, module) for module in adapted}
        elif not self._autocast:  # the weights are there, and are used in their own type
            with torch.no_grad():
                forwards.update(decoding_projections(self._text_modules(), self._fused_forwards, rows, copies_weights))
                forwards.update({norm: decoding_norm(norm) for norm in filter(fused_norm, self._fused_forwards)})
        return forwards

    @contextmanager
    def decoding_with(self, forwards: dict[nn.Module, Forward]) -> Iterator[None]:
        with self.running(), never_packed(), ExitStack() as undo:
            if self._sharding:
                undo.enter_context(self._sharding.decoding())
            for module, forward in forwards.items():
                undo.enter_context(replaced(vars(module), "forward", forward))
            # Some families would wait for the device to see whether a token is padding.
            undo.enter_context(replaced(vars(self._decoder), "warn_if_padding_and_no_attention_mask", lambda *_: None))
            for namespace in self._rotary_namespaces():
                undo.enter_context(replaced(namespace, ROTARY_FUNCTION, RotaryMatrices(namespace[ROTARY_FUNCTION])))
            yield

    def hidden_states(
        self, ids: Tensor, start: int | Tensor, memories: Memories, recomputes: bool = False, rope_length: int = 0
    ) -> Tensor:
        """Return the input of the LM head for `ids`, `[batch, tokens]`, whose first column is at position `start`.

        As a tensor of `[batch, 1]`, `start` gives each row its own position. With `recomputes`, a graph keeps only the
        input of each block, and the backward pass builds one block's graph at a time.
        """
        positions = (torch.arange(ids.size(1), device=self.device) + start).expand_as(ids)
        recomputes = recomputes and torch.is_grad_enabled()
        if self._sharding:
            self._sharding.begin_layers(len(ids))
        this_pass = _Pass(cache(memories) if recomputes else memories, rope_length)
        with self._in_pass(this_pass), ExitStack() as undo:
            if recomputes:
                for block in self._blocks:
                    forward = partial(self._call_recomputing, block, block.forward)
                    undo.enter_context(replaced(vars(block), "forward", forward))
            output = self._decoder(input_ids=ids, position_ids=positions, use_cache=False, return_dict=True)
        self.num_states = self.num_states or this_pass.calls
        if this_pass.calls != self.num_states or not this_pass.calls:
            refuse(f"one pass called {this_pass.calls} layers that keep state, and another {self.num_states}")
        return output.last_hidden_state

    def own_hidden_states(
        self, ids: Tensor, start: int, shard: SequenceShard, memories: Memories, recomputes: bool, rope_length: int
    ) -> Tensor:
        """Return `hidden_states` for this rank's shard of the tokens."""
        self.rope.require_within(rope_length, start + ids.size(1))
        own_start = start + shard.own(ids.size(1)).start
        return self.hidden_states(shard.take(ids, 1), own_start, memories, recomputes, rope_length)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, `[tokens, vocabulary]`, for the LM head's input, `[tokens, width]`.

        Some families scale or cap their logits after the LM head. So this runs the model's own forward, with
        a stand-in for the layers that hands it `hidden`.
        """
        if self._sharding:
            self._sharding.begin_head()
        stand_in = _TrunkStandIn(child_slots(self.lm)[self._trunk], _TrunkOutput(hidden.unsqueeze(0)))
        with self.running(), self._precision(), replaced(child_slots(self.lm), self._trunk, stand_in):
            return self.lm(inputs_embeds=hidden.unsqueeze(0), use_cache=False, return_dict=True).logits.squeeze(0)

    def _text_modules(self) -> list[nn.Module]:
        """Return the modules that a token passes through, which leaves out any encoder of images or sound."""
        head = self.lm.get_output_embeddings()
        return [*self._decoder.modules(), *(head.modules() if head else ())]

    def _rotary_namespaces(self) -> list[dict[str, Any]]:
        """Return the globals of the modeling files in which the layers find a stock rotary function."""
        namespaces = {id(names): names for layer in self.layers for names in family_namespaces(layer.module)}
        return [names for names in namespaces.values() if not is_custom(names.get(ROTARY_FUNCTION))]

    @cached_property
    def _blocks(self) -> list[nn.Module]:
        return list(dict.fromkeys(blocks_of(self._decoder, {layer.module for layer in self.layers})))

    @contextmanager
    def _in_pass(self, current: "_Pass") -> Iterator[None]:
        """Run the model for one pass, or a part of one, in which each layer that keeps state gets its next memory."""
        rope = self.rope.pinned(current.rope_length)
        with self.running(), self._precision(), rope, replaced(vars(self), "_pass", current):
            yield

    def _call_recomputing(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._pass is not None
        as_begun = replace(self._pass)
        mlps = [part for part in block.modules() if part in self._fused_forwards and fused_mlp(part)]

        def run(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as undo:
                for mlp in mlps:
                    undo.enter_context(replaced(vars(mlp), "forward", partial(mlp_saving_all, mlp)))
                return forward(*args, **kwargs)

        return call_recomputing(run, Reentrant(lambda: self._in_pass(replace(as_begun))), args, kwargs)

    def _next_memory(self) -> Memory:
        assert self._pass is not None
        self._pass.calls += 1
        return self._pass.memories(self._pass.calls - 1)

    def _precision(self) -> torch.autocast:
        # Autocast's cache would hand a cast made without a graph to a later pass that needs one.
        return torch.autocast(self.device.type, self._autocast_dtype, self._autocast, cache_enabled=False)


@dataclass
class _Pass:
    memories: Memories
    rope_length: int
    calls: int = 0  # how many layers that keep state have been called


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
