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
    low: float | None  # None if there is only one row
    high: float | None


def estimate(values: Sequence[float], documents: Sequence[int]) -> Estimate:
    """Return the mean with Student's interval. A document's rows are not independent, so they count as a cluster."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    bound = math.inf
    if set(values) <= {-1, 0, 1}:
        # Gains in scores of 0 or 1. Where few rows differ, or all do, their spread says too little: with one more
        # gain and one more loss, each a document of its own, the interval keeps its coverage (Bonett and Price).
        documents = [*_clusters(documents), -1, -2]
        values = [*values, 1, -1]
        bound = 1.0
    variance, degrees = _variance_of_mean(values, documents)
    centre = fmean(values)
    margin = _t_quantile(degrees) * math.sqrt(variance)
    low = max(-bound, centre - margin)
    high = min(bound, centre + margin)
    return Estimate(mean, min(mean, low), max(mean, high))


def estimate_score(values: Sequence[float], documents: Sequence[int]) -> Estimate:
    """Return the mean score. Scores of 0 or 1 get Wilson's interval, which has a width even when all are right."""
    if not set(values) <= {0, 1} or len(values) < 2:
        return estimate(values, documents)
    share = fmean(values)
    variance, degrees = _variance_of_mean(values, documents)
    z = NormalDist().inv_cdf(1 - _TAIL)
    count = float(len(values))
    if degrees < len(values) - 1:
        z = _t_quantile(degrees)
        # As many independent rows as would give this variance.
        effective_count = share * (1 - share) / variance if variance else degrees + 1
        count = min(count, effective_count)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    margin = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


def pass_at(k: int, responses: int, passed: int) -> float:
    """Return the chance that k responses, drawn without replacement, hold a pass (arXiv 2107.03374)."""
    return 1 - math.comb(responses - passed, k) / math.comb(responses, k)


def _clusters(documents: Sequence[int]) -> Sequence[int]:
    """Return each row's cluster. If all rows share one document, each counts alone, and speaks for that document."""
    return documents if len(set(documents)) > 1 else range(len(documents))


def _variance_of_mean(values: Sequence[float], documents: Sequence[int]) -> tuple[float, int]:
    """Return the cluster-robust variance of the mean, and its degrees of freedom."""
    mean = fmean(values)
    sums: dict[int, float] = defaultdict(float)
    for value, label in zip(values, _clusters(documents), strict=True):
        sums[label] += value - mean
    degrees = len(sums) - 1
    return len(sums) / degrees * sum(total**2 for total in sums.values()) / len(values) ** 2, degrees


def _t_quantile(degrees: int) -> float:
    def excess(t: float) -> float:
        return mpmath.betainc(degrees / 2, 0.5, 0, degrees / (degrees + t**2), regularized=True) / 2 - _TAIL

    if degrees > 1000:
        return NormalDist().inv_cdf(1 - _TAIL) + 2.4 / degrees
    return float(mpmath.findroot(excess, (1.9, 13), solver="illinois", tol=1e-12, maxsteps=200))
