"""Rank 0's part in collecting groups: it has the rows, calls the reward functions and writes the journal."""

from collections.abc import Sequence
from typing import Any, TypedDict

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.rewards.conventions import Scores
from longstraw.rewards.loading import reward_code
from longstraw.rewards.scoring import Scorer
from longstraw.rollouts.episodes import runner_for
from longstraw.rollouts.group import scores_record
from longstraw.rollouts.journal import Journal, responses_key, scores_key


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
        self.reward_code = reward_code(scorer.rewards)

    def begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Take a step's examples. Returns the trajectories that an earlier attempt at this step journalled."""
        self._examples = examples
        return self._journal.entries("responses/")

    def score(self, draws_by_rank: list[list[Draw] | None]) -> list[list[dict[str, Any]]]:
        """Return the scores of each draw of each data-parallel rank. A rank that has finished sends None."""
        draws: list[Draw] = []
        for own in draws_by_rank:
            draws += own or []
        if len(draws_by_rank) > 1:
            draws.sort(key=lambda draw: draw["number"])
        self._journal_trajectories(draws)
        scores = {draw["number"]: self._score(draw) for draw in draws}

        scores_by_rank = []
        for own in draws_by_rank:
            scores_by_rank.append([scores[draw["number"]] for draw in own or []])
        return scores_by_rank

    def _journal_trajectories(self, draws: list[Draw]) -> None:
        new = {}
        for draw in draws:
            key = responses_key(draw["number"], draw["drawn"])
            if draw["is_journalled"] and self._journal.recall(key) is None:
                new[key] = draw["trajectories"]
        if new:
            self._journal.keep(new)

    def _score(self, draw: Draw) -> dict[str, Any]:
        tokenizer = self._context.tokenizer
        ids = [trajectory["ids"] for trajectory in draw["trajectories"]]
        if draw["rewards"] is not None:
            return scores_record(Scores(tokenizer.batch_decode(ids, skip_special_tokens=True), totals=draw["rewards"]))

        key = scores_key(draw["number"], draw["drawn"])
        record = self._journal.recall(key)
        if record is None:
            example = self._examples[draw["number"]]
            with self._context.monitor.phase("reward", len(ids), "responses") as progress:
                if self.runner:
                    trajectories = list(map(Trajectory.from_record, draw["trajectories"]))
                    record = scores_record(self.runner.score(draw["number"], draw["drawn"], trajectories))
                else:
                    record = scores_record(self._scorer.score(example.row, ids, tokenizer, example.prompt_end))
                self._journal.keep({key: record})
                progress(len(ids))
        return record
