import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstraw import LongStrawConfig, UserError
from longstraw.config.units import parse_size, size_setting


@pytest.mark.parametrize(
    ("given_as", "count"),
    [
        ("2GiB", 2**31),
        (" 2 gib ", 2**31),
        ("2G", 2**31),
        ("2Gi", 2**31),
        ("2GB", 2 * 10**9),
        ("1.5TiB", 3 * 2**39),
        (".5MiB", 2**19),
        ("100B", 100),
        (2**31, 2**31),
        (2e9, 2 * 10**9),
        ("2e9", 2 * 10**9),
        ("auto", None),
    ],
)
def test_a_budget_is_read(given_as, count):
    assert LongStrawConfig(memory_budget=given_as).updated({}).budget_bytes == count


@pytest.mark.parametrize("given_as", ["2,5GB", "-1GiB", "0GiB", 0, 8, 0.9, True, "GiB", "2 gigs", "nan", "50%", [1]])
def test_a_budget_that_is_not_a_size_is_refused(given_as):
    with pytest.raises(UserError, match="memory_budget cannot be"):
        LongStrawConfig(memory_budget=given_as)


@given(st.integers(1, 2**44))
def test_a_suggested_budget_is_enough_and_little_more(count):
    assert count <= parse_size(size_setting(count)) <= count + 2**30 // 10
