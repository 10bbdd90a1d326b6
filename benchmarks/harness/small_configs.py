"""Shrinking any family's default config until its model runs in a moment."""

import copy
from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING

VOCABULARY = 256
LAYERS = 4

# Each is set only where the family's default is a number. Windows and the like are short, so that a prompt of
# 70 tokens runs past them.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab decoder_vocab_size",
    512: "max_position_embeddings n_positions max_target_positions max_seq_len",
    64: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size "
    "adapter_in_dim adapter_input_size hidden_size_global",
    48: "intermediate_size intermediate_size_mlp ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size dense_intermediate_size prefix_dense_intermediate_size",
    32: "index_n_heads indexer_n_heads q_lora_rank mamba_d_head",
    128: "mamba_d_ssm",
    16: "head_dim global_head_dim swa_head_dim kv_channels v_head_dim swa_v_head_dim kv_lora_rank index_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input qk_head_dim linear_head_dim "
    "mamba_head_dim mamba_chunk_size chunk_size moe_shared_expert_intermediate_size hc_lowrank o_lora_rank "
    "indexer_head_dim ple_embed_dim block_multiple_of",
    12: "indexer_budget",
    11: "sliding_window attention_chunk_size window_size index_topk floor_scale",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts "
    "ssm_state_size mamba_d_state state_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_value_heads swa_num_attention_heads linear_num_heads mamba_num_heads mamba_n_heads",
    2: "num_experts_per_tok moe_k moe_topk num_key_value_heads linear_num_key_heads swa_num_key_value_heads "
    "num_global_key_value_heads index_num_heads n_recurrent_layers n_groups o_groups hc_sinkhorn_iters",
    1: "n_group topk_group first_k_dense_replace num_dense_layers num_kv_shared_layers depth "
    "n_input_layers n_output_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers".split()
_SMALL |= dict.fromkeys(_DEPTHS, LAYERS)
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# What some families' defaults leave out, or need in another shape.
_NGRAMS = {"ngram_vocab_size_base": 512, "eos_token_id": 2, "ple_layer_ids": [1]}
_QWEN4_EXP = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
    **_NGRAMS,
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 16}
_DRAFT = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "gemma4_assistant": {"text_config": _DRAFT},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "musicgen": {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "qwen4_moe": {"text_config": _NGRAMS},
    "qwen4_moe_text": _NGRAMS,
    "xmod": {"default_language": "en_XX"},
}
_COMPLETIONS["musicgen_melody"] = _COMPLETIONS["musicgen"]
# What the text model's settings must be once they are small. A prompt of 70 tokens is past the RoPE's own length.
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [*range(2, 10)]}
_PHI = {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}
_WHEN_SMALL: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_local_experts": 8, "num_expert_group": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 16},
        "rope_parameters": None,
        "partial_rotary_factor": 0.5,
        "qk_rope_head_dim": 8,
    },
    "glm5_next": {"index_kpool": 4, "index_topk": 12, "head_dim": 0},
    "mamba2": {"head_dim": 32},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_block_size": 4,
        "index_n_heads": 2,
    },
    "phi3": _PHI,
    "phi4_multimodal": _PHI,
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
        "mamba_headdim": 16,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_query_groups": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def default_config(family: str) -> Any:
    return CONFIG_MAPPING[family](**copy.deepcopy(_COMPLETIONS.get(family, {})))


def small_settings(family: str) -> Iterator[dict[str, Any]]:
    """Settings to try in turn, since no one rule suits every family."""
    default = default_config(family).to_dict()
    for fill_unset in (False, True):
        for equal_heads in (False, True):
            for keep_lists in (True, False):
                small = _shrunk(default, fill_unset, equal_heads, keep_lists)
                (small.get("text_config") or small).update(copy.deepcopy(_WHEN_SMALL.get(family, {})))
                yield small


def _shrunk(default: dict[str, Any], fill_unset: bool, equal_heads: bool, keep_lists: bool) -> dict[str, Any]:
    layers = next((default[name] for name in _DEPTHS if default.get(name)), None)
    small = {}
    for name, value in default.items():
        if isinstance(value, dict) and name.endswith("config") and name != "per_layer_config":
            small[name] = _shrunk(value, fill_unset, equal_heads, keep_lists)
        elif name in _SMALL and ((type(value) is int and value > 0) or (value is None and fill_unset)):
            small[name] = _SMALL[name]
        elif name == "index_layers":
            small[name] = [
                index for index, kind in enumerate(_one_of_each(default["layer_types"])) if "indexed" in kind
            ]
        elif name in _TOKENS and value is not None:
            small[name] = _TOKENS[name]
        elif isinstance(value, list) and len(value) == layers:
            if keep_lists or name in _SMALL:
                small[name] = [_SMALL.get(name, item) for item in _one_of_each(value)]
        elif name == "per_layer_config":
            types = default.get("layer_types") or []
            by_type = {types[int(index)]: own for index, own in value.items()} if types and value else {}
            small[name] = {
                index: {key: _SMALL.get(key, size) for key, size in by_type[kind].items()}
                for index, kind in enumerate(_one_of_each(types))
                if kind in by_type
            }
        elif name != "transformers_version":
            small[name] = value
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "num_key_value_heads" in small and (equal_heads or "kv_lora_rank" in small):
        small["num_key_value_heads"] = _SMALL["num_attention_heads"]
    if "kv_lora_rank" in small:
        for own in small.get("per_layer_config", {}).values():
            own |= {"num_key_value_heads": small["num_key_value_heads"], "head_dim": _SMALL["head_dim"]}
    if "kv_lora_rank" in small and "head_dim" in small:
        small["head_dim"] = _SMALL["qk_rope_head_dim"]
    return small


def _one_of_each(by_layer: list[Any]) -> list[Any]:
    """A value for each of the few layers, with as many of the different ones as fit."""
    distinct = [value for index, value in enumerate(by_layer) if value not in by_layer[:index]]
    return (distinct * LAYERS)[:LAYERS]
