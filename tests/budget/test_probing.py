"""The search for the largest batch that fits."""

import pytest
import torch

from longstraw.budget import probing
from longstraw.parallel.groups import RankGroup


@pytest.mark.parametrize(("fixed", "most", "wanted"), [(0, 999, 90), (300, 999, 60), (0, 17, 17), (950, 9, 1)])
def test_the_probe_closes_in_on_the_limit_from_below(fixed, most, wanted, monkeypatch):
    tries = []
    monkeypatch.setattr(probing.gauges, "used_bytes", lambda device: 100)
    monkeypatch.setattr(probing, "_peak_during", lambda work, device: work() or 100 + fixed + 10 * tries[-1])
    rows, peak = probing.most_rows(tries.append, most, 1000, torch.device("cpu"), RankGroup())
    assert 0.95 * wanted <= rows == max(tries) <= wanted and peak == 100 + fixed + 10 * rows and len(tries) < 12
