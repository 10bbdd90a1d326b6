"""Tiny models and rows for sft, pretrain, mlm and diffusion. Each is written once into the working folder."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, BertTokenizer

from longstraw import LongStrawConfig, LongStrawTrainer
from tests.tiny import perturbed, read_rows, saved, tiny_model, write_rows

WORDS = "a red green blue box on the under ball is big small and then it fell".split()
UNET = {
    "_class_name": "UNet2DConditionModel",
    "sample_size": 8,
    "in_channels": 3,
    "out_channels": 3,
    "block_out_channels": [8, 16],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 16,
    "dropout": 0.1,
}
_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
_SHARED = {
    "device": "cpu",
    "dtype": "float32",
    "num_steps": 1,
    "batch_size": 5,
    "shuffle_dataset": False,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow the rounding of a gradient near 0 up to a whole step
    "max_grad_norm": 0,
    "save_steps": 1,
    "peak_tflops": 1,
}


def sentence(count, seed):
    return " ".join(np.random.RandomState(seed).choice(WORDS, count))


def word_tokenizer():
    return BertTokenizer({word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])})


def encoder(folder, family="bert", kind=AutoModelForMaskedLM, **changes):
    if not Path(folder).exists():
        torch.manual_seed(0)
        shape = {**_BERT, "intermediate_size": 24, "hidden_dim": 24, "vocab_size": 5 + len(WORDS), "pad_token_id": 0}
        perturbed(kind.from_config(AutoConfig.for_model(family, **shape | changes))).save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
    return folder


def causal(family="llama", **changes):
    return family if Path(family).exists() else saved(tiny_model(family, **changes), family)


def texts():
    return str(write_rows(Path("texts.jsonl"), [{"text": sentence(3 + 7 * i % 23, i)} for i in range(12)]))


def pictures():
    rows = [{"image": f"{i}.png", "caption": sentence(1 + i % 4, i)} for i in range(7)]
    for i, row in enumerate(rows):
        Image.fromarray(np.random.RandomState(i).randint(256, size=(8, 8, 3), dtype=np.uint8)).save(row["image"])
    return str(write_rows(Path("pictures.jsonl"), rows))


def job(objective, **changes):
    if objective == "sft":
        rows = [
            {"prompt": sentence(1 + 5 * i % 14, i), "completion": " " + sentence(1 + i**2 % 9, 9)} for i in range(7)
        ]
        own = {"train_data": str(write_rows(Path("pairs.jsonl"), rows)), "model_name": causal(), "lora_rank": 4}
    elif objective == "diffusion":
        Path("unet.json").write_text(json.dumps(UNET))
        own = {"train_data": pictures(), "model_name": "unet.json", "init": "random", "num_inference_steps": 2}
        own |= {"text_encoder_name": encoder("captions", kind=AutoModel), "max_context_length": 8}
    elif objective == "pretrain":
        own = {"train_data": texts(), "model_name": causal(), "max_context_length": 50}
    else:
        own = {"train_data": texts(), "model_name": encoder("bert")}
    return {**_SHARED, "objective": objective, **own, **changes}


def train(settings, **changes):
    return LongStrawTrainer(LongStrawConfig(**settings | changes)).train().output_dir


def metrics(run):
    return read_rows(Path(run) / "metrics.jsonl")


def in_optimizer_order(model):
    """Its gradient, as `step_gradients` has one."""
    trained = sorted((p for p in model.parameters() if p.requires_grad), key=lambda p: p.ndim < 2)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().double() for p in trained])
