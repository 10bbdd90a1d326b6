import random
from math import comb

import pytest

from longstraw.evaluate.statistics import estimate, estimate_score, pass_at


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (6, 2.571), (30, 2.045), (1000, 1.962), (5000, 1.960)])
def test_students_interval(count, quantile):
    found = estimate([2, -2] * (count // 2), range(count))
    assert (found.mean, found.high) == (0, pytest.approx(2 * quantile / (count - 1) ** 0.5, rel=1e-3))


def test_wilsons_interval():
    some, every = estimate_score([1] * 8 + [0] * 2, range(10)), estimate_score([1] * 50, range(50))
    assert (some.low, some.high, every.low, every.high) == pytest.approx((0.490, 0.943, 0.929, 1), abs=1e-3)


def test_the_interval_covers_the_truth_when_rows_share_documents():
    draw, covered, naive = random.Random(0), 0, 0
    documents = [row // 20 for row in range(240)]
    for _ in range(200):
        ease = [draw.random() for _ in range(12)]
        values = [float(draw.random() < ease[document]) for document in documents]
        ours, independent = estimate_score(values, documents), estimate_score(values, range(240))
        covered, naive = covered + (ours.low < 0.5 < ours.high), naive + (independent.low < 0.5 < independent.high)
    assert naive < 140 and covered > 180


def test_pass_at_k():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]


@pytest.mark.parametrize(("rows", "gained"), [(50, 0.03), (5, 0.7)])
def test_the_interval_of_a_gain_covers_the_truth_when_few_rows_differ_or_most_do(rows, gained):
    covered = 0
    for count in range(rows + 1):
        found = estimate([1] * count + [0] * (rows - count), range(rows))
        assert -1 <= found.low <= found.mean <= found.high <= 1
        covered += (
            (found.low < gained < found.high) * comb(rows, count) * gained**count * (1 - gained) ** (rows - count)
        )
    assert covered > 0.95
