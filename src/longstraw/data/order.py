"""Which examples each batch holds."""

import random
from functools import lru_cache


def batch_indices(batch: int, batch_size: int, count: int, seed: int, shuffle: bool) -> list[int]:
    """The examples of batch number `batch`, from 0: a function of its arguments alone, with no state to save.

    Each pass uses every example once, so its last batch may be short.
    """
    epoch, place = divmod(batch, batches_per_pass(count, batch_size))
    order = _shuffled(count, seed, epoch) if shuffle else range(count)
    return list(order[place * batch_size : (place + 1) * batch_size])


def batches_per_pass(count: int, batch_size: int) -> int:
    return -(-count // batch_size)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> tuple[int, ...]:
    # Of `random`, only random() is promised to give the same numbers in every version of Python.
    draw = random.Random(f"{seed}/{epoch}").random
    return tuple(sorted(range(count), key=lambda _: draw()))
