import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoTokenizer

from longstraw import LongStrawConfig, UserError
from longstraw.data.order import Order
from longstraw.data.supervised.corpus import Corpus, Frame, TextRecords
from longstraw.data.supervised.pictures import Pictures, Shapes
from longstraw.data.timetable import Timetable
from tests.chat import dialogues, trained_runs
from tests.supervised import word_tokenizer
from tests.tiny import EOS, SMOL, tiny_tokenizer, write_rows

TURNS = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes, again"},
    {"role": "assistant", "content": "Naïve 😀"},
]


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained(SMOL)


def test_each_turn_of_the_assistant_is_trained_through_its_end_token(smol):
    both, shared = (
        ["yes<|im_end|>", "Naïve 😀<|im_end|>"],
        [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
    )
    assert trained_runs({"messages": TURNS}, smol) == trained_runs({"Conversations": TURNS}, smol) == both
    assert trained_runs({"prompt": TURNS[:3], "completion": TURNS[3:]}, smol) == both[1:]
    assert trained_runs({"prompt": TURNS[:1], "completion": "yes"}, smol) == both[:1]
    assert trained_runs({"conversations": shared}, smol) == ["A<|im_end|>"]
    assert trained_runs({"messages": TURNS}, tiny_tokenizer()) == ["yes\n", "Naïve 😀\n"]
    assert dialogues([{"messages": TURNS}], smol)[0]["ids"].tolist() == smol.apply_chat_template(TURNS).input_ids[:-1]


def test_chats_that_only_open_alike_are_held_out_apart():
    rows = [{"messages": [*TURNS[:2], {"role": "user", "content": str(i)}, TURNS[3]]} for i in range(20)]
    assert dialogues(rows, tiny_tokenizer()).held_out(0.1, 0).sum() == 2


def test_a_prompt_to_sample_from_has_the_form_of_the_rows():
    tokenizer, rows = tiny_tokenizer(), ({"messages": TURNS}, {"prompt": "a", "completion": "b"})
    found = [tokenizer.decode(dialogues([row], tokenizer).prompt_ids("Hi")) for row in rows]
    assert found == ["<s>[user]Hi\n[assistant]", "<s>Hi"]


@given(st.text("ab é😀\n", min_size=1), st.text("ab é😀\n", min_size=1))
def test_a_string_completion_and_one_end_token_are_trained(prompt, completion):
    tokenizer = tiny_tokenizer()
    for ending in ("", "</s>"):
        (example,) = dialogues([{"prompt": prompt, "completion": completion + ending}], tokenizer)
        assert tokenizer.decode(example["ids"][example["trained"]]) == completion + "</s>"
        assert tokenizer.decode(example["ids"][~example["trained"]]) == "<s>" + prompt


def test_a_long_row_is_tokenized_in_pieces_as_in_one_call(smol):
    prompt = " ".join(f"word{i % 977}" for i in range(40_000))
    (example,) = dialogues([{"prompt": prompt, "completion": " The end"}], smol, max_context_length=10**6)
    assert example["ids"].tolist() == [*smol(prompt + " The end").input_ids, smol.eos_token_id]
    assert example["trained"].sum() == 3


def test_an_overlong_row_is_refused_skipped_or_cut_where_nothing_is_trained():
    rows = [{"prompt": "a" * 100 + "b" * 100, "completion": "c" * 20}, {"prompt": "a", "completion": "c"}]
    with pytest.raises(UserError, match=r"1 rows .* are over 122 tokens .* row 1; the longest has 222"):
        dialogues(rows, tiny_tokenizer(), max_context_length=122)
    skipped, cut = (
        dialogues(rows, tiny_tokenizer(), max_context_length=122, overlong=how) for how in ("skip", "truncate_middle")
    )
    assert len(skipped) == 1 and "are skipped" in skipped.warnings[0] and "cut in the middle" in cut.warnings[0]
    assert tiny_tokenizer().decode(cut[0]["ids"]) == "<s>" + "a" * 49 + "b" * 51 + "c" * 20 + "</s>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, "sft needs 'prompt' and 'completion', or .*: 'question', 'answer'"),
        ({"prompt": "a", "completion": ""}, "'completion' is empty"),
        ({"messages": TURNS[:1]}, "no token to learn from"),
        ({"messages": [TURNS[0], {**TURNS[1], "content": ""}]}, "no token to learn from"),
        ({"messages": [TURNS[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "template does not write"),
        ({"messages": TURNS, "tools": [{"name": "f"}]}, "template does not write"),
        ({"messages": "hello"}, "must be a list of messages"),
    ],
)
def test_a_row_with_nothing_to_teach_is_refused(row, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        dialogues([row], tiny_tokenizer())


def corpus(data, tokenizer=None, **settings):
    config = LongStrawConfig(**{"objective": "pretrain", "max_context_length": 4, **settings})
    frames = Frame((), [EOS]), Frame()
    return Corpus(
        TextRecords(data, "train_data", config), config, tokenizer or tiny_tokenizer(), *frames, lambda share: None
    )


def windows(*arguments, **settings):
    return [tiny_tokenizer().decode(one["ids"]) for one in corpus(*arguments, **settings)]


def test_rows_and_text_files_are_packed_alike():
    Path("books/more").mkdir(parents=True)
    Path("books/a.TXT").write_bytes("ab\r\ncd".encode("utf-16"))
    Path("books/README.md").write_text("Not data")
    Path("books/more/the-acid-test.md.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfefg"))
    Path("rows.csv").write_text('id;Body\r\n1;"ab\ncd"\r\n\r\n2;efg\r\n')
    wanted = ["ab\nc", "d</s>ef", "g</s>"]
    assert windows("books") == windows([{"text": "ab\ncd"}, {"text": "efg"}]) == wanted
    assert windows("rows.csv", text_column="body") == wanted
    with pytest.raises(UserError, match=r"no header with the columns that pretrain needs: 'text'.*id;Body"):
        corpus("rows.csv")


def test_the_cache_is_used_until_the_file_or_the_tokenizer_changes_or_it_is_damaged(monkeypatch):
    path, scans, documents = (
        write_rows(Path("rows.jsonl"), [{"text": "a box"}, {"text": " "}]),
        [],
        TextRecords.documents,
    )
    monkeypatch.setattr(TextRecords, "documents", lambda *arguments: scans.append(1) or documents(*arguments))
    for _ in range(2):
        assert "line 2: it has no token to learn from" in corpus("rows.jsonl", bad_rows="skip").warnings[0]
    assert windows("rows.jsonl", bad_rows="skip", max_context_length=9) == ["a box</s>"] and len(scans) == 1
    next(Path("cache").rglob("tokens.bin")).write_bytes(b"\0" * 24)
    assert windows("rows.jsonl", bad_rows="skip") == ["a bo", "x</s>"]
    times = path.stat()
    path.write_text(path.read_text().replace("box", "fox"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert windows("rows.jsonl", bad_rows="skip") == ["a fo", "x</s>"]
    assert corpus("rows.jsonl", word_tokenizer(), bad_rows="skip")[0]["ids"].tolist() == [5, 1]
    with pytest.raises(UserError, match="line 2"):
        corpus("rows.jsonl")


def pictures(rows, **settings):
    config = LongStrawConfig(objective="diffusion", max_context_length=5, **settings)
    shapes = Shapes((3, 4, 4), (3, 4, 4), 2)
    return Pictures(rows, "train_data", config, word_tokenizer(), shapes, lambda share: None)


def test_images_of_any_mode_and_size_are_fitted_and_the_change_is_told():
    Image.new("RGBA", (8, 6), (0, 0, 0, 0)).save("clear.png")
    Image.fromarray(np.full((4, 4), 2**15, np.uint16)).save("deep.png")
    images = ["clear.png", {"bytes": Path("deep.png").read_bytes(), "path": None}, Image.new("L", (4, 4), 9)]
    found = pictures([{"image": image, "text": "a box"} for image in images])
    assert [np.unique(one["pixels"]).tolist() for one in found] == [[255], [128], [9]]
    assert ["white" in found.warnings[0], "1 rows of <python> have an image that is scaled" in found.warnings[1]] == [
        1,
        1,
    ]
    Image.new("RGB", (4, 4)).save("clear.png")
    with pytest.raises(UserError, match="has changed since the run began"):
        found[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "cut.png"}, "cut.png cannot be read"),
        ({"image": "text.png"}, "text.png cannot be read: it is none of PNG"),
        ({"image": "gone.png"}, "'gone.png' is not a file"),
        ({"image": "whole.png", "caption": "a a a a"}, "its caption has 6 tokens"),
        ({"latents": [[1.0]]}, r"have the shape \[1, 1\], and the model takes \[3, 4, 4\]"),
        ({"latents": np.full((3, 4, 4), np.nan)}, "are not all finite"),
        ({"latents": "pickled.npy"}, "are no array of numbers"),
        ({"photo": "whole.png"}, "diffusion needs .*'image' and 'text'. Its columns with a value: 'caption', 'photo'"),
    ],
)
def test_an_unreadable_picture_is_refused(row, message):
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:999])
    Path("text.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    np.save("pickled.npy", np.array([{}]))
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        pictures([{"caption": "a box", **row}])


@given(st.integers(1, 30), st.integers(1, 5), st.dictionaries(st.integers(0, 4), st.integers(1, 4)))
def test_each_pass_takes_every_row_once_whatever_the_schedule(count, batch_size, schedule):
    config = LongStrawConfig(objective="sft", batch_size=batch_size, accumulation_schedule=schedule)
    order, timetable, done, batches = Order(config, range(count)), Timetable(config, count), 0, 1
    for epoch in range(6):
        batches, stop = schedule.get(epoch, batches), timetable.steps_for(epoch + 1)
        steps = [order.batch(step) for step in range(done, stop)]
        assert sorted(row for rows in steps for row in rows) == list(range(count))
        assert {len(rows) for rows in steps[:-1]} <= {batch_size * batches} and timetable.epochs(stop) == epoch + 1
        assert [step for step in range(done + 1, stop + 1) if timetable.completes(step, 2)] == [stop] * (epoch % 2)
        done = stop
