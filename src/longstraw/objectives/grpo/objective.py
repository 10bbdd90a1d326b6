"""A GRPO step: collect a group for each prompt, and update on it while its pages are still there."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.engine.batch import Prompts
from longstraw.engine.prefixes import Path
from longstraw.engine.reference import ReferenceReader, document_tokens
from longstraw.engine.replay import Replay, blocks
from longstraw.objectives.grpo.losses import Block, loss_divisor, summed_loss
from longstraw.objectives.grpo.metrics import ReplayTotals, batch_metrics, samples
from longstraw.objectives.interface import StepResult
from longstraw.rollouts.collector import Collector, Counts
from longstraw.rollouts.group import Group, advantage_divisor
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, own_paths, told_to_all
from longstraw.rollouts.scoring import RewardStage


class Grpo:
    phases: tuple[str, ...] = ("read", "sample", "reward", "reference", "replay", "sweep")

    def __init__(self, context: RunContext, judge: RewardStage | None) -> None:
        """Only the leader has a judge."""
        self._context, self._config, self._monitor = context, context.config, context.monitor
        self._judge, self._collector = judge, Collector(context, judge)
        self._reference = ReferenceReader(context) if self._config.beta else None
        self._briefs: PromptSpecs = {}  # by the example's place in the batch
        self._paths: dict[int, Path] = {}  # of those that are this team's

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        totals = ReplayTotals()
        fresh = (step - 1) % self._config.num_iterations == 0
        if fresh:
            self._begin(step, examples)
        # A standard deviation over the batch scales the policy term and not the KL term, so no one factor
        # can put it in afterwards. That case alone collects every group first, and reads twice.
        collect_first = self._shares_std and self._config.beta > 0
        if fresh and not collect_first:
            factor = self._collect_and_update(step, loss_scale, totals)
        else:
            if fresh:
                self._collect_batch(step)
            self._update_batch(step, loss_scale, totals)
            factor = 1.0
        totals.join(self._context.world)
        metrics = {
            **batch_metrics(self._batch, self._config),
            **totals.metrics(),
            "loss": totals.loss / loss_scale * factor,
            "num_tokens": self._collector.counts.tokens_seen,
        }
        return StepResult(metrics, samples(self._batch, self._config) if fresh else [], factor)

    def state(self, step: int) -> dict[str, Any]:
        """Between the iterations on one batch, that includes its groups."""
        groups = [group.as_record() for group in self._batch] if step % self._config.num_iterations else []
        return {**asdict(self._collector.counts), "groups": groups}

    def restore(self, step: int, state: Mapping[str, Any], examples: Sequence[Example]) -> None:
        self._begin(step, examples)
        self._collector.counts = Counts(state["tokens_seen"], state["flat_groups"])
        self._collector.restore(dict(enumerate(state["groups"])))

    def release(self) -> None:
        if self._reference:
            self._reference.forget()

    def _begin(self, step: int, examples: Sequence[Example]) -> None:
        context, briefs = self._context, {}
        for place, path in context.prefix_tree(example.prompt_ids for example in examples).paths().items():
            example = examples[place]
            document = document_tokens(context, example, path) if self._reference else 0
            briefs[place] = PromptSpec(path, example.row.index, example.rollouts is not None, document)
        if self._judge:
            self._judge.examples = examples
        self._briefs = told_to_all(briefs, context.world)
        self._paths = own_paths(self._briefs, context.world)
        self._collector.begin(step, self._briefs)

    @property
    def _batch(self) -> list[Group]:
        return [group for _, group in sorted(self._collector.groups.items())]

    @property
    def _shares_std(self) -> bool:
        return self._config.scale_rewards == "batch" and len(self._briefs) > 1

    def _collect_and_update(self, step: int, loss_scale: float, totals: ReplayTotals) -> float:
        """One read a prompt. Estimates stand in for divisors that need every group; returns the correction."""
        responses, estimate = self._config.num_generations * len(self._briefs), 0
        if self._context.world.layout.dp_size > 1:  # they need the same one before any has a group
            estimate = loss_divisor(self._config, responses, responses * self._config.max_completion_length)
        with closing(Prompts(self._context, self._paths, step)) as prompts:
            for wave in prompts.waves(self._config.num_generations):
                for place, group in self._collector.collect(prompts, wave).items():
                    estimate = estimate or self._loss_divisor([group] * len(self._briefs))
                    advantages = group.advantages(1.0 if self._shares_std else self._advantage_divisor(group))
                    self._update(prompts, place, advantages, loss_scale / estimate, totals)
        self._collector.finish(list(self._paths))
        factor = estimate / self._loss_divisor(self._batch)
        return factor / self._advantage_divisor(self._batch[0]) if self._shares_std else factor

    def _collect_batch(self, step: int) -> None:
        with closing(Prompts(self._context, self._paths, step, keeps_gradient=False)) as prompts:
            for wave in prompts.waves(self._config.num_generations):
                for place in self._collector.collect(prompts, wave):
                    prompts.finish(place)
        self._collector.finish(list(self._paths))

    def _update_batch(self, step: int, loss_scale: float, totals: ReplayTotals) -> None:
        weight = loss_scale / self._loss_divisor(self._batch)
        with closing(Prompts(self._context, self._paths, step)) as prompts:
            for place in self._paths:
                group = self._collector.groups[place]
                self._update(prompts, place, group.advantages(self._advantage_divisor(group)), weight, totals)
        self._collector.exchange(list(self._paths))

    def _update(
        self, prompts: Prompts, place: int, advantages: list[float], weight: float, totals: ReplayTotals
    ) -> None:
        """Replay and sweep. A group with nothing to teach is replayed once, for its metrics, with no graph."""
        group = self._collector.groups[place]
        if self._reference and len(group.reference_logprobs) < len(group.trained):
            self._score_by_reference(self._reference, group)
        learns = bool(group.trained) and (self._config.beta > 0 or group.has_signal)
        replays = learns or len(group.old_logprobs) < len(group.trained)
        if replays:
            group.state_bytes = prompts.state_bytes(place)
        with self._monitor.phase("replay", group.replayed_tokens) as progress, torch.set_grad_enabled(learns):
            for indices in self._blocks(group):
                responses = [group.responses[i] for i in indices]
                replay = prompts.replay(place, responses) if replays else _recall(group, indices)
                if indices[0] not in group.old_logprobs:
                    group.old_logprobs |= _unpadded(replay.logprobs, replay.mask, indices)
                    group.entropy |= _unpadded(replay.entropy, replay.mask, indices)
                block = _block(group, indices, replay, advantages, self._corrects(group))
                loss, statistics = summed_loss(block, self._config)
                if learns:
                    (loss * weight).backward()
                totals.add(loss.item() * weight, {**statistics, "entropy": replay.entropy}, block.mask)
                progress(int(replay.mask.sum()))
        prompts.finish(place)

    def _score_by_reference(self, reference: ReferenceReader, group: Group) -> None:
        with (
            reference.reading(group.brief) as score,
            self._monitor.phase("reference", group.replayed_tokens) as progress,
        ):
            for indices in self._blocks(group):
                replay = score([group.responses[i] for i in indices])
                group.reference_logprobs |= _unpadded(replay.logprobs, replay.mask, indices)
                progress(int(replay.mask.sum()))

    def _blocks(self, group: Group) -> list[list[int]]:
        lengths = [len(group.responses[i].ids) for i in group.trained]
        found = blocks(lengths, self._context.sizes.replay_tokens, self._context.sizes.replay_batch_size)
        return [[group.trained[i] for i in block] for block in found]

    def _corrects(self, group: Group) -> bool:
        wanted = self._config.importance_sampling_correction
        by_default = group.brief.is_supplied or self._config.sparse_sampling_tokens is not None
        return bool(group.responses[0].logprobs) and (by_default if wanted is None else wanted)

    def _advantage_divisor(self, group: Group) -> float:
        return advantage_divisor(self._config.scale_rewards, group, self._batch)

    def _loss_divisor(self, batch: Sequence[Group]) -> int:
        responses = sum(len(group.responses) for group in batch)
        return loss_divisor(self._config, responses, sum(group.trained_tokens for group in batch))


def _unpadded(values: Tensor, mask: Tensor, indices: list[int]) -> dict[int, Tensor]:
    return {i: row[own] for i, row, own in zip(indices, values.detach(), mask, strict=True)}


def _padded(record: Mapping[int, Tensor], indices: list[int]) -> Tensor:
    return pad_sequence([record[i] for i in indices], batch_first=True)


def _recall(group: Group, indices: list[int]) -> Replay:
    """The first replay again, from the record."""
    mask = {i: torch.ones_like(group.entropy[i], dtype=torch.bool) for i in indices}
    return Replay(_padded(group.old_logprobs, indices), _padded(group.entropy, indices), _padded(mask, indices))


def _block(group: Group, indices: list[int], replay: Replay, advantages: list[float], corrects: bool) -> Block:
    tensor = replay.logprobs.new_tensor
    mask = _padded({i: tensor(group.counted(i)) for i in indices}, indices).bool()

    def counted(record: Mapping[int, Tensor]) -> Tensor:
        return _padded(record, indices).where(mask, 0)

    return Block(
        logprobs=replay.logprobs.where(mask, 0),
        old_logprobs=counted(group.old_logprobs),
        sampler_logprobs=counted({i: tensor(group.responses[i].logprobs) for i in indices}) if corrects else None,
        reference_logprobs=counted(group.reference_logprobs) if group.reference_logprobs else None,
        advantages=tensor([[advantages[i]] for i in indices]),
        mask=mask,
    )
