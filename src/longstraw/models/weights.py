"""Counting the weights of a model as it will be trained, before it is loaded or adapted."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from longstraw.config.settings import LongStrawConfig
from longstraw.models.layers.find import text_decoder
from longstraw.models.load.quantization import NF4_BYTES, is_4_bit, kept_in_16_bits, stored_format
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.models.sharding.weights import fsdp_units, routed_experts, weights_to_shard
from longstraw.models.support import FAMILIES, causal_lm
from longstraw.models.targets import add_adapter, is_in_experts, lora_targets
from longstraw.plan.job import Shardable, Weights
from longstraw.specs.layers import WIDE_BYTES
from longstraw.specs.parallel_layout import ParallelLayout

_EXPERT_COUNT_SETTINGS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class _TrainedWeight(NamedTuple):
    numbers: int
    item_bytes: int


def count_weights(config: LongStrawConfig, source: ModelSource, model: Any, dtype: torch.dtype) -> Weights:
    """Return the counts and bytes of the weights, for the planner. `model` is the caller's own, or None."""
    lm = skeleton(source.config) if model is None else causal_lm(model)
    is_adapted = isinstance(model, PeftModel)
    base = {name: weight for name, weight in lm.named_parameters() if not (is_adapted and weight.requires_grad)}
    total = _total(base.values())
    is_quantized = is_4_bit(lm) or bool(config.quantization) or stored_format(source.config) == "bitsandbytes"
    if model is None:
        held_bytes = _loaded_bytes(lm, total, dtype, is_quantized)
    else:
        held_bytes = sum(weight.nbytes for weight in lm.parameters())

    trained = []
    adapted_experts = 0
    if is_adapted or not config.lora_rank:
        for weight in lm.parameters():
            if weight.requires_grad:
                item_bytes = dtype.itemsize if model is None else weight.element_size()
                trained.append(_TrainedWeight(weight.numel(), item_bytes))
    elif config.peft_config is not None:
        adapted = skeleton_with_adapter(source, config.peft_config)
        trained = [_TrainedWeight(each.numel(), WIDE_BYTES) for each in adapted.parameters() if each.requires_grad]
        held_bytes += WIDE_BYTES * sum(weight.numbers for weight in trained)
        adapted_experts = _total(base[name] for name in base if _is_among(name, config.peft_config))
    else:
        linear, fused = lora_targets(lm, config.lora_experts, config.lora_target_modules)
        shapes = [_shape(lm.get_submodule(name).weight) for name in linear] + [base[name].shape for name in fused]
        trained = [_new_adapter(shape, config.lora_rank) for shape in shapes]
        held_bytes += WIDE_BYTES * sum(weight.numbers for weight in trained)
        adapted_experts = sum(base[name].numel() for name in fused)  # PEFT adds the update to a copy of them
    trained_count = sum(weight.numbers for weight in trained)
    adapter = trained_count if is_adapted or config.lora_rank else 0
    is_16_bit = dtype.itemsize < WIDE_BYTES
    cast_adapter = adapter if is_16_bit else 0  # the graph keeps a 16-bit copy of the fp32 adapter

    loading_bytes = 0
    if model is None and not source.is_random:
        is_converted = is_quantized or bool(routed_experts(lm)) or ParallelLayout.of(config.parallel).divides_weights
        loading_bytes = _mapped_bytes(source.config, total, dtype, is_converted)
    in_layers, per_token = _count_matrices(lm, set(base.values()), source.plan.experts_per_token)
    can_shard_model = config.num_gpus > 1 and model is None and lm.config.model_type in FAMILIES
    return Weights(
        per_token=per_token,
        in_layers=in_layers,
        adapter=adapter,
        trained=trained_count,
        largest_trained=max((weight.numbers for weight in trained), default=0),
        held_bytes=held_bytes,
        optimizer_bytes=sum(_optimizer_bytes(weight, bool(config.ema_decay)) for weight in trained),
        loading_bytes=loading_bytes,
        graph_bytes=(adapted_experts + cast_adapter) * dtype.itemsize,
        widens_inputs=bool(cast_adapter) and is_quantized,
        shardable=_shardable(lm, config.num_gpus) if can_shard_model else Shardable(),
    )


def skeleton_with_adapter(source: ModelSource, peft_config: Mapping[str, Any]) -> Any:
    """Return the model's skeleton with a new adapter. Its initialization is plain, as others read the weights."""
    fields = {name: value for name, value in peft_config.items() if name != "init_lora_weights"}
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return add_adapter(skeleton(source.config), fields)


def _is_among(name: str, peft_config: Mapping[str, Any]) -> bool:
    return name.endswith(tuple(peft_config.get("target_parameters") or ()))


def _new_adapter(shape: torch.Size, rank: int) -> _TrainedWeight:
    """Return the size of LoRA's A and B together, for a matrix or for a stack of experts' matrices."""
    *experts, rows, columns = shape
    return _TrainedWeight(math.prod(experts) * rank * (rows + columns), WIDE_BYTES)


def _optimizer_bytes(weight: _TrainedWeight, has_average: bool) -> int:
    copies = 3  # the gradient and Adam's two moments
    if weight.item_bytes < WIDE_BYTES:
        copies += 1  # the master weight
    if has_average:
        copies += 1
    return copies * weight.numbers * WIDE_BYTES


def _shardable(lm: Any, ranks: int) -> Shardable:
    """Return how much of the model so many ranks could divide, and the largest unit that is gathered at once."""
    dense, experts = weights_to_shard(lm, ParallelLayout(ranks, shards_weights=True, expert_parallel=True))
    largest_unit = max(_total(set(nn.ModuleList(unit).parameters()) & dense) for unit in fsdp_units(lm))
    counts = [module.num_experts for module in routed_experts(lm)]
    return Shardable(_total(dense), _total(experts), len(counts), math.gcd(*counts), largest_unit)


def _shape(weight: Tensor) -> torch.Size:
    """Return the weight's logical shape. A 4-bit weight is stored flat and packed."""
    quantization_state = getattr(weight, "quant_state", None)
    return torch.Size(getattr(quantization_state, "shape", weight.shape))


def _count(weight: Tensor) -> int:
    return _shape(weight).numel()


def _total(weights: Iterable[Tensor]) -> int:
    return sum(map(_count, weights))


def _loaded_bytes(lm: Any, total: int, dtype: torch.dtype, is_quantized: bool) -> int:
    """Return the bytes that the skeleton's `total` numbers will take once they are loaded."""
    packed = 0
    if is_quantized:
        linear = {module for module in lm.modules() if isinstance(module, nn.Linear | Conv1D)}
        packed = sum(module.weight.numel() for module in linear - kept_in_16_bits(lm))
    return int(packed * NF4_BYTES) + (total - packed) * dtype.itemsize


def _mapped_bytes(model_config: Any, total: int, dtype: torch.dtype, is_converted: bool) -> int:
    """Return the bytes of a checkpoint that is mapped into memory beside the loaded model.

    That happens if it must be converted, for instance by joining its experts.
    """
    if stored_format(model_config) == "bitsandbytes":
        return 0
    stored = model_config.dtype or model_config.get_text_config().dtype or torch.float32
    return total * stored.itemsize if is_converted or stored != dtype else 0


def _count_matrices(lm: Any, base: set[Tensor], experts_per_token: int) -> tuple[int, int]:
    """Return the numbers in all of the layers' matrices, and in those that one token passes through."""
    decoder = text_decoder(lm)
    embeddings: set[Tensor] = set()
    for module in decoder.modules():
        if isinstance(module, nn.Embedding):
            embeddings.update(module.parameters())
    dense = routed = 0
    for name, weight in decoder.named_parameters():
        if weight.ndim < 2 or weight not in base or weight in embeddings:
            continue
        if is_in_experts(name):
            routed += _count(weight)
        else:
            dense += _count(weight)
    experts = _num_experts(lm.config.get_text_config())
    visited = routed * experts_per_token // experts if experts else routed
    return dense + routed, dense + visited


def _num_experts(text_config: Any) -> int:
    """Return the number of routed experts in a layer, or 0 if the config gives none."""
    for name in _EXPERT_COUNT_SETTINGS:
        count = getattr(text_config, name, None)
        if isinstance(count, int):
            return count
    return 0
