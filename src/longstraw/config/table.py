"""Every setting with its type, default and limits, in the one flat namespace that Python, YAML and flags share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
)

from longstraw.config.fields import (
    MAX_CONTEXT_LENGTH,
    AnyCase,
    Count,
    Device,
    Label,
    LossType,
    Number,
    Numbers,
    Text,
    Texts,
    Whole,
    listed,
    lower_or_none,
    none_if_auto,
    setting,
    size_text,
    time_text,
    trackers,
)
from longstraw.errors import brief

_MOST = 2**20  # of a count that sets memory or time
_MOST_RANKS = 4096


class SettingsTable(BaseModel):
    """Each setting by itself. `LongStrawConfig` adds what holds between them."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    # Model
    model_name: Text | None = setting(None, "Hub id or folder of a model, of an adapter, or of a run.")
    init: Annotated[Literal["pretrained", "random"], AnyCase] = setting(
        "pretrained", "random takes only the config of model_name, which may then be a JSON file."
    )
    config_overrides: dict[str, JsonValue] | None = setting(
        None, "Fields to change in the model's config. With a model_type and init random, the whole config."
    )
    init_from: Text | None = setting(None, "Weights or an adapter to load into that model: a file or a folder.")
    allow_partial_load: bool = setting(False, "Go on if those lack some weights, or have others.")
    tokenizer_name: Text | None = setting(None, "Hub id or folder of the tokenizer. Unset: the model's own.")
    trust_remote_code: bool = setting(False, "Let the tokenizer and config run code from the model's folder.")
    lora_rank: Whole = setting(
        16,
        "LoRA's rank; 0 trains every weight, as pretrain, mlm, diffusion and init random do unasked.",
        ge=0,
        le=_MOST,
    )
    lora_alpha: Number | None = setting(None, "LoRA's alpha. Unset: twice the rank.", gt=0)
    lora_experts: bool = setting(False, "Put LoRA on the routed experts too.")
    quantization: Annotated[Literal["nf4"] | None, BeforeValidator(lower_or_none)] = setting(
        None, "nf4 holds the frozen linear layers in 4 bits (QLoRA)."
    )
    device: Annotated[Device, AnyCase] = setting("auto", "Where to compute. The names of GPUs are for plan.")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = setting(
        "auto", "The type to compute in. auto: the fastest that this device has units for."
    )

    # Ranks
    num_gpus: Whole = setting(1, "Ranks, which share each prompt. Unset: 1, or the launcher's.", ge=1, le=_MOST_RANKS)
    data_parallel_size: Whole = setting(1, "Teams of ranks, each with prompts of its own.", ge=1, le=_MOST_RANKS)
    shard_weights: bool = setting(False, "Divide the weights among all ranks, with FSDP2.")
    expert_parallel: bool = setting(False, "Divide the routed experts among all ranks, and send tokens to them.")
    master_port: Whole | None = setting(None, "Where ranks that it starts meet. Unset: a free one.", ge=1, le=65535)
    rank_timeout: Annotated[str, BeforeValidator(time_text)] = setting(
        "15m", "End the job when a rank is silent, or makes no progress in a step, for so long."
    )

    # Data and rewards
    train_data: Text | None = setting(None, "A file, a folder, or a hub data set as owner/name:subset@split.")
    prompt_column: Text | None = setting(None, "Your name for the column 'prompt'. a.b is a field of a column.")
    context_column: Text | None = setting(None, "Your name for the column 'context'.")
    question_column: Text | None = setting(None, "Your name for the column 'question'.")
    answer_column: Text | None = setting(None, "Your name for the column 'answer'.")
    completion_column: Text | None = setting(None, "For sft, your name for the column 'completion'.")
    text_column: Text | None = setting(None, "Your name for the column 'text', or for an image's caption.")
    image_column: Text | None = setting(None, "For diffusion, your name for the column 'image'.")
    cache_dir: Text | None = setting(None, "Where running text is kept as tokens. Unset: ~/.cache/longstraw.")
    num_workers: Whole = setting(0, "Threads that load the next steps' rows meanwhile.", ge=0, le=256)
    prompt_template: Text | None = setting(None, "Makes each prompt from columns, written as {name}.")
    use_chat_template: bool = setting(True, "Send a prompt that is made from columns as a user's message.")
    bad_rows: Annotated[Literal["error", "skip"], AnyCase] = setting("error", "What to do with a faulty row.")
    shuffle_dataset: bool = setting(True, "Shuffle the rows anew for each pass.")
    chat_template_kwargs: dict[str, JsonValue] | None = setting(None, "Passed to the chat template.")
    max_context_length: Whole | None = setting(
        None,
        "Tokens of prompt plus response. Unset: the model's own. Past that, YaRN extends it.",
        ge=2,
        le=MAX_CONTEXT_LENGTH,
    )
    overlong: Annotated[Literal["error", "skip", "truncate_middle"], AnyCase] = setting(
        "error", "What to do with a prompt that is too long."
    )
    reward: Texts | None = setting(
        None, "Built-in names, file.py:function or module:function. Unset: the layout's usual one.", min_length=1
    )
    reward_weights: Numbers | None = setting(None, "One weight for each reward. Unset: all 1.")
    reward_timeout: Number = setting(600.0, "Seconds that async rewards may take for one group.", gt=0, le=_MOST)
    strip_thinking: Annotated[Literal["builtin", "all", "none"], AnyCase] = setting(
        "builtin", "Which rewards get a response without its thinking block."
    )
    format_pattern: Text | None = setting(None, "For the reward format. Unset: a thinking block, then an answer.")
    check_reward: bool = setting(True, "First try the rewards on a right, a wrong and an empty response.")

    # Evaluation
    eval_data: Texts | None = setting(None, "One or more data sets to score.", min_length=1)
    eval_fraction: Number | None = setting(None, "Hold out this share of train_data, in whole documents.", gt=0, lt=1)
    eval_steps: Whole | None = setting(None, "Score and save every so many steps. Unset: before and after.", ge=1)
    eval_epochs: Number | None = setting(None, "And every so many passes over the data.", gt=0)
    max_eval_samples: Whole | None = setting(None, "Score at most so many rows of each, drawn by the seed.", ge=1)
    eval_responses: Whole = setting(1, "Responses to each row. One is greedy; more are sampled.", ge=1, le=_MOST)
    pass_threshold: Number = setting(1.0, "For pass@k, a response passes with at least this reward.")
    sample_prompts: Texts | None = setting(
        None,
        "Show what the model makes of these at each scoring. Unset: of the first rows.",
        min_length=1,
        max_length=64,
    )
    sample_steps: Whole | None = setting(None, "And every so many steps.", ge=1)

    # Run
    output_dir: Text | None = setting(None, "The run folder. Unset: a new folder under runs/.")
    objective: Annotated[Literal["grpo", "sft", "pretrain", "mlm", "diffusion"], AnyCase] = setting(
        "grpo", "What to train for."
    )
    num_steps: Whole | None = setting(None, "Optimizer steps. Unset: from num_train_epochs.", ge=1)
    num_train_epochs: Number | None = setting(None, "Passes over the data. Unset: one.", gt=0, le=2**31)
    batch_size: Count | None = setting(
        None, "Rows in a batch, over all ranks. auto: the most that fit. Unset: 8, or for grpo 1."
    )
    gradient_accumulation_steps: Whole = setting(1, "Batches in each step.", ge=1, le=_MOST)
    accumulation_schedule: dict[Annotated[Whole, Field(ge=0)], Annotated[Whole, Field(ge=1, le=_MOST)]] | None = (
        setting(None, "Another number of them once so many passes are done, as {2: 4, 5: 8}.")
    )
    prompts_per_step: Whole = setting(1, "Rows in each step. Unset: those of its batches.", ge=1, le=2**31)
    questions_per_document: Whole = setting(
        1, "Put so many rows of one document into the same step, where it is read once.", ge=1, le=_MOST
    )
    seed: Whole = setting(0, "Sets LoRA's start, the order of rows and every draw.", ge=0, lt=2**32)

    # Saving and resuming
    resume: bool = setting(False, "Go on from output_dir's newest whole checkpoint, or start afresh if it has none.")
    save_steps: Annotated[Number, Field(ge=0)] | Annotated[Literal["auto"], AnyCase] = setting(
        "auto", "Steps between checkpoints; under 1, a share of num_steps; 0, none on the way. auto: from mtbf."
    )
    save_epochs: Number | None = setting(None, "Also save every so many passes over the data.", gt=0)
    mtbf: Annotated[str, BeforeValidator(time_text)] = setting("4h", "The mean time between failures, for auto.")
    save_total_limit: Whole | None = setting(3, "Keep so many checkpoints, and the best. Unset: all.", ge=1)
    compress_checkpoints: bool = setting(False, "Compress the state for resuming with Zstandard.")

    # Watching
    name: Label | None = setting(None, "The run's name, in run.json, reports and trackers.")
    description: Label | None = setting(None, "What the run is for.")
    report_to: Annotated[list[Literal["tensorboard", "wandb", "swanlab"]] | None, BeforeValidator(trackers)] = setting(
        None, "Trackers to send metrics and samples to."
    )
    project: Label | None = setting(None, "The trackers' project. Unset: their own variable's, or longstraw.")
    report_offline: bool = setting(False, "Have the trackers write to the run folder alone.")
    logging_steps: Number = setting(1.0, "Send the mean of so many steps; under 1, a share of num_steps.", gt=0)
    report_samples: Whole = setting(4, "With each, send so many responses, from the best to the worst.", ge=0)
    peak_tflops: Number | None = setting(None, "The device's peak, for MFU. Unset: known or measured.", gt=0)
    profile: Annotated[list[Annotated[Whole, Field(ge=1)]], BeforeValidator(listed)] | None = setting(
        None, "Steps to write a torch profiler trace of."
    )
    debug: bool = setting(False, "Run CUDA synchronously, and turn on NCCL's logs.")

    # Engine
    gradient: Annotated[Literal["exact", "sampled", "detached"], AnyCase] = setting(
        "exact", "sampled sweeps some chunks, for an unbiased estimate. detached sweeps none, and is biased."
    )
    sweep_share: Number = setting(0.25, "The share of the chunks that sampled sweeps, on average.", gt=0, le=1)
    cuda_graphs: bool = setting(False, "On a GPU, decode with CUDA graphs. Not for routed experts or indexers.")

    # Memory
    memory_budget: Annotated[str | None, BeforeValidator(size_text)] = setting(
        None, "The peak on the device, such as 2GiB; on a CPU, resident memory. Unset: what is free."
    )
    memory_warn_threshold: Number = setting(0.9, "Warn when this share of the memory is in use.", gt=0, le=1)
    memory_critical_threshold: Number = setting(0.95, "At this share, shrink and redo the step.", ge=0.1, le=1)
    chunk_size: Count = setting("auto", "Tokens in one graph. auto: from the budget.")
    replay_batch_size: Count = setting("auto", "The most responses or rows in one graph. auto: from the budget.")
    replay_tokens: Count = setting("auto", "The most tokens of those in one graph. auto: from the budget.")
    sample_batch_size: Count = setting("auto", "Responses sampled in one wave. auto: from the budget.")
    kept_tokens: Annotated[Whole, Field(ge=0)] | Annotated[Literal["auto"], AnyCase] = setting(
        "auto", "Tokens whose graphs are kept from the read for the sweep. auto: from the budget."
    )
    merge_lora: bool | Annotated[Literal["auto"], AnyCase] = setting(
        "auto", "In float32, sample from a copy of the weights with LoRA merged in. auto: from the budget."
    )
    capsule_ratio: Annotated[Number | None, BeforeValidator(none_if_auto)] = setting(
        None, "The most of a prompt's state that stays on the device. Unset: what fits.", ge=0, le=1
    )
    cpu_offload: bool = setting(True, "Behind a GPU, put the rest in pinned host memory before any goes to disk.")
    offload_dir: Text | None = setting(None, "The folder for state on disk. Unset: the temporary folder.")

    # Sampling
    num_generations: Whole = setting(8, "Responses to each prompt.", ge=2, le=_MOST)
    max_extra_generations: Whole = setting(
        0, "While a group's rewards are all equal, add up to so many more responses.", ge=0, le=_MOST
    )
    max_completion_length: Whole = setting(512, "Most tokens in a response.", ge=1)
    min_completion_length: Whole = setting(0, "Tokens before a response may end.", ge=0)
    temperature: Number = setting(1.0, "Divides the logits, in sampling and in training.", gt=0)
    top_p: Number = setting(1.0, "Sample from the likeliest tokens that add up to this.", gt=0, le=1)
    top_k: Whole = setting(0, "Sample from this many tokens; 0 is all.", ge=0)
    min_p: Number | None = setting(None, "Leave out tokens under this share of the likeliest.", ge=0, le=1)
    stop_strings: Texts | None = setting(None, "Texts that end a response.")
    sparse_sampling_tokens: Whole | None = setting(
        None, "In training, sample against only so many of a prompt's tokens. Unset: all.", ge=128
    )

    # Loss
    loss_type: Annotated[LossType, AnyCase] = setting("dapo", "The policy loss, by TRL's name.")
    scale_rewards: Annotated[Literal["group", "batch", "none"], AnyCase] = setting(
        "group", "Whose standard deviation divides the advantages."
    )
    importance_sampling_level: Annotated[Literal["token", "sequence"], AnyCase] = setting(
        "token", "A ratio for each token, or their geometric mean for each response."
    )
    num_iterations: Whole = setting(1, "Optimizer steps on each batch of responses.", ge=1, le=_MOST)
    epsilon: Number = setting(0.2, "The ratio is clipped below at 1 - epsilon.", ge=0)
    epsilon_high: Number | None = setting(
        None, "And above at 1 + this; cispo caps it at this. Unset: epsilon, or 5 for cispo.", ge=0
    )
    delta: Number | None = setting(None, "Also cap the ratio of a negative advantage here.", gt=0)
    beta: Number = setting(0.0, "Weight of the KL term.", ge=0)
    use_bias_correction_kl: bool = setting(True, "Multiply the KL term by the ratio.")
    mask_truncated_completions: bool = setting(False, "Leave out responses that hit the length limit.")
    importance_sampling_correction: bool | None = setting(
        None, "Weight each token by its trainer's probability over its sampler's. Unset: if supplied or sparse."
    )
    importance_sampling_clip_max: Number = setting(3.0, "Where that weight is truncated.", gt=0)
    sapo_temperature_pos: Number = setting(1.0, "sapo's gate for positive advantages.", gt=0)
    sapo_temperature_neg: Number = setting(1.05, "sapo's gate for the others.", gt=0)
    vespo_k_pos: Number = setting(2.0, "vespo's power for advantages of 0 or more.", ge=0)
    vespo_lambda_pos: Number = setting(3.0, "vespo's decay for advantages of 0 or more.", ge=0)
    vespo_k_neg: Number = setting(3.0, "vespo's power for negative advantages.", ge=0)
    vespo_lambda_neg: Number = setting(2.0, "vespo's decay for negative advantages.", ge=0)
    balancing_weight: Number | None = setting(
        None, "Of the experts' balancing loss. Unset: the config's, if it has output_router_logits.", ge=0
    )
    mlm_probability: Number = setting(0.15, "The share of tokens that mlm predicts.", gt=0, le=1)

    # Diffusion
    text_encoder_name: Text | None = setting(None, "Hub id or folder of what embeds captions. Unset: the model's own.")
    prediction_type: Annotated[Literal["epsilon", "v_prediction", "sample"] | None, AnyCase] = setting(
        None, "What the denoiser predicts. Unset: as its scheduler says, or with none v_prediction."
    )
    condition_dropout: Number = setting(0.1, "The share of rows that are trained with no caption.", ge=0, le=1)
    guidance_scale: Number = setting(7.5, "Classifier-free guidance in samples; 1 is none.", ge=0)
    num_inference_steps: Whole = setting(25, "DDIM steps for a sample.", ge=1, le=1000)

    # Optimizer
    learning_rate: Number = setting(1e-6, "AdamW's peak learning rate.", ge=0)
    lr_scheduler_type: Annotated[Literal["constant", "constant_with_warmup", "linear", "cosine"], AnyCase] = setting(
        "constant", "How the rate falls after warm-up."
    )
    min_learning_rate: Number = setting(0.0, "The floor that it falls to.", ge=0)
    warmup_steps: Number = setting(0.0, "Steps of linear warm-up; under 1, a share of num_steps.", ge=0)
    weight_decay: Number = setting(0.0, "AdamW's decay, on matrices only.", ge=0)
    adam_beta1: Number = setting(0.9, "AdamW's first-moment decay.", ge=0, lt=1)
    adam_beta2: Number = setting(0.999, "AdamW's second-moment decay.", ge=0, lt=1)
    adam_epsilon: Number = setting(1e-8, "AdamW's epsilon.", gt=0)
    max_grad_norm: Number = setting(1.0, "Clip the gradient to this norm; 0 does not clip.", ge=0)
    max_skipped_steps: Whole = setting(5, "Stop after this many non-finite gradients in a row.", ge=1)
    embedding_epochs: Number | None = setting(None, "Freeze the embeddings after so many passes.", ge=0)
    ema_decay: Number | None = setting(None, "Keep a moving average of the trained weights.", gt=0, lt=1)
    use_ema: bool = setting(False, "Score, sample and export that average in place of the weights.")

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
        *"model_name init_from tokenizer_name text_encoder_name train_data eval_data".split(),
        *"output_dir offload_dir cache_dir reward".split(),
    )
    @classmethod
    def _check_paths(cls, value: str | list[str] | None) -> Any:
        for text in listed(value) or ():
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

    @field_validator("chat_template_kwargs", "config_overrides")
    @classmethod
    def _check_keywords(cls, value: dict[str, JsonValue] | None) -> Any:
        for key in value or ():
            if not key.isidentifier():
                raise ValueError(f"{brief(key)} is not a name; in YAML a space must follow the colon")
        return value
