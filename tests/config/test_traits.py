from typing import get_args

import pytest

from longstraw import LongStrawConfig
from longstraw.config.table import GROUPS, settings_with, traits_of
from longstraw.config.traits import Scope, Trait
from longstraw.config.uses import objectives_using
from longstraw.objectives.registry import OBJECTIVES

# What is done with each setting. Stored runs depend on it.
RELEASED_TRAITS = {
    Trait.AUTO_SIZE: """
        chunk_size replay_batch_size replay_tokens sample_batch_size kept_tokens merge_lora
        recompute_layers keep_attention
    """,
    Trait.PARALLEL_LAYOUT: "num_gpus data_parallel_size shard_weights expert_parallel",
    Trait.PATH: """
        model_name init_from tokenizer_name train_data cache_dir reward eval_data output_dir offload_dir
        text_encoder_name tools environment_factory rollout_func agent ref_model_name teacher_model_name
    """,
    Trait.HARNESS: "tools environment_factory rollout_func agent",
    Trait.GENERATION: """
        max_completion_length min_completion_length temperature top_p top_k min_p stop_strings repetition_penalty
    """,
    Trait.SAMPLING: "temperature top_p top_k min_p",
    Trait.SETS_DEFAULTS: """
        init num_gpus objective batch_size gradient_accumulation_steps accumulation_schedule peft_config
    """,
    Trait.OBJECTIVE_DATA: """
        train_data max_context_length overlong eval_data eval_fraction truncation_length ref_model_name
        teacher_model_name num_generations beta loss_type reference_adapter sync_ref_model
    """,
    Trait.NOT_INHERITED: """
        init config_overrides tokenizer_name trust_remote_code lora_rank lora_target_modules
        device num_gpus data_parallel_size
        shard_weights expert_parallel output_dir batch_size gradient_accumulation_steps accumulation_schedule
        prompts_per_step cuda_graphs memory_budget chunk_size replay_batch_size replay_tokens sample_batch_size
        kept_tokens merge_lora recompute_layers keep_attention offload_dir gpu_figures
        vllm_server_base_url max_staleness vllm_server_timeout vllm_request_timeout max_logprob_gap pass_rate_range
        data_weights length_schedule filter_groups peft_config
    """,
    Trait.MAY_CHANGE_ON_RESUME: """
        model_name init_from allow_partial_load tokenizer_name trust_remote_code device num_gpus data_parallel_size
        shard_weights expert_parallel master_port rank_timeout train_data cache_dir num_workers chat_template_date
        reward_timeout check_reward
        eval_data eval_steps eval_epochs sample_prompts sample_steps output_dir num_steps num_train_epochs
        batch_size resume save_steps save_epochs mtbf save_total_limit compress_checkpoints name description report_to
        snapshot_interval
        project report_offline logging_steps report_samples peak_tflops profile debug cuda_graphs memory_budget
        memory_warn_threshold memory_critical_threshold chunk_size replay_batch_size replay_tokens sample_batch_size
        kept_tokens merge_lora capsule_ratio cpu_offload offload_dir text_encoder_name guidance_scale
        num_inference_steps max_skipped_steps recompute_layers keep_attention gpu_figures
        tool_timeout max_failed_episodes planned_turns planned_tool_tokens reward_concurrency reward_retries
        judge_base_url tools_in_main_thread
        vllm_server_base_url max_staleness vllm_server_timeout vllm_request_timeout max_logprob_gap pass_rate_range
    """,
    Trait.NOT_RESUMED: """
        trust_remote_code debug chunk_size replay_batch_size replay_tokens sample_batch_size kept_tokens merge_lora
        recompute_layers keep_attention
    """,
}
RELEASED_USERS = {
    "grpo sft dpo distill pretrain": """
        init_from lora_experts quantization shard_weights expert_parallel cuda_graphs chunk_size replay_tokens
        sample_batch_size kept_tokens merge_lora capsule_ratio cpu_offload offload_dir max_completion_length
        recompute_layers keep_attention gpu_figures snapshot_interval
        min_completion_length temperature top_p top_k min_p stop_strings lora_target_modules peft_config
        repetition_penalty
    """,
    "grpo sft dpo distill pretrain mlm": "allow_partial_load tokenizer_name embedding_epochs",
    "grpo sft dpo distill": """
        prompt_column chat_template_kwargs chat_template_date split_special_tokens parser_version
    """,
    "grpo distill": """
        context_column question_column answer_column prompt_template use_chat_template questions_per_document
        num_generations
    """,
    "grpo dpo distill": "gradient sweep_share beta",
    "grpo dpo": """
        loss_type ref_model_name reference_adapter sync_ref_model ref_model_sync_steps ref_model_mixup_alpha
    """,
    "distill": "teacher_model_name",
    "sft dpo": "truncation_length",
    "grpo": """
        reward reward_weights multi_objective_aggregation importance_sampling_clip_min importance_sampling_mode
        off_policy_mask_threshold top_entropy_quantile entropy_coef use_adaptive_entropy entropy_target
        entropy_coef_delta entropy_coef_min entropy_coef_max tools_in_main_thread
        reward_timeout strip_thinking format_pattern check_reward eval_responses pass_threshold
        max_extra_generations sparse_sampling_tokens scale_rewards
        importance_sampling_level num_iterations epsilon epsilon_high delta use_bias_correction_kl
        mask_truncated_completions importance_sampling_correction importance_sampling_clip_max sapo_temperature_pos
        sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
        tools environment_factory rollout_func agent max_tool_calling_iterations max_turn_length
        max_tool_response_length tool_timeout max_failed_episodes planned_turns planned_tool_tokens
        vllm_server_base_url max_staleness vllm_server_timeout vllm_request_timeout max_logprob_gap pass_rate_range
        data_weights length_schedule filter_groups max_filtered_groups steps_per_generation best_of_rewards
        reward_concurrency reward_retries judge_base_url judge_model judge_prompt
    """,
    "sft": "completion_column loss_on",
    "sft pretrain mlm diffusion": "text_column",
    "diffusion": """
        image_column text_encoder_name prediction_type condition_dropout guidance_scale num_inference_steps
    """,
    "pretrain mlm": "cache_dir",
    "grpo sft dpo distill diffusion": "overlong",
    "sft dpo pretrain mlm diffusion": "sample_prompts sample_steps",
    "sft pretrain": "balancing_weight",
    "mlm": "mlm_probability",
}


@pytest.mark.parametrize("trait", Trait, ids=lambda trait: trait.name)
def test_a_trait_is_on_the_settings_that_had_it_at_the_release(trait):
    assert sorted(settings_with(trait)) == sorted(RELEASED_TRAITS[trait].split())


def test_a_setting_is_used_by_the_objectives_that_used_it_at_the_release():
    wanted = {name: list(OBJECTIVES) for name in LongStrawConfig.model_fields}
    for objectives, names in RELEASED_USERS.items():
        wanted |= dict.fromkeys(names.split(), objectives.split())
    assert {name: objectives_using(name) for name in wanted} == wanted


def test_the_settings_and_the_objective_table_name_the_same_scopes():
    on_settings = {traits_of(name).scope for name in LongStrawConfig.model_fields} - {None}
    in_table = set().union(*(spec.scopes for spec in OBJECTIVES.values()))
    assert on_settings == in_table == set(get_args(Scope))


def test_each_setting_is_in_one_group_and_the_groups_are_in_the_configs_order():
    assert [name for group in GROUPS.values() for name in group.model_fields] == list(LongStrawConfig.model_fields)


def test_a_setting_is_usual_only_in_commands_that_it_affects():
    assert all(traits_of(name).usual_in in traits_of(name).affects for name in LongStrawConfig.model_fields)


def test_the_choices_of_objective_are_the_rows_of_the_table():
    assert get_args(LongStrawConfig.model_fields["objective"].annotation) == tuple(OBJECTIVES)
