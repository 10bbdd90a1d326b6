"""A record of one piece of a step's work: some JSON, and tensors in parts that are each written once."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Location(NamedTuple):
    """Where a part's tensors lie in a file, end to end."""

    path: Path
    offset: int
    dtypes_and_shapes: list[tuple[str, list[int]]]
    checksum: str

    def tensors(self) -> Iterator[Tensor]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for dtype, shape in self.dtypes_and_shapes:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                if file.readinto(bytes_of(tensor)) != tensor.nbytes:
                    raise OSError(f"{self.path} ends early")
                yield tensor


class Part:
    """Some tensors of a record. An owner gives the same part to every snapshot until they change, and then a new one.

    Another thread calls `source` while the step goes on, so call `wait` before the tensors change or are freed. For an
    `is_volatile` part, the step itself waits.
    """

    def __init__(
        self,
        source: Callable[[], Iterable[Tensor]] | None,
        location: Location | None = None,
        *,
        group: str = "",
        is_volatile: bool = False,
        on_load: Callable[[], None] = lambda: None,
    ) -> None:
        """Parts that will be outdated together share a `group`, and so a file."""
        self.source = source
        self.location = location
        self.group = group
        self.is_volatile = is_volatile
        self._on_load = on_load
        self.copied: threading.Event | None = None  # given by the writer, which sets it once it is done with `source`

    @classmethod
    def of(cls, *tensors: Tensor) -> "Part":
        """Return the part of tensors that never change."""
        return cls(lambda: tensors)

    def load(self, device: torch.device) -> Iterator[Tensor]:
        """Read a part of the snapshot that the step goes on from."""
        assert self.location is not None
        self._on_load()
        return (tensor.to(device) for tensor in self.location.tensors())

    def wait(self) -> None:
        if self.copied:
            self.copied.wait()


@dataclass(frozen=True)
class Record:
    """`facts` are JSON that shares nothing mutable with its owner. A slash in a part's name makes a folder of parts."""

    facts: Any = None
    parts: Mapping[str, Part] = field(default_factory=dict)
    has_gradient: bool = False  # the work has added to a gradient, so a resumed step must come upon it again

    def parts_in(self, folder: str) -> dict[str, Part]:
        """Return the parts in a folder, by the rest of their names."""
        prefix = f"{folder}/"
        return {name.removeprefix(prefix): part for name, part in self.parts.items() if name.startswith(prefix)}


def in_folder(folder: str, parts: Mapping[str, Part]) -> dict[str, Part]:
    return {f"{folder}/{name}": part for name, part in parts.items()}


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a view of the bytes of a contiguous tensor on the host."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data  # one element may have any stride
