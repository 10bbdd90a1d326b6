"""Our requests and replies against the pydantic models in vLLM's own source. It needs vLLM installed, but no GPU."""

import numpy as np
import pytest
import requests

from longstraw.engine.decode.sampling import Sampling
from longstraw.rollouts.vllm.protocol import Completion
from tests.servers import FakeVllm, serving
from tests.tiny import tiny_tokenizer

protocol = pytest.importorskip("vllm.entrypoints.openai.completion.protocol")
chat_protocol = pytest.importorskip("vllm.entrypoints.openai.chat_completion.protocol")
lora_protocol = pytest.importorskip("vllm.entrypoints.serve.lora.protocol")
engine_protocol = pytest.importorskip("vllm.entrypoints.serve.engine.protocol")

SAMPLING = Sampling(8, 1, 0.7, 50, 0.9, 0.01, (1, 2), ("end",), tiny_tokenizer())
COMPLETION = Completion(np.array([5, 6, 7], np.int32), 2, 2**63 - 1, SAMPLING)


def test_vllm_knows_every_field_that_a_run_sends(train, model_folder):
    with FakeVllm(model_folder) as server:
        train(vllm_server_base_url=server.url, temperature=0.7)
    for route, model in {
        "/v1/completions": protocol.CompletionRequest,
        "/v1/load_lora_adapter": lora_protocol.LoadLoRAAdapterRequest,
        "/v1/unload_lora_adapter": lora_protocol.UnloadLoRAAdapterRequest,
    }.items():
        assert server.bodies(route)
        for body in server.bodies(route):
            assert body.keys() <= model.model_fields.keys()
            model.model_validate(body)


def test_a_models_generation_config_changes_nothing_of_our_request():
    request = protocol.CompletionRequest.model_validate(COMPLETION.body("m"))
    defaults = dict.fromkeys(protocol.CompletionRequest._DEFAULT_SAMPLING_PARAMS, 0.5)
    found, wanted = (request.to_sampling_params(8, each) for each in (defaults, {}))
    assert repr(found) == repr(wanted)
    assert (found.n, found.temperature, found.top_k, found.top_p, found.min_p) == (2, 0.7, 50, 0.9, 0.01)
    assert (found.min_tokens, found.logprobs, found.stop, found.stop_token_ids) == (1, 0, ["end"], [1, 2])


def test_a_reply_that_vllm_builds_is_read():
    choices = []
    for index, (ids, reason, stop) in enumerate([([9, 30], "stop", "end"), ([9] * 8, "length", None)]):
        logprobs = protocol.CompletionLogProbs(token_logprobs=[-1.0] * len(ids))
        fields = {"logprobs": logprobs, "finish_reason": reason, "stop_reason": stop, "prompt_token_ids": [5, 6, 7]}
        choices.append(protocol.CompletionResponseChoice(index=index, text="", token_ids=ids, **fields))
    reply = protocol.CompletionResponse(model="m", choices=choices, usage={}).model_dump(mode="json")
    found = COMPLETION.read(reply, "m", 258)
    assert [(each.ids, each.truncated) for each in found] == [([9, 30], False), ([9] * 8, True)]


def test_the_replies_of_serve_fit_vllms_models(model_folder):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": True}
    with serving(model_folder, served_model_name="m") as (url, _):
        engine_protocol.ModelList.model_validate(requests.get(f"{url}/v1/models", timeout=60).json())
        reply = requests.post(f"{url}/v1/completions", json=COMPLETION.body("m"), timeout=60).json()
        assert all(choice.token_ids for choice in protocol.CompletionResponse.model_validate(reply).choices)
        reply = requests.post(f"{url}/v1/chat/completions", json=chat, timeout=60).json()
        assert chat_protocol.ChatCompletionResponse.model_validate(reply).choices[0].logprobs.content
