"""Tiny seeded models, a tokenizer for them, and plain autograd as the reference."""

import json

import pytest
import torch
import transformers
from packaging.version import Version
from peft import get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import longstraw
from longstraw.models.targets import add_lora

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 0, 1
VOCAB = 258
EVERY_LAYER = ["all-linear"]  # the LoRA targets that include kv_b_proj, which the engine treats in a way of its own
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker | default('assistant') }}]{% endif %}"
)

NEWEST_KINDS = ["nemotron_h", "granitemoehybrid", "lfm2", "kimi_linear", "qwen4_text", "deepseek_v4", "llama4_text"]

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWED = {**_GROUPED, "head_dim": 16, "sliding_window": 11}
_ALTERNATING = {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_LATENT = {
    "intermediate_size": 48,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}
# Enough heads that no two keys tie, which the stock model would settle arbitrarily.
_INDEXED = {"index_topk": 9, "index_n_heads": 32, "index_head_dim": 16, "num_hidden_layers": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 16}
_STREAMS_AND_BLOCKS = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 24,
    "indexer_head_dim": 16,
    "indexer_budget": 9,
    "indexer_compress_ratio": 3,
}
_COMPRESSED = {
    "layer_types": ["heavily_compressed_attention", "sliding_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 10},
    "sliding_window": 7,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 3,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 5.0, 9.0, 20.0],
    "original_max_position_embeddings": 30,
}
# Each family's own twist is switched on, so that losing it would show.
_FAMILY_SETTINGS = {
    "cohere": {**_GROUPED, "logit_scale": 0.5},
    "deepseek_v3": _LATENT,
    "deepseek_v4": {**_COMPRESSED, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granitemoehybrid": {
        **_GROUPED,
        **_MAMBA,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "time_step_limit": (0.0, float("inf")),
    },
    "kimi_linear": {
        **{name: value for name, value in _LATENT.items() if name != "n_routed_experts"},
        "num_local_experts": 4,
        "q_lora_rank": None,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_heads": 4,
        "linear_head_dim": 8,
    },
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True, "block_multiple_of": 16},
    "llama4_text": {
        **_GROUPED,
        "head_dim": 16,
        "intermediate_size_mlp": 48,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 11,
        "floor_scale": 7,
        "attn_scale": 0.5,
    },
    "nemotron_h": {
        **_GROUPED,
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "full_attention", "moe", "linear_attention", "mlp"],
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "qwen4_text": {
        **_HYBRID,
        **_STREAMS_AND_BLOCKS,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    },
    "gemma2": {
        **_ALTERNATING,
        "attn_logit_softcapping": 0.7,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
    },
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 9},
    "glm_moe_dsa": {**_LATENT, **_INDEXED, "indexer_types": ["full", "shared", "full", "shared"]},
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": {**_HYBRID, "intermediate_size": 48},
    "qwen3_moe": {**_GROUPED, **_EXPERTS},
    "qwen3_next": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "gemma": {**_GROUPED, "head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {**_GROUPED, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "mistral": _WINDOWED,
    "qwen3": {**_GROUPED, "head_dim": 16},
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
}


def require_newest_transformers():
    if Version(transformers.__version__) < Version("5.27"):
        pytest.skip("the family is not in this release of transformers, or has other parts")


def tiny_config(family="llama", **changes):
    if family in NEWEST_KINDS:
        require_newest_transformers()
    tokens = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    return AutoConfig.for_model(family, **{**_SHAPE, **tokens, **_FAMILY_SETTINGS.get(family, _GROUPED), **changes})


def qwen_27b():
    text = {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    }
    return AutoConfig.for_model("qwen3_5", text_config=text)


def glm():
    indexers = ["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(78)]
    return AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=78, indexer_types=indexers)


def tiny_model(family="llama", lora=False, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    if family == "gemma2":
        model.set_attn_implementation("eager")  # the default one ignores the soft-cap
    if lora:
        model = add_lora(model, 4, 6, False, EVERY_LAYER) if lora is True else get_peft_model(model, lora)
    return perturbed(model).eval()


@torch.no_grad()
def perturbed(model, scale=0.15):
    """At stock initialisation attention is nearly uniform, LoRA's B is 0, and a recurrent state is forgotten within
    a few tokens. Each hides mistakes."""
    for name, parameter in model.named_parameters():
        parameter.add_(scale * torch.randn_like(parameter))
        if name.endswith("A_log"):
            parameter.uniform_(0.005, 0.05).log_()
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):  # each token's experts, which start as the first one for all
            buffer.copy_(torch.rand(len(buffer), 4).argsort(1)[:, : buffer.size(1)])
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


def saved(model, folder="model"):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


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


def as_optimizer_sees(model):
    """The gradient in the order of `step_gradients`, in which matrices come first."""
    trained = sorted((p for p in model.parameters() if p.requires_grad), key=lambda p: p.ndim < 2)
    return torch.cat([p.grad.flatten().double() for p in trained])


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


def engine_error(model, prompt, responses, **options):
    """Against plain autograd, by default in several chunks and pages."""
    found = engine_gradient(model, prompt, responses, **{"chunk_size": 8, "page_size": 16, **options})
    return relative_error(found, stock_gradient(model, prompt, responses))


def gradients_by_weight(model, prompt_ids, responses, chunk_size):
    """Each weight's name, its gradient from the responses replayed as one padded batch, and plain autograd's."""
    with longstraw.read(model, prompt_ids, chunk_size, page_size=16) as prompt:
        logprobs = prompt.replay(responses).logprobs
        sum(weighted_loss(row, index) for index, row in enumerate(logprobs)).backward()
        prompt.backward()
    names, sizes = zip(*((name, weight.numel()) for name, weight in model.named_parameters()), strict=True)
    found, wanted = take_gradient(model).split(sizes), stock_gradient(model, prompt_ids, responses).split(sizes)
    return zip(names, found, wanted, strict=True)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def varied(completion_ids, **_):
    """A reward that differs within a group."""
    return [float(sum(ids) % 11) for ids in completion_ids]
