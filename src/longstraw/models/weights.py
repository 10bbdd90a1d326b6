"""Counting the weights of a model as it will be trained, before it is loaded or adapted."""

import math
from typing import Any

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
from longstraw.models.targets import lora_targets
from longstraw.plan.job import Shardable, Weights
from longstraw.specs.parallel_layout import ParallelLayout


def count_weights(config: LongStrawConfig, source: ModelSource, model: Any, dtype: torch.dtype) -> Weights:
    """`model` is the caller's own, or None."""
    lm = skeleton(source.config) if model is None else causal_lm(model)
    is_adapted = isinstance(model, PeftModel)
    base = {name: weight for name, weight in lm.named_parameters() if not (is_adapted and weight.requires_grad)}
    total = sum(map(_count, base.values()))
    is_quantized = is_4_bit(lm) or bool(config.quantization) or stored_format(source.config) == "bitsandbytes"
    held_bytes = sum(p.nbytes for p in lm.parameters()) if model else _loaded_bytes(lm, total, dtype, is_quantized)

    adapted_experts = 0
    if is_adapted or not config.lora_rank:
        trained = [
            (p.numel(), p.element_size() if model else dtype.itemsize) for p in lm.parameters() if p.requires_grad
        ]
    else:
        linear, fused = lora_targets(lm, config.lora_experts)
        shapes = [_shape(lm.get_submodule(name).weight) for name in linear] + [base[name].shape for name in fused]
        trained = [(config.lora_rank * sum(shape[-2:]) * shape[:-2].numel(), 4) for shape in shapes]
        held_bytes += 4 * sum(count for count, _ in trained)
        adapted_experts = sum(base[name].numel() for name in fused)  # PEFT adds the update to a copy of them
    trained_count = sum(count for count, _ in trained)
    adapter = trained_count if is_adapted or config.lora_rank else 0
    in_layers, per_token = _matrices(lm, set(base.values()), source.plan.experts_per_token)
    is_converted = is_quantized or bool(routed_experts(lm)) or ParallelLayout.of(config.parallel).divides_weights
    can_shard_model = config.num_gpus > 1 and model is None and lm.config.model_type in FAMILIES
    return Weights(
        per_token=per_token,
        in_layers=in_layers,
        adapter=adapter,
        trained=trained_count,
        largest_trained=max((count for count, _ in trained), default=0),
        held_bytes=held_bytes,
        # A gradient and two moments in fp32 for each trained weight, a master for a 16-bit one, and any average.
        optimizer_bytes=sum(
            count * 4 * (3 + (item_bytes < 4) + bool(config.ema_decay)) for count, item_bytes in trained
        ),
        loading_bytes=0 if model or source.is_random else _mapped_bytes(source.config, total, dtype, is_converted),
        graph_bytes=(adapted_experts + (adapter if dtype.itemsize < 4 else 0)) * dtype.itemsize,
        widens_inputs=bool(adapter) and dtype.itemsize < 4 and is_quantized,
        shardable=_shardable(lm, config.num_gpus) if can_shard_model else Shardable(),
    )


def _shardable(lm: Any, ranks: int) -> Shardable:
    dense, experts = weights_to_shard(lm, ParallelLayout(ranks, shards_weights=True, expert_parallel=True))
    units = [{p for module in unit for p in module.parameters()} for unit in fsdp_units(lm)]

    def count(weights: set[Any]) -> int:
        return sum(weight.numel() for weight in weights)

    largest = (max(count(unit & chosen) for unit in units) for chosen in (dense | experts, dense))
    counts = [module.num_experts for module in routed_experts(lm)]
    return Shardable(count(dense), count(experts), len(counts), math.gcd(*counts), *largest)


def _shape(weight: Tensor) -> torch.Size:
    """A 4-bit weight is stored flat and packed."""
    return torch.Size(getattr(getattr(weight, "quant_state", None), "shape", weight.shape))


def _count(weight: Tensor) -> int:
    return _shape(weight).numel()


def _loaded_bytes(lm: Any, total: int, dtype: torch.dtype, is_quantized: bool) -> int:
    linear = {module for module in lm.modules() if isinstance(module, nn.Linear | Conv1D)}
    packed = sum(module.weight.numel() for module in linear - kept_in_16_bits(lm)) if is_quantized else 0
    return int(packed * NF4_BYTES) + (total - packed) * dtype.itemsize


def _mapped_bytes(model_config: Any, total: int, dtype: torch.dtype, is_converted: bool) -> int:
    """A checkpoint that must be converted, as by joining its experts, is mapped into memory beside the result."""
    if stored_format(model_config) == "bitsandbytes":
        return 0
    stored = model_config.dtype or model_config.get_text_config().dtype or torch.float32
    return total * stored.itemsize if is_converted or stored != dtype else 0


def _matrices(lm: Any, base: set[Tensor], experts_per_token: int) -> tuple[int, int]:
    """The numbers in the layers' matrices, and in those that one token passes through."""
    decoder = text_decoder(lm)
    tables = {p for module in decoder.modules() if isinstance(module, nn.Embedding) for p in module.parameters()}
    matrices = {name: p for name, p in decoder.named_parameters() if p.ndim >= 2 and p in base and p not in tables}
    routed = sum(_count(weight) for name, weight in matrices.items() if "experts" in name.split("."))
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    experts = next(
        (count for name in names if isinstance(count := getattr(lm.config.get_text_config(), name, None), int)), 0
    )
    whole = sum(map(_count, matrices.values()))
    return whole, whole - routed + (routed * experts_per_token // experts if experts else routed)
