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
    32: "index_n_heads q_lora_rank",
    16: "head_dim global_head_dim swa_head_dim kv_channels v_head_dim swa_v_head_dim kv_lora_rank index_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input qk_head_dim",
    11: "sliding_window attention_chunk_size window_size index_topk floor_scale",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_value_heads swa_num_attention_heads",
    2: "num_experts_per_tok moe_k moe_topk num_key_value_heads linear_num_key_heads swa_num_key_value_heads "
    "num_global_key_value_heads index_num_heads n_recurrent_layers",
    1: "n_group topk_group first_k_dense_replace num_dense_layers num_kv_shared_layers depth "
    "n_input_layers n_output_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers".split()
_SMALL |= dict.fromkeys(_DEPTHS, LAYERS)
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# What some families' defaults leave out, or need in another shape.
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8}
_QWEN4 = {**_INDEXER, "indexer_compress_ratio": 2, "ngram_vocab_size_base": 512, "eos_token_id": 2}
_DRAFT = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "gemma4_assistant": {"text_config": _DRAFT},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "musicgen": {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "xmod": {"default_language": "en_XX"},
}
_COMPLETIONS["musicgen_melody"] = _COMPLETIONS["musicgen"]


def default_config(family: str) -> Any:
    return CONFIG_MAPPING[family](**copy.deepcopy(_COMPLETIONS.get(family, {})))


def small_settings(family: str) -> Iterator[dict[str, Any]]:
    """Settings to try in turn, since no one rule suits every family."""
    default = default_config(family).to_dict()
    for fill_unset in (False, True):
        for equal_heads in (False, True):
            for keep_lists in (True, False):
                yield _shrunk(default, fill_unset, equal_heads, keep_lists)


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
