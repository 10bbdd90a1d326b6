"""Refusing a model that the engine cannot run exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from longstraw.errors import UnsupportedModelError, UserError
from longstraw.models.devices import is_out_of_memory

PREFIX = "longstraw cannot run this model exactly: "


def refuse(cause: str) -> NoReturn:
    """Raise `UnsupportedModelError`. `cause` is a clause with no full stop, such as "it has cross-attention"."""
    raise UnsupportedModelError(f"{PREFIX}{cause}.")


@contextmanager
def refusing_failures(what: str) -> Iterator[None]:
    """Turn an unexpected exception into a refusal, where it shows that a model's code is not what was expected."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        detail = next((line.strip().rstrip(".") for line in str(error).splitlines() if line.strip()), "")
        raise UnsupportedModelError(f"{PREFIX}{what} fails with {type(error).__name__}: {detail}.") from error
