"""Small frozen views of the flat config, so that a function's signature shows which settings it can read.

Each field has the name of a setting and is filled from it. A view is a snapshot: it does not follow later changes.
"""

import math
from dataclasses import dataclass, fields
from typing import Literal, Self

from longstraw.config.table import SettingsTable


@dataclass(frozen=True)
class SettingsView:
    """The base class of the views."""

    @classmethod
    def from_config(cls, config: SettingsTable) -> Self:
        """Copy each field from the setting of the same name."""
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls)})


@dataclass(frozen=True)
class LossSettings(SettingsView):
    """The settings of the policy loss and its advantages."""

    loss_type: str
    multi_objective_aggregation: str
    reward_weights: list[float] | None
    scale_rewards: Literal["group", "batch", "none"]
    importance_sampling_level: Literal["token", "sequence"]
    importance_sampling_correction: bool | None
    importance_sampling_clip_max: float
    importance_sampling_clip_min: float | None
    importance_sampling_mode: str
    off_policy_mask_threshold: float | None
    top_entropy_quantile: float
    entropy_coef: float
    use_adaptive_entropy: bool
    entropy_target: float
    entropy_coef_delta: float
    entropy_coef_min: float
    entropy_coef_max: float
    steps_per_generation: int
    temperature: float
    epsilon: float
    epsilon_high: float | None
    delta: float | None
    beta: float
    use_bias_correction_kl: bool
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float
    max_completion_length: int
    mask_truncated_completions: bool

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef) or self.use_adaptive_entropy

    @property
    def normalizes_each_reward(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum"

    @property
    def scales_by_batch(self) -> bool:
        """Whether advantages are divided by the standard deviation of the whole batch."""
        return self.scale_rewards == "batch" or self.normalizes_each_reward


@dataclass(frozen=True)
class OptimizerSettings(SettingsView):
    """The settings of AdamW, its learning-rate schedule and the moving average of the weights."""

    learning_rate: float
    lr_scheduler_type: str
    min_learning_rate: float
    warmup_steps: float
    num_steps: int | None
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float
    max_skipped_steps: int
    embedding_epochs: float | None
    ema_decay: float | None
    ref_model_sync_steps: int
    ref_model_mixup_alpha: float
    dtype: str  # float16 needs loss scaling

    @property
    def num_warmup_steps(self) -> int:
        """Return `warmup_steps` as a whole number of steps."""
        return count_steps(self.warmup_steps, self.num_steps)


@dataclass(frozen=True)
class ParallelSettings(SettingsView):
    """The settings that start the ranks, and divide the work and the weights among them."""

    num_gpus: int
    data_parallel_size: int
    shard_weights: bool
    expert_parallel: bool
    prompts_per_step: int  # every data-parallel group needs at least one
    device: str
    master_port: int | None
    rank_timeout: str


@dataclass(frozen=True)
class CheckpointSettings(SettingsView):
    """The settings that say when and how checkpoints are written."""

    save_steps: float | Literal["auto"]
    save_epochs: float | None
    num_steps: int | None
    mtbf: str
    save_total_limit: int | None
    compress_checkpoints: bool
    ema_decay: float | None  # the moving average is saved beside the weights

    @property
    def save_interval(self) -> int | None:
        """Return `save_steps` as a whole number of steps, or None if it is auto."""
        if self.save_steps == "auto":
            return None
        return count_steps(self.save_steps, self.num_steps)


def count_steps(count_or_share: float, num_steps: int | None) -> int:
    """Return a whole number of steps. As in transformers, a number under 1 is a share of `num_steps`."""
    assert num_steps is not None
    if count_or_share >= 1:
        return int(count_or_share)
    return math.ceil(count_or_share * num_steps)
