"""What a run says of its settings as it starts."""

from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.data.examples import Examples
from longstraw.models.devices import device_name
from longstraw.models.quantization import is_4_bit, is_widened, stored_format
from longstraw.models.source import ModelSource
from longstraw.models.targets import adapted
from longstraw.plan.budget import Fit
from longstraw.plan.footprint import transit_bytes
from longstraw.rewards.conventions import USUAL
from longstraw.runtime.data import Data
from longstraw.runtime.terminal import Terminal
from longstraw.state.tiers import scratch_folder
from longstraw.train.inputs import Inputs
from longstraw.train.resuming import Earlier


def describe(config: LongStrawConfig, model: Any, inputs: Inputs, fit: Fit) -> dict[str, str]:
    """The settings that were derived, and those that most decide the result."""
    source = inputs.source
    data = {"train_data": inputs.train, **{f"eval {name}": each for name, each in inputs.tokenized.evals.items()}}
    extension = f" (the model's own {source.own_length:,}, extended with YaRN)" if source.is_extended else ""
    return {
        "model_name": f"{config.model_name} ({model.config.model_type})",
        "layers": str(source.plan),
        **_what_is_trained(config, model),
        "device": f"{config.device} ({device_name(model.device)})",
        **({"num_gpus": str(fit.job.layout)} if config.num_gpus > 1 else {}),
        "dtype": config.dtype + _how_weights_are_held(model, source),
        **{name: _what_it_holds(examples) for name, examples in data.items()},
        "max_context_length": f"{config.max_context_length:,}{extension}",
        "reward": describe_rewards(inputs.data),
        "num_steps": f"{config.num_steps:,}, each of {config.prompts_per_step} x {config.num_generations} responses",
        "gradient": config.gradient + f", over {config.sweep_share:.0%} of the chunks" * (config.gradient == "sampled"),
        "memory_budget": f"{size(fit.budget_bytes)}{'' if config.memory_budget else ' (what is free)'}, "
        f"for a predicted peak of {size(fit.footprint.peak_bytes)}",
        **fit.sizes.shown,
        "state": where_state_lies(fit),
        "save_steps": f"auto, for a failure every {config.mtbf}"
        if config.save_steps == "auto"
        else f"{config.save_steps:g}",
        "output_dir": str(config.output_dir),
    }


def tell_of_resuming(earlier: Earlier, config: LongStrawConfig, continues: bool, terminal: Terminal) -> None:
    for fault in earlier.damaged.values():
        terminal.warn(f"{fault} It was moved to {earlier.folder / 'set-aside'}.")
    if earlier.progress:
        terminal.say(f"resuming after step {earlier.step} of {config.num_steps}")
    else:
        terminal.say("starting afresh, as " + ("there is no whole checkpoint" if continues else "the run has no step"))
    if earlier.progress and earlier.changes_schedule(config):
        terminal.warn("The learning rate follows the new num_steps from here on, as the earlier steps did not.")


def describe_rewards(data: Data) -> str:
    names = [reward.name for reward in data.scorer.rewards]
    usual = sorted({name for rows in data.sets for name in rows.usual_rewards if name})
    text = ", ".join(f"{name} ({', '.join(usual)})" if name == USUAL else name for name in names)
    return (
        (text + " (the usual one for this layout)" * (data.reward_was_unset and names != [USUAL]))
        if names
        else "the rows' own"
    )


def _what_it_holds(examples: Examples) -> str:
    rows = examples.rows
    supplied = f"; {rows.rollouts:,} bring their responses" if rows.rollouts else ""
    return f"{len(examples):,} rows ({', '.join(rows.layouts)} layout), of up to {examples.longest:,} tokens{supplied}"


def where_state_lies(fit: Fit) -> str:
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
