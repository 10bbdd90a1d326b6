"""Notices that a rank has died or hangs, and tells every rank why the job ends.

Ranks write heartbeats to a key-value store, which needs no collective and so still works when collectives do not.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from longstraw.config.units import duration
from longstraw.errors import RankFailure, Stopped, UnsupportedModelError, UserError, exit_code, printable
from longstraw.parallel.signals import SignalHandler

POLL_SECONDS = 0.25
_SECONDS_OF_DOUBT = 5.0  # once a connection has broken, a rank that is silent for this long counts as dead
_SECONDS_TO_UNWIND = 10.0  # before a main thread that has not seen the end is interrupted, and again before the exit

# Keys of the store. Each is written at most once, by whichever rank comes first.
_ENDING = "ending"
_SIGNAL = "signal"
_UNSET = "-"

_ERROR_TYPES = {kind.__name__: kind for kind in (UnsupportedModelError, UserError, RankFailure)}

FailedRank = tuple[int, str]  # a rank, and what happened to it, such as "has died"


class _Status(NamedTuple):
    """What each rank reports about itself at every poll."""

    heartbeats: int
    collectives: int  # how many it has begun
    progress: int
    is_computing: bool  # it is in timed work, and not waiting for another rank
    is_waiting: bool  # it is in timed work, and waiting for another rank


class _StaleClock:
    """Measures how long each of several values has stayed the same.

    Time is counted in polls and not by the wall clock, so a job that was suspended as a whole goes on afterwards.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[Any, float]] = {}

    def tick(self, key: Hashable, value: Any) -> float:
        """Count one poll for `key`, and return for how many seconds it has had this `value`."""
        previous, seconds = self._seen.get(key, (None, 0.0))
        seconds = seconds + POLL_SECONDS if value == previous else 0.0
        self._seen[key] = value, seconds
        return seconds


class Watchdog:
    """Watches the other ranks from two threads: one polls the store and may block, and one judges and never blocks.

    `names` describe the ranks in messages, and `timeout` is in seconds. `find_dead_rank` reports a death that is known
    without the store. `on_silence` is called with a rank whose heartbeats have stopped.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        names: list[str],
        timeout: float,
        signals: SignalHandler,
        find_dead_rank: Callable[[], FailedRank | None],
        on_silence: Callable[[int], None],
    ) -> None:
        self._store = store
        self._rank = rank
        self._names = names
        self._timeout = timeout
        self._signals = signals
        self._find_dead_rank = find_dead_rank
        self._on_silence = on_silence

        self._collectives = 0
        self._progress = 0
        self._polls = 0
        self._in_timed_work = False
        self._in_collective = False
        self._connection_broke = False
        self._main_thread_knows = False  # whether the main thread knows that the job is ending
        self._statuses: list[_Status] = []  # every rank's status at the last poll
        self._outbox: dict[str, str] = {}  # what the next poll writes to the store
        self._nccl_groups: list[Any] = []
        self._closed = threading.Event()
        self._has_ended = threading.Event()
        self.ending: BaseException | None = None  # why the job ends, once that is agreed

    def start(self) -> None:
        for target in (self._poll_store, self._judge):
            threading.Thread(target=target, name="longstraw-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def check(self) -> None:
        """Raise the cause of the job's end, if it has ended."""
        if self.ending:
            self._main_thread_knows = True
            raise self.ending

    def note_progress(self, raises: bool = True) -> None:
        """Note that this rank does not hang. With `raises`, raise if the job has ended."""
        self._progress += 1
        if raises:
            self.check()

    def abort_at_ending(self, process_group: Any) -> None:
        """Abort this NCCL group when the job ends.

        Otherwise a GPU would wait for ever behind a collective that another rank never joins, and save nothing.
        """
        self._nccl_groups.append(process_group)

    def end(self, error: BaseException) -> BaseException:
        """Tell the other ranks of `error`, and return why the job ends: the first cause that any rank has reported."""
        self._main_thread_knows = True
        self._propose_ending(error)
        self._has_ended.wait(_SECONDS_OF_DOUBT)
        if self.ending is None or _encode(self.ending) == _encode(self._as_seen_by_others(error)):
            return error
        return self.ending

    @contextmanager
    def working(self, is_timed: bool) -> Iterator[None]:
        """Mark work that all ranks do. Only timed work can hang: loading and saving show no progress for long."""
        self._in_timed_work = is_timed
        self._progress += 1
        try:
            yield
        except BaseException:
            self.check()
            raise
        finally:
            self._in_timed_work = False

    @contextmanager
    def collective(self, is_new: bool = True) -> Iterator[None]:
        """Mark a collective. If it fails, raise an error that names the rank at fault in place of the backend's."""
        self.check()
        self._in_collective = True
        self._collectives += is_new  # or else one that was begun earlier is waited for
        try:
            yield
        except RuntimeError as error:
            if not self.ending:  # the backend knows at most an address, so wait to see which rank has fallen silent
                self._connection_broke = True
                self._has_ended.wait(2 * _SECONDS_OF_DOUBT)
            if self.ending and error is not self.ending:
                self._main_thread_knows = True
                raise self.ending from None
            raise
        finally:
            self._in_collective = False
            self._connection_broke = False

    def _propose_ending(self, error: BaseException) -> None:
        self._outbox.setdefault(_ENDING, _encode(self._as_seen_by_others(error)))

    def _accept_ending(self, encoded: str) -> None:
        self.ending = self.ending or _decode(encoded)
        self._has_ended.set()

    def _as_seen_by_others(self, error: BaseException) -> BaseException:
        if isinstance(error, UserError | RankFailure | Stopped):
            return error
        return RankFailure(f"{self._names[self._rank]} failed: {type(error).__name__}: {error}")

    def _poll_store(self) -> None:
        """Write this rank's status and read everyone's, until the job ends or the store is gone."""
        keys = [*_status_keys(len(self._names)), _SIGNAL, _ENDING]
        while True:
            if stopped := self._signals.pending():  # one rank's signal is every rank's
                self._outbox[_SIGNAL] = str(stopped.signal_number)
            try:
                for key, value in list(self._outbox.items()):
                    self._store.compare_set(key, _UNSET, value)
                self._store.set(keys[self._rank], json.dumps(self._own_status()))
                *statuses, signal_number, ending = (value.decode() for value in self._store.multi_get(keys))
            except RuntimeError:  # the store's host is gone
                self._connection_broke = True
                return
            self._statuses = [_Status(*json.loads(status)) for status in statuses]
            self._polls += 1
            if signal_number != _UNSET:
                self._signals.ask(int(signal_number))
            if ending != _UNSET:
                self._accept_ending(ending)
                return
            if self._closed.wait(POLL_SECONDS):
                return

    def _own_status(self) -> _Status:
        return _Status(
            heartbeats=self._polls + 1,
            collectives=self._collectives,
            progress=self._progress,
            is_computing=self._in_timed_work and not self._in_collective,
            is_waiting=self._in_timed_work and self._in_collective,
        )

    def _judge(self) -> None:
        """Look for a failed rank until the job ends, and then make sure that this process ends too."""
        clock = _StaleClock()
        while not self._closed.wait(POLL_SECONDS) and not self.ending:
            if _ENDING in self._outbox:
                if clock.tick(_ENDING, True) > _SECONDS_OF_DOUBT / 2:  # the store does not answer
                    self._accept_ending(self._outbox[_ENDING])
                continue
            failed = self._find_dead_rank() or self._find_silent_rank(clock) or self._find_hung_rank(clock)
            if failed:
                rank, what_happened = failed
                self._propose_ending(RankFailure(f"{self._names[rank]} {what_happened}."))
        self._enforce_ending()

    def _find_silent_rank(self, clock: _StaleClock) -> FailedRank | None:
        """Return the rank whose heartbeats stopped too long ago, if there is one."""
        store_silence = clock.tick("store", self._polls)
        silences = {}
        for rank, status in enumerate(self._statuses):
            if rank != self._rank:
                silences[rank] = clock.tick(("heartbeats", rank), status.heartbeats)
        if store_silence > 2 * POLL_SECONDS or not silences:
            silences = {0: store_silence}  # without the store nothing is known of the others, and rank 0 is its host

        rank = max(silences, key=silences.__getitem__)
        limit = min(self._timeout, _SECONDS_OF_DOUBT) if self._connection_broke else self._timeout
        if silences[rank] <= limit:
            return None
        self._on_silence(rank)
        if self._connection_broke:
            return rank, "has died"
        return rank, f"has died or hangs: it is silent for rank_timeout, {duration(self._timeout)}"

    def _find_hung_rank(self, clock: _StaleClock) -> FailedRank | None:
        """Return a rank that still has heartbeats but has made no progress for too long, if there is one."""
        statuses = self._statuses
        stalled = []
        for rank, status in enumerate(statuses):
            if clock.tick(("activity", rank), status._replace(heartbeats=0)) > self._timeout:
                stalled.append(rank)
        if len(stalled) == len(statuses) and all(status.is_waiting for status in statuses):
            suspects = stalled
        else:
            suspects = [rank for rank in stalled if statuses[rank].is_computing]
        if not suspects:
            return None
        # A GPU's rank waits for the others outside of any collective. The one that began the fewest is behind.
        slowest = min(suspects, key=lambda rank: statuses[rank].collectives)
        return slowest, f"hangs: it has made no progress for rank_timeout, {duration(self._timeout)}"

    def _enforce_ending(self) -> None:
        """Interrupt the main thread and then exit, since it may be stuck where no exception reaches it."""
        if self.ending and not self._closed.is_set():
            for process_group in self._nccl_groups:
                with suppress(RuntimeError):
                    process_group.abort()
        if not self._main_thread_stays_stuck():
            return
        if self._rank == 0:
            self._signals.interrupt()
        if self._main_thread_stays_stuck():
            self._exit_process()

    def _main_thread_stays_stuck(self) -> bool:
        """Give the main thread time to see the end, and return whether it has not. Untimed work is waited out."""
        while not self._closed.wait(_SECONDS_TO_UNWIND):
            if self._in_timed_work or self._in_collective:
                break
        return not (self._closed.is_set() or self._main_thread_knows)

    def _exit_process(self) -> None:
        assert self.ending is not None
        try:
            print(f"longstraw: {printable(str(self.ending))}", file=sys.stderr, flush=True)
            self._signals.before_exit(self.ending)
        finally:
            os._exit(exit_code(self.ending))


def prepare_store(store: Any, ranks: int) -> None:
    """Create the keys that the watchdogs read. Call this before any of them starts."""
    store.multi_set([_SIGNAL, _ENDING], [_UNSET, _UNSET])
    store.multi_set(_status_keys(ranks), [json.dumps(_Status(0, 0, 0, False, False))] * ranks)


def wait_for_others_to_poll() -> None:
    """Give the other ranks time to read why the job ends, since the store may go with this process."""
    time.sleep(3 * POLL_SECONDS)


def _status_keys(ranks: int) -> list[str]:
    return [f"status/{rank}" for rank in range(ranks)]


def _encode(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return json.dumps(["Stopped", error.signal_number])
    type_name = next(name for name, kind in _ERROR_TYPES.items() if isinstance(error, kind))
    return json.dumps([type_name, str(error)])


def _decode(text: str) -> BaseException:
    type_name, content = json.loads(text)
    if type_name == "Stopped":
        return Stopped(content)
    return _ERROR_TYPES[type_name](content)
