"""Training from vLLM servers, against a stand-in that samples with stock transformers and PEFT."""

import copy
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from longstraw import check_run
from longstraw.errors import UserError
from tests.runs import outcome
from tests.servers import DROP, FakeVllm, error
from tests.tiny import perturbed, read_rows, relative_error, saved, stock_logprobs, tiny_model, tiny_tokenizer, varied


@pytest.fixture(autouse=True)
def _with_short_waits(monkeypatch):
    monkeypatch.setattr("longstraw.web._FIRST_WAIT_SECONDS", 0.005)


def metric(result, name):
    return [line[name] for line in read_rows(result.output_dir / "metrics.jsonl")]


def in_training(route, body):
    return route == "/v1/completions" and body["max_tokens"] > 1


@pytest.mark.parametrize(
    ("processed", "temperature", "most_error"), [(False, 1.0, 1e-4), (True, 0.6, 1e-4), (False, 0.6, 0.02)]
)
def test_importance_weights_correct_for_the_server_on_either_side_of_the_temperature(
    train, model_folder, step_gradients, processed, temperature, most_error
):
    """The server has slightly other weights. Only the normalizer of raw log-probabilities is then approximate."""
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    torch.manual_seed(1)
    other = saved(perturbed(copy.deepcopy(model), 0.01), "other")

    def keeping_its_own_weights(route, body, answer):
        return {} if route == "/collective_rpc" else answer()

    with FakeVllm(other, processed, tamper=keeping_its_own_weights) as server:
        settings = {"lora_rank": 0, "num_steps": 1, "max_grad_norm": 0, "max_logprob_gap": 1, "num_generations": 8}
        _, result = train(
            varied, copy.deepcopy(model), vllm_server_base_url=server.url, temperature=temperature, **settings
        )

    prompt = server.sampled()[0]["prompt"]
    samples = read_rows(result.output_dir / "samples.jsonl")
    tokens = sum(len(sample["completion_ids"]) for sample in samples)

    def gradient(corrects):
        model.zero_grad()
        for sample in samples:
            ids = sample["completion_ids"]
            logprobs = stock_logprobs(model, torch.tensor(prompt), torch.tensor(ids), temperature)
            weights = (logprobs.detach() - torch.tensor(server.drawn[tuple(prompt), tuple(ids)])).exp().clamp(max=3)
            (-sample["advantage"] * (logprobs * (weights if corrects else 1)).sum() / tokens).backward()
        return torch.cat(
            [each.grad.flatten().double() for each in sorted(model.parameters(), key=lambda w: w.ndim < 2)]
        )

    assert relative_error(step_gradients[0], gradient(corrects=True)) < most_error
    assert relative_error(step_gradients[0], gradient(corrects=False)) > 0.05


@pytest.mark.parametrize(
    ("settings", "staleness"),
    [
        ({}, [0, 0, 0, 0]),
        ({"max_staleness": 2}, [0, 1, 2, 2]),
        ({"max_staleness": 1, "steps_per_generation": 2, "temperature": 0.7}, [0, 1, 1, 2]),
        ({"max_staleness": 1, "lora_rank": 0}, [0, 1, 1, 1]),
    ],
    ids=["on-policy", "stale", "two parts", "all weights"],
)
def test_each_batch_is_sampled_from_the_version_that_max_staleness_names(train, model_folder, settings, staleness):
    with FakeVllm(model_folder) as server:
        _, result = train(vllm_server_base_url=f"{server.url}/v1/", num_steps=4, max_logprob_gap=10, **settings)
    assert metric(result, "sampling/staleness") == staleness
    gaps = metric(result, "sampling/sampling_logp_difference/mean")
    is_from_present_weights = [
        not staleness[step - step % settings.get("steps_per_generation", 1)] for step in range(4)
    ]
    assert [gap < 1e-4 for gap in gaps] == is_from_present_weights
    assert sum(body["n"] for body in server.sampled()) == 16  # nothing is sampled for steps that never come
    assert list(server.models) == ["base"]
    assert not (result.output_dir / "published-weights").exists()
    paths = [body["lora_path"] for body in server.bodies("/v1/load_lora_adapter")]
    assert len(paths) == len(set(paths)) == len({body["lora_name"] for body in server.bodies("/v1/load_lora_adapter")})


def test_sampling_overlaps_training_only_with_staleness(train, model_folder, monkeypatch):
    from longstraw.train.learner import Learner

    update, asked_before = Learner.update, []

    def waiting_update(self, *arguments):
        deadline = time.monotonic() + (20 if self.context.config.max_staleness and not asked_before else 0)
        while len(server.sampled()) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        asked_before.append(len(server.sampled()))
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", waiting_update)
    for staleness in (0, 1):
        asked_before.clear()
        with FakeVllm(model_folder) as server:
            train(vllm_server_base_url=server.url, max_staleness=staleness, learning_rate=1e-4)
        assert asked_before[0] == 1 + staleness


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_server_that_fails_hangs_or_restarts_is_retried_and_gets_its_weights_again(train, model_folder, lora_rank):
    faults = iter([None, error(429, "busy"), "restart", error(503, "no"), None, "hang", "silent restart"])
    release = threading.Event()

    def flaky(route, body, answer):
        fault = next(faults, None) if in_training(route, body) else None
        if fault == "hang":
            release.wait(30)
        if fault in ("restart", "silent restart"):
            server.restart()
        return DROP if fault in ("restart", "hang") else fault if isinstance(fault, tuple) else answer()

    settings = {"lora_rank": lora_rank, "num_steps": 3, "vllm_request_timeout": 2}
    with FakeVllm(model_folder, tamper=flaky) as server, FakeVllm(model_folder) as steady:
        _, found = train(vllm_server_base_url=server.url, **settings)
        release.set()
        _, wanted = train(vllm_server_base_url=steady.url, **settings)
    assert next(faults, "none left") == "none left"
    assert outcome(found.output_dir) == outcome(wanted.output_dir)


def test_a_server_that_stays_away_stops_the_run_with_a_checkpoint_from_which_it_resumes(train, model_folder):
    is_away = True

    def leaving(route, body, answer):
        return DROP if is_away and len(server.sampled()) > 2 else answer()

    settings = {"num_steps": 4, "save_steps": 0, "vllm_server_timeout": 0.3, "output_dir": "run", "resume": True}
    with FakeVllm(model_folder, tamper=leaving) as server:
        with pytest.raises(UserError, match=r"gave no reply.*vllm_server_timeout"):
            train(vllm_server_base_url=server.url, **settings)
        assert Path("run/checkpoints/step-000002").is_dir()
        assert len(server.models) == 2  # the adapter that it could not unload
        is_away = False
        train(vllm_server_base_url=server.url, **settings)
        assert list(server.models) == ["base"]
        train(vllm_server_base_url=server.url, **{**settings, "output_dir": "whole"})
    assert outcome("run") == outcome("whole")


def test_the_other_servers_take_over_from_one_that_stays_away(train, model_folder, capsys):
    def leaving(route, body, answer):
        return DROP if len(first.sampled()) > 1 else answer()

    with FakeVllm(model_folder, tamper=leaving) as first, FakeVllm(model_folder) as second:
        train(vllm_server_base_url=[first.url, second.url], prompts_per_step=2, num_steps=3)
    assert (len(first.sampled()), len(second.sampled())) == (2, 5)
    assert "Trying again" in capsys.readouterr().err


def test_a_frozen_server_costs_all_of_its_requests_one_try(train, model_folder, monkeypatch):
    release = threading.Event()

    def freezing(route, body, answer):
        return (release.wait(60) and DROP) if len(first.bodies("/v1/load_lora_adapter")) > 1 else answer()

    with FakeVllm(model_folder, tamper=freezing) as first, FakeVllm(model_folder) as second:
        settings = {"prompts_per_step": 4, "num_steps": 1, "vllm_server_timeout": 10, "vllm_request_timeout": 1.5}
        monkeypatch.setattr("longstraw.rollouts.vllm.publishing._SECONDS_TO_UNLOAD", 0.1)
        train(vllm_server_base_url=[first.url, second.url], **settings)
        release.set()
    assert len(first.bodies("/v1/load_lora_adapter")) == 2  # the trial's, and one for both of its prompts
    assert len(second.sampled()) == 4


def test_what_a_server_sampled_before_it_left_is_not_sampled_again(train, model_folder):
    is_away = True

    def leaving(route, body, answer):
        return DROP if is_away and in_training(route, body) and len(body["prompt"]) > 30 else answer()

    settings = {"prompts_per_step": 2, "num_steps": 1, "shuffle_dataset": False, "vllm_server_timeout": 1}
    with FakeVllm(model_folder, tamper=leaving) as server:
        with pytest.raises(UserError, match="gave no reply"):
            train(vllm_server_base_url=server.url, output_dir="run", **settings)
        is_away = False
        train(vllm_server_base_url=server.url, output_dir="run", resume=True, **settings)
    assert sum(len(body["prompt"]) <= 30 for body in server.sampled()) == 1


def _first(change):
    return lambda reply: change(reply["choices"][0])


def _cut(choice):
    choice.update(token_ids=[200], logprobs={"token_logprobs": [-1.0]})


FAULTS = {
    "3 responses in place of 4": lambda reply: reply["choices"].pop(),
    "out of order": lambda reply: reply["choices"].reverse(),
    "no usable choices.0.token_ids": _first(lambda choice: choice.update(token_ids=None)),
    "no usable choices.0.logprobs": _first(lambda choice: choice.pop("logprobs")),
    "no usable choices.0.finish_reason": _first(lambda choice: choice.update(finish_reason="abort")),
    "log-probabilities for": _first(lambda choice: choice["logprobs"]["token_logprobs"].pop()),
    "breaks off": _first(_cut),
    "token id 999": _first(lambda choice: choice["token_ids"].__setitem__(0, 999)),
    "another prompt": _first(lambda choice: choice.update(prompt_token_ids=[5])),
    "another model": lambda reply: reply.update(model="base"),
}


def test_a_faulty_reply_is_never_trained_on(train, model_folder):
    """Each prompt's first reply has one of the faults."""
    faults = iter([step for fault in FAULTS.values() for step in (fault, None)])

    def spoiling(route, body, answer):
        reply = answer()
        if in_training(route, body) and (fault := next(faults)):
            fault(reply)
        return reply

    settings = {"num_steps": len(FAULTS), "max_completion_length": 3}
    with FakeVllm(model_folder, tamper=spoiling) as server, FakeVllm(model_folder) as steady:
        (_, found), (_, wanted) = (train(vllm_server_base_url=each.url, **settings) for each in (server, steady))
    assert len(server.sampled()) == 2 * len(FAULTS)
    assert outcome(found.output_dir) == outcome(wanted.output_dir)


@pytest.mark.default_cases("out of order", "breaks off")
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_that_persists_stops_the_run_and_is_named(train, model_folder, message, step_gradients):
    def spoiling(route, body, answer):
        reply = answer()
        if in_training(route, body):
            FAULTS[message](reply)
        return reply

    with FakeVllm(model_folder, tamper=spoiling) as server, pytest.raises(UserError, match=message):
        train(vllm_server_base_url=server.url)
    assert not step_gradients


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_server_that_ignores_our_adapter_stops_the_run_before_the_update(
    train, model_folder, step_gradients, max_staleness
):
    settings = {"learning_rate": 0.05, "num_steps": 4, "max_staleness": max_staleness, "output_dir": "run"}
    with FakeVllm(model_folder, ignores_adapters=True) as server:
        with pytest.raises(UserError, match=r"is not sampling from this run's weights.*Step 2 was not applied"):
            train(vllm_server_base_url=server.url, **settings)
        assert len(step_gradients) == 1
        server.ignores_adapters = False
        _, result = train(vllm_server_base_url=server.url, resume=True, **settings)
    gaps = metric(result, "sampling/sampling_logp_difference/mean")
    assert gaps[1] < 1e-4  # the refused responses have left the journal
    assert not max_staleness or min(gaps[2:]) > 0.15  # and staleness alone stops nothing


def test_log_probabilities_from_after_a_filter_stop_nothing(train, model_folder):
    with FakeVllm(model_folder, processed=True) as server:
        _, result = train(vllm_server_base_url=server.url, top_k=5)
    assert min(metric(result, "sampling/sampling_logp_difference/mean")) > 0.5


def test_plain_rewards_run_in_the_main_thread_and_filtered_groups_are_replaced(train, model_folder):
    def flat_on_row_1(prompts, completion_ids):
        assert threading.current_thread() is threading.main_thread()
        return [0.0 if "Row 1" in prompts[0] else float(index) for index in range(len(prompts))]

    settings = {"filter_groups": "reward", "shuffle_dataset": False, "prompts_per_step": 2, "num_steps": 3}
    with FakeVllm(model_folder) as server:
        _, result = train(
            flat_on_row_1, vllm_server_base_url=server.url, max_staleness=2, learning_rate=1e-4, **settings
        )
    assert [line["row"] for line in read_rows(result.output_dir / "samples.jsonl")][::4] == [0, 2, 3, 0, 3, 2]


def test_the_key_is_sent_and_reaches_no_file(train, model_folder, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cr3t")

    def quoting(route, body, answer):
        return error(401, "The key s3cr3t has expired.") if len(server.sampled()) > 1 else answer()

    with FakeVllm(model_folder, tamper=quoting) as server, pytest.raises(UserError, match="Set VLLM_API_KEY"):
        train(vllm_server_base_url=server.url, output_dir="run")
    assert {key for _, _, key in server.requests} == {"Bearer s3cr3t"}
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize("url", ["http://me:s3cr3t@host:8000", "http://host/v1?key=s3cr3t", "host:8000", "http://h:x"])
def test_an_address_that_holds_a_key_or_is_none_is_refused(train, url):
    with pytest.raises(UserError, match="vllm_server_base_url cannot be") as raised:
        train(vllm_server_base_url=url)
    assert "s3cr3t" not in str(raised.value)


def _without(missing):
    return {"tamper": lambda route, body, answer: (404, {"detail": "Not Found"}) if route == missing else answer()}


@pytest.mark.parametrize(
    ("of_server", "of_run", "message"),
    [
        ({}, {}, None),
        ({}, {"lora_rank": 0}, None),
        ({"length": 40}, {}, "takes 40 tokens, and a prompt with its response may have 75"),
        ({"max_rank": 8}, {}, "rank 16 is greater than max_lora_rank 8"),
        ({"max_rank": 8}, {"peft_config": {"r": 4, "rank_pattern": {"q_proj": 4}}}, None),
        (_without("/v1/load_lora_adapter"), {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (_without("/reset_prefix_cache"), {"lora_rank": 0}, "VLLM_SERVER_DEV_MODE=1"),
        ({"tamper": lambda *_: DROP}, {}, "gave no reply"),
        ({"folder": "wider"}, {}, "and the run trains"),
    ],
    ids=["adapter", "all weights", "length", "rank", "peft_config", "no adapters", "no reload", "away", "model"],
)
def test_check_tries_the_server_and_leaves_nothing(settings_for_tiny, model_folder, of_server, of_run, message):
    folder = Path(saved(tiny_model(hidden_size=48), "wider")).absolute() if "folder" in of_server else model_folder
    with FakeVllm(**{**of_server, "folder": folder}) as server:
        settings = {**settings_for_tiny, **of_run, "vllm_server_base_url": server.url, "output_dir": "new/run"}
        check = check_run(reward="contains", **settings)
    assert [message in problem for problem in check.problems] == ([True] if message else [])
    assert message or f"Server: {server.url} serves base up to 512 tokens" in str(check)
    assert list(server.models) == ["base"]
    assert not Path("new").exists()


def test_a_copy_of_the_model_under_another_name_only_warns(train, model_folder, capsys):
    with FakeVllm(shutil.copytree(model_folder, Path("copy").absolute())) as server:
        train(vllm_server_base_url=server.url, num_steps=1)
    assert "Unless that is a copy" in capsys.readouterr().err


def test_a_request_has_every_sampling_setting(train, model_folder):
    settings = {"temperature": 0.8, "top_k": 200, "top_p": 0.99, "min_p": 1e-9, "stop_strings": ["never"]}
    with FakeVllm(model_folder) as server:
        train(vllm_server_base_url=server.url, num_steps=1, shuffle_dataset=False, **settings)
    (body,) = server.sampled()
    assert body["prompt"] == tiny_tokenizer()("Row 0 says word word ").input_ids
    assert [body[name] for name in ("temperature", "top_k", "top_p", "min_p", "stop")] == list(settings.values())
    assert [body[name] for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")] == [1, 0, 0]
    assert body["stop_token_ids"] == list(range(1, 40))
