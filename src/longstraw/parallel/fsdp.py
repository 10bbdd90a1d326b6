"""Fully sharded weights (FSDP): each unit of modules is gathered while a pass is in it, and the next one meanwhile.

torch's FSDP2 expects whole passes, in the same order on all ranks. Here a forward pass may end inside a block, a
backward pass may begin inside one, and replicas make different passes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.compat.autograd import call_after_backward
from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import local_tensor, reduce_scatter_gradient, rows_per_rank
from longstraw.parallel.world import World


class _WholeWeight:
    """A sharded weight's whole self. Its storage is emptied and filled again, so what a graph has saved stays valid."""

    def __init__(self, shard: Tensor, ranks: int) -> None:
        self.shard = shard
        shape = (ranks, rows_per_rank(len(shard), ranks), *shard.shape[1:])
        self.by_rank = local_tensor(shard).detach().new_empty(shape)
        # `.data` has its own count of edits, so autograd takes no gather for a change of the weight.
        self.parameter = nn.Parameter(self.by_rank.flatten(0, 1)[: len(shard)].data, shard.requires_grad)
        self.free()

    def allocated(self) -> Tensor:
        self.by_rank.untyped_storage().resize_(self.by_rank.nbytes)
        return self.by_rank

    def free(self) -> None:
        self.by_rank.untyped_storage().resize_(0)


class Unit:
    """The sharded weights of some modules, which are gathered together."""

    def __init__(self, modules: Sequence[nn.Module], shards: Collection[Tensor], world: World) -> None:
        self.modules = modules
        self._group = world.weights_group
        self._scheduler = world.scheduler
        self._weights: dict[Tensor, _WholeWeight] = {}  # keyed by shard, so that tied weights stay tied
        self._slots: list[tuple[dict[str, Any], str, _WholeWeight]] = []  # a module's parameters, and one's name
        for module in nn.ModuleList(modules).modules():
            parameters = parameter_slots(module)
            for name, shard in parameters.items():
                if shard in shards:
                    if shard not in self._weights:
                        self._weights[shard] = _WholeWeight(shard, self._group.size)
                    self._slots.append((parameters, name, self._weights[shard]))
        self._trained = [weight for weight in self._weights.values() if weight.shard.requires_grad]
        self._waits: list[Callable[[], None]] | None = None  # None unless it is gathered, or on its way
        self._gather_number = world.scheduler.register(self._send_only)
        self._reduce_number = world.scheduler.register(partial(self._reduce, has_gradient=False))

    def prefetch(self) -> None:
        """Begin to gather the weights, unless that has been done."""
        if self._waits is None and self._weights:
            self._waits = self._scheduler.run(self._gather_number, self._start_gathering)

    def enter(self) -> None:
        """Put the whole weights into their modules. Call `prefetch` first."""
        self._wait()
        for parameters, name, weight in self._slots:
            parameters[name] = weight.parameter

    def reduce(self) -> None:
        """Sum all ranks' gradients of the trained weights into their shards."""
        if self._trained:
            self._scheduler.run(self._reduce_number, partial(self._reduce, has_gradient=True))

    def drop_gradient(self) -> None:
        for weight in self._trained:
            weight.parameter.grad = None

    def free(self, waits: bool = True) -> None:
        """Put the shards back. After a failure, a gather that is under way keeps its memory and is not waited for."""
        for parameters, name, weight in self._slots:
            parameters[name] = weight.shard
        if waits:
            self._wait()
        if not self._waits:
            for weight in self._weights.values():
                weight.free()
        self._waits = None

    def _wait(self) -> None:
        while self._waits:
            self._waits[0]()
            del self._waits[0]

    def _start_gathering(self) -> list[Callable[[], None]]:
        return [self._start(weight, weight.allocated()) for weight in self._weights.values()]

    def _send_only(self) -> None:
        """Take part for the sake of other ranks, and keep nothing."""
        for weight in self._weights.values():
            self._start(weight, weight.by_rank.new_empty(weight.by_rank.shape))()

    @torch.no_grad()
    def _start(self, weight: _WholeWeight, by_rank: Tensor) -> Callable[[], None]:
        own = local_tensor(weight.shard).detach()
        if len(own) < by_rank.size(1):  # the last rank may have fewer rows
            own = torch.cat([own, own.new_zeros(by_rank.size(1) - len(own), *own.shape[1:])])
        return self._group.start_all_gather(by_rank.view(-1), own.reshape(-1))

    def _reduce(self, has_gradient: bool) -> None:
        for weight in self._trained:
            reduce_scatter_gradient(weight.shard, weight.parameter.grad if has_gradient else None, self._group)
        if has_gradient:
            self.drop_gradient()


class FsdpUnits:
    """All units of one model, of which one is in use at a time.

    That suffices for the backward pass too: autograd runs the newest nodes first, so it finishes one unit before the
    next.
    """

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        others: Iterable[Sequence[nn.Module]],
        shards: Collection[Tensor],
        world: World,
    ) -> None:
        """A pass goes through `blocks` in order, so each of those prefetches its neighbour."""
        self._scheduler = world.scheduler
        self._blocks = [Unit([block], shards, world) for block in blocks]
        self._units = [*self._blocks, *(Unit(modules, shards, world) for modules in others)] if shards else []
        self._current: Unit | None = None
        self._prefetched: Unit | None = None
        self._has_gradient = False  # whether a backward pass has reached the current unit
        self._is_paused = False
        world.add_command_cleanup(self._clean_up)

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
                if not self._scheduler.is_in_backward:
                    self._free_current()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Gather nothing inside the block."""
        self._free_all()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def note_roots(self, tensors: Iterable[Tensor]) -> None:
        """Note tensors at which a backward pass may enter the current unit, which must then be gathered again."""
        for tensor in tensors:
            if self._current and tensor.grad_fn:
                tensor.grad_fn.register_prehook(partial(self._before_backward, self._current))

    def _enter(self, unit: Unit, *_: Any) -> None:
        if unit is self._current or self._is_paused:
            return
        self._leave_current()
        if self._prefetched and self._prefetched is not unit:
            self._prefetched.free()
        self._current, self._prefetched = unit, self._successor(unit)
        unit.prefetch()
        if self._prefetched:
            self._prefetched.prefetch()
        unit.enter()

    def _successor(self, unit: Unit) -> Unit | None:
        if unit not in self._blocks:
            return None
        index = self._blocks.index(unit) + (-1 if self._scheduler.is_in_backward else 1)
        return self._blocks[index] if 0 <= index < len(self._blocks) else None

    def _after_forward(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self.note_roots([output if isinstance(output, Tensor) else output[0]])

    def _before_backward(self, unit: Unit, _gradients: Any) -> None:
        if not self._has_gradient:
            call_after_backward(self._after_backward)
        self._scheduler.begin_backward()
        self._enter(unit)
        self._has_gradient = True

    def _after_backward(self) -> None:
        self._leave_current()
        self._free_all()

    def _leave_current(self) -> None:
        """Free the current unit, and reduce its gradients if a backward pass went through it."""
        unit, has_gradient = self._current, self._has_gradient
        self._free_current()
        if unit and has_gradient:
            unit.reduce()

    def _free_current(self) -> None:
        if self._current:
            self._current.free(waits=False)
        self._current = None
        self._has_gradient = False

    def _clean_up(self) -> None:
        """Leave nothing behind of a command, which may have ended in the middle of a backward pass."""
        if self._current:
            self._current.drop_gradient()
        self._free_all(waits=False)

    def _free_all(self, waits: bool = True) -> None:
        self._free_current()
        if self._prefetched:
            self._prefetched.free(waits)
        self._prefetched = None
