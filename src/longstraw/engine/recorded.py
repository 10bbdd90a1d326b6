"""What a snapshot has of a tree's spans and replays, and taking those up again. `StepState` explains the scheme."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstraw.engine.replay import Head
from longstraw.engine.span import Span
from longstraw.snapshots.record import Part, Record
from longstraw.snapshots.step_state import StepState

_TOLERANCE = 1e-4  # between the sums of two gradients that count as the same
_WITHOUT_PAGES = Record()  # the record of a span that no later work needed

ReplayOf = Callable[[Head, Sequence[Tensor]], Tensor]  # replays these responses through a head


class RecordedSpans:
    """Keeps a record of each span of one tree that the step reads."""

    def __init__(self, state: StepState, read_phase: str) -> None:
        self._state = state
        self._read_phase = read_phase

    def take_up(self, span: Span, kept_tokens: int) -> bool:
        """Give a new span what the snapshot has of it, and return whether it is to be read to its end.

        A span that was closed by then stays empty, as all work on it is recorded too.
        """
        if not self._state.is_active:
            return True
        for ancestor in span.lineage[:-1]:
            if len(ancestor.ids) and ancestor not in self._state.followed:  # an earlier step has read it
                self._state.keep(self._key(ancestor), partial(_record_of, ancestor))
        key = self._key(span)
        record = self._state.recall(key)
        if record and record.facts:
            span.restore(record, kept_tokens)
        self._state.keep(key, partial(_record_of, span))
        return record is None or bool(record.facts)

    def _key(self, span: Span) -> str:
        self._state.followed.add(span)
        return self._state.key("span", self._read_phase, span.digest, outlasts_scope=True)


def _record_of(span: Span) -> Record:
    return _WITHOUT_PAGES if span.is_closed or span.read_stop == span.start else span.as_record()


def replay_once(state: StepState, keys: Sequence[str], head: Head, responses: Sequence[Tensor], of: ReplayOf) -> Tensor:
    """Return the values of `head` for the responses, replaying only those that have no record under their keys.

    A recorded response's values are a leaf, so that the caller's backward pass adds nothing a second time.
    """
    records = [state.recall(key) for key in keys]
    new = [index for index, record in enumerate(records) if record is None]
    if len(new) == len(keys):
        return _replay_and_record(state, keys, head, responses, of)
    rows = {index: _recorded_values(state, record) for index, record in enumerate(records) if record}
    if new:  # the blocks have changed with the sizes
        own = [responses[index] for index in new]
        in_whole_block = _with_places(head, new, max(map(len, own)), max(map(len, responses)))
        values = _replay_and_record(state, [keys[index] for index in new], in_whole_block, own, of)
        rows |= {index: row[: len(responses[index])] for index, row in zip(new, values, strict=True)}
    return pad_sequence([rows[index] for index in range(len(keys))], batch_first=True)


def _replay_and_record(
    state: StepState, keys: Sequence[str], head: Head, responses: Sequence[Tensor], of: ReplayOf
) -> Tensor:
    if torch.is_grad_enabled():
        state.before_new_gradient()
    state.rest("replay")
    values = of(head, responses)
    rows = [row[: len(response)] for row, response in zip(values.detach(), responses, strict=True)]

    def record(gradient: Tensor | None) -> None:
        for index, (key, row) in enumerate(zip(keys, rows, strict=True)):
            parts = {"values": Part.of(row)}
            if gradient is not None:
                parts["gradient"] = Part.of(_sums(gradient[index, : len(row)]))
            state.keep(key, Record(parts=parts, has_gradient=gradient is not None))

    if values.requires_grad:
        values.register_hook(record)  # they count as done only once they are backpropagated
    else:
        record(None)
    return values


def _recorded_values(state: StepState, record: Record) -> Tensor:
    (values,) = record.parts["values"].load(state.device)
    if not record.has_gradient:
        return values
    (wanted,) = record.parts["gradient"].load(state.device)

    def check(gradient: Tensor) -> None:
        if ((_sums(gradient) - wanted).abs() > _TOLERANCE * wanted[1]).any():
            state.note_mismatch("holds the gradient of other rewards than the step has now")

    values.requires_grad_().register_hook(check)
    return values


def _sums(gradient: Tensor) -> Tensor:
    return torch.stack([gradient.sum(), gradient.abs().sum()])


def _with_places(head: Head, rows: Sequence[int], longest: int, longest_in_block: int) -> Head:
    """Return `head` for some rows of the block whose places it knows."""
    places = (torch.tensor(rows).unsqueeze(1) * longest_in_block + torch.arange(longest)).flatten()
    return lambda model, hidden, own: head(model, hidden, places.to(own.device)[own])
