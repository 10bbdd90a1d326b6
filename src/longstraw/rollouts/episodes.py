"""The rollout source for episodes. Rank 0 runs them, and each replica decodes the calls of its own prompts'."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from longstraw.agents.runner import CallRecord, EpisodeRunner, Inbox, Outbox, Place
from longstraw.agents.scoring import EpisodeScorer
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.episode import ids_from_text
from longstraw.data.examples import Example
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.episodes.sampler import Call, CallSampler
from longstraw.records.journal import Journal
from longstraw.rewards.scoring import Scorer
from longstraw.rollouts.local import LocalSampler
from longstraw.rollouts.source import RolloutRequest
from longstraw.specs.episodes import EpisodeShape

_STEPS_PER_EXCHANGE = 8  # on several ranks, where an exchange takes collectives, unless a call ends sooner

OnReady = Callable[[int, list[Trajectory]], None]  # takes a prompt's number and its episodes, once all have ended


class Episodes(LocalSampler):
    """Takes each group from the run's tools, environment, agent or rollout function."""

    is_journalled = False  # the runner journals each episode as it ends

    @staticmethod
    def accepts(config: LongStrawConfig, example: Example) -> bool:
        return config.runs_episodes

    def begin(self, step: int, examples: Mapping[int, Example]) -> None:
        if self.runner:
            self.runner.begin(step, examples, self.context.config.num_generations, is_new=step != self._step)
        self._step = step

    def generate(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        batch = next(iter(requests.values())).episodes
        assert batch is not None
        indices = {number: self._next_indices(request.drawn) for number, request in requests.items()}
        return run_episodes(
            self.context, self.runner, batch, indices, on_ready=lambda number, group: requests[number].on_ready(group)
        )


def runner_for(context: RunContext, scorer: Scorer | None, journal: Journal | None = None) -> EpisodeRunner | None:
    """Return a runner if the run has episodes and this rank has their harness, as rank 0 does."""
    if not isinstance(scorer, EpisodeScorer):
        return None
    model: Any = context.model
    vocabulary = model.get_input_embeddings().weight.size(0)
    whole_model = None if context.world.layout.divides_weights else model
    ends, warn = context.sampling().end_tokens, context.monitor.warn
    return EpisodeRunner(scorer, context.config, context.tokenizer, ends, vocabulary, warn, whole_model, journal)


def run_episodes(
    context: RunContext,
    runner: EpisodeRunner | None,
    batch: EpisodeBatch,
    indices: Mapping[int, Sequence[int]],
    greedy: bool = False,
    on_ready: OnReady = lambda number, trajectories: None,
) -> dict[int, list[Trajectory]]:
    """Run the episodes with these indices for each prompt. It returns once every replica's episodes are over."""
    shape = EpisodeShape.of(context.config)
    assert shape is not None
    tracker = EpisodeTracker(indices, on_ready)
    outbox = tracker.first_outbox()
    steps = 1 if context.world.world_group.size == 1 else _STEPS_PER_EXCHANGE
    with context.monitor.phase("sample", len(outbox["start"]), "episodes") as progress:
        slots, row_tokens = context.sizes.sample_batch_size, shape.row_tokens(context.sizes)
        sampler = CallSampler(batch.index, context.sampling(greedy), slots, row_tokens, progress)
        replica = _Replica(sampler, tracker, batch)
        try:
            with closing(replica.sampler):
                while True:
                    inbox = context.world.call_on_rank0(outbox, lambda outboxes: serve(runner, outboxes))
                    replica.take(inbox)
                    progress(len(inbox["finished"]))
                    if inbox["is_over"]:
                        break
                    outbox = replica.decode(steps)
        finally:
            if runner:
                runner.stop()
    return tracker.groups()


def serve(runner: EpisodeRunner | None, outboxes: list[Any]) -> list[Inbox]:
    assert runner is not None
    return runner.serve(outboxes)


class EpisodeTracker:
    """Follows the episodes with these indices for each prompt, from what the runner sends about them."""

    def __init__(self, indices: Mapping[int, Sequence[int]], on_ready: OnReady) -> None:
        self._indices = indices
        self._on_ready = on_ready
        self._finished: dict[Place, Trajectory] = {}
        self._last_prompts: dict[Place, Ids] = {}

    def first_outbox(self) -> Outbox:
        places = [[number, index] for number, own in self._indices.items() for index in own]
        return Outbox(start=places, responses=[], is_busy=False)

    def has_called(self, place: Place) -> bool:
        return place in self._last_prompts

    def call_of(self, record: CallRecord) -> Call:
        place = (record["place"][0], record["place"][1])
        shared = self._last_prompts.get(place, np.empty(0, np.int32))[: record["shared"]]
        prompt = self._last_prompts[place] = np.concatenate([shared, ids_from_text(record["rest"])])
        return Call(record["number"], place, prompt, record["key"], record["max_tokens"], tuple(record["stop_strings"]))

    def finish(self, place: Place, record: Mapping[str, Any]) -> Trajectory:
        self._finished[place] = Trajectory.from_record(record)
        self._last_prompts.pop(place, None)
        number, _ = place
        if all((number, index) in self._finished for index in self._indices[number]):
            self._on_ready(number, self._group(number))
        return self._finished[place]

    def groups(self) -> dict[int, list[Trajectory]]:
        return {number: self._group(number) for number in self._indices}

    def _group(self, number: int) -> list[Trajectory]:
        return [self._finished[number, index] for index in self._indices[number]]


class _Replica:
    """One replica's side of the exchanges with rank 0."""

    def __init__(self, sampler: CallSampler, tracker: EpisodeTracker, batch: EpisodeBatch) -> None:
        self.sampler = sampler
        self._tracker = tracker
        self._trains = batch.trains
        # An episode that made no call here is from the journal. Its prompt is read now, unless a snapshot had it.
        self._reads_journalled = batch.trains and not batch.index.is_restored

    def take(self, inbox: Inbox) -> None:
        openings: dict[Place, Ids] = {}
        for (number, index), record in inbox["finished"]:
            is_new = not self._tracker.has_called((number, index))
            trajectory = self._tracker.finish((number, index), record)
            if is_new and self._reads_journalled and trajectory.episode and any(trajectory.loss_mask):
                openings[number, index] = trajectory.episode.branches.first_prompt
            self.sampler.end_episode((number, index), self._trains)
        for record in inbox["calls"]:
            call = self._tracker.call_of(record)
            if record["is_first"]:
                number, index = record["place"]
                openings[number, index] = call.prompt
            self.sampler.submit(call)
        self.sampler.read_openings([openings[place] for place in sorted(openings)])

    def decode(self, most_steps: int) -> Outbox:
        ended: list[Call] = []
        for _ in range(most_steps):
            if self.sampler.is_busy and not ended:
                ended = self.sampler.step()
        responses = [[call.number, call.response.as_record()] for call in ended]
        return Outbox(start=[], responses=responses, is_busy=self.sampler.is_busy)
