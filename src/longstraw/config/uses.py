"""Which objectives use which settings. Training refuses a setting that it would ignore."""

from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with, traits_of
from longstraw.config.traits import Trait
from longstraw.errors import UserError, brief
from longstraw.objectives.registry import OBJECTIVES


def objectives_using(name: str) -> list[str]:
    """Return the objectives that use the setting `name`."""
    scope = traits_of(name).scope
    if scope is None:
        return list(OBJECTIVES)
    return [objective for objective, spec in OBJECTIVES.items() if scope in spec.scopes]


def sampling_settings(config: LongStrawConfig) -> list[str]:
    """Return the names of the settings of generated text that are not at their defaults."""
    return [name for name in settings_with(Trait.GENERATION) if not _has_default(config, name)]


def require_all_used(config: LongStrawConfig) -> None:
    """Raise `UserError` if training would ignore a setting.

    A setting at its default is allowed, because it does no harm and a run's `config.yaml` spells out every one.
    """
    _require_used_by_objective(config)
    _require_companion_settings(config)
    require_own_loss(config)
    if not config.objective_spec.model.uses_engine and config.data_parallel_size != config.num_gpus:
        raise UserError(f"For {config.objective}, each rank has rows of its own. Leave data_parallel_size unset.")


def _has_default(config: LongStrawConfig, name: str) -> bool:
    return getattr(config, name) == LongStrawConfig.model_fields[name].default


def _require_used_by_objective(config: LongStrawConfig) -> None:
    for name, value in config:
        objectives = objectives_using(name)
        if config.objective not in objectives and not _has_default(config, name):
            raise UserError(
                f"{name} is {brief(value)}, but the objective {config.objective} would ignore it: it is for "
                f"{' and '.join(objectives)}. Leave it unset."
            )


def require_own_loss(config: LongStrawConfig) -> None:
    losses = config.objective_spec.loss_types
    if losses and config.loss_type not in losses:
        raise UserError(
            f"loss_type is {config.loss_type}, and the losses of {config.objective} are {', '.join(losses)}."
        )


def _require_companion_settings(config: LongStrawConfig) -> None:
    """Refuse a setting that has no effect because of the value of another."""
    if not (config.eval_data or config.eval_fraction):
        _refuse_if_set(config, "eval_steps", "there is nothing to score. Give eval_data or eval_fraction")
        _refuse_if_set(config, "eval_epochs", "there is nothing to score. Give eval_data or eval_fraction")
    if not (config.tools or config.environment_factory):
        for name in ("max_tool_calling_iterations", "max_tool_response_length"):
            _refuse_if_set(config, name, "no tools are run. Give tools or environment_factory")
        if not config.agent:
            _refuse_if_set(config, "max_turn_length", "no turns are drawn. Give tools, environment_factory or agent")
    if not config.runs_episodes:
        _refuse_if_set(config, "planned_turns", "no episodes are run. Give tools, environment_factory or agent")
    _refuse_if_set(config, "pass_rate_range", "only `longstraw eval` writes rows. Leave it unset")
    if not config.filter_groups:
        _refuse_if_set(config, "max_filtered_groups", "no group is replaced. Give filter_groups")
    if not config.vllm_server_base_url:
        _refuse_if_set(config, "max_staleness", "the trainer samples itself. Give vllm_server_base_url")
    if not config.beta:
        _refuse_if_set(config, "ref_model_name", "the loss has no reference model. Set beta above 0")
        _refuse_if_set(config, "sync_ref_model", "the loss has no reference model. Set beta above 0")
    if config.lora_rank or config.ref_model_name:
        _refuse_if_set(
            config, "sync_ref_model", "it moves a copy of all weights. Set lora_rank to 0, and no ref_model_name"
        )
    if config.peft_config is not None:
        _refuse_if_set(config, "lora_target_modules", "peft_config describes the adapter. Leave it unset")
        if not config.lora_rank:
            raise UserError("peft_config is set, but lora_rank is 0. Leave one of them out.")
    if "completions" in config.objective_spec.scopes and config.loss_on == "assistant":
        _refuse_if_set(config, "text_column", "plain text has no assistant. Set loss_on to all")
    if not config.ema_decay:
        _refuse_if_set(config, "use_ema", "no average is kept. Give ema_decay, such as 0.999")
    if config.init == "random":
        _refuse_if_set(config, "init_from", "init is random. Leave one of them out")
    if config.lr_scheduler_type.startswith("constant"):
        _refuse_if_set(config, "min_learning_rate", "the rate is constant. Set lr_scheduler_type to cosine or linear")
    if config.lora_rank and config.init != "random" and config.objective_spec.model.from_transformers:
        _refuse_if_set(config, "config_overrides", "an adapter cannot hold a config. Set lora_rank to 0")


def _refuse_if_set(config: LongStrawConfig, name: str, reason: str) -> None:
    if getattr(config, name):
        raise UserError(f"{name} is set, but {reason}.")
