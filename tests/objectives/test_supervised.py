"""The loss and the gradient of each supervised objective, against the stock model's own, however a step is split."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDPMScheduler,
    PNDMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UniPCMultistepScheduler,
)
from PIL import Image
from transformers import AutoModel, AutoModelForMaskedLM

from longstraw import LongStrawConfig, LongStrawTrainer
from longstraw.objectives.supervised.diffusion import Diffusion
from longstraw.objectives.supervised.mlm import Mlm
from tests.supervised import UNET, encoder, in_optimizer_order, job, metrics, train, word_tokenizer
from tests.tiny import BOS, EOS, read_rows, relative_error, tiny_model, tiny_tokenizer, write_rows

SPLITS = [
    {},
    {"batch_size": 1, "gradient_accumulation_steps": 5},
    {"chunk_size": 7, "kept_tokens": 14},
    {"chunk_size": 16, "replay_tokens": 48, "capsule_ratio": 0.0},
]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def stock_rows(settings):
    """The first five, as ids and labels."""
    rows = read_rows(Path(settings["train_data"]))

    def encode(text):
        return tiny_tokenizer()(text, add_special_tokens=False).input_ids

    if settings["objective"] == "sft":
        pairs = [([BOS, *encode(row["prompt"])], [*encode(row["completion"]), EOS]) for row in rows[:5]]
        return [(prompt + completion, [-100] * len(prompt) + completion) for prompt, completion in pairs]
    stream = [token for row in rows for token in (BOS, *encode(row["text"]), EOS)]
    return [(stream[start : start + 50],) * 2 for start in range(0, 250, 50)]


@pytest.mark.default_cases("tied llama-sft", "gemma2-sft", "balanced qwen3_moe-pretrain")
@pytest.mark.parametrize("objective", ["sft", "pretrain"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3_5_text", {"lora": True}),
        ("gemma2", {}),
        ("glm_moe_dsa", {"lora": True}),
        ("qwen3_moe", BALANCED),
    ],
    ids=["tied llama", "qwen3_5_text with lora", "gemma2", "glm_moe_dsa with lora", "balanced qwen3_moe"],
)
def test_the_next_token_gradient_is_the_stock_one_for_any_split(objective, family, changes, step_gradients):
    settings, model = job(objective, model_name=None, lora_rank=4 * ("lora" in changes)), tiny_model(family, **changes)
    rows, stock = stock_rows(settings), copy.deepcopy(model)
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = (pad([torch.tensor(own) for own in part], True, -100) for part in zip(*rows, strict=True))
    output = stock(input_ids=ids.clamp(min=0), attention_mask=ids >= 0, labels=labels, use_cache=False)
    output.loss.backward()
    for split in SPLITS:
        config = LongStrawConfig(**settings | split | {"learning_rate": 0, "save_steps": 0})
        (line,) = metrics(LongStrawTrainer(config, model=model, tokenizer=tiny_tokenizer()).train().output_dir)
        assert relative_error(step_gradients[-1], in_optimizer_order(stock)) < 2e-5, split
        assert line["loss"] + 0.5 * line.get("aux_loss", 0) == pytest.approx(output.loss.item(), rel=1e-5)
        assert (line["tokens/swept"] > 0) == ("chunk_size" in split) and ("aux_loss" in line) == (changes == BALANCED)
        assert line["trained_tokens"] == (labels[:, 1:] >= 0).sum()


@pytest.fixture
def calls(monkeypatch):
    """Records what a method gave in step 1 of the last run, by the example's index."""

    def watch(kind, name):
        found, original = {}, getattr(kind, name)

        def recorded(self, example):
            result = original(self, example)
            if self.step == 1:
                found[int(example["index"][0])] = example, result
            return result

        monkeypatch.setattr(kind, name, recorded)
        return found

    return watch


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "deberta-v2"])
def test_the_masked_gradient_is_the_stock_one_for_any_split(family, calls, step_gradients):
    masks = calls(Mlm, "masked")
    settings = job("mlm", model_name=encoder(family, family), batch_size=99, mlm_probability=0.4)
    stock = AutoModelForMaskedLM.from_pretrained(family)
    off = {name: 0.0 for name, value in stock.config.to_dict().items() if "drop" in name and value}
    runs = [train(settings, config_overrides=off, replay_batch_size=size) for size in (99, 3)]
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([inputs for _, (inputs, _) in masks.values()], True, -100)
    labels = pad([torch.tensor(one["ids"]).long().where(own, -100) for one, (_, own) in masks.values()], True, -100)
    loss = stock(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), labels=labels).loss
    loss.backward()
    assert (ids < 0).any() and (ids[:, 0] == 2).all() and (labels[labels >= 0] > 4).all()
    assert 0.3 < (labels >= 0).sum() / (ids > 3).sum() < 0.5 and 0.65 < (ids[labels >= 0] == 4).float().mean() < 0.95
    for run, found in zip(runs, step_gradients, strict=True):
        assert relative_error(found, in_optimizer_order(stock)) < 2e-5
        assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("objective", ["mlm", "diffusion"])
def test_dropout_is_on_and_the_same_for_any_split(objective, step_gradients):
    encoder("bert", "deberta-v2", relative_attention=True, pos_att_type=["c2p"])  # it drops from a shared table too
    off = {"dropout": 0.0} if objective == "diffusion" else {"hidden_dropout_prob": 0.0}
    for changes in ({}, {"batch_size": 1, "gradient_accumulation_steps": 5}, {"config_overrides": off}):
        train(job(objective), **changes)
    whole, split, without = step_gradients
    assert relative_error(split, whole) < 2e-5 and relative_error(without, whole) > 1e-2


def pipeline(prediction_type):
    torch.manual_seed(0)
    unet = UNet2DConditionModel.from_config(
        UNET | {"sample_size": 4, "in_channels": 4, "out_channels": 4, "dropout": 0}
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(block_out_channels=[4, 4], norm_num_groups=2, **blocks)
    tokenizer, text_encoder = word_tokenizer(), AutoModel.from_pretrained(encoder("captions", kind=AutoModel))
    tokenizer.model_max_length, text_encoder.config.use_attention_mask = 8, True
    kind = UniPCMultistepScheduler if prediction_type == "sample" else PNDMScheduler  # which cannot sample from that
    scheduler = kind(beta_schedule="scaled_linear", prediction_type=prediction_type, steps_offset=1)
    found = StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)
    found.save_pretrained("pipeline")
    return found


@pytest.mark.default_cases("epsilon")
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_the_diffusion_loss_is_the_schedulers_own(prediction_type, calls, step_gradients):
    draws, stock = calls(Diffusion, "draws"), pipeline(prediction_type)
    settings = job("diffusion", model_name="pipeline", init="pretrained", text_encoder_name=None, condition_dropout=0.4)
    run = train(settings, max_context_length=None, batch_size=7, replay_batch_size=3)
    rows, scheduler = read_rows(Path("pictures.jsonl")), DDPMScheduler.from_config(stock.scheduler.config)
    times, dropped, noise, spread = map(torch.stack, zip(*(draws[i][1] for i in range(7)), strict=True))
    with torch.no_grad():
        found = stock.vae.encode(
            stock.image_processor.preprocess([Image.open(row["image"]) for row in rows])
        ).latent_dist
        clean = (found.mean + found.std * spread) * stock.vae.config.scaling_factor
        captions = ["" if is_dropped else row["caption"] for row, is_dropped in zip(rows, dropped, strict=True)]
        text, _ = stock.encode_prompt(captions, "cpu", 1, False)
    kept = scheduler.alphas_cumprod[times, None, None, None]
    noisy = kept.sqrt() * clean + (1 - kept).sqrt() * noise
    wanted = {"epsilon": noise, "sample": clean, "v_prediction": kept.sqrt() * noise - (1 - kept).sqrt() * clean}
    loss = torch.nn.functional.mse_loss(stock.unet(noisy, times, text).sample, wanted[prediction_type])
    loss.backward()
    assert 0 < dropped.sum() < 7 and metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(step_gradients[0], in_optimizer_order(stock.unet)) < 2e-5

    trained = StableDiffusionPipeline.from_pretrained(run / "final")
    assert trained("a box", num_inference_steps=4).images[0].size == (8, 8)
    assert type(trained.scheduler) is type(stock.scheduler)
    assert not trained.unet.conv_in.weight.equal(stock.unet.conv_in.weight)
    assert Image.open(run / "samples/step-000001.png").size == (32, 32)


def test_stored_latents_and_embeddings_give_the_loss_of_their_images_and_captions():
    settings = job("diffusion", condition_dropout=0.5)
    trainer = LongStrawTrainer(LongStrawConfig(**settings))
    wanted, model, rows = metrics(trainer.train().output_dir)[0]["loss"], trainer.model, []
    for i, row in enumerate(read_rows(Path("pictures.jsonl"))):
        np.save(f"{i}.npy", np.asarray(Image.open(row["image"])).transpose(2, 0, 1) / 127.5 - 1)
        rows.append(
            {
                "latents": f"{i}.npy",
                "text_embeddings": model.embed([model.tokenizer(row["caption"]).input_ids]).tolist(),
            }
        )
    settings["train_data"] = str(write_rows(Path("stored.jsonl"), rows))
    assert metrics(train(settings))[0]["loss"] == pytest.approx(wanted, rel=1e-5)
    bare = train(settings, text_encoder_name=None)
    assert json.loads((bare / "final/model_index.json").read_text())["text_encoder"] == [None, None]


def test_a_denoisers_lora_is_merged_into_what_is_saved():
    trainer = LongStrawTrainer(LongStrawConfig(**job("diffusion", lora_rank=2, learning_rate=0.1)))
    saved = UNet2DConditionModel.from_pretrained(trainer.train().output_dir / "final", subfolder="unet")
    inputs = torch.randn(1, 3, 8, 8), 5, torch.randn(1, 4, 16)
    assert relative_error(saved(*inputs).sample, trainer.model.unet.eval()(*inputs).sample) < 1e-5
    assert {"lora_" in name for name, weight in trainer.model.named_parameters() if weight.requires_grad} == {True}
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
