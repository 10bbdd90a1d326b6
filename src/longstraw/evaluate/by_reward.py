"""Scoring a model by the rewards of its answers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.examples import Examples
from longstraw.data.row import Row
from longstraw.evaluate.evaluator import Evaluator, Generation, RecordGenerations
from longstraw.evaluate.generator import Answer, Generator
from longstraw.evaluate.summary import RowScore, RowScores, summarize_rewards
from longstraw.objectives.interface import Objective
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import PendingScores, Scorer
from longstraw.rollouts.episodes import runner_for

_ROWS_AT_ONCE = 64  # each is held with its whole text


class RewardEvaluator(Evaluator):
    metric = "reward"
    higher_is_better = True

    def __init__(
        self, context: RunContext, guard: Guard, objective: Objective | None = None, scorer: Scorer | None = None
    ) -> None:
        super().__init__(context, guard, objective, scorer)
        self._generator = Generator(context, guard, objective, runner_for(context, scorer))

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"answer": self._generator.answer}

    def score(self, examples: Examples, record: RecordGenerations) -> RowScores:
        """Answer each example, and return the rewards of its responses.

        One response to a row is greedy, so that the score depends on the weights alone. Several are sampled.
        """
        documents = examples.rows.fingerprints.documents()
        count = self.context.config.eval_responses
        row_scores = {}
        with self.context.monitor.phase("eval", len(examples), "rows") as progress:
            for row, answer, scores in self._scored_answers(examples, count):
                record(_generations(row, answer, scores))
                rewards = [total for total in scores.totals if total is not None]
                if rewards:
                    truncated = fmean(response.truncated for response in answer.responses)
                    row_scores[row.index] = RowScore(
                        rewards, int(documents[row.index]), answer.prompt_tokens, truncated
                    )
                progress(1)
        return row_scores

    def summarize(self, scores: RowScores, base: RowScores | None = None) -> dict[str, Any]:
        return summarize_rewards(scores, self.context.config.pass_threshold, base)

    def scores_from(self, generations: Iterable[Mapping[str, Any]]) -> RowScores:
        rewards = defaultdict(list)
        for line in generations:
            if line["reward"] is not None:
                rewards[line["row"]].append(line["reward"])
        return {row: RowScore(own) for row, own in rewards.items()}

    def _scored_answers(self, examples: Examples, count: int) -> Iterator[tuple[Row, Answer, Scores]]:
        """Yield each row with its answer and scores. Concurrent rewards score several rows at once."""
        for answers in self._generator.answers(examples, count, greedy=count == 1):
            for first in range(0, len(answers), _ROWS_AT_ONCE):
                some = [(examples.rows[answer.row_index], answer) for answer in answers[first : first + _ROWS_AT_ONCE]]
                for (row, answer), pending in zip(some, [self._start_scoring(*pair) for pair in some], strict=True):
                    yield row, answer, pending()

    def _start_scoring(self, row: Row, answer: Answer) -> PendingScores:
        assert self.scorer is not None
        if self._generator.runner:
            return self._generator.runner.start_scoring(answer.number, 0, answer.responses)
        ids = [response.ids for response in answer.responses]
        return self.scorer.start(row, ids, self.context.tokenizer, answer.prompt_end)


def _generations(row: Row, answer: Answer, scores: Scores) -> list[Generation]:
    lines = []
    for response, text, reward in zip(answer.responses, scores.texts, scores.totals, strict=True):
        line = {
            "row": row.index,
            "source": row.source,
            "prompt_tokens": answer.prompt_tokens,
            "answer": row.answer,
            "completion": text,
            "completion_ids": response.ids,
            "truncated": response.truncated,
            "reward": reward,
        }
        if response.episode:
            line |= response.episode.as_sample()
        lines.append(line)
    return lines
