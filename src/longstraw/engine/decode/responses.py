"""The responses of one batch as they grow, and their record in a snapshot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.rows import Row
from longstraw.engine.span import Span
from longstraw.snapshots.record import Part, Record, in_folder
from longstraw.snapshots.step_state import StepState
from longstraw.state.gauges import HOST


@dataclass(frozen=True)
class Start:
    """The place where a response begins."""

    parent: Span
    last_token: int  # the token that follows `parent`
    key: int  # seeds the response's noise
    on_end: Callable[[Trajectory], None] = field(default=lambda response: None, compare=False)


class Responses:
    """Has one response for each of `starts`. Those that had ended in the step's snapshot end at once."""

    def __init__(self, starts: Sequence[Start], state: StepState | None = None) -> None:
        self.starts = starts
        self.state = state or StepState()
        self._rows = [Row(start.parent, start.key, [start.last_token]) for start in starts]
        self._numbers = {row: number for number, row in enumerate(self._rows)}
        self.by_row = {row: Trajectory(truncated=True) for row in self._rows}
        self._ended: dict[Row, Part] = {}  # in the order in which they ended
        self._key = ""
        if self.state.is_active:
            self._key = self.state.key("sample", [(each.parent.digest, each.last_token, each.key) for each in starts])
        self._saved = self.state.recall(self._key)
        if self._saved:
            for number, is_truncated in self._saved.facts["ended"]:
                self._load(self._rows[number], self._saved).truncated = is_truncated
                self.end(self._rows[number], self._saved.parts[f"response/{number}"])

    @property
    def unfinished(self) -> list[Row]:
        return [row for row in self._rows if row not in self._ended]

    def begin(self, decoder: Decoder) -> None:
        """Put the rows that the snapshot has in their slots, if `decoder` has as many. If not, they start again."""
        saved = self._saved
        if saved and saved.facts["decoder"] and decoder.can_restore(saved.facts["decoder"]):
            running = {number: self._rows[number] for number in saved.facts["running"]}
            for row in running.values():
                row.ids += self._load(row, saved).ids
            decoder.restore(Record(saved.facts["decoder"], saved.parts_in("decoder")), running)
        self.state.keep(self._key, partial(self._as_record, decoder))

    def end(self, row: Row, part: Part | None = None) -> None:
        self._ended[row] = part or Part(partial(_as_tensors, self.by_row[row]))
        self.starts[self._numbers[row]].on_end(self.by_row[row])

    def finish(self) -> None:
        """Let go of the decoder, as all have ended."""
        self.state.keep(self._key, self._as_record(None))

    def _as_record(self, decoder: Decoder | None) -> Record:
        numbers = self._numbers
        parts = {f"response/{numbers[row]}": part for row, part in self._ended.items()}
        ended = [[numbers[row], self.by_row[row].truncated] for row in self._ended]
        if decoder is None:
            return Record({"ended": ended, "running": [], "decoder": None}, parts)
        for row in decoder.rows:
            parts[f"response/{numbers[row]}"] = Part(partial(_as_tensors, self.by_row[row]), is_volatile=True)
        own = decoder.as_record(numbers)
        facts = {"ended": ended, "running": [numbers[row] for row in decoder.rows], "decoder": own.facts}
        return Record(facts, parts | in_folder("decoder", own.parts))

    def _load(self, row: Row, saved: Record) -> Trajectory:
        response = self.by_row[row]
        ids, logprobs = saved.parts[f"response/{self._numbers[row]}"].load(HOST)
        response.ids, response.logprobs = ids.tolist(), logprobs.tolist()
        return response


def _as_tensors(response: Trajectory) -> tuple[Tensor, Tensor]:
    return torch.tensor(response.ids, device=HOST), torch.tensor(response.logprobs, dtype=torch.float64, device=HOST)
