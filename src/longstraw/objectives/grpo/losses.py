"""GRPO's loss types. Each is a loss for a token and a divisor for the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from longstraw.config.settings import LongStrawConfig

Statistics = dict[str, Tensor]  # by metric name; each [responses, tokens], or [responses, 1]


@dataclass(frozen=True)
class Block:
    """Responses replayed together. Tensors are `[responses, tokens]` and 0 wherever `mask` is false."""

    logprobs: Tensor  # the only one with a graph
    old_logprobs: Tensor
    sampler_logprobs: Tensor | None  # given where the gap to them is to be corrected
    reference_logprobs: Tensor | None
    advantages: Tensor  # [responses, 1]
    mask: Tensor

    def ratio(self, config: LongStrawConfig) -> Tensor:
        log_ratio = self.logprobs - self.old_logprobs
        if config.importance_sampling_level == "sequence":
            log_ratio = log_ratio.sum(1, keepdim=True) / self.mask.sum(1, keepdim=True)
        return log_ratio.exp()

    def correction(self, config: LongStrawConfig) -> Tensor | float:
        """Truncated importance weights, for the gap between the sampler and the trainer."""
        if self.sampler_logprobs is None:
            return 1.0
        return (self.old_logprobs - self.sampler_logprobs).exp().clamp(max=config.importance_sampling_clip_max)


def _epsilon_high(config: LongStrawConfig) -> float:
    if config.epsilon_high is not None:
        return config.epsilon_high
    return 5.0 if config.loss_type == "cispo" else config.epsilon  # cispo caps the ratio itself, not its distance to 1


def _clipped(block: Block, config: LongStrawConfig) -> tuple[Tensor, Statistics]:
    """PPO's surrogate: the less favourable of the plain and the clipped ratio."""
    ratio, advantages = block.ratio(config), block.advantages
    floor, ceiling = 1 - config.epsilon, 1 + _epsilon_high(config)
    capped = ratio if config.delta is None else ratio.clamp(max=config.delta)
    gain = torch.minimum(capped * advantages, ratio.clamp(floor, ceiling) * advantages)
    low, high = (capped < floor) & (advantages < 0), (capped > ceiling) & (advantages > 0)
    statistics = {
        "clip_ratio/low_mean": low,
        "clip_ratio/high_mean": high,
        "clip_ratio/region_mean": low | high,
    }
    return -gain * block.correction(config), statistics


def _cispo(block: Block, config: LongStrawConfig) -> tuple[Tensor, Statistics]:
    """The capped ratio is a constant weight, so a capped token still has a gradient."""
    ratio, cap = block.ratio(config).detach(), _epsilon_high(config)
    gain = ratio.clamp(max=cap) * block.advantages * block.logprobs
    return -gain * block.correction(config), {"cispo_clip_ratio": (ratio > cap) & (block.advantages > 0)}


def _sapo(block: Block, config: LongStrawConfig) -> tuple[Tensor, Statistics]:
    """A sigmoid in place of the clip. The factor 4 / tau makes its slope 1 where the ratio is 1."""
    tau = torch.where(block.advantages > 0, config.sapo_temperature_pos, config.sapo_temperature_neg)
    gate = 4 / tau * torch.sigmoid(tau * (block.ratio(config) - 1))
    return -gate * block.advantages * block.correction(config), {}


def _vespo(block: Block, config: LongStrawConfig) -> tuple[Tensor, Statistics]:
    """A response with the ratio w has the constant weight w^k e^(lambda (1 - w)). The bounds are TRL's."""
    least, most = math.log(1e-8), 20.0
    log_correction = torch.as_tensor(block.correction(config)).log().clamp(least, most)
    log_ratios = (block.logprobs.detach() - block.old_logprobs).clamp(-most, most) + log_correction
    log_w = (log_ratios * block.mask).sum(1, keepdim=True).clamp(least, most)
    power = torch.where(block.advantages >= 0, config.vespo_k_pos, config.vespo_k_neg)
    decay = torch.where(block.advantages >= 0, config.vespo_lambda_pos, config.vespo_lambda_neg).clamp(min=1e-4)
    weight = (power * log_w + decay * (1 - log_w.exp())).exp()
    return -weight * block.advantages * block.logprobs, {"vespo/phi_seq_mean": weight}


@dataclass(frozen=True)
class LossType:
    token_loss: Callable[[Block, LongStrawConfig], tuple[Tensor, Statistics]]
    # What the step's sum is divided by: its trained tokens, its responses, or the tokens they could have had.
    divisor: Literal["tokens", "responses", "token_limit"]
    averages_each_response: bool = False


LOSS_TYPES = {
    "dapo": LossType(_clipped, "tokens"),
    "bnpo": LossType(_clipped, "tokens"),  # differs from dapo only across TRL's micro-batches
    "grpo": LossType(_clipped, "responses", averages_each_response=True),
    "dr_grpo": LossType(_clipped, "token_limit"),
    "luspo": LossType(_clipped, "responses"),
    "cispo": LossType(_cispo, "tokens"),
    "sapo": LossType(_sapo, "responses", averages_each_response=True),
    "vespo": LossType(_vespo, "tokens"),
}


def summed_loss(block: Block, config: LongStrawConfig) -> tuple[Tensor, Statistics]:
    """The block's part of the step's loss, before `loss_divisor`."""
    loss_type = LOSS_TYPES[config.loss_type]
    loss, statistics = loss_type.token_loss(block, config)
    if block.reference_logprobs is not None:
        gap = block.reference_logprobs - block.logprobs
        kl = gap.expm1() - gap  # the k3 estimator
        if config.use_bias_correction_kl:
            kl = kl * (block.logprobs - block.old_logprobs).exp()
        loss = loss + config.beta * kl
        statistics["kl"] = kl.detach()
    by_response = (loss * block.mask).sum(1)
    if loss_type.averages_each_response:
        by_response = by_response / block.mask.sum(1)
    return by_response.sum(), statistics


def loss_divisor(config: LongStrawConfig, responses: int, tokens: int) -> int:
    counts = {
        "tokens": tokens,
        "responses": responses,
        "token_limit": responses * config.max_completion_length,
    }
    return max(1, counts[LOSS_TYPES[config.loss_type].divisor])
