"""A GRPO step's metrics, under TRL's names, and its samples."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.objectives.grpo.losses import Statistics
from longstraw.parallel.world import World
from longstraw.rollouts.group import Group, advantage_divisor, deviation, present, reward_std

Metrics = dict[str, float | None]

# The extremes, over responses, of two of the statistics.
_EXTREMES = {
    "clip_ratio/low_mean": ("clip_ratio/low_min", min),
    "clip_ratio/high_mean": ("clip_ratio/high_max", max),
}


class ReplayTotals:
    """Sums over a step's blocks."""

    def __init__(self) -> None:
        self.loss = 0.0
        self._parts: dict[str, list[tuple[float, int]]] = defaultdict(list)  # a sum and a count a response

    def add(self, loss: float, statistics: Statistics, mask: Tensor) -> None:
        self.loss += loss
        for name, values in statistics.items():
            counted = mask if values.size(1) == mask.size(1) else mask.any(1, keepdim=True)  # of whole responses
            self._parts[name] += zip((values * counted).sum(1).tolist(), counted.sum(1).tolist(), strict=True)

    def join(self, world: World) -> None:
        """Take in the other teams'."""
        teams = world.all_gather_replicas([self.loss, self._parts])
        self.loss, self._parts = sum(loss for loss, _ in teams), defaultdict(list)
        for name, parts in (pair for _, own in teams for pair in own.items()):
            self._parts[name] += parts

    def metrics(self) -> Metrics:
        found: Metrics = {"entropy": None}
        for name, parts in self._parts.items():
            found[name] = sum(total for total, _ in parts) / sum(count for _, count in parts)
            if name in _EXTREMES:
                extreme_name, extreme = _EXTREMES[name]
                found[extreme_name] = extreme(total / count for total, count in parts)
        return found


def batch_metrics(batch: Sequence[Group], config: LongStrawConfig) -> Metrics:
    """What is known of the responses, whichever iteration this is."""
    ours = {
        "prompt_tokens": sum(group.brief.tokens for group in batch),
        "memory/state_bytes_per_rank": max(group.state_bytes for group in batch),
        **_reward_metrics(batch, config),
        **_length_metrics(batch),
        **_sampler_metrics(batch),
    }
    logged = defaultdict(list)
    for name, value in (pair for group in batch for pair in group.scores.logged_metrics):
        logged[name].append(value)
    return {**{name: fmean(values) for name, values in logged.items()}, **ours}


def samples(batch: Sequence[Group], config: LongStrawConfig) -> list[dict[str, Any]]:
    found = []
    for group in batch:
        scores = group.scores
        advantages = group.advantages(advantage_divisor(config.scale_rewards, group, batch))
        for i, response in enumerate(group.responses):
            sample = {
                "row": group.brief.row,
                "completion": scores.texts[i],
                "completion_ids": response.ids,
                "reward": scores.totals[i],
                "advantage": advantages[i],
                "rewards": {name: values[i] for name, values in scores.by_function.items()},
            }
            extra = {name: values[i] for name, values in scores.logged_columns.items()}
            found.append({**sample, "extra": extra} if extra else sample)
    return found


def _reward_metrics(batch: Sequence[Group], config: LongStrawConfig) -> Metrics:
    """Extra responses are left out of the rewards' means, or groups that drew them would count for more."""
    totals = [reward for group in batch for reward in group.scores.totals[: group.first_drawn]]
    found: Metrics = {
        "reward": _mean(totals),
        "reward_std": deviation(totals),
        "frac_reward_zero_std": fmean(reward_std(config.scale_rewards, g, batch) <= 1e-8 for g in batch),
    }
    for name in dict.fromkeys(name for group in batch for name in group.scores.by_function):
        values = [value for group in batch for value in group.scores.by_function.get(name, [])[: group.first_drawn]]
        found[f"rewards/{name}/mean"], found[f"rewards/{name}/std"] = _mean(values), deviation(values)
    return found


def _length_metrics(batch: Sequence[Group]) -> Metrics:
    responses = [response for group in batch for response in group.responses]
    found: Metrics = {
        "completions/clipped_ratio": fmean(response.truncated for response in responses),
        "completions/extra": len(responses) - sum(group.first_drawn for group in batch),
    }
    for kind, counted in (
        ("length", responses),
        ("terminated_length", [r for r in responses if not r.truncated]),
    ):
        lengths = [len(response.ids) for response in counted] or [0]
        found[f"completions/mean_{kind}"] = fmean(lengths)
        found[f"completions/min_{kind}"], found[f"completions/max_{kind}"] = min(lengths), max(lengths)
    return found


def _sampler_metrics(batch: Sequence[Group]) -> Metrics:
    gaps = [
        (old - old.new_tensor(group.responses[i].logprobs)).abs()[old.new_tensor(group.counted(i)).bool()]
        for group in batch
        for i, old in group.old_logprobs.items()
        if group.responses[i].logprobs
    ]
    gap = torch.cat(gaps) if gaps else None
    return {
        "sampling/sampling_logp_difference/mean": None if gap is None else gap.mean().item(),
        "sampling/sampling_logp_difference/max": None if gap is None else gap.max().item(),
    }


def _mean(values: Sequence[float | None]) -> float | None:
    known = present(values)
    return fmean(known) if known else None
