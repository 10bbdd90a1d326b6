"""Keeping keys and passwords out of a run folder."""

import re
from collections.abc import Mapping, Sequence

_SECRET_NAME = re.compile(r"(?i)(?:token|key|secret|password|passwd|credentials?)(?![a-z])")
_TOKEN_OR_LOGIN = re.compile(r"\b(?:hf_|sk-|ghp_)[\w-]{16,}|(?<=://)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8
_HIDDEN = "<hidden>"


def without_secrets(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return a command line with its secrets hidden, since a user's script may take a key as an argument.

    It hides the value of any option that is named like a secret, and all that `hiding_secrets` does.
    """
    cleaned = []
    for previous, argument in zip(["", *command], command, strict=False):
        name, equals, _ = argument.partition("=")
        follows_option = previous.startswith("-") and "=" not in previous
        if follows_option and _SECRET_NAME.search(previous):
            argument = _HIDDEN
        elif equals and _SECRET_NAME.search(name):
            argument = f"{name}={_HIDDEN}"
        cleaned.append(hiding_secrets(argument, environment))
    return cleaned


def hiding_secrets(text: str, environment: Mapping[str, str]) -> str:
    """Hide access tokens, logins in URLs, and the values of environment variables that are named like secrets."""
    for name, value in environment.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    return _TOKEN_OR_LOGIN.sub(_HIDDEN, text)
