"""Entropy in GRPO's loss: a bonus, whose weight may adapt, and a mask that keeps only the most uncertain tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from longstraw.config.views import LossSettings
from longstraw.objectives.grpo.losses import BONUS_ENTROPY, BONUS_SHARE
from longstraw.objectives.grpo.metrics import Metrics
from longstraw.rollouts.group import Group


@dataclass(frozen=True)
class EntropyTerms:
    """What one step does with entropy."""

    coefficient: float = 0
    threshold: float | None = None  # the least entropy of a token that counts
    tokens: int | None = None  # how many count, or None if that will be the policy loss's own divisor

    def weight(self, policy_divisor: float) -> float:
        """Return the bonus's weight in a sum that is then divided by `policy_divisor`."""
        if self.tokens is None:
            return self.coefficient
        return self.coefficient * policy_divisor / max(1, self.tokens)


class EntropyControl:
    """Holds the present step's `terms`, and adapts the bonus from step to step. Every rank does the same."""

    def __init__(self, settings: LossSettings) -> None:
        self._settings = settings
        self._coefficient = settings.entropy_coef
        self._is_applied = not settings.use_adaptive_entropy
        self.terms = EntropyTerms()

    def begin(self, groups: Sequence[Group] | None) -> None:
        """Turn to a step, whose `groups` may be unknown yet. For a quantile, they must have their present entropy."""
        coefficient = self._coefficient if self._is_applied else 0
        tokens = None if groups is None else sum(group.trained_tokens for group in groups)
        threshold = None
        if groups and tokens and self._settings.top_entropy_quantile < 1:
            entropy = torch.cat([each for group in groups for each in group.trained_entropy()]).cpu().numpy()
            threshold = float(np.quantile(entropy, 1 - self._settings.top_entropy_quantile))
            tokens = int((entropy >= threshold).sum())
        self.terms = EntropyTerms(coefficient, threshold, tokens)

    def finish(self, metrics: Metrics) -> None:
        """Replace the step's statistics of the bonus by its metrics, and adapt the weight."""
        settings = self._settings
        if not settings.has_entropy_bonus:
            return
        entropy = (metrics.pop(BONUS_ENTROPY, 0) or 0) / (metrics.pop(BONUS_SHARE, 1) or 1)
        metrics["policy_loss"] = (metrics["loss"] or 0) + self.terms.coefficient * entropy
        if settings.use_adaptive_entropy:
            self._is_applied = entropy <= settings.entropy_target
            if self._is_applied:
                self._coefficient = min(self._coefficient + settings.entropy_coef_delta, settings.entropy_coef_max)
            else:
                self._coefficient = max(self._coefficient - settings.entropy_coef_delta, settings.entropy_coef_min)
        metrics["entropy_coef"] = self._coefficient

    def state(self) -> dict[str, Any]:
        if not self._settings.use_adaptive_entropy:
            return {}
        return {"entropy_coef": self._coefficient, "applies_entropy_bonus": self._is_applied}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._coefficient = state.get("entropy_coef", self._coefficient)
        self._is_applied = state.get("applies_entropy_bonus", self._is_applied)
