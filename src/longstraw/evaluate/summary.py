"""Summing up the rewards of a data set's rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from longstraw.evaluate.statistics import Estimate, estimate, estimate_score, pass_at


@dataclass(frozen=True)
class RowScore:
    """One row's result. Of a base model's, only the rewards are used."""

    rewards: list[float]  # one for each response that a reward applied to
    document: int = 0
    prompt_tokens: int = 0
    truncated: float = 0.0  # the share of its responses


RowScores = dict[int, RowScore]  # keyed by the row's index


def summarize_rewards(scores: RowScores, pass_threshold: float, base: RowScores | None = None) -> dict[str, Any]:
    """Return the mean reward and its interval, overall and by length. `docs/guides/evaluation.md` has the fields."""
    rows = list(scores.values())
    if not rows:
        return {"examples": 0, "reward": None}
    by_length = defaultdict(list)
    for row in rows:
        next_power_of_two = 1 << (row.prompt_tokens - 1).bit_length()
        by_length[next_power_of_two].append(row)
    summary = {
        **_mean_reward(rows),
        "truncated": fmean(row.truncated for row in rows),
        "pass_at": _pass_rates(rows, pass_threshold),
        "by_length": [{"up_to_tokens": most, **_mean_reward(by_length[most])} for most in sorted(by_length)],
    }
    base = base or {}
    in_both = [index for index in scores if index in base]
    if in_both:
        gains = [fmean(scores[index].rewards) - fmean(base[index].rewards) for index in in_both]
        summary |= _fields("difference", estimate(gains, [scores[index].document for index in in_both]))
    return summary


def rows_with_pass_rate(scores: RowScores, pass_threshold: float, lowest: float, highest: float) -> list[int]:
    """Return the indices of the rows whose share of passing responses lies in the range, or at one of its ends."""
    rates = {index: fmean(reward >= pass_threshold for reward in row.rewards) for index, row in scores.items()}
    return [index for index, rate in rates.items() if lowest <= rate <= highest]


def _mean_reward(rows: Sequence[RowScore]) -> dict[str, Any]:
    mean = estimate_score([fmean(row.rewards) for row in rows], [row.document for row in rows])
    return {"examples": len(rows), **_fields("reward", mean)}


def _pass_rates(rows: Sequence[RowScore], threshold: float) -> dict[str, float]:
    """Return pass@k for each power of two up to the fewest responses that a row has, and for that number itself."""
    fewest = min(len(row.rewards) for row in rows)
    powers_of_two = [2**power for power in range(fewest.bit_length())]
    counts = []
    for row in rows:
        counts.append((len(row.rewards), sum(reward >= threshold for reward in row.rewards)))
    rates = {}
    for k in sorted({fewest, *powers_of_two}):
        rates[str(k)] = fmean(pass_at(k, responses, passed) for responses, passed in counts)
    return rates


def _fields(name: str, mean: Estimate) -> Mapping[str, float | None]:
    return {name: mean.mean, f"{name}_low": mean.low, f"{name}_high": mean.high}
