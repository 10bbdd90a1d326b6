"""Zstandard compression in torch Distributed Checkpoint, which is an experimental extension of its writer."""

import importlib
import inspect
from typing import Any

import torch.distributed.checkpoint as dcp

from longstraw.compat.lookup import missing, require
from longstraw.errors import UserError

_MODULE = "torch.distributed.checkpoint._extension"
_SETTING = "compress_checkpoints"


def require_compression() -> None:
    """Raise unless compressed checkpoints can be written and read here."""
    compressing_writer_options()


def compressing_writer_options() -> dict[str, Any]:
    """Return the keyword arguments with which a `FileSystemWriter` compresses what it writes."""
    try:
        module = importlib.import_module(_MODULE)
    except ImportError:
        raise missing(_MODULE, _SETTING) from None
    zstandard = require(module, "ZStandard", _SETTING)
    if "_extensions" not in inspect.signature(dcp.FileSystemWriter).parameters:
        raise missing("FileSystemWriter(_extensions=...)", _SETTING)
    if not zstandard.is_available():
        raise UserError("Compressed checkpoints need the package zstandard. Install longstraw[zstd].")
    return {"_extensions": [zstandard()]}
