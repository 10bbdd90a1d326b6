"""Importing torch and transformers at the start of a command."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def permanent_imports() -> Iterator[None]:
    """Keep the garbage collector away from the objects that these imports create, which last until the process ends.

    There are over half a million, and it would walk them all in each full collection and again at exit. A process that
    has imported torch already is a caller's own, and is left alone.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
