import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstraw import UserError
from longstraw.data.needles import needle_rows

NEEDLE = r"The secret code for (\w+) is (\d{4})\."


def count_tokens(text):
    return len(text) // 4 + 1  # not the sum of its words' counts


@settings(max_examples=15)
@given(tokens=st.integers(150, 3000) | st.just(150_000), keys=st.integers(1, 8), seed=st.integers(0, 9))
def test_a_row_fits_its_length_and_hides_its_answer_among_other_codes(tokens, keys, seed):
    (row,) = needle_rows("train", 1, tokens, keys, seed, count_tokens)
    codes = dict(re.findall(NEEDLE, row["prompt"]))
    assert len(set(codes.values())) == keys
    assert codes[re.search(r"for (\w+)\?", row["prompt"])[1]] == row["answer"]
    assert tokens - 20 < count_tokens(row["prompt"]) <= tokens


def test_the_held_out_rows_share_no_text_with_training():
    def passages(split):
        (row,) = needle_rows(split, 1, 150_000, 1, 0, count_tokens)
        return set(re.split(r"(?<=\.) (?=[A-Z])", row["prompt"].split("\n\n")[1]))

    held_out = passages("eval")
    assert len(held_out) > 200
    assert not held_out & passages("train")


def test_the_seed_decides_the_rows():
    first, again, other = (list(needle_rows("eval", 3, 200, 4, seed, count_tokens)) for seed in (0, 0, 1))
    assert first == again != other
    assert len({row["prompt"] for row in first}) == 3


def test_too_few_tokens_for_the_keys():
    with pytest.raises(UserError, match="need more than 20 tokens"):
        next(needle_rows("train", 1, 20, 4, 0, count_tokens))


def test_depth_keeps_the_codes_early():
    for row in needle_rows("train", 5, 3000, 4, 0, lambda text: len(text.split()), depth=10):
        assert row["prompt"].rindex("The secret code") < 0.2 * len(row["prompt"])


def test_questions_share_a_text_and_ask_for_different_codes():
    rows = list(needle_rows("train", 7, 300, 4, 0, count_tokens, questions=3))
    texts = [row["prompt"].rpartition("Question:")[0] for row in rows]
    assert [texts.index(text) for text in texts] == [0, 0, 0, 3, 3, 3, 6]
    assert len({row["answer"] for row in rows}) == 7
    for row in rows:
        assert dict(re.findall(NEEDLE, row["prompt"]))[re.search(r"for (\w+)\?", row["prompt"])[1]] == row["answer"]
        assert count_tokens(row["prompt"]) <= 300
