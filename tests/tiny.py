"""Tiny seeded models, a tokenizer for them, and plain autograd as the reference."""

import json

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import longstraw

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 0, 1
VOCAB = 258
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]{% endif %}"
)

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
# Each family's own twist is switched on, so that losing it would show.
_FAMILY_SETTINGS = {
    "cohere": {**_GROUPED, "logit_scale": 0.5},
    "gemma": {**_GROUPED, "head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {**_GROUPED, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "mistral": {**_GROUPED, "sliding_window": None},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
}


def tiny_config(family="llama", **changes):
    tokens = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    return AutoConfig.for_model(family, **{**_SHAPE, **tokens, **_FAMILY_SETTINGS.get(family, _GROUPED), **changes})


def tiny_model(family="llama", lora=False, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    if lora:
        config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
        model = get_peft_model(model, config if lora is True else lora)
    return perturbed(model).eval()


@torch.no_grad()
def perturbed(model, scale=0.15):
    """At stock initialisation attention is nearly uniform and LoRA's B is 0, and both hide mistakes."""
    for parameter in model.parameters():
        parameter.add_(scale * torch.randn_like(parameter))
    return model


def tiny_tokenizer():
    """One token a byte. It adds BOS, its chat template writes BOS too, and its pad token is the end token."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def random_ids(count, seed=0):
    return torch.randint(2, VOCAB, (count,), generator=torch.Generator().manual_seed(seed))


def stock_logprobs(model, prompt, response, temperature=1.0):
    ids = torch.cat([prompt, response.cpu()]).to(model.device)
    logits = model(input_ids=ids[None, :-1], use_cache=False, logits_to_keep=len(response)).logits[0]
    return (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)[
        range(len(response)), response
    ]


def take_gradient(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().double().cpu() for p in trained])
    model.zero_grad()
    return flat


def weighted_loss(logprobs, index):
    """A different weight for each response and token."""
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).add(index).cos()).sum()


def stock_gradient(model, prompt, responses):
    for index, response in enumerate(responses):
        weighted_loss(stock_logprobs(model, prompt, response), index).backward()
    return take_gradient(model)


def engine_gradient(model, prompt_ids, responses, **options):
    with longstraw.read(model, prompt_ids, **options) as prompt:
        for index, response in enumerate(responses):
            weighted_loss(prompt.logprobs(response), index).backward()
        prompt.backward()
    return take_gradient(model)


def relative_error(found, wanted):
    assert wanted.norm() > 0
    return ((found - wanted).norm() / wanted.norm()).item()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def varied(completion_ids, **_):
    """A reward that differs within a group."""
    return [float(sum(ids) % 11) for ids in completion_ids]
