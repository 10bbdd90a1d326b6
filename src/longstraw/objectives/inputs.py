"""An objective's inputs: its data, rewards, tokenizer and model config, all checked before the weights load."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tables.find import FROM_PYTHON, SeveralSets, is_stream
from longstraw.data.timetable import Timetable
from longstraw.errors import UserError
from longstraw.models.load.loading import load_tokenizer
from longstraw.monitor.interface import Monitor
from longstraw.objectives.model_specs.base import ModelSpec, Workload, find_model_spec
from longstraw.rewards.conventions import RewardFunction
from longstraw.rewards.scoring import Scorer


@dataclass(frozen=True)
class UserInputs:
    """The objects that the caller passed in Python, as against settings."""

    reward_funcs: Sequence[str | RewardFunction] = ()
    model: Any = None
    tokenizer: Any = None
    rows: Mapping[str, Any] = field(default_factory=dict)  # data sets, by the name of the setting that they stand for
    harness: Mapping[str, Any] = field(default_factory=dict)  # tools, an agent and the like, by the same
    reward_tokenizers: Sequence[Any] = ()  # one for each of `reward_funcs`, or none

    def require_no_rewards(self, config: LongStrawConfig) -> None:
        """Raise `UserError` if there are reward functions. Call it for an objective that has no use for any."""
        if self.reward_funcs:
            raise UserError(f"reward_funcs are given, but the objective {config.objective} would ignore them.")

    def tokenizer_for(self, config: LongStrawConfig, source: Any) -> Any:
        """Return the caller's tokenizer, or else that of the model's `source`."""
        if self.tokenizer is None:
            return source.load_tokenizer(config)
        if isinstance(self.tokenizer, str | os.PathLike):
            return load_tokenizer(os.fspath(self.tokenizer), config.trust_remote_code)
        return self.tokenizer


@dataclass(frozen=True)
class Inspection:
    """What `longstraw check` reports about the inputs. `docs/guides/check.md` describes the fields."""

    inputs: "Inputs | None"  # None if no model is named, so that nothing could be tokenized
    sets: dict[str, dict[str, Any]]
    first_example: str
    reward: str
    trials: dict[str, dict[str, dict[str, float | None]]] = field(default_factory=dict)
    response: dict[str, Any] | None = None
    episodes: str | None = None


class EvalData(ABC):
    """The data that `longstraw eval` scores several checkpoints on. Close it when done."""

    scorer: Scorer | None = None

    @abstractmethod
    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Any]:
        """Return the sets by name. Each checkpoint has its own tokenizer and its own context length."""

    def workload(self, config: LongStrawConfig, sets: Mapping[str, Any]) -> Workload:
        """Return what the sets that `examples` has last returned ask of the model."""
        return Workload(max(examples.longest for examples in sets.values()), trains=False)

    def prepare(self, tokenizer: Any) -> None:  # noqa: B027
        """Make any check that needs a working tokenizer, whose failure is no fault of a checkpoint."""

    def close(self) -> None:
        if self.scorer:
            self.scorer.close()


@dataclass(frozen=True)
class Inputs(ABC):
    """A run's inputs. Only rank 0 has them. Call `require_room` before training, and `close` after it."""

    config: LongStrawConfig  # the settings, including those that these inputs decide
    model_spec: ModelSpec
    tokenizer: Any
    train: Any  # the examples; None only where data is checked and not trained on
    evals: Mapping[str, Any]

    @classmethod
    @abstractmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        """Read and check the inputs of a training run."""

    @classmethod
    @abstractmethod
    def inspect(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Inspection:
        """Read and describe the inputs, for `longstraw check`."""

    @classmethod
    @abstractmethod
    def eval_data(
        cls, config: LongStrawConfig, given: UserInputs, seed: int, inherited: Collection[str], monitor: Monitor
    ) -> EvalData:
        """Open the data for `longstraw eval`. `seed` chooses the rows. `inherited` settings may go unused."""

    @abstractmethod
    def description(self, config: LongStrawConfig) -> dict[str, str]:
        """Return the lines about this objective that a run prints as it starts."""

    def model_notes(self, config: LongStrawConfig, model: Any) -> dict[str, str]:
        """Return lines about where the engine trains a causal LM otherwise than its stock class would."""
        return {}

    @property
    def scorer(self) -> Scorer | None:
        """Return the reward functions, if the objective has any."""
        return None

    @property
    def is_streamed(self) -> bool:
        """Whether `train` has only the first of the training rows."""
        return False

    def describe_train(self) -> str:
        return str(self.train)

    def timetable(self, config: LongStrawConfig) -> Timetable:
        """Return the steps and epochs of a run with these final settings. A run on a stream counts as one epoch."""
        if self.is_streamed:
            return Timetable(
                config, config.prompts_per_step * math.ceil((config.num_steps or 1) / config.num_iterations)
            )
        return Timetable(config, len(self.train))

    @property
    def sets(self) -> list[Any]:
        if self.train is None:
            return list(self.evals.values())
        return [self.train, *self.evals.values()]

    @property
    def workload(self) -> Workload:
        return Workload(max(examples.longest for examples in self.sets), rows=len(self.train or ()))

    @property
    def longest_example(self) -> list[Any]:
        """Return the example to probe the batch size with, or none if the objective has no `dry_run`."""
        return []

    @property
    def facts(self) -> dict[str, Any]:
        """Return the fields that these inputs add to `run.json`."""
        return {}

    def note_progress(self, step: int, epoch: float, num_steps: int) -> None:  # noqa: B027
        """Take note that `step` is done."""

    def require_room(self) -> None:  # noqa: B027
        """Raise if any row is too long for the context."""

    def try_servers(self, model: Any, monitor: Monitor, is_check: bool = False) -> list[str]:
        """Return a line about each server that the run samples from, or raise if one will not do.

        `model` is the caller's own, or None. A check does not wait for a server, and takes a doubt for a fault.
        """
        return []

    def close(self) -> None:
        if self.scorer:
            self.scorer.close()


def split_datasets(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return settings in which a placeholder stands for any rows that were passed in Python, and those rows."""
    settings, given = dict(arguments), {}
    for name in ("train_data", "eval_data"):
        data = arguments.get(name)
        sets = data if isinstance(data, list | tuple) else [data]
        if data is None or all(map(_is_location, sets)):
            continue
        settings[name], given[name] = FROM_PYTHON, data
        if name == "train_data" and sets is data and all(map(_is_data_set, sets)):
            sets = [os.fspath(each) if _is_location(each) else each for each in sets]
            settings[name] = [each if _is_location(each) else FROM_PYTHON for each in sets]
            given[name] = SeveralSets(sets) if len(sets) > 1 else sets[0]
    return settings, given


def _is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_data_set(data: Any) -> bool:
    """Return whether an item of a list is a whole data set, and not a row."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return _is_location(data) or hasattr(data, "with_format") or is_stream(data)


def named_sets(train: Any, evals: Mapping[str, Any]) -> dict[str, Any]:
    """Return all data sets by name, starting with the training set if there is one."""
    if train is None:
        return dict(evals)
    return {"train_data": train, **evals}


def without_unused_train_data(config: LongStrawConfig) -> LongStrawConfig:
    """Return the settings for scoring alone, which reads `train_data` only to hold out a part of it."""
    return config if config.eval_fraction else config.updated({"train_data": None})


def with_num_steps(config: LongStrawConfig, rows: int, monitor: Monitor) -> LongStrawConfig:
    """Fill in `num_steps`. As in transformers, a number of steps overrides a number of epochs."""
    if not rows:
        return config
    by_epochs = Timetable(config, rows).steps_for(config.num_train_epochs or 1)
    steps = config.num_steps or by_epochs
    config = config.updated({"num_steps": steps})
    if config.num_train_epochs and steps != by_epochs:
        monitor.warn(f"num_steps is {steps:,}, in place of the {by_epochs:,} that num_train_epochs would give.")
        config.num_train_epochs = None
    if config.profile and max(config.profile) > steps:
        monitor.warn(f"profile names step {max(config.profile):,}, but the run ends at step {steps:,}.")
    return config


def match_random_model(
    config: LongStrawConfig, model_spec: ModelSpec, given: UserInputs, tokenizer: Any, is_new: bool = False
) -> tuple[LongStrawConfig, ModelSpec]:
    """Give a random model's config the special tokens of `tokenizer`, if that is not the one it was made for.

    `is_new` says that the tokenizer was just trained, to the size of the model's vocabulary.
    """
    is_other = is_new or config.tokenizer_name or given.tokenizer is not None
    if not (config.init == "random" and is_other and config.objective_spec.model.from_transformers):
        return config, model_spec
    overrides = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if overrides["pad_token_id"] == overrides["eos_token_id"]:  # the embedding of a padding token never learns
        overrides["pad_token_id"] = None
    if not is_new and not config.model_name:
        overrides["vocab_size"] = len(tokenizer)
    config = config.updated({"config_overrides": overrides | (config.config_overrides or {})})
    return config, find_model_spec(config, given.model)
