"""Rows that are too large for the memory budget."""

import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longstraw import LongStrawConfig, UserError, check_run
from longstraw.config.units import MIB
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.data.tables.limit import RowLimit
from tests.tiny import tiny_tokenizer, write_rows

ROOM = 48 * MIB
SETTINGS = {"memory_budget": "648MiB", "device": "cpu", "overlong": "skip", "max_context_length": 600}
CONFIG = LongStrawConfig(**SETTINGS)


@pytest.fixture(autouse=True)
def _with_600_mib_in_use(monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=648 * MIB - ROOM))


@pytest.fixture
def peak():
    """Return a function that gives the most that Python has allocated since the first call."""

    def measure():
        if not tracemalloc.is_tracing():
            tracemalloc.start()
        return tracemalloc.get_traced_memory()[1]

    yield measure
    tracemalloc.stop()


def rows_with(context):
    return [{"context": "Short.", "question": "Which?"}, {"context": context, "question": "Which?"}]


def words(count):
    return "word " * (count // 5)


def write(name, rows):
    path = Path(name)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("context,question\n" + "".join(f"{row['context']},{row['question']}\n" for row in rows))
    elif path.suffix == ".json":
        path.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
    else:
        write_rows(path, rows)
    return name


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_row_of_any_size_is_refused_inside_the_budget(name, peak):
    write(name, rows_with(words(54_000_000)))
    peak()
    with pytest.raises(UserError, match=rf"{name}, line 2: .* memory_budget 648MiB has room to read"):
        Rows(name, "train_data", CONFIG.updated({"bad_rows": "skip"}))
    assert peak() < ROOM


def test_the_largest_row_that_is_let_in_is_measured_inside_the_budget(peak):
    write("rows.jsonl", rows_with(words(RowLimit.of(CONFIG).most_bytes - 1000)))
    tokenizer = tiny_tokenizer()
    tokenizer.apply_chat_template([{"role": "user", "content": "Import what this needs."}])
    peak()
    examples = Examples(Rows("rows.jsonl", "train_data", CONFIG), tokenizer, CONFIG, lambda done: None)
    assert (len(examples), examples.overlong) == (1, 1)
    assert ROOM / 4 < peak() < ROOM


@pytest.mark.parametrize(
    ("name", "where"), [("rows.jsonl", "line 2"), ("rows.csv", "line 3"), ("rows.parquet", "row 2")]
)
def test_one_wide_character_makes_all_of_a_text_four_times_as_large(name, where):
    assert len(Rows(write(name, rows_with(words(2 * MIB))), "train_data", CONFIG)) == 2
    with pytest.raises(UserError, match=f"{name}, {where}: the row takes over"):
        Rows(write(name, rows_with(words(2 * MIB) + "\U0001f6a2")), "train_data", CONFIG)


@pytest.mark.parametrize("changes", [{"device": "cuda"}, {"memory_budget": None}], ids=["a GPU's budget", "no budget"])
def test_only_a_budget_for_the_host_limits_rows(changes):
    assert len(Rows(rows_with(words(ROOM // 2)), "train_data", CONFIG.updated(changes))) == 2


def test_a_budget_that_is_spent_already_is_not_blamed_on_an_ordinary_row():
    assert len(Rows(rows_with(words(MIB)), "train_data", CONFIG.updated({"memory_budget": "1MiB"}))) == 2


@pytest.mark.parametrize("objective", ["grpo", "sft", "pretrain"])
def test_every_objective_has_the_limit_where_the_device_turns_out_to_be_a_cpu(objective, model_folder, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    text = words(ROOM // 2)
    if objective == "pretrain":
        path = Path("book.txt")
        path.write_text(text)
    else:
        path = write_rows(Path("rows.jsonl"), [{"prompt": text, "completion": "a", "answer": "a"}])
    with pytest.raises(UserError, match=f"{path}.*: the row takes over"):
        check_run(objective=objective, model_name=model_folder, train_data=path, memory_budget="648MiB")
