"""Dividing a step's work among the data-parallel ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from longstraw.parallel.groups import RankGroup


def assign_by_load(loads: Sequence[int], dp_size: int) -> list[list[int]]:
    """Return the indices of each rank's items. The heaviest item goes first, each to the rank with the least so far."""
    assigned: list[list[int]] = [[] for _ in range(dp_size)]
    totals = [0] * dp_size
    for index in sorted(range(len(loads)), key=lambda index: -loads[index]):
        rank = totals.index(min(totals))
        assigned[rank].append(index)
        totals[rank] += loads[index]
    return assigned


def broadcast_arrays(examples: Sequence[Mapping[str, np.ndarray]], group: RankGroup) -> Sequence[Any]:
    """Return rank 0's examples on every rank. The other ranks pass none."""
    if group.size == 1:
        return examples
    layouts = []
    for example in examples:
        layouts.append({name: [array.dtype.str, array.shape] for name, array in example.items()})

    copies = []
    buffers = []
    for index, layout in enumerate(group.broadcast_json(layouts)):
        copy = {}
        for name, (dtype, shape) in layout.items():
            copy[name] = examples[index][name].copy() if examples else np.empty(shape, dtype)
            buffers.append(torch.from_numpy(copy[name].reshape(-1).view(np.uint8)))
        copies.append(copy)
    group.broadcast(buffers)
    return copies
