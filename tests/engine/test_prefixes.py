from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from longstraw.engine.prefixes import PrefixTrie


def paths_of(prompts, least):
    trie = PrefixTrie(least)
    for prompt in prompts:
        trie.add(np.array(prompt, np.int32))
    return trie.paths()


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=40), st.integers(1, 4))
def test_a_path_spells_its_prompt_and_a_segments_prompts_are_together(prompts, least):
    paths = paths_of(prompts, least)
    assert sorted(paths) == list(range(len(prompts)))
    for number, path in paths.items():
        assert path.ids.tolist() == prompts[number]
        assert all(len(segment.ids) >= least for segment in path.segments[:-1])
    for segment in {segment for path in paths.values() for segment in path.segments}:
        assert sum(key for key, _ in groupby(segment in path.segments for path in paths.values())) == 1


def test_a_document_is_one_segment_whatever_its_questions_share():
    document = list(range(100, 150))
    prompts = [[*document, 1, 2, 3, 0], [7] * 60, [*document, 1, 2, 4, 5, 0], [*document, 6, 0], [*document, 0]]
    paths = paths_of(prompts, 8)
    assert {n: [len(segment.ids) for segment in path.segments] for n, path in paths.items()} == {
        0: [50, 3], 1: [59], 2: [50, 4], 3: [50, 1], 4: [50]
    }  # fmt: skip
    assert len({paths[n].segments[0] for n in (0, 2, 3, 4)}) == 1


def test_prompts_that_each_extend_the_last_make_few_levels():
    paths = paths_of([list(range(length)) for length in range(2, 1500)], 1)
    assert max(len(path.segments) for path in paths.values()) == 9
