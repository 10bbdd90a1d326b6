"""Some ranks, and the collectives among them. Tensors on a GPU go by NCCL, and all else by gloo."""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from longstraw.parallel.watchdog import SECONDS_BETWEEN_SIGNS, Watchdog

_NUMBERS_AT_ONCE = 2**22  # of small tensors that travel as one
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class RankGroup:
    """With no group it is one rank alone, and nothing is sent."""

    def __init__(self, group: Any = None, watch: Watchdog | None = None) -> None:
        self.group, self._watchdog = group, watch
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.unfinished: Any = None  # a collective that an exception left behind

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new first axis."""
        if self.size == 1:
            return tensor.unsqueeze(0)
        found = tensor.new_empty(self.size, *tensor.shape)
        self.gather_into(found.view(-1), tensor.detach().contiguous().view(-1))
        return found

    def gather_into(self, found: Tensor, own: Tensor) -> None:
        self._run(_all_gather, found, own)

    def check(self) -> None:
        """Raises if the job has ended. NCCL is then aborted, and what its last collectives gave is worthless."""
        if self._watchdog:
            self._watchdog.check()

    def all_to_all(
        self, tensor: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
    ) -> Tensor:
        """All to all: each rank gets one row of the first axis from each, or as many as the counts say."""
        found = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
        self._run(dist.all_to_all_single, found, tensor.detach().contiguous(), received, sent)
        return found

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """In place."""
        self._in_batches(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """In place, from the first rank."""
        self._in_batches(tensors, lambda flat, **options: dist.broadcast(flat, group_src=0, **options))

    def broadcast_json(self, value: Any) -> Any:
        """The first rank's value, which is JSON."""
        if self.size == 1:
            return value
        text = _encoded(value if self.rank == 0 else None)
        self.broadcast([length := torch.tensor([len(text)])])
        self.broadcast([text := text if self.rank == 0 else text.new_empty(int(length))])
        return _decoded(text)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, which is JSON."""
        if self.size == 1:
            return [value]
        text = _encoded(value)
        longest = int(self.all_gather(torch.tensor(len(text))).max())
        return [
            _decoded(row) for row in self.all_gather(torch.nn.functional.pad(text, (0, longest - len(text)), value=32))
        ]

    @torch.no_grad()
    def _in_batches(self, tensors: Sequence[Tensor], collective: Callable[..., Any]) -> None:
        left = [tensor for tensor in reversed(tensors) if tensor.numel()] if self.size > 1 else []
        while left:
            batch, count = [left[-1]], left.pop().numel()
            while left and left[-1].dtype == batch[0].dtype and (count := count + left[-1].numel()) < _NUMBERS_AT_ONCE:
                batch.append(left.pop())
            if len(batch) == 1 and batch[0].is_contiguous():
                self._run(collective, batch[0])
                continue
            self._run(collective, flat := torch.cat([tensor.flatten() for tensor in batch]))
            for tensor, part in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def _run(self, collective: Callable[..., Any], tensor: Tensor, *arguments: Any) -> None:
        """gloo is waited for a moment at a time, so that a signal or another rank's end is heard."""
        assert self._watchdog is not None
        with self._watchdog.collective():
            work = self.unfinished = collective(tensor, *arguments, group=self.group, async_op=True)
            while not (tensor.is_cuda or _is_done(work)):
                self._watchdog.check()
            work.wait()
            self.unfinished = None


def _is_done(work: Any) -> bool:
    try:
        return work.wait(timedelta(seconds=SECONDS_BETWEEN_SIGNS))
    except RuntimeError:
        return work.is_completed()


def _encoded(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decoded(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
