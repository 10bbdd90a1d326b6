from pydoc_data.topics import topics

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstraw
from tests.tiny import SMOL, engine_gradient, relative_error, stock_gradient


@pytest.fixture(scope="module")
def smol():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.005)
    return model, AutoTokenizer.from_pretrained(SMOL)(topics["specialnames"][:15000], return_tensors="pt").input_ids[0]


@pytest.mark.default_cases("300_tokens")
@pytest.mark.parametrize("length", [300, 2000], ids="{}_tokens".format)
def test_the_gradient_is_exact(smol, length):
    model, ids = smol
    prompt, responses = ids[:length], [ids[length : length + 32]]
    error = relative_error(
        engine_gradient(model, prompt, responses, chunk_size=min(512, length // 2)),
        stock_gradient(model, prompt, responses),
    )
    print(f"relative error {error:.1e}")
    assert error < 1e-4


def test_greedy_equals_stock_generate(smol):
    model, ids = smol
    wanted = model.generate(input_ids=ids[None, :300], max_new_tokens=24, do_sample=False)[0, 300:]
    with longstraw.read(model, ids[:300], chunk_size=128) as prompt:
        assert prompt.sample(1, 24, temperature=0)[0].tolist() == wanted.tolist()
