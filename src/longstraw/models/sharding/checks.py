"""Checks whether a model's weights can be sharded, before any of them is loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.load.foreign import adapter_vocabulary
from longstraw.models.load.locating import ADAPTER_CONFIG
from longstraw.models.load.quantization import stored_format
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.models.sharding.weights import routed_experts
from longstraw.models.support import FAMILIES
from longstraw.specs.parallel_layout import ParallelLayout

# The options in an adapter's config that train more than LoRA's two matrices on linear layers.
_LORA_EXTRAS = ("target_parameters", "modules_to_save", "use_dora", "trainable_token_indices")


def require_shardable(config: LongStrawConfig, source: ModelSource, model: Any) -> None:
    """Raise `UserError` if the settings shard weights that cannot be. `model` is one that was passed in, or None."""
    layout = ParallelLayout.of(config.parallel)
    if not layout.divides_weights:
        return
    lm = skeleton(source.config)
    obstacle = next(_obstacles(config, source, model, lm), None)
    if obstacle:
        setting = "shard_weights" if layout.shards_weights else "expert_parallel"
        raise UserError(f"{setting} {obstacle}.")
    if layout.expert_parallel:
        _require_divisible_experts(lm, layout.ranks)


def can_shard_model(config: LongStrawConfig, source: ModelSource) -> bool:
    """Return whether `shard_weights` would be accepted for this model and these other settings."""
    sharded_config = config.updated({"shard_weights": True})
    return not any(_obstacles(sharded_config, source, None, skeleton(source.config)))


def _require_divisible_experts(lm: Any, ranks: int) -> None:
    counts = {module.num_experts for module in routed_experts(lm)}
    if not counts:
        raise UserError("expert_parallel is true, but this model has no routed experts to divide. Unset it.")
    for count in counts:
        if count % ranks:
            raise UserError(
                f"expert_parallel divides the experts among all ranks, and {ranks} ranks do not divide this "
                f"model's {count}. Change num_gpus, or use shard_weights."
            )


def _obstacles(config: LongStrawConfig, source: ModelSource, model: Any, lm: Any) -> Iterator[str]:
    """Yield each reason against sharding, as the rest of a sentence that begins with the setting's name."""
    if model is not None:
        yield "loads each rank's part alone, but the model is loaded already. Give its model_name"
    if lm.config.model_type not in FAMILIES:
        yield f"is for the families {', '.join(FAMILIES)}, which are tested. Train any other with whole weights"
    if config.quantization or stored_format(lm.config):
        yield "cannot divide 4-bit weights. Use 16-bit ones"
    if source.is_random:
        yield "loads each rank's part from a checkpoint, but init is random. Train a step on one rank to get one"
    if source.foreign or config.allow_partial_load:
        yield "needs a whole checkpoint as transformers saves it. Write one with `longstraw export`"
    if config.lora_experts:
        yield "cannot adapt routed experts. Unset lora_experts; lora_rank 0 trains them"
    if config.cuda_graphs is True or (config.shard_weights and config.merge_lora is True):
        yield "leaves no rank the whole weights that cuda_graphs and merge_lora need. Unset those"
    if source.adapter and not (_is_plain_lora(source.adapter) and config.lora_rank):
        yield "can only go on training a plain LoRA adapter. First merge it with `longstraw export --merge`"


def _is_plain_lora(adapter: Path) -> bool:
    """Return whether the adapter is LoRA alone, with an initialisation that does not depend on the base weights."""
    options = read_json(adapter / ADAPTER_CONFIG)
    if options.get("peft_type") != "LORA" or options.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return False
    return not any(options.get(name) for name in _LORA_EXTRAS) and not adapter_vocabulary(adapter)
