"""The decoder: a batch of slots, in each of which a row reads one token and draws the next, with no gradient.

Rows may follow different spans and have different lengths, and they come and go between steps. Each rank of a
context-parallel group runs all rows, over its own share of the pages and of the rows' blocks.
"""

from functools import partial
from typing import NamedTuple

import torch

from longstraw.engine.decode.capture import CapturedSteps, Drawn
from longstraw.engine.decode.memory import DecodeMemory, LockstepMemory, SlotStates
from longstraw.engine.decode.rows import Batch, BatchShape, Row
from longstraw.engine.decode.sampling import Noise, Sampling
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.parallel_layout import part_of
from longstraw.specs.tiles import decode_block_tokens
from longstraw.state.pages import Tensors
from longstraw.state.pool import BlockPool


class Draw(NamedTuple):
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
        paused_rows: int = 0,
        captures: bool = False,
        compiles: bool = False,
    ) -> None:
        """Make room for `slots` rows and `paused_rows` more, of `row_tokens` each.

        `captures` allows CUDA graphs, and `compiles` the CPU's compiled attention kernel.
        """
        self._compiles = compiles
        self._model = model
        self._sampling = sampling
        self._most_slots = slots
        self._share = SequenceShard(model.cp_group)
        self._is_lockstep = not all(layer.decodes_from_tables for layer in model.layers)
        self._ranks = 1 if self._is_lockstep else model.cp_group.size  # those that hold rows' blocks

        row_tokens = row_tokens or sampling.max_new_tokens
        block_tokens = decode_block_tokens(row_tokens, model.device.type == "cuda")
        rows_per_rank = ceil_div(slots + paused_rows, self._ranks)
        capacity = rows_per_rank * ceil_div(row_tokens, block_tokens)
        # Every rank follows all ranks' blocks, so that all take the same shapes and record graphs at the same steps.
        self._pools = [BlockPool(capacity, block_tokens) for _ in range(model.cp_group.size)]
        self._pool = self._pools[model.cp_group.rank]  # the only one that holds tensors
        self._states = SlotStates(slots)
        self._noise = Noise(ceil_div(slots, model.cp_group.size), model.device)
        self._captured = None
        if captures and not self._is_lockstep:
            self._captured = CapturedSteps(self._states, model)

        self._slots: list[Row | None] = []
        self._rows_by_rank: list[list[Row]] = [[] for _ in range(self._ranks)]  # in a slot, or paused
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

    def add(self, row: Row) -> None:
        """Put a new row into a free slot, or a paused one, which then reads any tokens that it has been given since."""
        assert self.has_room and row.length < len(row.ids)
        if row.carried is None:
            row.rank = min(range(self._ranks), key=lambda rank: len(self._rows_by_rank[rank]))
            self._rows_by_rank[row.rank].append(row)
        if None not in self._slots:
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot] = row
        self._states.load(slice(slot, slot + 1), row.parent.last_boundaries() if row.carried is None else row.carried)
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
        self._rows_by_rank[row.rank].remove(row)
        self._pools[row.rank].give_back(row.blocks)
        row.blocks, row.carried = [], None

    def state_of(self, row: Row) -> tuple[dict[int, Tensors], dict[int, Tensors]]:
        """Return what a paused row on a single rank has read: each layer's paged state, and its recurrent state."""
        assert row.carried is not None and self._share.is_alone
        paged = {}
        for layer, tensors in self._pool.layers.items():
            by_head = (tensor[row.blocks].transpose(0, 1).flatten(1, 2) for tensor in tensors)
            paged[layer] = tuple(tensor[None, :, : row.length] for tensor in by_head)
        return paged, row.carried

    @torch.no_grad()
    def step(self) -> list[Draw]:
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
            if row.length == len(row.ids):
                row.ids.append(int(token))
                row.drawn += 1
                draws.append(Draw(row, int(token), logprob))
        return draws

    def _forward_and_draw(self, batch: Batch) -> Drawn:
        """Run all rows through the layers. Each rank then draws for its share of them, and tells the others."""
        batch.tables.begin_step()
        positions = batch.tables.positions.unsqueeze(1)
        hidden = self._model.hidden_states(batch.ids.unsqueeze(1), positions, partial(self._memory, batch))
        own = self._own_slots()
        logits = self._model.logits(hidden[own, 0])
        tokens, logprobs = self._sampling.draw(logits, self._noise, batch.drawn[own])
        drawn = torch.stack([tokens.double(), logprobs.double()], dim=1)  # a double holds any id exactly
        return self._share.by_token(drawn[None, None], batch.shape.batch)[0, 0], logits

    def _own_slots(self) -> slice:
        """Return the slots for which this rank draws. All ranks have equally many, so the last may be a repeat."""
        group = self._model.cp_group
        first = part_of(len(self._slots), group.rank, group.size).start
        return slice(first, first + ceil_div(len(self._slots), group.size))

    def _prepare_noise(self, ahead: int) -> None:
        self._noise.prepare([(row.key, row.drawn + ahead) if row else None for row in self._slots[self._own_slots()]])

    def _memory(self, batch: Batch, layer: int) -> DecodeMemory:
        if self._is_lockstep:
            return LockstepMemory(layer, batch, self._pool, self._states, self._share, self.rows)
        return DecodeMemory(layer, batch, self._pool, self._states, self._share)

    def _captures(self) -> bool:
        """Return whether the next step can be a graph, which fetches no page and chooses no blocks."""
        if self._captured is None or not self._captured.is_usable:
            return False
        parents = {row.parent for row in self.rows}
        return all(span.decodes_on_device for parent in parents for span in parent.lineage)

    def _prepare(self, captures: bool) -> Batch:
        """Give each row a place for its next token, and bring the tables up to date."""
        rows = self.rows
        # A graph is recorded for one shape, so its batch shrinks only by halves.
        if len(rows) < len(self._slots) and (not captures or 2 * len(rows) <= len(self._slots)):
            self._close_gaps()
        for row in rows:
            if row.length % self._pool.block_tokens == 0:
                self._rows_have_changed = True
                row.blocks.append(self._pools[row.rank].take())

        if self._batch is None or self._rows_have_changed:
            shape = self._least_shape()
            if self._batch is None or not (
                shape.fits_in(self._batch.shape) if captures else shape == self._batch.shape
            ):
                shape = shape.with_room(self._pool.capacity) if captures else shape
                self._pool.clear_up_to(shape.extent)
                self._batch = Batch(shape, self._pool, self._model.device, self._compiles)
            self._batch.set_rows(self._slots, self._model.cp_group.rank)
            self._rows_have_changed = False
        self._batch.set_tokens(self._slots)
        return self._batch

    def _least_shape(self) -> BatchShape:
        """Return the batch's shape, after packing the pool if attention would read more free blocks than used ones."""
        shape = BatchShape.of(self._slots, self._pool.block_tokens)
        if shape.extent <= 2 * max(pool.used for pool in self._pools):
            return shape
        for pool, rows in zip(self._pools, self._rows_by_rank, strict=False):
            pool.pack([row.blocks for row in rows])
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
