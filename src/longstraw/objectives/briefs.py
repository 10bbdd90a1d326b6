"""What every rank is told of a prompt, and which team takes it. Only the leader has its row."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longstraw.data.prefixes import Path, Run
from longstraw.parallel.world import World


@dataclass(frozen=True)
class Brief:
    path: Path
    row: int  # its index
    is_supplied: bool = False  # its row brings the responses
    document_tokens: int = 0  # whose state the reference model keeps for later questions

    @property
    def tokens(self) -> int:
        return sum(len(run.ids) for run in self.path.runs) + 1


Briefs = dict[int, Brief]  # by the prompt's number. Those that share a run are next to each other.


def told_to_all(briefs: Briefs, world: World) -> Briefs:
    """The leader's. A run that prompts share is sent once."""
    if world.everyone.size == 1:
        return briefs
    numbers = {run: i for i, run in enumerate(dict.fromkeys(r for one in briefs.values() for r in one.path.runs))}
    listed: Any = [
        [number, [numbers[run] for run in one.path.runs], one.path.head, {**vars(one), "path": None}]
        for number, one in briefs.items()
    ]
    lengths, listed = world.everyone.first([[len(run.ids) for run in numbers], listed])
    runs = list(numbers) if world.is_leader else [Run(np.empty(length, np.int32)) for length in lengths]
    world.everyone.copy_first([torch.from_numpy(run.ids) for run in runs])
    return {
        number: Brief(**{**fields, "path": Path(tuple(runs[i] for i in own), head)})
        for number, own, head, fields in listed
    }


def own_paths(briefs: Briefs, world: World) -> dict[int, Path]:
    """This team's. The longest document goes first, each to the team with the least so far."""
    documents: dict[object, list[int]] = defaultdict(list)
    for number, brief in briefs.items():
        documents[_middle_run(brief)].append(number)
    teams = world.layout.teams
    lots = list(documents.values()) if len(documents) >= teams else [[number] for number in briefs]
    loads, own = [0] * teams, set()
    for lot in sorted(lots, key=lambda lot: -_load(briefs, lot)):
        team = loads.index(min(loads))
        loads[team] += _load(briefs, lot)
        own |= set(lot) if team == world.team_number else set()
    return {number: brief.path for number, brief in briefs.items() if number in own}


def _middle_run(brief: Brief) -> Run:
    """Prompts that share it share most of their tokens."""
    stops = np.cumsum([len(run.ids) for run in brief.path.runs])
    return brief.path.runs[int(stops.searchsorted(stops[-1] / 2))]


def _load(briefs: Briefs, lot: list[int]) -> int:
    return len(lot) + sum(len(run.ids) for run in {run for number in lot for run in briefs[number].path.runs})
