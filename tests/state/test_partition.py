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


@given(st.integers(0, 30), st.integers(0, 90), st.integers(1, 20), st.integers(1, 4), st.integers(2, 12))
def test_each_block_has_one_rank_which_numbers_its_blocks_on_from_the_parents(start, tokens, chunk_size, ranks, stride):
    stop, held = start + tokens, []
    for rank in range(ranks):
        parent = TokenPartition(0, start, chunk_size, rank, ranks)
        child = TokenPartition(start, stop, chunk_size, rank, ranks, parent=parent)
        indices = []
        for partition in (parent.strided(stride), child.strided(stride)):
            own = [position for run in partition.runs(partition.start, partition.stop) for position in run]
            indices += map(partition.local_index, own)
            held += own
        assert indices == list(range(len(indices)))
    assert sorted(held) == list(range(stride - 1, stop, stride))
