"""The state of a step in progress, as a record for each piece of its work.

A step goes on from a snapshot by running its code again from the start. Each piece of work has a key that is made from
its content, and one that has a record is not computed: its result comes from the record. The weights' gradient is that
of the snapshot, so the step is exact if it comes upon every record that has added to it. That is checked.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from longstraw.data.digests import digest
from longstraw.snapshots.record import Record

T = TypeVar("T")

_HOST = torch.device("cpu")
_DECODING_STEPS_PER_REST = 4  # on several ranks, a rest takes a collective


class Pauses(Protocol):
    """Decides when the step pauses for a snapshot. Each method may raise, on all ranks together."""

    def rest(self, phase: str) -> None: ...

    def confirm(self) -> None: ...

    def wait_for_copies(self) -> None: ...


class ShortOfMemory(MemoryError):
    """All ranks have left the step together, as one of them has passed the guard's threshold."""

    def __init__(self, cause: str, is_on_host: bool) -> None:
        super().__init__(cause)
        self.is_on_host = is_on_host  # and not on the GPU that it computes on


class StepState:
    """One rank's records in one attempt at a step. Without `pauses` it is inactive: it keeps and recalls nothing."""

    def __init__(
        self, pauses: Pauses | None = None, saved: Mapping[str, Record] | None = None, device: torch.device = _HOST
    ) -> None:
        self._pauses = pauses
        self.device = device
        self.followed: set[object] = set()  # the spans that have a record
        self.is_active = pauses is not None
        self._unclaimed = dict(saved or {})  # later snapshots pass these on
        self._unclaimed_gradients = sum(record.has_gradient for record in self._unclaimed.values())
        self._records: dict[str, Record | Callable[[], Record]] = {}
        self._occurrences = Counter[int]()
        self._scope = ""  # the key of the `once` that is running
        self._decoding_steps = 0
        self.copies_at_once = False  # a snapshot must not copy from the device in the background
        # These are reasons to leave the step at its next rest.
        self.mismatch: str | None = None  # how the step differs from the one that the snapshot is of
        self.shortage: ShortOfMemory | None = None

    def key(self, *content: Any, outlasts_scope: bool = False) -> str:
        """Return the key of the next piece of work with this content, which is anything that `digest` takes."""
        if not self.is_active:
            return ""
        scope = "" if outlasts_scope else self._scope
        number = digest(scope, *content) % 2**64
        self._occurrences[number] += 1
        return f"{scope}:{number:016x}-{self._occurrences[number]}"

    def recall(self, key: str) -> Record | None:
        """Return the snapshot's record of this work, if it has one. It is kept until `keep` replaces it."""
        record = self._unclaimed.pop(key, None)
        if record:
            self._records[key] = record
            self._unclaimed_gradients -= record.has_gradient
        return record

    def keep(self, key: str, record: Record | Callable[[], Record]) -> None:
        """Keep the record of finished work, or a function that gives the present record of work in progress."""
        if self.is_active:
            self._records[key] = record

    def once(self, content: Any, work: Callable[[], T]) -> T:
        """Return the JSON result of `work`, which may add to the gradient. It replaces the records that `work` made."""
        key = self.key(content, torch.is_grad_enabled())
        if record := self.recall(key):
            return record.facts
        outer, self._scope = self._scope, key
        result = work()
        self._scope = outer
        self._records = {inner: each for inner, each in self._records.items() if not inner.startswith(key)}
        self.keep(key, Record(result, has_gradient=torch.is_grad_enabled()))
        return result

    def accumulator(self, name: str, total: Tensor) -> Tensor:
        """Return `total`, a small tensor to which work adds in place, with what the recorded work has added."""
        key = self.key(name)
        if record := self.recall(key):
            total.copy_(total.new_tensor(record.facts))
        self.keep(key, lambda: Record(total.tolist()))
        return total

    def rest(self, phase: str) -> None:
        """Mark a point at which the records and the gradients agree. A context-parallel group does so together."""
        if self._pauses:
            self._pauses.rest(phase)

    def rest_while_decoding(self) -> None:
        self._decoding_steps += 1
        if self._decoding_steps % _DECODING_STEPS_PER_REST == 0:
            self.rest("sample")

    def before_new_gradient(self) -> None:
        """Check that the step has caught up with the snapshot, as it is about to go beyond it."""
        if self._unclaimed_gradients:
            self.note_mismatch("holds the gradient of other responses, rewards or rows than the step has now")

    def note_mismatch(self, how: str) -> None:
        self.mismatch = self.mismatch or how

    def confirm(self) -> None:
        """Check that the step has used all of its snapshot. All ranks call this, before it has lasting effects."""
        self.before_new_gradient()
        if self._pauses:
            self._pauses.confirm()

    @contextmanager
    def recording_graphs(self) -> Iterator[None]:
        """Keep other threads from copying from the GPU during the block."""
        if self._pauses:
            self._pauses.wait_for_copies()
        self.copies_at_once = True
        try:
            yield
        finally:
            self.copies_at_once = False

    def records_by_owner(self) -> dict[str, dict[str, Record]]:
        """Return all records as they are now. Work in progress owns its record, and a scope those of finished work."""
        by_owner: dict[str, dict[str, Record]] = {}
        for key, record in (self._unclaimed | self._records).items():
            if isinstance(record, Record):
                by_owner.setdefault(key.rpartition(":")[0], {})[key] = record
            else:
                by_owner[key] = {key: record()}
        return by_owner

    def close(self) -> None:
        """Free the records. A span that outlasts the step may still refer to this object."""
        self._records.clear()
        self.followed.clear()
        self._unclaimed.clear()
