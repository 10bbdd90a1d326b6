"""What a run says of its settings as it starts."""

from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.models.devices import device_name
from longstraw.models.load.quantization import is_4_bit, is_widened, stored_format
from longstraw.models.load.source import ModelSource
from longstraw.models.targets import adapted
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.plan.budget import PlannedSizing, Sizing
from longstraw.plan.footprint import transit_bytes
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.state.tiers.storage import scratch_folder
from longstraw.train.setup.resuming import PreviousRun


def describe(config: LongStrawConfig, model: Any, inputs: Inputs, sizing: Sizing) -> dict[str, str]:
    """The settings that were derived, and those that most decide the result."""
    source, auto = inputs.model_spec.source, f"auto, for a failure every {config.mtbf}"
    data = {"train_data": inputs.train, **{f"eval {name}": each for name, each in inputs.evals.items()}}
    found = {
        **source.description,
        **({"init": f"random, with the seed {config.seed}"} if config.init == "random" else {}),
        **_what_is_trained(config, model),
        "device": f"{config.device} ({device_name(model.device)})",
        **({"num_gpus": str(ParallelLayout.of(config))} if config.num_gpus > 1 else {}),
        "dtype": config.dtype,
        **{name: str(examples) for name, examples in data.items()},
        **({"max_context_length": f"{config.max_context_length:,}"} if config.max_context_length else {}),
        **inputs.description(config),
        "memory_budget": f"{size(sizing.budget_bytes)}{'' if config.memory_budget else ' (what is free)'}, "
        f"for a predicted peak of {size(sizing.predicted_bytes)}",
        **sizing.sizes.formatted_settings,
    }
    if isinstance(sizing, PlannedSizing):
        found["dtype"] += _how_weights_are_held(model, source)
        found["max_context_length"] += (
            f" (the model's own {source.own_length:,}, extended with YaRN)" * source.is_extended
        )
        found |= {**inputs.model_notes(config, model), "state": where_state_lies(sizing)}
    saving = auto if config.save_steps == "auto" else f"{config.save_steps:g}"
    return {**found, "save_steps": saving, "output_dir": str(config.output_dir)}


def tell_of_resuming(earlier: PreviousRun, config: LongStrawConfig, continues: bool, terminal: Terminal) -> None:
    for fault in earlier.damaged.values():
        terminal.warn(f"{fault} It was moved to {earlier.folder / 'set-aside'}.")
    if earlier.progress:
        terminal.say(f"resuming after step {earlier.step} of {config.num_steps}")
    else:
        terminal.say("starting afresh, as " + ("there is no whole checkpoint" if continues else "the run has no step"))
    if earlier.progress and earlier.changes_schedule(config):
        terminal.warn("The learning rate follows the new num_steps from here on, as the earlier steps did not.")


def where_state_lies(fit: PlannedSizing) -> str:
    config, prompt = fit.job.config, fit.job.placements(fit.sizes)[0]
    places = {"device": "on the device", "host": "in host memory", "disk": f"in {scratch_folder(config.offload_dir)}"}
    shares = ", ".join(f"{size(count)} {places[tier]}" for tier, count in prompt.state_bytes.items() if count)
    text = f"{shares or 'none'}, for the longest prompt" + " on each rank" * (config.num_gpus > 1)
    if config.capsule_ratio is None or not prompt.device_start:
        return text
    least = transit_bytes(fit.job, fit.sizes)
    if least <= config.capsule_ratio * prompt.shape.state_bytes():
        return text
    return f"{text}. The {size(least)} in use on the device is over capsule_ratio, and is the least that works."


def _what_is_trained(config: LongStrawConfig, model: Any) -> dict[str, str]:
    if not isinstance(model, PeftModel):
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        total = sum(p.numel() for p in model.parameters())
        method = f"LoRA, rank {config.lora_rank}, merged as it is saved" if config.lora_rank else "no adapter"
        return {"trains": f"{trained:,} weights, {trained / total:.1%} of all ({method})"}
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
