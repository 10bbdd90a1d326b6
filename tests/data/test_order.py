from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstraw import LongStrawConfig, UserError
from longstraw.data.order import Order


def one_pass(documents, number, **settings):
    order = Order(LongStrawConfig(**settings), documents)
    batches = order.timetable.steps_for(1)
    return [order.batch(batch) for batch in range(number * batches, (number + 1) * batches)]


@given(st.lists(st.integers(0, 4), min_size=14, max_size=40), st.integers(1, 5), st.integers(1, 9), st.integers(0, 99))
def test_each_pass_uses_every_row_once_in_a_new_order(documents, questions, bundles, seed):
    def rows(number, **settings):
        sizes = {"questions_per_document": questions, "prompts_per_step": questions * bundles, "seed": seed}
        return [row for batch in one_pass(documents, number, **sizes | settings) for row in batch]

    assert sorted(rows(0)) == sorted(rows(1)) == sorted(rows(1, shuffle_dataset=False)) == list(range(len(documents)))
    assert rows(1) != rows(0) == rows(0) != rows(0, seed=seed + 1)
    assert rows(0, shuffle_dataset=False, questions_per_document=1) == list(range(len(documents)))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(2, 5))
def test_a_document_fills_as_many_steps_as_it_can(documents, questions):
    batches = one_pass(documents, 0, questions_per_document=questions)
    whole = [batch for batch in batches if len(batch) == questions and len({documents[row] for row in batch}) == 1]
    wanted = Counter({document: count // questions for document, count in Counter(documents).items()})
    assert Counter(documents[batch[0]] for batch in whole) == wanted


def test_a_step_holds_whole_bundles():
    config = LongStrawConfig(questions_per_document=4)
    assert (config.prompts_per_step, config.updated({"questions_per_document": 3}).prompts_per_step) == (4, 3)
    config.questions_per_document = 5
    assert config.prompts_per_step == 5
    with pytest.raises(UserError, match="must be a multiple"):
        LongStrawConfig(questions_per_document=4, prompts_per_step=6)
