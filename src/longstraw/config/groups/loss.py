"""The settings of the losses. Those that TRL also has keep its names and meanings."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from longstraw.config.fields import (
    MAX_COUNT,
    AnyCase,
    LossName,
    Number,
    PreferenceLossName,
    SettingsGroup,
    Whole,
    setting,
)
from longstraw.config.traits import Command, Trait

SamplerCorrection = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


class LossFields(SettingsGroup):
    loss_type: Annotated[Literal[LossName, PreferenceLossName], AnyCase] = setting(
        "dapo",
        "The loss, by its name in TRL. dpo has sigmoid, which is its default, hinge and ipo.",
        scope="reference",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.EVAL,
    )
    multi_objective_aggregation: Annotated[Literal["sum_then_normalize", "normalize_then_sum"], AnyCase] = setting(
        "sum_then_normalize",
        "With normalize_then_sum, each reward is standardized within its group, and their weighted sum over the "
        "batch, in place of scale_rewards.",
        scope="rollouts",
    )
    scale_rewards: Annotated[Literal["group", "batch", "none"], AnyCase] = setting(
        "group",
        "Whether advantages are divided by the standard deviation of their group's rewards, of the batch's, or by "
        "nothing.",
        scope="rollouts",
    )
    importance_sampling_level: Annotated[Literal["token", "sequence"], AnyCase] = setting(
        "token",
        "Whether each token has its own probability ratio, or each response has the geometric mean of its tokens' "
        "ratios.",
        scope="rollouts",
    )
    num_iterations: Whole = setting(
        1,
        "The number of optimizer steps to take on each batch of responses.",
        ge=1,
        le=MAX_COUNT,
        scope="rollouts",
        affects=Command.PLANNING,
    )
    steps_per_generation: Whole = setting(
        1,
        "Collect responses for this many optimizer steps at once, and update on each part in turn.",
        ge=1,
        le=MAX_COUNT,
        scope="rollouts",
        affects=Command.PLANNING,
    )
    epsilon: Number = setting(
        0.2, "The clipping range: the probability ratio is clipped below at 1 - epsilon.", ge=0, scope="rollouts"
    )
    epsilon_high: Number | None = setting(
        None,
        "The upper clipping range: the probability ratio is clipped above at 1 + epsilon_high, or for cispo at "
        "epsilon_high itself. Unset: epsilon, or 5 for cispo.",
        ge=0,
        scope="rollouts",
    )
    delta: Number | None = setting(
        None,
        "An upper limit on the probability ratio that also holds where the advantage is negative. Unset: no limit.",
        gt=0,
        scope="rollouts",
    )
    beta: Number = setting(
        0.0,
        "For grpo, the weight of the KL penalty against the reference model. For dpo, the factor on the margin, 0.1 by "
        "default. For distill, the divergence, from the forward KL at 0 to the reverse KL at 1, which is the default.",
        ge=0,
        scope="shared_prompt",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.PLANNING | Command.EVAL,
    )
    use_bias_correction_kl: bool = setting(True, "Multiply the KL penalty by the probability ratio.", scope="rollouts")
    mask_truncated_completions: bool = setting(
        False, "Leave responses that are cut off at max_completion_length out of the loss.", scope="rollouts"
    )
    importance_sampling_correction: bool | None = setting(
        None,
        "Weight each token by its probability under the trainer divided by its probability under the sampler. Unset: "
        "on for servers, for supplied responses and for sparse sampling.",
        scope="rollouts",
    )
    importance_sampling_clip_max: Number = setting(
        3.0, "The upper limit of the weights of importance_sampling_correction.", gt=0, scope="rollouts"
    )
    importance_sampling_clip_min: Number | None = setting(
        None, "The lower limit of the weights of importance_sampling_correction. Unset: none.", gt=0, scope="rollouts"
    )
    importance_sampling_mode: Annotated[SamplerCorrection, AnyCase] = setting(
        "token_truncate",
        "Whether importance_sampling_correction has a weight for each token or for each response, and whether one "
        "beyond its limits is truncated or set to 0.",
        scope="rollouts",
    )
    off_policy_mask_threshold: Number | None = setting(
        None,
        "Leave out of the policy term a response with a negative advantage whose log-probability has fallen by more "
        "than this for each token since it was sampled.",
        scope="rollouts",
    )
    top_entropy_quantile: Number = setting(
        1.0,
        "The share of a step's tokens that count in the policy term, from the highest entropy down.",
        ge=0,
        le=1,
        scope="rollouts",
        affects=Command.PLANNING,
    )
    entropy_coef: Number = setting(
        0.0,
        "The weight with which the tokens' mean entropy is subtracted from the loss.",
        scope="rollouts",
        affects=Command.PLANNING,
    )
    use_adaptive_entropy: bool = setting(
        False,
        "Raise entropy_coef after a step whose entropy is at most entropy_target. After any other, lower it, and give "
        "no bonus.",
        scope="rollouts",
        affects=Command.PLANNING,
    )
    entropy_target: Number = setting(0.2, "The mean entropy that use_adaptive_entropy aims at.", scope="rollouts")
    entropy_coef_delta: Number = setting(
        0.005, "How far use_adaptive_entropy moves the weight in a step.", ge=0, scope="rollouts"
    )
    entropy_coef_min: Number = setting(0.0, "The lowest weight that use_adaptive_entropy sets.", scope="rollouts")
    entropy_coef_max: Number = setting(1.0, "The highest weight that use_adaptive_entropy sets.", scope="rollouts")
    sapo_temperature_pos: Number = setting(
        1.0, "The temperature of the sapo loss's gate where the advantage is positive.", gt=0, scope="rollouts"
    )
    sapo_temperature_neg: Number = setting(
        1.05, "The temperature of the sapo loss's gate where the advantage is 0 or negative.", gt=0, scope="rollouts"
    )
    vespo_k_pos: Number = setting(
        2.0, "The exponent of the vespo loss's weight where the advantage is 0 or positive.", ge=0, scope="rollouts"
    )
    vespo_lambda_pos: Number = setting(
        3.0, "The decay rate of the vespo loss's weight where the advantage is 0 or positive.", ge=0, scope="rollouts"
    )
    vespo_k_neg: Number = setting(
        3.0, "The exponent of the vespo loss's weight where the advantage is negative.", ge=0, scope="rollouts"
    )
    vespo_lambda_neg: Number = setting(
        2.0, "The decay rate of the vespo loss's weight where the advantage is negative.", ge=0, scope="rollouts"
    )
    balancing_weight: Number | None = setting(
        None,
        "The weight of the load-balancing loss of routed experts. Unset: the one in the model's config if that sets "
        "output_router_logits, and otherwise none.",
        ge=0,
        scope="next_token",
    )
    mlm_probability: Number = setting(
        0.15,
        "The share of tokens that masked language modelling chooses to predict.",
        gt=0,
        le=1,
        scope="masking",
        affects=Command.EVAL,
    )

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _accept_trl_booleans(cls, value: Any) -> Any:
        """Accept true for group and false for none, as TRL does."""
        return {"true": "group", "false": "none"}.get(str(value).lower(), value)
