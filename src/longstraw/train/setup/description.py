"""The summary that a run prints as it starts."""

from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.models.devices import device_name
from longstraw.models.load.quantization import is_4_bit, is_widened, stored_format
from longstraw.models.load.source import ModelSource
from longstraw.models.rope_by_length import LengthDependentRope
from longstraw.models.targets import adapted
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.plan.budget import PlannedSizing, Sizing
from longstraw.plan.footprint import transit_bytes
from longstraw.plan.placements import place
from longstraw.records.output_dir import SET_ASIDE
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.state.tiers.storage import scratch_folder
from longstraw.train.setup.resuming import PreviousRun


def describe_run(config: LongStrawConfig, model: Any, inputs: Inputs, sizing: Sizing) -> dict[str, str]:
    """Return the settings that were derived and those that most decide the result, as text by their names."""
    source = inputs.model_spec.source
    lines = dict(source.description)
    if config.init == "random":
        lines["init"] = f"random, with the seed {config.seed}"
    lines |= _describe_trained_weights(config, model)
    lines["device"] = f"{config.device} ({device_name(model.device)})"
    if config.num_gpus > 1:
        lines["num_gpus"] = str(ParallelLayout.of(config.parallel))
    lines["dtype"] = config.dtype

    lines["train_data"] = inputs.describe_train()
    for name, examples in inputs.evals.items():
        lines[f"eval {name}"] = str(examples)
    if config.max_context_length:
        lines["max_context_length"] = f"{config.max_context_length:,}"
    lines |= inputs.description(config)

    budget = size(sizing.budget_bytes)
    if not config.memory_budget:
        budget += " (what is free)"
    lines["memory_budget"] = f"{budget}, for a predicted peak of {size(sizing.predicted_bytes)}"
    lines |= sizing.sizes.formatted_settings
    if isinstance(sizing, PlannedSizing):
        lines["dtype"] += _describe_quantization(model, source)
        if source.is_extended:
            lines["max_context_length"] += f" (the model's own {source.own_length:,}, extended with YaRN)"
        if thresholds := LengthDependentRope(model.modules()).thresholds:
            lines["rope"] = (
                f"changes past {thresholds[0]:,} tokens. A sampled response counts as max_completion_length, and an "
                "episode or a server's response as max_context_length"
            )
        lines |= inputs.model_notes(config, model)
        lines["state"] = _describe_state(sizing)

    if config.save_steps == "auto":
        lines["save_steps"] = f"auto, for a failure every {config.mtbf}"
    else:
        lines["save_steps"] = f"{config.save_steps:g}"
    lines["output_dir"] = str(config.output_dir)
    return lines


def announce_resume(previous: PreviousRun, config: LongStrawConfig, continues: bool, terminal: Terminal) -> None:
    """Say where the run goes on from, and warn of damaged checkpoints and of a changed schedule."""
    for damage in previous.damaged.values():
        terminal.warn(f"{damage} It was moved to {previous.folder / SET_ASIDE}.")
    if not previous.progress:
        reason = "there is no whole checkpoint" if continues else "the run has no step"
        terminal.say(f"starting afresh, as {reason}")
        return
    terminal.say(f"resuming after step {previous.step} of {config.num_steps}")
    if previous.changes_schedule(config.optimizer):
        terminal.warn("The learning rate follows the new num_steps from here on, as the earlier steps did not.")


def _describe_state(sizing: PlannedSizing) -> str:
    """Say how much of the longest prompt's state each tier holds."""
    config = sizing.job.config
    prompt = place(sizing.job, sizing.sizes).prompt.state
    tiers = {"device": "on the device", "host": "in host memory", "disk": f"in {scratch_folder(config.offload_dir)}"}
    shares = ", ".join(f"{size(count)} {tiers[tier]}" for tier, count in prompt.tier_bytes.items() if count)
    text = f"{shares or 'none'}, for the longest prompt"
    if config.num_gpus > 1:
        text += " on each rank"
    if config.capsule_ratio is None or not prompt.device_start:
        return text
    least = transit_bytes(sizing.job, sizing.sizes)
    if least <= config.capsule_ratio * prompt.shape.state_bytes():
        return text
    return f"{text}. The {size(least)} in use on the device is over capsule_ratio, and is the least that works."


def _describe_trained_weights(config: LongStrawConfig, model: Any) -> dict[str, str]:
    if not isinstance(model, PeftModel):
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        total = sum(weight.numel() for weight in model.parameters())
        method = f"LoRA, rank {config.lora_rank}, merged as it is saved" if config.lora_rank else "no adapter"
        return {"trains": f"{trained:,} weights, {trained / total:.1%} of all ({method})"}
    trained, total = model.get_nb_trainable_parameters()
    is_lora = model.active_peft_config.peft_type == "LORA"
    method = f"LoRA, rank {config.lora_rank}, alpha {config.lora_alpha:g}" if is_lora else "its adapter"
    return {
        "trains": f"{trained:,} weights, {trained / total:.1%} of all ({method})",
        "adapts": ", ".join(f"{count} {name}" for name, count in adapted(model).items()),
    }


def _describe_quantization(model: Any, source: ModelSource) -> str:
    """Return what to add to the line about the dtype, if the weights are or were quantized."""
    if is_widened(source.config):
        return f", widened from the checkpoint's {stored_format(source.config)}"
    if not is_4_bit(model):
        return ""
    if any(weight.ndim == 3 and "experts" in name for name, weight in model.named_parameters()):
        return ", with linear layers in 4 bits (but not the routed experts)"
    return ", with linear layers in 4 bits"
