"""Sharded weights, gathered a unit at a time by FSDP2.

FSDP2's own hooks expect whole passes in the same order on all ranks. Here a pass may end inside a block, a backward
pass may begin inside one, and teams make different passes. So FSDP2 wraps a module that is never called, and the hooks
below tell it when to gather and to free.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from longstraw.compat.autograd import call_after_backward
from longstraw.compat.registries import discarding_new_state_dict_hooks, parameter_slots
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.shards import add_gradient
from longstraw.parallel.world import World


class _Holder(nn.Module):
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)


class _WatchedGather:
    """FSDP2's own collective would not hear of a rank's end."""

    def __init__(self, world_group: RankGroup) -> None:
        self._world_group = world_group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._world_group.gather_into(output_tensor, input_tensor)


class _Unit:
    def __init__(self, modules: Sequence[nn.Module], shards: Collection[Tensor], world: World) -> None:
        self.modules, self.is_live, self._world_group = modules, False, world.world_group
        self._holder: Any = _Holder(modules)
        parts: list[Any] = list(self._holder.modules())
        slots = [(parameter_slots(m), name, p) for m in parts for name, p in parameter_slots(m).items() if p in shards]
        others = {p for p in self._holder.parameters() if p not in shards}
        blanks = {p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device="meta"), False) for _, _, p in slots}
        for parameters, name, shard in slots:  # FSDP2 shards whole weights, and then takes any that are loaded
            parameters[name] = blanks[shard]
        self._holder = fully_shard(self._holder, mesh=world.mesh, ignored_params=others)
        self._holder.set_custom_all_gather(_WatchedGather(world.world_group))
        for parameters, name, shard in slots:
            parameters[name] = shard
        # Its hook would free the weights in use when another thread takes a state dict.
        with discarding_new_state_dict_hooks(parts):
            self._holder.unshard()
            self._trained = {shard: parameters[name] for parameters, name, shard in slots if shard.requires_grad}
            self._holder.reshard()
        self.gathering = world.scheduler.offer(self._gather)
        self.reducing = world.scheduler.offer(self._reduce) if self._trained else None

    def free(self) -> None:
        self.is_live = False
        self._holder.reshard()

    def _gather(self) -> None:
        """A graph's saved weights come back to life, as FSDP2 fills the same storage again."""
        self._holder.reshard()
        self._holder.unshard()
        if not self.is_live:
            self._holder.reshard()

    def _reduce(self) -> None:
        for shard, whole in self._trained.items():
            add_gradient(shard, whole.grad, self._world_group)
            whole.grad = None


class FsdpUnits:
    """At most one is whole at a time. Autograd runs nodes newest first, so it is done with one before the next."""

    def __init__(self, groups: Iterable[Sequence[nn.Module]], shards: Collection[Tensor], world: World) -> None:
        self._scheduler = world.scheduler
        self._units = [
            _Unit(modules, shards, world)
            for modules in groups
            if any(p in shards for module in modules for p in module.parameters())
        ]
        self._live: _Unit | None = None
        self._is_in_backward = False
        world.after_command.append(self._drop)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as undo:
            for unit in self._units:
                for module in unit.modules:
                    undo.enter_context(module.register_forward_pre_hook(partial(self._before, unit)))
                    undo.enter_context(module.register_forward_hook(self._after))
            try:
                yield
            finally:
                if not self._is_in_backward:
                    self._drop()

    def note_roots(self, tensors: Iterable[Tensor]) -> None:
        """A backward pass may enter the present unit at these."""
        for tensor in tensors:
            if self._live and tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._before_backward, self._live))

    def _before(self, unit: _Unit, *_: Any) -> None:
        if unit is not self._live:
            self._leave()
            self._live, unit.is_live = unit, True
            self._scheduler.run(unit.gathering)

    def _after(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self.note_roots([output if isinstance(output, Tensor) else output[0]])

    def _before_backward(self, unit: _Unit, _gradients: Any) -> None:
        self._before(unit)
        if not self._is_in_backward:
            self._is_in_backward = True
            call_after_backward(self._leave)

    def _leave(self) -> None:
        unit, has_gradient = self._live, self._is_in_backward
        self._drop()
        if unit and has_gradient and unit.reducing is not None:
            self._scheduler.run(unit.reducing)

    def _drop(self) -> None:
        if self._live:
            self._live.free()
        self._live, self._is_in_backward = None, False
