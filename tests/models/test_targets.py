import json
from pathlib import Path

import pytest
from peft import LoraConfig, PeftModel, get_peft_model

from longstraw import UserError, export_run
from longstraw.models.targets import adapted, add_lora
from tests.runs import outcome
from tests.tiny import saved, tiny_model

MLP = {"gate_proj", "up_proj", "down_proj"}
LATENT = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"}  # and not kv_b_proj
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


@pytest.mark.parametrize(
    ("ours", "pefts"),
    [
        (["q_proj", "v_proj"], ["q_proj", "v_proj"]),
        (["layers.1.mlp.up_proj"], ["layers.1.mlp.up_proj"]),
        ([r".*layers\.[02]\.self_attn\.[qk]_proj"], r".*layers\.[02]\.self_attn\.[qk]_proj"),
        (["all-linear"], "all-linear"),
    ],
    ids=["names", "one layer", "a pattern", "all-linear"],
)
def test_lora_target_modules_chooses_the_layers_that_peft_does(ours, pefts):
    wanted = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules=pefts))
    assert add_lora(tiny_model(), 4, 8, False, ours).state_dict().keys() == wanted.state_dict().keys()


@pytest.mark.parametrize("target", ["qproj", "proj", "lm_head", "gate", "wq_b", "("])
def test_a_target_that_is_no_layer_to_adapt_is_refused(target):
    with pytest.raises(UserError, match=r"lora_target_modules has .* down_proj, gate_proj, kv_a_proj_with_mqa"):
        add_lora(tiny_model("glm_moe_dsa"), 4, 8, False, ["o_proj", target])


def test_the_setting_must_agree_with_an_adapter_that_the_model_has(train):
    trainer, _ = train(lora_target_modules=["q_proj", "v_proj"], num_steps=1)
    assert adapted(trainer.model) == {"q_proj": 3, "v_proj": 3}
    trainer.train()
    for others in (["q_proj"], ["q_proj", "v_proj", "o_proj"]):
        with pytest.raises(UserError, match="the model's own adapter differs"):
            train(model=trainer.model, lora_target_modules=others)


def test_a_run_from_before_the_setting_keeps_kv_b_proj_and_its_export_says_to_merge(train, capsys):
    latent = {"model_name": saved(tiny_model("deepseek_v3", num_hidden_layers=1))}
    train(**latent, output_dir="whole", lora_target_modules="all-linear")
    train(**latent, output_dir="old", lora_target_modules="all-linear", num_steps=1)
    identity = json.loads(Path("old/identity.json").read_text())
    del identity["settings"]["lora_target_modules"]
    Path("old/identity.json").write_text(json.dumps(identity))
    trainer, _ = train(**latent, output_dir="old", resume=True)
    assert "kv_b_proj" in adapted(trainer.model) and outcome("old") == outcome("whole")

    train(**latent, output_dir="new", num_steps=1)
    for run, merge, warns in (("old", False, True), ("old", True, False), ("new", False, False)):
        capsys.readouterr()
        export_run(run, f"{run}-{merge}", merge=merge)
        assert ("For vLLM, export with --merge" in capsys.readouterr().err) == warns
