"""The settings that are derived from the model and the machine, and their description."""

from dataclasses import dataclass
from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.models.devices import device_name, free_bytes
from longstraw.models.quantization import is_4_bit, is_widened, stored_format
from longstraw.models.reference import Reference
from longstraw.models.source import ModelSource
from longstraw.models.targets import adapted
from longstraw.plan.layers import LayerPlan
from longstraw.plan.placement import Placement, StateShape, whole_chunks
from longstraw.plan.sizes import PAGE_SIZE, choose_chunk_size
from longstraw.state.disk import open_scratch_file
from longstraw.state.tiers import Storage
from longstraw.train.inputs import Inputs
from longstraw.train.optimizer import Optimizer
from longstraw.train.terminal import size


@dataclass(frozen=True)
class Sizes:
    """How the device's free memory is divided. The last two are for the longest prompt."""

    storage: Storage
    shape: StateShape
    placement: Placement


def derive_sizes(config: LongStrawConfig, model: Any, plan: LayerPlan, longest_prompt: int) -> Sizes:
    """Sets aside first what only later steps allocate. Then one chunk's graph gets at least half of the rest."""
    item_bytes, exact, on_gpu = model.dtype.itemsize, config.gradient == "exact", model.device.type == "cuda"
    reference = Reference.extra_bytes(model) if config.beta else 0
    spare = free_bytes(model.device) - Optimizer.bytes_needed(model) - reference
    # Beside the pages lie their fp32 gradient or, before that, the reference's pages.
    two_prompts = config.beta > 0 and not exact
    pages = longest_prompt * plan.state_bytes_per_token(item_bytes + (4 if exact else item_bytes * two_prompts))
    chunk_size = config.chunk_size
    if chunk_size == "auto":
        chunk_size = max(
            choose_chunk_size(plan, item_bytes, spare - pages, longest_prompt if exact else 0, on_gpu),
            choose_chunk_size(plan, item_bytes, spare // 2, 0, on_gpu),
        )
    graph_tokens = min(chunk_size, max(longest_prompt, config.num_generations * config.max_completion_length))
    capsule_bytes = max(0, spare - 2 * graph_tokens * plan.graph_bytes_per_token(item_bytes))
    if two_prompts:  # the reference's prompt gets half as much again
        capsule_bytes = capsule_bytes * 2 // 3
    page_size = whole_chunks(PAGE_SIZE[on_gpu], chunk_size)
    shape = StateShape(plan, item_bytes, longest_prompt - 1, chunk_size, page_size, exact)
    storage = Storage(config.capsule_ratio, capsule_bytes, config.cpu_offload, config.offload_dir)
    return Sizes(storage, shape, storage.place(shape, model.device))


def require_disk_room(sizes: Sizes) -> None:
    if sizes.placement.disk_bytes:
        open_scratch_file(sizes.storage.folder, sizes.placement.disk_bytes).close()


def describe(config: LongStrawConfig, model: Any, inputs: Inputs, sizes: Sizes) -> dict[str, str]:
    """The settings that were derived, and those that most decide the result."""
    source = inputs.source
    data = {"train_data": inputs.train, "eval_data": inputs.eval}
    extension = f" (the model's own {source.own_length:,}, extended with YaRN)" if source.is_extended else ""
    return {
        "model_name": f"{config.model_name} ({model.config.model_type})",
        "layers": str(source.plan),
        **_what_is_trained(config, model),
        "device": f"{config.device} ({device_name(model.device)})",
        "dtype": config.dtype + _how_weights_are_held(model, source),
        **{name: f"{len(rows):,} rows, of up to {rows.longest:,} tokens" for name, rows in data.items() if rows},
        "max_context_length": f"{config.max_context_length:,}{extension}",
        "reward": ", ".join(reward.name for reward in inputs.scorer.rewards),
        "num_steps": f"{config.num_steps:,}, each of {config.prompts_per_step} x {config.num_generations} responses",
        "gradient": config.gradient,
        "chunk_size": f"{config.chunk_size:,}",
        "state": _where_state_lies(config, sizes),
        "output_dir": str(config.output_dir),
    }


def _where_state_lies(config: LongStrawConfig, sizes: Sizes) -> str:
    starts = (0, sizes.placement.host_start, sizes.placement.device_start)
    whole, in_memory, on_device = map(sizes.shape.state_bytes, starts)
    shares = {
        "on the device": on_device,
        "in host memory": in_memory - on_device,
        f"in {sizes.storage.folder}": whole - in_memory,
    }
    text = ", ".join(f"{size(count)} {where}" for where, count in shares.items() if count) or "none"
    if config.capsule_ratio is not None and on_device > config.capsule_ratio * whole:
        return f"{text}, for the longest prompt. That is over capsule_ratio, and is the least that works."
    return f"{text}, for the longest prompt"


def _what_is_trained(config: LongStrawConfig, model: Any) -> dict[str, str]:
    if not isinstance(model, PeftModel):
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        return {"trains": f"{trained:,} weights, {trained / total:.1%} of all (no adapter)"}
    trained, total = model.get_nb_trainable_parameters()
    is_lora = model.active_peft_config.peft_type == "LORA"
    method = f"LoRA, rank {config.lora_rank}, alpha {config.lora_alpha:g}" if is_lora else "its adapter"
    return {
        "trains": f"{trained:,} weights, {trained / total:.1%} of all ({method})",
        "adapts": ", ".join(f"{count} {name}" for name, count in adapted(model).items()),
    }


def _how_weights_are_held(model: Any, source: ModelSource) -> str:
    if is_widened(source.config):
        return f", widened from the checkpoint's {stored_format(source.config)}"
    if not is_4_bit(model):
        return ""
    fused = any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters())
    return ", with linear layers in 4 bits" + (" (but not the routed experts)" if fused else "")
