"""A number for all that an example gives a run: its tokens, its columns and its responses."""

import hashlib
from collections.abc import Callable, Mapping, Set
from dataclasses import is_dataclass
from typing import Any

import numpy as np

_DEEPEST = 100  # levels that count


def digest(*values: Any) -> int:
    """The same in every process, and in whatever order a mapping or a set lists its items."""
    found = hashlib.sha256()
    _feed(found.update, values, _DEEPEST)
    return int.from_bytes(found.digest()[:8], signed=True)


def _feed(add: Callable[[bytes], None], value: Any, depth: int) -> None:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = sorted(((str(key), item) for key, item in value.items()), key=lambda pair: pair[0])
    elif isinstance(value, Set):
        value = sorted(map(repr, value))
    elif isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, list | tuple) and not all(type(item) in (int, float) for item in value):
        add(b"[%d]" % len(value))
        for item in value if depth else ():
            _feed(add, item, depth - 1)
        return
    if not isinstance(value, str | bytes):
        text = repr(value)
        add(b"=")
        value = type(value).__name__ if " at 0x" in text else text  # an address differs from run to run
    content = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    add(b"%d:" % len(content))
    add(content)
