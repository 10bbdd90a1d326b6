import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstraw import LongStrawConfig, UserError
from longstraw.data.fingerprints import held_out
from longstraw.data.omissions import omissions
from longstraw.data.rows import Rows
from tests.tiny import write_rows

CHAT = [{"role": "user", "content": "Q"}]
CHOICES = {f"choice_{letter}": letter.lower() for letter in "ABCD"}


def load(records, **settings):
    return Rows(records, "train_data", LongStrawConfig(**settings))


@pytest.mark.parametrize(
    ("record", "layout", "start", "answer", "reward"),
    [
        ({"prompt": CHAT, "answer": 4}, "trl", "Q", 4, "contains"),
        ({"prompt": "Q", "solution": 4}, "trl", "Q", None, None),
        (
            {"prompt": CHAT, "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "4"}},
            "verl",
            "Q",
            "4",
            "gsm8k",
        ),
        (
            {"prompt": CHAT, "data_source": "x/MATH", "reward_model": {"ground_truth": "4"}},
            "verl",
            "Q",
            "4",
            "math_verify",
        ),
        ({"prompt": CHAT, "data_source": "own", "reward_model": {"ground_truth": "4"}}, "verl", "Q", "4", None),
        ({"context": "D", "input": "Q", "answers": ["a"], "dataset": "qasper"}, "longbench", "D\n\nQ", ["a"], "f1"),
        (
            {"context": "D", "input": "", "answers": ["a"], "dataset": "gov_report_e"},
            "longbench",
            "D\n\nSum",
            ["a"],
            "rouge_l",
        ),
        (
            {"context": "D", "question": "Q", **CHOICES, "answer": "B"},
            "longbench_v2",
            "D\n\nQ\nA. a\nB. b",
            "B",
            "choice",
        ),
        (
            {"index": 1, "input": "D Q", "outputs": ["1", "2"], "answer_prefix": " It"},
            "ruler",
            "D Q It",
            ["1", "2"],
            "recall",
        ),
        ({"input": "D", "outputs": ["1"], "task": "qa_1"}, "ruler", "D", ["1"], "recall_any"),
        (
            {"input": "D", "instructions": ["Q"], "outputs": ["(B) b"], "evaluation": "exam"},
            "leval",
            "D\n\nQ",
            "(B) b",
            "choice",
        ),
        (
            {"input": "D", "instructions": ["Q"], "outputs": ["BD"], "evaluation": "exam"},
            "leval",
            "D\n\nQ",
            "BD",
            "choices",
        ),
        (
            {"input": "D", "instructions": ["Q"], "outputs": ["x"], "evaluation": "rouge"},
            "leval",
            "D\n\nQ",
            "x",
            "rouge_l",
        ),
        ({"question": "Q", "answer": "so\n#### 2,125"}, "gsm8k", "Q\n\nWork", "so\n#### 2,125", "number"),
        ({"context": "D", "question": "Q", "answers": {"text": ["x"]}}, "document", "D\n\nQ", ["x"], "contains"),
        ({"context": "D", "input": "", "answers": [3], "dataset": "passage_count"}, "longbench", "D\n\nHow", [3], "f1"),
        ({"input": "D", "instructions": ["Q"], "outputs": ["A cat"]}, "leval", "D\n\nQ", "A cat", "f1"),
        ({"prompt": "Q", "data_source": "disclaimers", "reward_model": {}}, "verl", "Q", None, None),
        ({"Question": 12.0, "ANSWER": "x"}, "question", "12", "x", "contains"),
        ({"conversations": [*CHAT, {"role": "assistant", "content": "x"}]}, "conversations", "Q", "x", None),
    ],
)
def test_each_layout(record, layout, start, answer, reward):
    (row,) = load([record])
    assert (row.layout, row.answer, row.usual_reward) == (layout, answer, reward)
    assert len(row.texts) == 1 and row.texts[0].startswith(start)


def test_running_text_is_recognised_and_has_no_prompt():
    with pytest.raises(UserError, match=r"objective to pretrain.*prompt_column"):
        load([{"text": "a"}])
    assert load([{"text": "a"}], prompt_column="text")[0].prompt == "a"


def test_a_record_of_many_questions_makes_a_row_of_each():
    record = {"input": "D", "instructions": ["Q1", "Q2"], "outputs": ["x", "y"], "evaluation": "f1"}
    rows = load([record, {**record, "input": "E"}])
    assert [(row.texts[0], row.columns["answer"]) for row in (rows[3], rows[0])] == [("E\n\nQ2", "y"), ("D\n\nQ1", "x")]
    assert (rows[1].source, rows.fingerprints.documents().tolist()) == ("train_data, row 1, question 2", [0, 0, 2, 2])


def test_columns_are_mapped_and_a_template_is_only_filled():
    record = {"Doc": "{ask} {0.__class__}", "ask": 7, "meta": {"gold": "x"}}
    (row,) = load([record], context_column="doc", question_column="ask", answer_column="meta.gold")
    assert (row.texts, row.answer) == (["{ask} {0.__class__}\n\n7"], "x")
    (row,) = load([record], prompt_template='{{ {doc} / {meta.gold} {"a": 1}', use_chat_template=False)
    assert row.prompt == '{ {ask} {0.__class__} / x {"a": 1}'
    with pytest.raises(UserError, match="row 1: prompt_template needs 'body'"):
        load([record], prompt_template="{body}")


def test_a_context_marks_the_document_under_a_template_too():
    records = [{"Contract": text, "Topic": topic} for text in "DE" for topic in "xy"]
    rows = load(records, context_column="Contract", prompt_template="{context} {Topic}")
    assert (rows.fingerprints.documents().tolist(), rows[0].document) == ([0, 0, 2, 2], "D")


def test_no_other_column_stands_in_for_an_empty_mapped_one():
    assert load([{"prompt": "p", "answer": "draft", "gold": None}], answer_column="gold")[0].answer is None
    with pytest.raises(UserError, match="row 1: 'doc', which is the context_column, is empty"):
        load([{"doc": None, "question": "Q"}], context_column="doc")


@pytest.mark.parametrize(
    ("records", "settings", "warning"),
    [
        ([{"passage": "D", "question": "Q"}], {}, "'passage', which is not in its prompt"),
        ([{"passage": "D", "question": "Q"}], {"context_column": "passage"}, ""),
        ([{"context": "D", "question": "Q", "choices": ["x", "y"]}], {}, "'choices', which is not"),
        ([{"context": "D", "question": "Q"}, {"context": "", "question": "Q"}], {}, "1 of 2 rows"),
        ([{"Context": None, "question": "Q"}], {}, "1 of 1 rows"),
        ([{"context": "D", "prompt": "Q"}], {}, "goes to the rewards only"),
        ([{"context": "D", "prompt": "D Q"}], {}, ""),
        ([{"instruction": "In French.", "question": "Q"}], {}, "'instruction', which is not in its prompt"),
        ([{"instruction": "Q", "input": "I", "passage": "D", "output": "A"}], {}, "'passage', which is not"),
        ([{"instruction": "Q", "input": "I", "output": "A"}], {}, ""),
        ([{"question": "Q", "answer": 1}], {"prompt_template": "{question} \\boxed{answer}"}, "is shown the answer"),
    ],
)
def test_what_the_model_will_not_see_is_said(records, settings, warning):
    found = " ".join(omissions(load(records, **settings), settings.get("prompt_template")))
    assert warning in found and bool(found) == bool(warning)


def test_every_mask_of_a_supplied_response_counts():
    masks = {"completion_mask": [[1, 1, 0], [1]], "tool_mask": [[0, 1, 1], [1]]}
    supplied = {"prompt": "p", "completions": [[5, 6, 0], [7]], "rollout_log_probs": [[-1, -2, 0], [-3]], **masks}
    rows = load([supplied, {"prompt": "q", "completions": None}])
    assert [(one.mask, one.logprobs) for one in rows[0].supplied.each] == [([0, 1, 0], [-1, -2, 0]), ([1], [-3])]
    assert rows.columns == []


def test_prompts_that_share_only_their_instructions_are_documents_of_their_own():
    instructions = "Read with care, and answer in one word. " * 28
    records = [{"prompt": f"{instructions}\n{f'Story {number} goes on. ' * 80}"} for number in range(20)]
    assert len(instructions) > 1100 and load(records).fingerprints.documents().tolist() == list(range(20))
    assert set(load(records, parser_version=1).fingerprints.documents()) == {0}


def test_a_document_may_be_a_file_beside_the_data(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/doc.txt").write_bytes("one\r\ntwo".encode("utf-16"))
    path = write_rows(tmp_path / "set/rows.jsonl", [{"context_file": "doc.txt", "question": "Q"}])
    assert load(str(path))[0].texts == ["one\ntwo\n\nQ"]
    with pytest.raises(UserError, match=r"context_file .*doc.txt is not a file"):
        load([{"context_file": "doc.txt", "question": "Q"}])


@given(
    documents=st.lists(st.integers(0, 9), min_size=2, max_size=40).filter(lambda found: len(set(found)) > 1),
    form=st.sampled_from(["marked", "question last", "question first", "question at both ends"]),
    share=st.floats(0.01, 0.99),
    seed=st.integers(0, 9),
)
def test_a_held_out_split_shares_no_document(documents, form, share, seed):
    def record(number, document):
        text = f"{document} is the word. " * 200
        before, after = f"Q{number}\n" * ("last" not in form), f"\nQ{number}" * ("first" not in form)
        return {"context": text, "question": f"Q{number}"} if form == "marked" else {"prompt": before + text + after}

    chosen = held_out(load([record(*pair) for pair in enumerate(documents)]).fingerprints.documents(), share, seed)
    held, trained = (set(np.array(documents)[mask]) for mask in (chosen, ~chosen))
    assert held and trained and not held & trained
    assert chosen.mean() >= share - 1e-9 or len(trained) == 1
