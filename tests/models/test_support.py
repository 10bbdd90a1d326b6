import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM
from transformers.masking_utils import chunked_causal_mask_function

import longstraw
from longstraw.models.layers.masks import describe_mask, window_of
from tests.tiny import random_ids, stock_logprobs, tiny_config, tiny_model

PROMPT = random_ids(9)
TWO_SCALES = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0, "short_mscale": 1.0, "long_mscale": 1.3}


class Rescaled(LlamaForCausalLM):
    def forward(self, input_ids, **arguments):
        return super().forward(input_ids.flip(1), **arguments)


def on_meta():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: tiny_model("qwen3_5_text", LoraConfig(target_modules=["conv1d"], r=80)), "adapter on the convolution"),
        (lambda: tiny_model("granitemoehybrid", LoraConfig(target_modules=["conv1d"], r=88)), "adapter on the conv"),
        (lambda: tiny_model("deepseek_v3", LoraConfig(target_modules=["kv_b_proj"], lora_bias=True)), "not one matrix"),
        (lambda: tiny_model("phimoe", rope_parameters=TWO_SCALES), "changes with the length"),
        (lambda: tiny_model("deepseek_v4", LoraConfig(target_modules=["o_a_proj"])), "adapter on o_a_proj"),
        (lambda: tiny_model("llama4_text", LoraConfig(target_modules=["router"])), "adapter on router"),
        (lambda: tiny_model(is_causal=False), "bidirectional"),
        (lambda: tiny_model("gemma", use_bidirectional_attention=True), "bidirectional"),
        (lambda: tiny_model("gpt2", add_cross_attention=True), "cross-attention"),
        (lambda: AutoModel.from_config(tiny_config()), "not a stock causal LM"),
        (lambda: Rescaled(tiny_config()), "not a stock causal LM"),
        (lambda: torch.nn.Linear(2, 2), "not a transformers or PEFT model"),
        (
            lambda: get_peft_model(tiny_model(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
            "PREFIX",
        ),
        (lambda: tiny_model(lora=LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5])), "activated LoRA"),
        (on_meta, "meta"),
    ],
)
def test_what_is_not_implemented_is_refused_with_its_cause(build, cause):
    model = build()
    with pytest.raises(longstraw.UnsupportedModelError, match=cause):
        longstraw.read(model, PROMPT)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ({"position_bias": torch.zeros(1)}, "position_bias"),
        ({"sliding_window": 4}, "which its mask does not have"),
        ({"attention_mask": torch.ones(1, 1, 1, 1)}, "mask or bias"),
    ],
)
def test_an_attention_argument_that_the_config_did_not_reveal_is_refused(argument, cause):
    model = tiny_model()
    model.model.layers[2].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, **argument}), with_kwargs=True
    )
    with pytest.raises(longstraw.UnsupportedModelError, match=cause):
        longstraw.read(model, PROMPT)


def test_a_mask_of_blocks_that_transformers_did_not_make_is_not_taken_for_a_window():
    mask = describe_mask(chunked_causal_mask_function(8, torch.zeros(1, dtype=torch.long)), local_size=8)
    with pytest.raises(longstraw.UnsupportedModelError, match="neither causal nor"):
        window_of(mask, None)


def test_a_hook_inside_a_lora_layer_still_runs():
    model = tiny_model(lora=True)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    layer.base_layer.register_forward_hook(lambda _, __, output: 3 * output)
    with longstraw.read(model, PROMPT) as prompt:
        torch.testing.assert_close(prompt.logprobs(PROMPT), stock_logprobs(model, PROMPT, PROMPT))
