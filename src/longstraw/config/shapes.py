"""The keys and types that readers rely on in the files of a run folder. A file may hold other keys too.

A key that a later release adds needs a default here, because the runs of earlier ones lack it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from longstraw.errors import UserError, brief, first_few

_LATEST_TIME = 1e11  # in seconds since 1970. A later one may be no date.
_MOST_PROBLEMS_SHOWN = 3


class Shape(BaseModel):
    """Checks a JSON object, which the reader then goes on using as a dict."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    @classmethod
    def fits(cls, content: Mapping[str, Any]) -> bool:
        try:
            cls.model_validate(content)
        except ValidationError:
            return False
        return True


def require_shape(shape: type[BaseModel], content: Mapping[str, Any], path: Path) -> None:
    """Raise a `UserError` that names `path` and the keys at fault, unless its `content` has this shape."""
    try:
        shape.model_validate(content)
    except ValidationError as error:
        problems = list(dict.fromkeys(map(_describe, error.errors())))
        shown = first_few(problems, _MOST_PROBLEMS_SHOWN)
        raise UserError(f"{path} is damaged: {shown}. Mend it, or restore it from a copy.") from None


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"it lacks {brief(key)}"
    return f"{brief(key)} cannot be {brief(problem['input'], 40)}"


class RecordShape(Shape):
    """The shape of `run.json`."""

    format_version: int
    id: str
    status: str
    resumes: list[dict[str, Any]]
    name: str | None = None
    description: str | None = None
    exit_code: int | None = None
    error: str | None = None
    launchers: list[str] = []
    model_was_loaded: bool = False
    reward_was_unset: bool = False
    rows_were_plain_text: bool = False


class SettingsShape(Shape):
    """What `status` and the list of checkpoints need of `config.yaml`."""

    objective: str
    num_steps: int | None = None


class _FirstSettings(Shape):
    """The settings that every `identity.json` has. Their types are those of the table of settings."""

    objective: Any
    init: Any
    num_gpus: Any
    num_steps: int
    batch_size: Any
    gradient_accumulation_steps: Any
    accumulation_schedule: Any
    chunk_size: Any
    replay_batch_size: Any
    replay_tokens: Any
    sample_batch_size: Any
    kept_tokens: Any
    merge_lora: Any


class _DataDigests(Shape):
    rows: int
    blocks: list[str]


class IdentityShape(Shape):
    """The shape of `identity.json`."""

    settings: _FirstSettings
    data: dict[str, _DataDigests]
    of_the_model: dict[str, Any] = Field(alias="model_config")  # pydantic reserves that name
    end_tokens: list[int]
    has_adapter: bool
    frozen_weights: int
    first_weights: int


class BestShape(Shape):
    """The shape of `best.json`."""

    step: int


class AdapterShape(Shape):
    """The shape of PEFT's `adapter_config.json`."""

    peft_type: str
    r: int | None = None


class HeartbeatShape(Shape):
    """The shape of `status.json`."""

    time: float = Field(ge=0, le=_LATEST_TIME)
    phase: str = ""
    phase_done: float = 0.0
    phase_seconds_left: float | None = None
    seconds_left: float | None = None
    memory_bytes: int = 0
    peak_bytes: int = 0
    budget_bytes: int = 0
    warnings: list[str] = []


class _StepLine(Shape):
    step: int


class _MetricsLine(_StepLine):
    seconds: float = Field(0.0, alias="time/step")


class _SampleLine(_StepLine):
    image: str = ""
    messages: list[dict[str, Any]] = Field(default_factory=list)
    trained_messages: list[int] = Field(default_factory=list)
    message_parents: list[int] = Field(default_factory=list)


class _EvalLine(_StepLine):
    data: str
    reward: float | None = None
    loss: float | None = None


class _GenerationLine(_StepLine):
    data: str
    row: int
    reward: float | None


class _LedgerLine(Shape):
    time: float = Field(ge=0, le=_LATEST_TIME)
    doing: str
    step: int = 0
    flops: float = 0.0
    peak_flops_per_second: float = 0.0

    @model_validator(mode="after")
    def _check_flops(self) -> Self:
        if "flops" in self.model_fields_set and "peak_flops_per_second" not in self.model_fields_set:
            raise ValueError("flops come with the device's peak")
        return self


# The shape of a line of each JSON Lines file. The journal's lines have checksums instead.
LINE_SHAPES: dict[str, type[Shape]] = {
    "metrics.jsonl": _MetricsLine,
    "samples.jsonl": _SampleLine,
    "evals.jsonl": _EvalLine,
    "generations.jsonl": _GenerationLine,
    "ledger.jsonl": _LedgerLine,
}
