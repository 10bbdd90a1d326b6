"""Scoring a model on a data set, and summing up the scores."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from longstraw.data.examples import Examples
from longstraw.evaluate.generator import Generator
from longstraw.evaluate.statistics import Estimate, estimate, estimate_score, pass_at
from longstraw.rewards.scoring import Scorer

Generation = dict[str, Any]


@dataclass(frozen=True)
class RowScore:
    document: int
    prompt_tokens: int
    rewards: list[float]  # of the responses that a reward applied to
    truncated: float  # the share of its responses


RowScores = dict[int, RowScore]  # by the row's index


def score_examples(
    generator: Generator, examples: Examples, scorer: Scorer, record: Callable[[list[Generation]], None]
) -> RowScores:
    """One response a row is greedy, so that the score depends on the weights alone. Several are sampled."""
    context, documents, found = generator.context, examples.rows.fingerprints.documents(), {}
    count = context.config.eval_responses
    with context.monitor.phase("eval", len(examples), "rows") as progress:
        for answer in generator.answers(examples, count, greedy=count == 1):
            row, responses = examples.rows[answer.row_index], answer.responses
            scores = scorer.score(row, [one.ids for one in responses], context.tokenizer, answer.opens_thought)
            shared = {
                "row": row.index,
                "source": row.source,
                "prompt_tokens": answer.prompt_tokens,
                "answer": row.answer,
            }
            record(
                [
                    {
                        **shared,
                        "completion": text,
                        "completion_ids": one.ids,
                        "truncated": one.truncated,
                        "reward": total,
                    }
                    for one, text, total in zip(responses, scores.texts, scores.totals, strict=True)
                ]
            )
            if rewards := [total for total in scores.totals if total is not None]:
                truncated = fmean(one.truncated for one in responses)
                found[row.index] = RowScore(int(documents[row.index]), answer.prompt_tokens, rewards, truncated)
            progress(1)
    return found


def summarize(scores: RowScores, pass_threshold: float, base: RowScores | None = None) -> dict[str, Any]:
    """`docs/evaluation.md` describes the fields."""
    rows = list(scores.values())
    if not rows:
        return {"examples": 0, "reward": None}
    by_length = defaultdict(list)
    for row in rows:
        by_length[1 << (row.prompt_tokens - 1).bit_length()].append(row)
    summary = {
        **_mean_reward(rows),
        "truncated": fmean(row.truncated for row in rows),
        "pass_at": _pass_rates(rows, pass_threshold),
        "by_length": [{"up_to_tokens": most, **_mean_reward(by_length[most])} for most in sorted(by_length)],
    }
    if base and (both := [index for index in scores if index in base]):
        gains = [fmean(scores[index].rewards) - fmean(base[index].rewards) for index in both]
        summary |= _fields("difference", estimate(gains, [scores[index].document for index in both]))
    return summary


def _mean_reward(rows: Sequence[RowScore]) -> dict[str, Any]:
    found = estimate_score([fmean(row.rewards) for row in rows], [row.document for row in rows])
    return {"examples": len(rows), **_fields("reward", found)}


def _pass_rates(rows: Sequence[RowScore], threshold: float) -> dict[str, float]:
    fewest = min(len(row.rewards) for row in rows)
    passed = [(len(row.rewards), sum(reward >= threshold for reward in row.rewards)) for row in rows]
    sizes = sorted({fewest, *(2**power for power in range(fewest.bit_length()))})
    return {str(k): fmean(pass_at(k, *counts) for counts in passed) for k in sizes}


def _fields(name: str, found: Estimate) -> Mapping[str, float | None]:
    return {name: found.mean, f"{name}_low": found.low, f"{name}_high": found.high}
