"""`LongStrawConfig`: the table of settings, with the defaults that follow from others and the checks between them."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, ValidationError, model_validator

from longstraw.config.table import SettingsTable, settings_with
from longstraw.config.traits import Trait
from longstraw.config.units import parse_size
from longstraw.config.unknown import require_known_settings
from longstraw.config.views import CheckpointSettings, LossSettings, OptimizerSettings, ParallelSettings, count_steps
from longstraw.errors import UserError, brief
from longstraw.objectives.registry import ANSWERING_OBJECTIVE, OBJECTIVES, ObjectiveSpec

_DEFAULT_BATCH_SIZE = 8
_RANK_IN_PEFT = 8  # its default
_HARNESSES = settings_with(Trait.HARNESS)
_LOGIN_OR_QUERY = re.compile(r"[^/'\s]*(?=@)|(?<=\?)[^'\s]+")
MODEL_ALIASES = {"Qwen3.6-27B": "Qwen/Qwen3.6-27B", "GLM-5.2": "zai-org/GLM-5.2"}


class LongStrawConfig(SettingsTable):
    """The settings of a run. A bad name or value raises `UserError`.

    `model_fields_set` names the settings that were given. Every other one holds its default, which for a few follows
    from other settings (see `_derived_defaults`).
    """

    model_config = ConfigDict(defer_build=False)

    def __init__(self, /, **settings: Any) -> None:
        require_known_settings(settings)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(_explain(error, settings)) from None

    def __setattr__(self, key: str, value: Any) -> None:
        """Validate the new value together with all other settings, and update the defaults that follow from it."""
        changed = self.updated({key: value})
        super().__setattr__(key, getattr(changed, key))  # this marks it as given
        self._store_unmarked(vars(changed))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes`. It remembers which settings were given and which are defaults."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **changes})

    def for_answering(self) -> Self:
        """Return the settings under which any causal LM answers a prompt in one turn, however it was trained."""
        least = OBJECTIVES[ANSWERING_OBJECTIVE].least_generations
        changes = {"objective": ANSWERING_OBJECTIVE, "num_generations": max(least, self.num_generations)}
        return self.updated(changes | dict.fromkeys((*_HARNESSES, "planned_turns")))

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
        """Return `memory_budget` in bytes, or None if it is unset."""
        return None if self.memory_budget is None else parse_size(self.memory_budget)

    @property
    def objective_spec(self) -> ObjectiveSpec:
        """Return this objective's row of the objective table."""
        return OBJECTIVES[self.objective]

    @property
    def is_supervised(self) -> bool:
        """Return whether the rows hold what the model is to learn, rather than prompts for it to answer."""
        return not self.objective_spec.samples_responses

    @property
    def is_causal(self) -> bool:
        """Return whether the objective trains a causal LM."""
        return self.objective_spec.model.uses_engine

    @property
    def reserved_tokens(self) -> int:
        """Return the number of tokens of the context that are kept free for a response."""
        return self.max_completion_length if self.objective_spec.samples_responses else 0

    @property
    def second_model_name(self) -> str | None:
        """Return the name of the teacher or of the reference model, if either is a model of its own."""
        return self.teacher_model_name or self.ref_model_name

    @property
    def runs_episodes(self) -> bool:
        """Return whether responses come from tools, an environment, a rollout function or an agent."""
        return any(getattr(self, name) for name in _HARNESSES)

    @property
    def turn_tokens(self) -> int:
        """Return the most tokens that the model may draw in one turn of an episode."""
        return min(self.max_completion_length, self.max_turn_length or self.max_completion_length)

    @property
    def steps_per_batch(self) -> int:
        """Return the number of optimizer steps that train on the responses which are collected at one time."""
        return self.steps_per_generation * self.num_iterations

    @property
    def finds_batch_size(self) -> bool:
        """Return whether the run searches for the largest batch that fits.

        An objective that samples responses never does: its batches are of responses, and the planner sizes those.
        """
        return self.batch_size == "auto" and not self.objective_spec.samples_responses

    @property
    def rows_per_batch(self) -> int:
        """Return the number of rows in one batch, over all ranks."""
        if isinstance(self.batch_size, int):
            return self.batch_size
        return self.prompts_per_step // self.accumulation(0)

    @property
    def may_record_graphs(self) -> bool:
        """Whether sampling on a GPU tries CUDA graphs."""
        divides_weights = self.num_gpus > 1 and (self.shard_weights or self.expert_parallel)
        return self.cuda_graphs is not False and not (divides_weights or self.sparse_sampling_tokens)

    def accumulation(self, epoch: int) -> int:
        """Return the number of batches in each step of `epoch`, which counts from 0."""
        schedule = {0: self.gradient_accumulation_steps, **(self.accumulation_schedule or {})}
        return schedule[max(start for start in schedule if start <= epoch)]

    def steps_of(self, count_or_share: float) -> int:
        """Return a whole number of steps. As in transformers, a number under 1 is a share of `num_steps`."""
        return count_steps(count_or_share, self.num_steps)

    def _derived_defaults(self) -> dict[str, Any]:
        """Return the defaults that follow from other settings, and replace those in the table."""
        defaults: dict[str, Any] = {"prompts_per_step": self._default_rows_per_batch() * self.accumulation(0)}
        defaults |= self.objective_spec.defaults
        if self.init == "random":
            defaults["lora_rank"] = 0
        if self.peft_config is not None:
            defaults["lora_rank"] = self.peft_config.get("r", _RANK_IN_PEFT)
        if not self.objective_spec.model.uses_engine:  # only the engine can split a row among ranks
            defaults["data_parallel_size"] = self.num_gpus
        return defaults

    def _default_rows_per_batch(self) -> int:
        if isinstance(self.batch_size, int):
            return self.batch_size
        if self.objective_spec.samples_responses:
            return self.questions_per_document
        if self.finds_batch_size:
            return self.num_gpus  # one row for each rank, until the search has found how many fit
        return _DEFAULT_BATCH_SIZE

    def _store_unmarked(self, values: Mapping[str, Any]) -> None:
        """Store valid values without adding their names to `model_fields_set`, as assigning them would.

        A derived default is stored so that it is read and written to `config.yaml` like any other value. It stays
        unmarked so that `updated` derives it again from the new settings.
        """
        vars(self).update(values)

    # pydantic runs the validators below in this order, once each setting has passed its own checks.

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_completion_length > self.max_completion_length:
            raise ValueError(
                f"min_completion_length ({self.min_completion_length}) is above "
                f"max_completion_length ({self.max_completion_length})"
            )
        return self

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        given = [name for name in _HARNESSES if getattr(self, name)]
        if len(given) > 1 and given != ["tools", "environment_factory"]:
            raise ValueError(f"{' and '.join(given)} are each a way to run episodes. Give one of them")
        if given and (self.gradient == "detached" or self.sparse_sampling_tokens):
            approximation = "sparse_sampling_tokens" if self.sparse_sampling_tokens else "a detached gradient"
            raise ValueError(f"{approximation} does not work with {given[0]}. Leave it out")
        if self.rollout_func and self.max_extra_generations:
            raise ValueError("a rollout_func is called once in a step, so max_extra_generations must be 0")
        if self.rollout_func and self.filter_groups:
            raise ValueError("a rollout_func is called once in a step, so filter_groups cannot replace its groups")
        for name in ("rollout_func", "sparse_sampling_tokens"):
            if getattr(self, name) and self.vllm_server_base_url:
                raise ValueError(f"{name} and vllm_server_base_url are each a way to sample. Give one of them")
        return self

    @model_validator(mode="after")
    def _apply_derived_defaults(self) -> Self:
        for name, value in self._derived_defaults().items():
            if name not in self.model_fields_set:
                self._store_unmarked({name: value})
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        least = self.objective_spec.least_generations
        if self.num_generations < least:
            raise ValueError(f"num_generations cannot be {self.num_generations}: a group needs at least {least}")
        if self.best_of_rewards and self.multi_objective_aggregation == "normalize_then_sum":
            raise ValueError("normalize_then_sum standardizes each reward apart, so best_of_rewards cannot join them")
        if self.repetition_penalty != 1 and self.vllm_server_base_url:
            raise ValueError("importance weights cannot correct for a server's repetition_penalty. Leave it at 1")
        if (self.importance_sampling_clip_min or 0) >= self.importance_sampling_clip_max:
            raise ValueError("importance_sampling_clip_min must be under importance_sampling_clip_max")
        return self

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        rows, batches = self.rows_per_batch, self.accumulation(0)
        fills_step = rows * batches == self.prompts_per_step
        # Where no responses are sampled, a larger step is split into more batches.
        is_split = not self.objective_spec.samples_responses and rows * batches < self.prompts_per_step
        if self.prompts_per_step % batches or not (fills_step or is_split):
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
        if self.pass_rate_range and self.pass_rate_range[0] > self.pass_rate_range[1]:
            raise ValueError(f"pass_rate_range ({self.pass_rate_range}) must give the lower rate first")
        if self.memory_warn_threshold > self.memory_critical_threshold:
            raise ValueError(
                f"memory_warn_threshold ({self.memory_warn_threshold}) is above memory_critical_threshold "
                f"({self.memory_critical_threshold}), so it could never warn. Set both"
            )
        return self


def config_or_default(config: LongStrawConfig | None) -> LongStrawConfig:
    """Check a user's argument `config`, and return it or the default settings."""
    if not isinstance(config, LongStrawConfig | None):
        raise UserError(f"config must be a LongStrawConfig, not a {type(config).__name__}.")
    return config or LongStrawConfig()


def _explain(error: ValidationError, settings: Mapping[str, Any]) -> str:
    """Turn pydantic's report into one sentence for each bad setting."""
    reasons_by_name: dict[str, list[str]] = {}
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not problem["loc"]:  # a check between settings, which runs only if each is valid by itself
            return f"{reason}."
        reasons = reasons_by_name.setdefault(str(problem["loc"][0]), [])
        if reason not in reasons:  # each member of a union reports its own reason
            reasons.append(reason)
    sentences = []
    for name, reasons in reasons_by_name.items():
        value = _LOGIN_OR_QUERY.sub("...", brief(settings[name], 10_000)) if name.endswith("_url") else None
        sentences.append(f"{name} cannot be {value or brief(settings[name])}: {', or '.join(reasons)}.")
    return " ".join(sentences)
