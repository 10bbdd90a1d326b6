"""TRL's trainers, run by longstraw. `docs/guides/coming-from-trl-or-verl.md` explains them.

Any other name is TRL's own, so that `from trl import ...` can become `from longstraw.trl import ...`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longstraw.trl.fields import import_trl

if TYPE_CHECKING:
    from longstraw.trl.trainers import DPOTrainer, GRPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("longstraw.trl.trainers"), name)
    if name.endswith("Trainer"):
        raise AttributeError(f"longstraw.trl has {', '.join(__all__)}. Import {name} from trl.")
    if name.startswith("_"):
        raise AttributeError(f"module 'longstraw.trl' has no attribute {name!r}")
    return getattr(import_trl(), name)
