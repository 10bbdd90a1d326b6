"""Stock code that a patch or a release has changed: the engine follows it exactly, or refuses it by name."""

import functools
import json
import re
import warnings
from pathlib import Path

import pytest
import torch
from peft.tuners import lora
from transformers import AttentionInterface, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaIndexer
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import longstraw
from longstraw.engine.verify import admission, miniature
from longstraw.engine.verify.admission import attach
from longstraw.models.fused.find import FusedForwards
from longstraw.models.targets import add_lora
from tests import supervised
from tests.layouts import job, run_on_ranks
from tests.tiny import VOCAB, engine_error, perturbed, random_ids, saved, tiny_model

PROMPT, RESPONSES = random_ids(30), [random_ids(5, seed=1)]


def then(function, change):
    """Return a disguised wrapper that applies `change` to the result of `function`."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return change(function(*args, **kwargs))

    return wrapper


def scaled(function, factor=0.9):
    return then(function, lambda output: factor * output)


def with_scaled_gradient(output):
    return 0.9 * output + 0.1 * output.detach()


def refused(naming):
    return pytest.raises(longstraw.UnsupportedModelError, match=re.escape(naming))


def fused_classes(model):
    return {type(module) for module in FusedForwards().find(model.modules())}


@pytest.mark.parametrize(
    "change",
    [lambda out: 0.9 * out, lambda out: 0.999 * out, with_scaled_gradient],
    ids=["by 0.9", "by 0.999", "gradient alone"],
)
@pytest.mark.parametrize("changed", [LlamaMLP, LlamaRMSNorm, lora.Linear], ids=["mlp", "norm", "lora"])
def test_a_changed_class_loses_its_fused_forward_with_one_warning(changed, change, monkeypatch):
    monkeypatch.setattr(changed, "forward", then(changed.forward, change))
    model = tiny_model(lora=True, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=f"fused forward differs .*{changed.__name__}") as caught:
        assert engine_error(model, PROMPT, RESPONSES) < 1e-4
        longstraw.read(model, PROMPT)
    assert len([warning for warning in caught if "fused" in str(warning.message)]) == 1
    assert fused_classes(model) == {LlamaMLP, LlamaRMSNorm, lora.Linear} - {changed}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_change_smaller_than_16_bit_rounding_loses_the_fused_forward(dtype, monkeypatch):
    model = tiny_model().to(dtype)
    assert LlamaMLP in fused_classes(model)
    monkeypatch.setattr(LlamaMLP, "forward", scaled(LlamaMLP.forward, 0.999))
    assert LlamaMLP not in fused_classes(model)


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))


def mlp_that_skips_adapters(self, x):
    return self.down_proj(self.act_fn(x @ self.gate_proj.weight.T) * self.up_proj(x))


def norm_with_epsilon_outside(self, x):
    wide = x.float()
    return self.weight * (wide / (wide.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)).to(x.dtype)


def lora_without_scaling(self, x):
    return self.base_layer(x) + self.lora_B["default"](self.lora_A["default"](x))


@pytest.mark.parametrize(
    ("changed", "forward"),
    [
        (LlamaMLP, clamped_mlp),
        (LlamaMLP, mlp_that_skips_adapters),
        (LlamaRMSNorm, norm_with_epsilon_outside),
        (lora.Linear, lora_without_scaling),
    ],
)
def test_a_change_that_ordinary_inputs_or_a_new_adapter_would_hide_is_found(changed, forward, monkeypatch):
    monkeypatch.setattr(changed, "forward", forward)
    assert changed not in fused_classes(add_lora(tiny_model(), 4, 6, on_experts=False))


def test_a_patch_on_one_mlp_after_the_first_read_unfuses_only_that_one():
    model = tiny_model()
    longstraw.read(model, PROMPT)
    mlps = [block.mlp for block in model.model.layers]
    mlps[1].forward = scaled(mlps[1].forward)
    with pytest.warns(UserWarning, match=r"model\.layers\.1\.mlp \(LlamaMLP\)\."):
        assert engine_error(model, PROMPT, RESPONSES) < 1e-4
    assert list(FusedForwards().find(mlps)) == [mlps[0], mlps[2]]


@pytest.mark.parametrize(
    ("dtype", "factor", "is_large"),
    [
        (torch.float32, 0.9, False),
        (torch.float32, 0.999, False),
        (torch.bfloat16, 0.9, False),
        (torch.float16, 0.999, False),
        (torch.bfloat16, 0.999, True),
    ],
    ids=str,
)
def test_a_scaled_delta_net_is_refused(dtype, factor, is_large, monkeypatch):
    if is_large:  # so that its weights stay in 16 bits
        monkeypatch.setattr(miniature, "_MOST_COPIED", 0)
        monkeypatch.setattr(miniature, "_LARGEST_COMPARED_WEIGHT", 8)
    model = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"]).to(dtype)
    longstraw.read(model, PROMPT)
    monkeypatch.setattr(Qwen3_5GatedDeltaNet, "forward", scaled(Qwen3_5GatedDeltaNet.forward, factor))
    with refused("model.layers.0.linear_attn (Qwen3_5GatedDeltaNet)"):
        longstraw.read(model, PROMPT)


class ScaledDeltaNet(Qwen3_5GatedDeltaNet):
    def forward(self, *args, **kwargs):
        return 0.9 * super().forward(*args, **kwargs)


def scale_instance(module, _monkeypatch):
    module.forward = scaled(module.forward)


def scale_its_gradient(module, _monkeypatch):
    module.forward = then(module.forward, with_scaled_gradient)


def scale_by_subclass(module, _monkeypatch):
    module.__class__ = ScaledDeltaNet


def scale_by_layer_number(module, monkeypatch):
    stock = type(module).forward

    def forward(self, *args, **kwargs):
        return stock(self, *args, **kwargs) * (0.9 if self.layer_idx == module.layer_idx else 1)

    monkeypatch.setattr(type(module), "forward", forward)


def detach_its_decay(module, _monkeypatch):
    stock = module.forward

    def forward(*args, **kwargs):
        module.A_log.requires_grad_(False)
        try:
            return stock(*args, **kwargs)
        finally:
            module.A_log.requires_grad_(True)

    module.forward = forward


@pytest.mark.parametrize(
    "patch", [scale_instance, scale_its_gradient, scale_by_subclass, scale_by_layer_number, detach_its_decay]
)
def test_a_change_to_one_layer_among_equal_ones_is_refused(patch, monkeypatch):
    model = tiny_model("qwen3_5_text", num_hidden_layers=3, layer_types=["linear_attention"] * 3)
    patch(model.model.layers[1].linear_attn, monkeypatch)
    with refused("model.layers.1.linear_attn ("):
        longstraw.read(model, PROMPT)


def test_a_layer_that_skips_an_adapter_is_refused_while_the_adapter_is_still_zero():
    model = add_lora(tiny_model("deepseek_v3", num_hidden_layers=1), 4, 6, False, ["kv_b_proj"])
    attention = model.get_base_model().model.layers[0].self_attn
    stock = attention.expand_kv

    def expand_kv(*latents):
        attention.kv_b_proj.scaling["default"] *= 2
        try:
            return stock(*latents)
        finally:
            attention.kv_b_proj.scaling["default"] /= 2

    attention.expand_kv = expand_kv
    with refused("model.layers.0.self_attn (DeepseekV3Attention)"):
        longstraw.read(model, PROMPT)


def test_a_changed_expansion_of_latents_is_refused(monkeypatch):
    expand_kv = then(DeepseekV3Attention.expand_kv, lambda pair: (pair[0], 0.9 * pair[1]))
    monkeypatch.setattr(DeepseekV3Attention, "expand_kv", expand_kv)
    with refused("gradient is off by"):
        longstraw.read(tiny_model("deepseek_v3", num_hidden_layers=1), PROMPT)


def test_an_indexer_that_selects_other_keys_is_refused(monkeypatch):
    stock = GlmMoeDsaIndexer.forward

    def forward(self, hidden_states, q_resid, *args, **kwargs):
        return stock(self, hidden_states, -q_resid, *args, **kwargs)

    monkeypatch.setattr(GlmMoeDsaIndexer, "forward", forward)
    with refused("model.layers.0.self_attn.indexer (GlmMoeDsaIndexer)"):
        longstraw.read(tiny_model("glm_moe_dsa", num_hidden_layers=1, indexer_types=["full"]), PROMPT)


def test_a_changed_attention_function_is_refused(monkeypatch):
    model = tiny_model()
    longstraw.read(model, PROMPT)
    eager = then(modeling_llama.eager_attention_forward, lambda pair: (0.9 * pair[0], pair[1]))
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager)
    with refused("a patch to transformers or a new release of it"):
        longstraw.read(model, PROMPT)


def test_a_registered_attention_of_the_users_own_is_the_one_compared_with(monkeypatch):
    custom = then(sdpa_attention_forward, lambda pair: (0.9 * pair[0], pair[1]))
    monkeypatch.setitem(AttentionInterface._global_mapping, "scaled", custom)
    model = tiny_model()
    model.set_attn_implementation("scaled")
    with refused("a patch to transformers or a new release of it"):
        longstraw.read(model, PROMPT)


def test_a_changed_mask_is_refused(monkeypatch):
    def blind_to_the_first_token(inputs_embeds, **_):
        tokens = inputs_embeds.size(1)
        mask = torch.full((tokens, tokens), -torch.inf).triu(1)
        mask[1:, 0] = -torch.inf
        return mask[None, None]

    monkeypatch.setattr(modeling_llama, "create_causal_mask", blind_to_the_first_token)
    with refused("mask or bias"):
        longstraw.read(tiny_model(), PROMPT)


def test_a_hook_on_a_wrapper_that_the_engine_does_not_call_is_refused():
    def scale_logits(_module, _inputs, output):
        output.logits = 0.9 * output.logits

    model = tiny_model(lora=True)
    model.register_forward_hook(scale_logits)
    with refused("hook on PeftModelForCausalLM"):
        longstraw.read(model, PROMPT)


def test_changes_to_code_that_the_engine_runs_as_it_is_are_followed(monkeypatch):
    rotate = then(modeling_llama.apply_rotary_pos_emb, lambda pair: (0.9 * pair[0], pair[1]))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    model = tiny_model()
    model.lm_head.forward = then(model.lm_head.forward, torch.tanh)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 0.9 * output)
    assert engine_error(model, PROMPT, RESPONSES) < 1e-4


@pytest.mark.parametrize(
    ("family", "classes"),
    [
        ("llama", [LlamaAttention, LlamaMLP, LlamaRMSNorm, lora.Linear]),
        ("qwen3_5_text", [Qwen3_5GatedDeltaNet]),
        ("glm_moe_dsa", [GlmMoeDsaIndexer]),
        ("deepseek_v3", [DeepseekV3Attention]),
    ],
)
def test_moving_a_forward_into_a_helper_changes_nothing(family, classes, monkeypatch):
    model = tiny_model(family, lora=True)
    plan, fused = longstraw.layer_plan(model), fused_classes(model)
    for cls in classes:
        monkeypatch.setattr(cls, "helper", cls.forward, raising=False)
        if cls in fused:
            monkeypatch.setattr(cls, "forward", lambda self, x: self.helper(x))
        else:
            monkeypatch.setattr(cls, "forward", lambda self, *args, **kwargs: self.helper(*args, **kwargs))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fused forward")
        assert engine_error(model, PROMPT, RESPONSES) < 1e-4
    assert (longstraw.layer_plan(model), fused_classes(model)) == (plan, fused)


def test_a_quantized_model_is_checked_too(monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = saved(tiny_model("qwen3_5_text", hidden_size=64, num_hidden_layers=1, layer_types=["linear_attention"]))
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, dtype=torch.bfloat16)
    model = add_lora(base, 4, 6, on_experts=False)
    longstraw.read(model, PROMPT)
    monkeypatch.setattr(Qwen3_5GatedDeltaNet, "forward", scaled(Qwen3_5GatedDeltaNet.forward))
    with refused("(Qwen3_5GatedDeltaNet)"):
        longstraw.read(model, PROMPT)


def test_the_check_runs_one_of_equal_blocks_and_part_of_the_vocabulary(monkeypatch):
    monkeypatch.setattr(miniature, "_VOCABULARY", 64)
    model, widths, blocks = tiny_model(lora=True, num_hidden_layers=6), set(), []

    def note(module, _inputs, output):
        if isinstance(module, LlamaAttention):
            blocks.append(module.layer_idx)
        elif module is model.get_output_embeddings():
            widths.add(output.size(-1))

    with torch.nn.modules.module.register_module_forward_hook(note):
        attach(model)
    assert [number for number in blocks if number] == [1, 2, 3, 4, 5]  # the one token that counts the layers
    assert widths == {64}
    assert model.get_output_embeddings().weight.size(0) == VOCAB


def test_a_model_that_cannot_do_without_a_block_is_checked_whole():
    model = tiny_model()
    model.model.register_forward_pre_hook(lambda decoder, _: decoder.layers[2].mlp.eval() and None)
    assert engine_error(model, PROMPT, RESPONSES) < 1e-4


def test_a_model_with_few_positions_or_made_in_inference_mode_is_accepted():
    longstraw.read(tiny_model("gpt2", max_position_embeddings=16), PROMPT[:8])
    with torch.inference_mode():
        model = perturbed(tiny_model("gemma", lora=True))
        with longstraw.read(model, PROMPT, gradient="detached") as prompt:
            assert len(prompt.sample(1, 2)) == 1


def test_weights_that_are_not_finite_are_not_taken_for_changed_code():
    model = tiny_model()
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(longstraw.UserError, match="own logits are not finite"):
        attach(model)


def test_the_check_leaves_no_trace():
    model = add_lora(tiny_model("qwen3_5_text").bfloat16(), 4, 6, on_experts=False).train()
    trained = next(weight for weight in model.parameters() if weight.requires_grad)
    trained.grad = gradient = torch.ones_like(trained)
    weights = {name: (weight, weight.clone(), weight.requires_grad) for name, weight in model.named_parameters()}
    modules, random_state = list(model.modules()), torch.get_rng_state()
    attach(model)
    assert torch.get_rng_state().equal(random_state)
    assert list(model.modules()) == modules and all(module.training for module in modules)
    for name, weight in model.named_parameters():
        original, values, requires_grad = weights[name]
        assert weight is original and weight.equal(values) and weight.dtype == values.dtype
        assert weight.requires_grad == requires_grad
        assert weight.grad is (gradient if weight is trained else None)
    assert gradient.eq(1).all()


def test_the_trainers_own_hooks_neither_repeat_the_check_nor_see_it(monkeypatch):
    """On a CPU the memory guard hooks each block, and the balancing loss hooks each router in every step."""
    checks, check = [], admission.require_agreement
    monkeypatch.setattr(admission, "require_agreement", lambda *arguments: checks.append(check(*arguments)))
    model_name = supervised.causal("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    settings = supervised.job("pretrain", model_name=model_name, num_steps=2)
    supervised.train(settings, output_dir="once")
    assert len(checks) == 1
    monkeypatch.setattr(admission.CodeIndex, "fingerprint", lambda *_: [object()])
    supervised.train(settings, output_dir="always")
    assert len(checks) > 3
    once, always = ([line["aux_loss"] for line in supervised.metrics(run)] for run in map(Path, ("once", "always")))
    assert once == always


def test_ranks_with_sharded_weights_and_experts_reach_one_verdict():
    settings = job("qwen-moe", shard_weights=True, expert_parallel=True, lora_rank=0, dtype="bfloat16")
    Path("job.json").write_text(json.dumps({**settings, "rank_timeout": "2m"}))
    run_on_ranks(2, "tests.changed_ranks")
    wanted = {
        "nothing": "^accepted",
        "delta net on rank 1": r"gradient is off .*\(Qwen3_5MoeGatedDeltaNet\).* on rank 1",
        "mlp on both": "^accepted",
        "one layer's experts": r"gradient is off .*layers\.3\.mlp\.experts \(Qwen3_5MoeExperts\)",
        "training with the mlp on rank 0": r"ranks 0 and 1 run different code in model\.layers\.0\.mlp\.shared_expert",
    }
    for rank in range(2):
        verdicts = json.loads(Path(f"verdicts-{rank}.json").read_text())
        for case, pattern in wanted.items():
            assert re.search(pattern, verdicts[case]), (rank, case, verdicts[case])
