"""Everything that can be checked before the weights load: data, rewards, the model's config and lengths."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from longstraw.compat.compression import require_compression
from longstraw.config.settings import LongStrawConfig
from longstraw.config.uses import require_all_used, sampling_settings
from longstraw.data.supervised.arrays import Arrays
from longstraw.data.timetable import Timetable
from longstraw.errors import UserError
from longstraw.models.devices import choose_device
from longstraw.models.load.loading import load_tokenizer
from longstraw.monitor.interface import Monitor
from longstraw.objectives.grpo.data import Data, read_data, tokenize_data, try_on_made_up_responses
from longstraw.objectives.model_specs import ModelSpec, Workload, find_model_spec
from longstraw.objectives.sets import reading
from longstraw.objectives.supervised.data import SupervisedData
from longstraw.objectives.supervised.objective import Reading
from longstraw.objectives.supervised.table import SUPERVISED
from longstraw.parallel.launch.resources import require_devices
from longstraw.rewards.conventions import USUAL, RewardFunction
from longstraw.rewards.trials import Trial
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.train.logging.tracking import require_clients


@dataclass(frozen=True)
class UserInputs:
    """What the caller brought in Python."""

    reward_funcs: Sequence[str | RewardFunction] = ()
    model: Any = None
    tokenizer: Any = None
    rows: Mapping[str, Any] | None = None  # by the setting's name

    def tokenizer_for(self, config: LongStrawConfig, source: Any) -> Any:
        if isinstance(self.tokenizer, str | os.PathLike):
            return load_tokenizer(os.fspath(self.tokenizer), config.trust_remote_code)
        return source.load_tokenizer(config) if self.tokenizer is None else self.tokenizer


@dataclass(frozen=True)
class Inputs(ABC):
    """Only the leader has them. Call `require_room` before training."""

    config: LongStrawConfig  # with all that these inputs decide filled in
    model_spec: ModelSpec
    tokenizer: Any
    train: Any  # its examples; None only where data is checked and not trained on
    evals: Mapping[str, Any]

    @property
    def sets(self) -> list[Any]:
        return [*([] if self.train is None else [self.train]), *self.evals.values()]

    @property
    def workload(self) -> Workload:
        return Workload(max(examples.longest for examples in self.sets), rows=len(self.train or ()))

    @property
    def longest_example(self) -> list[Arrays]:
        """To dry_run with, if its objective can."""
        return []

    @property
    def facts(self) -> dict[str, Any]:
        """For `run.json`."""
        return {}

    @abstractmethod
    def description(self, config: LongStrawConfig) -> dict[str, str]: ...

    def reach(self, step: int, epoch: float, num_steps: int) -> None:  # noqa: B027
        """That step is done."""

    def require_room(self) -> None:  # noqa: B027
        """For every row."""

    def close(self) -> None:  # noqa: B027
        """At the run's end."""


@dataclass(frozen=True)
class RewardInputs(Inputs):
    data: Data
    trials: dict[str, dict[str, Trial]]

    @classmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        data = read_data(config, given.reward_funcs, monitor, given.rows)
        model_spec = find_model_spec(config, given.model)
        model_spec.source.prompt_limit(config)
        tokenizer = given.tokenizer_for(config, model_spec.source)
        config, model_spec = _suited_to(tokenizer, data.config, model_spec, False, given)
        config = (source := model_spec.source).settled(config)
        found = tokenize_data(data, tokenizer, config, source.vocabulary, monitor)
        trials = try_on_made_up_responses(data, tokenizer, monitor)
        config = with_num_steps(config, len(found.train or ()), monitor)
        return cls(config, model_spec, tokenizer, found.train, found.evals, data, trials)

    @property
    def workload(self) -> Workload:
        """Documents recur if several rows ask about them, or if the run comes back to them."""
        if not (examples := self.train):
            return super().workload
        _, first_rows, counts = np.unique(examples.documents(), return_index=True, return_counts=True)
        passes = Timetable(self.config, len(examples)).epochs(self.config.num_steps or 0)
        recurring = int(examples.lengths[first_rows[(counts > 1) | (passes > 1)]].sum())
        return Workload(super().workload.longest, recurring, len(examples))

    @property
    def facts(self) -> dict[str, Any]:
        return {"reward_was_unset": self.data.reward_was_unset}

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        groups = f"{config.prompts_per_step} x {config.num_generations}"
        chunks = f", over {config.sweep_share:.0%} of the chunks" * (config.gradient == "sampled")
        return {
            "reward": describe_rewards(self.data),
            "num_steps": f"{config.num_steps:,}, each of {groups} responses",
            "gradient": config.gradient + chunks,
        }

    def reach(self, step: int, epoch: float, num_steps: int) -> None:
        state = self.data.scorer.state
        state.global_step, state.epoch, state.max_steps = step, epoch, num_steps

    def require_room(self) -> None:
        for examples in self.sets:
            examples.require_room()

    def close(self) -> None:
        self.data.scorer.close()


@dataclass(frozen=True)
class SupervisedInputs(Inputs):
    @classmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        if given.reward_funcs:
            raise UserError(f"reward_funcs are given, but the objective {config.objective} would ignore them.")
        if not (config.sample_prompts or config.sample_steps) and (idle := sampling_settings(config)):
            monitor.warn(f"{idle[0]} is only for samples, and this run draws none. It does not affect training.")
        source, rows, made = (model_spec := find_model_spec(config, given.model)).source, given.rows or {}, None
        if given.tokenizer is None and not config.tokenizer_name and config.train_data:
            with reading(monitor, "tokenizer") as progress:
                how = Reading(config, source, None, progress)
                made = SUPERVISED[config.objective].new_tokenizer(rows.get("train_data", config.train_data), how)
        tokenizer = made or given.tokenizer_for(config, source)
        config, model_spec = _suited_to(tokenizer, config, model_spec, bool(made), given)
        source = model_spec.source
        data = SupervisedData.read(source.settled(config), source, tokenizer, monitor, rows, config.seed)
        config = data.config if config.finds_batch_size else with_num_steps(data.config, len(data.train or ()), monitor)
        return cls(config, model_spec, tokenizer, data.train, data.evals)

    @property
    def facts(self) -> dict[str, Any]:
        return {"rows_were_plain_text": self.train.is_plain_text}

    @property
    def longest_example(self) -> list[Arrays]:
        return [self.train[int(self.train.lengths.argmax())]]

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        rows = f"{config.prompts_per_step:,} rows" + ", at first" * bool(config.accumulation_schedule)
        passes = Timetable(config, len(self.train)).epochs(config.num_steps or 0)
        return {
            "objective": config.objective,
            "num_steps": f"{config.num_steps:,}, for {passes:.3g} passes; each of {rows}",
            "batch_size": f"{config.rows_per_batch:,}",
        }


def check_settings(config: LongStrawConfig) -> None:
    if config.train_data is None:
        raise UserError("train_data is not set. Give a file, a folder or a hub data set with --train_data.")
    require_all_used(config)
    if config.compress_checkpoints:
        require_compression()
    require_clients(config)
    choose_device(config.device)
    require_devices(config)
    ParallelLayout.of(config)


def check_inputs(config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Inputs:
    return (SupervisedInputs if config.is_supervised else RewardInputs).read(config, given, monitor)


def with_num_steps(config: LongStrawConfig, rows: int, monitor: Monitor) -> LongStrawConfig:
    """As in transformers, a number of steps overrides one of epochs."""
    if not rows:
        return config
    by_epochs = Timetable(config, rows).steps_for(config.num_train_epochs or 1)
    config = config.updated({"num_steps": (steps := config.num_steps or by_epochs)})
    if config.num_train_epochs and steps != by_epochs:
        monitor.warn(f"num_steps is {steps:,}, in place of the {by_epochs:,} that num_train_epochs would give.")
        config.num_train_epochs = None
    if config.profile and max(config.profile) > steps:
        monitor.warn(f"profile names step {max(config.profile):,}, but the run ends at step {steps:,}.")
    return config


def describe_rewards(data: Data) -> str:
    names = [reward.name for reward in data.scorer.rewards]
    usual = sorted({name for rows in data.sets for name in rows.usual_rewards if name})
    text = ", ".join(f"{name} ({', '.join(usual)})" if name == USUAL else name for name in names)
    is_usual = data.reward_was_unset and names != [USUAL]
    return text + " (the usual one for this layout)" * is_usual if names else "the rows' own"


def _suited_to(
    tokenizer: Any, config: LongStrawConfig, model_spec: ModelSpec, is_new: bool, given: UserInputs
) -> tuple[LongStrawConfig, ModelSpec]:
    """The config of a random model, if it was made for no tokenizer or for another, gets this one's special tokens."""
    is_other = is_new or config.tokenizer_name or given.tokenizer is not None
    if config.init != "random" or config.objective == "diffusion" or not is_other:
        return config, model_spec
    own = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    if own["pad_token_id"] == own["eos_token_id"]:  # the embedding of a padding token never learns
        own["pad_token_id"] = None
    own |= {} if is_new or config.model_name else {"vocab_size": len(tokenizer)}
    config = config.updated({"config_overrides": own | (config.config_overrides or {})})
    return config, find_model_spec(config, given.model)
