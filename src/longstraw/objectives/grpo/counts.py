"""The counts that GRPO carries from step to step."""

from collections.abc import Iterable
from dataclasses import dataclass

from longstraw.monitor.interface import Monitor
from longstraw.rollouts.group import Group

FLAT_GROUPS_BEFORE_WARNING = 10


@dataclass
class RunCounts:
    tokens_seen: int = 0
    flat_groups: int = 0  # how many groups in a row have had nothing to learn from

    def add(self, groups: Iterable[Group], monitor: Monitor) -> None:
        """Count a new batch, and warn if too many groups in a row have been flat."""
        for group in groups:
            for trajectory in group.trajectories:
                self.tokens_seen += group.prompt_tokens + len(trajectory.ids)
            self.flat_groups = 0 if group.has_signal else self.flat_groups + 1
            if self.flat_groups == FLAT_GROUPS_BEFORE_WARNING:
                monitor.warn(f"The last {self.flat_groups} groups had {_why_flat(group)}.")


def _why_flat(group: Group) -> str:
    if not group.trained:
        return "nothing to train on: mask_truncated_completions left out every response. Raise max_completion_length"
    return (
        "equal rewards, so there is nothing to learn from them. Look at samples.jsonl: the task may be too hard or "
        "solved, or the reward may not tell responses apart. For a hard one, set max_extra_generations"
    )
