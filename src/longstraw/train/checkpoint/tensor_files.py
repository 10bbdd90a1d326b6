"""Saving and loading tensors with torch Distributed Checkpoint.

Its own index is a pickle, which could run code when it is loaded. So a JSON index is written too, and read instead.
"""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import chain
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

TensorsByKind = Mapping[str, Mapping[str, Tensor]]  # keyed by kind, and then by name


def save_tensors(folder: Path, tensors: TensorsByKind, compresses: bool) -> None:
    """Save this process's tensors, with no collective."""
    options = compressing_writer_options() if compresses else {}
    writer = _Writer(folder, sync_files=False, per_thread_copy_ahead=0, **options)  # one tensor at a time
    with _in_one_process():
        dcp.save(dict(tensors), storage_writer=writer, no_dist=True)


def part_folder(folder: Path, rank: int) -> Path:
    """Return the folder in which a rank saves its rows of the sharded tensors."""
    return folder / f"rank-{rank}" if rank else folder


def join_parts(folder: Path, ranks: int) -> None:
    """Add the chunks that the workers have saved to rank 0's index."""
    index = read_json(folder / _INDEX)
    for rank in range(1, ranks):
        part = part_folder(folder, rank)
        for name, entry in read_json(part / _INDEX).items():
            for chunk in entry["chunks"]:
                index[name]["chunks"].append({**chunk, "relative_path": f"{part.name}/{chunk['relative_path']}"})
    (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")


@torch.no_grad()
def load_tensors(folder: Path, tensors: TensorsByKind, are_all: bool = True) -> None:
    """Load saved values into `tensors`. A DTensor gets this rank's rows, however the saved ones were sharded.

    If `are_all` is true, the folder must hold no other tensors.
    """
    index = read_json(folder / _INDEX)
    names = {f"{kind}.{name}" for kind, named in tensors.items() for name in named}
    unmatched = names - index.keys()
    if are_all:
        unmatched |= index.keys() - names
    if unmatched:
        raise UserError(f"{folder} is for other trained weights: only one of the two has {min(unmatched)}.")
    if any(chunk["transform_descriptors"] for entry in index.values() for chunk in entry["chunks"]):
        require_compression()
    with _in_one_process():
        dcp.load(dict(tensors), storage_reader=_Reader(folder), no_dist=True)


@contextmanager
def _in_one_process() -> Iterator[None]:
    """Raise the original error, which torch wraps in a class that is not an `Exception`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `catch_warnings` is not thread-safe
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        while isinstance(cause, RuntimeError) and cause.__context__:  # `torch.save` wraps a full disk's error
            cause = cause.__context__
        raise cause from None


@dataclass(frozen=True)
class _ChunkLocation:
    """Where a chunk's bytes are. It has the fields of torch's own record."""

    relative_path: str
    offset: int
    length: int
    transform_descriptors: Sequence[str] | None


class _Writer(dcp.FileSystemWriter):
    """Writes the JSON index beside torch's own."""

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)
        # torch 2.11 fills in `storage_data` on a copy of the metadata, so the locations come from the results.
        locations = {result.index: result.storage_data for result in chain.from_iterable(results)}
        entries: dict[str, Any] = metadata.state_dict_metadata
        index = {}
        for name, entry in entries.items():
            chunks = []
            for chunk in entry.chunks:
                stored = locations[MetadataIndex(name, chunk.offsets)]
                location = {field.name: getattr(stored, field.name) for field in fields(_ChunkLocation)}
                chunks.append({**vars(chunk), **location})
            index[name] = {"dtype": dtype_name(entry.properties.dtype), "size": entry.size, "chunks": chunks}
        (Path(self.path) / _INDEX).write_text(json.dumps(index), encoding="utf-8")


class _Reader(dcp.FileSystemReader):
    """Reads the JSON index in place of torch's own."""

    def read_metadata(self, *_args: Any, **_kwargs: Any) -> dcp.Metadata:
        metadata = dcp.Metadata({}, storage_data={})
        for name, entry in read_json(Path(self.path) / _INDEX).items():
            chunks = []
            for chunk in entry["chunks"]:
                offsets = torch.Size(chunk.pop("offsets"))
                sizes = torch.Size(chunk.pop("sizes"))
                chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
                metadata.storage_data[MetadataIndex(name, offsets)] = _ChunkLocation(**chunk)
            properties = TensorProperties(getattr(torch, entry["dtype"]))
            metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(
                properties, torch.Size(entry["size"]), chunks
            )
        return metadata
