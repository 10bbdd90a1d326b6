"""Dynamic sampling, several steps on one batch, mixtures, curricula and streams. All of them resume exactly."""

from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

from longstraw import LongStrawConfig, LongStrawTrainer, check_run, evaluate_run
from longstraw.cli.main import main
from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.config.files import read_settings
from longstraw.data.batches import Batches
from longstraw.data.examples import Examples
from longstraw.data.feeds.mixture import Mixture
from longstraw.data.rows import Rows
from longstraw.data.tables.find import SeveralSets
from longstraw.data.timetable import Timetable
from longstraw.errors import UserError
from tests import episodes
from tests.runs import outcome
from tests.servers import JsonServer, chat_reply
from tests.tiny import read_rows, relative_error, tiny_tokenizer, varied, write_rows


def numbered(name, rows, words=lambda i: 1):
    return [{"prompt": f"{name}{i} {'word ' * words(i)}", "answer": "x", "number": i} for i in range(rows)]


def flat_on_odd_rows(number, completion_ids, prompts, log_extra):
    log_extra("prompt", prompts)
    return [0.5 if number[0] % 2 else sum(ids) % 11 + index / 10 for index, ids in enumerate(completion_ids)]


def prompts_by_step(folder):
    steps = {}
    for line in read_rows(Path(folder) / "samples.jsonl")[::4]:
        steps.setdefault(line["step"], []).append(line["extra"]["prompt"].split()[0])
    return list(steps.values())


@pytest.fixture
def run(settings_for_tiny):
    def train(data, reward=flat_on_odd_rows, **changes):
        config = LongStrawConfig(**{**settings_for_tiny, "shuffle_dataset": False, **changes})
        return LongStrawTrainer(config, reward).train(data).output_dir

    return train


def test_a_flat_group_is_replaced_by_the_next_prompt_and_leaves_no_trace_in_the_gradient(
    run, step_gradients, model_folder
):
    """All rows share a document, whose sweep must wait for the kept ones even if the last is dropped."""
    rows = [{**row, "prompt": "A long shared document. " * 12 + row["prompt"]} for row in numbered("r", 8)]
    settings = {"prompts_per_step": 2, "num_steps": 1, "max_grad_norm": 0}
    folder = run(rows, filter_groups="reward", **settings)
    samples = read_rows(folder / "samples.jsonl")
    assert [line["row"] for line in samples] == [0] * 4 + [2] * 4
    (metrics,) = read_rows(folder / "metrics.jsonl")
    assert (metrics["filter/replaced_groups"], metrics["filter/unreplaced_groups"]) == (1, 0)
    assert metrics["filter/reward"] == pytest.approx((2 * metrics["reward"] + 0.5) / 3)

    supplied = []
    for row in (0, 2):
        own = [line for line in samples if line["row"] == row]
        responses = {
            "completions": [line["completion_ids"] for line in own],
            "rewards": [line["reward"] for line in own],
        }
        supplied.append({"prompt": rows[row]["prompt"], **responses})
    run(supplied, None, **settings)
    assert relative_error(*step_gradients) < 1e-4


def test_after_max_filtered_groups_a_step_trains_on_what_it_has(run):
    folder = run(numbered("r", 12), filter_groups="reward", max_filtered_groups=1, prompts_per_step=4)
    assert prompts_by_step(folder) == [["r0", "r4", "r2", "r3"], ["r9", "r6", "r7", "r8"]]
    assert [line["filter/unreplaced_groups"] for line in read_rows(folder / "metrics.jsonl")] == [1, 2]


def test_a_row_that_comes_twice_in_a_batch_gets_other_responses(run):
    folder = run(numbered("r", 2), filter_groups="reward", prompts_per_step=2, num_steps=1)
    ids = [line["completion_ids"] for line in read_rows(folder / "samples.jsonl")]
    assert prompts_by_step(folder) == [["r0", "r0"]]
    assert ids[:4] != ids[4:]


def test_the_filter_may_be_on_one_reward_or_on_a_key_of_a_verl_reward(run):
    turns = count()

    def compute_score(solution_str, extra_info):
        turn = next(turns)
        return {"score": turn % 4, "acc": bool(extra_info["number"] % 2 or turn % 2), "pred": "text"}

    rows = [{**row, "extra_info": {"number": row["number"]}} for row in numbered("r", 6)]
    folder = run(rows, compute_score, filter_groups="acc")
    assert [line["row"] for line in read_rows(folder / "samples.jsonl")][::4] == [0, 2]
    assert [line["rewards/compute_score/acc/mean"] for line in read_rows(folder / "metrics.jsonl")] == [0.5, 0.5]
    assert prompts_by_step(run(rows, [varied, flat_on_odd_rows], filter_groups="flat_on_odd_rows")) == [["r0"], ["r2"]]
    with pytest.raises(UserError, match=r"filter_groups is 'ac', which is no reward.*Did you mean 'acc'"):
        run(rows, compute_score, filter_groups="ac")
    with pytest.raises(UserError, match="Give one of reward, contains"):
        check_run(train_data=rows, reward="contains", filter_groups="acc")


def test_data_sets_are_mixed_by_weight_and_each_has_its_own_epochs(run, tmp_path):
    sets = [write_rows(tmp_path / "a.jsonl", numbered("a", 4)), Dataset.from_list(numbered("b", 9))]
    folder = run(sets, data_weights=[3, 1], prompts_per_step=4)
    assert prompts_by_step(folder) == [["a0", "a1", "b0", "a2"], ["a3", "a0", "b1", "a1"]]
    assert list(map(len, prompts_by_step(run(sets, prompts_per_step=4, num_steps=None)))) == [4, 4, 4, 1]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=3).filter(any), st.integers(0, 99), st.data())
def test_a_mixture_keeps_its_shares_and_goes_on_from_any_position(weights, seed, data):
    config = LongStrawConfig(data_weights=weights, seed=seed, max_context_length=64, max_completion_length=4)
    rows = Rows(SeveralSets(numbered(name, 3 + i) for i, name in enumerate("abc"[: len(weights)])), "train_data")
    examples = Examples(rows, tiny_tokenizer(), config, lambda done: None)
    whole, first, second = (Mixture(Timetable(config, len(examples)), examples) for _ in range(3))
    wanted = [example.row.prompt for example in whole.take(1, 4 * sum(weights))]
    assert Counter(prompt[0] for prompt in wanted) == Counter(dict(zip("abc", (4 * w for w in weights), strict=False)))
    for name in "abc":  # no row comes twice before all of its data set have come
        assert not (seen := Counter(p for p in wanted if p[0] == name)) or max(seen.values()) - min(seen.values()) <= 1

    cut = data.draw(st.integers(0, len(wanted)))
    taken = first.take(1, cut)
    second.seek(first.position)
    assert [example.row.prompt for example in taken + second.take(1, len(wanted) - cut)] == wanted


def test_length_schedule_admits_longer_prompts_after_so_many_steps(run, capsys):
    rows = numbered("r", 6, words=lambda i: [1, 8, 1, 8, 1, 30][i])
    folder = run(rows, length_schedule={0: 20, 2: 60}, prompts_per_step=2, num_steps=4)
    assert prompts_by_step(folder) == [["r0", "r2"], ["r4", "r0"], ["r0", "r1"], ["r2", "r3"]]
    assert "1 of 6 prompts are past length_schedule's 60 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (numbered("r", 2), {"length_schedule": {0: 3, 5: 100}}, "no row to train on of up to 3 tokens"),
        (numbered("r", 2), {"data_weights": [1, 2]}, "1 data sets, and data_weights 2"),
        ([numbered("a", 2), numbered("b", 2)], {"data_weights": [0, 0]}, "Every one of data_weights is 0"),
        ([numbered("a", 2), iter(numbered("b", 2))], {}, "takes a stream, as all of its train_data"),
        (lambda: numbered("r", 2), {"num_steps": None}, "a stream, whose length is unknown"),
        (lambda: numbered("r", 2), {"eval_fraction": 0.5}, "Leave eval_fraction unset"),
        (list, {}, "holds no rows"),
        (lambda: (1 / 0 for _ in "a"), {}, "failed as it was read: ZeroDivisionError"),
        (numbered("r", 2), {"max_filtered_groups": 3}, "Give filter_groups"),
        (numbered("r", 2), {"max_staleness": 1}, "Give vllm_server_base_url"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_the_run(run, data, settings, message):
    with pytest.raises(UserError, match=message):
        run(data, **settings)
    assert not Path("runs").exists()


def endless():
    row = {}  # the same dict, filled again and again
    for i in count():
        row.update(prompt=f"s{i} {'word ' * (i % 5)}", answer="x", number=i)
        yield row


RECIPES = {
    "all on files": lambda: (
        [numbered("a", 5, lambda i: 1 + 3 * i), numbered("b", 7)],
        {"data_weights": [2, 1], "length_schedule": {0: 50, 3: 200}, "shuffle_dataset": True, "beta": 0.1},
    ),
    "generator function": lambda: (endless, {"length_schedule": {0: 20}}),
    "generator": lambda: (endless(), {"num_iterations": 2}),
    "iterable": lambda: (Dataset.from_list(numbered("r", 18)).to_iterable_dataset().shuffle(1, buffer_size=4), {}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_exactly_in_a_batch_and_between_two(run, recipe, capsys):
    def train(output_dir, reward=flat_on_odd_rows, **changes):
        data, settings = RECIPES[recipe]()
        settings |= {"filter_groups": "reward", "steps_per_generation": 2, "prompts_per_step": 2, "num_steps": 7}
        return run(
            data, reward, output_dir=output_dir, resume=True, **{**settings, "max_completion_length": 4, **changes}
        )

    train("whole")
    assert ("cannot be replayed" in capsys.readouterr().err) == (recipe == "generator")
    for steps in (4, 5, 7):
        train("parts", num_steps=steps)
    found, wanted = outcome("parts"), outcome("whole")
    for metrics in (*found["metrics"], *wanted["metrics"]):
        del metrics["epoch"]  # that of a stream is the share of num_steps
    assert found == wanted
    assert sum(line["filter/replaced_groups"] for line in wanted["metrics"]) > 4


def test_a_step_that_fails_between_rounds_scores_nothing_twice(run):
    def failing_once(number, completion_ids, prompts, log_extra):
        if number[0] == 4 and not Path("mended").exists():
            raise RuntimeError("down")
        with Path("calls").open("a") as file:
            file.write(str(number[0]))
        return flat_on_odd_rows(number, completion_ids, prompts, log_extra)

    settings = {"filter_groups": "reward", "prompts_per_step": 3, "num_steps": 1, "resume": True, "output_dir": "run"}
    rows = numbered("r", 9)
    with pytest.raises(UserError, match="down"):
        run(rows, failing_once, **settings)
    Path("mended").touch()
    assert prompts_by_step(run(rows, failing_once, **settings)) == [["r0", "r4", "r2"]]
    assert Path("calls").read_text() == "01234"


def test_a_stream_that_cannot_be_replayed_says_so_and_goes_on_with_new_rows(run, capsys):
    numbers = count()

    def queue():
        for i in numbers:
            yield {"prompt": f"q{i} says", "answer": "x", "number": 0}

    settings = {"output_dir": "run", "resume": True, "num_iterations": 2, "prompts_per_step": 9}
    run(queue, num_steps=3, **settings)
    assert "so it cannot be replayed" in capsys.readouterr().err
    first = next(numbers) + 1
    run(queue, num_steps=4, **settings)
    assert "has other rows than before" in capsys.readouterr().err
    assert prompts_by_step("run") == [[f"q{i}" for i in range(start, start + 9)] for start in (0, 9, first)]


def test_a_batch_that_was_under_way_is_never_paired_with_other_rows(run):
    """The batch begins at the end of a window of the stream."""
    settings = {"output_dir": "run", "resume": True, "prompts_per_step": 8, "steps_per_generation": 2}
    settings |= {"max_completion_length": 2}
    run(lambda: numbered("r", 32), num_steps=3, **settings)
    with pytest.raises(UserError, match="the batch that was under way has other rows"):
        run(lambda: numbered("r", 30) + numbered("other", 2), num_steps=4, **settings)


def test_a_mended_reward_replaces_no_group_of_a_batch_that_is_under_way(run):
    def reward(completion_ids):
        return varied(completion_ids)

    settings = {"output_dir": "run", "resume": True, "filter_groups": "reward", "steps_per_generation": 2}
    run(numbered("r", 6), reward, num_steps=1, **settings)

    def reward(completion_ids):
        return [0.0] * len(completion_ids)

    run(numbered("r", 6), reward, num_steps=2, **settings)
    assert [(line["row"], line["reward"]) for line in read_rows(Path("run/samples.jsonl"))[4:]] == [(1, 0)] * 4


def test_a_group_that_the_filtered_reward_does_not_apply_to_is_judged_by_its_total(run):
    def only_on_row_0(number):
        return [None if each else 1.0 for each in number]

    folder = run(numbered("r", 6), [only_on_row_0, flat_on_odd_rows], filter_groups="only_on_row_0")
    assert prompts_by_step(folder) == [["r2"], ["r4"]]


def test_episodes_are_filtered_and_take_several_steps_on_a_batch_and_resume():
    episodes.save_calling_model(Path("model"))
    rows = [{**episodes.ROWS[0], "number": i} for i in range(6)]
    settings = {**episodes.SETTINGS, "model_name": "model", "filter_groups": "reward", "steps_per_generation": 2}

    def train(output_dir, steps):
        own = {"output_dir": output_dir, "num_steps": steps, "resume": True, "max_tool_calling_iterations": 2}
        config = LongStrawConfig(**settings | own)
        LongStrawTrainer(config, flat_on_odd_rows, tools=[episodes.add, episodes.shout]).train(rows)

    for output_dir, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        train(output_dir, steps)
    parts, whole = outcome("parts"), outcome("whole")
    assert parts["samples.jsonl"] == whole["samples.jsonl"]
    # Which calls decode together depends on the tools' timing, and that rounds the old log-probabilities.
    assert parts["metrics"] == [pytest.approx(line, rel=1e-5, abs=1e-6) for line in whole["metrics"]]
    resumed, wanted = (load(each["final/adapter_model.safetensors"]) for each in (parts, whole))
    assert max(relative_error(resumed[name], wanted[name]) for name in wanted) < 1e-3
    assert [line["row"] for line in read_rows(Path("whole/samples.jsonl"))][::4] == [0, 2]
    _, second = read_rows(Path("whole/metrics.jsonl"))
    assert second["sampling/sampling_logp_difference/max"] < 1e-3  # its old policy is the one that sampled
    assert second["loss"] != pytest.approx(0, abs=1e-4)


def test_no_rows_are_prefetched_for_steps_that_take_none():
    config = LongStrawConfig(num_workers=2, num_iterations=3, num_steps=30, max_context_length=1024)
    examples = Examples(Rows(numbered("r", 4), "train_data"), tiny_tokenizer(), config, lambda done: None)
    with closing(Batches(config, examples)) as batches:
        taken = [batches.take(step)[0].row.index for step in range(1, 13, 3)]
        assert (sorted(taken), list(batches._prefetched)) == ([0, 1, 2, 3], [13, 16])


def test_a_stream_that_has_changed_is_refused_and_one_that_ends_stops_with_a_checkpoint(run):
    run(lambda: numbered("r", 30), output_dir="run", prompts_per_step=9)
    for rows in (numbered("other", 30), numbered("r", 17) + numbered("other", 13)):
        with pytest.raises(UserError, match="train_data is not the stream that it was"):
            run(lambda rows=rows: rows, output_dir="run", prompts_per_step=9, resume=True, num_steps=3)

    with pytest.raises(UserError, match="has ended before step 3"):
        run(iter(numbered("r", 2)), output_dir="short", num_steps=3)
    run(iter(numbered("r", 3)), output_dir="short", num_steps=3, resume=True)
    assert prompts_by_step("short") == [["r0"], ["r1"], ["r2"]]


def test_a_bad_row_of_a_stream_is_named_or_skipped(run, capsys):
    rows = [*numbered("r", 16), *[{"text": 5}] * 20, *numbered("s", 4)]
    with pytest.raises(UserError, match="train_data, row 17"):
        run(lambda: rows, prompts_per_step=9, output_dir="run")
    run(lambda: rows, prompts_per_step=9, output_dir="run", resume=True, bad_rows="skip")
    assert prompts_by_step("run")[1][-3:] == ["r15", "s0", "s1"]
    assert capsys.readouterr().err.count("bad rows of") == 1


def test_a_stream_may_begin_with_rows_that_are_too_long_and_later_lack_a_column(run):
    def reward(number, topic):
        assert topic == [None] * 4
        return list(range(4))

    long = [{**row, "topic": "any"} for row in numbered("r", 16, words=lambda i: 50)]
    folder = run(lambda: long + numbered("s", 2), reward, overlong="skip", max_context_length=64)
    assert [line["row"] for line in read_rows(folder / "samples.jsonl")][::4] == [16, 17]


@pytest.mark.parametrize(
    ("command", "arguments", "wanted"),
    [
        ("train", "--train_data a b --data_weights 2 1", ["a", "b"]),
        ("train", "--train_data a job.yaml", "a"),
        ("train", "--train_data a job.json", "a"),
        ("train", "--train_data a row.json", ["a", "row.json"]),
        ("train", "job.yaml --train_data a --train_data b", "b"),
        ("eval", "--train_data a RUN job.yaml", "a"),
        ("eval", "RUN --train_data a b", ["a", "b"]),
    ],
)
def test_train_data_takes_a_list_and_still_lets_other_arguments_follow(command, arguments, wanted):
    Path("job.yaml").write_text("seed: 7")
    Path("job.json").write_text('{"seed": 7}')
    Path("row.json").write_text('{"prompt": "p", "seed": 7}')
    parsed = SettingsParser(command, "", takes_model=command == "eval").parse(arguments.split())
    config = settings_from(parsed)
    assert (config.train_data, config.seed) == (wanted, 7 * ("job." in arguments))


def test_eval_writes_the_rows_whose_pass_rate_is_in_a_range(model_folder, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/doc.txt").write_text("A file.")
    rows = [
        {"Input": "One.", "Instructions": ["0 a", "2 b", "4 c", "1 d"], "Outputs": ["a", "b", "c", "d"]},
        {"context_file": "doc.txt", "question": "2 e", "answer": "e"},
        {"context": "Three.", "question": "3 f", "answer": "f"},
    ]

    def passing(question):  # as many of the 4 responses as the question says
        return [float(index < int(text[0])) for index, text in enumerate(question)]

    data = write_rows(tmp_path / "data/rows.jsonl", rows)
    settings = {"eval_responses": 4, "max_completion_length": 2, "pass_rate_range": [0.25, 0.5], "check_reward": False}
    evaluation = evaluate_run(model_folder, eval_data=data, reward_funcs=[passing], **settings)
    (result,) = evaluation.results
    assert "3 rows of rows.jsonl have a pass rate in the range" in str(evaluation)
    every, written = list(Rows(str(data), "eval_data")), Rows(result["rows_file"], "train_data")
    assert [(row.prompt, row.answer) for row in written] == [(every[i].prompt, every[i].answer) for i in (1, 3, 4)]
    assert main(["eval", str(model_folder), "--eval_data", str(data), "--pass_rate_range", "0.9", "0.1"]) == 2
    assert "the lower rate first" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["dapo", "qwenlong-l1"])
def test_a_published_recipe_runs_with_a_tiny_model_and_small_counts(name, settings_for_tiny, monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[2])
    recipe = read_settings(Path(f"examples/recipes/{name}.yaml"))
    small = {"prompts_per_step": 1, "steps_per_generation": 2, "max_filtered_groups": 1, "max_context_length": 512}
    with JsonServer(lambda route, body: chat_reply(str(len(str(body)) % 2))) as judge:
        judging = {"judge_base_url": judge.url, "judge_model": "any"} if "judge" in recipe["reward"] else {}
        config = LongStrawConfig(**recipe | settings_for_tiny | small | judging, output_dir=tmp_path / "run")
        metrics = read_rows(LongStrawTrainer(config).train().output_dir / "metrics.jsonl")
    assert len(metrics) == 2
    assert f"rewards/{recipe['filter_groups']}/mean" in metrics[0]
