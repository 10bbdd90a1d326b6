import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longstraw.attention.dense.regions import regions


@settings(max_examples=400)
@given(
    start=st.integers(0, 12),
    queries=st.integers(1, 14),
    keys=st.none() | st.integers(1, 12),
    gap=st.integers(0, 5),
    window=st.none() | st.integers(1, 20),
)
def test_regions_cover_each_visible_pair_once(start, queries, keys, gap, window):
    columns = range(start, start + (keys or queries))
    rows = range(columns.stop + gap, columns.stop + gap + queries) if keys else columns
    covered = torch.zeros(len(rows), len(columns))
    for region in regions(rows, columns, window):
        part = torch.ones_like(covered[region.queries, region.keys])
        assert part.numel() and (region.shape == "full" or part.size(0) == part.size(1))
        covered[region.queries, region.keys] += {"full": part, "lower": part.tril(), "upper": part.triu()}[region.shape]
    distance = torch.tensor(rows)[:, None] - torch.tensor(columns)
    assert covered.equal(((distance >= 0) & (distance < (window or 99))).float())
