"""Turning the honoured fields of TRL's configs into settings."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from longstraw.config.fields import MAX_COUNT, PreferenceLossName
from longstraw.config.groups.watching import TrackerName
from longstraw.config.runs import is_run
from longstraw.config.validators import as_list
from longstraw.errors import UserError
from longstraw.records.manifest import checkpoint_name, saved_steps
from longstraw.trl.fields import Fields
from longstraw.trl.verdicts import verdicts_of

Settings = dict[str, Any]

_NO_LIMIT = 1e30
_SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr")
_GENERATION_KWARGS = {"max_new_tokens": "max_completion_length", "min_new_tokens": "min_completion_length"}
_GENERATION_KWARGS |= {name: name for name in "temperature top_p top_k min_p repetition_penalty stop_strings".split()}


def translate(fields: Fields, processes: int) -> Settings:
    """Return the settings for a run that TRL would make with so many processes, or raise if one is refused."""
    fields.require_supported()
    settings: Settings = {}
    for verdict in verdicts_of(fields.config_name):
        for field, setting in zip(verdict.fields, verdict.settings, strict=False):
            if field in fields.values:
                settings[setting] = fields[field]
    for part in (_run, _optimizer, _intervals, _trackers):
        settings |= part(fields)
    rows = int(fields["per_device_train_batch_size"]) * processes * int(fields["gradient_accumulation_steps"])
    return settings | _OF_EACH_CONFIG[fields.config_name](fields, rows)


def evaluates(fields: Fields) -> bool:
    return _strategy(fields, "eval") != "no" or bool(fields["eval_on_start"])


def resumes(checkpoint: Any, output_dir: str) -> bool:
    """Return whether `resume_from_checkpoint` asks to resume. Raise unless it means this run's last checkpoint."""
    if not checkpoint or str(checkpoint).lower() == "false":
        return False
    run = Path(output_dir).expanduser().resolve()
    last = [run / checkpoint_name(step) for step in saved_steps(run)[-1:]] if is_run(run) else []
    if not is_run(run) or not (str(checkpoint).lower() == "true" or Path(checkpoint).resolve() in (run, *last)):
        raise UserError(
            f"resume_from_checkpoint is {checkpoint}, but a run resumes from the last checkpoint that longstraw has "
            f"saved in its output_dir, {run}. To train other weights further, give them as the model."
        )
    return True


def balancing(fields: Fields, model_config: Any, has_loss: bool, warn: Callable[[str], None]) -> Settings:
    """Return the weight of the experts' balancing loss, by default the model's, if the objective `has_loss`."""
    text_config, weight = model_config.get_text_config(), fields["router_aux_loss_coef"]
    if weight is None and hasattr(text_config, "output_router_logits"):
        weight = getattr(text_config, "router_aux_loss_coef", None)
    if has_loss:
        return {"balancing_weight": weight}
    if fields["router_aux_loss_coef"]:
        raise fields.refuse("router_aux_loss_coef", "Only SFT has a balancing loss here. Set it to 0.")
    if weight:
        warn(f"TRL would add this model's balancing loss, with the weight {weight:g}. Only SFT has one here.")
    return {}


def _run(fields: Fields) -> Settings:
    if fields["data_seed"] not in (None, fields["seed"]):
        raise fields.refuse("data_seed", "The order of rows follows from seed. Leave it unset.")
    if fields["train_sampling_strategy"] not in (None, "random", "sequential"):
        raise fields.refuse("train_sampling_strategy", "Rows come at random, or in their order.")
    accelerator = fields["accelerator_config"]
    if accelerator.get("split_batches") if isinstance(accelerator, dict) else getattr(accelerator, "split_batches", 0):
        raise fields.refuse("accelerator_config", "Each process adds a batch of its own. Leave split_batches unset.")
    settings = {
        "output_dir": fields["output_dir"] or "trainer_output",
        "shuffle_dataset": fields["train_sampling_strategy"] != "sequential",
        "split_special_tokens": False,  # in TRL, a control token in a message is that token
    }
    if fields["use_cpu"]:
        settings["device"] = "cpu"
    if fields["fp16"] or fields["bf16"] is not False:
        settings["dtype"] = "float16" if fields["fp16"] else "bfloat16"
    if int(fields["max_steps"]) > 0:
        return settings | {"num_steps": fields["max_steps"]}
    return settings | {"num_train_epochs": fields["num_train_epochs"]}


def _optimizer(fields: Fields) -> Settings:
    if fields["optim"] not in ("adamw_torch", "adamw_torch_fused"):
        raise fields.refuse("optim", "The optimizer is AdamW in float32. Leave it unset.")
    schedule, options = fields["lr_scheduler_type"], fields["lr_scheduler_kwargs"] or {}
    if schedule not in _SCHEDULES:
        raise fields.refuse("lr_scheduler_type", f"The schedules are {', '.join(_SCHEDULES)}.")
    settings = {"lr_scheduler_type": schedule, "warmup_steps": 0 if schedule == "constant" else fields["warmup_steps"]}
    if schedule == "cosine_with_min_lr" and list(options) in (["min_lr"], ["min_lr_rate"]):
        least = float(options.get("min_lr", 0)) + float(options.get("min_lr_rate", 0)) * float(fields["learning_rate"])
        return settings | {"lr_scheduler_type": "cosine", "min_learning_rate": least}
    if options or schedule == "cosine_with_min_lr":
        raise fields.refuse("lr_scheduler_kwargs", "Only cosine_with_min_lr takes one: min_lr or min_lr_rate.")
    return settings


def _intervals(fields: Fields) -> Settings:
    settings: Settings = {"logging_steps": fields["logging_steps"] or 1, "save_steps": 0}
    if _strategy(fields, "eval") == "steps":
        settings["eval_steps"] = fields["eval_steps"] or fields["logging_steps"]
    if _strategy(fields, "save") == "steps":
        settings["save_steps"] = fields["save_steps"]
    for action in ("eval", "save"):
        if _strategy(fields, action) == "epoch":
            settings[f"{action}_epochs"] = 1
    return settings


def _strategy(fields: Fields, action: str) -> str:
    return fields[f"{action}_strategy"] or "no"  # YAML reads a bare `no` as false


def _trackers(fields: Fields) -> Settings:
    names = [name for name in as_list(fields["report_to"]) or () if name != "none"]
    if names == ["all"]:
        names = [name for name in get_args(TrackerName) if find_spec(name)]
    if not set(names) <= set(get_args(TrackerName)):
        raise fields.refuse(
            "report_to", f"The trackers are {', '.join(get_args(TrackerName))}. Pass another as a callback."
        )
    project = fields["project"] if fields.is_set("project") and "trackio" in names else None
    return {"report_to": names, "name": fields["run_name"], "project": project}


def _grpo(fields: Fields, responses: int) -> Settings:
    if fields["max_completion_length"] is None:
        raise fields.refuse("max_completion_length", "Memory is planned for the longest response. Give a number.")
    settings = {
        "max_completion_length": fields["max_completion_length"],
        "top_k": fields["top_k"] or 0,
        "shuffle_dataset": bool(fields["shuffle_dataset"]),
        "eval_responses": fields["num_generations_eval"] or fields["num_generations"],
        "report_samples": (fields["num_completions_to_print"] or responses) if fields["log_completions"] else 0,
        "tools_in_main_thread": True,
        "tool_timeout": MAX_COUNT,
    }
    for name, value in (fields["generation_kwargs"] or {}).items():
        if name in _GENERATION_KWARGS:
            settings[_GENERATION_KWARGS[name]] = value
        elif (name, value) != ("do_sample", True):
            raise fields.refuse("generation_kwargs", f"It may hold {', '.join(_GENERATION_KWARGS)}.")
    if settings.get("temperature", fields["temperature"]) != fields["temperature"]:
        raise fields.refuse("generation_kwargs", "Sampling and the loss have one temperature. Set it as temperature.")
    return settings | _grpo_batches(fields, responses) | _server(fields)


def _grpo_batches(fields: Fields, responses: int) -> Settings:
    """TRL counts responses and forward passes, and longstraw counts prompts and optimizer steps."""
    accumulation, group_size = int(fields["gradient_accumulation_steps"]), int(fields["num_generations"])
    if responses % group_size:
        raise fields.refuse(
            "num_generations",
            f"A step has {responses} responses, and must hold whole groups. Raise gradient_accumulation_steps.",
        )
    passes = (
        fields["steps_per_generation"] or (fields["generation_batch_size"] or responses) * accumulation // responses
    )
    is_within_a_step = accumulation % passes == 0 and fields["num_iterations"] == 1
    if passes % accumulation and not is_within_a_step:
        raise fields.refuse(
            "steps_per_generation", f"It must be a multiple of gradient_accumulation_steps, {accumulation}."
        )
    return {"prompts_per_step": responses // group_size, "steps_per_generation": max(1, passes // accumulation)}


def _server(fields: Fields) -> Settings:
    if not (fields["use_vllm"] and fields["vllm_mode"] == "server"):
        return {}
    host = "127.0.0.1" if fields["vllm_server_host"] == "0.0.0.0" else fields["vllm_server_host"]
    most = fields["vllm_importance_sampling_cap"] or fields["vllm_importance_sampling_clip_max"]
    return {
        "vllm_server_base_url": fields["vllm_server_base_url"] or f"http://{host}:{fields['vllm_server_port']}",
        "vllm_server_timeout": fields["vllm_server_timeout"],
        "importance_sampling_correction": fields["vllm_importance_sampling_correction"],
        "importance_sampling_mode": fields["vllm_importance_sampling_mode"],
        "importance_sampling_clip_max": most or _NO_LIMIT,
        "importance_sampling_clip_min": fields["vllm_importance_sampling_clip_min"] or None,
    }


def _sft(fields: Fields, rows: int) -> Settings:
    if fields["loss_type"] not in ("nll", "chunked_nll"):
        raise fields.refuse("loss_type", "The loss is nll.")
    settings = _rows(fields, rows)
    if fields["assistant_only_loss"]:
        settings["loss_on"] = "assistant"
    else:
        settings["loss_on"] = "all" if fields["completion_only_loss"] is False else "completion"
        settings["text_column"] = fields["dataset_text_field"] if fields.is_set("dataset_text_field") else None
    if fields["shuffle_dataset"]:
        settings["shuffle_dataset"] = True
    if path := fields["chat_template_path"]:
        if not (path.endswith((".jinja", ".j2")) and Path(path).is_file()):
            raise fields.refuse("chat_template_path", "Give a Jinja file, or a tokenizer that has the template.")
        settings["chat_template_kwargs"] = {"chat_template": Path(path).read_text(encoding="utf-8-sig")}
    return settings


def _dpo(fields: Fields, rows: int) -> Settings:
    names = as_list(fields["loss_type"])
    if len(names) != 1 or names[0] not in get_args(PreferenceLossName):
        raise fields.refuse("loss_type", f"Give one of {', '.join(get_args(PreferenceLossName))}.")
    if fields["loss_weights"] not in (None, [1]):
        raise fields.refuse("loss_weights", "There is one loss, with the weight 1.")
    return _rows(fields, rows) | {"loss_type": names[0]}


def _rows(fields: Fields, rows: int) -> Settings:
    if fields["max_length"] and fields["truncation_mode"] != "keep_start":
        raise fields.refuse("truncation_mode", "A row keeps its start. Set max_length to None to keep all of it.")
    return {"batch_size": rows, "truncation_length": fields["max_length"]}


_OF_EACH_CONFIG: dict[str, Callable[[Fields, int], Settings]] = {
    "GRPOConfig": _grpo,
    "SFTConfig": _sft,
    "DPOConfig": _dpo,
}
