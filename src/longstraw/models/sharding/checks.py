"""What rules out spreading a model's weights, which is known before any load."""

from collections.abc import Iterator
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


def require_shardable(config: LongStrawConfig, source: ModelSource, model: Any) -> None:
    """`model` is the caller's own, or None."""
    layout = ParallelLayout.of(config)
    if not layout.divides_weights:
        return
    lm = skeleton(source.config)
    if obstacle := next(_obstacles(config, source, model, lm), None):
        raise UserError(f"{'shard_weights' if layout.shards_weights else 'expert_parallel'} {obstacle}.")
    counts = {module.num_experts for module in routed_experts(lm)}
    if layout.expert_parallel and not counts:
        raise UserError("expert_parallel is true, but this model has no routed experts to divide. Unset it.")
    if layout.expert_parallel and (odd := next((count for count in counts if count % layout.ranks), None)):
        raise UserError(
            f"expert_parallel divides the experts among all ranks, and {layout.ranks} ranks do not divide this "
            f"model's {odd}. Change num_gpus, or use shard_weights."
        )


def can_shard_model(config: LongStrawConfig, source: ModelSource) -> bool:
    return not next(_obstacles(config.updated({"shard_weights": True}), source, None, skeleton(source.config)), None)


def _obstacles(config: LongStrawConfig, source: ModelSource, model: Any, lm: Any) -> Iterator[str]:
    if model is not None:
        yield "loads each rank's part alone, but the model is loaded already. Give its model_name"
    if lm.config.model_type not in FAMILIES:
        yield f"is for the families {', '.join(FAMILIES)}. Any other is checked with whole weights"
    if config.quantization or stored_format(lm.config):
        yield "cannot divide 4-bit weights. Use 16-bit ones"
    if source.is_random:
        yield "loads each rank's part from a checkpoint, but init is random. Train a step on one rank to get one"
    if source.foreign or config.allow_partial_load:
        yield "needs a whole checkpoint as transformers saves it. Write one with `longstraw export`"
    if config.lora_experts:
        yield "cannot adapt routed experts. Unset lora_experts; lora_rank 0 trains them"
    if config.cuda_graphs or (config.shard_weights and config.merge_lora is True):
        yield "leaves no rank the whole weights that cuda_graphs and merge_lora need. Unset those"
    if source.adapter:
        own = read_json(source.adapter / ADAPTER_CONFIG)
        is_plain = own.get("peft_type") == "LORA" and own.get("init_lora_weights", True) in (True, False, "gaussian")
        extras = any(map(own.get, ("target_parameters", "modules_to_save", "use_dora", "trainable_token_indices")))
        if not (is_plain and config.lora_rank) or extras or adapter_vocabulary(source.adapter):
            yield "can only go on training a plain LoRA adapter. First merge it with `longstraw export --merge`"
