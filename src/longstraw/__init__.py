"""Train language models on very long prompts with the exact gradient.

Names load on first use, so that the command line can answer before torch is imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from longstraw.errors import (
    RankFailure,
    StalePagesError,
    Stopped,
    UnsupportedModelError,
    UnsweptGradientError,
    UserError,
)

if TYPE_CHECKING:
    from longstraw.attention.merge import merge_lse
    from longstraw.budget.planning import plan_run
    from longstraw.config.settings import LongStrawConfig
    from longstraw.engine.prompt import Prompt, read
    from longstraw.evaluate.compare import evaluate_run
    from longstraw.evaluate.export.run import export_run
    from longstraw.evaluate.generate import generate
    from longstraw.models.load.source import layer_plan
    from longstraw.plan.report import Plan
    from longstraw.records.status import run_status, stop_run
    from longstraw.report.page import write_report
    from longstraw.train.check.run import check_run
    from longstraw.train.result import TrainResult
    from longstraw.train.trainer import LongStrawTrainer

__version__ = "0.2.0"

__all__ = [
    "LongStrawConfig",
    "LongStrawTrainer",
    "Plan",
    "Prompt",
    "RankFailure",
    "StalePagesError",
    "Stopped",
    "TrainResult",
    "UnsupportedModelError",
    "UnsweptGradientError",
    "UserError",
    "check_run",
    "evaluate_run",
    "export_run",
    "generate",
    "layer_plan",
    "merge_lse",
    "plan_run",
    "read",
    "run_status",
    "stop_run",
    "write_report",
]

_HOMES = {
    "LongStrawConfig": "config.settings",
    "LongStrawTrainer": "train.trainer",
    "Plan": "plan.report",
    "Prompt": "engine.prompt",
    "TrainResult": "train.result",
    "check_run": "train.check.run",
    "evaluate_run": "evaluate.compare",
    "export_run": "evaluate.export.run",
    "generate": "evaluate.generate",
    "layer_plan": "models.load.source",
    "merge_lse": "attention.merge",
    "plan_run": "budget.planning",
    "read": "engine.prompt",
    "run_status": "records.status",
    "stop_run": "records.status",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'longstraw' has no attribute {name!r}")
    return getattr(import_module(f"longstraw.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
