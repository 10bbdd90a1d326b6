"""The verdict on each field of TRL's configs. `translation.py` acts on it, and it writes `docs/reference/trl.md`."""

from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    HONOURED = "Honoured"
    WITHOUT_EFFECT = "Without effect"
    REFUSED = "Refused"


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    fields: tuple[str, ...]
    text: str
    settings: tuple[str, ...] = ()  # for each field, the setting that takes its value as it is


def _same(fields: str) -> Verdict:
    names = tuple(fields.split())
    return Verdict(Kind.HONOURED, names, "Each is the setting of the same name.", names)


def _renamed(field: str, setting: str) -> Verdict:
    return Verdict(Kind.HONOURED, (field,), f"It is `{setting}`.", (setting,))


def _honoured(fields: str, how: str) -> Verdict:
    return Verdict(Kind.HONOURED, tuple(fields.split()), how)


def _without_effect(fields: str, reason: str) -> Verdict:
    return Verdict(Kind.WITHOUT_EFFECT, tuple(fields.split()), reason)


def _refused(fields: str, reason: str) -> Verdict:
    return Verdict(Kind.REFUSED, tuple(fields.split()), reason)


ALL_CONFIGS, RECIPES = "All three configs", "Recipes"

_SYNC = _same("sync_ref_model ref_model_mixup_alpha ref_model_sync_steps")
_NO_BALANCING = _honoured(
    "router_aux_loss_coef",
    "Only 0 is, as this objective has no balancing loss. If it is unset and the model has one, the run warns.",
)
_TRUNCATION = _honoured(
    "max_length truncation_mode",
    "They give `truncation_length`, and the run says how many rows it cuts. **Set `max_length=None` to train on long "
    "rows whole.** Only `keep_start` is a mode.",
)

VERDICTS: dict[str, list[Verdict]] = {
    ALL_CONFIGS: [
        _same(
            """learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed save_total_limit
            trust_remote_code"""
        ),
        _honoured("output_dir", "It is the [run folder](run-folder.md), and must not hold another run."),
        _honoured(
            "per_device_train_batch_size gradient_accumulation_steps",
            "With the number of processes, they give `prompts_per_step`. How much runs at once follows from the "
            "memory.",
        ),
        _honoured("max_steps num_train_epochs", "They give `num_steps`."),
        _honoured(
            "lr_scheduler_type lr_scheduler_kwargs warmup_steps",
            "The schedules are `constant`, `constant_with_warmup`, `linear`, `cosine` and `cosine_with_min_lr`.",
        ),
        _honoured("optim", "It must be `adamw_torch` or `adamw_torch_fused`."),
        _honoured(
            "bf16 fp16",
            "They give `dtype`, with master weights in float32. A model that is passed in keeps its own type.",
        ),
        _honoured("model_init_kwargs", "They load the model. longstraw chooses the attention's kernel and the device."),
        _honoured("accelerator_config", "It must not set `split_batches`. Its other options have no effect."),
        _honoured("use_cpu", "It gives `device`."),
        _honoured("data_seed", "It must equal `seed`. The order of rows is longstraw's own, and not TRL's."),
        _honoured("train_sampling_strategy", "`random` and `sequential` give `shuffle_dataset`."),
        _honoured(
            "logging_strategy logging_steps logging_first_step",
            "They time `log_history` and `on_log`. The run folder has every step.",
        ),
        _honoured(
            "eval_strategy eval_steps eval_on_start",
            "A run that evaluates at all also does so before its first step and after its last.",
        ),
        _honoured("save_strategy save_steps", "A run also saves after its last step, and at each evaluation."),
        _honoured(
            "metric_for_best_model greater_is_better",
            "They give `state.best_metric`. The checkpoint that is kept is the best by loss or reward.",
        ),
        _honoured("report_to run_name project", "They give `report_to`, `name` and Trackio's `project`."),
        _honoured(
            "push_to_hub hub_model_id hub_token hub_private_repo hub_revision",
            "`train`, `save_model` and `push_to_hub` upload the model and its card. A recipe cannot upload.",
        ),
        _honoured(
            "resume_from_checkpoint", "As in TRL, the script passes it to `train`. In a recipe it gives `resume`."
        ),
        _without_effect(
            """activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
            gradient_checkpointing_kwargs activation_offloading torch_empty_cache_steps auto_find_batch_size
            per_device_eval_batch_size eval_accumulation_steps""",
            "Memory is bounded by `memory_budget`, from which all sizes are chosen.",
        ),
        _without_effect(
            """tf32 torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config
            use_cache padding_free pad_to_multiple_of pad_token bf16_full_eval fp16_full_eval""",
            "longstraw chooses its own kernels and padding, and evaluates in the type that it trains in.",
        ),
        _without_effect(
            """fsdp fsdp_config deepspeed local_rank
            ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
            ddp_timeout log_on_each_node save_on_each_node""",
            "longstraw [divides the work](../guides/ranks.md) itself. Pass it `shard_weights` to shard the weights.",
        ),
        _without_effect(
            """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
            dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order dataset_num_proc
            remove_unused_columns label_names length_column_name""",
            "There is no data loader, and every column is kept.",
        ),
        _without_effect(
            "disable_dropout",
            "Dropout is always off, because a chunk is computed twice.",
        ),
        _without_effect(
            "save_only_model enable_jit_checkpoint full_determinism",
            "A checkpoint always has all that a resumed run needs, a signal saves one, and a CPU's runs repeat "
            "exactly.",
        ),
        _without_effect("hub_strategy hub_always_push", "Only the finished model is uploaded, and no checkpoint."),
        _without_effect(
            """log_level log_level_replica disable_tqdm logging_nan_inf_filter include_num_input_tokens_seen
            skip_memory_metrics debug eval_delay prediction_loss_only eval_do_concat_batches
            eval_use_gather_object include_for_metrics batch_eval_metrics""",
            "What a run shows and measures is fixed.",
        ),
        _without_effect(
            "trackio_space_id trackio_bucket_id trackio_static_space_id",
            "Trackio is set up by its environment variables.",
        ),
        _without_effect("do_train do_eval do_predict", "They are for the script."),
        _refused("optim_args optim_target_modules", "The optimizer is AdamW, with no further options."),
        _refused(
            "parallelism_config",
            "Leave it out, and pass longstraw `data_parallel_size`. Each process then adds to the batch.",
        ),
        _refused("label_smoothing_factor neftune_noise_alpha", "The loss has no such option."),
        _refused("average_tokens_across_devices", "A step's loss always has one divisor, over all devices."),
        _refused(
            "dataloader_drop_last ignore_data_skip",
            "An epoch has every row once, and a resumed run goes on where it stopped.",
        ),
        _refused(
            "load_best_model_at_end", "The best checkpoint is kept. Take it with `longstraw export --checkpoint best`."
        ),
        _refused("restore_callback_states_from_checkpoint", "A checkpoint holds nothing of the callbacks."),
    ],
    "GRPOConfig": [
        _same(
            """num_generations temperature top_p min_p repetition_penalty chat_template_kwargs beta num_iterations
            epsilon epsilon_high delta loss_type scale_rewards importance_sampling_level reward_weights
            multi_objective_aggregation mask_truncated_completions use_bias_correction_kl
            off_policy_mask_threshold sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
            vespo_k_neg vespo_lambda_neg max_tool_calling_iterations top_entropy_quantile entropy_coef
            use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target"""
        ),
        _SYNC,
        _honoured(
            "max_completion_length top_k shuffle_dataset",
            "Each is the setting of the same name. A response needs a limit.",
        ),
        _honoured(
            "generation_batch_size steps_per_generation",
            "They give `steps_per_generation`, which counts optimizer steps here. A step must hold whole groups.",
        ),
        _honoured(
            "generation_kwargs",
            "It may hold the settings of sampling, `max_new_tokens`, `min_new_tokens` and `stop_strings`.",
        ),
        _honoured("num_generations_eval", "It gives `eval_responses`. A single response is greedy."),
        _honoured(
            "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout",
            "In server mode, [a stock vLLM server](../guides/servers.md) samples. In colocated mode longstraw does.",
        ),
        _honoured(
            """vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
            vllm_importance_sampling_clip_min vllm_importance_sampling_cap""",
            "In server mode they are the settings without `vllm_`. Otherwise there is no gap to correct.",
        ),
        _honoured(
            "log_completions num_completions_to_print", "They give `report_samples`. The run folder has every response."
        ),
        _NO_BALANCING,
        _without_effect(
            """vllm_model_impl vllm_enable_sleep_mode vllm_group_port vllm_gpu_memory_utilization
            vllm_max_model_length vllm_tensor_parallel_size ds3_gather_for_generation cache_implementation
            use_transformers_continuous_batching transformers_continuous_batching_config use_transformers_paged""",
            "longstraw's own sampler shares the trainer's weights, and a server has its own flags.",
        ),
        _without_effect("log_multimodal log_unique_prompts", "A sample names its row, and holds only text."),
        _refused("cast_lm_head_to_fp32", "The LM head computes in the model's type. All after it is in float32."),
        _refused("vllm_structured_outputs_regex", "Sampling cannot be constrained."),
        _refused("log_completions_hub_repo", "Responses are never uploaded. They are in `samples.jsonl`."),
    ],
    "SFTConfig": [
        _honoured(
            "completion_only_loss assistant_only_loss",
            "They give `loss_on`. The assistant's tokens need no marks in the template.",
        ),
        _honoured("dataset_text_field", "It gives `text_column`."),
        _honoured("shuffle_dataset", "Rows are shuffled if either this or the sampling strategy says so."),
        _TRUNCATION,
        _honoured("router_aux_loss_coef", "It gives `balancing_weight`, by default the model's own."),
        _honoured("chat_template_path", "It must be a Jinja file."),
        _honoured("loss_type", "It must be `nll`."),
        _without_effect(
            "dataset_kwargs packing_strategy", "Rows with `input_ids` are taken as they are, and none are packed."
        ),
        _refused(
            "packing eval_packing", "Rows are batched by length, so little is padding. Raise the batch size instead."
        ),
        _refused("eos_token", "Set it on the tokenizer, and pass that as `processing_class`."),
    ],
    "DPOConfig": [
        _same("beta"),
        _SYNC,
        _honoured("loss_type loss_weights", "It must be one of `sigmoid`, `hinge` and `ipo`, with the weight 1."),
        _TRUNCATION,
        _NO_BALANCING,
        _without_effect(
            "precompute_ref_log_probs precompute_ref_batch_size", "The reference model scores each pair in its step."
        ),
        _without_effect(
            "label_smoothing discopop_tau f_alpha_divergence_coef", "TRL does not use them for these losses either."
        ),
        _refused("ld_alpha use_weighting f_divergence_type", "The loss has no such option."),
    ],
    RECIPES: [
        _renamed("model_name_or_path", "model_name"),
        _honoured("dtype", "It gives `dtype` if neither `bf16` nor `fp16` does."),
        _honoured(
            """use_peft lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters
            lora_modules_to_save lora_task_type use_rslora use_dora""",
            "They give `peft_config`. Dropout is off, and the run says so.",
        ),
        _honoured("load_in_4bit", "It gives `quantization: nf4`."),
        _honoured(
            "dataset_name dataset_config dataset_train_split dataset_test_split",
            "They give `train_data` and `eval_data`.",
        ),
        _honoured("reward_funcs reward_model_name_or_path", "They give `reward`."),
        _honoured("model_revision", "It must be `main`. Download any other, and name its folder."),
        _without_effect(
            "attn_implementation ignore_bias_buffers dataset_streaming use_bnb_nested_quant bnb_4bit_quant_storage",
            "longstraw chooses its own kernels, reads rows as it needs them, and always quantizes the scales too.",
        ),
        _refused("load_in_8bit bnb_4bit_quant_type", "The only quantization is nf4."),
        _refused("datasets", "List the data sets in `train_data`, with `data_weights`."),
        _refused("env", "Put the variables in `.env`."),
    ],
}


def verdicts_of(config_name: str) -> list[Verdict]:
    return [*VERDICTS[config_name], *VERDICTS[ALL_CONFIGS], *VERDICTS[RECIPES]]


def verdict_on(field: str, config_name: str) -> Verdict | None:
    return next((verdict for verdict in verdicts_of(config_name) if field in verdict.fields), None)


def as_markdown() -> str:
    """Return the sections of `docs/reference/trl.md`."""
    sections = []
    for title, verdicts in VERDICTS.items():
        lines = [f"## {title}", "", "| Fields | Verdict | Notes |", "|---|---|---|"]
        for verdict in verdicts:
            names = ", ".join(f"`{name}`" for name in verdict.fields)
            lines.append(f"| {names} | {verdict.kind.value} | {verdict.text} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(as_markdown(), end="")
