"""The GRPO objective. `Grpo.step` is the algorithm."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.engine.batch import PromptBatch
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.span import Progress, no_progress
from longstraw.objectives.grpo.advantages import DeferredNormalizer, ExactNormalizer, Normalizer, spans_groups
from longstraw.objectives.grpo.counts import RunCounts
from longstraw.objectives.grpo.metrics import ReplayTotals, batch_metrics, samples
from longstraw.objectives.grpo.policy_loss import PolicyLoss, recorded_replay, unpad
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import Objective, StepResult
from longstraw.objectives.reference import ReferenceReader, guess_document_tokens
from longstraw.rollouts.collector import Collector
from longstraw.rollouts.group import Group
from longstraw.rollouts.journal import Journal
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, broadcast_specs, local_paths
from longstraw.rollouts.registry import choose_source
from longstraw.rollouts.scoring import RewardStage


class Grpo(Objective):
    """The GRPO objective.

    A batch of prompts is collected in one step, and trained on in that step and `num_iterations - 1` more.
    """

    phases = ("read", "sample", "reward", "reference", "replay", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: Journal | None = None) -> None:
        super().__init__(context)
        reward_stage = None
        if inputs and inputs.scorer and journal:
            reward_stage = RewardStage(context, inputs.scorer, journal)
        self._collector = Collector(context, reward_stage)
        self._reference = ReferenceReader(context) if self.config.beta else None
        self._settings = self.config.loss
        self._counts = RunCounts()
        # These describe the current batch. A prompt's number is its example's place in it.
        self._first_step = 0
        self._specs: PromptSpecs = {}
        self._paths: dict[int, PromptPath] = {}  # only the prompts of this data-parallel rank

    def step(self, batch: PromptBatch, normalizer: Normalizer, totals: ReplayTotals) -> None:
        """Add the gradient of the batch's policy loss to the weights."""
        temperature = self.config.temperature
        for wave in batch.waves(self._collector.samples_per_prompt):
            # Read the prompts in chunks, keeping their state. What they share is read once.
            prompts = batch.read(wave)
            # Collect scored trajectories from each prompt's rollout source.
            groups = self._collector.collect(wave, prompts)
            for number, group in groups.items():
                self._add_reference_logprobs(group)
                # Replay them with a graph. Gradient reaches the weights and the prompt's state.
                with self._policy_loss(group, normalizer, totals) as policy_loss:
                    for block in group.blocks(self.context.sizes):
                        policy_loss.backward(block, prompts[number].replay(group.ids(block), temperature))
                # Sweep the prompt from its last chunk to its first, carrying that state's gradient to the weights.
                batch.sweep(number)

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        is_new_batch = (step - 1) % self._settings.num_iterations == 0
        if is_new_batch:
            self._begin_batch(step, examples)
        self._collector.renew_old_scores()
        # A standard deviation over the batch scales the policy term and not the KL term, so no one factor
        # can put it in afterwards. That case alone collects every group first, and so reads twice in one step.
        collects_first = self._settings.beta > 0 and spans_groups(self._settings, len(self._specs))
        if is_new_batch and collects_first:
            self._collect_only(step)
            self._collector.finish()
            self._collector.all_gather(list(self._paths))
        collects_in_step = is_new_batch and not collects_first

        normalizer = self._normalizer(collects_in_step)
        totals = ReplayTotals(loss_scale)
        skipped = set() if collects_in_step else self._skip_finished_groups(normalizer, totals)
        self._train(step, normalizer, totals, skipped)
        if collects_in_step:
            self._collector.finish()
        self._collector.all_gather(list(self._paths))
        totals.all_gather(self.world)

        groups = self._groups()
        gradient_factor = normalizer.gradient_factor(groups)
        metrics = batch_metrics(groups, self._settings) | totals.metrics(gradient_factor)
        if is_new_batch:
            self._counts.add(self._collector.groups.values(), self.context.monitor)
        metrics["num_tokens"] = self._counts.tokens_seen
        return StepResult(metrics, samples(groups, self._settings) if is_new_batch else [], gradient_factor)

    def state(self, step: int) -> dict[str, Any]:
        """Return the state to save in a checkpoint. Between the iterations on one batch, it includes the groups."""
        state = {"tokens_seen": self._counts.tokens_seen, "flat_groups": self._counts.flat_groups, "groups": []}
        if step % self._settings.num_iterations:
            state["groups"] = [group.as_record() for group in self._groups()]
            state["reward_code"] = self._collector.reward_code
        return state

    def restore(self, step: int, state: Mapping[str, Any], examples: Sequence[Example]) -> None:
        self._begin_batch(step - (step - 1) % self._settings.num_iterations, examples)
        self._counts = RunCounts(state["tokens_seen"], state["flat_groups"])
        self._collector.restore(dict(enumerate(state["groups"])))
        self._collector.note_scored_by(state.get("reward_code"))

    def release(self) -> None:
        if self._reference:
            self._reference.forget()

    def _begin_batch(self, first_step: int, examples: Sequence[Example]) -> None:
        """Find what the prompts share, tell all ranks about them, and take this rank's."""
        specs = {}
        trie = self.context.prefix_trie(example.prompt_ids for example in examples)
        for number, path in trie.paths().items():
            example = examples[number]
            caches_document = self._reference and not self.config.runs_episodes
            document_tokens = guess_document_tokens(self.context, example, path) if caches_document else 0
            specs[number] = PromptSpec(path, example.row.index, choose_source(self.config, example), document_tokens)
        self._first_step = first_step
        self._specs = broadcast_specs(specs, self.world)
        self._paths = local_paths(self._specs, self.world)
        self._collector.begin(first_step, self._specs, examples)

    def _train(self, step: int, normalizer: Normalizer, totals: ReplayTotals, skipped: Collection[int]) -> None:
        with closing(self.context.training_batch(self._paths, step, skipped=skipped)) as batch:
            self.step(batch, normalizer, totals)

    def _collect_only(self, step: int) -> None:
        """Collect every group, without training on any."""
        with closing(self.context.training_batch(self._paths, step, keeps_gradient=False)) as batch:
            for wave in batch.waves(self._collector.samples_per_prompt):
                prompts = batch.read(filter(self._collector.needs_pages, wave))
                for number in self._collector.collect(wave, prompts):
                    batch.discard(number)

    def _groups(self) -> list[Group]:
        return [self._collector.groups[number] for number in sorted(self._collector.groups)]

    def _normalizer(self, collects_in_step: bool) -> Normalizer:
        if collects_in_step:
            dp_size = self.world.layout.dp_size
            return DeferredNormalizer(self._settings, len(self._specs), self.config.num_generations, dp_size)
        return ExactNormalizer(self._settings, self._groups())

    def _has_gradient(self, group: Group) -> bool:
        return bool(group.trained) and (self._settings.beta > 0 or group.has_signal)

    def _skip_finished_groups(self, normalizer: Normalizer, totals: ReplayTotals) -> set[int]:
        """Return the prompts that need no read: their groups have no gradient, and a record gives their metrics."""
        skipped = set()
        for number in self._paths:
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
        weight = totals.loss_scale / normalizer.divisor(group)
        advantages = normalizer.advantages(group)
        return PolicyLoss(self._settings, group, advantages, weight, self._corrects_sampler(group), totals, progress)

    def _corrects_sampler(self, group: Group) -> bool:
        """Return whether the group's loss gets importance weights.

        By default, importance weights correct for any sampler other than these weights with full attention.
        """
        if not all(group.trajectories[index].logprobs for index in group.trained):
            return False
        if self._settings.importance_sampling_correction is not None:
            return self._settings.importance_sampling_correction
        is_on_policy = all(trajectory.weights_version == self._first_step - 1 for trajectory in group.trajectories)
        return not is_on_policy or self.config.sparse_sampling_tokens is not None

    def _add_reference_logprobs(self, group: Group) -> None:
        """Score the group under the reference model, once, if there is a KL term."""
        if self._reference is None or len(group.reference_logprobs) == len(group.trained):
            return
        with (
            self._reference.read(group.spec.path, group.spec.document_tokens) as prompt,
            self.context.monitor.phase("reference", group.replayed_tokens) as progress,
        ):
            for block in group.blocks(self.context.sizes):
                replay = prompt.replay(group.ids(block), self.config.temperature)
                group.reference_logprobs |= unpad(replay.logprobs, replay.mask, block)
                progress(int(replay.mask.sum()))
