"""Collecting batches from the servers in threads of rank 0, up to `max_staleness` steps before they are trained on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel

from longstraw.context import RunContext
from longstraw.data.feeds.feed import BatchRows, Feed
from longstraw.data.trajectory import Trajectory
from longstraw.monitor.interface import QuietMonitor
from longstraw.parallel.world import World
from longstraw.records.journal import BufferedJournal, RunJournal
from longstraw.rewards.scoring import Scorer
from longstraw.rewards.time_limit import start_in_thread
from longstraw.rollouts.collector import Collector
from longstraw.rollouts.filtering import Lineup
from longstraw.rollouts.scoring import RewardStage
from longstraw.rollouts.served import SERVER, ServerSampler
from longstraw.rollouts.vllm.pool import ServerPool
from longstraw.rollouts.vllm.protocol import Completion
from longstraw.rollouts.vllm.publishing import Publisher, SaveWeights
from longstraw.rollouts.vllm.server import Published

_SECONDS_BETWEEN_CHECKS = 0.01


@dataclass(frozen=True)
class CollectedBatch:
    rows: BatchRows
    lineup: Lineup
    groups: list[dict[str, Any]]  # the record of the group in each place


@dataclass
class _Job:
    """The collecting of the batch that begins at `first_step`."""

    first_step: int
    weights: Published
    journal: BufferedJournal
    stage: RewardStage
    source: ServerSampler
    result: Future[CollectedBatch] = field(init=False)
    frees_feed: threading.Event = field(default_factory=threading.Event)


class Lookahead:
    """Only the main thread may call it. Close it when done.

    The batch that begins at step n is sampled from the weights after n - 1 - `max_staleness` updates, however fast the
    servers are. Those of a run's first steps, and of the first after it resumes, are sampled from its first weights.
    """

    def __init__(
        self, context: RunContext, scorer: Scorer, journal: RunJournal, feed: Feed, quiet: QuietMonitor
    ) -> None:
        """`quiet` holds the threads' warnings, until the main one shows them."""
        self._context = context
        self._config = context.config
        self._scorer = scorer
        self._journal = journal
        self._feed = feed
        self._quiet = quiet
        self._background = replace(context, world=World(), monitor=self._quiet)
        model: Any = context.model
        self._is_adapter = isinstance(model, PeftModel)
        self._pool = ServerPool(self._config, model.get_input_embeddings().weight.size(0), self._quiet.warn)
        self._publisher = Publisher(Path(self._config.output_dir or ""), self._pool, self._is_adapter)
        self._jobs: list[_Job] = []  # in the order of their steps
        self._failed_episodes = 0  # in a row, as of the last batch that was collected

    def start_due(self, step: int, next_batch_step: int, save: SaveWeights) -> None:
        """Begin the batches that the weights before `step` are to sample. The next one to train on begins then."""
        config = self._config
        first = self._jobs[-1].first_step + config.steps_per_batch if self._jobs else next_batch_step
        last = min(step + config.max_staleness, config.num_steps or 0)
        for first_step in range(first, last + 1, config.steps_per_batch):
            journal = BufferedJournal(self._journal.stored(first_step))
            stage = RewardStage(self._background, self._scorer, journal)
            weights = self._publisher.acquire(step - 1, save)
            source = ServerSampler(self._background, stage.runner, self._pool, weights)
            job = _Job(first_step, weights, journal, stage, source)
            job.result = start_in_thread(partial(self._collect, job, self._jobs[-1] if self._jobs else None))
            self._jobs.append(job)

    def take(self) -> CollectedBatch:
        """Wait for the next batch. What it samples and scores goes into the journal meanwhile, however it ends."""
        job = self._jobs.pop(0)

        def count_sampled() -> int:
            if added := job.journal.take_added():
                self._journal.keep(added)
            return job.source.num_sampled

        try:
            self._wait(job.result, self._config.prompts_per_step * self._config.steps_per_generation, count_sampled)
        finally:
            count_sampled()
        return job.result.result()

    def sample_now(self, completion: Completion, server: int, step: int, save: SaveWeights) -> list[Trajectory]:
        """Have one server sample from the weights before `step`, which must be the present ones."""
        if self._jobs and not self._is_adapter:  # a server holds one version of all weights
            self._wait(self._jobs[-1].result)
        weights = self._publisher.acquire(step - 1, save)
        sampled = self._pool.sample(completion, weights, server, only_there=True)
        self._wait(sampled)
        self._publisher.release(weights)
        return sampled.result()

    def attend(self, seconds: float = 0) -> None:
        """Do what the threads need of the main one: call plain reward functions, and show warnings."""
        main_thread = self._scorer.main_thread
        if job := main_thread.next_job(seconds):
            with self._context.monitor.phase("reward", 1, "queues") as progress:
                while job:
                    job.run()
                    progress(0)  # which tells the watchdog that this rank does not hang
                    job = main_thread.next_job()
        self._quiet.pass_warnings_to(self._context.monitor)

    def close(self) -> None:
        self._publisher.close()
        self._pool.close()

    def _wait(self, future: Future[Any], prompts: int = 1, count_sampled: Callable[[], int] = lambda: 0) -> None:
        shown = 0
        with self._context.monitor.phase("sample", prompts, "prompts") as progress:
            while not future.done():
                self.attend(_SECONDS_BETWEEN_CHECKS)
                sampled = min(prompts, count_sampled())
                progress(sampled - shown)
                shown = sampled
        self.attend()

    def _collect(self, job: _Job, earlier: _Job | None) -> CollectedBatch:
        config = self._config
        try:
            if earlier:
                earlier.frees_feed.wait()
                if config.filter_groups or not self._is_adapter:
                    wait([earlier.result])
                if earlier.result.done():
                    earlier.result.result()  # a batch that follows a failure is never trained on
            rows = BatchRows.take(self._feed, job.first_step)
            job.frees_feed.set()
            collected = self._collect_groups(job, rows)
        finally:
            job.frees_feed.set()
        self._publisher.release(job.weights)
        return collected

    def _collect_groups(self, job: _Job, rows: BatchRows) -> CollectedBatch:
        runner = job.stage.runner
        if runner:
            runner.failures_in_a_row = self._failed_episodes
        collector = Collector(self._background, job.stage, {SERVER: job.source})
        collector.begin(job.first_step)
        lineup = Lineup.new(self._config, rows.size)
        for numbers in lineup.rounds(range(rows.size), collector.groups, is_first_batch=job.first_step == 1):
            rows.extend_to(lineup.num_taken)
            collector.collect(list(collector.begin_round(numbers, rows.examples)), prompts={})
        if runner:
            self._failed_episodes = runner.failures_in_a_row
        return CollectedBatch(rows, lineup, [collector.groups[number].as_record() for number in lineup.numbers])
