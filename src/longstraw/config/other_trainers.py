"""What the settings of TRL, transformers, verl and common scripts are here.

A row lists names, in which `*` stands for any text. A name of verl's is listed by its last parts, so that `optim.lr`
covers `actor_rollout_ref.actor.optim.lr`. In advice, a setting of ours is written in backticks.
"""

from fnmatch import fnmatchcase

from longstraw.config.table import SettingsTable

VERL_SECTIONS = """
    actor_rollout_ref algorithm critic custom_reward_function data global_profiler ray_kwargs reward_manager
    reward_model trainer
""".split()

# Each setting of ours, with the other names that mean the same.
RENAMED = {
    "model_name": "model model_name_or_path model.path model.partial_pretrain",
    "init_from": "lora_adapter_path",
    "config_overrides": "override_config override_config.*",
    "tokenizer_name": "processing_class tokenizer tokenizer_path",
    "lora_rank": "lora_r",
    "max_tool_calling_iterations": "multi_turn.max_user_turns",
    "lora_target_modules": "target_modules",
    "num_gpus": "world_size num_processes n_gpus_per_node",
    "master_port": "main_process_port",
    "rank_timeout": "ddp_timeout nccl_timeout",
    "train_data": "data dataset dataset_name train_dataset train_files",
    "prompt_column": "prompt_key",
    "completion_column": "response_key",
    "text_column": "dataset_text_field caption_column",
    "num_workers": "dataloader_num_workers",
    "shuffle_dataset": "data.shuffle",
    "chat_template_kwargs": "apply_chat_template_kwargs apply_chat_template_kwargs.*",
    "max_context_length": "max_length max_seq_length block_size max_model_len",
    "overlong": "truncation_mode truncation filter_overlong_prompts",
    "reward": "reward_funcs",
    "filter_groups": "filter_groups.metric",
    "eval_data": "eval_dataset val_files",
    "eval_steps": "test_freq",
    "max_eval_samples": "val_max_samples",
    "eval_responses": "num_generations_eval val_kwargs.n",
    "output_dir": "default_local_dir",
    "num_steps": "max_steps total_training_steps",
    "num_train_epochs": "epochs num_epochs total_epochs",
    "prompts_per_step": "train_batch_size",
    "seed": "data_seed",
    "save_steps": "save_freq",
    "save_total_limit": "max_actor_ckpt_to_keep",
    "name": "run_name experiment_name",
    "report_to": "logger",
    "project": "project_name",
    "report_samples": "log_completions num_completions_to_print log_val_generations",
    "num_generations": "rollout.n rollout_n",
    "max_completion_length": "max_new_tokens max_response_length response_length",
    "num_iterations": "ppo_epochs",
    "epsilon": "epsilon_low clip_ratio clip_ratio_low",
    "epsilon_high": "clip_ratio_high",
    "delta": "clip_ratio_c",
    "beta": "kl_loss_coef",
    "importance_sampling_correction": "vllm_importance_sampling_correction",
    "importance_sampling_clip_max": "vllm_importance_sampling_clip_max vllm_importance_sampling_cap",
    "importance_sampling_clip_min": "vllm_importance_sampling_clip_min",
    "importance_sampling_mode": "vllm_importance_sampling_mode",
    "entropy_coef": "entropy_coeff",
    "ref_model_name": "ref_model",
    "teacher_model_name": "teacher_model teacher_model_name_or_path",
    "balancing_weight": "router_aux_loss_coef",
    "learning_rate": "lr",
    "lr_scheduler_type": "warmup_style",
    "min_learning_rate": "min_lr",
    "warmup_steps": "warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
    "max_grad_norm": "grad_clip clip_grad",
}

# Advice for the names that have no plain counterpart. The first row that has a name is used.
ADVICE = {
    # Models that verl has beside the one that it trains
    "There is no critic: an advantage compares the rewards of one group. Leave it out.": """
        critic.* critic_warmup max_critic_ckpt_to_keep adv_estimator algorithm.gamma algorithm.lam
    """,
    "There are no reward managers. Name a reward model in `reward`, beside any functions.": """
        reward_model.* reward_manager.*
    """,
    # The model
    "Set `dtype` to bfloat16 or float16. It holds for evaluation too.": "bf16 fp16 *_full_eval torch_dtype model_dtype",
    "Set `device` to cpu.": "use_cpu no_cuda",
    "Set `quantization` to nf4, which is the only kind.": "load_in_4bit load_in_8bit *bnb_* quantization_config*",
    "A LoRA adapter is trained by default. Set `lora_rank`, or 0 for all weights.": "use_peft",
    "Set `lora_experts` to adapt the routed experts.": "lora_target_parameters",
    "A new adapter is plain LoRA. For another kind, set `peft_config`.": """
        lora_modules_to_save lora_task_type use_dora use_rslora exclude_modules
    """,
    "Dropout is always off in a causal LM, because a chunk is computed twice.": "disable_dropout lora_dropout",
    "Set `dtype` and `config_overrides`, or pass the trainer a model that you have loaded.": """
        model_init_kwargs model_revision hf_config_path external_lib cast_lm_head_to_fp32
    """,
    "longstraw chooses its own kernels and caches. Leave it out.": """
        attn_implementation use_liger* liger_* torch_compile* use_torch_compile tf32 use_cache cache_implementation
        use_fused_kernels fused_kernel_options.*
    """,
    # Memory and ranks
    "Activations are always recomputed by chunks. Leave it out, and set `memory_budget` to use less memory.": """
        *gradient_checkpointing* activation_checkpointing* activation_offloading enable_activation_offload
        torch_empty_cache_steps entropy_checkpointing entropy_from_logits_with_chunking
    """,
    "Set `batch_size`, which counts rows over all ranks and may be auto. For GRPO a row is a prompt.": """
        per_device_train_batch_size auto_find_batch_size
    """,
    "A step updates on `prompts_per_step` groups, and `steps_per_generation` steps are sampled at once.": """
        generation_batch_size ppo_mini_batch_size gen_batch_size
    """,
    "How much runs at once is chosen to fit `memory_budget`. Leave it out.": """
        per_device_eval_batch_size val_batch_size eval_accumulation_steps *micro_batch_size* *use_dynamic_bsz
        *max_token_len_per_gpu
    """,
    "Set `shard_weights` to divide the weights and the optimizer's state among the ranks.": """
        fsdp fsdp_config fsdp_config.* deepspeed ds3_* actor.strategy ref.strategy megatron.*
    """,
    "The `num_gpus` ranks form `data_parallel_size` groups, each of which splits its prompts.": """
        context_parallel_size ulysses_sequence_parallel_size parallelism_config
    """,
    "Start the job on each machine with torchrun, which sets `num_gpus`.": "nnodes",
    "longstraw connects its ranks itself. Leave it out.": """
        ddp_* local_rank accelerator_config average_tokens_across_devices *_on_each_node ray_* ray_kwargs.*
        hybrid_engine balance_batch
    """,
    # Data
    "Set `max_context_length`, which counts the response too.": "max_prompt_length prompt_length",
    "Name it in `train_data` or `eval_data`, as owner/name:subset@split.": "dataset_config dataset_*_split",
    "Rows are read from their file as they are needed. Only `num_workers` tunes that.": """
        dataloader_* dataset_num_proc dataset_kwargs dataset_streaming filter_overlong_prompts_workers use_shm
    """,
    "The order of rows follows from `shuffle_dataset` and `seed`.": "train_sampling_strategy length_column_name",
    "Every column is kept, and reaches the reward functions. Leave it out.": """
        remove_unused_columns label_names reward_fn_key return_raw_* return_full_prompt
    """,
    "The `objective` decides: pretrain packs its text, and sft does not. Leave it out.": "packing* eval_packing",
    "longstraw pads its batches itself. Leave it out.": "pad_token pad_to_multiple_of padding_free use_remove_padding",
    "Choose the tokens that sft trains with `loss_on`.": """
        completion_only_loss assistant_only_loss
    """,
    "Give the template's text as chat_template in `chat_template_kwargs`.": "chat_template_path custom_chat_template",
    "Save a tokenizer that has it, and give that as `tokenizer_name`.": "eos_token",
    "GRPO takes only text. Leave it out.": "image_key video_key log_multimodal freeze_vision_tower",
    # Sampling and rewards
    "Sampling is set by `temperature`, `top_p`, `top_k`, `min_p`, `repetition_penalty` and `stop_strings`.": """
        generation_kwargs rollout.do_sample ignore_eos
    """,
    "Held-out rows are decoded greedily, or sampled as in training if `eval_responses` is above 1.": "val_kwargs.*",
    "Episodes are run by `tools`, `environment_factory`, `rollout_func` or `agent`.": """
        tool_config_path multi_turn.* rollout.agent.*
    """,
    "Set `importance_sampling_correction` and `importance_sampling_mode`.": "rollout_correction.*",
    "The trainer samples the responses itself, unless `vllm_server_base_url` names a server.": """
        use_vllm vllm_* use_transformers_* transformers_continuous_batching_config rollout.*
    """,
    "Set `reward` to file.py:function. Give the function its options as default arguments.": "custom_reward_function.*",
    "Set `filter_groups` to a reward's name, and `max_filtered_groups` to the most replacements.": "filter_groups.*",
    # The loss and the optimizer
    "The reference is the model that the run began from, or `ref_model_name`.": "ref.*",
    "The KL term is part of the loss, with the weight `beta`.": "use_kl_* kl_loss_type kl_penalty kl_ctrl.*",
    "Choose the loss with `loss_type`.": "loss_agg_mode loss_scale_factor policy_loss.*",
    "Set `scale_rewards` to group or none.": "norm_adv_by_std_in_grpo",
    "Entropy is always logged. `entropy_coef` and `top_entropy_quantile` bring it into the loss.": "*entropy*",
    "The loss has no such option. Leave it out.": "label_smoothing_factor neftune_noise_alpha",
    "Set `adam_beta1` and `adam_beta2`.": "betas",
    "The schedule is set by `lr_scheduler_type`, `warmup_steps` and `min_learning_rate` alone.": """
        lr_scheduler_kwargs min_lr_ratio num_cycles
    """,
    "The optimizer is always AdamW. Leave it out.": "optim optim_* optimizer optim.*",
    # Evaluating, saving and watching
    "Held-out data is scored before and after training, and as `eval_steps` and `eval_epochs` say.": """
        eval_strategy evaluation_strategy eval_on_start eval_delay do_eval val_before_train
    """,
    "The command decides: `longstraw train` trains, and `longstraw eval` scores.": "do_train do_predict val_only",
    "The metrics of an evaluation are fixed. Leave it out.": """
        prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics batch_eval_metrics
    """,
    "The checkpoint with the best held-out score is kept. Take it with `--checkpoint best`.": """
        load_best_model_at_end metric_for_best_model greater_is_better
    """,
    "Set `save_steps` or `save_epochs`.": "save_strategy",
    "Set `resume`, with the run's folder as `output_dir`.": "resume_from_checkpoint resume_mode resume_from_path",
    "A checkpoint always has all that `resume` needs, and a stop signal saves one. Leave it out.": """
        save_only_model ignore_data_skip restore_callback_states_from_checkpoint enable_jit_checkpoint checkpoint.*
    """,
    "Runs with the same `seed` on the same CPU are always equal. Leave it out.": "full_determinism",
    "Nothing is uploaded. Write the model with `longstraw export`, and upload that folder.": """
        push_to_hub hub_* log_completions_hub_repo default_hdfs_dir
    """,
    "The trackers of `report_to` are set up by their own environment variables.": "trackio_*",
    "Set `profile` to the steps to trace.": "global_profiler.* profiler.*",
    "Every step and response is logged in `output_dir`. `logging_steps` is the trackers' interval.": """
        logging_* log_level* log_unique_prompts disable_tqdm include_num_input_tokens_seen skip_memory_metrics
        rollout_data_dir validation_data_dir
    """,
}

# These names of verl's end as a setting of ours or of `RENAMED` does, but are about something else.
_FALSE_FRIENDS = """
    critic.* reward_model.* reward_manager.* custom_reward_function.* ref.* agent.* fsdp_config.* profiler.*
    rollout_correction.* val_kwargs.t* *.name rollout.data_parallel_size rollout.quantization
"""


def counterpart_of(key: str) -> str | None:
    """Return our setting that means the same as another trainer's, or None."""
    if _is_listed(key, _FALSE_FRIENDS):
        return None
    for setting, names in RENAMED.items():
        if _is_listed(key, names):
            return setting
    last_part = key.rpartition(".")[2]
    return last_part if last_part in SettingsTable.model_fields else None


def advice_on(key: str) -> str:
    """Return what to do in place of another trainer's setting, or "" if it is not known as one."""
    for advice, names in ADVICE.items():
        if _is_listed(key, names):
            return advice
    section, dot, _ = key.partition(".")
    if dot and section in VERL_SECTIONS:
        return "longstraw has nothing like this setting of verl's. Leave it out."
    return ""


def _is_listed(key: str, names: str) -> bool:
    """Return whether `key`, or its last parts, are among these `names`."""
    return any(fnmatchcase(key, name) or fnmatchcase(key, f"*.{name}") for name in names.split())
