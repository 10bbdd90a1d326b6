import copy
import json

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from longstraw.cli.main import main
from longstraw.engine.verify import admission
from longstraw.models.stock import as_reference, in_float32
from longstraw.state.store import PageStore
from tests.tiny import random_ids, relative_error, saved, stock_gradient, tiny_config, tiny_model


@pytest.fixture
def verify(capsys):
    def run(folder, *flags):
        code = main(["verify", "--model_name", folder, "--device", "cpu", "--prompt_tokens", "60", *flags])
        printed = capsys.readouterr()
        return code, json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


@pytest.mark.default_cases("qwen3_5_moe_text-lora", "gemma2-all weights")
@pytest.mark.parametrize("lora_rank", ["4", "0"], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm_moe_dsa", "gemma2"])
def test_exact_passes_and_detached_is_measured(verify, family, lora_rank):
    code, found = verify(saved(tiny_model(family)), "--dtype", "float32", "--lora_rank", lora_rank, "--json")
    assert (code, found["passed"], found["tolerance"], found["attempt"]) == (0, True, 1e-4, 1)
    assert 0 < found["relative_error"] < 1e-4 and found["cosine"] == pytest.approx(1)
    assert found["detached"]["relative_error"] > 0.1 and found["detached"]["cosine"] < 0.995


@pytest.mark.parametrize("flags", [["--dtype", "bfloat16"], ["--dtype", "float16", "--lora_rank", "0"]])
def test_in_16_bits_the_tolerance_is_twice_the_stock_models_own_error(verify, flags):
    code, found = verify(saved(tiny_model("qwen3_5_text")), *flags, "--json")
    assert code == 0 and 1e-4 < found["relative_error"] <= found["tolerance"] == 2 * found["stock"]["relative_error"]


def test_nf4_in_16_bits(verify):
    folder = saved(tiny_model(hidden_size=64, intermediate_size=64))
    code, found = verify(folder, "--dtype", "bfloat16", "--quantization", "nf4", "--json")
    assert code == 0 and 1e-4 < found["relative_error"] < 0.1


@pytest.mark.default_cases("float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lost_gradient_fails(verify, monkeypatch, dtype):
    monkeypatch.setattr(admission, "require_agreement", lambda *_: None)  # or attaching would refuse the model
    take = PageStore.take_gradients
    monkeypatch.setattr(PageStore, "take_gradients", lambda *given: {n: g for n, g in take(*given).items() if n == 1})
    code, printed = verify(saved(tiny_model("qwen3_5_text")), "--dtype", dtype)
    assert code == 1 and "FAIL" in printed


def test_the_report_says_what_was_changed_for_the_comparison(verify):
    tiny_model("glm_moe_dsa", index_topk=2048).save_pretrained("bare")
    code, printed = verify("bare", "--dtype", "float32", "--chunk_size", "512")
    assert code == 0 and "PASS" in printed and "4 latent, 2 indexer" in printed
    assert "random tokens" in printed and "chunks of 14, with index_topk lowered to 30" in printed


def test_the_headline_figures_are_those_of_the_chosen_gradient(verify):
    _, found = verify(saved(tiny_model()), "--gradient", "detached", "--json")
    assert found["relative_error"] == found["detached"]["relative_error"] > found["exact"]["relative_error"]


def test_mistakes_exit_with_2(verify):
    tiny_config("mamba").save_pretrained("mamba")
    for folder, flags, message in (
        ("mamba", [], "state-space"),
        (saved(tiny_model()), ["--prompt_tokens", "600"], "at most 496"),
        ("mamba", ["--prompt_tokens", "0"], "from 1 to"),
    ):
        code, printed = verify(folder, *flags)
        assert code == 2 and message in printed


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm_moe_dsa", "gpt2"])
def test_the_float32_reference_equals_a_float32_copy_and_is_undone(family, lora):
    narrow, prompt, responses = tiny_model(family, lora).bfloat16(), random_ids(20), [random_ids(4, seed=1)]
    wanted = stock_gradient(copy.deepcopy(narrow).float(), prompt, responses)
    with in_float32(narrow):
        assert relative_error(stock_gradient(narrow, prompt, responses), wanted) < 1e-5
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


def test_the_reference_takes_no_kernel_from_another_package():
    wrapped = modeling_qwen3_5.torch_chunk_gated_delta_rule
    with as_reference(tiny_model("qwen3_5_text")):
        for function in (modeling_qwen3_5.torch_chunk_gated_delta_rule, modeling_qwen3_5.causal_conv1d_fn):
            assert function.__code__.co_filename == modeling_qwen3_5.__file__
    assert modeling_qwen3_5.torch_chunk_gated_delta_rule is wrapped
