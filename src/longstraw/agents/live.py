"""An episode that is under way, as its harness and the runner share it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import xxhash

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.live import LiveChat
from longstraw.data.episode import Episode
from longstraw.data.examples import Example
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory


class EpisodeEnded(Exception):
    """The episode takes no more calls."""


class ContextOutgrown(Exception):
    """A prompt leaves no room for a response."""


@dataclass(frozen=True)
class EpisodeContext:
    """What all episodes of a run have in common."""

    config: LongStrawConfig
    chat: LiveChat
    end_tokens: tuple[int, ...]
    vocabulary: int
    warn: Callable[[str], None]  # any thread may call it, and a warning is shown once


@dataclass(eq=False)
class Request:
    """One call of the model."""

    episode: "LiveEpisode"
    prompt: Ids
    key: int  # seeds its noise
    max_tokens: int
    stop_strings: tuple[str, ...]
    is_first: bool
    response: Future[Trajectory] = field(default_factory=Future)


@dataclass
class Finished:
    """An episode's result, with the objects that its rewards get and that no record can hold."""

    trajectory: Trajectory
    environment: Any = None
    columns: dict[str, Any] | None = None  # further arguments of the rewards; None if it was read from a record
    error: str | None = None  # describes the exception that ended it


class LiveEpisode:
    """Episode number `index` of an example. Any thread may call it."""

    def __init__(
        self, context: EpisodeContext, example: Example, step: int, index: int, send: Callable[[Request], None]
    ) -> None:
        self.context = context
        self.example = example
        self.index = index
        self.seed = _hashed(repr((context.config.seed, step, example.key, index)).encode())
        self.record = Episode()
        self.is_closed = False
        self._send = send
        self._lock = threading.Lock()
        self._open_requests: set[Request] = set()
        self._times_asked = Counter[int]()  # by the prompt's hash
        self._logprobs: dict[int, list[float]] = defaultdict(list)  # by branch
        self.last_response = Trajectory()
        self._is_queued = False
        self._last_active = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """For how long it has had no request under way."""
        return 0.0 if self._open_requests or self._is_queued else time.monotonic() - self._last_active

    def ask(self, prompt: Ids, max_tokens: int, stop_strings: tuple[str, ...] = ()) -> Request:
        """Ask for a response. Its noise depends on the prompt, and not on when or beside which others it comes."""
        config = self.context.config
        assert config.max_context_length is not None
        room = config.max_context_length - len(prompt)
        if room < 1:
            self.record.overflowed = True
            raise ContextOutgrown(
                f"This model's maximum context length is {config.max_context_length} tokens, and the prompt has at "
                f"least {len(prompt)}."
            )
        if not len(prompt) or prompt.min() < 0 or prompt.max() >= self.context.vocabulary:
            raise BadRow(f"a prompt needs tokens, each with an id under {self.context.vocabulary:,}")
        prompt_hash = _hashed(prompt.tobytes())
        with self._lock:
            if self.is_closed:
                raise EpisodeEnded
            key = _hashed(repr((self.seed, prompt_hash, self._times_asked[prompt_hash])).encode())
            max_tokens = min(max_tokens, room, config.turn_tokens)
            request = Request(self, prompt, key, max_tokens, stop_strings, is_first=not self._times_asked)
            self._times_asked[prompt_hash] += 1
            self._open_requests.add(request)
            self._send(request)
        return request

    def answer(self, request: Request, response: Trajectory) -> None:
        with self._lock:
            if request in self._open_requests:
                self._last_active = time.monotonic()
                self._open_requests.remove(request)
                if request.response.set_running_or_notify_cancel():
                    request.response.set_result(response)

    def accept(self, request: Request) -> Trajectory:
        """Wait for a response, and make it a part of the episode. One that nobody accepts is not trained on."""
        response = request.response.result()
        with self._lock:
            if self.is_closed:
                raise EpisodeEnded
            branch = self.record.branches.add(request.prompt, response.ids)
            self._logprobs[branch] += response.logprobs
            self.last_response = response
            self.record.turns += 1
        return response

    def note_queued(self, is_queued: bool) -> None:
        """Say whether it has yet to make a request while others run, as it may be waiting for their sandbox."""
        if self._is_queued and not is_queued:
            self._last_active = time.monotonic()
        self._is_queued = is_queued

    def close(self) -> None:
        """Refuse further calls, and fail those under way. The branches no longer change."""
        with self._lock:
            self.is_closed = True
            while self._open_requests:
                response = self._open_requests.pop().response
                if response.set_running_or_notify_cancel():
                    response.set_exception(EpisodeEnded())

    def drawn(self) -> Trajectory:
        """Close the episode, and return a trajectory of the drawn tokens alone."""
        self.close()
        logprobs = [logprob for _, own in sorted(self._logprobs.items()) for logprob in own]
        return Trajectory(self.record.branches.drawn, logprobs, self.last_response.truncated, episode=self.record)


def _hashed(data: bytes) -> int:
    return xxhash.xxh64_intdigest(data) >> 1
