"""The benchmarks' models with random weights. Run as a process of its own, it saves one in a folder."""

import sys
from typing import Any

from benchmarks.harness.steps import MODEL

SMALL_HYBRID = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**23,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,  # three recurrent layers, and then one of attention
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    "eos_token_id": 2,
}
SMALL_GLM = {
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2**20,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "indexer_types": ["full", "shared"] * 2,
    "index_topk": 64,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "eos_token_id": 2,
}
WIDE_GLM = {
    **SMALL_GLM,
    "hidden_size": 768,
    "num_hidden_layers": 20,
    "indexer_types": ["full", "shared"] * 10,
    "n_routed_experts": 32,
    "moe_intermediate_size": 512,
}
SMALL_QWEN3 = {
    "vocab_size": 49152,
    "hidden_size": 768,
    "intermediate_size": 2304,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "eos_token_id": 2,
}
SMALL_MISTRAL = {**SMALL_QWEN3, "hidden_size": 384, "intermediate_size": 1536, "head_dim": 64, "sliding_window": 1024}
# These two have much state and large graphs for their few FLOPs, so that a short run fills a budget as a long one does.
DENSE_TWIN = {
    **SMALL_QWEN3,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
}
HYBRID_TWIN = {
    **SMALL_HYBRID,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
SMALL_QWEN4 = {**SMALL_HYBRID, "hc_lowrank": 32, "indexer_n_heads": 4, "indexer_head_dim": 32, "indexer_budget": 128}
_SMALL = {name: SMALL_GLM[name] for name in ("vocab_size", "max_position_embeddings", "hidden_size", "eos_token_id")}
_SMALL |= {"num_attention_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SMALL_NEMOTRON = {
    **_SMALL,
    "layers_block_type": ["linear_attention", "moe", "linear_attention", "full_attention", "mlp", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 128,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    "n_groups": 2,
}
SMALL_DEEPSEEK_V4 = {
    **_SMALL,
    "num_hidden_layers": 4,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
    "mlp_layer_types": ["moe"] * 4,
    "head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 64,
}
RANDOM_MODELS = {
    "small Nemotron-H": ("nemotron_h", SMALL_NEMOTRON),
    "small Qwen4": ("qwen4_text", SMALL_QWEN4),
    "small DeepSeek-V4": ("deepseek_v4", SMALL_DEEPSEEK_V4),
    "dense twin": ("qwen3", DENSE_TWIN),
    "hybrid twin": ("qwen3_5_text", HYBRID_TWIN),
    "hybrid-4": ("qwen3_5_text", SMALL_HYBRID),
    "hybrid-8": ("qwen3_5_text", {**SMALL_HYBRID, "num_hidden_layers": 8}),
    "small GLM": ("glm_moe_dsa", SMALL_GLM),
    "wide GLM": ("glm_moe_dsa", WIDE_GLM),
    "small Qwen3": ("qwen3", SMALL_QWEN3),
    "small Mistral": ("mistral", SMALL_MISTRAL),
}
TRAINED_MODELS = {"SmolLM2-135M": MODEL, "GPT-2": "openai-community/gpt2"}


def random_model(name: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, shape = RANDOM_MODELS[name]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))


def main(name: str, folder: str) -> None:
    from transformers import AutoTokenizer

    random_model(name).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
