"""A group: one prompt's scored trajectories, and what replaying them has shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mean
from typing import Any, Self

import torch
from torch import Tensor

from longstraw.data.episode import Episode
from longstraw.data.trajectory import Trajectory
from longstraw.engine.replay import Replay, plan_blocks
from longstraw.records.output import as_json
from longstraw.rewards.conventions import Scores
from longstraw.rollouts.prompt_specs import PromptSpec
from longstraw.specs.sizes import Sizes

_PER_TOKEN_FIELDS = ("reference_logprobs", "old_logprobs", "entropy")


@dataclass
class Group:
    """One prompt's scored trajectories.

    The dicts of tensors are keyed by a trajectory's index, and hold one value for each of its tokens.
    """

    spec: PromptSpec
    trajectories: list[Trajectory]
    scores: Scores  # the details behind their rewards, for the logs
    trained: list[int]  # the trajectories that count in the loss
    first_drawn: int  # how many there were before any were added because their rewards were equal
    state_bytes: int = 0
    reference_logprobs: dict[int, Tensor] = field(default_factory=dict)
    old_logprobs: dict[int, Tensor] = field(default_factory=dict)  # from the first replay, before any update on it
    entropy: dict[int, Tensor] = field(default_factory=dict)  # from that one too, or from a later `note_replay`

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], spec: PromptSpec, default_version: int | None, device: torch.device
    ) -> Self:
        scores = Scores(**record["scores"])
        trajectories = []
        for response, reward in zip(record["responses"], scores.totals, strict=True):
            trajectories.append(Trajectory.from_record(response, default_version, reward))
        group = cls(spec, trajectories, scores, record["trained"], record["first_drawn"], record["state_bytes"])
        for name in _PER_TOKEN_FIELDS:
            for index, values in record[name].items():
                getattr(group, name)[int(index)] = torch.tensor(values, device=device)
        return group

    def as_record(self) -> dict[str, Any]:
        """Return the JSON that checkpoints store and that ranks exchange. It leaves out the spec."""
        record = {
            "responses": [trajectory.as_record() for trajectory in self.trajectories],
            "scores": scores_record(self.scores),
            "trained": self.trained,
            "first_drawn": self.first_drawn,
            "state_bytes": self.state_bytes,
        }
        for name in _PER_TOKEN_FIELDS:
            record[name] = {str(index): values.tolist() for index, values in getattr(self, name).items()}
        return record

    def extend(self, more: "Group") -> None:
        """Add another draw for the same prompt. Neither may have been replayed."""
        count = len(self.trajectories)

        def join(first: dict[str, list[Any]], second: dict[str, list[Any]]) -> dict[str, list[Any]]:
            columns = {}
            for name in first | second:
                columns[name] = first.get(name, [None] * count) + second.get(name, [None] * len(more.trajectories))
            return columns

        self.scores = Scores(
            texts=self.scores.texts + more.scores.texts,
            by_function=join(self.scores.by_function, more.scores.by_function),
            totals=self.scores.totals + more.scores.totals,
            logged_metrics=self.scores.logged_metrics + more.scores.logged_metrics,
            logged_columns=join(self.scores.logged_columns, more.scores.logged_columns),
        )
        self.trained = self.trained + [count + index for index in more.trained]
        self.trajectories = self.trajectories + more.trajectories

    @property
    def rewards(self) -> list[float | None]:
        return [trajectory.reward for trajectory in self.trajectories]

    @property
    def has_signal(self) -> bool:
        """Return whether any trained trajectory's reward differs from the group's mean."""
        centred = self.centred_rewards()
        return any(centred[index] for index in self.trained)

    @property
    def episodes(self) -> list[Episode]:
        return [trajectory.episode for trajectory in self.trajectories if trajectory.episode]

    @property
    def prompt_tokens(self) -> int:
        """Return the prompt's length. That of episodes is the longest of their first prompts."""
        firsts = [len(episode.branches.first_prompt) for episode in self.episodes if episode.branches]
        return max(firsts, default=self.spec.path.tokens)

    @property
    def trained_tokens(self) -> int:
        return sum(sum(self.trajectories[index].loss_mask) for index in self.trained)

    @property
    def replayed_tokens(self) -> int:
        return sum(len(self.trajectories[index].ids) for index in self.trained)

    def centred_rewards(self) -> list[float]:
        """Return each reward less the mean. A trajectory that no reward applied to is left out of it, and gets 0."""
        # `statistics.mean` is exact, so equal rewards give exactly 0.
        baseline = mean(known_rewards(self.rewards) or [0.0])
        return [0.0 if reward is None else reward - baseline for reward in self.rewards]

    def trained_entropy(self) -> list[Tensor]:
        """Return the entropy at the trained tokens of each trained trajectory."""
        by_index = {index: self.entropy[index] for index in self.trained}
        return [each[each.new_tensor(self.trajectories[index].loss_mask).bool()] for index, each in by_index.items()]

    def note_replay(self, block: Sequence[int], replay: Replay, temperature: float) -> None:
        """Keep these trajectories' entropy. If this is their first replay, it also stands for the old policy."""
        self.entropy |= unpad(replay.entropy, replay.mask, block)
        if block[0] in self.old_logprobs:
            return
        for index, sampled in zip(block, self.sampler_logprobs(block, replay, temperature), strict=True):
            if self.trajectories[index].has_raw_logprobs:
                trajectory = self.trajectories[index]
                self.trajectories[index] = replace(trajectory, logprobs=sampled.tolist(), has_raw_logprobs=False)
        self.old_logprobs |= unpad(replay.logprobs, replay.mask, block)

    def sampler_logprobs(self, block: Sequence[int], replay: Replay, temperature: float) -> list[Tensor]:
        """Return the sampler's log-probabilities of these trajectories, after the temperature.

        From those before it, that would take the sampler's whole distribution, to normalize it again. The normalizer
        of the first `replay` stands in, which is exact for equal weights.
        """
        rows = []
        for row, index in enumerate(block):
            logprobs = replay.logprobs.new_tensor(self.trajectories[index].logprobs)
            if self.trajectories[index].has_raw_logprobs:
                assert replay.raw_logprobs is not None
                own = (row, slice(len(logprobs)))
                logprobs = replay.logprobs.detach()[own] + (logprobs - replay.raw_logprobs[own]) / temperature
            rows.append(logprobs)
        return rows

    def logprob_gaps(self) -> dict[int, Tensor]:
        """Return how far the sampler's log-probability of each trained token is from the first replay's."""
        gaps = {}
        for index, replayed in self.old_logprobs.items():
            trajectory = self.trajectories[index]
            if trajectory.logprobs:
                gap = (replayed - replayed.new_tensor(trajectory.logprobs)).abs()
                gaps[index] = gap[replayed.new_tensor(trajectory.loss_mask).bool()]
        return gaps

    def blocks(self, sizes: Sizes) -> list[list[int]]:
        """Return the indices of the trained trajectories, in blocks that each fit in one graph."""
        lengths = [len(self.trajectories[index].ids) for index in self.trained]
        blocks = []
        for block in plan_blocks(lengths, sizes.replay_tokens, sizes.replay_batch_size):
            blocks.append([self.trained[position] for position in block])
        return blocks

    def ids(self, block: Sequence[int]) -> list[list[int]]:
        return [self.trajectories[index].ids for index in block]


def unpad(values: Tensor, mask: Tensor, block: Sequence[int]) -> dict[int, Tensor]:
    """Return each row of `values` without its padding or its graph, by the trajectory's index."""
    return {index: row[is_real] for index, row, is_real in zip(block, values.detach(), mask, strict=True)}


def scores_record(scores: Scores) -> dict[str, Any]:
    """Return `scores` as JSON."""
    return {**vars(scores), "logged_columns": as_json(scores.logged_columns)}


def known_rewards(rewards: Sequence[float | None]) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def mean_reward(rewards: Sequence[float | None]) -> float | None:
    """Return the mean of the known rewards, or None if there are none."""
    known = known_rewards(rewards)
    return fmean(known) if known else None
