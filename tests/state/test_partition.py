from hypothesis import given
from hypothesis import strategies as st

from longstraw.state.partition import TokenPartition


@given(st.integers(0, 9), st.integers(0, 200), st.integers(1, 40), st.integers(1, 9))
def test_each_token_has_one_rank_and_each_rank_its_share(start, tokens, chunk_size, ranks):
    stop, held = start + tokens, []
    for rank in range(ranks):
        partition = TokenPartition(start, stop, chunk_size, rank, ranks, first_index=5)
        own = [position for run in partition.runs(start, stop) for position in run]
        assert [partition.local_index(position) for position in own] == list(partition.local_range(start, stop))
        assert abs(len(own) - tokens / ranks) <= -(-tokens // chunk_size)
        held += own
    assert sorted(held) == list(range(start, stop))
