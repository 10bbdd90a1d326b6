"""The decoder: a batch of slots, in each of which a row reads one token and draws the next, with no gradient.

Rows may follow different spans and have different lengths, and they come and go between steps. Each rank of a
context-parallel group runs all rows, over its own share of the pages and of the rows' blocks.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from longstraw.engine.decode.capture import CapturedSteps, Drawn
from longstraw.engine.decode.memory import DecodeMemory, LockstepMemory, SlotStates
from longstraw.engine.decode.row_store import RowStore
from longstraw.engine.decode.rows import Batch, BatchShape, Row
from longstraw.engine.decode.sampling import Noise, Sampling
from longstraw.engine.decode.seen import SeenTokens
from longstraw.engine.span import Progress
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.snapshots.record import Part, Record, in_folder
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.parallel_layout import part_of
from longstraw.state.pages import Tensors


class DrawnToken(NamedTuple):
    row: Row
    token: int
    logprob: float


class Decoder:
    """Use it inside `model.decoding()`."""

    def __init__(
        self,
        model: AttachedModel,
        sampling: Sampling,
        slots: int,
        *,
        row_tokens: int | None = None,
        spare_rows: int = 0,
        boundary_tokens: int = 0,
        captures: bool = False,
        compiles: bool = False,
    ) -> None:
        """Make room for `slots` rows and `spare_rows` more, of `row_tokens` each.

        A row keeps its recurrent state after every `boundary_tokens`, if that is not 0. `captures` allows CUDA graphs,
        and `compiles` the CPU's compiled attention kernel.
        """
        self._compiles = compiles
        self._model = model
        self._sampling = sampling
        self._most_slots = slots
        self._shard = SequenceShard(model.cp_group)
        self._is_lockstep = not model.decodes_from_tables
        self._boundary_tokens = boundary_tokens
        ranks = 1 if self._is_lockstep else model.cp_group.size  # those that hold rows' blocks
        self.store = RowStore(model, slots + spare_rows, row_tokens or sampling.max_new_tokens, ranks)
        self._pool = self.store.pool
        self._states = SlotStates(slots)
        self._noise = Noise(ceil_div(slots, model.cp_group.size), model.device)
        self._seen = None
        if sampling.repetition_penalty != 1:
            self._seen = SeenTokens(ceil_div(slots, model.cp_group.size), model.vocab_size, model.device)
        self._captured = None
        if captures and not self._is_lockstep:
            self._captured = CapturedSteps(self._states, model)

        self._slots: list[Row | None] = []
        self._batch: Batch | None = None
        self._rows_have_changed = True

    @property
    def rows(self) -> list[Row]:
        """The rows that are in a slot."""
        return [row for row in self._slots if row]

    @property
    def has_room(self) -> bool:
        """Whether another row can be added now."""
        rows = self.rows
        if self._is_lockstep and any(row.length for row in rows):
            return False
        return len(rows) < self._most_slots

    def can_add(self, row: Row) -> bool:
        """Return whether there is room for the row, and its rotary frequencies are those of the others."""
        return self.has_room and all(other.parent.rope_length == row.parent.rope_length for other in self.rows[:1])

    def add(self, row: Row) -> None:
        """Put a new row into a free slot, or a paused one, which then reads any tokens that it has been given since."""
        assert self.can_add(row) and row.length < len(row.ids)
        if row.carried is None:
            self.store.open(row, self.store.emptiest_rank)
        if None not in self._slots:
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot] = row
        self._states.load(slice(slot, slot + 1), row.carried or {})
        row.carried = None
        self._rows_have_changed = True

    def pause(self, row: Row) -> None:
        """Free a row's slot, and keep its state."""
        slot = self._slots.index(row)
        row.carried = self._states.copy_of(slice(slot, slot + 1))
        self._vacate(slot)

    def remove(self, row: Row) -> None:
        """Free the state of a row, whether it is in a slot or paused."""
        if row.carried is None:
            self._vacate(self._slots.index(row))
        self.store.close(row)

    def recurrent_state(self, row: Row, length: int) -> dict[int, Tensors]:
        """Return each recurrent layer's state after all that a row has read, or after one of its boundaries."""
        if length < row.length:
            return row.boundaries[length] if self._boundary_tokens else {}
        if row.carried is not None:
            return row.carried
        slot = self._slots.index(row)
        return self._states.copy_of(slice(slot, slot + 1))

    def read_given(self, row: Row, chunk_size: int, progress: Progress) -> None:
        """Have a paused row read all but its last token, a chunk at a time. Call it outside `model.decoding()`."""
        with self._model.running():
            while unread := len(row.ids) - 1 - row.length:
                room = chunk_size - row.length % chunk_size if self._boundary_tokens else chunk_size
                self.store.read(row, min(unread, room))
                self._keep_boundary(row)
                progress(0)

    def as_record(self, numbers: Mapping[Row, int]) -> Record:
        """Return its state between two steps, for a snapshot. No row may be paused, and each has one of `numbers`.

        It has the very slots and blocks, as another order would round otherwise.
        """
        stored = self.store.as_record(numbers)
        parts = in_folder("rows", stored.parts)
        for layer, tensors in self._states.of_layers(len(self._slots)).items():
            parts[f"recurrent/{layer}"] = Part(partial(iter, tensors), is_volatile=True)
        slots = [numbers[row] if row else None for row in self._slots]
        return Record({"most_slots": self._most_slots, "slots": slots, "store": stored.facts}, parts)

    def can_restore(self, facts: Mapping[str, Any]) -> bool:
        return facts["most_slots"] == self._most_slots

    def restore(self, record: Record, rows: Mapping[int, Row]) -> None:
        """Give a new decoder the state in a record. Its `rows`, by their numbers, have their tokens already."""
        self.store.restore(Record(record.facts["store"], record.parts_in("rows")), rows)
        self._slots = [rows.get(number) for number in record.facts["slots"]]
        for row in rows.values():
            row.carried, row.drawn = None, row.length
        for layer, part in record.parts_in("recurrent").items():
            self._states.store(int(layer), slice(len(self._slots)), tuple(part.load(self._model.device)))

    def forget_batch(self) -> None:
        """Build the next step's tables and graph anew, as pages have moved."""
        self._batch = None

    @torch.no_grad()
    def step(self) -> list[DrawnToken]:
        """Have each row read one token. Return the draws of those that have then read all of theirs."""
        captures = self._captures()
        batch = self._prepare(captures)
        self._prepare_noise(ahead=0)
        step = partial(self._forward_and_draw, batch)
        drawn, _ = self._captured.run(batch, step) if self._captured and captures else step()
        self._prepare_noise(ahead=1)  # a GPU is still busy with the step, so this takes none of its time

        draws = []
        results = drawn.tolist()  # the step's one wait for the device
        for row, (token, logprob) in zip(self._slots, results, strict=True):
            if row is None:
                continue
            row.length += 1
            self._keep_boundary(row)
            if row.length == len(row.ids):
                row.ids.append(int(token))
                row.drawn += 1
                draws.append(DrawnToken(row, int(token), logprob))
        return draws

    def _keep_boundary(self, row: Row) -> None:
        if self._boundary_tokens and row.length % self._boundary_tokens == 0:
            row.boundaries[row.length] = self.recurrent_state(row, row.length)

    def _forward_and_draw(self, batch: Batch) -> Drawn:
        """Run all rows through the layers. Each rank then draws for its share of them, and tells the others."""
        batch.tables.begin_step()
        positions = batch.tables.positions.unsqueeze(1)
        memories = partial(self._memory, batch)
        rope_length = self.rows[0].parent.rope_length
        hidden = self._model.hidden_states(batch.ids.unsqueeze(1), positions, memories, rope_length=rope_length)
        own = self._own_slots()
        logits = self._model.logits(hidden[own, 0])
        seen = self._seen.mask if self._seen else None
        tokens, logprobs = self._sampling.draw(logits, self._noise, batch.drawn[own], seen)
        drawn = torch.stack([tokens.double(), logprobs.double()], dim=1)  # a double holds any id exactly
        return self._shard.by_token(drawn[None, None], batch.shape.batch)[0, 0], logits

    def _own_slots(self) -> slice:
        """Return the slots for which this rank draws. All ranks have equally many, so the last may be a repeat."""
        group = self._model.cp_group
        first = part_of(len(self._slots), group.rank, group.size).start
        return slice(first, first + ceil_div(len(self._slots), group.size))

    def _prepare_noise(self, ahead: int) -> None:
        self._noise.prepare([(row.key, row.drawn + ahead) if row else None for row in self._slots[self._own_slots()]])

    def _memory(self, batch: Batch, layer: int) -> DecodeMemory:
        if self._is_lockstep:
            return LockstepMemory(layer, batch, self._pool, self._states, self._shard, self.rows)
        return DecodeMemory(layer, batch, self._pool, self._states, self._shard)

    def _captures(self) -> bool:
        """Return whether the next step can be a graph, which fetches no page and chooses no blocks."""
        if self._captured is None or not self._captured.is_usable:
            return False
        parents = {row.parent for row in self.rows}
        return all(piece.span.decodes_on_device for parent in parents for piece in parent.pieces)

    def _prepare(self, captures: bool) -> Batch:
        """Give each row a place for its next token, and bring the tables up to date."""
        rows = self.rows
        # A graph is recorded for one shape, so its batch shrinks only by halves.
        if len(rows) < len(self._slots) and (not captures or 2 * len(rows) <= len(self._slots)):
            self._close_gaps()
        for row in rows:
            self._rows_have_changed |= self.store.grow(row, row.length + 1)

        if self._batch is None or self._rows_have_changed:
            shape = self._least_shape()
            if self._batch is None or not _can_reuse(self._batch, shape, captures):
                shape = shape.with_room(self._pool.capacity) if captures else shape
                self._pool.clear_up_to(shape.extent)
                self._batch = Batch(shape, self._pool, self._model.device, self._compiles)
            self._batch.set_rows(self._slots, self._model.cp_group.rank)
            self._rows_have_changed = False
            if self._seen:
                self._seen.set_rows(self._slots[self._own_slots()])
        elif self._seen:
            self._seen.add_last_tokens(self._slots[self._own_slots()])
        self._batch.set_tokens(self._slots)
        return self._batch

    def _least_shape(self) -> BatchShape:
        """Return the batch's shape, after packing the pool if attention would read more free blocks than used ones."""
        shape = BatchShape.of(self._slots, self._pool.block_tokens)
        if shape.extent <= 2 * self.store.most_used:
            return shape
        self.store.pack()
        return BatchShape.of(self._slots, self._pool.block_tokens)

    def _close_gaps(self) -> None:
        """Move the last rows into the empty slots before them, and shorten the batch."""
        slots = self._slots
        while None in slots:
            row = slots.pop()
            if row is not None:
                gap = slots.index(None)
                slots[gap] = row
                self._states.load(slice(gap, gap + 1), self._states.copy_of(slice(len(slots), len(slots) + 1)))
        self._rows_have_changed = True

    def _vacate(self, slot: int) -> None:
        self._slots[slot] = None
        self._rows_have_changed = True


def _can_reuse(batch: Batch, least_shape: BatchShape, captures: bool) -> bool:
    """Return whether a batch's tables will do. A graph is costly to record, so its batch may have room to spare."""
    if captures:
        return least_shape.fits_in(batch.shape)
    return least_shape == batch.shape
