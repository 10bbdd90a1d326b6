import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig

from longstraw.compat.pretrained import NAME_OR_PATH_KEY, attention_implementation, float32_patterns
from longstraw.errors import UnsupportedModelError
from tests.tiny import tiny_model


def test_every_layer_calls_the_named_attention_only_inside_the_block(monkeypatch):
    model, ids, layers = tiny_model(), torch.arange(5).unsqueeze(0), []

    def attention(module, query, *_args, **_kwargs):
        layers.append(module.layer_idx)
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "spy", attention)
    stock = model(ids).logits
    with attention_implementation(model.config, "spy"):
        model(ids)
    assert torch.equal(model(ids).logits, stock)
    assert layers == [0, 1, 2]


def test_a_config_that_ignores_the_replacement_is_refused(monkeypatch):
    config = LlamaConfig()
    monkeypatch.setattr(LlamaConfig, "_attn_implementation", "sdpa")
    with pytest.raises(UnsupportedModelError, match="cannot replace"), attention_implementation(config, "spy"):
        pass


def test_only_one_key_tells_where_a_config_came_from():
    here, there = (LlamaConfig(name_or_path=path).to_dict() for path in ("here", "there"))
    assert [key for key in here if here[key] != there[key]] == [NAME_OR_PATH_KEY]


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_patterns_name_the_tensors_that_load_in_float32(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    tensors, patterns = model.state_dict(), float32_patterns(model)
    wide = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert wide
    assert wide == {name for name in tensors if any(pattern in name for pattern in patterns)}
