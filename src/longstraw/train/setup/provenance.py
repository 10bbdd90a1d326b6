"""What `run.json` records of the command, the model, the software and the machine."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from typing import Any

import psutil

import longstraw
from longstraw.models.devices import device_name
from longstraw.records.secrets import without_secrets

_PACKAGES = ("torch", "transformers", "peft", "tokenizers")


def provenance(model: Any) -> dict[str, Any]:
    """Return the fields of `run.json` that say where and how this process runs."""
    packages = {name: version(name) for name in _PACKAGES}
    rope_parameters = None
    if model_config := getattr(model, "config", None):
        rope_parameters = getattr(model_config.get_text_config(), "rope_parameters", None)
    return {
        "command": without_secrets(sys.orig_argv, os.environ),
        "versions": {"longstraw": longstraw.__version__, "python": platform.python_version(), **packages},
        "git_commit": _git_commit(),
        "rope_parameters": rope_parameters,
        "hardware": {
            "device": device_name(model.device),
            "cpu_count": os.cpu_count(),
            "host_memory_bytes": psutil.virtual_memory().total,
            "platform": platform.platform(),
        },
    }


def _git_commit() -> str | None:
    """Return the commit of the working directory, which is where the user's rewards and settings are."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
