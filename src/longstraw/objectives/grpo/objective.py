"""The GRPO objective. `Grpo.step` is the algorithm."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.engine.batch import PromptBatch
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import Prompt
from longstraw.engine.span import Progress, no_progress
from longstraw.objectives.grpo.advantages import DeferredNormalizer, ExactNormalizer, Normalizer, spans_groups
from longstraw.objectives.grpo.batches import BatchSupply
from longstraw.objectives.grpo.counts import RunCounts
from longstraw.objectives.grpo.inputs import RewardInputs
from longstraw.objectives.grpo.metrics import ReplayTotals, group_metrics, samples, staleness_metrics
from longstraw.objectives.grpo.policy_loss import PolicyLoss, recorded_replay
from longstraw.objectives.grpo.server_check import ServerCheck, WrongWeights
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import Objective, StepResult
from longstraw.objectives.reference import ReferenceReader, guess_document_tokens
from longstraw.rollouts.collector import Collector
from longstraw.rollouts.filtering import Lineup
from longstraw.rollouts.group import Group, unpad
from longstraw.rollouts.journal import RunJournal
from longstraw.rollouts.prompt_specs import local_paths
from longstraw.rollouts.scoring import RewardStage
from longstraw.rollouts.vllm.publishing import SaveWeights


class Grpo(Objective):
    """The GRPO objective.

    A batch of prompts is collected in one step. It has `steps_per_generation` parts, each of which is one step's, and
    is gone through `num_iterations` times.
    """

    phases = ("read", "sample", "reward", "reference", "replay", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context)
        self._journal = journal
        self._supply = reward_stage = None  # only rank 0 has them
        if isinstance(inputs, RewardInputs) and journal:
            self._supply = BatchSupply(context, inputs, journal)
            reward_stage = RewardStage(context, inputs.scorer, journal)
        self._collector = Collector(context, reward_stage, document_tokens=self._document_tokens)
        self._reference = ReferenceReader(context) if self.config.beta else None
        self._server_check = ServerCheck(context)
        self._settings = self.config.loss
        self._counts = RunCounts()
        # These describe the current batch. A prompt's number is its example's place among the batch's.
        self._first_step = 1 - self.config.steps_per_batch
        self._size = 0
        self._lineup = Lineup.new(self.config, 0)
        self._paths: dict[int, PromptPath] = {}  # the prompts that this data-parallel rank has in the present round

    def step(self, batch: PromptBatch, normalizer: Normalizer, totals: ReplayTotals) -> None:
        """Add the gradient of the batch's policy loss to the weights."""
        temperature = self.config.temperature
        for wave in batch.waves(self._collector.samples_per_prompt):
            # Read the prompts in chunks, keeping their state. What they share is read once.
            prompts = batch.read(wave)
            # Collect scored trajectories from each prompt's rollout source.
            groups = self._collect(wave, prompts)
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
        self._supply.advance(step, self._next_batch_step, save_weights)
        return self._supply.examples()

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        if step in (self._first_step, self._next_batch_step):  # the former if the step is being redone
            self._begin_batch(step, len(examples))
        iteration, part = divmod(step - self._first_step, self._settings.steps_per_generation)
        places = self._places_of(part)
        self._collector.renew_old_scores()
        if step == self._first_step:
            self._collect_ahead(step, places)

        normalizer = self._normalizer(step, places)
        totals = ReplayTotals(loss_scale)
        self._in_rounds(places, lambda: self._train(step, normalizer, totals))
        totals.all_gather(self.world)

        groups, batch = self._groups(places), self._groups()
        gradient_factor = normalizer.gradient_factor(groups, batch)
        metrics = group_metrics(groups, batch, self._settings) | totals.metrics(gradient_factor)
        metrics |= self._lineup.metrics(batch) | staleness_metrics(groups, step)
        if not iteration:
            self._counts.add(groups, self.context.monitor)
        metrics["num_tokens"] = self._counts.tokens_seen
        return StepResult(metrics, [] if iteration else samples(groups, batch, self._settings), gradient_factor)

    def confirm(self, step: int, save_weights: SaveWeights) -> None:
        assert self._supply is not None and self._journal is not None
        if self._supply.lookahead and step == self._first_step:
            try:
                self._server_check.require_our_weights(step, self._groups(), self._supply.lookahead, save_weights)
            except WrongWeights:
                self._journal.clear()  # or a resumed run would meet the same responses
                raise

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"replay_probe": self._server_check.replay_probe}

    def state(self, step: int) -> dict[str, Any]:
        """Return the state to save in a checkpoint. Between the steps on one batch, it includes the groups."""
        assert self._supply is not None
        is_batch_over = step + 1 == self._next_batch_step
        state = {"tokens_seen": self._counts.tokens_seen, "flat_groups": self._counts.flat_groups, "groups": []}
        state["position"] = self._supply.position(is_batch_over)
        if not is_batch_over:
            state["groups"] = [group.as_record() for group in self._groups()]
            state |= {"first_step": self._first_step, "lineup": asdict(self._lineup)}
            state["reward_code"] = self._collector.reward_code
        return state

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """A checkpoint of version 0.1.0 has no position, first step or lineup. They all followed from `step`."""
        self._counts = RunCounts(state["tokens_seen"], state["flat_groups"])
        first_step = state.get("first_step", step - (step - 1) % self.config.steps_per_batch)
        has_same_rows = self.world.world_group.broadcast_json(self._supply and self._supply.restore(state, first_step))
        if not (state["groups"] and has_same_rows):
            self._first_step = step + 1 - self.config.steps_per_batch
            return
        self._first_step = first_step
        self._collector.begin(first_step)
        self._adopt(state.get("lineup") or asdict(Lineup.new(self.config, len(state["groups"]))), state["groups"])
        self._collector.note_scored_by(state.get("reward_code"))

    def release(self) -> None:
        if self._reference:
            self._reference.forget()

    def close(self) -> None:
        if self._supply:
            self._supply.close()

    @property
    def _next_batch_step(self) -> int:
        return self._first_step + self.config.steps_per_batch

    def _begin_batch(self, first_step: int, size: int) -> None:
        """Tell all ranks how many prompts the batch has, and give them any groups that the servers have sampled."""
        if first_step != self._first_step:
            self._size = self.world.world_group.broadcast_json(size)
        self._first_step = first_step
        self._collector.begin(first_step)
        self._lineup = Lineup.new(self.config, self._size)
        if self.config.vllm_server_base_url:
            collected = self._supply and self._supply.collected
            self._adopt(
                *self.world.world_group.broadcast_json(collected and [asdict(collected.lineup), collected.groups])
            )

    def _adopt(self, lineup: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        """Take a batch that is whole already, with the record of the group in each place."""
        self._lineup = Lineup(**lineup)
        self._begin_round(self._lineup.numbers)
        self._collector.restore(dict(zip(self._lineup.numbers, records, strict=True)))

    def _places_of(self, part: int) -> range:
        size = len(self._lineup.numbers) // self._settings.steps_per_generation
        return range(part * size, (part + 1) * size)

    def _in_rounds(self, places: Iterable[int], work: Callable[[], None]) -> None:
        """Have each rank `work` on its prompts in these places, and again on those that replace filtered ones."""
        for numbers in self._lineup.rounds(places, self._collector.groups):
            self._begin_round(numbers)
            work()
            self._collector.finish()
            self._collector.all_gather(list(self._paths))

    def _begin_round(self, numbers: Sequence[int]) -> None:
        examples = self._supply.examples(self._lineup.num_taken) if self._supply else ()
        self._paths = local_paths(self._collector.begin_round(numbers, examples), self.world)

    def _collect(
        self, wave: Sequence[int], prompts: Mapping[int, Prompt], episodes: EpisodeBatch | None = None
    ) -> dict[int, Group]:
        """Return the wave's groups, but for those that `filter_groups` may replace."""
        if self._supply:
            self._supply.attend()
        groups = self._collector.collect(wave, prompts, episodes)
        return {number: group for number, group in groups.items() if not self._lineup.holds(group)}

    def _collect_ahead(self, step: int, own_places: range) -> None:
        """In a batch's first step, collect what cannot wait until it is trained on."""
        # The old policy of later parts is that of the present weights.
        later_places = range(own_places.stop, len(self._lineup.numbers))
        self._in_rounds(later_places, partial(self._collect_only, step, replays=True))
        if self._needs_all_groups_first and not self.config.vllm_server_base_url:
            self._in_rounds(own_places, partial(self._collect_only, step, replays=False))

    @property
    def _needs_all_groups_first(self) -> bool:
        """A standard deviation over the batch scales the policy term and not the KL term, so no one factor can put it
        in afterwards. That case collects every group first, and so reads twice in one step."""
        return self._settings.beta > 0 and spans_groups(self._settings, len(self._lineup.numbers))

    def _train(self, step: int, normalizer: Normalizer, totals: ReplayTotals) -> None:
        skipped = self._skip_finished_groups(normalizer, totals)
        with closing(self.context.training_batch(self._paths, step, skipped=skipped)) as batch:
            self.step(batch, normalizer, totals)

    def _collect_only(self, step: int, replays: bool) -> None:
        """Collect the round's groups without training on any. With `replays`, note their log-probabilities."""
        temperature = self.config.temperature
        with torch.no_grad(), closing(self.context.training_batch(self._paths, step, keeps_gradient=False)) as batch:
            for wave in batch.waves(self._collector.samples_per_prompt):
                prompts = batch.read(wave if replays else filter(self._collector.needs_pages, wave))
                groups = self._collect(wave, prompts)
                for number in wave:
                    if replays and (group := groups.get(number)):
                        with self.context.monitor.phase("replay", group.replayed_tokens) as progress:
                            for block in group.blocks(self.context.sizes):
                                replay = prompts[number].replay(group.ids(block), temperature)
                                group.note_first_replay(block, replay, temperature)
                                progress(int(replay.mask.sum()))
                    batch.discard(number)

    def _groups(self, places: Iterable[int] | None = None) -> list[Group]:
        """Return the groups in these places, or else the whole batch's."""
        numbers = self._lineup.numbers if places is None else [self._lineup.numbers[place] for place in places]
        return [self._collector.groups[number] for number in numbers]

    def _normalizer(self, step: int, places: range) -> Normalizer:
        if step == self._first_step and not (self._needs_all_groups_first or self.config.vllm_server_base_url):
            dp_size = self.world.layout.dp_size
            return DeferredNormalizer(self._settings, len(places), self.config.num_generations, dp_size)
        return ExactNormalizer(self._settings, self._groups(places), self._groups())

    def _document_tokens(self, example: Example, path: PromptPath) -> int:
        caches_document = self._reference and not self.config.runs_episodes
        return guess_document_tokens(self.context, example, path) if caches_document else 0

    def _has_gradient(self, group: Group) -> bool:
        return bool(group.trained) and (self._settings.beta > 0 or group.has_signal)

    def _skip_finished_groups(self, normalizer: Normalizer, totals: ReplayTotals) -> set[int]:
        """Return the prompts that need no read: their groups have no gradient, and a record gives their metrics."""
        skipped: set[int] = set()
        if isinstance(normalizer, DeferredNormalizer):  # which takes its estimate from the first group that it meets
            return skipped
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
        is_served = any(trajectory.server is not None for trajectory in group.trajectories)
        return is_served or not is_on_policy or self.config.sparse_sampling_tokens is not None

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
