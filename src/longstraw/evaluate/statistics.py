"""Means with 95% confidence intervals, for rows that may share documents, and pass@k."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import mpmath

_TAIL = 0.025


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None  # None where one row is all there is
    high: float | None


def estimate(values: Sequence[float], documents: Sequence[int]) -> Estimate:
    """Student's interval. Rows of one document are not independent, so the error is taken over documents."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    bound = math.inf
    if set(values) <= {-1, 0, 1}:
        # Gains in scores of 0 or 1. Where few rows differ, or all do, their spread says too little: with one more
        # gain and one more loss, each a document of its own, the interval keeps its coverage (Bonett and Price).
        documents = documents if len(set(documents)) > 1 else range(len(values))
        values, documents, bound = [*values, 1, -1], [*documents, -1, -2], 1.0
    variance, degrees = _variance_of_mean(values, documents)
    centre, margin = fmean(values), _t_quantile(degrees) * math.sqrt(variance)
    return Estimate(mean, min(mean, max(-bound, centre - margin)), max(mean, min(bound, centre + margin)))


def estimate_score(values: Sequence[float], documents: Sequence[int]) -> Estimate:
    """For scores of 0 or 1, Wilson's interval, which has a width even when all of them are right."""
    if not set(values) <= {0, 1} or len(values) < 2:
        return estimate(values, documents)
    share, (variance, degrees) = fmean(values), _variance_of_mean(values, documents)
    z, count = NormalDist().inv_cdf(1 - _TAIL), float(len(values))
    if degrees < len(values) - 1:  # as many independent rows as would give this variance
        z, count = _t_quantile(degrees), min(count, share * (1 - share) / variance if variance else degrees + 1)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


def pass_at(k: int, responses: int, passed: int) -> float:
    """The chance that k of them, drawn without replacement, hold one that passed (arXiv 2107.03374)."""
    return 1 - math.comb(responses - passed, k) / math.comb(responses, k)


def _variance_of_mean(values: Sequence[float], documents: Sequence[int]) -> tuple[float, int]:
    """With its degrees of freedom. Rows that all have one document speak for that document alone."""
    mean, sums = fmean(values), defaultdict[int, float](float)
    for value, label in zip(values, documents if len(set(documents)) > 1 else range(len(values)), strict=True):
        sums[label] += value - mean
    degrees = len(sums) - 1
    return len(sums) / degrees * sum(total**2 for total in sums.values()) / len(values) ** 2, degrees


def _t_quantile(degrees: int) -> float:
    def excess(t: float) -> float:
        return mpmath.betainc(degrees / 2, 0.5, 0, degrees / (degrees + t**2), regularized=True) / 2 - _TAIL

    if degrees > 1000:
        return NormalDist().inv_cdf(1 - _TAIL) + 2.4 / degrees
    return float(mpmath.findroot(excess, (1.9, 13), solver="illinois", tol=1e-12, maxsteps=200))
