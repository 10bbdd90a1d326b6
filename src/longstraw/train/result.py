"""What `LongStrawTrainer.train` returns on every rank."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.train.workers.handover import explicit_settings


@dataclass(frozen=True)
class TrainResult:
    """A finished run. Each score is the mean over the held-out sets, or None if the run did not measure it."""

    output_dir: Path
    config: LongStrawConfig  # the settings, all resolved
    reward_before: float | None
    reward_after: float | None
    loss_before: float | None = None
    loss_after: float | None = None


def result_as_message(result: TrainResult) -> dict[str, Any]:
    """Return the result as JSON, for the workers."""
    return {**vars(result), "output_dir": str(result.output_dir), "config": explicit_settings(result.config)}


def result_from_message(message: Mapping[str, Any]) -> TrainResult:
    fields = {**message, "output_dir": Path(message["output_dir"]), "config": LongStrawConfig(**message["config"])}
    return TrainResult(**fields)
