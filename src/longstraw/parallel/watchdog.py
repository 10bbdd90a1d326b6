"""Noticing that a rank has died or hangs, and telling every rank why the job ends.

Ranks leave signs of life in a store, which needs no collective and so works when those do not.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from longstraw.config.units import duration
from longstraw.errors import RankFailure, Stopped, UnsupportedModelError, UserError, exit_code, printable

SECONDS_BETWEEN_SIGNS = 0.25
_SECONDS_OF_DOUBT = 5.0  # of silence that condemn a rank, once a connection has broken
_SECONDS_TO_UNWIND = 10.0  # before a thread that has not heard of the end is interrupted, and again before the exit
_ENDING, _SIGNAL = "ending", "signal"
_KINDS = {kind.__name__: kind for kind in (UnsupportedModelError, UserError, RankFailure)}


class _Sign(NamedTuple):
    beats: int
    calls: int  # collectives begun
    progress: int
    computes: bool  # in a step, and not waiting for another rank
    waits: bool  # in a step, for another rank


class Watchdog:
    """One thread talks to the store, and may block on it. Another judges, and never does."""

    def __init__(self, store: Any, rank: int, names: list[str], seconds: float) -> None:
        self._store, self._rank, self._names, self._seconds = store, rank, names, seconds
        self._calls = self._progress = self._polls = 0
        self._working = self._waiting = self._doubts = self._has_heard = False
        self._signs: list[_Sign] = []
        self._notes: dict[str, str] = {}
        self._closed, self._has_ended = threading.Event(), threading.Event()
        self.ending: BaseException | None = None
        self.dead_rank: Callable[[], tuple[int, str] | None] = lambda: None  # known by other means, and how it died
        self.on_signal: Callable[[int], None] = lambda number: None  # that another rank was sent
        self.on_silence: Callable[[int], None] = lambda rank: None
        self.on_ending: Callable[[], None] = lambda: None
        self.interrupt: Callable[[], None] = lambda: None
        self.last_words: Callable[[BaseException], None] = lambda error: None

    def start(self) -> None:
        for target in (self._talk, self._judge):
            threading.Thread(target=target, name="longstraw-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def check(self) -> None:
        if self.ending:
            self._has_heard = True
            raise self.ending

    def note_progress(self) -> None:
        self._progress += 1
        self.check()

    def pass_on(self, signal_number: int) -> None:
        self._notes[_SIGNAL] = str(signal_number)

    def end(self, error: BaseException) -> BaseException:
        """Tell the others, and return why the job ends: the first cause that any rank has told."""
        self._has_heard = True
        self._propose(error)
        self._has_ended.wait(_SECONDS_OF_DOUBT)
        is_own = self.ending is None or _as_text(self.ending) == _as_text(self._for_others(error))
        return error if is_own or self.ending is None else self.ending

    @contextmanager
    def working(self, is_timed: bool) -> Iterator[None]:
        """Only timed work can hang. Loading and saving show no progress, and take as long as they take."""
        self._working, self._progress = is_timed, self._progress + 1
        try:
            yield
        except BaseException:
            self.check()
            raise
        finally:
            self._working = False

    @contextmanager
    def collective(self) -> Iterator[None]:
        self.check()
        self._waiting, self._calls = True, self._calls + 1
        try:
            yield
        except RuntimeError as error:
            if not self.ending:  # the backend knows at most an address, so wait to see who has fallen silent
                self._doubts = True
                self._has_ended.wait(2 * _SECONDS_OF_DOUBT)
            if self.ending and error is not self.ending:
                self._has_heard = True
                raise self.ending from None
            raise
        finally:
            self._waiting = self._doubts = False

    def _propose(self, error: BaseException) -> None:
        self._notes.setdefault(_ENDING, _as_text(self._for_others(error)))

    def _for_others(self, error: BaseException) -> BaseException:
        if isinstance(error, UserError | RankFailure | Stopped):
            return error
        return RankFailure(f"{self._names[self._rank]} failed: {type(error).__name__}: {error}")

    def _talk(self) -> None:
        keys = [*(f"sign/{rank}" for rank in range(len(self._names))), _SIGNAL, _ENDING]
        while True:
            try:
                for key, note in list(self._notes.items()):
                    self._store.compare_set(key, "-", note)
                self._store.set(keys[self._rank], self._own_sign())
                *signs, number, ending = (value.decode() for value in self._store.multi_get(keys))
            except RuntimeError:  # its host is gone
                self._doubts = True
                return
            self._signs, self._polls = [_Sign(*json.loads(sign)) for sign in signs], self._polls + 1
            if number != "-":
                self.on_signal(int(number))
            if ending != "-":
                self._settle(_of_text(ending))
                return
            if self._closed.wait(SECONDS_BETWEEN_SIGNS):
                return

    def _own_sign(self) -> str:
        modes = self._working and not self._waiting, self._working and self._waiting
        return json.dumps(_Sign(self._polls + 1, self._calls, self._progress, *modes))

    def _judge(self) -> None:
        """Time is counted in this thread's own turns, so that a job which was suspended as a whole goes on."""
        seen: dict[Any, tuple[Any, float]] = {}

        def age(key: Any, value: Any) -> float:
            before, seconds = seen.get(key, (None, 0.0))
            seen[key] = value, seconds + SECONDS_BETWEEN_SIGNS if value == before else 0.0
            return seen[key][1]

        while not self._closed.wait(SECONDS_BETWEEN_SIGNS) and not self.ending:
            if _ENDING in self._notes:
                if age(_ENDING, True) > _SECONDS_OF_DOUBT / 2:  # the store does not answer
                    self._settle(_of_text(self._notes[_ENDING]))
            elif verdict := self._verdict(age):
                self._propose(RankFailure(f"{self._names[verdict[0]]} {verdict[1]}."))
        self._see_it_end()

    def _verdict(self, age: Callable[[Any, Any], float]) -> tuple[int, str] | None:
        if found := self.dead_rank():
            return found
        signs, limit = self._signs, min(self._seconds, _SECONDS_OF_DOUBT) if self._doubts else self._seconds
        silences = {0: age("store", self._polls)}
        ages = {rank: age(rank, sign.beats) for rank, sign in enumerate(signs) if rank != self._rank}
        silences = silences if silences[0] > 2 * SECONDS_BETWEEN_SIGNS or not ages else ages
        if silences[rank := max(silences, key=silences.__getitem__)] > limit:
            self.on_silence(rank)
            return rank, "has died" if self._doubts else f"has died or hangs: it is silent for {self._limit}"
        stalled = {rank for rank, sign in enumerate(signs) if age((rank,), sign[1:]) > self._seconds}
        suspects = [rank for rank in stalled if signs[rank].computes]
        if len(stalled) == len(signs) and all(sign.waits for sign in signs):
            suspects = list(stalled)
        # A GPU's rank waits for the others outside of any collective. The one that began the fewest is behind.
        slowest = min(suspects, key=lambda rank: signs[rank].calls, default=None)
        return None if slowest is None else (slowest, f"hangs: it has made no progress for {self._limit}")

    @property
    def _limit(self) -> str:
        return f"rank_timeout, {duration(self._seconds)}"

    def _settle(self, ending: BaseException) -> None:
        self.ending = self.ending or ending
        self._has_ended.set()

    def _see_it_end(self) -> None:
        """The main thread may be stuck where no exception reaches it."""
        if self.ending and not self._closed.is_set():
            self.on_ending()
        for act in (self.interrupt, self._exit):
            while not self._closed.wait(_SECONDS_TO_UNWIND) and not (self._working or self._waiting):
                pass
            if self._closed.is_set() or self._has_heard:
                return
            act()

    def _exit(self) -> None:
        assert self.ending is not None
        try:
            print(f"longstraw: {printable(str(self.ending))}", file=sys.stderr, flush=True)
            self.last_words(self.ending)
        finally:
            os._exit(exit_code(self.ending))


def prepare_store(store: Any, ranks: int) -> None:
    """Before any rank's watch starts."""
    store.multi_set([_SIGNAL, _ENDING], ["-", "-"])
    store.multi_set([f"sign/{rank}" for rank in range(ranks)], [json.dumps(_Sign(0, 0, 0, False, False))] * ranks)


def let_others_hear() -> None:
    """The store may go with this process."""
    time.sleep(3 * SECONDS_BETWEEN_SIGNS)


def _as_text(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return json.dumps(["Stopped", error.signal_number])
    return json.dumps([next(name for name, kind in _KINDS.items() if isinstance(error, kind)), str(error)])


def _of_text(text: str) -> BaseException:
    kind, content = json.loads(text)
    return Stopped(content) if kind == "Stopped" else _KINDS[kind](content)
