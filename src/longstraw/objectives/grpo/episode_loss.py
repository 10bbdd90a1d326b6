"""The policy loss of episodes, whose tokens are scored a few at a time, wherever they lie in the tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longstraw.data.episode import Branches
from longstraw.engine.logprobs import Scored
from longstraw.engine.replay import Replay
from longstraw.objectives.grpo.losses import couples_tokens, summed_loss
from longstraw.objectives.grpo.policy_loss import PolicyLoss
from longstraw.rollouts.group import Group
from longstraw.state.pages import accumulation_dtype


@dataclass(frozen=True)
class _Member:
    """One trained episode. Its tensors have a value for each of its trajectory's tokens."""

    group: Group
    index: int
    trained: Tensor  # where its trained tokens lie among those
    logprobs: Tensor
    entropy: Tensor
    raw_logprobs: Tensor

    def as_replay(self) -> Replay:
        mask = torch.ones_like(self.entropy, dtype=torch.bool)
        return Replay(self.logprobs[None], self.entropy[None], mask[None], self.raw_logprobs[None])

    def with_graph(self, places: Tensor, logprobs: Tensor, entropy: Tensor) -> "_Member":
        at = (places,)
        return replace(
            self, logprobs=self.logprobs.index_put(at, logprobs), entropy=self.entropy.index_put(at, entropy)
        )


class EpisodeScores:
    """Collects the log-probabilities of some groups' trained episodes. `record` is a `Visit` of an `EpisodeReplay`."""

    def __init__(self, groups: Sequence[Group], device: torch.device, dtype: torch.dtype) -> None:
        self.members: list[_Member] = []
        self.episodes: list[Branches] = []
        for group in groups:
            for index in group.trained:
                trajectory = group.trajectories[index]
                assert trajectory.episode is not None
                trained = torch.tensor(np.flatnonzero(trajectory.loss_mask), device=device)
                values = torch.zeros(3, len(trajectory.ids), device=device, dtype=accumulation_dtype(dtype))
                values[0] = group.old_logprobs.get(index, 0)  # so that a token has the ratio 1 until it is scored
                self.members.append(_Member(group, index, trained, *values))
                self.episodes.append(trajectory.episode.branches)
        self._starts = np.cumsum([0, *(len(member.trained) for member in self.members)])

    @property
    def tokens(self) -> int:
        return int(self._starts[-1])

    def record(self, numbers: np.ndarray, scored: Scored) -> None:
        for member, places, own in self.by_member(numbers):
            member.logprobs[places] = scored.logprobs.detach()[own]
            member.entropy[places] = scored.entropy.detach()[own]
            member.raw_logprobs[places] = scored.raw_logprobs.detach()[own]

    def by_member(self, numbers: np.ndarray) -> list[tuple[_Member, Tensor, list[int]]]:
        """Return each episode that has any of these targets, with where they lie in it and among `numbers`."""
        owners = self._starts.searchsorted(numbers, "right") - 1
        found = []
        for owner in np.unique(owners):
            own = np.flatnonzero(owners == owner)
            member = self.members[owner]
            found.append((member, member.trained[(numbers[own] - self._starts[owner]).tolist()], own.tolist()))
        return found

    def store_as_replay(self, temperature: float) -> None:
        for member in self.members:
            member.group.note_replay([member.index], member.as_replay(), temperature)

    def store_as_reference(self) -> None:
        for member in self.members:
            member.group.reference_logprobs[member.index] = member.logprobs


class EpisodeLoss:
    """A token's gradient is that of its episode's loss, with the episode's other log-probabilities as constants."""

    def __init__(self, scores: EpisodeScores, loss_of: Callable[[Group], PolicyLoss]) -> None:
        self._scores = scores
        groups = {id(member.group): member.group for member in scores.members}
        self._losses = {key: loss_of(group) for key, group in groups.items()}

    @property
    def terms(self) -> list[tuple[list[float], float]]:
        """Each group's advantages, and the weight of its loss."""
        return [(loss.advantages, loss.weight) for loss in self._losses.values()]

    @property
    def needs_all_scores(self) -> bool:
        """Whether a token's gradient depends on those constants, so that they must all be known first."""
        losses = self._losses.values()
        return any(couples_tokens(loss.settings) and (loss.group.old_logprobs or loss.reads_sampler) for loss in losses)

    def __call__(self, numbers: np.ndarray, scored: Scored) -> Tensor:
        """Return a loss whose gradient for these targets is the step's."""
        self._scores.record(numbers, scored)
        total = scored.logprobs.new_zeros(())
        for member, places, own in self._scores.by_member(numbers):
            loss = self._losses[id(member.group)]
            replay = member.with_graph(places, scored.logprobs[own], scored.entropy[own]).as_replay()
            total = total + summed_loss(loss.inputs([member.index], replay), loss.settings)[0] * loss.weight
        return total

    @torch.no_grad()
    def finish(self) -> None:
        """Add each episode's loss to the step's metrics, now that all of its tokens have been scored."""
        for member in self._scores.members:
            self._losses[id(member.group)].backward([member.index], member.as_replay())
