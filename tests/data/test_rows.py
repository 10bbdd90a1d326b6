import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longstraw import UserError
from longstraw.data.rows import Rows
from longstraw.data.tables import jsonl
from tests.tiny import write_rows


def load(path):
    return Rows(str(path), "train_data")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    prompts=st.lists(st.text(min_size=1) | st.just("a\u2028b\x85c"), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n \n\n"]),
    last_newline=st.booleans(),
    column=st.sampled_from(["prompt", "Prompt", " PROMPT"]),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, prompts, encoding, newline, last_newline, column):
    text = newline.join(json.dumps({column: prompt}, ensure_ascii=False) for prompt in prompts)
    (tmp_path / "rows.jsonl").write_bytes((text + newline * last_newline).encode(encoding))
    assert [(row.index, row.prompt) for row in load(tmp_path / "rows.jsonl")] == list(enumerate(prompts))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not a valid row"),
        (b'["prompt"]', "one JSON object"),
        (b'{"prompt": "a", "prompt": "b"}', "two values"),
        (b'{"body": "a"}', "needs 'prompt', or 'context' and 'question'.*'body'"),
        (b'{"context": "a", "question": null}', "needs 'prompt'"),
        (b'{"context": ["a"], "question": "b"}', "'context' must be a string"),
        (b'{"Prompt": "a", "PROMPT": "b"}', "rename one"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": {}}', "string or a list of messages"),
        (b'{"prompt": ["a"]}', "message 1"),
        (b'{"prompt": [{"role": "user"}]}', "'content'"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "b": ' + b"[" * 101 + b"]" * 101 + b"}", "nests deeper"),
        (b"[" * 100_000, "nests deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_row_is_named_by_its_line(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line + b"\n")
    with pytest.raises(UserError, match=f"rows.jsonl, line 3: .*{cause}"):
        load(tmp_path / "rows.jsonl")


def test_a_row_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_ROW_BYTES", 100)
    with pytest.raises(UserError, match="line 1: the row is over 100 bytes"):
        load(write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * 100}]))


def test_missing_and_empty_data(tmp_path):
    (tmp_path / "blank.txt").write_text("\n\n")
    for name, message in (("none.jsonl", "does not exist"), ("blank.txt", "no rows"), (".", "no file that ends in")):
        with pytest.raises(UserError, match=message):
            load(tmp_path / name)


def test_a_folder_is_read_in_name_order_and_absent_columns_are_none(tmp_path):
    write_rows(tmp_path / "b.jsonl", [{"context": "Text.", "question": "Why?", "Answer": 4}])
    write_rows(tmp_path / "a.jsonl", [{"prompt": "Go", "level": 1}])
    first, second = load(tmp_path)
    assert first.columns == {"level": 1, "context": None, "question": None, "Answer": None, "answer": None}
    assert second.prompt == [{"role": "user", "content": "Text.\n\nWhy?"}]
    assert second.columns == {"level": None, "context": "Text.", "question": "Why?", "Answer": 4, "answer": 4}


def test_a_file_that_changes_during_a_run_is_noticed(tmp_path):
    rows = load(write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}]))
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "two"}])
    with pytest.raises(UserError, match="has changed"):
        rows[0]


def test_a_file_that_only_starts_as_utf_16_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes('{"prompt": "'.encode("utf-16") + b"\x00\xd8!\x00")
    with pytest.raises(UserError, match="starts as utf-16 text but is not"):
        load(tmp_path / "rows.jsonl")
