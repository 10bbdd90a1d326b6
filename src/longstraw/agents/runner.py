"""Running episodes on rank 0, and passing their calls to the replicas that decode them.

A replica sends an `Outbox` between its steps and gets an `Inbox`. Both are JSON.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypedDict

import numpy as np

from longstraw.agents.live import EpisodeContext, Finished, LiveEpisode, Request
from longstraw.agents.scoring import EpisodeScorer
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.live import LiveChat
from longstraw.data.episode import ids_as_text
from longstraw.data.examples import Example
from longstraw.data.tokens import Ids, common_length
from longstraw.data.trajectory import Trajectory
from longstraw.errors import UserError
from longstraw.records.journal import Journal
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import PendingScores
from longstraw.rewards.user_code import describe_exception

Place = tuple[int, int]  # a prompt's number in the batch, and an episode's index in its group

_IDLE_SECONDS = 0.1  # the longest wait for a call while nothing decodes
_IDLE_SECONDS_WITH_TOOLS = 0.01  # where tools wait for this thread
_GATHERING_SECONDS = 0.02  # after one call, for those of the other episodes
# First prompts that come within this time of one another are read as one tree, which is the same in every run.
_OPENING_SECONDS = 1.0
_LEAST_FAILURES = 8


class Outbox(TypedDict):
    start: list[list[int]]  # the places of episodes to begin
    responses: list[list[Any]]  # a call's number and its trajectory's record
    is_busy: bool


class CallRecord(TypedDict):
    number: int
    place: list[int]
    shared: int  # how many tokens its prompt shares with that of its episode's last call
    rest: str  # the others
    key: int
    max_tokens: int
    stop_strings: list[str]
    is_first: bool


class Inbox(TypedDict):
    calls: list[CallRecord]
    finished: list[list[Any]]  # a place and its trajectory's record
    is_over: bool  # no replica has an episode under way


@dataclass(eq=False)
class _Running:
    place: Place
    replica: int
    has_called: bool = False
    last_prompt: Ids = field(default_factory=lambda: np.empty(0, np.int32))


class EpisodeRunner:
    """Runs each episode in a thread of its own, and journals it as soon as it has finished."""

    def __init__(
        self,
        scorer: EpisodeScorer,
        config: LongStrawConfig,
        tokenizer: Any,
        end_tokens: Sequence[int],
        vocabulary: int,
        warn: Callable[[str], None],
        model: Any,
        journal: Journal | None = None,
    ) -> None:
        self._scorer = scorer
        self._harness = scorer.harness
        self._model = model
        self._journal = journal
        self._warn = warn
        self._warned: set[str] = set()
        self._events: SimpleQueue[Request | tuple[LiveEpisode, Finished] | str] = SimpleQueue()
        self._context = EpisodeContext(
            config, LiveChat(tokenizer, config), tuple(end_tokens), vocabulary, self._events.put
        )
        self.failures_in_a_row = 0
        self._step = 0
        self._count = 0
        self._examples: Mapping[int, Example] = {}
        self._finished: dict[Place, Finished] = {}
        self._running: dict[LiveEpisode, _Running] = {}
        self._requests: dict[int, Request] = {}  # that have been sent, by their numbers
        self._numbered = 0
        self._started: list[Place] = []  # since episodes were last all over
        self._unsent: list[Request | tuple[_Running, Finished]] = []
        self._opening_deadline: float | None = None  # set by the first call of the episodes that began together

    def begin(self, step: int, examples: Mapping[int, Example], count: int, is_new: bool = True) -> None:
        """Take a batch whose groups have `count` episodes. One that is being redone keeps its finished episodes."""
        self._step, self._examples, self._count = step, examples, count
        if is_new:
            self._release(list(self._finished))
            self._finished = {}

    def serve(self, outboxes: Sequence[Outbox | None]) -> list[Inbox]:
        """Take each replica's news, or None from one that has no more episodes, and return what each is to do."""
        for replica, outbox in enumerate(outboxes):
            if outbox is None:
                continue
            for number, record in outbox["responses"]:
                if request := self._requests.pop(number, None):
                    request.episode.answer(request, Trajectory.from_record(record))
            for number, index in outbox["start"]:
                self._start((number, index), replica)
        self._take_events(waits=not any(outbox and outbox["is_busy"] for outbox in outboxes))
        has_any_called = any(running.has_called for running in self._running.values())
        for episode, running in self._running.items():
            episode.note_queued(has_any_called and not running.has_called)

        inboxes = [Inbox(calls=[], finished=[], is_over=not self._running) for _ in outboxes]
        if not self._awaits_openings():
            self._send(inboxes)
        if not self._running:
            self._count_failures()
        return inboxes

    def stop(self) -> None:
        """Give up the episodes that are under way. Those that have finished by now are kept."""
        try:
            self._take_events(waits=False)
        finally:
            for episode in self._running:
                episode.close()
            self._running, self._requests, self._unsent, self._started = {}, {}, [], []

    def start_scoring(self, number: int, first_index: int, trajectories: Sequence[Trajectory]) -> PendingScores:
        """Begin to score a prompt's episodes from the one with `first_index` on."""
        places = [(number, first_index + offset) for offset in range(len(trajectories))]
        group = [self._finished.get(place) or Finished(each) for place, each in zip(places, trajectories, strict=True)]
        pending = self._scorer.start_episodes(self._context, self._examples[number], group)

        def finish() -> Scores:
            scores = pending()
            self._release(places)
            self._take_events(waits=False)
            return scores

        return finish

    def _start(self, place: Place, replica: int) -> None:
        if not self._started:
            self._opening_deadline = None
        self._started.append(place)
        if place not in self._finished and self._journal and (record := self._journal.recall(self._key(place))):
            self._finished[place] = Finished(Trajectory.from_record(record))
        if place not in self._finished:
            self._keep(self._harness.run_all(self._context, self._examples, self._count, self._model))
        if place in self._finished:
            self._unsent.append((_Running(place, replica), self._finished[place]))
            return
        episode = LiveEpisode(self._context, self._examples[place[0]], self._step, place[1], self._events.put)
        self._running[episode] = _Running(place, replica)
        threading.Thread(target=self._run, args=(episode,), name="longstraw-episode", daemon=True).start()

    def _run(self, episode: LiveEpisode) -> None:
        try:
            finished = self._harness.run(episode)
        except Exception as error:
            finished = Finished(episode.drawn(), error=describe_exception(error))
            episode.record.failure = type(error).__name__
        episode.close()
        trajectory, last = finished.trajectory, episode.last_response
        trajectory.weights_version = last.weights_version
        trajectory.server, trajectory.has_raw_logprobs = last.server, last.has_raw_logprobs
        self._events.put((episode, finished))

    def _take_events(self, waits: bool) -> None:
        """Take the episodes' calls and results. With `waits`, wait for one, and then a moment for the others."""
        idle_seconds = _IDLE_SECONDS
        if self._context.config.tools_in_main_thread:
            self._scorer.main_thread.run_jobs()
            idle_seconds = _IDLE_SECONDS_WITH_TOOLS
        deadline = time.monotonic() + idle_seconds
        finished: dict[Place, Finished] = {}
        heard: set[LiveEpisode] = set()
        while True:
            expects_more = waits and not heard.issuperset(self._running)
            try:
                event = self._events.get(timeout=max(0, deadline - time.monotonic()) if expects_more else 0)
            except Empty:
                break
            deadline = min(deadline, time.monotonic() + _GATHERING_SECONDS)
            if isinstance(event, str):
                self._warn_once(event)
            elif isinstance(event, Request):
                if event.episode in self._running:
                    heard.add(event.episode)
                    self._running[event.episode].has_called = True
                    self._unsent.append(event)
                    self._opening_deadline = self._opening_deadline or time.monotonic() + _OPENING_SECONDS
            elif running := self._running.pop(event[0], None):
                finished[running.place] = event[1]
                self._unsent.append((running, event[1]))
            else:
                self._harness.release(event[1])
        self._keep(finished)

    def _keep(self, finished: Mapping[Place, Finished]) -> None:
        """Take finished episodes. A failed one is journalled only once it is known not to stop the run."""
        for each in finished.values():
            if each.trajectory.weights_version is None:
                each.trajectory.weights_version = self._step - 1
        self._finished.update(finished)
        self._write([place for place, each in finished.items() if not each.error])

    def _write(self, places: Sequence[Place]) -> None:
        if self._journal and places:
            self._journal.keep({self._key(place): self._finished[place].trajectory.as_record() for place in places})

    def _awaits_openings(self) -> bool:
        if all(running.has_called for running in self._running.values()):
            return False
        return self._opening_deadline is None or time.monotonic() < self._opening_deadline

    def _send(self, inboxes: list[Inbox]) -> None:
        for item in self._unsent:
            if not isinstance(item, Request):
                running, finished = item
                inboxes[running.replica]["finished"].append([list(running.place), finished.trajectory.as_record()])
            elif item.episode in self._running:
                running = self._running[item.episode]
                inboxes[running.replica]["calls"].append(self._call_record(item, running))
        self._unsent = []

    def _call_record(self, request: Request, running: _Running) -> CallRecord:
        self._numbered += 1
        self._requests[self._numbered] = request
        shared = common_length(running.last_prompt, request.prompt)
        running.last_prompt = request.prompt
        return CallRecord(
            number=self._numbered,
            place=list(running.place),
            shared=shared,
            rest=ids_as_text(request.prompt[shared:]),
            key=request.key,
            max_tokens=request.max_tokens,
            stop_strings=list(request.stop_strings),
            is_first=request.is_first,
        )

    def _count_failures(self) -> None:
        """Name the episodes that failed, in the order of their rows, and stop the run after too many in a row."""
        config = self._context.config
        most = config.max_failed_episodes or max(_LEAST_FAILURES, 2 * config.num_generations)
        started, self._started, self._requests = sorted(self._started), [], {}
        messages: dict[str, None] = {}
        for place in started:
            error = self._finished[place].error
            self.failures_in_a_row = self.failures_in_a_row + 1 if error else 0
            if error:
                message = f"{self._harness.subject} failed on {self._examples[place[0]].row.source}: {error}"
                if self.failures_in_a_row >= most:
                    raise UserError(f"{message}. That makes {most} episodes in a row, which is max_failed_episodes.")
                messages[f"{message}. Such an episode is not trained on."] = None
        for message in messages:
            self._warn(message)
        self._write([place for place in started if self._finished[place].error])

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def _release(self, places: Sequence[Place]) -> None:
        for place in places:
            if place in self._finished:
                self._harness.release(self._finished[place])

    def _key(self, place: Place) -> str:
        number, index = place
        return f"episodes/{self._examples[number].label(number)}/{index}"
