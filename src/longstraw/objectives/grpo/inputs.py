"""The inputs of an objective that samples responses and scores them with rewards."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from longstraw.agents.scoring import harness_of
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.template import with_template_date
from longstraw.data.examples import Examples
from longstraw.data.feeds.feed import EpochFeed, Feed
from longstraw.data.feeds.mixture import Mixture, check_stages, prompt_limit
from longstraw.data.feeds.stream import StreamFeed
from longstraw.data.rows import Rows
from longstraw.data.tables.listed import ListedRows
from longstraw.models.load.second_model import with_second_model_checked
from longstraw.monitor.interface import Monitor, QuietMonitor
from longstraw.objectives.grpo.data import (
    RewardData,
    check_answers,
    measure_rows,
    read_data,
    tokenize_data,
    try_on_made_up_responses,
)
from longstraw.objectives.grpo.describing import (
    describe_episodes,
    describe_examples,
    describe_rewards,
    describe_rows,
    first_prompt,
    first_prompt_untokenized,
)
from longstraw.objectives.inputs import (
    EvalData,
    Inputs,
    Inspection,
    UserInputs,
    match_random_model,
    named_sets,
    with_num_steps,
    without_unused_train_data,
)
from longstraw.objectives.model_specs.base import Workload, find_model_spec
from longstraw.objectives.sample_response import sample_response
from longstraw.rewards.loading import reward_code
from longstraw.rewards.scoring import Scorer
from longstraw.rewards.trials import Trial
from longstraw.rollouts.vllm.trial import try_servers

_KIND_CHARACTERS = 60  # warnings that begin alike, but for their numbers, are of one kind


@dataclass(frozen=True)
class RewardInputs(Inputs):
    data: RewardData
    trials: dict[str, dict[str, Trial]]
    _warned_kinds: set[str] = field(default_factory=set)

    read_data = staticmethod(read_data)

    @classmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        data = cls.read_data(config, given, monitor)
        model_spec = find_model_spec(config, given.model)
        model_spec.source.prompt_limit(config)  # raises if a response would leave no room for a prompt
        tokenizer = given.tokenizer_for(config, model_spec.source)
        config, model_spec = match_random_model(data.config, model_spec, given, tokenizer)
        config = with_template_date(model_spec.source.settled(config), tokenizer)
        tokenized = tokenize_data(data, tokenizer, config, model_spec.source.vocabulary, monitor)
        trials = try_on_made_up_responses(data, tokenizer, monitor)
        if tokenized.train and not data.stream:
            for warning in check_stages(config, tokenized.train):
                monitor.warn(warning)
        inputs = cls(config, model_spec, tokenizer, tokenized.train, tokenized.evals, data, trials)
        inputs = inputs.for_second_model(monitor)
        return replace(inputs, config=with_num_steps(inputs.config, len(inputs.train or ()), monitor))

    def for_second_model(self, monitor: Monitor) -> Self:
        """Return the inputs with all checked that a second model has to read."""
        if not self.config.second_model_name:
            return self
        longest = self.workload.longest + self.config.max_completion_length
        config = with_second_model_checked(self.config, self.model_spec.source, self.tokenizer, longest)
        return replace(self, config=config)

    @classmethod
    def inspect(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Inspection:
        """Return what `longstraw check` reports. Without a model, the rows and the rewards are still checked."""
        inputs = None
        sets = {}
        response = None
        if config.model_name or config.init_from or config.init == "random":
            inputs = cls.read(config, given, monitor)
            data, trials = inputs.data, inputs.trials
            for name, examples in named_sets(inputs.train, inputs.evals).items():
                sets[name] = describe_examples(examples)
            prompt = first_prompt(
                inputs.sets[0], inputs.tokenizer, inputs.model_spec.source.prompt_limit(inputs.config)
            )
            row = inputs.sets[0][0].row if harness_of(data.scorer) and len(inputs.sets[0]) else inputs.sets[0].rows[0]
            if not isinstance(row.prompt, str) and not config.agent:
                response = sample_response(
                    Conversation(row.prompt, row.template_options), inputs.tokenizer, inputs.config
                )
        else:
            data = cls.read_data(config, given, monitor)
            for name, rows in named_sets(data.train, data.evals).items():
                sets[name] = describe_rows(rows, unusable=check_answers(data, rows, monitor).count)
            trials = try_on_made_up_responses(data, None, monitor)
            prompt = first_prompt_untokenized(data.sets[0])
        data.scorer.close()

        scores = {}
        for location, by_reward in trials.items():
            scores[location] = {name: asdict(trial) for name, trial in by_reward.items()}
        return Inspection(inputs, sets, prompt, describe_rewards(data), scores, response, describe_episodes(data))

    @classmethod
    def eval_data(
        cls, config: LongStrawConfig, given: UserInputs, seed: int, inherited: Collection[str], monitor: Monitor
    ) -> EvalData:
        data = read_data(without_unused_train_data(config), given, monitor, inherited)
        return RewardEvalData(data, seed, monitor)

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        gradient: str = config.gradient
        if gradient == "sampled":
            gradient += f", over {config.sweep_share:.0%} of the chunks"
        groups = f"{config.prompts_per_step} x {config.num_generations}"
        episodes = describe_episodes(self.data)
        return {
            **self._recipe_lines(config),
            **({"episodes": episodes} if episodes else {}),
            "reward": describe_rewards(self.data),
            "num_steps": f"{config.num_steps:,}, each of {groups} responses",
            "gradient": gradient,
        }

    @property
    def scorer(self) -> Scorer:
        return self.data.scorer

    @property
    def is_streamed(self) -> bool:
        return self.data.stream is not None

    def describe_train(self) -> str:
        if self.is_streamed:
            return f"a stream in its own order, planned for prompts of up to {self._longest_prompt:,} tokens"
        return str(self.train)

    def open_feed(self, config: LongStrawConfig, warn: Callable[[str], None]) -> Feed:
        """Return the feed of a run with these final settings. Any thread may call `warn`."""
        timetable = self.timetable(config)
        if self.data.stream:
            return StreamFeed(timetable, self.data.stream, partial(self._examples_of, config, warn))
        runs_on = (
            config.steps_per_generation > 1 or config.filter_groups or config.data_weights or config.length_schedule
        )
        return Mixture(timetable, self.train) if runs_on else EpochFeed(timetable, self.train)

    def try_servers(self, model: Any, monitor: Monitor, is_check: bool = False) -> list[str]:
        config = self.config
        if not config.vllm_server_base_url or self.train is None:
            return []
        tokens = self._longest_prompt + config.max_completion_length
        if config.agent or config.environment_factory:  # whose prompts are not known yet
            tokens = config.max_context_length or tokens
        return try_servers(config, self.model_spec.source, model, tokens, monitor, is_check)

    @property
    def workload(self) -> Workload:
        """What the training data asks of the model.

        A document recurs if several rows ask about it, or if the run comes back to it.
        """
        examples = self.train
        if not (examples or self.is_streamed):
            return super().workload
        _, first_rows, counts = np.unique(examples.documents(), return_index=True, return_counts=True)
        epochs = self.timetable(self.config).epochs(self.config.num_steps or 0)
        recurs = (counts > 1) | (epochs > 1)
        longest = max([self._longest_prompt, *(each.longest for each in self.evals.values())])
        return Workload(longest, int(examples.lengths[first_rows[recurs]].sum()), len(examples))

    @property
    def facts(self) -> dict[str, Any]:
        return {"reward_was_unset": self.data.reward_was_unset, "reward_code": reward_code(self.scorer.rewards)}

    def note_progress(self, step: int, epoch: float, num_steps: int) -> None:
        """Update the `trainer_state` that reward functions are passed."""
        state = self.scorer.state
        state.global_step = step
        state.epoch = epoch
        state.max_steps = num_steps

    def require_room(self) -> None:
        for examples in self.sets:
            examples.require_room(may_be_empty=self.is_streamed and examples is self.train)

    @property
    def _longest_prompt(self) -> int:
        """The most tokens that a training prompt may have."""
        config = self.config
        most = max(prompt_limit(config, start) for start in (0, *(config.length_schedule or ())))
        if self.is_streamed:
            return min(most, self.model_spec.source.prompt_limit(config))
        return int(self.train.lengths[self.train.lengths <= most].max(initial=0))

    def _examples_of(self, config: LongStrawConfig, warn: Callable[[str], None], records: ListedRows) -> Examples:
        """Check and tokenize a stream's next records. Of each kind of warning, only the first is passed on."""
        monitor = QuietMonitor()
        rows = Rows(records, "train_data", config, may_be_empty=True, columns=self.train.rows.columns)
        examples = measure_rows(self.scorer, self.tokenizer, config, self.model_spec.source.vocabulary, monitor, rows)
        examples.require_room(may_be_empty=True)
        for warning in (*rows.bad.warnings(rows.location), *rows.notices.warnings(), *monitor.warnings):
            kind = re.sub(r"[\d,]+", "", warning)[:_KIND_CHARACTERS]
            if kind not in self._warned_kinds:
                self._warned_kinds.add(kind)
                warn(f"{warning} Later ones in the stream are not reported.")
        return examples

    def _recipe_lines(self, config: LongStrawConfig) -> dict[str, str]:
        names = ("data_weights", "length_schedule", "filter_groups", "vllm_server_base_url", "max_staleness")
        lines = {name: str(getattr(config, name)) for name in names if getattr(config, name)}
        if config.steps_per_generation > 1:
            lines["steps_per_generation"] = str(config.steps_per_generation)
        return lines


class RewardEvalData(EvalData):
    def __init__(self, data: RewardData, seed: int, monitor: Monitor) -> None:
        self.scorer = data.scorer
        self._data = data
        self._seed = seed
        self._monitor = monitor
        self._has_tried_rewards = False

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Examples]:
        source.prompt_limit(config)  # raises if a response would leave no room for a prompt
        config = config.updated({"seed": self._seed})
        sets = tokenize_data(self._data, tokenizer, config, source.vocabulary, self._monitor).evals
        for examples in sets.values():
            examples.require_room()
        return sets

    def prepare(self, tokenizer: Any) -> None:
        if not self._has_tried_rewards:
            self._has_tried_rewards = True
            try_on_made_up_responses(self._data, tokenizer, self._monitor)
