"""`tools`, `environment_factory` and `rollout_func`, beside TRL and with tools that go wrong."""

import sqlite3
import threading
import time
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from longstraw import LongStrawConfig, UserError, check_run, evaluate_run, generate, plan_run, write_report
from longstraw.agents.live import LiveEpisode
from longstraw.agents.runner import EpisodeRunner
from longstraw.cli.main import main
from longstraw.data.conversation.live import LiveChat
from tests.chat import TIDE, call, calls, chat_tokenizer, tool
from tests.episodes import (
    MALFORMED,
    ROWS,
    SETTINGS,
    Run,
    adapted,
    add,
    by_length,
    save_calling_model,
    shout,
    tokenizer_of,
)
from tests.tiny import read_rows, relative_error, write_rows

AS_IN_TRL = {"learning_rate": 0.03, "adam_epsilon": 0.01, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
NOT_COMPARED = {"step", "epoch", "grad_norm", "step_time", "num_tokens"}


class Counter:
    def reset(self, answer, **_):
        self.total = 0
        self._database = sqlite3.connect(":memory:")  # it works only in the thread that opened it
        return f" Reach {answer}."

    def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        self.total += self._database.execute("select ? + ?", (a, b)).fetchone()[0]
        return self.total

    def get_reward(self):
        return self.total / 10


def of_conversation(prompts, completions, environments=None, **_):
    totals = [environment.total for environment in environments] if environments else [0] * len(prompts)
    counts = [sum(message["role"] == "tool" for message in completion) for completion in completions]
    return [
        count + total % 3 + len(prompt[-1]["content"])
        for count, total, prompt in zip(counts, totals, prompts, strict=True)
    ]


def results_of(run):
    return [message["content"] for sample in run.samples for message in sample["messages"] if message["role"] == "tool"]


def adding(function):
    """Return a tool that is described like `add`."""
    function.__name__, function.__doc__, function.__annotations__ = "add", add.__doc__, add.__annotations__
    return function


@pytest.mark.default_cases("environment", "sequence level with KL", "qwen3, with a limit", "entropy and masks")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param({}, id="tools"),
        pytest.param({"environment_factory": Counter, "tools": [shout], "loss_type": "grpo"}, id="environment"),
        pytest.param(
            {
                "importance_sampling_level": "sequence",
                "epsilon": 0.05,
                "beta": 0.3,
                "num_iterations": 2,
                "replay_tokens": 100,
            },
            id="sequence level with KL",
        ),
        pytest.param(
            {"template": "qwen3", "max_tool_calling_iterations": 1, "num_iterations": 2}, id="qwen3, with a limit"
        ),
        pytest.param(
            {
                "entropy_coef": 0.5,
                "top_entropy_quantile": 0.5,
                "off_policy_mask_threshold": 0.01,
                "num_iterations": 2,
                "replay_tokens": 100,
            },
            id="entropy and masks",
        ),
        pytest.param({"loss_type": "vespo", "num_iterations": 2}, id="vespo"),
        pytest.param({"scale_rewards": "batch", "beta": 0.3}, id="batch scaling with KL"),
        pytest.param({"family": "qwen3_5_text", "replay_tokens": 100}, id="hybrid"),
    ],
)
def test_trls_loop_gets_the_same_ids_masks_and_gradient_from_the_same_draws(
    case, step_gradients, monkeypatch, tmp_path
):
    case = {"tools": [add, shout], "family": "llama", "template": "qwen2_5", **case}
    folder = save_calling_model(tmp_path / "model", case.pop("family"), case.pop("template"))
    harness = {name: case.pop(name) for name in ("tools", "environment_factory") if name in case}
    ours_only = {name: case.pop(name) for name in ("replay_tokens",) if name in case}
    turns, answer = {}, LiveEpisode.answer

    def record(episode, request, response):
        turns.setdefault((episode.example.row.index, episode.index), []).append((request.prompt.tolist(), response.ids))
        answer(episode, request, response)

    monkeypatch.setattr(LiveEpisode, "answer", record)
    model, rewards = adapted(folder), [by_length, of_conversation]
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    run = Run(
        folder, rewards, ROWS, model, prompts_per_step=2, num_steps=2, **AS_IN_TRL, **harness, **ours_only, **case
    )
    assert max(map(len, turns.values())) > 1 and run.metrics[0]["tools/call_frequency"] > 0.5

    untold = [turns[place] for place in sorted(turns)]

    def our_draws(prompt_ids, *_, **__):
        """It fails unless TRL asks about exactly the ids that our episodes saw."""
        drawn, first = [], 0
        for prompt in prompt_ids:
            first += next(at for at, own in enumerate(untold[first:]) if own and own[0][0] == prompt) + 1
            drawn.append(list(untold[first - 1].pop(0)[1]))
        return drawn, None, None

    arguments = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    arguments |= {"num_generations": 4, "max_completion_length": 300, "shuffle_dataset": False, "max_steps": 2}
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        rewards.copy(),
        GRPOConfig(tmp_path, per_device_train_batch_size=8, **arguments, **AS_IN_TRL, **case),
        Dataset.from_list(ROWS),
        processing_class=tokenizer_of(folder),
        peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        **harness,
    )
    built, generate_all = [], trainer._generate
    trainer._generate = lambda prompts: built.append(generate_all(prompts)) or built[-1]
    trainer._generate_single_turn = our_draws
    trainer.model.load_state_dict(start)
    trainer.train()

    assert not any(untold)
    assert [ids for batch in built for ids in batch[1]] == [sample["completion_ids"] for sample in run.samples]
    assert len(step_gradients) == 4
    for found, wanted in zip(step_gradients[:2], step_gradients[2:], strict=True):
        assert relative_error(found, wanted) < 1e-4
    for found, wanted in zip(run.metrics, trainer.state.log_history, strict=False):
        for name in wanted.keys() - NOT_COMPARED:
            assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-4), name


def test_a_tool_that_raises_exits_or_is_unknown_gives_an_error_and_a_malformed_call_is_text(calling_model):
    def raising(a, b):
        raise SystemExit(3) if a == 1 else KeyError("no such sum")

    run = Run(calling_model, tools=[adding(raising)], num_generations=24)
    wanted = {"It raised SystemExit(3).", "'no such sum'", "Tool shout not found."}
    assert {str({"error": text}) for text in wanted} <= set(results_of(run))
    assert run.metrics[0]["tools/failure_frequency"] == 1 and run.metrics[0]["grad_norm"] > 0
    malformed = [sample["messages"][-1] for sample in run.samples if MALFORMED in sample["completion"]]
    assert malformed and all(MALFORMED in last["content"] and "tool_calls" not in last for last in malformed)


def test_a_tool_that_hangs_gives_an_error(calling_model):
    run_is_over = threading.Event()
    run = Run(calling_model, tools=[adding(lambda a, b: run_is_over.wait()), shout], tool_timeout=0.3)
    run_is_over.set()
    assert str({"error": "It took more than 0.3 seconds."}) in results_of(run) and "HI" in results_of(run)


@pytest.mark.parametrize("most_characters", [None, 20])
def test_megabytes_end_the_episode_or_are_cut_and_either_is_counted(calling_model, most_characters):
    large = adding(lambda a, b: "\ud800<|im_end|>" + "x" * 20_000_000)
    run = Run(calling_model, tools=[large, shout], max_tool_response_length=most_characters, num_generations=8)
    assert max(map(len, results_of(run))) < 100
    assert run.metrics[0]["tools/cut_frequency" if most_characters else "episodes/overflow_ratio"] > 0


def test_a_slow_tool_holds_up_only_its_own_episode_and_changes_no_draw(calling_model):
    others_are_done, first_caller = threading.Event(), threading.Lock()
    ended = []

    class Slow(Counter):
        def add(self, a, b):
            if first_caller.acquire(blocking=False):
                assert others_are_done.wait(60)
            return super().add(a, b)

        add = adding(add)

        def get_reward(self):
            ended.append(time.monotonic())
            if len(ended) == 7:
                others_are_done.set()
            return super().get_reward()

    runs = [Run(calling_model, None, environment_factory=each, num_generations=8) for each in (Slow, Counter)]
    slow, usual = ([(sample["completion_ids"], sample["reward"]) for sample in run.samples] for run in runs)
    assert first_caller.locked() and others_are_done.is_set() and slow == usual


def test_environments_are_chosen_by_row_and_need_no_prompt_or_no_rows(calling_model):
    class Other:
        def reset(self):
            return "Say anything."

        async def get_reward(self):
            return 5

    rows = [
        {"environment": "count", "answer": 3, "context": "Hidden", "question": "Also?"},
        {"environment": "other", "answer": 4},
    ]
    run = Run(calling_model, None, rows, environment_factory={"count": Counter, "other": Other}, prompts_per_step=2)
    assert [sample["messages"][0]["content"] for sample in run.samples] == [" Reach 3."] * 4 + ["Say anything."] * 4
    assert run.samples[-1]["rewards"] == {"Counter": None, "Other": 5}
    assert Run(calling_model, None, None, environment_factory=Other, num_steps=2).metrics[1]["reward"] == 5
    with pytest.raises(UserError, match="its 'environment' is 'count', and must be one of other"):
        Run(calling_model, None, rows, environment_factory={"other": Other})


def test_a_rollout_func_trains_as_the_same_tool_calls_do(calling_model, step_gradients, monkeypatch):
    episodes, original = [], EpisodeRunner.start_scoring
    monkeypatch.setattr(EpisodeRunner, "start_scoring", lambda *given: episodes.extend(given[3]) or original(*given))
    Run(calling_model, model=adapted(calling_model), tools=[add, shout], prompts_per_step=2)
    drawn = episodes.copy()

    def collect(prompts, trainer):
        assert prompts == [row["prompt"] for row in ROWS[:2] for _ in range(trainer.num_generations)]
        assert trainer.processing_class.eos_token and trainer.args.temperature == trainer.temperature == 1
        return {
            "prompt_ids": [each.episode.branches.first_prompt for each in drawn],
            "completion_ids": [each.ids for each in drawn],
            "logprobs": [each.logprobs for each in drawn],
            "env_mask": [each.mask for each in drawn],
            "score": by_length([each.ids for each in drawn]),
        }

    run = Run(
        calling_model, lambda score, **_: score, model=adapted(calling_model), rollout_func=collect, prompts_per_step=2
    )
    assert relative_error(step_gradients[1], step_gradients[0]) < 1e-5
    assert run.metrics[0]["sampling/sampling_logp_difference/max"] < 1e-3 < run.metrics[0]["episodes/turns"] - 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_ids": [[5]]}, "one entry for each of the 4 prompts"),
        ({"completion_ids": [[5, 10**6]] * 4}, "row 1: its completion_ids must be a list of token ids under"),
        ({"env_mask": [[1]] * 4}, "a 0 or a 1 for each of its 2 completion_ids"),
        ({"logprobs": [[0.0, float("nan")]] * 4}, "not all finite"),
        ({"prompt_ids": [[5] * 5000] * 4}, "5,002 tokens in all"),
    ],
)
def test_a_faulty_rollout_is_named(calling_model, changes, message):
    output = {"prompt_ids": [[5]] * 4, "completion_ids": [[6, 7]] * 4, "logprobs": None, **changes}
    with pytest.raises(UserError, match=message):
        Run(calling_model, rollout_func=lambda prompts, trainer: output)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [lambda a: a]}, "The tool <lambda> cannot be described to the model"),
        ({"tools": [add, add]}, "Two tools are called add"),
        ({"tools": "nowhere.py:add"}, "The tools file .* does not exist"),
        ({"tools": "tests.episodes:ad"}, "has nothing called 'ad'. Did you mean 'add'"),
        ({"tools": [add], "agent": add}, "tools and agent are each a way to run episodes"),
        ({"tools": [add], "gradient": "detached"}, "a detached gradient does not work with tools"),
        ({"tools": [add], "rows": [{"prompt": "A string"}]}, "tools need messages"),
        (
            {"tools": [add], "chat_template_kwargs": {"chat_template": "{{ messages[0].content }}"}},
            "does not write tool calls",
        ),
        ({"environment_factory": dict}, "The environment dict needs a method reset"),
        ({"max_tool_calling_iterations": 2}, "no tools are run"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(calling_model, given, message, monkeypatch):
    monkeypatch.setattr("longstraw.train.trainer.load_on_all_ranks", None)
    with pytest.raises(UserError, match=message):
        Run(calling_model, **given)


def test_tools_as_settings_work_with_every_command(calling_model, capsys):
    Path("mine.py").write_text("from tests.episodes import add, by_length, shout\nTOOLS = [add, shout]\n")
    rows = str(
        write_rows(
            Path("rows.jsonl"),
            [{**row, "prompt": [{"role": "user", "content": f"<b>{n}"}]} for n, row in enumerate(ROWS)],
        )
    )
    settings = {**SETTINGS, "model_name": str(calling_model), "train_data": rows, "eval_data": rows}
    settings |= {"tools": "mine.py:TOOLS", "reward": "mine.py:by_length", "output_dir": "run", "eval_responses": 2}
    check = check_run(**settings)
    assert "# Tools" in check.prompt
    assert "Episodes: the tools add, shout" in str(check) and not check.problems
    assert main(["train", *(f"--{name}={value}" for name, value in settings.items())]) == 0

    (result,) = evaluate_run("run", base=False).results
    assert result["reward"] == pytest.approx(read_rows(Path("run/evals.jsonl"))[-1]["reward"])
    assert any(len(line["trained_messages"]) > 1 for line in read_rows(Path("run/generations.jsonl")))
    assert isinstance(generate("run", "Hello"), str)
    page = write_report("run").read_text()
    assert "2. assistant, trained" in page and "&lt;b&gt;0" in page and "<b>0" not in page


def test_the_plan_takes_the_turns_and_the_tools_tokens(calling_model):
    def plan(turns, tool_tokens):
        shape = {"planned_turns": turns, "planned_tool_tokens": tool_tokens, "max_completion_length": 50}
        return plan_run(model_name=str(calling_model), device="H100", max_context_length=1000, **shape)

    assert "episodes of 1,400 tokens in 10 turns (900 from tools)" in str(plan(10, 100))
    seconds = [plan(*shape).step_seconds for shape in ((2, 100), (10, 100), (10, 10_000))]
    assert seconds == sorted(set(seconds))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_nothink", "glm4moe"])
def test_a_call_that_is_cut_off_is_text_and_a_cut_turn_is_closed(template):
    tokenizer = chat_tokenizer(template)
    chat = LiveChat(tokenizer, LongStrawConfig(max_context_length=4096))
    ids = tokenizer(chat.as_written(calls("tide", port="Hull"), {"tools": [TIDE]}), add_special_tokens=False).input_ids
    turns = [chat.parser.turn(ids[:length], "", [TIDE], is_cut_off=True) for length in range(1, len(ids))]
    assert [turn["tool_calls"] for turn in turns if "tool_calls" in turn] == [[call("tide", {"port": "Hull"})]]
    results = [tool("Noon", name="tide")]
    assert chat.after_calls(results, {}, has_ended=False) == tokenizer.decode(ids[-1]) + chat.after_calls(results, {})


def test_a_resumed_run_gives_rewards_the_environment_as_get_reward_left_it(calling_model):
    class Closing(Counter):
        def get_reward(self):
            self.score, self.notes = self.total + 5, [self.total]

    failures = [ZeroDivisionError]

    def reward(environments):
        if failures:
            raise failures.pop()
        return [each.score + each.notes[0] for each in environments]

    settings = {"environment_factory": Closing, "output_dir": "run"}
    with pytest.raises(UserError, match="ZeroDivisionError"):
        Run(calling_model, reward, **settings)
    resumed = Run(calling_model, reward, **settings, resume=True)
    assert resumed.samples == Run(calling_model, reward, environment_factory=Closing).samples
    assert "its tool calls are repeated" in resumed.log
