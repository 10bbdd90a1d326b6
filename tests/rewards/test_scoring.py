import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
import torch

from longstraw import LongStrawConfig, UserError
from longstraw.data.rows import Rows
from longstraw.data.tables.table import BadRow
from longstraw.rewards.checking import AnswerCheck, missing_truth, require_columns
from longstraw.rewards.loading import load_rewards
from longstraw.rewards.scoring import Scorer
from longstraw.rewards.trials import Trial, try_rewards
from tests.tiny import EOS, tiny_tokenizer, write_rows

TOKENIZER = tiny_tokenizer()
IDS = [
    [*TOKENIZER("yes", add_special_tokens=False).input_ids, EOS],
    TOKENIZER("no", add_special_tokens=False).input_ids,
]


@pytest.fixture
def rows(tmp_path):
    chat = [{"role": "user", "content": "Well?"}]
    values = [{"prompt": "Well?", "answer": "yes", "tags": ["x"]}, {"prompt": chat, "answer": "no"}]
    return Rows(str(write_rows(tmp_path / "rows.jsonl", values)), "train_data")


def score(row, *entries, weights=None, ids=IDS, prompt_end="", **settings):
    config = LongStrawConfig(reward_weights=weights, **settings)
    with closing(Scorer(load_rewards(entries, config), config)) as scorer:
        return scorer.start(row, ids, TOKENIZER, prompt_end)()


def test_functions_are_called_as_trl_calls_them(rows):
    calls = []

    def spy(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        calls.append((prompts, completions, completion_ids, columns))
        log_metric("seen", trainer_state.global_step + 2)
        log_extra("note", ["first", "second"])
        return [0, 1]

    scores = [score(row, spy) for row in rows]
    assert calls[0] == (["Well?"] * 2, ["yes", "no"], IDS, {"answer": ["yes"] * 2, "tags": [["x"]] * 2})
    replies = [[{"role": "assistant", "content": text}] for text in ("yes", "no")]
    assert calls[1] == ([rows[1].prompt] * 2, replies, IDS, {"answer": ["no"] * 2, "tags": [None] * 2})
    assert (scores[0].logged_metrics, scores[0].logged_columns) == ([("seen", 2)], {"note": ["first", "second"]})


def test_weights_none_arrays_and_functions_that_take_only_some_arguments(rows):
    def partly(completions, offset=0):
        return [None, offset + len(completions[1])]

    entries = ("contains", partial(partly, offset=1), lambda **_: np.array([1, 2]), lambda **_: torch.ones(2))
    scores = score(rows[0], *entries, weights=[2, 10, 0.5, -1])
    assert list(scores.by_function) == ["contains", "partly", "<lambda>", "<lambda>_2"]
    assert scores.totals == [1.5, 30]
    assert score(rows[0], partly).totals == [None, 2]


def test_a_function_cannot_change_what_is_trained_on_or_what_others_see(rows):
    def vandal(completion_ids, tags, **_):
        completion_ids[0].clear()
        tags[0].clear()
        return [0, 0]

    assert score(rows[0], vandal, lambda completion_ids, tags: [len(completion_ids[0]), len(tags[0])]).totals == [4, 1]


def test_async_rewards_run_together_even_inside_a_running_loop(rows):
    meeting = asyncio.Barrier(2)

    async def judge(**_):
        await asyncio.wait_for(meeting.wait(), 10)
        return [1, 2]

    async def notebook_cell():
        return score(rows[0], judge, judge, "contains")

    assert asyncio.run(notebook_cell()).totals == [3, 4]


def raises(**_):
    return {}["key"]


async def is_cancelled(**_):
    raise asyncio.CancelledError


async def raises_later(**_):
    raise TimeoutError("judge")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: [0, float("nan")], "nan"),
        (lambda **_: [float("-inf"), 0], "-inf"),
        (lambda **_: ["1", 0], "finite number"),
        (lambda **_: [1], "each of the 2"),
        (lambda **_: 1.0, "must return a list"),
        (lambda **_: sys.exit(0), "SystemExit"),
        (raises, r"KeyError: 'key' \(test_scoring.py, line \d+\)"),
        (is_cancelled, "CancelledError"),
        (raises_later, "TimeoutError: judge"),
    ],
)
def test_a_failure_names_the_function_and_the_row(rows, function, message):
    with pytest.raises(UserError, match=message) as caught:
        score(rows[1], function)
    assert function.__name__ in str(caught.value) and "rows.jsonl, line 2" in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "values", "message"),
    [
        (lambda completions, solution: [], {"answer": 1}, "needs 'solution', which is not a column"),
        ("choice", {"label": "A"}, "needs 'answer'"),
        ("usual", {"label": "A"}, "No reward is set.*no 'answer' column"),
        (lambda **_: [], {"prompts": []}, "column 'prompts'"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused_beforehand(tmp_path, entry, values, message):
    rows = Rows(str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "p", **values}])), "train_data")
    with pytest.raises(UserError, match=message):
        require_columns(load_rewards([entry]), rows)


def test_answers_that_can_never_score_are_counted(rows):
    check = AnswerCheck(load_rewards(["choice", "contains"]))
    for row in rows:
        check(row)
    with pytest.raises(BadRow, match="'answer' must be text"):
        check(Rows([{"prompt": "p", "answer": {}}], "train_data")[0])
    (warning,) = check.warnings(len(rows))
    assert "choice can never score 2 of 2 rows" in warning


def test_a_file_is_run_once_can_import_its_neighbours_and_replaces_no_module(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "reward_helper.py").write_text("RUNS = []")
    (tmp_path / "json.py").write_text(
        "from reward_helper import RUNS\nRUNS.append(1)\ndef runs(**_): return [len(RUNS)] * 2\nagain = runs"
    )
    assert score(rows[0], "json.py:runs", "./json.py:again").totals == [2, 2]
    assert hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("contain", "Did you mean 'contains'"),
        ("missing.py:f", "does not exist"),
        ("broken.py:f", "Cannot import.*ModuleNotFoundError"),
        ("fine.py:rewrd", "no function 'rewrd'. Did you mean 'reward'"),
        ("fine.py", "file.py:function"),
        ("<python>:f", "passed to that run as a Python function"),
        (3, "must be a function"),
    ],
)
def test_a_reward_that_cannot_be_loaded_is_named(tmp_path, monkeypatch, entry, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken.py").write_text("import no_such_package")
    (tmp_path / "fine.py").write_text("def reward(**_): ...")
    with pytest.raises(UserError, match=message):
        load_rewards([entry])


def test_a_module_and_verls_convention(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "verl_style.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': (solution_str == ground_truth) + extra_info['bonus'], 'source': data_source}\n"
        "async def later(solution_str, ground_truth):\n"
        "    return len(solution_str), 'why'\n"
    )
    values = {"prompt": "p", "data_source": "own", "reward_model": {"ground_truth": "no"}, "extra_info": {"bonus": 2}}
    scores = score(Rows([values], "train_data")[0], "verl_style:compute_score", "verl_style.py", "verl_style:later")
    assert list(scores.by_function.values()) == [[2, 3], [2, 3], [3, 2]]
    assert scores.logged_columns == {"source": ["own"] * 2}


def test_an_async_reward_has_a_time_limit(rows):
    async def slow(**_):
        await asyncio.sleep(60)

    with pytest.raises(UserError, match=r"slow took over 0.05 s on .*line 1"):
        score(rows[0], slow, reward_timeout=0.05)


@pytest.mark.parametrize(("in_thread", "has_signal"), [(False, True), (True, True), (False, False)])
def test_a_plain_reward_that_never_returns_is_stopped_even_if_it_catches_errors(
    rows, monkeypatch, in_thread, has_signal
):
    if not has_signal:
        monkeypatch.setattr("longstraw.rewards.time_limit._SIGNAL", None)
    is_over = threading.Event()

    def stuck(**_):
        while not is_over.is_set():
            with suppress(Exception):
                is_over.wait(60)

    run = partial(score, rows[0], stuck, reward_timeout=0.05)
    with ThreadPoolExecutor() as pool, pytest.raises(UserError, match=r"stuck took over 0.05 s on .*line 1"):
        pool.submit(run).result() if in_thread else run()
    is_over.set()


def test_a_verl_function_gets_the_prompt_under_the_name_that_it_asks_for(rows):
    seen = []

    def as_text(solution_str, ground_truth, prompt_str):
        return seen.append(prompt_str) or 0

    def as_given(solution_str, ground_truth, prompts):
        return seen.append(prompts) or 0

    def batched(solution_strs, ground_truths, prompt_strs):
        return seen.append(prompt_strs) or [0]

    require_columns(load_rewards([as_text, as_given, batched], None), rows)
    score(rows[1], as_text, as_given, batched, ids=IDS[:1])
    assert seen == ["Well?", [{"role": "user", "content": "Well?"}], ["Well?"]]


def test_a_missing_argument_is_refused_with_the_names_that_its_convention_has(rows):
    def compute_score(solution_str, ground_truth, page): ...

    with pytest.raises(UserError, match=r"needs 'page'.* is given data_source, solution_str, ground_truth, .*tags"):
        require_columns(load_rewards([compute_score], None), rows)


@pytest.mark.parametrize(
    ("text", "opens_thought", "setting", "scores"),
    [
        ("<think>yes?</think> no", False, "builtin", [0, 22, 1]),
        ("<think>no?</think> yes", False, "all", [1, 3, 1]),
        ("<think>yes?</think> no", False, "none", [1, 22, 1]),
        ("<think>yes", False, "builtin", [0, 10, 0]),
        ("yes", True, "builtin", [0, 3, 0]),
        ("hm</think>yes", True, "builtin", [1, 13, 1]),
    ],
)
def test_thinking_is_left_out(rows, text, opens_thought, setting, scores):
    ids = [[*TOKENIZER(text, add_special_tokens=False).input_ids, EOS]]
    entries = ("contains", lambda completions: [len(completions[0])], "format")
    found = score(rows[0], *entries, ids=ids, prompt_end="<think>\n" * opens_thought, strip_thinking=setting)
    assert [values[0] for values in found.by_function.values()] == scores


def test_a_format_pattern_must_match_the_whole_response(rows):
    assert score(rows[0], "format", format_pattern="ye|no").totals == [0, 1]


def test_rewards_are_tried_on_right_wrong_and_empty_responses(rows):
    scorer = Scorer(load_rewards(["contains", lambda completions: [1] * len(completions)]), LongStrawConfig())
    good, blind = try_rewards(scorer, iter(rows), 4, lambda text: [1]).values()
    assert (good.right, good.wrong, good.empty, good.tells_apart, blind.tells_apart) == (1, 0, 0, True, False)


def tried(record, function):
    scorer = Scorer(load_rewards([function]), LongStrawConfig())
    (trial,) = try_rewards(scorer, iter(Rows([{"prompt": "p", **record}], "train_data")), 2, lambda _: [1]).values()
    return trial


def test_a_trial_finds_the_answers_column_and_the_form_that_a_reward_wants():
    def boxed(completions, solution):
        return [f"\\boxed{{{one}}}" in text for text, one in zip(completions, solution, strict=True)]

    assert tried({"Solution": "4"}, boxed) == Trial(1, 0, 0)
    assert tried({"answer": "so\n#### 4"}, lambda completions: ["####" in text for text in completions]).is_blind


def test_a_reward_is_tried_on_rows_that_have_no_answer():
    assert not tried({}, lambda completions: list(map(len, completions))).is_blind
    with pytest.raises(UserError, match="KeyError"):
        tried({}, raises)


def test_verls_other_signatures_get_the_number_of_a_worked_solution():
    def compute_score(**given):
        return given["ground_truth"] == "2125"

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": len(text) + int(truth)} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    (row,) = Rows([{"question": "Q", "answer": "so\n#### 2,125"}], "train_data")
    assert list(score(row, compute_score, batch).by_function.values()) == [[1, 1], [2128, 2127]]
    (warning,) = missing_truth(load_rewards([batch]), Rows([{"prompt": "p", "gold": 1}], "train_data"))
    assert "batch gets None as its ground_truth" in warning


def test_format_sees_marks_that_are_special_tokens(rows):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    ids = [[*tokenizer("<think>no</think>yes", add_special_tokens=False).input_ids, EOS]]
    assert Scorer(load_rewards(["format", "exact_match"]), LongStrawConfig()).start(
        rows[0], ids, tokenizer
    )().totals == [2]
