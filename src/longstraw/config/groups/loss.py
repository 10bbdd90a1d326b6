"""The settings of the losses. Those that TRL also has keep its names and meanings."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from longstraw.config.fields import MAX_COUNT, AnyCase, LossName, Number, SettingsGroup, Whole, setting
from longstraw.config.traits import Command


class LossFields(SettingsGroup):
    loss_type: Annotated[LossName, AnyCase] = setting("dapo", "The policy loss, by its name in TRL.", scope="rollouts")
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
        "The weight of the KL penalty against the reference model.",
        ge=0,
        scope="rollouts",
        affects=Command.PLANNING,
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
        3.0, "The value at which the weights of importance_sampling_correction are truncated.", gt=0, scope="rollouts"
    )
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
