"""The table of GRPO's loss types. Each is a loss for a token and a divisor for the step.

To add one, write its token loss, add a row to `LOSS_TYPES`, and add its name to `LossName` in `config/fields.py`.
A token loss must scale with the advantages: with `scale_rewards: batch`, the gradient is divided by the batch's
standard deviation only after the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from longstraw.config.views import LossSettings

Statistics = dict[str, Tensor]  # keyed by metric name; each is [responses, tokens] or [responses, 1]

# The quotient of these two statistics is the mean entropy of the tokens that get a bonus.
BONUS_ENTROPY, BONUS_SHARE = "bonus_entropy", "bonus_share"


@dataclass(frozen=True)
class LossInputs:
    """The inputs of the loss, for responses that were replayed together.

    Tensors are `[responses, tokens]` and 0 wherever `mask` is false.
    """

    logprobs: Tensor  # with a graph
    old_logprobs: Tensor
    sampler_logprobs: Tensor | None  # given where the gap to them is to be corrected
    reference_logprobs: Tensor | None
    advantages: Tensor  # [responses, 1]
    mask: Tensor
    drawn_logprobs: Tensor | None = None  # the sampler's, if it was not the old policy
    high_entropy: Tensor | None = None  # the tokens that count in the policy term, if not all do
    entropy: Tensor | None = None  # with a graph, given where there is a bonus
    entropy_weight: float = 0  # the bonus's weight, beside 1 for the policy term

    def ratio(self, settings: LossSettings) -> Tensor:
        """Return the ratio of the current policy to the old one, for each token or for each response."""
        log_ratio = self.logprobs - self.old_logprobs
        if settings.importance_sampling_level == "sequence":
            log_ratio = log_ratio.sum(1, keepdim=True) / self.mask.sum(1, keepdim=True)
        return log_ratio.exp()

    def sampler_weights(self, settings: LossSettings) -> Tensor | float:
        """Return the importance weights for the gap between the sampler and the trainer, within their limits."""
        if self.sampler_logprobs is None:
            return 1.0
        level, _, beyond_limits = settings.importance_sampling_mode.partition("_")
        gap = self.old_logprobs - self.sampler_logprobs
        weights = (gap.sum(1, keepdim=True) if level == "sequence" else gap).exp()
        truncated = weights.clamp(settings.importance_sampling_clip_min, settings.importance_sampling_clip_max)
        return weights.where(weights == truncated, 0) if beyond_limits == "mask" else truncated

    def is_near_policy(self, threshold: float) -> Tensor:
        """Return which responses the off-policy mask keeps."""
        drawn = self.old_logprobs if self.drawn_logprobs is None else self.drawn_logprobs
        kl = (drawn - self.logprobs.detach()).sum(1, keepdim=True) / self.mask.sum(1, keepdim=True)
        return (self.advantages >= 0) | (kl <= threshold)


def _epsilon_high(settings: LossSettings) -> float:
    if settings.epsilon_high is not None:
        return settings.epsilon_high
    if settings.loss_type == "cispo":
        return 5.0  # it caps the ratio itself, not the ratio's distance to 1
    return settings.epsilon


def _clipped(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, Statistics]:
    """Return PPO's surrogate loss, from the less favourable of the plain and the clipped ratio."""
    ratio = inputs.ratio(settings)
    advantages = inputs.advantages
    floor = 1 - settings.epsilon
    ceiling = 1 + _epsilon_high(settings)
    capped = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
    gain = torch.minimum(capped * advantages, ratio.clamp(floor, ceiling) * advantages)
    low = (capped < floor) & (advantages < 0)
    high = (capped > ceiling) & (advantages > 0)
    statistics = {
        "clip_ratio/low_mean": low,
        "clip_ratio/high_mean": high,
        "clip_ratio/region_mean": low | high,
    }
    return -gain * inputs.sampler_weights(settings), statistics


def _cispo(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, Statistics]:
    """Return CISPO's loss. The capped ratio is a constant weight, so a capped token still has a gradient."""
    ratio = inputs.ratio(settings).detach()
    cap = _epsilon_high(settings)
    gain = ratio.clamp(max=cap) * inputs.advantages * inputs.logprobs
    return -gain * inputs.sampler_weights(settings), {"cispo_clip_ratio": (ratio > cap) & (inputs.advantages > 0)}


def _sapo(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, Statistics]:
    """Return SAPO's loss, with a sigmoid in place of the clip. The factor 4 / tau makes its slope 1 at the ratio 1."""
    tau = torch.where(inputs.advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
    gate = 4 / tau * torch.sigmoid(tau * (inputs.ratio(settings) - 1))
    return -gate * inputs.advantages * inputs.sampler_weights(settings), {}


def _vespo(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, Statistics]:
    """Return VESPO's loss. A response with the ratio w has the constant weight w^k e^(lambda (1 - w))."""
    least, most = math.log(1e-8), 20.0  # TRL's bounds
    sampler_weights = torch.as_tensor(inputs.sampler_weights(settings))
    mask = inputs.mask & (sampler_weights > 0)
    log_sampler_weights = sampler_weights.log().clamp(least, most)
    log_ratios = (inputs.logprobs.detach() - inputs.old_logprobs).clamp(-most, most) + log_sampler_weights
    log_w = (log_ratios * mask).sum(1, keepdim=True).clamp(least, most)
    power = torch.where(inputs.advantages >= 0, settings.vespo_k_pos, settings.vespo_k_neg)
    decay = torch.where(inputs.advantages >= 0, settings.vespo_lambda_pos, settings.vespo_lambda_neg).clamp(min=1e-4)
    weight = (power * log_w + decay * (1 - log_w.exp())).exp()
    return -weight * inputs.advantages * inputs.logprobs * mask, {"vespo/phi_seq_mean": weight}


@dataclass(frozen=True)
class LossType:
    """One row of the loss table."""

    token_loss: Callable[[LossInputs, LossSettings], tuple[Tensor, Statistics]]
    # What the step's sum is divided by: its trained tokens, its responses, or the tokens they could have had.
    divisor: Literal["tokens", "responses", "token_limit"]
    averages_each_response: bool = False
    weighs_whole_response: bool = False  # a token's loss depends on the response's other tokens
    counts_own_tokens: bool = False  # or else a step counts the mean of those of its `steps_per_generation`


LOSS_TYPES = {
    "dapo": LossType(_clipped, "tokens"),
    "bnpo": LossType(_clipped, "tokens", counts_own_tokens=True),
    "grpo": LossType(_clipped, "responses", averages_each_response=True),
    "dr_grpo": LossType(_clipped, "token_limit"),
    "luspo": LossType(_clipped, "responses"),
    "cispo": LossType(_cispo, "tokens"),
    "sapo": LossType(_sapo, "responses", averages_each_response=True),
    "vespo": LossType(_vespo, "tokens", weighs_whole_response=True),
}


def couples_tokens(settings: LossSettings) -> bool:
    """Return whether a token's gradient depends on the ratios of its response's other tokens."""
    return (
        settings.importance_sampling_level == "sequence"
        or settings.importance_sampling_mode.startswith("sequence")
        or settings.off_policy_mask_threshold is not None
        or LOSS_TYPES[settings.loss_type].weighs_whole_response
    )


def summed_loss(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, Statistics]:
    """Return the block's part of the step's loss, before `loss_divisor`."""
    loss_type = LOSS_TYPES[settings.loss_type]
    loss, statistics = loss_type.token_loss(inputs, settings)
    if settings.off_policy_mask_threshold is not None:
        loss = loss * inputs.is_near_policy(settings.off_policy_mask_threshold)
    if inputs.high_entropy is not None:
        loss = loss * inputs.high_entropy
    if inputs.reference_logprobs is not None:
        gap = inputs.reference_logprobs - inputs.logprobs
        kl = gap.expm1() - gap  # the k3 estimator
        if settings.use_bias_correction_kl:
            kl = kl * (inputs.logprobs - inputs.old_logprobs).exp()
        loss = loss + settings.beta * kl
        statistics["kl"] = kl.detach()
    by_response = (loss * inputs.mask).sum(1)
    if loss_type.averages_each_response:
        by_response = by_response / inputs.mask.sum(1)
    if inputs.entropy is None:
        return by_response.sum(), statistics
    counted = inputs.mask if inputs.high_entropy is None else inputs.high_entropy
    entropy = inputs.entropy.where(counted, 0)
    statistics |= {BONUS_ENTROPY: entropy.detach(), BONUS_SHARE: counted}
    return by_response.sum() - inputs.entropy_weight * entropy.sum(), statistics


def loss_divisor(settings: LossSettings, responses: int, tokens: float) -> float:
    """Return what the summed loss of a step with so many responses and trained tokens is divided by."""
    counts = {
        "tokens": tokens,
        "responses": responses,
        "token_limit": responses * settings.max_completion_length,
    }
    return max(1, counts[LOSS_TYPES[settings.loss_type].divisor])
