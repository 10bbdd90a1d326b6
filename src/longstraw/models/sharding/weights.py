"""Shards a model's weights over the ranks: chooses which ones, loads only this rank's shards, and runs with them."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from longstraw.compat.pretrained import float32_patterns
from longstraw.compat.registries import parameter_slots
from longstraw.models.layers.find import text_decoder
from longstraw.models.patching import replaced
from longstraw.parallel.experts import ParallelExperts
from longstraw.parallel.fsdp import FsdpUnits, Unit
from longstraw.parallel.shards import as_shard, can_shard, is_shard, local_tensor, meta_shard
from longstraw.parallel.tensor_parallel import InPlaceLayer
from longstraw.parallel.world import World
from longstraw.specs.parallel_layout import ParallelLayout

_SHARDING = "_longstraw_sharding"  # the attribute under which a model holds its `ShardedWeights`


class ShardedWeights:
    """The FSDP units and the parallel experts of one model. All ranks make one together, once it has its adapter."""

    def __init__(self, lm: Any, world: World) -> None:
        self._world = world
        config, experts = lm.config.get_text_config(), _parallel_experts(lm, world.layout)
        self._experts = [
            ParallelExperts(each, config.hidden_size, config.num_experts_per_tok, world) for each in experts
        ]
        shards = {weight for weight in lm.parameters() if is_shard(weight)} - _parameters_of(experts)
        self.units = FsdpUnits(_blocks(lm), _outer_units(lm), shards, world)

        head = lm.get_output_embeddings()
        in_place = [module for name, module in lm.named_modules() if _decodes_in_place(name, module, shards)]
        self._in_place = [InPlaceLayer(module, world, is_divided=module is head) for module in in_place]
        self._held_to_decode = Unit([lm], shards - {module.weight for module in in_place}, world)
        self._is_decoding = False
        vars(lm)[_SHARDING] = self

    @property
    def gathers_weights(self) -> bool:
        """Whether the weights outside the routed experts are sharded too, and so are whole only while they run."""
        return self._world.layout.shards_weights

    def imitate_on_one_rank(self, lm: Any) -> None:
        """Have `lm`, whose weights are whole stand-ins, run the same forwards as here, but with no collective."""
        world = World()
        world.set_layout(ParallelLayout(expert_parallel=bool(self._experts)))
        ShardedWeights(lm, world)

    def begin_layers(self, rows: int) -> None:
        """Say that a pass through the layers begins, with so many rows in its batch."""
        kind = (self, "layers", self._is_decoding, torch.is_grad_enabled())
        self._world.scheduler.begin_pass(kind, rows if self._is_decoding else 0)

    def begin_head(self) -> None:
        """Say that a pass through the LM head begins. While decoding, it is the end of the token's one pass."""
        if not self._is_decoding:
            self._world.scheduler.begin_pass((self, "head"))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside the block, a forward pass gathers each unit's weights, and sends tokens to their experts' ranks."""
        with self.units.hooked(), ExitStack() as undo:
            for experts in self._experts:
                undo.enter_context(replaced(vars(experts.module), "forward", experts.forward))
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Inside the block, which must lie inside `running`, the weights are used where they lie.

        The few that no linear layer multiplies by, such as a router's, are gathered once for the whole block.
        """
        with self.units.paused(), replaced(vars(self), "_is_decoding", True), ExitStack() as undo:
            self._world.scheduler.end_pass()
            undo.callback(self._held_to_decode.free, waits=False)
            self._held_to_decode.prefetch()
            self._held_to_decode.enter()
            for layer in self._in_place:
                undo.enter_context(replaced(vars(layer.module), "forward", layer.forward))
            for experts in self._experts:
                undo.enter_context(replaced(vars(experts.module), "forward", experts.decoding_forward))
            yield


def sharding_of(lm: nn.Module) -> ShardedWeights | None:
    """Return the model's `ShardedWeights`, or None if its weights are whole."""
    return vars(lm).get(_SHARDING)


def frozen_copy(lm: nn.Module) -> nn.Module:
    """Return a copy of `lm` that requires no gradient, and is sharded as `lm` is."""
    sharding = sharding_of(lm)
    if sharding is None:
        return copy.deepcopy(lm).requires_grad_(False)
    # deepcopy takes what is in its memo as already copied. Process groups cannot be copied, so these are made here.
    memo: dict[int, Any] = {id(sharding): None}
    for shard in filter(is_shard, lm.parameters()):
        local_copy = local_tensor(shard).detach().clone()
        memo[id(shard)] = nn.Parameter(as_shard(local_copy, sharding._world.mesh, shard.shape))
    frozen = copy.deepcopy(lm, memo).requires_grad_(False)
    ShardedWeights(frozen, sharding._world)  # it attaches itself to the copy
    return frozen


def routed_experts(lm: Any) -> list[Any]:
    """Return the modules that hold a layer's experts in transformers' common form: one row of each weight for each."""
    attributes = {"num_experts", "is_concatenated"}
    return [module for module in text_decoder(lm).modules() if attributes <= vars(module).keys()]


def fsdp_units(lm: Any) -> list[Sequence[nn.Module]]:
    """Return the groups of modules whose weights are gathered together.

    Each decoder block is one, and so are the embeddings and the LM head. If those two are tied, they are one group.
    """
    return [*([block] for block in _blocks(lm)), *_outer_units(lm)]


def _blocks(lm: Any) -> nn.ModuleList:
    return next(module for module in text_decoder(lm).modules() if isinstance(module, nn.ModuleList))


def _outer_units(lm: Any) -> list[Sequence[nn.Module]]:
    embeddings = lm.get_input_embeddings()
    head = lm.get_output_embeddings()
    if lm.config.get_text_config().tie_word_embeddings or embeddings.weight is head.weight:
        return [(embeddings, head)]
    return [[embeddings], [head]]


def _decodes_in_place(name: str, module: nn.Module, shards: set[nn.Parameter]) -> bool:
    """Return whether the module is a sharded matrix that is only ever called. Latent attention splits kv_b_proj."""
    is_called = type(module) in (nn.Linear, Conv1D) or isinstance(module, nn.Embedding)
    return is_called and module.weight in shards and "kv_b_proj" not in name


def weights_to_shard(lm: Any, layout: ParallelLayout) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Return the weights that FSDP shards, and those that expert parallelism divides. `lm` has no adapter."""
    expert_weights = _parameters_of(_parallel_experts(lm, layout))
    fsdp_weights: set[nn.Parameter] = set()
    if layout.shards_weights:
        for unit in fsdp_units(lm):
            fsdp_weights.update(weight for weight in _parameters_of(unit) if can_shard(weight, layout.ranks))
    # The few that transformers keeps in float32, such as routers, stay whole. So do convolutions: a checkpoint may hold
    # one in three parts, and transformers would join a rank's shard of each.
    convolutions = _parameters_of(module for module in lm.modules() if isinstance(module, nn.Conv1d))
    return fsdp_weights - expert_weights - _float32_weights(lm) - convolutions, expert_weights


@contextmanager
def loading_shards(model_class: Any, world: World) -> Iterator[None]:
    """Have `model_class.from_pretrained` load only this rank's shards inside the block.

    It reads only this rank's rows of a weight that is a DTensor, so `post_init` turns the chosen weights into those.
    """
    original = model_class.post_init
    is_inherited = "post_init" not in vars(model_class)

    def post_init(lm: Any) -> None:
        original(lm)
        fsdp_weights, expert_weights = weights_to_shard(lm, world.layout)
        with torch.device("cpu"):  # transformers builds on the meta device, where the mesh's own tensors must not be
            _replace_weights(lm, {weight: meta_shard(weight, world.mesh) for weight in fsdp_weights | expert_weights})

    model_class.post_init = post_init
    try:
        yield
    finally:
        if is_inherited:
            del model_class.post_init
        else:
            model_class.post_init = original


@contextmanager
def unsharded_stand_ins(lm: nn.Module) -> Iterator[None]:
    """Inside the block, replace each shard by a plain weight of its whole shape, which takes no memory.

    PEFT would take a DTensor for a sign of tensor parallelism. A weight that is frozen in the block stays frozen.
    """
    stand_ins = {}
    for shard in filter(is_shard, lm.parameters()):
        zeros = local_tensor(shard).new_zeros(()).expand(shard.shape)
        stand_ins[shard] = nn.Parameter(zeros, shard.requires_grad)
    _replace_weights(lm, stand_ins)
    try:
        yield
    finally:
        for shard, stand_in in stand_ins.items():
            if shard.requires_grad and not stand_in.requires_grad:
                shard.requires_grad_(False)
        _replace_weights(lm, {stand_in: shard for shard, stand_in in stand_ins.items()})


def _parallel_experts(lm: Any, layout: ParallelLayout) -> list[Any]:
    """Return the experts that tokens travel to. Sharded experts are among them, since tokens are fewer bytes."""
    experts = routed_experts(lm) if layout.divides_weights else []
    return [each for each in experts if all(can_shard(weight, layout.ranks) for weight in each.parameters())]


def _parameters_of(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {weight for module in modules for weight in module.parameters()}


def _float32_weights(lm: Any) -> set[nn.Parameter]:
    """Return the weights that transformers may load in float32 when the others have 16 bits."""
    patterns = [pattern.replace("*", ".*") for pattern in float32_patterns(lm)]
    weights = set()
    for name, weight in lm.named_parameters():
        if any(re.search(pattern, name) for pattern in patterns):
            weights.add(weight)
    return weights


def _replace_weights(lm: nn.Module, replacements: dict[Any, Any]) -> None:
    """Put each weight's replacement into every module that holds the weight, so that tied weights stay tied."""
    for module in lm.modules():
        slots = parameter_slots(module)
        for name, weight in list(slots.items()):
            if weight in replacements:
                slots[name] = replacements[weight]
