import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longstraw import LongStrawConfig, UserError
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from tests.tiny import BOS, tiny_tokenizer, write_rows

TOKENIZER = tiny_tokenizer()
DOCUMENT = "START " + "filler " * 60 + "FINISH"
QUESTION = "What was it that the text above said at its very beginning?"


@pytest.fixture
def examples(tmp_path):
    def build(rows, limit=500, tokenizer=TOKENIZER, **settings):
        config = LongStrawConfig(max_context_length=limit + 10, max_completion_length=10, **settings)
        found = Examples(Rows(str(write_rows(tmp_path / "rows.jsonl", rows)), "train_data"), tokenizer, config, print)
        found.require_room()
        return found

    return build


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "Hi "}, "<s>Hi "),
        ({"prompt": "<s>Hi"}, "<s>Hi"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "<s>[user]Hi\n[assistant]"),
        ({"context": "Text", "question": "Why?"}, "<s>[user]Text\n\nWhy?\n[assistant]"),
    ],
)
def test_a_prompt_has_exactly_one_bos(examples, row, text):
    ids = examples([row])[0].prompt_ids
    assert (TOKENIZER.decode(ids), list(ids).count(BOS)) == (text, 1)


def test_chat_template_kwargs_reach_the_template(examples):
    (example,) = examples([{"context": "a", "question": "b"}], chat_template_kwargs={"speaker": "oracle"})
    assert TOKENIZER.decode(example.prompt_ids).endswith("[oracle]")


@pytest.mark.parametrize(("template", "message"), [(None, "no chat template"), ("{{ raise_exception('No.') }}", "No.")])
def test_messages_that_cannot_be_rendered_are_named(examples, template, message):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        examples([{"context": "a", "question": "b"}], tokenizer=tokenizer)


def test_an_overlong_prompt_is_an_error_or_is_skipped_and_counted(examples):
    rows = [{"prompt": "a" * 19}, {"prompt": "b" * 20}, {"prompt": "c"}]
    with pytest.raises(UserError, match=r"1 of 3 prompts are over 20 tokens.*line 2, with 21"):
        examples(rows, limit=20)
    kept = examples(rows, limit=20, overlong="skip")
    assert ([example.row.index for example in kept], kept.overlong, kept.longest) == ([0, 2], 1, 20)
    with pytest.raises(UserError, match="1 of 1"):
        examples(rows[1:2], limit=20, overlong="skip")


@pytest.mark.parametrize(
    ("row", "head", "tail"),
    [
        ({"context": DOCUMENT, "question": QUESTION}, "<s>[user]STAR", f"NISH\n\n{QUESTION}\n[assistant]"),
        (
            {"prompt": [{"role": "system", "content": DOCUMENT}, {"role": "user", "content": QUESTION}]},
            "<s>[system]STAR",
            f"NISH\n[user]{QUESTION}\n[assistant]",
        ),
        (
            {"prompt": [{"role": "system", "content": QUESTION}, {"role": "user", "content": DOCUMENT}]},
            f"<s>[system]{QUESTION}\n[user]STAR",
            "NISH\n[assistant]",
        ),
        ({"prompt": f"{DOCUMENT}\n\n{QUESTION}"}, "<s>START", f"\n\n{QUESTION}"),
        ({"prompt": f"Q1? {DOCUMENT} Q2?"}, "<s>Q1? START", "FINISH Q2?"),
    ],
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(limit=st.integers(100, 400))
def test_a_cut_keeps_the_question_and_the_template(examples, row, head, tail, limit):
    cut = examples([row], limit, overlong="truncate_middle")
    text = TOKENIZER.decode(cut[0].prompt_ids)
    assert (len(cut[0].prompt_ids), cut.overlong) == (limit, 1)
    assert text.startswith(head) and text.endswith(tail)


def test_a_prompt_that_is_not_counted_to_its_end_is_estimated(examples):
    with pytest.raises(UserError, match=r"with 601; the longest has about 499,99\d"):
        examples([{"prompt": "a" * 600}, {"prompt": "word " * 100_000}])


def test_a_response_with_an_id_that_the_model_lacks_is_a_bad_row():
    config = LongStrawConfig(max_context_length=20, max_completion_length=10, bad_rows="skip")
    rows = Rows([{"prompt": "p", "responses": [[2], [last]]} for last in (3, 999)], "train_data", config)
    found = Examples(rows, TOKENIZER, config, print, vocabulary=258)
    assert len(found) == 1 and "row 2: a response has the token id 999" in found.bad.first


def test_a_cut_that_would_lose_the_question_is_refused(examples):
    with pytest.raises(UserError, match="question and template alone"):
        examples([{"context": DOCUMENT, "question": QUESTION}], limit=70, overlong="truncate_middle")
