"""What every rank is told of a prompt, and which team takes it. Only the leader has its row."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longstraw.engine.prefixes import Path, Run
from longstraw.parallel.world import World


@dataclass(frozen=True)
class PromptSpec:
    path: Path
    row: int  # its index
    is_supplied: bool = False  # its row brings the responses
    document_tokens: int = 0  # whose state the reference model keeps for later questions

    @property
    def tokens(self) -> int:
        return sum(len(run.ids) for run in self.path.runs) + 1


PromptSpecs = dict[int, PromptSpec]  # by the prompt's number. Those that share a run are next to each other.


def told_to_all(briefs: PromptSpecs, world: World) -> PromptSpecs:
    """The leader's. A run that prompts share is sent once."""
    if world.world_group.size == 1:
        return briefs
    numbers = {run: i for i, run in enumerate(dict.fromkeys(r for one in briefs.values() for r in one.path.runs))}
    listed: Any = [
        [number, [numbers[run] for run in one.path.runs], one.path.head, {**vars(one), "path": None}]
        for number, one in briefs.items()
    ]
    lengths, listed = world.world_group.broadcast_json([[len(run.ids) for run in numbers], listed])
    runs = list(numbers) if world.is_rank0 else [Run(np.empty(length, np.int32)) for length in lengths]
    world.world_group.broadcast([torch.from_numpy(run.ids) for run in runs])
    return {
        number: PromptSpec(**{**fields, "path": Path(tuple(runs[i] for i in own), head)})
        for number, own, head, fields in listed
    }


def own_paths(briefs: PromptSpecs, world: World) -> dict[int, Path]:
    """This team's. The longest document goes first, each to the team with the least so far."""
    documents: dict[object, list[int]] = defaultdict(list)
    for number, brief in briefs.items():
        documents[_middle_run(brief)].append(number)
    teams = world.layout.dp_size
    lots = list(documents.values()) if len(documents) >= teams else [[number] for number in briefs]
    loads, own = [0] * teams, set()
    for lot in sorted(lots, key=lambda lot: -_load(briefs, lot)):
        cp_group = loads.index(min(loads))
        loads[cp_group] += _load(briefs, lot)
        own |= set(lot) if cp_group == world.dp_rank else set()
    return {number: brief.path for number, brief in briefs.items() if number in own}


def _middle_run(brief: PromptSpec) -> Run:
    """Prompts that share it share most of their tokens."""
    stops = np.cumsum([len(run.ids) for run in brief.path.runs])
    return brief.path.runs[int(stops.searchsorted(stops[-1] / 2))]


def _load(briefs: PromptSpecs, lot: list[int]) -> int:
    return len(lot) + sum(len(run.ids) for run in {run for number in lot for run in briefs[number].path.runs})
