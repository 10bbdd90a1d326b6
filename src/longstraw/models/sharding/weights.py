"""Spreading a model's weights over the ranks: which ones, loading only a rank's own, and running with them."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from longstraw.compat.pretrained import float32_patterns
from longstraw.compat.registries import parameter_slots
from longstraw.models.layers.find import text_decoder
from longstraw.models.patching import replaced
from longstraw.parallel.experts import ParallelExperts
from longstraw.parallel.fsdp import FsdpUnits
from longstraw.parallel.shards import as_shard, can_shard, is_shard, local_tensor, meta_shard
from longstraw.parallel.world import World
from longstraw.specs.parallel_layout import ParallelLayout

_SPREAD = "_longstraw_sharding"


class ShardedWeights:
    """All ranks make one together, once the model has its adapter."""

    def __init__(self, lm: Any, world: World) -> None:
        self._world, experts = world, routed_experts(lm) if world.layout.expert_parallel else []
        self._experts = [ParallelExperts(module, lm.config.get_text_config().hidden_size, world) for module in experts]
        shards = {p for p in lm.parameters() if is_shard(p)} - {p for module in experts for p in module.parameters()}
        self.units = FsdpUnits(fsdp_units(lm), shards, world)
        vars(lm)[_SPREAD] = self

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.units.hooked(), ExitStack() as undo:
            for experts in self._experts:
                undo.enter_context(replaced(vars(experts.module), "forward", experts.forward))
            yield


def sharding_of(lm: nn.Module) -> ShardedWeights | None:
    return vars(lm).get(_SPREAD)


def frozen_copy(lm: nn.Module) -> nn.Module:
    spread = sharding_of(lm)
    known: dict[int, Any] = {id(spread): None}
    for shard in filter(is_shard, lm.parameters()):
        assert spread is not None
        known[id(shard)] = nn.Parameter(as_shard(local_tensor(shard).detach().clone(), spread._world.mesh, shard.shape))
    twin = copy.deepcopy(lm, known).requires_grad_(False)
    if spread:
        ShardedWeights(twin, spread._world)
    return twin


def routed_experts(lm: Any) -> list[Any]:
    """The modules that hold a layer's experts in transformers' common form, with one row of each weight for each."""
    return [
        module for module in text_decoder(lm).modules() if {"num_experts", "is_concatenated"} <= vars(module).keys()
    ]


def fsdp_units(lm: Any) -> list[Sequence[nn.Module]]:
    """What is gathered together: each block, the embeddings and the LM head. Tied, those two are one."""
    lists = (part for part in text_decoder(lm).modules() if isinstance(part, nn.ModuleList))
    ends = lm.get_input_embeddings(), lm.get_output_embeddings()
    are_tied = lm.config.get_text_config().tie_word_embeddings or ends[0].weight is ends[1].weight
    return [*([block] for block in next(lists)), *([ends] if are_tied else [[end] for end in ends])]


def weights_to_shard(lm: Any, layout: ParallelLayout) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Of a model with no adapter: those that are sharded, and those of the experts that are divided."""
    experts = {p for module in routed_experts(lm) for p in module.parameters()} if layout.expert_parallel else set()
    in_units = (
        (p for unit in fsdp_units(lm) for module in unit for p in module.parameters()) if layout.shards_weights else ()
    )
    # FSDP2 gathers weights of one type, and transformers keeps a few small ones, such as routers, in float32.
    patterns = float32_patterns(lm)
    wide = {p for name, p in lm.named_parameters() if any(re.search(own.replace("*", ".*"), name) for own in patterns)}
    return {p for p in in_units if can_shard(p, layout.ranks)} - experts - wide, experts


@contextmanager
def loading_shards(kind: Any, world: World) -> Iterator[None]:
    """For `from_pretrained`, which reads only this rank's rows of a weight that it finds to be a DTensor."""
    original, is_own = kind.post_init, "post_init" in vars(kind)

    def post_init(lm: Any) -> None:
        original(lm)
        chosen = set.union(*weights_to_shard(lm, world.layout))
        with torch.device("cpu"):  # of the mesh
            _swap(lm, {weight: meta_shard(weight, world.mesh) for weight in chosen})

    kind.post_init = post_init
    try:
        yield
    finally:
        del kind.post_init
        if is_own:
            kind.post_init = original


@contextmanager
def unsharded_stand_ins(lm: nn.Module) -> Iterator[None]:
    """PEFT takes a DTensor for tensor parallelism. These stand-ins have each weight's shape, and take no memory."""
    shards = [p for p in lm.parameters() if is_shard(p)]
    stand_ins = {p: nn.Parameter(local_tensor(p).new_zeros(()).expand(p.shape), p.requires_grad) for p in shards}
    _swap(lm, stand_ins)
    try:
        yield
    finally:
        for shard, stand_in in stand_ins.items():
            if shard.requires_grad and not stand_in.requires_grad:
                shard.requires_grad_(False)
        _swap(lm, {stand_in: shard for shard, stand_in in stand_ins.items()})


def _swap(lm: nn.Module, replacements: dict[Any, Any]) -> None:
    for module in lm.modules():
        parameter_slots(module).update(
            {name: replacements[p] for name, p in parameter_slots(module).items() if p in replacements}
        )
