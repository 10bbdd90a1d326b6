"""Rank 0's part in collecting groups: it has the rows, calls the reward functions and writes the journal."""

from collections.abc import Sequence
from typing import Any, TypedDict

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.records.journal import RESPONSES_PREFIX, Journal, responses_key, scores_key
from longstraw.rewards.conventions import Scores
from longstraw.rewards.loading import reward_code
from longstraw.rewards.scoring import PendingScores, Scorer
from longstraw.rollouts.episodes import runner_for
from longstraw.rollouts.group import scores_record


class Draw(TypedDict):
    """The new trajectories of one prompt, as the JSON that is sent to rank 0."""

    number: int  # the prompt's number
    drawn: int  # how many trajectories it had before
    trajectories: list[dict[str, Any]]
    rewards: list[float | None] | None  # None unless the source gave rewards
    is_journalled: bool


class RewardStage:
    """Scores draws. Their trajectories and scores go into the journal as they come, and scores there are reused."""

    def __init__(self, context: RunContext, scorer: Scorer, journal: Journal) -> None:
        self._context = context
        self._scorer = scorer
        self._journal = journal
        self.runner = runner_for(context, scorer, journal)
        self._examples: Sequence[Example] = ()
        self._step = 0
        # The scoring that has begun, with the tokens that it is of, by the prompt's number and `drawn`.
        self._pending: dict[tuple[int, int], tuple[list[list[int]], PendingScores]] = {}
        self.reward_code = reward_code(scorer.rewards)

    def begin(self, step: int, examples: Sequence[Example], numbers: Sequence[int]) -> dict[str, Any]:
        """Take the examples of the batch that begins at `step`. Returns these prompts' journalled trajectories."""
        if step != self._step:
            self._step, self._pending = step, {}
        self._examples = examples
        labels = {examples[number].label(number) for number in numbers}
        journalled = self._journal.entries(RESPONSES_PREFIX)
        return {key: records for key, records in journalled.items() if key.split("/")[1] in labels}

    def keep(self, number: int, drawn: int, trajectories: Sequence[Trajectory]) -> None:
        key = responses_key(self._examples[number].label(number), drawn)
        self._journal.keep({key: [trajectory.as_record() for trajectory in trajectories]})

    def start(self, number: int, drawn: int, trajectories: Sequence[Trajectory]) -> None:
        """Begin to score a draw, unless that has been done. A step that is redone may draw other tokens."""
        example, ids = self._examples[number], [trajectory.ids for trajectory in trajectories]
        key = scores_key(example.label(number), drawn)
        started_ids, _ = self._pending.get((number, drawn), (None, None))
        if started_ids == ids or key in self._journal.entries(key):
            return
        if self.runner:
            pending = self.runner.start_scoring(number, drawn, trajectories)
        else:
            pending = self._scorer.start(example.row, ids, self._context.tokenizer, example.prompt_end)
        self._pending[number, drawn] = (ids, pending)

    def score(self, draws_by_rank: list[list[Draw] | None]) -> list[list[dict[str, Any]]]:
        """Return the scores of each draw of each data-parallel rank. A rank that has finished sends None."""
        draws: list[Draw] = []
        for own in draws_by_rank:
            draws += own or []
        if len(draws_by_rank) > 1:
            draws.sort(key=lambda draw: draw["number"])
        self._journal_trajectories(draws)
        for draw in draws:
            if draw["rewards"] is None:
                self.start(draw["number"], draw["drawn"], list(map(Trajectory.from_record, draw["trajectories"])))
        scores = {draw["number"]: self._score(draw) for draw in draws}

        scores_by_rank = []
        for own in draws_by_rank:
            scores_by_rank.append([scores[draw["number"]] for draw in own or []])
        return scores_by_rank

    def _journal_trajectories(self, draws: list[Draw]) -> None:
        new = {}
        for draw in draws:
            key = responses_key(self._label(draw), draw["drawn"])
            if draw["is_journalled"] and self._journal.recall(key) is None:
                new[key] = draw["trajectories"]
        if new:
            self._journal.keep(new)

    def _score(self, draw: Draw) -> dict[str, Any]:
        tokenizer = self._context.tokenizer
        ids = [trajectory["ids"] for trajectory in draw["trajectories"]]
        if draw["rewards"] is not None:
            return scores_record(Scores(tokenizer.batch_decode(ids, skip_special_tokens=True), totals=draw["rewards"]))

        key = scores_key(self._label(draw), draw["drawn"])
        record = self._journal.recall(key)
        if record is None:
            _, pending = self._pending.pop((draw["number"], draw["drawn"]))
            with self._context.monitor.phase("reward", len(ids), "responses") as progress:
                record = scores_record(pending())
                self._journal.keep({key: record})
                progress(len(ids))
        return record

    def _label(self, draw: Draw) -> str:
        return self._examples[draw["number"]].label(draw["number"])
