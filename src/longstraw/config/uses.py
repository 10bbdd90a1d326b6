"""Which objectives use which settings. One that would be ignored is refused."""

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, brief
from longstraw.objectives.registry import OBJECTIVES

# Each row of the objective table lists its scopes. All objectives use every other setting.
_SCOPES = {
    "rollouts": """
        context_column question_column answer_column prompt_template use_chat_template reward reward_weights
        reward_timeout strip_thinking format_pattern check_reward eval_responses pass_threshold questions_per_document
        gradient sweep_share num_generations max_extra_generations sparse_sampling_tokens loss_type scale_rewards
        importance_sampling_level num_iterations epsilon epsilon_high delta beta use_bias_correction_kl
        mask_truncated_completions importance_sampling_correction importance_sampling_clip_max sapo_temperature_pos
        sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    """,
    "chat": "prompt_column chat_template_kwargs",
    "whole_rows": "overlong",
    "engine": """
        init_from lora_experts quantization shard_weights expert_parallel cuda_graphs chunk_size replay_tokens
        sample_batch_size kept_tokens merge_lora capsule_ratio cpu_offload offload_dir max_completion_length
        min_completion_length temperature top_p top_k min_p stop_strings
    """,
    "language_model": "tokenizer_name allow_partial_load embedding_epochs",
    "completions": "completion_column",
    "next_token": "balancing_weight",
    "samples": "sample_prompts sample_steps",
    "corpus": "cache_dir",
    "text": "text_column",
    "masking": "mlm_probability",
    "images": "image_column text_encoder_name prediction_type condition_dropout guidance_scale num_inference_steps",
}
_OF_SAMPLING = "max_completion_length min_completion_length temperature top_p top_k min_p stop_strings".split()
USERS = {
    name: tuple(objective for objective, spec in OBJECTIVES.items() if scope in spec.scopes)
    for scope, names in _SCOPES.items()
    for name in names.split()
}


def ignored_settings(objective: str) -> list[str]:
    return [name for name, objectives in USERS.items() if objective not in objectives]


def sampling_settings(config: LongStrawConfig) -> list[str]:
    """Those that are not at their defaults. `generate` takes them from the run too."""
    return [name for name in _OF_SAMPLING if getattr(config, name) != LongStrawConfig.model_fields[name].default]


def require_all_used(config: LongStrawConfig) -> None:
    """For training. A default does no harm, and a run's `config.yaml` spells them all out."""
    for name in ignored_settings(config.objective):
        if (value := getattr(config, name)) != LongStrawConfig.model_fields[name].default:
            raise UserError(
                f"{name} is {brief(value)}, but the objective {config.objective} would ignore it: it is for "
                f"{' and '.join(USERS[name])}. Leave it unset."
            )
    has_eval = config.eval_data or config.eval_fraction
    idle = {
        "eval_steps": not has_eval and "there is nothing to score. Give eval_data or eval_fraction",
        "eval_epochs": not has_eval and "there is nothing to score. Give eval_data or eval_fraction",
        "use_ema": not config.ema_decay and "no average is kept. Give ema_decay, such as 0.999",
        "init_from": config.init == "random" and "init is random. Leave one of them out",
        "min_learning_rate": config.lr_scheduler_type.startswith("constant")
        and "the rate is constant. Set lr_scheduler_type to cosine or linear",
        "config_overrides": bool(
            config.lora_rank and config.init != "random" and config.objective_spec.model.from_transformers
        )
        and "an adapter cannot hold a config. Set lora_rank to 0",
    }
    for name, why in idle.items():
        if why and getattr(config, name):
            raise UserError(f"{name} is set, but {why}.")
    if not config.objective_spec.model.uses_engine and config.data_parallel_size != config.num_gpus:
        raise UserError(f"For {config.objective}, each rank has rows of its own. Leave data_parallel_size unset.")
