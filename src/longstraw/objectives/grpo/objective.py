"""The GRPO objective. `Grpo.step` is the algorithm."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.engine.batch import PromptBatch
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.span import Progress, no_progress
from longstraw.objectives.grpo.advantages import (
    DeferredNormalizer,
    ExactNormalizer,
    Normalizer,
    centred_rewards,
    needs_all_groups_first,
)
from longstraw.objectives.grpo.batch import GroupBatch
from longstraw.objectives.grpo.counts import RunCounts
from longstraw.objectives.grpo.entropy import EntropyControl
from longstraw.objectives.grpo.inputs import RewardInputs
from longstraw.objectives.grpo.metrics import ReplayTotals, group_metrics, samples, staleness_metrics
from longstraw.objectives.grpo.policy_loss import PolicyLoss, recorded_replay
from longstraw.objectives.grpo.server_check import ServerCheck, WrongWeights
from longstraw.objectives.grpo.supply import BatchSupply
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import Objective, StepResult
from longstraw.objectives.reference import ReferenceReader, guess_document_tokens
from longstraw.records.journal import RunJournal
from longstraw.rollouts.collector import Collector
from longstraw.rollouts.group import Group, unpad
from longstraw.rollouts.scoring import RewardStage
from longstraw.rollouts.vllm.publishing import SaveWeights

Paths = Mapping[int, PromptPath]  # one rank's prompts in one round, by their numbers


class Grpo(Objective):
    """The GRPO objective."""

    phases = ("read", "sample", "reward", "reference", "replay", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context)
        self._journal = journal
        self._supply = reward_stage = None  # only rank 0 has them
        if isinstance(inputs, RewardInputs) and journal:
            self._supply = BatchSupply(context, inputs, journal)
            reward_stage = RewardStage(context, inputs.scorer, journal)
        self._collector = Collector(context, reward_stage, document_tokens=self._document_tokens)
        self._batch = GroupBatch(context, self._collector, self._supply)
        self._reference = ReferenceReader(context) if self.config.beta else None
        self._server_check = ServerCheck(context)
        self._settings = self.config.loss
        self._entropy = EntropyControl(self._settings)
        self._counts = RunCounts()

    def step(self, batch: PromptBatch, normalizer: Normalizer, totals: ReplayTotals) -> None:
        """Add the gradient of the batch's policy loss to the weights."""
        temperature = self.config.temperature
        for wave in batch.waves(self._collector.samples_per_prompt):
            # Read the prompts in chunks, keeping their state. What they share is read once.
            prompts = batch.read(wave)
            # Collect scored trajectories from each prompt's rollout source.
            groups = self._batch.collect(wave, prompts)
            for number, prompt in prompts.items():
                if group := groups.get(number):  # or else `filter_groups` holds it back
                    self._add_reference_logprobs(group)
                    # Replay them with a graph. Gradient reaches the weights and the prompt's state.
                    with self._policy_loss(group, normalizer, totals) as policy_loss:
                        for block in group.blocks(self.context.sizes):
                            policy_loss.backward(block, prompt.replay(group.ids(block), temperature))
                # Sweep the prompt from its last chunk to its first, carrying that state's gradient to the weights.
                batch.sweep(number)

    def take(self, step: int, save_weights: SaveWeights) -> Sequence[Example]:
        assert self._supply is not None
        self._supply.advance(step, self._batch.next_first_step, save_weights)
        return self._supply.examples()

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        self._batch.enter(step, len(examples))
        iteration, part = divmod(step - self._batch.first_step, self._settings.steps_per_generation)
        places = self._batch.places_of(part)
        if self._reference:
            self._reference.begin(step)
        self._collect_ahead(step, places)

        normalizer = self._normalizer(step, places)
        self._entropy.begin(None if isinstance(normalizer, DeferredNormalizer) else self._batch.groups(places))
        totals = ReplayTotals(loss_scale)
        for paths in self._batch.rounds(places):
            self._train(step, paths, normalizer, totals)
        self.context.step_state.confirm()
        totals.all_gather(self.world)

        groups, batch = self._batch.groups(places), self._batch.groups()
        gradient_factor = normalizer.gradient_factor(groups, batch)
        metrics = group_metrics(groups, batch, self._settings) | totals.metrics(gradient_factor)
        metrics |= self._batch.lineup.metrics(batch) | staleness_metrics(groups, step)
        self._entropy.finish(metrics)
        if not iteration:
            self._counts.add(groups, self.context.monitor)
        metrics["num_tokens"] = self._counts.tokens_seen
        return StepResult(metrics, [] if iteration else samples(groups, batch, self._settings), gradient_factor)

    def confirm(self, step: int, save_weights: SaveWeights) -> None:
        assert self._supply is not None and self._journal is not None
        if self._supply.lookahead and step == self._batch.first_step:
            try:
                self._server_check.require_our_weights(step, self._batch.groups(), self._supply.lookahead, save_weights)
            except WrongWeights:
                self._journal.clear()  # or a resumed run would meet the same responses
                raise

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"replay_probe": self._server_check.replay_probe}

    @property
    def reference_model(self) -> nn.Module | None:
        return self._reference.own_model if self._reference else None

    def state(self, step: int) -> dict[str, Any]:
        counts = {"tokens_seen": self._counts.tokens_seen, "flat_groups": self._counts.flat_groups}
        return counts | self._entropy.state() | self._batch.state(step)

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._counts = RunCounts(state["tokens_seen"], state["flat_groups"])
        self._entropy.restore(state)
        self._batch.restore(step, state)

    def release(self) -> None:
        if self._reference:
            self._reference.forget()

    def close(self) -> None:
        if self._supply:
            self._supply.close()

    def _collect_ahead(self, step: int, own_places: range) -> None:
        """Collect and score what cannot wait until it is trained on, at the cost of a second read."""
        is_first = step == self._batch.first_step
        if is_first:  # the old policy of later parts is that of the present weights
            for paths in self._batch.rounds(range(own_places.stop, len(self._batch.lineup.numbers))):
                self._collect_only(step, paths, replays=True)
        needs_entropy = self._settings.top_entropy_quantile < 1
        if needs_entropy or (is_first and self._needs_all_groups_first and not self.config.vllm_server_base_url):
            for paths in self._batch.rounds(own_places):
                self._collect_only(step, paths, replays=needs_entropy)

    @property
    def _needs_all_groups_first(self) -> bool:
        return needs_all_groups_first(self._settings, len(self._batch.lineup.numbers))

    def _train(self, step: int, paths: Paths, normalizer: Normalizer, totals: ReplayTotals) -> None:
        skipped = self._skip_finished_groups(paths, normalizer, totals)
        with closing(self.context.training_batch(paths, step, skipped=skipped)) as batch:
            self.step(batch, normalizer, totals)

    def _collect_only(self, step: int, paths: Paths, replays: bool) -> None:
        """Collect the round's groups without training on any. With `replays`, note their log-probabilities."""
        temperature = self.config.temperature
        with torch.no_grad(), closing(self.context.training_batch(paths, step, keeps_gradient=False)) as batch:
            for wave in batch.waves(self._collector.samples_per_prompt):
                prompts = batch.read(wave if replays else filter(self._collector.needs_pages, wave))
                groups = self._batch.collect(wave, prompts)
                for number in wave:
                    if replays and (group := groups.get(number)):
                        if self.config.sync_ref_model:  # it may move before this group is trained on
                            self._add_reference_logprobs(group)
                        with self.context.monitor.phase("replay", group.replayed_tokens) as progress:
                            for block in group.blocks(self.context.sizes):
                                replay = prompts[number].replay(group.ids(block), temperature)
                                group.note_replay(block, replay, temperature)
                                progress(int(replay.mask.sum()))
                    batch.discard(number)

    def _normalizer(self, step: int, places: range) -> Normalizer:
        if step == self._batch.first_step and not (self._needs_all_groups_first or self.config.vllm_server_base_url):
            dp_size = self.world.layout.dp_size
            return DeferredNormalizer(self._settings, len(places), self.config.num_generations, dp_size)
        return ExactNormalizer(self._settings, self._batch.groups(places), self._batch.groups())

    def _document_tokens(self, example: Example, path: PromptPath) -> int:
        caches_document = self._reference and not self.config.runs_episodes
        return guess_document_tokens(self.context, example, path) if caches_document else 0

    def _has_gradient(self, group: Group) -> bool:
        if self._settings.beta > 0 or self._entropy.terms.coefficient:
            return bool(group.trained)
        centred = centred_rewards(self._settings, group)
        return any(centred[index] for index in group.trained)

    def _skip_finished_groups(self, paths: Paths, normalizer: Normalizer, totals: ReplayTotals) -> set[int]:
        """Return the prompts that need no read: their groups have no gradient, and a record gives their metrics."""
        skipped: set[int] = set()
        if isinstance(normalizer, DeferredNormalizer):  # which takes its estimate from the first group that it meets
            return skipped
        if self._settings.use_adaptive_entropy:  # which needs every group's present entropy
            return skipped
        for number in paths:
            group = self._collector.groups.get(number)
            if group is None or self._has_gradient(group) or len(group.old_logprobs) < len(group.trained):
                continue
            skipped.add(number)
            with self._policy_loss(group, normalizer, totals) as policy_loss:
                for block in group.blocks(self.context.sizes):
                    policy_loss.backward(block, recorded_replay(group, block))
        return skipped

    @contextmanager
    def _policy_loss(self, group: Group, normalizer: Normalizer, totals: ReplayTotals) -> Iterator[PolicyLoss]:
        """Time a group's replay. One that has no gradient is replayed only for its metrics, with no graph."""
        with (
            self.context.monitor.phase("replay", group.replayed_tokens) as progress,
            torch.set_grad_enabled(self._has_gradient(group)),
        ):
            yield self._loss_of(group, normalizer, totals, progress)

    def _loss_of(
        self, group: Group, normalizer: Normalizer, totals: ReplayTotals, progress: Progress = no_progress
    ) -> PolicyLoss:
        advantages, divisor = normalizer.advantages(group), normalizer.divisor(group)
        corrects = self._corrects_sampler(group)
        return PolicyLoss(self._settings, group, advantages, divisor, self._entropy.terms, corrects, totals, progress)

    def _corrects_sampler(self, group: Group) -> bool:
        """Return whether the group's loss gets importance weights.

        By default, importance weights correct for any sampler other than these weights with full attention.
        """
        if not all(group.trajectories[index].logprobs for index in group.trained):
            return False
        if self._settings.importance_sampling_correction is not None:
            return self._settings.importance_sampling_correction
        is_on_policy = all(
            trajectory.weights_version == self._batch.first_step - 1 for trajectory in group.trajectories
        )
        is_served = any(trajectory.server is not None for trajectory in group.trajectories)
        return is_served or not is_on_policy or self.config.sparse_sampling_tokens is not None

    def _add_reference_logprobs(self, group: Group) -> None:
        """Score the group under the reference model, once, if there is a KL term."""
        if self._reference is None or len(group.reference_logprobs) == len(group.trained):
            return
        length = self.context.sampled_length(group.spec.path)
        with (
            self._reference.read(group.spec.path, group.spec.document_tokens, length) as prompt,
            self.context.monitor.phase("reference", group.replayed_tokens) as progress,
        ):
            for block in group.blocks(self.context.sizes):
                replay = prompt.replay(group.ids(block), self.config.temperature)
                group.reference_logprobs |= unpad(replay.logprobs, replay.mask, block)
                progress(int(replay.mask.sum()))
