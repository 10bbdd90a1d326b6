"""Starts a rank on each device, and tries and times the collectives. Run as a program, this is one of the workers."""

import json
import os
import sys

import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.doctor.check import Check, outcome
from longstraw.errors import RankFailure, exit_code
from longstraw.kernels.probing import seconds_of
from longstraw.models.devices import choose_device
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.launch.local_workers import exit_with_parent
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.parallel.world import World
from longstraw.train.stopping import Stopper

BANDWIDTH, LATENCY = "collectives: bandwidth", "collectives: latency"

_LARGE_ELEMENTS = 2**23
_SMALL_CALLS = 50


def check_collectives(device: torch.device, ranks: int) -> list[Check]:
    if ranks < 2:
        return [Check("collectives", "skipped", "there is one device")]
    settings = LongStrawConfig(device=device.type, num_gpus=ranks, rank_timeout="30s").parallel
    try:
        with Stopper() as stopper, Rendezvous(settings, stopper) as rendezvous:
            rendezvous.start_workers(settings, "longstraw.doctor.collectives")
            return _take_part(rendezvous.world, device)
    except (RankFailure, RuntimeError) as error:
        return [Check("collectives", "failed", str(error).partition("\n")[0])]


def _take_part(world: World, device: torch.device) -> list[Check]:
    group = world.world_group
    with world.command("doctor"):
        is_right = all(group.all_gather_json(_are_right(group, device)))
        large = torch.ones(_LARGE_ELEMENTS, device=device)
        large_seconds = seconds_of(lambda: group.all_gather(large), device)
        small_seconds = seconds_of(lambda: [group.all_gather(large[:8]) for _ in range(_SMALL_CALLS)], device)
    problem = None if is_right else "a result is wrong"
    return [
        outcome(BANDWIDTH, problem, (group.size - 1) * large.nbytes / large_seconds, "B"),
        outcome(LATENCY, problem, _SMALL_CALLS / small_seconds, "calls"),
    ]


def _are_right(group: RankGroup, device: torch.device) -> bool:
    """Each rank has one row of a table that all of them know."""
    table = torch.arange(group.size**2, dtype=torch.float32, device=device).view(group.size, group.size)
    row, total = table[group.rank], table[group.rank].clone()
    group.all_reduce([total])
    found = (total, group.all_gather(row), group.all_to_all(row))
    return all(map(torch.equal, found, (table.sum(0), table, table[:, group.rank])))


def _main(parent: int, config: LongStrawConfig) -> int:
    exit_with_parent(parent)
    try:
        with Stopper() as stopper, Rendezvous(config.parallel, stopper, parent) as rendezvous:
            rendezvous.world.next_command()
            _take_part(rendezvous.world, choose_device(config.device))
    except Exception as error:  # rank 0 reports it
        return exit_code(error)
    return 0


if __name__ == "__main__":
    os._exit(_main(int(sys.argv[1]), LongStrawConfig(**json.loads(sys.argv[2]))))
