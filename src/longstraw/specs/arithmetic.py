"""Arithmetic on counts and positions: dividing with rounding up, and finding where blocks end."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide and round up, exactly at any size."""
    return -(-numerator // denominator)


def round_up(count: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit


def even_batch_sizes(count: int) -> list[int]:
    """Return, in rising order, the least batch size for each number of batches into which `count` items can go."""
    return sorted({ceil_div(count, batches) for batches in range(1, count + 1)})


def block_ends(positions: range, stride: int) -> range:
    """Return those of the consecutive `positions` at which a block of `stride` tokens ends. The first begins at 0."""
    return range(positions.start + (-positions.start - 1) % stride, positions.stop, stride)
