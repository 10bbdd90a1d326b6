"""A group of ranks and its collectives. Tensors on a GPU go by NCCL, and everything else by gloo."""

import json
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from longstraw.parallel.watchdog import POLL_SECONDS, Watchdog

_BUCKET_ELEMENTS = 2**22  # small tensors are sent together, in buckets below this size
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class RankGroup:
    """A process group whose collectives a watchdog can interrupt. Without one it is a single rank."""

    def __init__(self, process_group: Any = None, watchdog: Watchdog | None = None) -> None:
        self.process_group = process_group
        self._watchdog = watchdog
        self.rank: int = process_group.rank() if process_group else 0
        self.size: int = process_group.size() if process_group else 1
        self._running_work: list[Any] = []

    @property
    def has_unfinished_collective(self) -> bool:
        """Whether an exception has left a collective behind that is still running."""
        return not all(work.is_completed() for work in self._running_work)

    def check(self) -> None:
        """Raise if the job has ended. NCCL is then aborted, and the results of its last collectives are worthless."""
        if self._watchdog:
            self._watchdog.check()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, stacked along a new first axis."""
        if self.size == 1:
            return tensor.unsqueeze(0)
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self._run(_all_gather, gathered.view(-1), tensor.detach().contiguous().view(-1))
        return gathered

    def start_all_gather(self, output: Tensor, tensor: Tensor) -> Callable[[], None]:
        """Begin to write every rank's flat tensor into `output`, end to end, and return the function that waits."""
        return self._start(_all_gather, output, tensor)

    def all_to_all(
        self, tensor: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
    ) -> Tensor:
        """Exchange rows of the first axis: one with each rank, or as many as the counts `sent` and `received` say."""
        if self.size == 1:
            return tensor.detach().clone()
        rows = len(tensor) if received is None else sum(received)
        output = tensor.new_empty(rows, *tensor.shape[1:])
        self._run(dist.all_to_all_single, output, tensor.detach().contiguous(), received, sent)
        return output

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over all ranks, in place."""
        self._run_in_buckets(dist.all_reduce, tensors)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with that of the group's first rank."""
        self._run_in_buckets(partial(dist.broadcast, group_src=0), tensors)

    def broadcast_json(self, value: Any) -> Any:
        """Return the JSON value of the group's first rank."""
        if self.size == 1:
            return value
        text = _encode_json(value if self.rank == 0 else None)
        length = torch.tensor([len(text)])
        self.broadcast([length])
        if self.rank != 0:
            text = text.new_empty(int(length))
        self.broadcast([text])
        return _decode_json(text)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's JSON value."""
        if self.size == 1:
            return [value]
        text = _encode_json(value)
        longest = int(self.all_gather(torch.tensor(len(text))).max())
        padded = pad(text, (0, longest - len(text)), value=ord(" "))
        return [_decode_json(row) for row in self.all_gather(padded)]

    @torch.no_grad()
    def _run_in_buckets(self, collective: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
        if self.size == 1:
            return
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                self._run(collective, bucket[0])
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            self._run(collective, flat)
            parts = flat.split([tensor.numel() for tensor in bucket])
            for tensor, part in zip(bucket, parts, strict=True):
                tensor.copy_(part.view_as(tensor))

    def _run(self, collective: Callable[..., Any], tensor: Tensor, *arguments: Any) -> None:
        self._start(collective, tensor, *arguments)()

    def _start(self, collective: Callable[..., Any], tensor: Tensor, *arguments: Any) -> Callable[[], None]:
        """Begin a collective. gloo is waited for a moment at a time, so that a signal or a rank's death is noticed."""
        watchdog = self._watchdog
        assert watchdog is not None
        with watchdog.collective():
            work = collective(tensor, *arguments, group=self.process_group, async_op=True)
            self._running_work.append(work)

        def wait() -> None:
            with watchdog.collective(is_new=False):
                while not (tensor.is_cuda or _finishes_soon(work)):
                    watchdog.check()
                work.wait()
                self._running_work.remove(work)

        return wait


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group consecutive tensors of one dtype into buckets, leaving out empty ones. A large tensor is alone in one."""
    bucket: list[Tensor] = []
    elements = 0
    for tensor in tensors:
        if not tensor.numel():
            continue
        if bucket and (tensor.dtype != bucket[0].dtype or elements + tensor.numel() >= _BUCKET_ELEMENTS):
            yield bucket
            bucket = []
            elements = 0
        bucket.append(tensor)
        elements += tensor.numel()
    if bucket:
        yield bucket


def _finishes_soon(work: Any) -> bool:
    try:
        return work.wait(timedelta(seconds=POLL_SECONDS))
    except RuntimeError:  # a timeout, or a failure that the next `wait` raises again
        return work.is_completed()


def _encode_json(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode_json(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
