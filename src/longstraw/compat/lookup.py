"""Looks up a private name at the moment it is used, so that its removal stops only the feature that needs it."""

from typing import Any

import torch

from longstraw.errors import UserError


def find(owner: Any, path: str) -> Any:
    """Return the attribute of `owner` at a dotted `path`, or None if this release has none."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def require(owner: Any, path: str, setting: str) -> Any:
    """Return the attribute of `owner` at a dotted `path`, or raise an error that names the `setting` that needs it."""
    found = find(owner, path)
    if found is None:
        raise missing(path, setting)
    return found


def missing(name: str, setting: str) -> UserError:
    """Return the error for a private name of torch's that this release lacks."""
    return UserError(
        f"{setting} needs torch's {name}, which torch {torch.__version__} does not have. "
        "Unset it, or install an earlier release of torch."
    )
