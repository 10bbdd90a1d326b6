"""`longstraw serve`, as the `openai` client, TRL's `VLLMClient` and our own trainer use it."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests
import torch
from peft import LoraConfig, get_peft_model
from trl.generation import vllm_client

from longstraw import LongStrawConfig, LongStrawTrainer, check_run
from longstraw.cli.main import main
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.tree import PromptTree
from tests import episodes
from tests.runs import start
from tests.servers import serving
from tests.tiny import (
    LONGROPE,
    random_ids,
    read_rows,
    saved,
    stock_logprobs,
    tiny_model,
    tiny_tokenizer,
    varied,
    write_rows,
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Yield the address of a server for a tiny Llama, and the folder from which it loads weights."""
    folder = tmp_path_factory.mktemp("served")
    with serving(saved(tiny_model(), folder / "model"), adapter_dir=folder, served_model_name="tiny") as (url, _):
        yield url, folder


def post(url, route="/v1/completions", headers=None, **body):
    return requests.post(url + route, json=body, headers=headers, timeout=60)


def complete(url, prompt, **body):
    reply = post(url, prompt=prompt.tolist(), logprobs=0, return_token_ids=True, **{"max_tokens": 5, **body})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def require_from(model, prompt, choices):
    for choice in choices:
        wanted = stock_logprobs(model, prompt, torch.tensor(choice["token_ids"])).tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=2e-4)


def test_the_openai_client_gets_what_stock_generate_gives(served):
    client = openai.OpenAI(base_url=f"{served[0]}/v1", api_key="none")
    tokenizer, messages = tiny_tokenizer(), [{"role": "user", "content": "Hello"}]
    assert [model.id for model in client.models.list()] == ["tiny"]

    def stock(ids):
        drawn = tiny_model().generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0, len(ids) :]
        return tokenizer.decode(drawn, skip_special_tokens=True)

    greedy = {"model": "tiny", "max_tokens": 9, "temperature": 0}
    wanted = stock(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)
    assert client.chat.completions.create(messages=messages, **greedy).choices[0].message.content == wanted
    chunks = client.chat.completions.create(messages=messages, stream=True, **greedy)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    reply = client.completions.create(prompt=["One", "Two"], **greedy)
    assert [choice.text for choice in reply.choices] == [stock(tokenizer(text).input_ids) for text in ("One", "Two")]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(prompt="One", model="other")


def test_trls_client_gets_ids_and_log_probabilities_from_before_the_temperature(served, monkeypatch):
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM only to send weights
    client, prompts = vllm_client.VLLMClient(served[0]), [random_ids(9).tolist(), random_ids(30, 1).tolist()]
    texts = client.generate(prompts, n=3, temperature=0.7, top_k=50, top_p=0.9, max_tokens=6)
    chats = client.chat([[{"role": "user", "content": "Hello"}]], n=3, max_tokens=6)
    assert texts["prompt_ids"] == prompts
    assert len({tuple(ids) for ids in texts["completion_ids"]}) == 6
    for reply in (texts, chats):
        for index, ids in enumerate(reply["completion_ids"]):
            wanted = stock_logprobs(tiny_model(), torch.tensor(reply["prompt_ids"][index // 3]), torch.tensor(ids))
            assert [value for (value,) in reply["logprobs"][index]] == pytest.approx(wanted.tolist(), abs=2e-4)
            assert [token for (token,) in reply["logprob_token_ids"][index]] == ids
    client.reset_prefix_cache()


def test_processed_log_probabilities_are_those_of_the_draw():
    model, prompt = tiny_model(), random_ids(9)
    with serving(saved(model), logprobs_mode="processed_logprobs") as (url, _):
        (choice,) = complete(url, prompt, max_tokens=1, temperature=0.5, top_k=7)
    scores, tokens = model(prompt[None]).logits[0, -1].topk(7)
    wanted = (scores / 0.5).log_softmax(-1)[tokens == choice["token_ids"][0]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted.tolist(), abs=1e-4)


def test_requests_for_several_adapters_and_settings_at_once_each_get_their_own(served):
    url, folder = served
    prompt, models = random_ids(150), {"tiny": tiny_model()}
    for seed, (name, rank) in enumerate({"a": 4, "same shape": 4, "other shape": 2}.items()):
        base, adapter = tiny_model(), LoraConfig(r=rank, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        torch.manual_seed(seed)
        models[name] = get_peft_model(base, adapter)
        models[name].save_pretrained(folder / name)
        assert post(url, "/v1/load_lora_adapter", lora_name=name, lora_path=str(folder / name)).status_code == 200
        shutil.rmtree(folder / name)

    asked = [(name, temperature) for temperature in (1.0, 0.5) for name in models]
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda a: complete(url, prompt, model=a[0], temperature=a[1], n=2, seed=3), asked))
    for (name, temperature), choices in zip(asked, replies, strict=True):
        require_from(models[name], prompt, choices)
        alone = complete(url, prompt, model=name, temperature=temperature, seed=4)
        assert alone[0]["token_ids"] == choices[1]["token_ids"]  # as in vLLM, a response's seed is seed + index
    for name in list(models)[1:]:
        assert [post(url, "/v1/unload_lora_adapter", lora_name=name).status_code for _ in range(2)] == [200, 404]


def test_weights_load_only_from_the_named_folder_and_only_if_they_fit(served, tmp_path):
    url, folder = served
    tiny_model(lora=True).save_pretrained(tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    shutil.copytree(tmp_path / "outside", folder / "linked files", copy_function=lambda a, b: Path(b).symlink_to(a))
    tiny_model(lora=True, hidden_size=48).save_pretrained(folder / "wider")
    tiny_model(lora=True, num_hidden_layers=2).save_pretrained(folder / "shallower")
    outside = [tmp_path / "outside", folder / "link", folder / "linked files", folder / ".."]
    statuses = {**dict.fromkeys(outside, 403), folder / "none": 404}
    for path, status in (statuses | {folder / name: 400 for name in ("wider", "shallower", "model")}).items():
        assert post(url, "/v1/load_lora_adapter", lora_name="x", lora_path=str(path)).status_code == status, path
    for path, status in statuses.items():
        reloading = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
        assert post(url, "/collective_rpc", **reloading).status_code == status
    assert post(url, "/collective_rpc", method="eval").status_code == 400
    require_from(tiny_model(), random_ids(9), complete(url, random_ids(9)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": [5] * 510, "max_tokens": 3}, "maximum context length is 512"),
        ({"prompt": []}, "needs tokens"),
        ({"prompt": [999]}, "under 258"),
        ({"prompt": "a", "frequency_penalty": 1.1}, "frequency_penalty is not supported"),
        ({"prompt": "a", "logprobs": 5}, "0 or 1"),
        ({"prompt": "a", "prompt_logprobs": 0}, "prompt_logprobs"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "min_tokens": 20}, "min_tokens"),
        ({"prompt": ["a"] * 200, "n": 200}, "at most 16,384"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(served, body, message):
    reply = post(served[0], **body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_check_finds_a_run_folder_that_the_server_would_not_load_from(served, settings_for_tiny, lora_rank):
    settings = {**settings_for_tiny, "vllm_server_base_url": served[0], "lora_rank": lora_rank, "reward": "contains"}
    assert "Give it an --adapter_dir" in check_run(**settings).problems[0]
    assert not check_run(**settings, output_dir=served[1] / "run").problems


def test_it_needs_a_key_to_leave_loopback_and_answers_no_web_page_without_one(served, model_folder, capsys):
    assert post(served[0], headers={"Origin": "http://page.invalid"}, prompt="a").status_code == 403
    assert post(served[0], headers={"Host": "page.invalid"}, prompt="a").status_code == 403
    assert main(["serve", str(model_folder), "--host", "0.0.0.0"]) == 2
    assert "needs a key" in capsys.readouterr().err
    assert main(["serve", str(model_folder), "--port", served[0].rpartition(":")[2]]) == 2
    assert "Cannot listen" in capsys.readouterr().err
    with serving(model_folder, api_key="s3cr3t") as (url, _):
        keys = [{"Authorization": f"Bearer {key}"} for key in ("", "wrong", "s3cr3t")]
        assert [post(url, headers=key, prompt="a").status_code for key in keys] == [401, 401, 200]
        assert post(url, "/v1/load_lora_adapter", keys[2], lora_name="x", lora_path=".").status_code == 403


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_document_is_read_once_into_the_tiers_until_others_need_its_room(family, monkeypatch):
    model, read, lengths = tiny_model(family, max_position_embeddings=2048), PromptTree.read, []
    monkeypatch.setattr(
        PromptTree, "read", lambda self, ids, *a, **k: lengths.append(len(ids)) or read(self, ids, *a, **k)
    )
    settings = {"capsule_ratio": 0.0, "chunk_size": 64, "offload_dir": "pages"}
    with serving(saved(model), settings, cached_tokens=1500) as (url, _):
        was_read = []
        for question, document in enumerate([0, 0, 1, 0, 2, 0, 1]):
            lengths.clear()
            prompt = torch.cat([random_ids(640, document), random_ids(5, 10 + question)])
            require_from(model, prompt, complete(url, prompt, n=2))
            was_read.append(sum(lengths) > 600)
    assert was_read == [True, False, True, False, True, False, True]


def test_a_response_may_outgrow_its_row_and_one_that_nobody_waits_for_is_dropped(monkeypatch):
    model, step, steps = tiny_model(max_position_embeddings=2**17), Decoder.step, []
    monkeypatch.setattr(Decoder, "step", lambda self: steps.append(1) or step(self))
    monkeypatch.setattr("longstraw.serve.run._LEAST_ROW_TOKENS", 16)
    with serving(saved(model), {"max_completion_length": 16}) as (url, _):
        with pytest.raises(requests.Timeout):
            requests.post(
                f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 10**5, "ignore_eos": True}, timeout=0.5
            )
        (choice,) = complete(url, random_ids(9), max_tokens=50, ignore_eos=True, temperature=0.5)  # it waits its turn
    assert len(choice["token_ids"]) == 50
    assert len(steps) < 10**4
    require_from(model, random_ids(9), [choice])


def test_it_goes_on_after_memory_runs_out_or_a_request_fails(monkeypatch):
    model, step, failures = tiny_model(), Decoder.step, [None, None, torch.OutOfMemoryError("out of memory")]

    def failing_step(self):
        if failures and (failure := failures.pop(0)):
            raise failure
        return step(self)

    monkeypatch.setattr(Decoder, "step", failing_step)
    broken = tiny_model()
    broken.lm_head.weight.data[:] = torch.nan
    with serving(saved(model), adapter_dir=Path()) as (url, _):
        require_from(model, random_ids(9), complete(url, random_ids(9), n=3, ignore_eos=True))
        for folder, status in ((saved(broken, "broken"), 500), ("model", 200)):
            post(url, "/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
            assert post(url, prompt="a").status_code == status
    assert not failures


def test_a_run_is_served_with_its_adapter_and_past_the_length_of_its_rows(train):
    trainer, result = train(max_context_length=100)
    with serving(result.output_dir, adapter_dir=Path()) as (url, _):
        tiny_model(lora=True).save_pretrained("other")
        assert post(url, "/v1/load_lora_adapter", lora_name="other", lora_path="other").status_code == 200
        require_from(trainer.model, random_ids(300), complete(url, random_ids(300)))


def test_a_run_with_longrope_counts_its_lengths_as_the_server_does(train):
    folder = saved(tiny_model("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=100))
    with serving(folder, adapter_dir=Path()) as (url, _):
        _, result = train(model_name=folder, vllm_server_base_url=url, num_steps=1, beta=0.1)
    (step,) = read_rows(result.output_dir / "metrics.jsonl")
    assert step["sampling/sampling_logp_difference/max"] < 1e-3 and step["kl"] < 1e-6


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_episodes_with_tools_are_trained_from_it(lora_rank):
    folder = Path("model").absolute()
    episodes.save_calling_model(folder)
    settings = {**episodes.SETTINGS, "model_name": folder, "num_steps": 4, "temperature": 0.8, "lora_rank": lora_rank}
    settings |= {"max_staleness": 1, "steps_per_generation": 2, "learning_rate": 2e-3, "max_tool_calling_iterations": 2}
    with serving(folder, adapter_dir=Path()) as (url, _):
        config = LongStrawConfig(**settings, vllm_server_base_url=url)
        result = LongStrawTrainer(config, varied, tools=[episodes.add, episodes.shout]).train(episodes.ROWS)
    metrics = read_rows(result.output_dir / "metrics.jsonl")
    assert [line["sampling/staleness"] for line in metrics] == [0, 1, 1, 2]
    assert [line["sampling/sampling_logp_difference/max"] < 1e-3 for line in metrics] == [True, True, False, False]
    assert metrics[0]["episodes/turns"] > 1


def test_training_learns_from_it_in_another_process_that_is_killed_and_started_again(train, model_folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    servers = [start("serve", model_folder, "--port", port, "--adapter_dir", ".", "--dtype", "float32")]

    def high_token(completion_ids, trainer_state):
        if trainer_state.global_step >= 3 and len(servers) == 1:  # batches are scored ahead, so it may skip a step
            servers[0].kill()
            servers[0].wait()
            servers.append(start(*servers[0].args[3:]))
        return [float(ids[0] >= 130) for ids in completion_ids]

    try:
        settings = {"num_steps": 12, "num_generations": 48, "max_completion_length": 1, "max_staleness": 2}
        settings |= {
            "train_data": write_rows(Path("one.jsonl"), [{"prompt": "Go"}]),
            "lora_rank": 0,
            "learning_rate": 0.03,
        }
        _, result = train(high_token, vllm_server_base_url=f"http://127.0.0.1:{port}", **settings)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    rewards = [line["reward"] for line in read_rows(result.output_dir / "metrics.jsonl")]
    assert len(servers) == 2
    assert max(rewards[:3]) < 0.7 < min(rewards[-3:])
    assert "Trying again" in (result.output_dir / "train.log").read_text()
