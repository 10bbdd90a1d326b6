"""A GRPO step: collect a group for each prompt, and update on it while its pages are still there."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.data.examples import Example
from longstraw.engine.prompt import Prompt
from longstraw.engine.replay import Replay, blocks
from longstraw.engine.sampling import noise_key
from longstraw.models.reference import Reference
from longstraw.objectives.grpo.losses import Block, loss_divisor, summed_loss
from longstraw.objectives.grpo.metrics import ReplayTotals, batch_metrics, samples
from longstraw.objectives.grpo.rollouts import Group, advantage_divisor, supplied_responses
from longstraw.objectives.interface import StepResult
from longstraw.objectives.policy import Policy
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import Scorer

FLAT_GROUPS_BEFORE_WARNING = 10


class Grpo:
    def __init__(self, policy: Policy, scorer: Scorer) -> None:
        self._policy, self._scorer = policy, scorer
        self._config, self._monitor = policy.config, policy.monitor
        self._reference = Reference(policy.model) if self._config.beta else None
        self.steps_per_batch = self._config.num_iterations
        self._batch: list[Group] = []
        self._batch_step = 0  # the one that collects it
        self._flat_groups = 0
        self._tokens_seen = 0

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        totals = ReplayTotals()
        fresh = (step - 1) % self.steps_per_batch == 0
        if fresh:
            self._begin_batch(step)
        # A standard deviation over the batch scales the policy term and not the KL term, so no one factor
        # can put it in afterwards. That case alone collects every group first, and reads twice.
        collect_first = self._shares_std(len(examples)) and self._config.beta > 0
        if fresh and not collect_first:
            factor = self._collect_and_update(step, examples, loss_scale, totals)
        else:
            if fresh:
                self._collect_batch(step, examples)
            self._update_batch(loss_scale, totals)
            factor = 1.0
        metrics = {
            **batch_metrics(self._batch, self._config),
            **totals.metrics(),
            "loss": totals.loss / loss_scale * factor,
            "num_tokens": self._tokens_seen,
        }
        return StepResult(metrics, samples(self._batch, self._config) if fresh else [], factor)

    def _begin_batch(self, step: int) -> None:
        """A step that is redone keeps the groups that it has, so that no reward is asked twice."""
        if step != self._batch_step:
            self._batch, self._batch_step = [], step
        for group in self._batch:  # replayed in other blocks, they would differ by rounding
            group.old_logprobs.clear()
            group.entropy.clear()

    def _collect_and_update(
        self, step: int, examples: Sequence[Example], loss_scale: float, totals: ReplayTotals
    ) -> float:
        """One read a prompt. Estimates stand in for divisors that need every group; returns the correction."""
        shares_std = self._shares_std(len(examples))
        for place, example in enumerate(examples):
            with self._policy.read(example) as prompt:
                group = self._group(step, place, example, prompt)
                estimate = self._loss_divisor(self._batch[:1] * len(examples))
                advantages = group.advantages(1.0 if shares_std else self._advantage_divisor(group))
                self._update(prompt, group, advantages, loss_scale / estimate, totals)
        factor = estimate / self._loss_divisor(self._batch)
        return factor / self._advantage_divisor(group) if shares_std else factor

    def _collect_batch(self, step: int, examples: Sequence[Example]) -> None:
        for place, example in enumerate(examples):
            with self._policy.read(example) as prompt:
                self._group(step, place, example, prompt)

    def _update_batch(self, loss_scale: float, totals: ReplayTotals) -> None:
        weight = loss_scale / self._loss_divisor(self._batch)
        for group in self._batch:
            advantages = group.advantages(self._advantage_divisor(group))
            replayed = len(group.old_logprobs) == len(group.trained)
            with nullcontext() if replayed and not self._learns(group) else self._policy.read(group.example) as prompt:
                self._update(prompt, group, advantages, weight, totals)

    def _group(self, step: int, place: int, example: Example, prompt: Prompt) -> Group:
        if place == len(self._batch):
            self._batch.append(self._collect(step, example, prompt))
        group = self._batch[place]
        if self._reference and len(group.reference_logprobs) < len(group.trained):
            self._score_by_reference(self._reference, group, prompt)
        return group

    def _collect(self, step: int, example: Example, prompt: Prompt) -> Group:
        config, supplied = self._config, example.rollouts
        keys = [noise_key(config.seed, step, example.row.index, i) for i in range(config.num_generations)]
        responses = supplied_responses(supplied) if supplied else self._policy.sample(prompt, keys)
        ids, tokenizer = [response.ids for response in responses], self._policy.tokenizer
        if supplied and supplied.are_scored:
            scores = Scores(tokenizer.batch_decode(ids, skip_special_tokens=True))
            scores.totals = [None if one.reward is None else float(one.reward) for one in supplied.each]
        else:
            with self._monitor.phase("reward", len(responses), "responses"):
                scores = self._scorer.score(example.row, ids, tokenizer, example.opens_thought)
        left_out = [(r.truncated and config.mask_truncated_completions) or not any(r.mask or [1]) for r in responses]
        trained = [i for i, is_left_out in enumerate(left_out) if not is_left_out]
        group = Group(example, responses, scores, trained, prompt.state_bytes)
        self._tokens_seen += sum(len(example.prompt_ids) + len(r.ids) for r in responses)
        self._watch_for_flat_groups(group)
        return group

    @torch.no_grad()
    def _score_by_reference(self, reference: Reference, group: Group, beside: Prompt) -> None:
        with (
            reference.model() as model,
            self._policy.read_by_reference(model, group.example, beside) as prompt,
            self._monitor.phase("reference", group.replayed_tokens) as progress,
        ):
            for indices in self._blocks(group):
                replay = self._replay(prompt, group, indices)
                group.reference_logprobs |= _unpadded(replay.logprobs, replay.mask, indices)
                progress(int(replay.mask.sum()))

    def _update(
        self,
        prompt: Prompt | None,
        group: Group,
        advantages: list[float],
        weight: float,
        totals: ReplayTotals,
    ) -> None:
        """Replay and sweep. A group with nothing to teach is replayed once, for its metrics, with no graph."""
        learns = self._learns(group)
        with self._monitor.phase("replay", group.replayed_tokens) as progress, torch.set_grad_enabled(learns):
            for indices in self._blocks(group):
                replay = self._replay(prompt, group, indices) if prompt else _recall(group, indices)
                if indices[0] not in group.old_logprobs:
                    group.old_logprobs |= _unpadded(replay.logprobs, replay.mask, indices)
                    group.entropy |= _unpadded(replay.entropy, replay.mask, indices)
                block = _block(group, indices, replay, advantages, self._corrects(group))
                loss, statistics = summed_loss(block, self._config)
                if learns:
                    (loss * weight).backward()
                totals.add(loss.item() * weight, {**statistics, "entropy": replay.entropy}, block.mask)
                progress(int(replay.mask.sum()))
        if prompt:
            self._policy.sweep(prompt, group.example)

    def _replay(self, prompt: Prompt, group: Group, indices: list[int]) -> Replay:
        return prompt.replay([group.responses[i].ids for i in indices], self._config.temperature)

    def _blocks(self, group: Group) -> list[list[int]]:
        lengths = [len(group.responses[i].ids) for i in group.trained]
        found = blocks(lengths, self._policy.sizes.chunk_size, self._policy.sizes.replay_batch_size)
        return [[group.trained[i] for i in block] for block in found]

    def _learns(self, group: Group) -> bool:
        return self._config.beta > 0 or group.has_signal

    def _corrects(self, group: Group) -> bool:
        wanted = self._config.importance_sampling_correction
        return bool(group.responses[0].logprobs) and (group.example.rollouts is not None if wanted is None else wanted)

    def _shares_std(self, prompts: int) -> bool:
        return self._config.scale_rewards == "batch" and prompts > 1

    def _advantage_divisor(self, group: Group) -> float:
        return advantage_divisor(self._config.scale_rewards, group, self._batch)

    def _loss_divisor(self, batch: Sequence[Group]) -> int:
        responses = sum(len(group.responses) for group in batch)
        return loss_divisor(self._config, responses, sum(group.trained_tokens for group in batch))

    def _watch_for_flat_groups(self, group: Group) -> None:
        self._flat_groups = 0 if group.has_signal else self._flat_groups + 1
        if self._flat_groups != FLAT_GROUPS_BEFORE_WARNING:
            return
        if group.trained:
            cause = "equal rewards, so there is nothing to learn from them. Look at samples.jsonl: the task may be "
            cause += "too hard or solved, or the reward may not tell responses apart"
        else:
            cause = "nothing to train on: mask_truncated_completions left out every response. Raise "
            cause += "max_completion_length"
        self._monitor.warn(f"The last {self._flat_groups} groups had {cause}.")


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
