"""Comparing rendered conversations, which may have millions of characters."""

_BLOCK_CHARACTERS = 4096


def common_prefix_length(a: str, b: str) -> int:
    """Count the characters that both strings begin with. Whole blocks are compared first, which is much faster."""
    limit = min(len(a), len(b))
    length = 0
    while length < limit and a[length : length + _BLOCK_CHARACTERS] == b[length : length + _BLOCK_CHARACTERS]:
        length += _BLOCK_CHARACTERS
    while length < limit and a[length] == b[length]:
        length += 1
    return min(length, limit)
