"""Training the hybrid, sparse, multimodal, extended and quantized models, and loading what was saved."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import longstraw
from benchmarks.families import build
from longstraw.models.load.quantization import is_4_bit
from longstraw.models.stock import as_reference
from tests.tiny import (
    NEWEST_KINDS,
    VOCAB,
    engine_gradient,
    perturbed,
    random_ids,
    read_rows,
    relative_error,
    require_newest_transformers,
    saved,
    stock_gradient,
    tiny_config,
    tiny_model,
    write_rows,
)

IDS = random_ids(20)
WIDE = {"hidden_size": 64, "intermediate_size": 64}  # bitsandbytes quantizes blocks of 64


def logits(model):
    return model.eval()(input_ids=IDS[None]).logits


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


under_both_names = pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")  # those of the other class


def multimodal(family):
    text = tiny_config(f"{family}_text", vocab_size=260)  # Qwen's tokenizer class adds a token
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision)
    torch.manual_seed(0)
    return perturbed(AutoModelForImageTextToText.from_config(config)).eval()


@pytest.mark.default_cases("hybrid")
@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("qwen3_5_text", {}, {"beta": 0.01}),
        ("glm_moe_dsa", {}, {"beta": 0.01}),
        ("llama", WIDE, {"quantization": "nf4"}),
    ],
    ids=["hybrid", "sparse", "nf4"],
)
def test_training_raises_the_reward(train, family, shape, settings):
    folder, settings = saved(tiny_model(family, **shape)), {**settings, "chunk_size": 64}
    _, result = train(
        low_ids, model_name=folder, num_steps=24, num_generations=128, max_completion_length=1, **settings
    )
    rewards = [line["reward"] for line in read_rows(result.output_dir / "metrics.jsonl")]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.12  # four standard errors


def test_the_layers_and_what_is_trained_are_printed(train, capsys):
    train(model_name=saved(tiny_model("glm_moe_dsa")), lora_experts=True, num_steps=1)
    printed = capsys.readouterr().err
    assert "4 latent, 2 indexer" in printed and "4 q_b_proj" in printed and "3 experts.down_proj" in printed


@pytest.mark.default_cases("qwen3_5")
@under_both_names
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_adapter_of_a_multimodal_checkpoint_loads_onto_it_as_either_class(train, family):
    original = multimodal(family)
    trainer, result = train(model_name=saved(original), lora_experts=family.endswith("moe"))
    final, wanted = result.output_dir / "final", logits(trainer.model)
    assert not any("visual" in name for name, _ in trainer.model.named_parameters())
    assert not torch.allclose(wanted, logits(original), atol=1e-3)
    for loaded in (
        PeftModel.from_pretrained(original, final),
        AutoPeftModelForCausalLM.from_pretrained(final),
        AutoModelForCausalLM.from_pretrained(final),
    ):
        torch.testing.assert_close(logits(loaded), wanted)


@pytest.mark.default_cases("text class")
@under_both_names
@pytest.mark.parametrize("direction", [1, -1], ids=["text class", "multimodal class"])
def test_so_does_that_of_either_class_passed_in(train, direction):
    folder = saved(multimodal("qwen3_5"))
    trained, other = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoModelForImageTextToText)[::direction]
    )
    trainer, result = train(model=trained, model_name=None)
    torch.testing.assert_close(
        logits(PeftModel.from_pretrained(other, result.output_dir / "final")), logits(trainer.model)
    )


def test_all_weights_of_a_multimodal_checkpoint_train_and_load(train):
    trainer, result = train(model_name=saved(multimodal("qwen3_5")), lora_rank=0)
    loaded = AutoModelForCausalLM.from_pretrained(result.output_dir / "final")
    torch.testing.assert_close(logits(loaded), logits(trainer.model))


@pytest.mark.default_cases("kimi_k25-0")
@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize("family", ["kimi_k25", "glm5_next"])
def test_a_checkpoint_with_no_causal_class_trains_and_exports(train, family, lora_rank):
    require_newest_transformers()
    original = build(family)
    original.resize_token_embeddings(VOCAB, mean_resizing=False)
    trainer, result = train(model_name=saved(original), lora_rank=lora_rank, num_steps=1)
    assert {weight.requires_grad for name, weight in trainer.model.named_parameters() if "vis" in name} == {False}
    longstraw.export_run(result.output_dir, "whole", merge=bool(lora_rank))
    wanted = logits(trainer.model)
    torch.testing.assert_close(logits(AutoModelForImageTextToText.from_pretrained("whole")), wanted, atol=1e-4, rtol=0)
    assert not torch.allclose(wanted, logits(original), atol=1e-3)


@pytest.mark.default_cases("deepseek_v4")
@pytest.mark.parametrize("family", NEWEST_KINDS)
def test_the_newest_kinds_load_and_train_in_bfloat16_beside_their_float32_weights(train, family):
    folder = saved(tiny_model(family, num_experts_per_tok=4, index_topk=60, indexer_budget=60))
    _, result = train(model_name=folder, dtype="bfloat16", num_steps=1)
    (step,) = read_rows(result.output_dir / "metrics.jsonl")
    assert step["grad_norm"] > 0 and step["sampling/sampling_logp_difference/mean"] < 0.05


def test_a_loaded_multimodal_model_is_exact():
    model, responses = multimodal("qwen3_5"), [random_ids(4, seed=1)]
    found = engine_gradient(model, IDS, responses, chunk_size=8)
    assert relative_error(found, stock_gradient(model, IDS, responses)) < 1e-4


@pytest.mark.default_cases("lora-loaded", "all weights-passed in")
@pytest.mark.parametrize("passed_in", [False, True], ids=["loaded", "passed in"])
@pytest.mark.parametrize("lora_rank", [4, 0], ids=["lora", "all weights"])
def test_yarn_is_printed_recorded_and_saved(train, tmp_path, capsys, lora_rank, passed_in):
    base = tiny_model(max_position_embeddings=32)
    folder, rows = saved(base), write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 20}])
    settings = {"model_name": folder, "train_data": rows, "max_context_length": 128, "lora_rank": lora_rank}
    trainer, result = train(model=base if passed_in else None, **settings)
    assert "own 32, extended with YaRN" in capsys.readouterr().err
    assert json.loads((result.output_dir / "run.json").read_text())["rope_parameters"]["factor"] == 4

    final = trainer.train().output_dir / "final"  # a second run has it too
    config = AutoConfig.from_pretrained(final / "base_config" if lora_rank else final)
    assert config.rope_parameters["rope_type"] == "yarn"
    loaded = AutoModelForCausalLM.from_pretrained(folder if lora_rank else final, config=config)
    torch.testing.assert_close(
        logits(PeftModel.from_pretrained(loaded, final) if lora_rank else loaded), logits(trainer.model)
    )


@pytest.mark.default_cases("llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "glm_moe_dsa", "deepseek_v4", "nemotron_h"])
def test_nf4_is_exact_for_the_quantized_model(train, family):
    trainer, result = train(model_name=saved(tiny_model(family, **WIDE)), quantization="NF4", beta=0.1)
    model, responses = trainer.model, [random_ids(4, seed=1)]
    quantized = {name for name, weight in model.named_parameters() if weight.dtype == torch.uint8}
    assert quantized and not any("indexer" in name or "lm_head" in name for name in quantized)
    with as_reference(model):
        wanted = stock_gradient(model, IDS, responses)
    assert relative_error(engine_gradient(model, IDS, responses, chunk_size=8), wanted) < 1e-4

    final = result.output_dir / "final"
    quantization = BitsAndBytesConfig.from_dict(json.loads((final / "quantization.json").read_text()))
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("model", quantization_config=quantization), final
    )
    with as_reference(model), as_reference(loaded):
        torch.testing.assert_close(logits(loaded), logits(model))


@pytest.mark.default_cases("nf4")
@pytest.mark.parametrize(
    ("family", "settings"),
    [("starcoder2", {"quantization": "nf4"}), ("qwen3_next", {"lora_experts": True})],
    ids=["nf4", "lora on experts"],
)
def test_an_untested_family_trains_in_16_bits(train, family, settings):
    trainer, _ = train(model_name=saved(tiny_model(family, **WIDE)), dtype="bfloat16", **settings)
    assert torch.float32 not in {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad}


def test_4_bit_weights_that_were_repacked_without_a_gradient_are_refused(train):
    model = train(model_name=saved(tiny_model(**WIDE)), quantization="nf4")[0].model
    next(w for w in model.parameters() if w.dtype == torch.uint8).quant_state.packing_format_for_cpu = True
    with pytest.raises(longstraw.UnsupportedModelError, match="repacked"):
        longstraw.read(model, IDS)


def test_nf4_is_not_applied_silently_to_a_loaded_model(train):
    model = tiny_model()
    with pytest.raises(longstraw.UserError, match="loaded already"):
        train(model=model, quantization="nf4")
    assert not is_4_bit(model)


def with_quantization(folder, settings, change):
    weights = load_file(f"{folder}/model.safetensors")
    save_file(
        {k: v for name, weight in weights.items() for k, v in change(name, weight).items()},
        f"{folder}/model.safetensors",
    )
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config = settings
    config.save_pretrained(folder)
    return folder


def test_an_mxfp4_checkpoint_is_widened(train, capsys):
    def to_ones(name, weight):  # the code 2 is 1.0, and the scale 123 is 2^-4
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: weight}
        shape = (weight.size(0), weight.size(2), weight.size(1) // 32)
        full = lambda shape, value: torch.full(shape, value, dtype=torch.uint8)  # noqa: E731
        return {f"{name}_blocks": full((*shape, 16), 0x22), f"{name}_scales": full(shape, 123)}

    folder = with_quantization(saved(tiny_model("gpt_oss", intermediate_size=32)), {"quant_method": "mxfp4"}, to_ones)
    trainer, _ = train(model_name=folder)
    assert "widened from the checkpoint's mxfp4" in capsys.readouterr().err
    weight = trainer.model.get_base_model().model.layers[0].mlp.experts.down_proj
    assert weight.dtype == torch.float32 and weight.eq(2**-4).all()


def test_an_fp8_checkpoint_is_widened(train):
    def to_fp8(name, weight):
        if not name.endswith("proj.weight"):
            return {name: weight}
        scales = torch.full((weight.size(0) // 16, weight.size(1) // 16), 0.25)
        return {name: (4 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    original = tiny_model()
    folder = with_quantization(saved(original), {"quant_method": "fp8", "weight_block_size": [16, 16]}, to_fp8)
    found, wanted = (
        m.model.layers[0].mlp.up_proj.weight for m in (train(model_name=folder)[0].model.get_base_model(), original)
    )
    assert 0 < relative_error(found, wanted) < 0.05


def test_any_other_quantization_is_refused(train):
    folder = with_quantization(saved(tiny_model()), {"quant_method": "gptq", "bits": 4}, lambda *pair: dict([pair]))
    with pytest.raises(longstraw.UnsupportedModelError, match="quantized by gptq"):
        train(model_name=folder)
