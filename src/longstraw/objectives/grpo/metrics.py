"""A GRPO step's metrics, under TRL's names, and its samples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from longstraw.config.views import LossSettings
from longstraw.data.trajectory import Trajectory
from longstraw.objectives.grpo.advantages import advantages, deviation, reward_std
from longstraw.objectives.grpo.episode_metrics import episode_metrics
from longstraw.objectives.grpo.losses import Statistics
from longstraw.parallel.world import World
from longstraw.rollouts.group import Group, mean_reward

Metrics = dict[str, float | None]

# Two of the statistics also have their extreme over responses reported.
_EXTREMES = {
    "clip_ratio/low_mean": ("clip_ratio/low_min", min),
    "clip_ratio/high_mean": ("clip_ratio/high_max", max),
}
_ZERO_STD = 1e-8


class ReplayTotals:
    """The loss and its statistics, summed over a step's blocks."""

    def __init__(self, loss_scale: float) -> None:
        self.loss_scale = loss_scale
        self._scaled_loss = 0.0
        self._sums: dict[str, list[tuple[float, int]]] = defaultdict(list)  # a sum and a count for each response

    def add(self, scaled_loss: float, statistics: Statistics, mask: Tensor) -> None:
        self._scaled_loss += scaled_loss
        for name, values in statistics.items():
            is_per_token = values.size(1) == mask.size(1)
            counted = mask if is_per_token else mask.any(1, keepdim=True)
            self._sums[name] += zip((values * counted).sum(1).tolist(), counted.sum(1).tolist(), strict=True)

    def all_gather(self, world: World) -> None:
        """Add in the totals of the other data-parallel ranks."""
        ranks = world.all_gather_replicas([self._scaled_loss, self._sums])
        self._scaled_loss = 0.0
        self._sums = defaultdict(list)
        for scaled_loss, sums in ranks:
            self._scaled_loss += scaled_loss
            for name, by_response in sums.items():
                self._sums[name] += by_response

    def metrics(self, gradient_factor: float) -> Metrics:
        """Return the means. `gradient_factor` is the factor that the loss still lacks."""
        metrics: Metrics = {"entropy": None}
        for name, by_response in self._sums.items():
            totals, counts = zip(*by_response, strict=True)
            metrics[name] = sum(totals) / sum(counts)
            if name in _EXTREMES:
                extreme_name, extreme = _EXTREMES[name]
                metrics[extreme_name] = extreme(total / count for total, count in by_response)
        metrics["loss"] = self._scaled_loss / self.loss_scale * gradient_factor
        return metrics


def group_metrics(groups: Sequence[Group], batch: Sequence[Group], settings: LossSettings) -> Metrics:
    """Return the metrics of a step's `groups` themselves, which are the same in every iteration on them."""
    logged = defaultdict(list)
    for group in groups:
        for name, value in group.scores.logged_metrics:
            logged[name].append(value)
    return {
        **{name: fmean(values) for name, values in logged.items()},  # first, so that none replaces one of ours
        "prompt_tokens": sum(group.prompt_tokens for group in groups),
        "memory/state_bytes_per_rank": max(group.state_bytes for group in groups),
        "frac_reward_zero_std": fmean(reward_std(settings, group, batch) <= _ZERO_STD for group in groups),
        **_reward_metrics(groups),
        **_length_metrics(groups),
        **_sampler_metrics(groups),
        **episode_metrics([episode for group in groups for episode in group.episodes]),
    }


def staleness_metrics(groups: Sequence[Group], step: int) -> Metrics:
    """Return how many updates old the oldest response is, if servers have sampled any."""
    served = [each for group in groups for each in group.trajectories if each.server is not None]
    return {"sampling/staleness": step - 1 - min(each.weights_version or 0 for each in served)} if served else {}


def samples(groups: Sequence[Group], batch: Sequence[Group], settings: LossSettings) -> list[dict[str, Any]]:
    """Return a line of `samples.jsonl` for each trajectory of a step's `groups`."""
    lines = []
    for group in groups:
        scores = group.scores
        for index, advantage in enumerate(advantages(settings, group, batch)):
            line = {
                "row": group.spec.row,
                "completion": scores.texts[index],
                "completion_ids": group.trajectories[index].ids,
                "reward": group.trajectories[index].reward,
                "advantage": advantage,
                "rewards": {name: values[index] for name, values in scores.by_function.items()},
            }
            if episode := group.trajectories[index].episode:
                line |= episode.as_sample()
            if scores.logged_columns:
                line["extra"] = {name: values[index] for name, values in scores.logged_columns.items()}
            lines.append(line)
    return lines


def _reward_metrics(batch: Sequence[Group]) -> Metrics:
    """Return the metrics of a batch's rewards.

    Extra responses are left out of the rewards' means, or groups that drew them would count for more.
    """
    totals = []
    by_function: dict[str, list[float | None]] = defaultdict(list)
    for group in batch:
        totals += group.rewards[: group.first_drawn]
        for name, rewards in group.scores.by_function.items():
            by_function[name] += rewards[: group.first_drawn]
    metrics: Metrics = {"reward": mean_reward(totals), "reward_std": deviation(totals)}
    for name, rewards in by_function.items():
        metrics[f"rewards/{name}/mean"] = mean_reward(rewards)
        metrics[f"rewards/{name}/std"] = deviation(rewards)
    return metrics


def _length_metrics(batch: Sequence[Group]) -> Metrics:
    trajectories: list[Trajectory] = []
    for group in batch:
        trajectories += group.trajectories
    terminated = [trajectory for trajectory in trajectories if not trajectory.truncated]
    metrics: Metrics = {
        "completions/clipped_ratio": fmean(trajectory.truncated for trajectory in trajectories),
        "completions/extra": len(trajectories) - sum(group.first_drawn for group in batch),
    }
    for kind, counted in (("length", trajectories), ("terminated_length", terminated)):
        lengths = [sum(each.loss_mask) if each.episode else len(each.ids) for each in counted] or [0]  # as in TRL
        metrics[f"completions/mean_{kind}"] = fmean(lengths)
        metrics[f"completions/min_{kind}"] = min(lengths)
        metrics[f"completions/max_{kind}"] = max(lengths)
    return metrics


def _sampler_metrics(batch: Sequence[Group]) -> Metrics:
    """Return how far the sampler's log-probabilities are from the first replay's."""
    gaps = [gap for group in batch for gap in group.logprob_gaps().values()]
    mean_gap = max_gap = None
    if gaps:
        gap = torch.cat(gaps)
        mean_gap, max_gap = gap.mean().item(), gap.max().item()
    return {"sampling/sampling_logp_difference/mean": mean_gap, "sampling/sampling_logp_difference/max": max_gap}
