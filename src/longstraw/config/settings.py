"""The settings of a run together: the defaults that follow from others, and the checks between them."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    ValidationError,
    model_validator,
)

from longstraw.config.elsewhere import KNOWN_ELSEWHERE
from longstraw.config.table import SettingsTable
from longstraw.config.units import parse_size
from longstraw.config.views import CheckpointSettings, LossSettings, OptimizerSettings, ParallelSettings, count_steps
from longstraw.errors import UserError, brief, did_you_mean
from longstraw.objectives.registry import OBJECTIVES, ObjectiveSpec

_USUAL_BATCH_SIZE = 8
MODEL_ALIASES = {"Qwen3.6-27B": "Qwen/Qwen3.6-27B", "GLM-5.2": "zai-org/GLM-5.2"}


class LongStrawConfig(SettingsTable):
    """The settings of a run. A bad name or value raises `UserError`."""

    def __init__(self, /, **settings: Any) -> None:
        for key in settings:
            require_known_setting(key)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(_explain(error, settings)) from None

    def __setattr__(self, key: str, value: Any) -> None:
        changed = self.updated({key: value})
        super().__setattr__(key, getattr(changed, key))
        vars(self).update(vars(changed))  # a default may follow from it

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with `changes`. It remembers which settings were given and which are defaults."""
        return type(self)(**{**{key: getattr(self, key) for key in self.model_fields_set}, **changes})

    @property
    def loss(self) -> LossSettings:
        """Return a frozen copy of the settings of the policy loss."""
        return LossSettings.from_config(self)

    @property
    def optimizer(self) -> OptimizerSettings:
        """Return a frozen copy of the settings of the optimizer and its schedule."""
        return OptimizerSettings.from_config(self)

    @property
    def parallel(self) -> ParallelSettings:
        """Return a frozen copy of the settings of the ranks."""
        return ParallelSettings.from_config(self)

    @property
    def checkpoint(self) -> CheckpointSettings:
        """Return a frozen copy of the settings of checkpoints."""
        return CheckpointSettings.from_config(self)

    @property
    def budget_bytes(self) -> int | None:
        return None if self.memory_budget is None else parse_size(self.memory_budget)

    @property
    def objective_spec(self) -> ObjectiveSpec:
        """Return this objective's row of the objective table."""
        return OBJECTIVES[self.objective]

    @property
    def is_supervised(self) -> bool:
        """Whether the rows hold what the model is to learn, as against prompts for it to answer."""
        return not self.objective_spec.samples_responses

    @property
    def is_causal(self) -> bool:
        return self.objective_spec.model.uses_engine

    @property
    def reserved_tokens(self) -> int:
        """Of the context, for a response."""
        return self.max_completion_length if self.objective_spec.samples_responses else 0

    @property
    def finds_batch_size(self) -> bool:
        """grpo's batches are of responses, and come from the budget anyway."""
        return self.batch_size == "auto" and not self.objective_spec.samples_responses

    @property
    def rows_per_batch(self) -> int:
        return self.batch_size if isinstance(self.batch_size, int) else self.prompts_per_step // self.accumulation(0)

    def accumulation(self, epoch: int) -> int:
        """Batches in each step of that pass, from 0."""
        schedule = {0: self.gradient_accumulation_steps, **(self.accumulation_schedule or {})}
        return schedule[max(start for start in schedule if start <= epoch)]

    def steps_of(self, count_or_share: float) -> int:
        """As in transformers, a number under 1 is a share of `num_steps`."""
        return count_steps(count_or_share, self.num_steps)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_completion_length > self.max_completion_length:
            raise ValueError(
                f"min_completion_length ({self.min_completion_length}) is above "
                f"max_completion_length ({self.max_completion_length})"
            )
        return self

    @model_validator(mode="after")
    def _derive_defaults(self) -> Self:
        """They still count as unset."""
        rows = self.batch_size if isinstance(self.batch_size, int) else None
        if rows is None and not self.objective_spec.samples_responses:
            rows = self.num_gpus if self.finds_batch_size else _USUAL_BATCH_SIZE
        trains_all = self.init == "random" or self.objective_spec.trains_all_weights
        derived = {
            "prompts_per_step": (rows or self.questions_per_document) * self.accumulation(0),
            **({"lora_rank": 0} if trains_all else {}),
            **({} if self.objective_spec.model.uses_engine else {"data_parallel_size": self.num_gpus}),
        }
        vars(self).update({name: value for name, value in derived.items() if name not in self.model_fields_set})
        return self

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        rows, batches = self.rows_per_batch, self.accumulation(0)
        is_split = not self.objective_spec.samples_responses and rows * batches < self.prompts_per_step
        if self.prompts_per_step % batches or not (rows * batches == self.prompts_per_step or is_split):
            size = f"batch_size ({rows})" if isinstance(self.batch_size, int) else "a batch_size"
            raise ValueError(
                f"prompts_per_step ({self.prompts_per_step}) is not {size} times gradient_accumulation_steps "
                f"({batches}). Change it too, or leave it out"
            )
        if self.prompts_per_step % self.questions_per_document:
            raise ValueError(
                f"prompts_per_step ({self.prompts_per_step}) must be a multiple of questions_per_document "
                f"({self.questions_per_document}), or unset"
            )
        return self

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(
                f"min_learning_rate ({self.min_learning_rate}) is above learning_rate ({self.learning_rate})"
            )
        if self.memory_warn_threshold > self.memory_critical_threshold:
            raise ValueError(
                f"memory_warn_threshold ({self.memory_warn_threshold}) is above memory_critical_threshold "
                f"({self.memory_critical_threshold}), so it could never warn. Set both"
            )
        return self


def require_known_setting(key: str) -> None:
    if key in LongStrawConfig.model_fields:
        return
    if key in KNOWN_ELSEWHERE:
        hint = f" Did you mean '{KNOWN_ELSEWHERE[key]}'?"
    else:
        hint = did_you_mean(key, LongStrawConfig.model_fields, cutoff=0.3)
    raise UserError(f"Unknown setting {brief(key)}.{hint} `longstraw train --help` lists them all.")


def _explain(error: ValidationError, settings: Mapping[str, Any]) -> str:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        reasons.setdefault(str(problem["loc"][0]) if problem["loc"] else "", []).append(reason)
    return " ".join(
        f"{key} cannot be {brief(settings[key])}: {', or '.join(dict.fromkeys(why))}." if key else f"{why[0]}."
        for key, why in reasons.items()
    )
