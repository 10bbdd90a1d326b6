"""Rewards that run concurrently and are retried, the judge, and reward models. Barriers stand in for clocks."""

import asyncio
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from longstraw import LongStrawConfig, LongStrawTrainer, evaluate_run
from longstraw.data.conversation.responses import Response
from longstraw.data.rows import Rows
from longstraw.engine.decode.decoder import Decoder
from longstraw.errors import UserError
from longstraw.rewards.judge import read_verdict
from longstraw.rewards.loading import load_rewards
from longstraw.rewards.scoring import Scorer
from tests.servers import DROP, JsonServer, chat_reply, error
from tests.tiny import read_rows, saved, tiny_config, tiny_tokenizer, write_rows

ROW = {"context": "A long document.", "question": "Who?", "answer": ["Ann", "Anna"], "topic": "names"}


@pytest.fixture(autouse=True)
def _with_short_waits(monkeypatch):
    monkeypatch.setattr("longstraw.web._FIRST_WAIT_SECONDS", 0.002)


def score(rewards, texts, **settings):
    config = LongStrawConfig(**settings)
    with closing(Scorer(load_rewards(rewards, config), config)) as scorer:
        responses = [Response.of_text(text, [0]) for text in texts]
        return scorer.start_responses(Rows([ROW], "train_data")[0], responses)()


class Gauge:
    """Counts the calls that are under way. Each waits until `wanted` have been, at once."""

    def __init__(self, wanted):
        self.now = self.most = 0
        self._wanted = wanted
        self._changed = threading.Condition()

    def visit(self):
        with self._changed:
            self.now += 1
            self.most = max(self.most, self.now)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.most >= self._wanted, 20)
        time.sleep(0.01)
        with self._changed:
            self.now -= 1


@pytest.mark.parametrize(
    ("is_async", "setting", "wanted"), [(False, None, 1), (False, 3, 3), (True, 2, 2), (True, None, 5)]
)
def test_reward_concurrency_is_the_number_of_calls_at_once(is_async, setting, wanted):
    gauge = Gauge(wanted)

    def plain(solution_str):
        assert (threading.current_thread() is threading.main_thread()) == (wanted == 1)
        gauge.visit()
        return len(solution_str)

    async def waiting(solution_str):
        return await asyncio.to_thread(plain, solution_str)

    texts = ["a" * length for length in range(5)]
    assert score([waiting if is_async else plain], texts, reward_concurrency=setting).totals == [0, 1, 2, 3, 4]
    assert gauge.most == wanted


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_failure_or_a_timeout_is_retried_and_only_the_last_try_is_logged(concurrency):
    def flaky(completions, log_metric):
        log_metric("try", len(outcomes))
        outcome = outcomes.pop()
        time.sleep(5 * (outcome == "slow"))
        return [1 / outcome]

    settings = {"reward_concurrency": concurrency, "reward_timeout": 0.2}
    outcomes = [2, "slow", 0]
    scores = score([flaky], ["a"], reward_retries=2, **settings)
    assert (scores.totals, scores.logged_metrics) == ([0.5], [("try", 1), ("rewards/flaky/retries", 2)])
    outcomes = [2, 0, 0]
    with pytest.raises(UserError, match=r"in the last of 2 tries: ZeroDivisionError.*test_at_scale.py, line"):
        score([flaky], ["a"], reward_retries=1, **settings)


def test_the_judge_scores_a_whole_step_at_once_and_outlasts_faults(train, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "s3cr3t")
    gauge, faults = Gauge(64), [error(503, "busy"), DROP, (429, {}, {"Retry-After": 0}), {"choices": []}]

    def handle(route, body):
        if route == "/v1/models":
            return {"data": [{"id": "the-judge"}]}
        gauge.visit()
        try:
            return faults.pop()
        except IndexError:
            return chat_reply(f"[[{len(body['messages'][0]['content']) % 7}]]")

    with JsonServer(handle) as server:
        settings = {"prompts_per_step": 4, "num_generations": 16, "num_steps": 1, "sample_batch_size": 64}
        _, result = train(
            "judge", judge_base_url=server.url, judge_prompt="{response}", strip_thinking="none", **settings
        )
    assert gauge.most == 64
    samples = read_rows(result.output_dir / "samples.jsonl")
    assert [line["reward"] for line in samples] == [len(line["completion"]) % 7 for line in samples]
    assert read_rows(result.output_dir / "metrics.jsonl")[0]["rewards/judge/retries"] == 4 / 64
    assert {(body["model"], key) for _, body, key in server.requests if body} == {("the-judge", "Bearer s3cr3t")}
    assert not [path for path in result.output_dir.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


def test_a_group_is_scored_while_others_are_still_sampled(train, monkeypatch):
    was_called, step, steps_after = threading.Event(), Decoder.step, []

    async def reward(completions):
        was_called.set()
        return [0] * len(completions)

    def noting_step(self):
        steps_after.append(was_called.wait(0.02))
        return step(self)

    monkeypatch.setattr(Decoder, "step", noting_step)
    train(reward, prompts_per_step=4, num_generations=2, num_steps=1, sample_batch_size=8, max_completion_length=40)
    assert steps_after[-1]
    assert not steps_after[0]


def test_evaluation_asks_the_judge_about_several_rows_at_once(model_folder, tmp_path):
    gauge = Gauge(6)
    data = write_rows(tmp_path / "rows.jsonl", [{**ROW, "question": f"Who is {i}?"} for i in range(6)])
    with JsonServer(lambda *_: gauge.visit() or chat_reply("Yes.")) as server:
        judging = {"reward": "judge", "judge_base_url": server.url, "judge_model": "m", "check_reward": False}
        (result,) = evaluate_run(model_folder, eval_data=data, max_completion_length=2, **judging).results
    assert (gauge.most, result["reward"]) == (6, 1)


def test_the_judge_is_shown_the_question_the_answers_and_the_response_but_not_the_document():
    with JsonServer(lambda *_: chat_reply("I cannot say.")) as server:
        judging = {"judge_base_url": f"{server.url}/api/", "judge_model": "m"}
        scores = score(["judge"], ["{answer}"], **judging)
        score(["judge"], ["Bob"], judge_prompt="{topic}: {{{completion}}}", **judging)
    default, own = (body["messages"][0]["content"] for body in server.bodies("/api/chat/completions"))
    assert "<question>Who?</question>\n<reference>Ann or Anna</reference>\n<response>{answer}</response>" in default
    assert "document" not in default
    assert own == "names: {Bob}"
    assert scores.totals == [None]
    assert ("rewards/judge/unreadable", 1) in scores.logged_metrics


@pytest.mark.parametrize(
    ("reply", "responses", "requests", "message"),
    [
        (error(401, "s3cr3t is wrong"), 1, 1, r"answered 401 \(<hidden> is wrong\)"),
        (error(503, "busy"), 1, 6, "in the last of 6 tries.*answered 503"),
        (chat_reply("Perhaps"), 64, 64, "64 replies in a row have no verdict"),
        ((302, {}, {"Location": "/elsewhere"}), 1, 1, "answered 302"),
    ],
)
def test_a_judge_that_will_not_do_stops_the_run(monkeypatch, reply, responses, requests, message):
    monkeypatch.setenv("OPENAI_API_KEY", "s3cr3t")
    with JsonServer(lambda *_: reply) as server, pytest.raises(UserError, match=message):
        score(["judge"], ["a"] * responses, judge_base_url=server.url, judge_model="m")
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"judge_base_url": None}, "needs judge_base_url"),
        ({"judge_prompt": "Is {answer} right?"}, "has no {response}"),
        ({"judge_prompt": "{response} {rubric}"}, "needs 'rubric', which is not a column"),
    ],
)
def test_a_judge_that_is_set_up_wrongly_is_refused_early(train, settings, message):
    with JsonServer(lambda *_: DROP) as server, pytest.raises(UserError, match=message):
        train("judge", **{"judge_base_url": server.url, **settings})
    assert not server.requests


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("It said [[YES]], but it is wrong. [[NO]]", 0),
        ("<think>[[NO]]</think> **Yes**", 1),
        ("Rating: [[ 7.5 ]]", 7.5),
        ("They agree.\r\nVerdict: CORRECT.", 1),
        ("No, they differ.", 0),
        ("0.25", 0.25),
        ("No doubt they agree", None),
        ("That is not correct", None),
        ("<think>So [[YES]] unless", None),
        ("", None),
    ],
)
def test_a_verdict_is_read_or_left_unread(reply, verdict):
    assert read_verdict(reply) == verdict


def test_the_default_judge_takes_no_number_for_a_verdict_and_a_refused_response_has_none():
    replies = [chat_reply("[[NO]] It is [[1998]]"), chat_reply("The answer is: 1998"), error(400, "too long")]
    with JsonServer(lambda *_: replies.pop(0)) as server:
        scores = score(["judge"], list("abc"), judge_base_url=server.url, judge_model="m", reward_concurrency=1)
    assert scores.totals == [0, None, None]


def test_a_row_that_the_judge_could_not_be_asked_about_is_a_bad_row(train, tmp_path):
    rows = write_rows(tmp_path / "some.jsonl", [{"prompt": "a", "answer": "b"}, {"prompt": "c"}])
    with JsonServer(lambda *_: DROP) as server, pytest.raises(UserError, match="line 2"):
        train("judge", judge_base_url=server.url, train_data=rows)


def test_only_the_best_of_some_rewards_may_count():
    def lenient(completions):
        return [0.5, 0.5, None]

    rewards, texts = ["contains", lenient, lambda completions: [-1, -2, -3]], ["Ann", "Bob", "Bob"]
    scores = score(rewards, texts, best_of_rewards=["contains", "lenient"], reward_weights=[2, 1, 1])
    assert (scores.values_of("best_of"), scores.totals) == ([2, 0.5, 0], [1, -1.5, -3])
    with pytest.raises(UserError, match="best_of_rewards has 'judge'"):
        score(rewards, texts, best_of_rewards=["contains", "judge"])


@pytest.mark.parametrize("is_chat", [False, True], ids=["text, by name", "chat, as an object"])
def test_a_sequence_classifier_scores_the_prompt_with_the_response(settings_for_tiny, is_chat):
    torch.manual_seed(0)
    model, tokenizer = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)), tiny_tokenizer()
    rows = [{"prompt": [{"role": "user", "content": "Hi"}] if is_chat else "Hi"}]
    config = LongStrawConfig(**{**settings_for_tiny, "num_steps": 1, "check_reward": True})
    if is_chat:
        trainer = LongStrawTrainer(config, model, reward_processing_classes=tokenizer)
    else:
        trainer = LongStrawTrainer(config.updated({"reward": saved(model, "scorer")}))
    for line in read_rows(trainer.train(rows).output_dir / "samples.jsonl"):
        text = f"<s>[user]Hi\n[assistant]{line['completion']}\n" if is_chat else f"Hi{line['completion']}"
        wanted = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item()
        assert line["rewards"] == {"LlamaForSequenceClassification" if is_chat else "scorer": pytest.approx(wanted)}


def test_a_model_that_gives_no_score_or_cannot_read_the_row_is_refused(train, model_folder):
    with pytest.raises(UserError, match=r"is a LlamaForCausalLM. A reward model must be"):
        train(str(model_folder))
    with pytest.raises(UserError, match="not a Linear"):
        train(torch.nn.Linear(1, 1))
    short = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1, max_position_embeddings=16))
    with pytest.raises(UserError, match="line 1: its prompt has 21 tokens for the reward short, which reads 16"):
        train(saved(short, "short"), check_reward=True)
    assert not Path("runs").exists()
