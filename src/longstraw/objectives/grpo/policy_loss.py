"""The policy loss of one group, a block of trajectories at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.config.views import LossSettings
from longstraw.engine.replay import Replay
from longstraw.engine.span import Progress
from longstraw.objectives.grpo.entropy import EntropyTerms
from longstraw.objectives.grpo.losses import LossInputs, summed_loss
from longstraw.objectives.grpo.metrics import ReplayTotals
from longstraw.rollouts.group import Group


@dataclass(frozen=True)
class PolicyLoss:
    settings: LossSettings
    group: Group
    advantages: list[float]
    divisor: float  # of the group's summed loss in the step's
    entropy: EntropyTerms
    corrects_sampler: bool  # whether importance weights correct for the sampler
    totals: ReplayTotals
    progress: Progress

    @property
    def weight(self) -> float:
        """The factor on the group's summed loss in the step's scaled loss."""
        return self.totals.loss_scale / self.divisor

    @property
    def reads_sampler(self) -> bool:
        """Whether the loss depends on the sampler's own log-probabilities."""
        is_served = all(self.group.trajectories[index].server is not None for index in self.group.trained)
        return self.corrects_sampler or (is_served and self.settings.off_policy_mask_threshold is not None)

    def backward(self, block: list[int], replay: Replay) -> None:
        """Backpropagate the loss of these trajectories, if their replay has a graph, and add it to the totals."""
        group = self.group
        if block[0] not in group.old_logprobs:
            group.note_replay(block, replay, self.settings.temperature)
        inputs = self.inputs(block, replay)
        loss, statistics = summed_loss(inputs, self.settings)
        if torch.is_grad_enabled():
            (loss * self.weight).backward()
        self.totals.add(loss.item() * self.weight, {**statistics, "entropy": replay.entropy.detach()}, inputs.mask)
        self.progress(int(replay.mask.sum()))

    def inputs(self, block: list[int], replay: Replay) -> LossInputs:
        group = self.group
        old_logprobs = _pad(group.old_logprobs, block) if block[0] in group.old_logprobs else replay.logprobs.detach()
        tensor = replay.logprobs.new_tensor
        mask = _pad({index: tensor(group.trajectories[index].loss_mask) for index in block}, block).bool()

        sampler_logprobs = None
        if self.reads_sampler:
            sampled = group.sampler_logprobs(block, replay, self.settings.temperature)
            sampler_logprobs = pad_sequence(sampled, batch_first=True).where(mask, 0)
        reference_logprobs = None
        if group.reference_logprobs:
            reference_logprobs = _pad(group.reference_logprobs, block).where(mask, 0)
        high_entropy = None
        if self.entropy.threshold is not None:
            high_entropy = mask & (_pad(group.entropy, block) >= self.entropy.threshold)
        return LossInputs(
            logprobs=replay.logprobs.where(mask, 0),
            old_logprobs=old_logprobs.where(mask, 0),
            sampler_logprobs=sampler_logprobs if self.corrects_sampler else None,
            reference_logprobs=reference_logprobs,
            advantages=tensor([[self.advantages[index]] for index in block]),
            mask=mask,
            drawn_logprobs=sampler_logprobs,
            high_entropy=high_entropy,
            entropy=replay.entropy if self.settings.has_entropy_bonus else None,
            entropy_weight=self.entropy.weight(self.divisor),
        )


def recorded_replay(group: Group, block: list[int]) -> Replay:
    """Return a block's first replay again, from the group's record and with no graph."""
    masks = {index: torch.ones_like(group.entropy[index], dtype=torch.bool) for index in block}
    return Replay(_pad(group.old_logprobs, block), _pad(group.entropy, block), _pad(masks, block))


def _pad(by_index: Mapping[int, Tensor], block: list[int]) -> Tensor:
    return pad_sequence([by_index[index] for index in block], batch_first=True)
