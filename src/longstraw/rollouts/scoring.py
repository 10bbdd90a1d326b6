"""The leader's part in collecting groups: it has the rows, calls the rewards and keeps the journal."""

from collections.abc import Sequence
from typing import Any

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.engine.decode.sample import Response
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import Scorer
from longstraw.rollouts.group import scores_record, supplied_responses
from longstraw.rollouts.journal import Journal

# A prompt's place in the batch, how many responses it has so far, and its new ones; None for those that its row brings.
Draw = tuple[int, int, list[dict[str, Any]] | None]


def entry(kind: str, place: int, drawn: int) -> str:
    return f"{kind}/{place}/{drawn}"


class RewardStage:
    """Each draw's responses and rewards go into the journal as they come, and are taken from it if they are there."""

    def __init__(self, context: RunContext, scorer: Scorer, journal: Journal) -> None:
        self._context, self._scorer, self._journal = context, scorer, journal
        self.examples: Sequence[Example] = ()

    def sampled_before(self) -> dict[str, Any]:
        return self._journal.entries("responses/")

    def __call__(self, teams: list[list[Draw] | None]) -> list[list[dict[str, Any]]]:
        """For each of each team's draws, its responses and their scores."""
        draws = (
            sorted((draw for own in teams for draw in own or ()), key=lambda draw: draw[0])
            if len(teams) > 1
            else teams[0] or []
        )
        sampled = {entry("responses", place, drawn): own for place, drawn, own in draws if own is not None}
        if new := {name: own for name, own in sampled.items() if self._journal.recall(name) is None}:
            self._journal.keep(new)
        found = {draw[0]: self._judged(*draw) for draw in draws}
        return [[found[place] for place, *_ in own or ()] for own in teams]

    def _judged(self, place: int, drawn: int, sampled: list[dict[str, Any]] | None) -> dict[str, Any]:
        example, name = self.examples[place], entry("scores", place, drawn)
        rollouts = example.rollouts
        responses = supplied_responses(rollouts) if rollouts else [Response(**one) for one in sampled or ()]
        ids, tokenizer = [one.ids for one in responses], self._context.tokenizer
        if rollouts and rollouts.are_scored:
            given = Scores(tokenizer.batch_decode(ids, skip_special_tokens=True))
            given.totals = [None if one.reward is None else float(one.reward) for one in rollouts.each]
            scores = scores_record(given)
        elif (scores := self._journal.recall(name)) is None:
            with self._context.monitor.phase("reward", len(responses), "responses") as progress:
                scores = scores_record(self._scorer.score(example.row, ids, tokenizer, example.opens_thought))
                self._journal.keep({name: scores})
                progress(len(responses))
        return {"responses": [vars(one) for one in responses], "scores": scores}
