"""Every setting, in the one flat namespace that Python, YAML and flags share."""

import math
import os
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from longstraw.config.units import parse_duration, parse_size
from longstraw.errors import UserError, brief, did_you_mean

MAX_CONTEXT_LENGTH = 16_777_216
_MOST = 2**20  # of a count that sets memory or time
_MOST_RANKS = 4096
MODEL_ALIASES = {"Qwen3.6-27B": "Qwen/Qwen3.6-27B", "GLM-5.2": "zai-org/GLM-5.2"}

# What other trainers call our settings, where the spelling is too far off to guess.
_KNOWN_ELSEWHERE = {
    "max_steps": "num_steps",
    "lr": "learning_rate",
    "model": "model_name",
    "model_name_or_path": "model_name",
    "dataset_name": "train_data",
    "train_dataset": "train_data",
    "eval_dataset": "eval_data",
    "train_files": "train_data",
    "val_files": "eval_data",
    "test_freq": "eval_steps",
    "num_generations_eval": "eval_responses",
    "prompt_key": "prompt_column",
    "reward_funcs": "reward",
    "lora_r": "lora_rank",
    "bf16": "dtype",
    "fp16": "dtype",
    "load_in_4bit": "quantization",
    "max_prompt_length": "max_context_length",
    "resume_from_checkpoint": "resume",
    "save_freq": "save_steps",
    "save_strategy": "save_steps",
    "run_name": "name",
    "experiment_name": "name",
    "project_name": "project",
    "logger": "report_to",
    "log_completions": "report_samples",
    "world_size": "num_gpus",
    "num_processes": "num_gpus",
    "context_parallel_size": "data_parallel_size",
    "fsdp": "shard_weights",
    "ddp_timeout": "rank_timeout",
    "main_process_port": "master_port",
    "warmup_ratio": "warmup_steps",
    "per_device_train_batch_size": "prompts_per_step",
    "gradient_accumulation_steps": "prompts_per_step",
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _lower_or_none(value: Any) -> Any:
    return None if _lower(value) == "none" else _lower(value)


def _none_if_auto(value: Any) -> Any:
    return None if _lower(value) == "auto" else value


def _size_text(value: Any) -> Any:
    if _none_if_auto(value) is None:
        return None
    parse_size(str(value))
    return str(value)


def _time_text(value: Any) -> Any:
    if not parse_duration(str(value)):
        raise ValueError("it should be above 0")
    return str(value)


def _trackers(value: Any) -> Any:
    names = _listed(value)
    if not isinstance(names, list | tuple):
        return names
    return [*dict.fromkeys(name for name in map(str.lower, map(str, names)) if name != "none")] or None


def _number_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | date) and not isinstance(value, bool) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Label = Annotated[Text, BeforeValidator(_number_as_text), Field(max_length=10_000)]
Numbers = Annotated[list[Number], BeforeValidator(_listed)]
AnyCase = BeforeValidator(_lower)
Count = Annotated[Whole, Field(ge=1, le=MAX_CONTEXT_LENGTH)] | Annotated[Literal["auto"], AnyCase]
Device = Literal["auto", "cpu", "cuda", "p4", "t4", "rtx4090", "a100", "h100", "h20", "h200"]
LossType = Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class LongStrawConfig(BaseModel):
    """The settings of a run. A bad name or value raises `UserError`."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    # Model
    model_name: Text | None = _setting(None, "Hub id or folder of a causal LM, of an adapter, or of a run.")
    init_from: Text | None = _setting(None, "Weights or an adapter to load into that model: a file or a folder.")
    allow_partial_load: bool = _setting(False, "Go on if those lack some weights, or have others.")
    tokenizer_name: Text | None = _setting(None, "Hub id or folder of the tokenizer. Unset: the model's own.")
    trust_remote_code: bool = _setting(False, "Let the tokenizer and config run code from the model's folder.")
    lora_rank: Whole = _setting(16, "LoRA rank on the linear layers; 0 trains every weight.", ge=0, le=_MOST)
    lora_alpha: Number | None = _setting(None, "LoRA's alpha. Unset: twice the rank.", gt=0)
    lora_experts: bool = _setting(False, "Put LoRA on the routed experts too.")
    quantization: Annotated[Literal["nf4"] | None, BeforeValidator(_lower_or_none)] = _setting(
        None, "nf4 holds the frozen linear layers in 4 bits (QLoRA)."
    )
    device: Annotated[Device, AnyCase] = _setting("auto", "Where to compute. The names of GPUs are for plan.")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = _setting(
        "auto", "The type to compute in. auto: the fastest that this device has units for."
    )

    # Ranks
    num_gpus: Whole = _setting(1, "Ranks, which share each prompt. Unset: 1, or the launcher's.", ge=1, le=_MOST_RANKS)
    data_parallel_size: Whole = _setting(1, "Teams of ranks, each with prompts of its own.", ge=1, le=_MOST_RANKS)
    shard_weights: bool = _setting(False, "Divide the weights among all ranks, with FSDP2.")
    expert_parallel: bool = _setting(False, "Divide the routed experts among all ranks, and send tokens to them.")
    master_port: Whole | None = _setting(None, "Where ranks that it starts meet. Unset: a free one.", ge=1, le=65535)
    rank_timeout: Annotated[str, BeforeValidator(_time_text)] = _setting(
        "15m", "End the job when a rank is silent, or makes no progress in a step, for so long."
    )

    # Data and rewards
    train_data: Text | None = _setting(None, "A file, a folder, or a hub data set as owner/name:subset@split.")
    prompt_column: Text | None = _setting(None, "Your name for the column 'prompt'. a.b is a field of a column.")
    context_column: Text | None = _setting(None, "Your name for the column 'context'.")
    question_column: Text | None = _setting(None, "Your name for the column 'question'.")
    answer_column: Text | None = _setting(None, "Your name for the column 'answer'.")
    prompt_template: Text | None = _setting(None, "Makes each prompt from columns, written as {name}.")
    use_chat_template: bool = _setting(True, "Send a prompt that is made from columns as a user's message.")
    bad_rows: Annotated[Literal["error", "skip"], AnyCase] = _setting("error", "What to do with a faulty row.")
    shuffle_dataset: bool = _setting(True, "Shuffle the rows anew for each pass.")
    chat_template_kwargs: dict[str, JsonValue] | None = _setting(None, "Passed to the chat template.")
    max_context_length: Whole | None = _setting(
        None,
        "Tokens of prompt plus response. Unset: the model's own. Past that, YaRN extends it.",
        ge=2,
        le=MAX_CONTEXT_LENGTH,
    )
    overlong: Annotated[Literal["error", "skip", "truncate_middle"], AnyCase] = _setting(
        "error", "What to do with a prompt that is too long."
    )
    reward: Texts | None = _setting(
        None, "Built-in names, file.py:function or module:function. Unset: the layout's usual one.", min_length=1
    )
    reward_weights: Numbers | None = _setting(None, "One weight for each reward. Unset: all 1.")
    reward_timeout: Number = _setting(600.0, "Seconds that async rewards may take for one group.", gt=0, le=_MOST)
    strip_thinking: Annotated[Literal["builtin", "all", "none"], AnyCase] = _setting(
        "builtin", "Which rewards get a response without its thinking block."
    )
    format_pattern: Text | None = _setting(None, "For the reward format. Unset: a thinking block, then an answer.")
    check_reward: bool = _setting(True, "First try the rewards on a right, a wrong and an empty response.")

    # Evaluation
    eval_data: Texts | None = _setting(None, "One or more data sets to score.", min_length=1)
    eval_fraction: Number | None = _setting(None, "Hold out this share of train_data, in whole documents.", gt=0, lt=1)
    eval_steps: Whole | None = _setting(None, "Score and save every so many steps. Unset: before and after.", ge=1)
    max_eval_samples: Whole | None = _setting(None, "Score at most so many rows of each, drawn by the seed.", ge=1)
    eval_responses: Whole = _setting(1, "Responses to each row. One is greedy; more are sampled.", ge=1, le=_MOST)
    pass_threshold: Number = _setting(1.0, "For pass@k, a response passes with at least this reward.")

    # Run
    output_dir: Text | None = _setting(None, "The run folder. Unset: a new folder under runs/.")
    objective: Annotated[Literal["grpo"], AnyCase] = _setting("grpo", "What to train for.")
    num_steps: Whole | None = _setting(None, "Optimizer steps. Unset: one pass over the data.", ge=1)
    prompts_per_step: Whole = _setting(1, "Groups in each step. Unset: questions_per_document.", ge=1, le=_MOST)
    questions_per_document: Whole = _setting(
        1, "Put so many rows of one document into the same step, where it is read once.", ge=1, le=_MOST
    )
    seed: Whole = _setting(0, "Sets LoRA's start, the order of rows and every draw.", ge=0, lt=2**32)

    # Saving and resuming
    resume: bool = _setting(False, "Go on from output_dir's newest whole checkpoint, or start afresh if it has none.")
    save_steps: Annotated[Number, Field(ge=0)] | Annotated[Literal["auto"], AnyCase] = _setting(
        "auto", "Steps between checkpoints; under 1, a share of num_steps; 0, none on the way. auto: from mtbf."
    )
    mtbf: Annotated[str, BeforeValidator(_time_text)] = _setting("4h", "The mean time between failures, for auto.")
    save_total_limit: Whole | None = _setting(3, "Keep so many checkpoints, and the best. Unset: all.", ge=1)
    compress_checkpoints: bool = _setting(False, "Compress the state for resuming with Zstandard.")

    # Watching
    name: Label | None = _setting(None, "The run's name, in run.json, reports and trackers.")
    description: Label | None = _setting(None, "What the run is for.")
    report_to: Annotated[list[Literal["tensorboard", "wandb", "swanlab"]] | None, BeforeValidator(_trackers)] = (
        _setting(None, "Trackers to send metrics and samples to.")
    )
    project: Label | None = _setting(None, "The trackers' project. Unset: their own variable's, or longstraw.")
    report_offline: bool = _setting(False, "Have the trackers write to the run folder alone.")
    logging_steps: Number = _setting(1.0, "Send the mean of so many steps; under 1, a share of num_steps.", gt=0)
    report_samples: Whole = _setting(4, "With each, send so many responses, from the best to the worst.", ge=0)
    peak_tflops: Number | None = _setting(None, "The device's peak, for MFU. Unset: known or measured.", gt=0)
    profile: Annotated[list[Annotated[Whole, Field(ge=1)]], BeforeValidator(_listed)] | None = _setting(
        None, "Steps to write a torch profiler trace of."
    )
    debug: bool = _setting(False, "Run CUDA synchronously, and turn on NCCL's logs.")

    # Engine
    gradient: Annotated[Literal["exact", "sampled", "detached"], AnyCase] = _setting(
        "exact", "sampled sweeps some chunks, for an unbiased estimate. detached sweeps none, and is biased."
    )
    sweep_share: Number = _setting(0.25, "The share of the chunks that sampled sweeps, on average.", gt=0, le=1)
    cuda_graphs: bool = _setting(False, "On a GPU, decode with CUDA graphs. Not for routed experts or indexers.")

    # Memory
    memory_budget: Annotated[str | None, BeforeValidator(_size_text)] = _setting(
        None, "The peak on the device, such as 2GiB; on a CPU, resident memory. Unset: what is free."
    )
    memory_warn_threshold: Number = _setting(0.9, "Warn when this share of the memory is in use.", gt=0, le=1)
    memory_critical_threshold: Number = _setting(0.95, "At this share, shrink and redo the step.", ge=0.1, le=1)
    chunk_size: Count = _setting("auto", "Tokens in one graph. auto: from the budget.")
    replay_batch_size: Count = _setting("auto", "The most responses in one graph. auto: from the budget.")
    replay_tokens: Count = _setting("auto", "The most tokens of responses in one graph. auto: from the budget.")
    sample_batch_size: Count = _setting("auto", "Responses sampled in one wave. auto: from the budget.")
    kept_tokens: Annotated[Whole, Field(ge=0)] | Annotated[Literal["auto"], AnyCase] = _setting(
        "auto", "Tokens whose graphs are kept from the read for the sweep. auto: from the budget."
    )
    merge_lora: bool | Annotated[Literal["auto"], AnyCase] = _setting(
        "auto", "In float32, sample from a copy of the weights with LoRA merged in. auto: from the budget."
    )
    capsule_ratio: Annotated[Number | None, BeforeValidator(_none_if_auto)] = _setting(
        None, "The most of a prompt's state that stays on the device. Unset: what fits.", ge=0, le=1
    )
    cpu_offload: bool = _setting(True, "Behind a GPU, put the rest in pinned host memory before any goes to disk.")
    offload_dir: Text | None = _setting(None, "The folder for state on disk. Unset: the temporary folder.")

    # Sampling
    num_generations: Whole = _setting(8, "Responses to each prompt.", ge=2, le=_MOST)
    max_extra_generations: Whole = _setting(
        0, "While a group's rewards are all equal, add up to so many more responses.", ge=0, le=_MOST
    )
    max_completion_length: Whole = _setting(512, "Most tokens in a response.", ge=1)
    min_completion_length: Whole = _setting(0, "Tokens before a response may end.", ge=0)
    temperature: Number = _setting(1.0, "Divides the logits, in sampling and in training.", gt=0)
    top_p: Number = _setting(1.0, "Sample from the likeliest tokens that add up to this.", gt=0, le=1)
    top_k: Whole = _setting(0, "Sample from this many tokens; 0 is all.", ge=0)
    min_p: Number | None = _setting(None, "Leave out tokens under this share of the likeliest.", ge=0, le=1)
    stop_strings: Texts | None = _setting(None, "Texts that end a response.")
    sparse_sampling_tokens: Whole | None = _setting(
        None, "In training, sample against only so many of a prompt's tokens. Unset: all.", ge=128
    )

    # Loss
    loss_type: Annotated[LossType, AnyCase] = _setting("dapo", "The policy loss, by TRL's name.")
    scale_rewards: Annotated[Literal["group", "batch", "none"], AnyCase] = _setting(
        "group", "Whose standard deviation divides the advantages."
    )
    importance_sampling_level: Annotated[Literal["token", "sequence"], AnyCase] = _setting(
        "token", "A ratio for each token, or their geometric mean for each response."
    )
    num_iterations: Whole = _setting(1, "Optimizer steps on each batch of responses.", ge=1, le=_MOST)
    epsilon: Number = _setting(0.2, "The ratio is clipped below at 1 - epsilon.", ge=0)
    epsilon_high: Number | None = _setting(
        None, "And above at 1 + this; cispo caps it at this. Unset: epsilon, or 5 for cispo.", ge=0
    )
    delta: Number | None = _setting(None, "Also cap the ratio of a negative advantage here.", gt=0)
    beta: Number = _setting(0.0, "Weight of the KL term.", ge=0)
    use_bias_correction_kl: bool = _setting(True, "Multiply the KL term by the ratio.")
    mask_truncated_completions: bool = _setting(False, "Leave out responses that hit the length limit.")
    importance_sampling_correction: bool | None = _setting(
        None, "Weight each token by its trainer's probability over its sampler's. Unset: if supplied or sparse."
    )
    importance_sampling_clip_max: Number = _setting(3.0, "Where that weight is truncated.", gt=0)
    sapo_temperature_pos: Number = _setting(1.0, "sapo's gate for positive advantages.", gt=0)
    sapo_temperature_neg: Number = _setting(1.05, "sapo's gate for the others.", gt=0)
    vespo_k_pos: Number = _setting(2.0, "vespo's power for advantages of 0 or more.", ge=0)
    vespo_lambda_pos: Number = _setting(3.0, "vespo's decay for advantages of 0 or more.", ge=0)
    vespo_k_neg: Number = _setting(3.0, "vespo's power for negative advantages.", ge=0)
    vespo_lambda_neg: Number = _setting(2.0, "vespo's decay for negative advantages.", ge=0)

    # Optimizer
    learning_rate: Number = _setting(1e-6, "AdamW's peak learning rate.", ge=0)
    lr_scheduler_type: Annotated[Literal["constant", "constant_with_warmup", "linear", "cosine"], AnyCase] = _setting(
        "constant", "How the rate falls after warm-up."
    )
    warmup_steps: Number = _setting(0.0, "Steps of linear warm-up; under 1, a share of num_steps.", ge=0)
    weight_decay: Number = _setting(0.0, "AdamW's decay, on matrices only.", ge=0)
    adam_beta1: Number = _setting(0.9, "AdamW's first-moment decay.", ge=0, lt=1)
    adam_beta2: Number = _setting(0.999, "AdamW's second-moment decay.", ge=0, lt=1)
    adam_epsilon: Number = _setting(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: Number = _setting(1.0, "Clip the gradient to this norm; 0 does not clip.", ge=0)
    max_skipped_steps: Whole = _setting(5, "Stop after this many non-finite gradients in a row.", ge=1)

    def __init__(self, /, **settings: Any) -> None:
        for key in settings:
            require_known_setting(key)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(_explain(error, settings)) from None

    def __setattr__(self, key: str, value: Any) -> None:
        changed = self.updated({key: value})
        super().__setattr__(key, getattr(changed, key))
        vars(self).update(vars(changed))  # a default may follow from it

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with `changes`. It remembers which settings were given and which are defaults."""
        return type(self)(**{**{key: getattr(self, key) for key in self.model_fields_set}, **changes})

    @property
    def budget_bytes(self) -> int | None:
        return None if self.memory_budget is None else parse_size(self.memory_budget)

    def steps_of(self, count_or_share: float) -> int:
        """As in transformers, a number under 1 is a share of `num_steps`."""
        assert self.num_steps is not None
        return int(count_or_share) if count_or_share >= 1 else math.ceil(count_or_share * self.num_steps)

    @field_validator("save_steps", "logging_steps")
    @classmethod
    def _check_steps(cls, value: float | str) -> Any:
        if not isinstance(value, str) and value > 1 and value % 1:
            raise ValueError("it should be a whole number of steps, or a share under 1")
        return value

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _accept_trl_booleans(cls, value: Any) -> Any:
        return {"true": "group", "false": "none"}.get(str(value).lower(), value)

    @field_validator(
        "model_name", "init_from", "tokenizer_name", "train_data", "eval_data", "output_dir", "offload_dir", "reward"
    )
    @classmethod
    def _check_paths(cls, value: str | list[str] | None) -> Any:
        for text in _listed(value) or ():
            try:
                Path(text).expanduser().exists()
            except RuntimeError:
                raise ValueError("no such user has a home folder; for your own, write ~/") from None
            except OSError as error:
                raise ValueError(str(error.strerror).lower()) from None
        return value

    @field_validator("format_pattern")
    @classmethod
    def _check_pattern(cls, value: str | None) -> Any:
        try:
            re.compile(value or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        return value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_keywords(cls, value: dict[str, JsonValue] | None) -> Any:
        for key in value or ():
            if not key.isidentifier():
                raise ValueError(f"{brief(key)} is not a name; in YAML a space must follow the colon")
        return value

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_completion_length > self.max_completion_length:
            raise ValueError(
                f"min_completion_length ({self.min_completion_length}) is above "
                f"max_completion_length ({self.max_completion_length})"
            )
        return self

    @model_validator(mode="after")
    def _fit_questions_into_steps(self) -> Self:
        if "prompts_per_step" not in self.model_fields_set:
            vars(self)["prompts_per_step"] = self.questions_per_document  # it still counts as unset
        if self.prompts_per_step % self.questions_per_document:
            raise ValueError(
                f"prompts_per_step ({self.prompts_per_step}) must be a multiple of questions_per_document "
                f"({self.questions_per_document}), or unset"
            )
        return self

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.memory_warn_threshold > self.memory_critical_threshold:
            raise ValueError(
                f"memory_warn_threshold ({self.memory_warn_threshold}) is above memory_critical_threshold "
                f"({self.memory_critical_threshold}), so it could never warn. Set both"
            )
        return self


def require_known_setting(key: str) -> None:
    if key in LongStrawConfig.model_fields:
        return
    if key in _KNOWN_ELSEWHERE:
        hint = f" Did you mean '{_KNOWN_ELSEWHERE[key]}'?"
    else:
        hint = did_you_mean(key, LongStrawConfig.model_fields, cutoff=0.3)
    raise UserError(f"Unknown setting {brief(key)}.{hint} `longstraw train --help` lists them all.")


def _explain(error: ValidationError, settings: Mapping[str, Any]) -> str:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        reasons.setdefault(str(problem["loc"][0]) if problem["loc"] else "", []).append(reason)
    return " ".join(
        f"{key} cannot be {brief(settings[key])}: {', or '.join(dict.fromkeys(why))}." if key else f"{why[0]}."
        for key, why in reasons.items()
    )
