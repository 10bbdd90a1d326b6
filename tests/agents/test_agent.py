"""`agent`: the endpoint as the `openai` client uses it, the gradient of any history, and agents that go wrong."""

import asyncio
import json
import runpy
import threading
import time
from pathlib import Path

import httpx
import openai
import pytest

from longstraw import LongStrawConfig, UserError
from longstraw.agents.tools import schemas_of
from longstraw.data.rows import Rows
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.episodes.sampler import CallSampler
from tests.episodes import CALLS, Run, adapted, add, gradient_of_calls, save_calling_model, shout, tokenizer_of
from tests.servers import FakeVllm
from tests.tiny import relative_error

EXAMPLES = Path(__file__).parents[2] / "examples/agents"
ROWS = [{"topic": "Tides " * 40}]
HELLO = [{"role": "user", "content": "Hello"}]
WITH_IDS = {"extra_body": {"return_token_ids": True}}


def client_of(episode, kind=openai.OpenAI):
    return kind(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)


def run_once(folder, check, **settings):
    """Run `check(episode, client)` in the first of two episodes, and raise what it raises."""
    outcomes = []

    def agent(episode):
        with client_of(episode) as client:
            if episode.index == 0:
                try:
                    outcomes.append(check(episode, client))
                except BaseException as error:
                    outcomes.append(error)
        return episode.index

    run = Run(folder, None, ROWS, agent=agent, num_generations=2, **settings)
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return run


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "glm_moe_dsa"])
def test_appended_compacted_and_branched_histories_have_the_gradient_of_every_call(family, step_gradients, tmp_path):
    folder, calls = save_calling_model(tmp_path / "model", family), {}

    async def solve(episode, topic):
        async def say(messages):
            reply = await client.chat.completions.create(
                model=episode.model, messages=messages, max_tokens=6, **WITH_IDS
            )
            calls.setdefault(episode.index, []).append((reply.prompt_token_ids, reply.choices[0].token_ids))
            return [*messages, reply.choices[0].message]

        async with client_of(episode, openai.AsyncOpenAI) as client:
            opening = [{"role": "system", "content": topic}]
            history = await say([*await say([*opening, *HELLO]), *HELLO])
            helpers = await asyncio.gather(*(say([*history, {"role": "user", "content": part}]) for part in "ab"))
            summary = " ".join(helper[-1].content for helper in helpers)
            await say([*await say([*opening, {"role": "user", "content": summary}]), *HELLO])
        return episode.index**2

    settings = {"chunk_size": 32, "replay_tokens": 64, "num_generations": 3}
    run = Run(folder, None, ROWS, adapted(folder), agent=solve, **settings)
    wanted = gradient_of_calls(adapted(folder), [calls[index] for index in range(3)], [0, 1, 4])
    assert relative_error(step_gradients[0], wanted) < 1e-4
    (metrics,) = run.metrics
    assert (metrics["episodes/turns"], metrics["episodes/branches"], metrics["rewards/solve/mean"]) == (6, 3, 5 / 3)
    assert [run.samples[0]["messages"][index]["role"] for index in run.samples[0]["trained_messages"]] == [
        "assistant"
    ] * 6


def test_an_agent_has_the_gradient_of_the_calls_that_a_server_answered(calling_model, step_gradients):
    calls = {}

    def solve(episode, prompt):
        with client_of(episode) as client:
            for _ in range(2):
                reply = client.chat.completions.create(model=episode.model, messages=prompt, max_tokens=5, **WITH_IDS)
                calls.setdefault(episode.index, []).append((reply.prompt_token_ids, reply.choices[0].token_ids))
                prompt = [*prompt, reply.choices[0].message, {"role": "user", "content": "Go on"}]
        return episode.index**2

    with FakeVllm(calling_model, length=4096) as server:
        settings = {"agent": solve, "num_generations": 3, "vllm_server_base_url": server.url}
        Run(calling_model, None, model=adapted(calling_model), **settings)
    assert {(tuple(prompt), tuple(drawn)) for own in calls.values() for prompt, drawn in own} <= server.drawn.keys()
    wanted = gradient_of_calls(adapted(calling_model), [calls[index] for index in range(3)], [0, 1, 4])
    assert relative_error(step_gradients[0], wanted) < 1e-4


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_that_are_sent_back_get_the_ids_that_were_drawn(calling_model, stream):
    tools, call_ids = schemas_of([add, shout]), tokenizer_of(calling_model).convert_tokens_to_ids(CALLS)

    def check(episode, client):
        messages, seen = list(HELLO), []
        for _ in range(6):
            request = {"model": episode.model, "messages": messages, "tools": tools, **WITH_IDS}
            if stream:
                with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                    reply = events.until_done().current_completion_snapshot
            else:
                reply = client.chat.completions.create(**request)
            (choice,) = reply.choices
            assert reply.prompt_token_ids[: len(seen)] == seen and reply.usage.completion_tokens == len(
                choice.token_ids
            )
            assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
            seen = reply.prompt_token_ids + choice.token_ids
            messages.append(choice.message)
            for call in choice.message.tool_calls or ():
                assert isinstance(json.loads(call.function.arguments), dict)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "3"})
            if not choice.message.tool_calls:
                messages += HELLO
        assert set(seen) & set(call_ids)

    (metrics,) = run_once(calling_model, check).metrics
    assert metrics["episodes/branches"] == 0.5 and metrics["tokens/read"] < metrics["tokens/distinct"]


def test_completions_stop_strings_several_choices_and_models(calling_model):
    def check(episode, client):
        assert [model.id for model in client.models.list()] == [episode.model]
        request = {"model": episode.model, "max_tokens": 20, **WITH_IDS}
        choices = client.completions.create(prompt="Once", n=8, stop=["add"], logprobs=0, **request).choices
        stopped = [choice for choice in choices if choice.text.endswith('"name":"')]
        assert stopped and all("add" not in choice.text for choice in choices)
        assert len({tuple(choice.token_ids) for choice in choices}) > 1
        assert all(len(choice.logprobs.token_logprobs) == len(choice.token_ids) for choice in choices)

        first = max(client.completions.create(prompt="Twice", n=4, **request).choices, key=lambda each: len(each.text))
        second = client.completions.create(prompt=f"Twice{first.text}!", **request).choices[0]
        assert second.prompt_token_ids[:-1] == first.prompt_token_ids + first.token_ids[:-1]
        (chunk, last) = client.completions.create(prompt=[5, 6, 7], stream=True, **request)
        assert chunk.prompt_token_ids == [5, 6, 7] and last.choices[0].finish_reason == "stop"

    assert run_once(calling_model, check).metrics[0]["episodes/turns"] == 14 / 2


def test_a_wrong_key_an_ended_episodes_key_and_faulty_bodies_are_refused(calling_model):
    keys, statuses = [], {}

    def agent(episode):
        def post(key, content):
            url, headers = f"{episode.base_url}/chat/completions", {"Authorization": f"Bearer {key}"}
            response = httpx.post(url, content=content, headers=headers, trust_env=False)
            assert response.status_code == 200 or response.json()["error"]["message"]
            return response.status_code

        def body(**changes):
            return json.dumps({"messages": HELLO, **changes})

        keys.append(episode.api_key)
        if len(keys) == 3:
            assert episode.base_url.startswith("http://127.0.0.1:") and episode.api_key not in repr(episode)
            statuses.update(
                wrong=post("sk-wrong", body()),
                ended=post(keys[0], body()),
                large=post(episode.api_key, body(padding="x" * 2**21)),
                endless=post(episode.api_key, (b" " * 2**16 for _ in range(32))),
                deep=post(episode.api_key, "[" * 10**5),
                no_role=post(episode.api_key, body(messages=[{"content": "?"}])),
                forced=post(episode.api_key, body(tool_choice="required")),
                prefilled=post(episode.api_key, body(continue_final_message=True)),
                guided=post(episode.api_key, body(guided_choice=["a"])),
                right=post(episode.api_key, body()),
            )
        return 0

    run = Run(calling_model, None, ROWS, agent=agent, num_generations=2, num_steps=2)
    refusals = {"wrong": 401, "ended": 401, "large": 413, "endless": 413, "deep": 400, "no_role": 400, "forced": 400}
    assert statuses == {**refusals, "prefilled": 400, "guided": 400, "right": 200}
    assert not [path for path in run.folder.rglob("*") if path.is_file() and keys[2].encode() in path.read_bytes()]


def test_a_requests_temperature_is_ignored_with_a_warning(calling_model):
    def check(episode, client):
        client.chat.completions.create(model="any", messages=HELLO, temperature=0, top_p=1)

    log = run_once(calling_model, check).log
    assert "sets temperature, which is ignored" in log and "top_p, which" not in log


def test_a_client_that_waits_little_is_kept_waiting_through_a_long_read(calling_model, monkeypatch):
    read = SpanIndex.read
    monkeypatch.setattr("longstraw.agents.endpoint.http.SECONDS_BETWEEN_KEEP_ALIVES", 0.05)
    monkeypatch.setattr(SpanIndex, "read", lambda *given: time.sleep(3) or read(*given))

    def check(episode, client):
        assert client.chat.completions.create(model="any", messages=HELLO, timeout=2).choices

    assert run_once(calling_model, check).metrics[0]["episodes/turns"] == 0.5


def test_an_episode_that_outgrows_the_context_ends_and_is_counted(calling_model):
    def agent(episode):
        messages = list(HELLO)
        with client_of(episode) as client:
            while episode.index:
                messages += [client.chat.completions.create(model="any", messages=messages).choices[0].message, *HELLO]
        return 1

    run = Run(calling_model, None, ROWS, agent=agent, max_context_length=330, max_failed_episodes=1)
    assert [sample["reward"] for sample in run.samples] == [1, None, None, None]
    assert run.log.count("outgrew the context on") == 1
    assert (run.metrics[0]["episodes/overflow_ratio"], run.metrics[0]["episodes/failure_ratio"]) == (0.75, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: "high", "must return a finite number"),
        (lambda: time.sleep(5), "no request for 1 s"),
    ],
)
def test_an_agent_that_fails_is_named_with_its_row_and_many_in_a_row_stop_the_run(calling_model, fault, message):
    def flaky(episode, number):
        return fault() if number >= 2 else episode.index

    rows = [{"number": number} for number in (2, 0, 3, 4)]
    with pytest.raises(UserError, match=f"The agent flaky failed on .*row 4: .*{message}.* 8 episodes in a row"):
        Run(calling_model, None, rows, agent=flaky, num_steps=4, output_dir="run", tool_timeout=1)
    log = "".join(path.read_text() for path in Path("run").glob("*.log"))
    assert "row 1: " in log and "row 2: " not in log and len(Path("run/metrics.jsonl").read_text().splitlines()) == 3


def test_an_agent_that_lacks_a_column_is_refused_at_once(calling_model):
    with pytest.raises(UserError, match=r"takes 'question', which is no column of .* Its columns are topic"):
        Run(calling_model, None, ROWS, agent=lambda episode, question: 0)


def test_the_compacting_example_compacts(calling_model):
    solve = runpy.run_path(str(EXAMPLES / "compacting_agent.py"))["solve"]
    rows = [{"context": "The tide is high at noon. " * 100, "question": "When?", "answer": "add"}]
    run = Run(calling_model, None, rows, agent=solve, num_generations=2, chunk_size=1024)
    assert (run.metrics[0]["episodes/turns"], run.metrics[0]["episodes/branches"]) == (4, 2)
    assert run.metrics[0]["tokens/read"] <= 1.1 * run.metrics[0]["tokens/distinct"]


def test_the_environment_example_runs(calling_model):
    settings = {"environment_factory": f"{EXAMPLES / 'environment.py'}:Guessing"}
    run = Run(calling_model, None, str(EXAMPLES / "numbers.jsonl"), **settings)
    assert run.samples[0]["messages"][0]["content"].startswith("I am thinking") and run.metrics[0]["reward"] == 0


def test_a_response_that_the_agent_gave_up_on_is_not_trained(calling_model, monkeypatch):
    step = CallSampler.step
    monkeypatch.setattr(CallSampler, "step", lambda sampler: time.sleep(0.1) or step(sampler))

    def check(episode, client):
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(model="any", messages=HELLO, max_tokens=5, timeout=0.2)
        client.chat.completions.create(model="any", messages=HELLO * 2, max_tokens=9, stop="")

    run = run_once(calling_model, check, min_completion_length=9)
    assert len(run.samples[0]["completion_ids"]) == 9 and len(run.samples[0]["trained_messages"]) == 1


def test_episodes_that_queue_for_a_sandbox_have_not_hung(calling_model):
    sandbox = threading.Lock()

    def agent(episode):
        with sandbox, client_of(episode) as client:
            for _ in range(3):
                client.chat.completions.create(model="any", messages=HELLO, max_tokens=1)
                time.sleep(0.4)
        return episode.index

    assert Run(calling_model, None, ROWS, agent=agent, tool_timeout=2).metrics[0]["episodes/failure_ratio"] == 0


def test_a_first_prompt_that_never_fits_stops_the_run(calling_model):
    def agent(episode):
        with client_of(episode) as client:
            client.chat.completions.create(model="any", messages=HELLO * 500)

    with pytest.raises(UserError, match=r"maximum context length.* 8 episodes in a row"):
        Run(calling_model, None, ROWS, agent=agent, num_steps=2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", "\ufefftopic;level\r\nTides;1\r\n\r\nMaps;2\r\n"),
        ("rows.json", '{"version": 1, "data": [{"topic": "Tides", "level": "1"}, {"topic": "Maps", "level": "2"}]}'),
    ],
)
def test_an_agents_rows_may_have_any_columns(name, text):
    Path(name).write_bytes(text.encode())
    rows = Rows(name, "train_data", LongStrawConfig(agent="mine.py:solve"))
    assert [row.columns for row in rows] == [{"topic": "Tides", "level": "1"}, {"topic": "Maps", "level": "2"}]
