"""What every rank is told about a prompt, and which data-parallel rank takes it. Only rank 0 has its row."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longstraw.engine.prefixes import PromptPath, Segment
from longstraw.parallel.data_parallel import assign_by_load
from longstraw.parallel.world import World


@dataclass(frozen=True)
class PromptSpec:
    path: PromptPath
    row: int  # the row's index in its data set
    source: str = "local"  # the name of its rollout source
    document_tokens: int = 0  # whose state the reference model keeps for later questions
    key: int = 0  # the example's, which seeds its draws
    label: str = ""  # the example's, in the journal


# Keyed by the prompt's number. Prompts that share a segment are next to each other.
PromptSpecs = dict[int, PromptSpec]


def broadcast_specs(specs: PromptSpecs, world: World) -> PromptSpecs:
    """Return rank 0's specs on every rank. A segment that prompts share is sent once."""
    if world.world_group.size == 1:
        return specs
    indices: dict[Segment, int] = {}
    records: list[dict[str, Any]] = []
    for number, spec in specs.items():
        path = [indices.setdefault(segment, len(indices)) for segment in spec.path.segments]
        records.append({**vars(spec), "number": number, "path": path, "last_token": spec.path.last_token})
    lengths, records = world.world_group.broadcast_json([[len(segment.ids) for segment in indices], records])

    segments = list(indices)
    if not world.is_rank0:
        segments = [Segment(np.empty(length, np.int32)) for length in lengths]
    world.world_group.broadcast([torch.from_numpy(segment.ids) for segment in segments])

    received = {}
    for record in records:
        number = record.pop("number")
        own_segments = tuple(segments[index] for index in record.pop("path"))
        received[number] = PromptSpec(PromptPath(own_segments, record.pop("last_token")), **record)
    return received


def local_paths(specs: PromptSpecs, world: World) -> dict[int, PromptPath]:
    """Return the prompts of this data-parallel rank. A document's questions stay together, if that idles no rank."""
    documents: dict[Segment, list[int]] = defaultdict(list)
    for number, spec in specs.items():
        documents[spec.path.middle_segment].append(number)
    bundles = list(documents.values())
    if len(bundles) < world.layout.dp_size:
        bundles = [[number] for number in specs]

    local: set[int] = set()
    loads = [_load(specs, bundle) for bundle in bundles]
    for index in assign_by_load(loads, world.layout.dp_size)[world.dp_rank]:
        local.update(bundles[index])
    return {number: spec.path for number, spec in specs.items() if number in local}


def _load(specs: PromptSpecs, bundle: list[int]) -> int:
    """Return the number of distinct tokens in these prompts."""
    segments: set[Segment] = set()
    for number in bundle:
        segments.update(specs[number].path.segments)
    return len(bundle) + sum(len(segment.ids) for segment in segments)
