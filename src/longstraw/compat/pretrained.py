"""The private attributes of transformers' models and configs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from longstraw.errors import UnsupportedModelError

NAME_OR_PATH_KEY = "_name_or_path"  # under which `config.to_dict()` says where the config was loaded from


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Have the modules that hold `config` call the attention function that is registered as `name`.

    Unlike `set_attn_implementation`, this validates nothing and leaves sub-configs alone, so it is cheap to undo.
    """
    attributes, key = vars(config), "_attn_implementation_internal"
    was_set, original = key in attributes, attributes.get(key)
    attributes[key] = name
    try:
        # Stock attention would see only the new tokens, and give a wrong result with no error.
        if getattr(config, "_attn_implementation", None) != name:
            raise UnsupportedModelError(
                f"longstraw cannot replace the attention function in transformers {transformers.__version__}. "
                "Install an earlier release of transformers."
            )
        yield
    finally:
        if was_set:
            attributes[key] = original
        else:
            del attributes[key]


def float32_patterns(model: Any) -> list[str]:
    """Return the patterns of the weights that transformers may load in float32 when the others have 16 bits."""
    patterns: list[str] = []
    for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        patterns.extend(getattr(model, name, None) or ())
    return patterns
