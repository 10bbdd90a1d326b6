"""Advantages, and the factors that turn a group's summed loss into its part of the step's mean."""

from collections.abc import Sequence
from statistics import stdev
from typing import Protocol

from longstraw.config.views import LossSettings
from longstraw.objectives.grpo.losses import loss_divisor
from longstraw.rollouts.group import Group, known_rewards

_STD_FLOOR = 1e-4


def advantages(settings: LossSettings, group: Group, batch: Sequence[Group]) -> list[float]:
    divisor = _advantage_divisor(settings, group, batch)
    return [centred / divisor for centred in group.centred_rewards()]


def reward_std(settings: LossSettings, group: Group, batch: Sequence[Group]) -> float:
    """Return the standard deviation that `scale_rewards` names: the batch's, or else the group's."""
    if settings.scale_rewards != "batch":
        return deviation(group.rewards)
    rewards = []
    for member in batch:
        rewards += member.rewards
    return deviation(rewards)


def deviation(rewards: Sequence[float | None]) -> float:
    """Return the Bessel-corrected standard deviation, or 0 for fewer than two rewards."""
    known = known_rewards(rewards)
    return stdev(known) if len(known) > 1 else 0.0


def spans_groups(settings: LossSettings, num_prompts: int) -> bool:
    """Return whether a group's advantages depend on the rewards of other groups."""
    return settings.scale_rewards == "batch" and num_prompts > 1


class Normalizer(Protocol):
    def advantages(self, group: Group) -> list[float]: ...

    def divisor(self, group: Group) -> int:
        """Return what this group's summed loss is divided by."""
        ...

    def gradient_factor(self, batch: Sequence[Group]) -> float:
        """Return the factor that makes the step's gradient exact, now that all groups are known."""
        ...


class ExactNormalizer:
    """The normalizer for a batch whose groups have all been collected."""

    def __init__(self, settings: LossSettings, batch: Sequence[Group]) -> None:
        self._settings = settings
        self._batch = batch
        self._divisor = _batch_divisor(settings, batch)

    def advantages(self, group: Group) -> list[float]:
        return advantages(self._settings, group, self._batch)

    def divisor(self, group: Group) -> int:
        return self._divisor

    def gradient_factor(self, batch: Sequence[Group]) -> float:
        return 1.0


class DeferredNormalizer:
    """The normalizer for groups that are trained on as they come, so that each prompt is read only once.

    The divisors that need every group are common to the whole loss. So an estimate stands in for them, and one factor
    corrects the gradient at the end.
    """

    def __init__(self, settings: LossSettings, num_prompts: int, num_generations: int, dp_size: int) -> None:
        self._settings = settings
        self._num_prompts = num_prompts
        self._defers_std = spans_groups(settings, num_prompts)
        self._estimate = 0
        if dp_size > 1:  # the ranks need the same estimate before any of them has a group
            responses = num_generations * num_prompts
            self._estimate = loss_divisor(settings, responses, responses * settings.max_completion_length)

    def advantages(self, group: Group) -> list[float]:
        if self._defers_std:
            return group.centred_rewards()
        return advantages(self._settings, group, [group])

    def divisor(self, group: Group) -> int:
        if not self._estimate:
            self._estimate = _batch_divisor(self._settings, [group] * self._num_prompts)
        return self._estimate

    def gradient_factor(self, batch: Sequence[Group]) -> float:
        factor = self._estimate / _batch_divisor(self._settings, batch)
        if self._defers_std:
            factor /= _advantage_divisor(self._settings, batch[0], batch)
        return factor


def _advantage_divisor(settings: LossSettings, group: Group, batch: Sequence[Group]) -> float:
    if settings.scale_rewards == "none":
        return 1.0
    return reward_std(settings, group, batch) + _STD_FLOOR


def _batch_divisor(settings: LossSettings, batch: Sequence[Group]) -> int:
    responses = sum(len(group.trajectories) for group in batch)
    tokens = sum(group.trained_tokens for group in batch)
    return loss_divisor(settings, responses, tokens)
