"""The inputs of `distill`: prompts as GRPO reads them, with a teacher in place of the rewards."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Examples
from longstraw.data.teacher_prompts import TEACHER_PROMPT, as_teacher_sees, has_teacher_prompt
from longstraw.errors import UserError
from longstraw.models.load.second_model import with_second_model_checked
from longstraw.monitor.interface import Monitor
from longstraw.objectives.grpo.data import RewardData, read_unscored_data
from longstraw.objectives.grpo.inputs import RewardEvalData, RewardInputs
from longstraw.objectives.inputs import EvalData, UserInputs, without_unused_train_data
from longstraw.objectives.model_specs.base import Workload
from longstraw.objectives.sets import require_vocabulary


@dataclass(frozen=True)
class DistillInputs(RewardInputs):
    longest_for_teacher: int = 0  # the tokens in a prompt

    @staticmethod
    def read_data(
        config: LongStrawConfig, given: UserInputs, monitor: Monitor, inherited: Collection[str] = ()
    ) -> RewardData:
        if config.beta > 1:
            raise UserError(f"beta is {config.beta:g}. For distill it is from 0, the forward KL, to 1, the reverse KL.")
        data = read_unscored_data(config, given, monitor, inherited)
        if data.stream:
            raise UserError("For distill, train_data cannot be a stream. Give a file, a list or a data set.")
        for rows in data.sets:
            if rows.num_supplied:
                monitor.warn(f"The responses in {rows.location} are not used, as the student samples its own.")
        return data

    @classmethod
    def eval_data(
        cls, config: LongStrawConfig, given: UserInputs, seed: int, inherited: Collection[str], monitor: Monitor
    ) -> EvalData:
        return _EvalData(cls.read_data(without_unused_train_data(config), given, monitor, inherited), seed, monitor)

    def for_second_model(self, monitor: Monitor) -> Self:
        reading = _TeacherReading(self.config, self.model_spec.source, self.tokenizer, monitor)
        train = self.train and reading.usable(self.train)
        evals = {name: reading.usable(examples) for name, examples in self.evals.items()}
        return replace(self, config=reading.checked(), train=train, evals=evals, longest_for_teacher=reading.longest)

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        lines = super().description(config)
        del lines["reward"]
        teacher = config.teacher_model_name or f"the student itself, given each row's {TEACHER_PROMPT}"
        return {"objective": f"{config.objective}, with beta {config.beta:g}", "teacher": teacher, **lines}

    @property
    def workload(self) -> Workload:
        own = super().workload
        return replace(own, recurring_tokens=0, teacher_extra_tokens=self.longest_for_teacher - own.longest)


class _EvalData(RewardEvalData):
    _longest_for_teacher = 0

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, Examples]:
        reading = _TeacherReading(config, source, tokenizer, self._monitor)
        sets = {name: reading.usable(each) for name, each in super().examples(config, source, tokenizer).items()}
        reading.checked()
        self._longest_for_teacher = reading.longest
        return sets

    def workload(self, config: LongStrawConfig, sets: Mapping[str, Examples]) -> Workload:
        own = super().workload(config, sets)
        return replace(own, teacher_extra_tokens=self._longest_for_teacher - own.longest)


class _TeacherReading:
    """Measures and checks what the teacher has to read."""

    def __init__(self, config: LongStrawConfig, source: Any, tokenizer: Any, monitor: Monitor) -> None:
        self._config = config
        self._source = source
        self._tokenizer = tokenizer
        self._monitor = monitor
        self.longest = 0

    def usable(self, examples: Examples) -> Examples:
        """Return the examples whose teacher's prompt is sound too."""
        config, rows = self._config, examples.rows
        lacking = sum(not has_teacher_prompt(row) for row in rows)
        if lacking == len(rows):
            if not config.teacher_model_name:
                raise UserError(
                    f"distill needs a teacher. Give teacher_model_name, or give the rows of {rows.location} a "
                    f"'{TEACHER_PROMPT}', with which the student teaches itself."
                )
            self.longest = max(self.longest, examples.longest)
            return examples
        if lacking and not config.teacher_model_name:
            self._monitor.warn(f"{lacking:,} rows of {rows.location} have no '{TEACHER_PROMPT}', and teach nothing.")

        with self._monitor.phase("tokenize", len(rows), "rows") as progress:
            for_teacher = Examples(rows, self._tokenizer, config, progress, prepare=as_teacher_sees)
        try:
            for_teacher.require_room()
        except UserError as error:
            raise UserError(f"With their '{TEACHER_PROMPT}', {error}") from None
        require_vocabulary(rows.location, for_teacher.largest_id, self._source.vocabulary)
        for warning in for_teacher.bad.warnings(rows.location):
            self._monitor.warn(warning)
        if for_teacher.overlong:
            action = "skipped" if config.overlong == "skip" else "cut in the middle"
            self._monitor.warn(
                f"{for_teacher.overlong:,} teacher's prompts in {rows.location} are too long, and are {action}."
            )
        self.longest = max(self.longest, for_teacher.longest)
        usable = examples.only(np.isin(examples.indices, for_teacher.indices))
        if len(examples) and not len(usable):
            raise UserError(f"None of the chosen rows of {rows.location} has a '{TEACHER_PROMPT}' that can be used.")
        return usable

    def checked(self) -> LongStrawConfig:
        most = min(self.longest, self._source.prompt_limit(self._config)) + self._config.max_completion_length
        return with_second_model_checked(self._config, self._source, self._tokenizer, most)
