import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longstraw import UnsupportedModelError, UserError
from longstraw.models.rope import extend_in_place, with_longer_context
from tests.tiny import engine_gradient, random_ids, relative_error, saved, stock_gradient, tiny_config, tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
SCALED = {
    "llama": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3},
    "deepseek_v3": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    "gemma3_text": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}


@pytest.mark.parametrize("family", [*SCALED, "qwen3_5_text", "glm_moe_dsa", "gpt_oss", "phi3"])
def test_a_model_extended_in_place_is_the_one_that_its_saved_config_loads_and_is_exact(family):
    own = {"rope_parameters": SCALED[family]} if family in SCALED else {}
    model, ids, responses = tiny_model(family, **own), random_ids(50), [random_ids(4, seed=1)]
    model.save_pretrained("weights")
    before = model(ids[None]).logits
    config = with_longer_context(model.config, 2**20)
    config.save_pretrained("extended")
    extend_in_place(model, config)

    loaded = AutoModelForCausalLM.from_pretrained("weights", config=AutoConfig.from_pretrained("extended"))
    torch.testing.assert_close(model(ids[None]).logits, loaded(ids[None]).logits)
    assert not torch.allclose(model(ids[None]).logits, before, atol=1e-3)
    found = engine_gradient(model, ids, responses, chunk_size=8)
    assert relative_error(found, stock_gradient(loaded, ids, responses)) < 1e-4


@pytest.mark.parametrize(("own", "factor", "original"), [({}, 4.0, 512), ({"rope_parameters": YARN}, 16.0, 128)])
def test_the_factor_reaches_the_new_length(own, factor, original):
    config = with_longer_context(tiny_config(**own), 2048)
    rope = config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("yarn", factor, original)
    assert config.max_position_embeddings == 2048


def test_yarn_acts_on_the_frequencies_that_the_model_was_trained_with():
    model = tiny_model(head_dim=64, rope_parameters={**SCALED["llama"], "original_max_position_embeddings": 512})
    model.config.max_position_embeddings = 4096
    trained = model.model.rotary_emb.inv_freq.clone()
    extend_in_place(model, with_longer_context(model.config, 4 * 4096))
    rotary = model.model.rotary_emb
    assert (trained / rotary.inv_freq)[[0, -1]].tolist() == pytest.approx([1, 4])
    assert rotary.attention_scaling == pytest.approx(1 + 0.1 * math.log(4))


def test_hunyuans_dynamic_rope_is_exact_past_its_length_where_it_is_fixed():
    rope = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 1e4}
    model = tiny_model("hunyuan_v1_dense", head_dim=8, max_position_embeddings=64, rope_parameters=rope)
    ids, responses = random_ids(100), [random_ids(4, seed=1)]
    if model.model.rotary_emb.rope_type == "dynamic":  # transformers 5.17 rescales it past that length
        with pytest.raises(UnsupportedModelError, match="changes with the length"):
            engine_gradient(model, ids, responses, chunk_size=16)
        return
    found = engine_gradient(model, ids, responses, chunk_size=16)
    assert relative_error(found, stock_gradient(model, ids, responses)) < 1e-4


def test_a_family_that_takes_neither_form_of_yarn_gets_a_message():
    with pytest.raises(UserError, match="cannot be extended"):
        with_longer_context(tiny_config("phimoe"), 4096)


def test_the_rope_of_deepseeks_sliding_layers_is_not_extended():
    rope = with_longer_context(tiny_config("deepseek_v4"), 4096).rope_parameters
    assert (rope["main"]["rope_type"], rope["compress"]["rope_type"]) == ("default", "yarn")


def test_a_model_with_no_positions_runs_past_its_length_as_it_is(train, capsys):
    train(model_name=saved(tiny_model("nemotron_h", max_position_embeddings=16)), max_context_length=200, num_steps=1)
    assert "YaRN" not in capsys.readouterr().err
