import pytest
from peft import PeftModel

from longstraw import UserError
from longstraw.models.targets import adapted, add_lora
from tests.tiny import tiny_model

MLP = {"gate_proj", "up_proj", "down_proj"}
LATENT = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
RECURRENT = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}


@pytest.mark.parametrize("on_experts", [False, True])
@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("glm_moe_dsa", LATENT | MLP | {f"shared_experts.{name}" for name in MLP}),
        ("qwen3_5_moe_text", ATTENTION | RECURRENT | {f"shared_expert.{name}" for name in MLP}),
        ("gpt_oss", ATTENTION),
    ],
)
def test_no_router_or_indexer_is_adapted_and_stock_peft_agrees(family, names, on_experts):
    model = add_lora(tiny_model(family), 4, 8, on_experts)
    assert set(adapted(model)) == names | ({"experts.gate_up_proj", "experts.down_proj"} if on_experts else set())
    model.save_pretrained("adapter")
    assert adapted(PeftModel.from_pretrained(tiny_model(family), "adapter")) == adapted(model)


def test_a_dense_model_has_no_experts_to_adapt():
    assert adapted(add_lora(tiny_model(), 4, 8, False)) == dict.fromkeys(ATTENTION | MLP, 3)
    with pytest.raises(UserError, match="no routed experts"):
        add_lora(tiny_model(), 4, 8, True)
