"""What `run.json` records of the command, the model, the software and the machine."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import psutil

import longstraw
from longstraw.models.devices import device_name

_PACKAGES = ("torch", "transformers", "peft", "tokenizers")
_SECRET_NAME = re.compile(r"(?i)(?:token|key|secret|password|passwd|credentials?)(?![a-z])")
_TOKEN_OR_LOGIN = re.compile(r"\b(?:hf_|sk-|ghp_)[\w-]{16,}|(?<=://)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8
_HIDDEN = "<hidden>"


def provenance(model: Any) -> dict[str, Any]:
    packages = {name: version(name) for name in _PACKAGES}
    return {
        "command": without_secrets(sys.orig_argv, os.environ),
        "versions": {"longstraw": longstraw.__version__, "python": platform.python_version(), **packages},
        "git_commit": _git_commit(),
        "rope_parameters": getattr(model.config.get_text_config(), "rope_parameters", None),
        "hardware": {
            "device": device_name(model.device),
            "cpu_count": os.cpu_count(),
            "host_memory_bytes": psutil.virtual_memory().total,
            "platform": platform.platform(),
        },
    }


def without_secrets(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """A user's script may take a key as an argument. Hide what is named, shaped or exported like one."""
    secrets = [v for name, v in environment.items() if _SECRET_NAME.search(name) and len(v) >= _SHORTEST_SECRET]
    cleaned = []
    for previous, argument in zip(["", *command], command, strict=False):
        name, equals, _ = argument.partition("=")
        if previous.startswith("-") and "=" not in previous and _SECRET_NAME.search(previous):
            argument = _HIDDEN
        elif equals and _SECRET_NAME.search(name):
            argument = f"{name}={_HIDDEN}"
        for secret in secrets:
            argument = argument.replace(secret, _HIDDEN)
        cleaned.append(_TOKEN_OR_LOGIN.sub(_HIDDEN, argument))
    return cleaned


def _git_commit() -> str | None:
    """Of the working directory, which is where the user's rewards and settings are."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()
