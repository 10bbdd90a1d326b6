import csv
import datetime
import gzip
import io
import json
import sys

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longstraw import LongStrawConfig, UserError
from longstraw.data.rows import Rows
from longstraw.data.tables import json_values
from longstraw.records.spreadsheet import write_csv
from tests.tiny import write_rows

RECORDS = [
    {"context": 'One, "two";\nthree \u00e9\U0001f600', "question": "Why?", "answer": "=1"},
    {"context": "Tab\there", "question": "What; else?", "answer": "18"},
]
IN_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def load(data, setting="train_data", **changes):
    return Rows(data if isinstance(data, list | datasets.Dataset) else str(data), setting, LongStrawConfig(**changes))


def content(rows):
    return [(row.prompt, row.answer) for row in rows]


def as_csv(records, delimiter=",", header=str):
    text = io.StringIO()
    rows = [map(header, records[0]), *(record.values() for record in records)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


TEXTS = {
    "a.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": [1], "data": RECORDS}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "array.jsonl": json.dumps(RECORDS),
    "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "a.csv": as_csv(RECORDS),
    "A.CSV": "sep=;\nMy questions;;\n\n" + as_csv(RECORDS, ";", str.title) + ";;\n\n",
    "titled.csv": "Text,,\n\n" + as_csv(RECORDS),
    "titled.tsv": "Question\n" + as_csv(RECORDS, "\t"),
    "a.tsv": as_csv(RECORDS, "\t", lambda name: f" {name.upper()} "),
    "a.txt": as_csv(RECORDS, "\t"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline", "packed"),
    [("utf-8", "\n", False), ("utf-8-sig", "\r\n", False), ("utf-16", "\r\n", True), ("utf-8-sig", "\r", True)],
)
def test_text_formats_read_the_same(tmp_path, name, encoding, newline, packed):
    saved = TEXTS[name].replace("\n", newline).encode(encoding)
    path = tmp_path / (name + ".gz" * packed)
    path.write_bytes(gzip.compress(saved) if packed else saved)
    assert content(load(path)) == content(load(RECORDS))


@IN_FOLDER
@given(texts=st.lists(st.text(min_size=1), min_size=1, max_size=6), piece=st.integers(1, 40), indent=st.integers(0, 2))
def test_a_json_array_reads_the_same_in_pieces_of_any_size(tmp_path, monkeypatch, texts, piece, indent):
    monkeypatch.setattr(json_values, "_PIECE_CHARACTERS", piece)
    records = [{"prompt": text, "answer": [-1.5e-7, None, True]} for text in texts]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent or None))
    assert content(load(tmp_path / "a.json")) == content(load(records))


def test_parquet_and_saved_data_sets_keep_their_types(tmp_path):
    records = [{**record, "day": datetime.date(2020, 1, 2), "tags": [1]} for record in RECORDS]
    table = pa.Table.from_pylist(records)
    pq.write_table(
        table.set_column(1, "question", table["question"].dictionary_encode()), "a.parquet", row_group_size=1
    )
    both = {"train": datasets.Dataset.from_list(records), "test": datasets.Dataset.from_list(records[:1])}
    datasets.DatasetDict(both).save_to_disk("saved")
    for data in ("a.parquet", "saved", "saved/train", "saved@train", both["train"].select([1, 0]).select([1, 0])):
        assert [row.columns for row in load(data)] == records
    assert (len(load("saved", "eval_data")), load("saved", "eval_data").location) == (1, f"{tmp_path}/saved@test")
    with pytest.raises(UserError, match=r"no split 'dev'.*train, test"):
        load("saved@dev")


def test_a_saved_data_set_keeps_its_order_its_hidden_columns_and_the_files_beside_it(tmp_path):
    records = [{"context_file": "doc.txt", "question": f"Q{number}", "answer": number} for number in range(6)]
    dataset = datasets.Dataset.from_list(records).shuffle(seed=0)
    dataset.with_format("numpy", columns=["answer"]).save_to_disk("saved", num_shards=3)
    (tmp_path / "saved/doc.txt").write_text("Text")
    (tmp_path / "saved/cache-0.arrow").write_bytes(b"what a later map() leaves there")
    rows = load("saved")
    assert [(row.context, row.answer) for row in rows] == [("Text", row["answer"]) for row in dataset]
    assert rows[3].source == "saved/data-00001-of-00003.arrow, row 2"
    (tmp_path / "saved/data-00002-of-00003.arrow").unlink()
    with pytest.raises(UserError, match="Cannot read the data set in saved"):
        load("saved")


def test_a_folder_of_other_files_is_read_without_datasets(tmp_path, monkeypatch):
    write_rows(tmp_path / "train.jsonl", RECORDS)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert len(load(tmp_path)) == 2


def test_a_json_array_may_hold_what_python_writes_and_its_faulty_rows_can_be_skipped(tmp_path):
    rows = [
        b'{"prompt": "a", "answer": [Infinity, 1e400, %d]}' % 10**30,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xe9"}',
    ]
    (tmp_path / "a.json").write_bytes(b"[" + b",\n".join(rows) + b"]")
    found = load(tmp_path / "a.json", bad_rows="skip")
    assert (content(found), found.bad.count) == ([("a", [np.inf, np.inf, 10**30])], 2)
    assert "line 2" in found.bad.first


def test_a_hub_data_set_is_loaded_by_subset_and_split_and_names_no_file(monkeypatch):
    splits = {
        "train": datasets.Dataset.from_list(RECORDS),
        "test": datasets.Dataset.from_list([{"context_file": "/x"}]),
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: {("owner/set", "main"): splits}[names])
    assert (len(load("owner/set:main")), load("owner/set:main").location) == (2, "owner/set:main@train")
    with pytest.raises(UserError, match="row 1: 'context_file' works only in a local"):
        load("owner/set:main", "eval_data")
    with pytest.raises(UserError, match="no file or folder, and cannot be loaded from the hub"):
        load("owner/other")


def test_a_folder_of_splits_never_trains_on_its_test_file(tmp_path):
    write_rows(tmp_path / "train-00.jsonl", RECORDS)
    write_rows(tmp_path / "test.jsonl", RECORDS[:1])
    assert (len(load(tmp_path)), len(load(tmp_path, "eval_data"))) == (2, 1)


def test_a_test_file_is_known_whatever_the_other_files_are_called(tmp_path):
    write_rows(tmp_path / "test.jsonl", RECORDS[:1])
    other = write_rows(tmp_path / "mine.jsonl", RECORDS)
    with pytest.raises(UserError, match=r"test.jsonl is named as a held-out split, and mine.jsonl as none"):
        load(tmp_path)
    assert len(load(tmp_path, "eval_data")) == 3
    other = other.rename("training.jsonl")
    assert len(load(tmp_path)) == 2
    other.rename("val.jsonl")
    assert (len(load(tmp_path, "eval_data")), len(load(f"{tmp_path}@test", "eval_data"))) == (2, 1)


@pytest.mark.parametrize(
    "written", [json.dumps, str, lambda value: str(np.array(value))], ids=["JSON", "list", "numpy"]
)
@pytest.mark.parametrize("names", [("prompt", "answer"), ("chat", "gold")], ids="-".join)
def test_lists_in_cells_are_read_however_they_were_printed(tmp_path, written, names):
    chat = [{"role": "system", "content": 'Say "a" "b"'}, {"role": "user", "content": "It's {} {}\n?"}]
    answers = ["it's", "b"]
    (tmp_path / "a.csv").write_text(as_csv([dict(zip(names, map(written, (chat, answers)), strict=True))]))
    assert content(load(tmp_path / "a.csv", prompt_column=names[0], answer_column=names[1])) == [(chat, answers)]


def test_rows_in_python_may_hold_arrays():
    chat = [{"role": "user", "content": "Q"}]
    (row,) = load([{"prompt": np.array(chat), "answer": np.int64(4), "responses": (np.array([1, 2]), [3])}])
    assert (row.prompt, row.answer, row.supplied.each[0].response) == (chat, 4, [1, 2])


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no such type")
def test_values_that_datasets_keeps_as_json_are_decoded():
    chat = [{"role": "system", "content": "S", "name": "n"}, {"role": "user", "content": "Q"}]
    records = [{"prompt": chat, "answer": answer, "more": {"a": answer}} for answer in ("yes", 4)]
    kinds = {"prompt": datasets.List(datasets.Json()), "answer": datasets.Json(), "more": {"a": datasets.Json()}}
    dataset = datasets.Dataset.from_list(records, features=datasets.Features(kinds))
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    for data in (dataset, "saved", "a.parquet"):
        assert [{"prompt": row.prompt, **row.columns} for row in load(data)] == records


def test_written_text_is_no_formula_with_any_separator(tmp_path):
    write_csv(tmp_path / "a.csv", [{"=a": "b;=1", "c": " @d\t+1", "e": -1}])
    assert (tmp_path / "a.csv").read_text().splitlines() == ["'=a,c,e", "b;'=1,' @d\t'+1,-1"]


def test_a_cell_may_be_many_megabytes_or_hold_a_list(tmp_path):
    records = [{"context": "x" * 5_000_000, "input": "Q", "answers": ["it's", "b"]}]
    (tmp_path / "a.csv").write_text(as_csv(records))
    assert content(load(tmp_path / "a.csv")) == content(load(records))


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.csv", b'prompt,answer\n"two\nlines",1\na,b,c\n', "line 4: it has 3 cells, and the header 2"),
        ("a.csv", b'prompt,answer\na,1\n"open,2\nb,3\n', "line 3: not valid CSV"),
        ("a.csv", b"prompt,answer\ncaf\xe9,1\n", "line 2: not UTF-8"),
        ("a.csv", b"prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", b"prompt\n\"[{'role': 'user', 'content': 'cut\"\n", "line 2: 'prompt' starts as a list of messages"),
        ("a.csv", b"one,two\n1,2\n", "no header.*'one,two'"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": "b"}\n{"prompt": "c"}]', "line 3: not valid JSON"),
        ("a.json", b'[{"prompt": "a"},\n\n {"prompt": ""}]', "line 3: 'prompt' is empty"),
        ("a.json", b"[" * 100_000, "nests deeper"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99, mtime=0)[:-9], "not a whole gzip file"),
        ("a.parquet", b"PAR1 cut short", "Cannot read"),
        ("a.xlsx", b"PK\x03\x04", "a spreadsheet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_named(tmp_path, name, saved, message):
    (tmp_path / name).write_bytes(saved)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n{"other": 1}\n{"prompt": 7}\n')
    rows = load(tmp_path / "a.jsonl", bad_rows="skip")
    assert ([row.prompt for row in rows], rows.bad.count) == (["a", "7"], 2)
    assert "line 2" in rows.bad.first
