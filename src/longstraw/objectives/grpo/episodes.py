"""GRPO on episodes. `EpisodeGrpo.step_on_episodes` is the algorithm."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.episodes.replay import EpisodeReplay
from longstraw.engine.span import Span
from longstraw.objectives.grpo.advantages import Normalizer
from longstraw.objectives.grpo.episode_loss import EpisodeLoss, EpisodeScores
from longstraw.objectives.grpo.metrics import ReplayTotals
from longstraw.objectives.grpo.objective import Grpo, Paths
from longstraw.rollouts.group import Group


class EpisodeGrpo(Grpo):
    """GRPO in which a response is an episode: a tree of calls, each of whose drawn tokens has its advantage."""

    def step_on_episodes(self, batch: EpisodeBatch, step: int, normalizer: Normalizer, totals: ReplayTotals) -> None:
        """Add the gradient of the batch's policy loss to the weights."""
        loss_of = partial(self._loss_of, normalizer=normalizer, totals=totals)
        replay = self._replay_in(batch.index)
        for wave in batch.waves(self._collector.samples_per_prompt):
            # Run the episodes. Their prompts are read as they come, and their long parts stay in the tree.
            groups = list(self._batch.collect(wave, {}, batch).values())
            self._add_reference_scores(groups)
            flat = self._scores([group for group in groups if not self._has_gradient(group)])
            scores = self._scores([group for group in groups if self._has_gradient(group)])
            loss = EpisodeLoss(scores, loss_of)
            with self.context.monitor.phase("replay", flat.tokens + scores.tokens) as progress:
                replay.score(flat.episodes, flat.record, progress)  # only for the metrics
                if loss.needs_all_scores:
                    replay.score(scores.episodes, scores.record, lambda _: progress(0))
                # Walk from the leaves to the root, replaying short branches in batches and sweeping each span once.
                kept = self._spans_for_later(batch, wave[-1])
                replay.backward(scores.episodes, loss, progress, kept, noise_key(self.config.seed, step), loss.terms)
            loss.finish()
            EpisodeLoss(flat, loss_of).finish()

    def _train(self, step: int, paths: Paths, normalizer: Normalizer, totals: ReplayTotals) -> None:
        skipped = self._skip_finished_groups(paths, normalizer, totals)
        paths = {number: path for number, path in paths.items() if number not in skipped}
        with closing(self.context.episode_batch(paths, trains=True)) as batch:
            self.step_on_episodes(batch, step, normalizer, totals)

    def _collect_only(self, step: int, paths: Paths, replays: bool) -> None:
        with closing(self.context.episode_batch(paths, trains=False)) as batch:
            replay = self._replay_in(batch.index)
            for wave in batch.waves(self._collector.samples_per_prompt):
                groups = list(self._batch.collect(wave, {}, batch).values())
                if replays:
                    if self.config.sync_ref_model:  # it may move before these are trained on
                        self._add_reference_scores(groups)
                    scores = self._scores(groups)
                    with self.context.monitor.phase("replay", scores.tokens) as progress:
                        replay.score(scores.episodes, scores.record, progress)
                    scores.store_as_replay(self.config.temperature)
                batch.index.close_all_but(self._spans_for_later(batch, wave[-1]))

    def _spans_for_later(self, batch: EpisodeBatch, last_number: int) -> list[Span]:
        return batch.spans_for_later(last_number, self._collector.groups[last_number].trajectories)

    def _replay_in(self, index: SpanIndex) -> EpisodeReplay:
        return EpisodeReplay(index, self.config.temperature, self.context.sizes.replay_batch_size)

    def _scores(self, groups: Sequence[Group]) -> EpisodeScores:
        model: Any = self.context.model
        return EpisodeScores(groups, model.device, model.dtype)

    def _add_reference_scores(self, groups: Sequence[Group]) -> None:
        """Score the groups under the reference model, once, if there is a KL term."""
        if self._reference is None:
            return
        scores = self._scores([group for group in groups if len(group.reference_logprobs) < len(group.trained)])
        if not scores.tokens:
            return
        with (
            torch.no_grad(),
            self._reference.empty_index() as index,
            self.context.monitor.phase("reference", scores.tokens) as progress,
        ):
            replay = self._replay_in(index)
            replay.score(scores.episodes, scores.record, progress)
        scores.store_as_reference()
