"""Advantages, and the factors that turn a group's summed loss into its part of the step's mean."""

from collections.abc import Sequence
from itertools import chain, repeat
from statistics import stdev
from typing import Protocol

import numpy as np

from longstraw.config.views import LossSettings
from longstraw.objectives.grpo.losses import LOSS_TYPES, loss_divisor
from longstraw.rollouts.group import Group, known_rewards

_STD_FLOOR = 1e-4


def advantages(settings: LossSettings, group: Group, batch: Sequence[Group]) -> list[float]:
    divisor = _advantage_divisor(settings, group, batch)
    return [centred / divisor for centred in centred_rewards(settings, group)]


def centred_rewards(settings: LossSettings, group: Group) -> list[float]:
    """Return the advantages before they are divided by `reward_std`."""
    if settings.normalizes_each_reward:
        return [total or 0.0 for total in _sums_of_standardized(settings, group)]
    return group.centred_rewards()


def reward_std(settings: LossSettings, group: Group, batch: Sequence[Group]) -> float:
    """Return the standard deviation that the settings name: the batch's, or else the group's."""
    if not settings.scales_by_batch:
        return deviation(group.rewards)
    rewards = []
    for member in batch:
        rewards += _sums_of_standardized(settings, member) if settings.normalizes_each_reward else member.rewards
    return deviation(rewards)


def deviation(rewards: Sequence[float | None]) -> float:
    """Return the Bessel-corrected standard deviation, or 0 for fewer than two rewards."""
    known = known_rewards(rewards)
    return stdev(known) if len(known) > 1 else 0.0


def spans_groups(settings: LossSettings, num_prompts: int) -> bool:
    """Return whether a group's advantages depend on the rewards of other groups."""
    return settings.scales_by_batch and num_prompts > 1


def needs_all_groups_first(settings: LossSettings, batch_prompts: int) -> bool:
    """Return whether the terms of the loss have different divisors, which no one factor could put in afterwards."""
    scales_policy_alone = spans_groups(settings, batch_prompts)
    divides_by_tokens = LOSS_TYPES[settings.loss_type].divisor == "tokens" and settings.steps_per_generation == 1
    return (
        (settings.beta > 0 and scales_policy_alone)
        or (settings.has_entropy_bonus and (scales_policy_alone or not divides_by_tokens))
        or settings.top_entropy_quantile < 1
    )


class Normalizer(Protocol):
    def advantages(self, group: Group) -> list[float]: ...

    def divisor(self, group: Group) -> float:
        """Return what this group's summed loss is divided by."""
        ...

    def gradient_factor(self, groups: Sequence[Group], batch: Sequence[Group]) -> float:
        """Return the factor that makes the step's gradient exact, now that its `groups` and their `batch` are known."""
        ...


class ExactNormalizer:
    """The normalizer for a batch whose groups have all been collected."""

    def __init__(self, settings: LossSettings, groups: Sequence[Group], batch: Sequence[Group]) -> None:
        self._settings = settings
        self._batch = batch
        self._divisor = _step_divisor(settings, groups, batch)

    def advantages(self, group: Group) -> list[float]:
        return advantages(self._settings, group, self._batch)

    def divisor(self, group: Group) -> float:
        return self._divisor

    def gradient_factor(self, groups: Sequence[Group], batch: Sequence[Group]) -> float:
        return 1.0


class DeferredNormalizer:
    """The normalizer for groups that are trained on as they come, so that each prompt is read only once.

    The divisors that need every group are common to the whole loss. So an estimate stands in for them, and one factor
    corrects the gradient at the end.
    """

    def __init__(self, settings: LossSettings, num_prompts: int, num_generations: int, dp_size: int) -> None:
        self._settings = settings
        self._num_prompts = num_prompts
        self._defers_std = spans_groups(settings, num_prompts * settings.steps_per_generation)
        self._estimate = 0.0
        if dp_size > 1:  # the ranks need the same estimate before any of them has a group
            responses = num_generations * num_prompts
            self._estimate = loss_divisor(settings, responses, responses * settings.max_completion_length)

    def advantages(self, group: Group) -> list[float]:
        if self._defers_std:
            return centred_rewards(self._settings, group)
        return advantages(self._settings, group, [group])

    def divisor(self, group: Group) -> float:
        if not self._estimate:
            groups = [group] * self._num_prompts
            self._estimate = _step_divisor(self._settings, groups, groups * self._settings.steps_per_generation)
        return self._estimate

    def gradient_factor(self, groups: Sequence[Group], batch: Sequence[Group]) -> float:
        factor = self._estimate / _step_divisor(self._settings, groups, batch)
        if self._defers_std:
            factor /= _advantage_divisor(self._settings, batch[0], batch)
        return factor


def _sums_of_standardized(settings: LossSettings, group: Group) -> list[float | None]:
    """Return each response's weighted sum of rewards, each standardized in the group. Their mean is 0."""
    sums = np.zeros(len(group.rewards))
    weights = chain(settings.reward_weights or (), repeat(1.0))  # an environment's own reward comes last
    weighted = list(zip(weights, group.scores.by_function.values(), strict=False))
    for weight, rewards in weighted or [(1.0, group.rewards)]:  # or else the row has brought them
        if len(set(known_rewards(rewards))) > 1:
            values = np.array(rewards, float)  # None becomes NaN
            sums += weight * np.nan_to_num((values - np.nanmean(values)) / (np.nanstd(values, ddof=1) + _STD_FLOOR))
    return [None if reward is None else total for reward, total in zip(group.rewards, sums.tolist(), strict=True)]


def _advantage_divisor(settings: LossSettings, group: Group, batch: Sequence[Group]) -> float:
    if settings.scale_rewards == "none" and not settings.normalizes_each_reward:
        return 1.0
    return reward_std(settings, group, batch) + _STD_FLOOR


def _step_divisor(settings: LossSettings, groups: Sequence[Group], batch: Sequence[Group]) -> float:
    responses = sum(len(group.trajectories) for group in groups)
    if LOSS_TYPES[settings.loss_type].counts_own_tokens:
        return loss_divisor(settings, responses, sum(group.trained_tokens for group in groups))
    tokens = sum(group.trained_tokens for group in batch) / settings.steps_per_generation
    return loss_divisor(settings, responses, tokens)
