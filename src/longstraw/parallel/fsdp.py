"""Gathers sharded weights through FSDP2, one unit of modules at a time.

FSDP2's own hooks expect whole passes, in the same order on all ranks. Here a forward pass may end inside a block, a
backward pass may begin inside one, and replicas make different passes. So FSDP2 wraps a module that is never called,
and the hooks below tell it when to gather and when to free.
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
from longstraw.parallel.shards import reduce_scatter_gradient
from longstraw.parallel.world import World

_Slot = tuple[dict[str, Any], str, Tensor]  # a module's parameters, the name of one of them, and that sharded weight


class _Container(nn.Module):
    """The module that FSDP2 wraps. It is never called."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)


class _WatchedAllGather:
    """An all-gather for FSDP2 that the watchdog can interrupt. FSDP2's own would not notice that a rank has died."""

    def __init__(self, world_group: RankGroup) -> None:
        self._world_group = world_group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._world_group.all_gather_into(output_tensor, input_tensor)


class _Unit:
    """Modules whose sharded weights are gathered together."""

    def __init__(self, modules: Sequence[nn.Module], shards: Collection[Tensor], world: World) -> None:
        self.modules = modules
        # Whether this rank uses the unit. It also gathers for other ranks' sake, and then keeps nothing.
        self.is_in_use = False
        self._world_group = world.world_group

        container = _Container(modules)
        submodules = list(container.modules())
        slots = _slots_of_shards(submodules, shards)
        self._fsdp = _wrap_in_fsdp(container, slots, shards, world)

        self._gathered_by_shard: dict[Tensor, Tensor] = {}  # holds only the trained weights
        # FSDP2's hook would free the weights in use when another thread takes a state dict.
        with discarding_new_state_dict_hooks(submodules):
            self._fsdp.unshard()
            for parameters, name, shard in slots:
                if shard.requires_grad:
                    self._gathered_by_shard[shard] = parameters[name]
            self._fsdp.reshard()

        # The scheduler's numbers for this unit's collectives.
        self.gather_number = world.scheduler.register(self._gather)
        self.reduce_number = world.scheduler.register(self._reduce) if self._gathered_by_shard else None

    def free(self) -> None:
        self.is_in_use = False
        self._fsdp.reshard()

    def _gather(self) -> None:
        """Gather the weights. FSDP2 fills the same storage again, so those that a graph has saved become valid too."""
        self._fsdp.reshard()
        self._fsdp.unshard()
        if not self.is_in_use:
            self._fsdp.reshard()

    def _reduce(self) -> None:
        for shard, gathered in self._gathered_by_shard.items():
            reduce_scatter_gradient(shard, gathered.grad, self._world_group)
            gathered.grad = None


def _slots_of_shards(modules: Iterable[nn.Module], shards: Collection[Tensor]) -> list[_Slot]:
    slots = []
    for module in modules:
        parameters = parameter_slots(module)
        for name, weight in parameters.items():
            if weight in shards:
                slots.append((parameters, name, weight))
    return slots


def _wrap_in_fsdp(container: nn.Module, slots: Sequence[_Slot], shards: Collection[Tensor], world: World) -> Any:
    """Have FSDP2 manage weights that are sharded already.

    It wants to shard whole weights itself, but accepts any that are loaded afterwards. So it is given placeholders.
    """
    replicated = {weight for weight in container.parameters() if weight not in shards}
    placeholders = {}  # keyed by shard, so that tied weights stay tied
    for parameters, name, shard in slots:
        if shard not in placeholders:
            empty = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
            placeholders[shard] = nn.Parameter(empty, requires_grad=False)
        parameters[name] = placeholders[shard]
    fsdp: Any = fully_shard(container, mesh=world.mesh, ignored_params=replicated)
    fsdp.set_custom_all_gather(_WatchedAllGather(world.world_group))
    for parameters, name, shard in slots:
        parameters[name] = shard
    return fsdp


class FsdpUnits:
    """All units of one model, of which at most one is gathered at a time.

    That suffices for the backward pass too: autograd runs the newest nodes first, so it finishes one unit before the
    next.
    """

    def __init__(self, groups: Iterable[Sequence[nn.Module]], shards: Collection[Tensor], world: World) -> None:
        self._scheduler = world.scheduler
        self._units = []
        for modules in groups:
            if any(weight in shards for weight in nn.ModuleList(modules).parameters()):
                self._units.append(_Unit(modules, shards, world))
        self._current: _Unit | None = None
        self._is_in_backward = False
        world.add_command_cleanup(self._free_current)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Gather each unit's weights when a forward pass in this block, or its later backward pass, reaches it."""
        with ExitStack() as undo:
            for unit in self._units:
                for module in unit.modules:
                    undo.enter_context(module.register_forward_pre_hook(partial(self._enter, unit)))
                    undo.enter_context(module.register_forward_hook(self._after_forward))
            try:
                yield
            finally:
                if not self._is_in_backward:
                    self._free_current()

    def note_roots(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors at which a backward pass may enter the current unit, which must then be gathered again."""
        for tensor in tensors:
            if self._current and tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._before_backward, self._current))

    def _enter(self, unit: _Unit, *_: Any) -> None:
        if unit is not self._current:
            self._leave_current()
            self._current = unit
            unit.is_in_use = True
            self._scheduler.run(unit.gather_number)

    def _after_forward(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self.note_roots([output if isinstance(output, Tensor) else output[0]])

    def _before_backward(self, unit: _Unit, _gradients: Any) -> None:
        self._enter(unit)
        if not self._is_in_backward:
            self._is_in_backward = True
            call_after_backward(self._leave_current)

    def _leave_current(self) -> None:
        """Free the current unit, and reduce its gradients if a backward pass went through it."""
        unit = self._current
        has_gradient = self._is_in_backward
        self._free_current()
        if unit and has_gradient and unit.reduce_number is not None:
            self._scheduler.run(unit.reduce_number)

    def _free_current(self) -> None:
        if self._current:
            self._current.free()
        self._current = None
        self._is_in_backward = False
