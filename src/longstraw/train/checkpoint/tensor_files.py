"""Tensors on disk, through torch Distributed Checkpoint. Its own index is a pickle, so one in JSON is read instead."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from longstraw.compat.compression import compressing_writer_options, require_compression
from longstraw.config.runs import read_json
from longstraw.errors import UserError
from longstraw.models.devices import dtype_name

_INDEX = "index.json"

Tensors = Mapping[str, Mapping[str, Tensor]]  # by kind, and then by name


def save_tensors(folder: Path, tensors: Tensors, compresses: bool) -> None:
    options = compressing_writer_options() if compresses else {}
    writer = _Writer(folder, sync_files=False, per_thread_copy_ahead=0, **options)  # one tensor at a time
    with _in_one_process():
        dcp.save(dict(tensors), storage_writer=writer, no_dist=True)


def part_folder(folder: Path, rank: int) -> Path:
    """Where a rank saves its rows of spread tensors."""
    return folder / f"rank-{rank}" if rank else folder


def join_parts(folder: Path, ranks: int) -> None:
    """Add the other ranks' chunks to the first one's index."""
    index = read_json(folder / _INDEX)
    for part in (part_folder(folder, rank) for rank in range(1, ranks)):
        for name, entry in read_json(part / _INDEX).items():
            moved = ({**chunk, "relative_path": f"{part.name}/{chunk['relative_path']}"} for chunk in entry["chunks"])
            index[name]["chunks"] += moved
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")


@torch.no_grad()
def load_tensors(folder: Path, tensors: Tensors, are_all: bool = True) -> None:
    """Into `tensors`. A DTensor gets this rank's rows, however those that were saved were cut."""
    index, names = read_json(folder / _INDEX), {f"{kind}.{name}" for kind, named in tensors.items() for name in named}
    if odd := sorted(names ^ index.keys() if are_all else names - index.keys()):
        raise UserError(f"{folder} is for other trained weights: only one of the two has {odd[0]}.")
    if any(chunk["transform_descriptors"] for entry in index.values() for chunk in entry["chunks"]):
        require_compression()
    with _in_one_process():
        dcp.load(dict(tensors), storage_reader=_Reader(folder), no_dist=True)


@contextmanager
def _in_one_process() -> Iterator[None]:
    """torch wraps whatever goes wrong in a class that is no `Exception`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `catch_warnings` is not for threads
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        while isinstance(cause, RuntimeError) and cause.__context__:  # as `torch.save` reports a full disk
            cause = cause.__context__
        raise cause from None


@dataclass(frozen=True)
class _Place:
    relative_path: str
    offset: int
    length: int
    transform_descriptors: Sequence[str] | None


class _Writer(dcp.FileSystemWriter):
    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)

        def chunk_of(name: str, chunk: Any) -> dict[str, Any]:
            place = metadata.storage_data[MetadataIndex(name, chunk.offsets)]
            return {**vars(chunk), **{field: getattr(place, field) for field in _Place.__annotations__}}

        entries: dict[str, Any] = metadata.state_dict_metadata
        index = {
            name: {
                "dtype": dtype_name(entry.properties.dtype),
                "size": entry.size,
                "chunks": [chunk_of(name, chunk) for chunk in entry.chunks],
            }
            for name, entry in entries.items()
        }
        (Path(self.path) / _INDEX).write_text(json.dumps(index), encoding="utf-8")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_args: Any, **_kwargs: Any) -> dcp.Metadata:
        metadata = dcp.Metadata({}, storage_data={})
        for name, entry in read_json(Path(self.path) / _INDEX).items():
            chunks = []
            for chunk in entry["chunks"]:
                offsets, sizes = torch.Size(chunk.pop("offsets")), torch.Size(chunk.pop("sizes"))
                chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
                metadata.storage_data[MetadataIndex(name, offsets)] = _Place(**chunk)
            properties = TensorProperties(getattr(torch, entry["dtype"]))
            metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(
                properties, torch.Size(entry["size"]), chunks
            )
        return metadata
