"""A 64-bit digest of nested Python values.

A run stores one for each example, of its tokens, columns and responses, to notice changed data when it resumes. So the
encoding here is a stored format.
"""

import hashlib
from collections.abc import Callable, Mapping, Set
from dataclasses import is_dataclass
from typing import Any

import numpy as np

_MAX_DEPTH = 100  # anything nested deeper is ignored


def digest(*values: Any) -> int:
    """Hash `values`. The result is the same in every process, and for any order of a mapping's or a set's items."""
    hasher = hashlib.sha256()
    _encode(hasher.update, values, _MAX_DEPTH)
    return int.from_bytes(hasher.digest()[:8], signed=True)


def _encode(write: Callable[[bytes], None], value: Any, depth_left: int) -> None:
    value = _canonical(value)
    # A list of plain numbers is encoded in one piece below, by its repr, which is much faster.
    if isinstance(value, list | tuple) and not all(type(item) in (int, float) for item in value):
        write(b"[%d]" % len(value))
        if depth_left:
            for item in value:
                _encode(write, item, depth_left - 1)
        return
    if not isinstance(value, str | bytes):
        write(b"=")  # so that 1 differs from "1"
        text = repr(value)
        value = type(value).__name__ if " at 0x" in text else text  # an address differs from run to run
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    write(b"%d:" % len(value))
    write(value)


def _canonical(value: Any) -> Any:
    """Turn a dataclass, a mapping or a set into a sorted list, and an array into bytes."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        pairs = [(str(key), item) for key, item in value.items()]
        return sorted(pairs, key=lambda pair: pair[0])
    if isinstance(value, Set):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.hasobject else value.tobytes()
    return value
