"""The state of the decoder's rows, whether they are in a slot or paused: whose blocks hold it, and copying it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor

from longstraw.engine.chunk import run_chunk
from longstraw.engine.decode.rows import Row
from longstraw.engine.memory import LayerState
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.snapshots.record import Part, Record
from longstraw.specs.arithmetic import block_ends, ceil_div
from longstraw.specs.tiles import decode_block_tokens
from longstraw.state.pages import Boundary, OwnPage, Page, Tensors
from longstraw.state.pool import BlockPool


class RowStore:
    """Has room for `rows` rows of `row_tokens` tokens. Each row lies on one of the first `ranks` ranks of its group."""

    def __init__(self, model: AttachedModel, rows: int, row_tokens: int, ranks: int) -> None:
        self._model = model
        self._cp_group = model.cp_group
        self.block_tokens = decode_block_tokens(row_tokens, model.device.type == "cuda")
        self.capacity = ceil_div(rows, ranks) * self.blocks_for(row_tokens)  # the blocks of one rank
        # Every rank follows all ranks' blocks, so that all take the same shapes and record graphs at the same steps.
        self._pools = [BlockPool(self.capacity, self.block_tokens) for _ in range(model.cp_group.size)]
        self.pool = self._pools[model.cp_group.rank]  # the only one that holds tensors
        self._rows_by_rank: list[list[Row]] = [[] for _ in range(ranks)]

    @property
    def most_used(self) -> int:
        """The blocks in use on the rank that uses most."""
        return max(pool.used for pool in self._pools)

    @property
    def emptiest_rank(self) -> int:
        return min(range(len(self._rows_by_rank)), key=lambda rank: len(self._rows_by_rank[rank]))

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_tokens)

    def open(self, row: Row, rank: int) -> None:
        """Take a row that has read nothing. It is paused."""
        row.rank = rank
        row.carried = row.parent.last_boundaries()
        self._rows_by_rank[rank].append(row)

    def close(self, row: Row) -> None:
        self._rows_by_rank[row.rank].remove(row)
        self._pools[row.rank].give_back(row.blocks)
        row.blocks, row.carried, row.boundaries, row.saved = [], None, {}, {}

    def grow(self, row: Row, tokens: int) -> bool:
        """Give a row blocks for so many tokens in all, and return whether it needed any."""
        missing = self.blocks_for(tokens) - len(row.blocks)
        row.blocks += [self._pools[row.rank].take() for _ in range(missing)]
        return missing > 0

    def pack(self) -> None:
        """Move the blocks in use to the front of each pool."""
        for pool, rows in zip(self._pools, self._rows_by_rank, strict=False):
            pool.pack([row.blocks for row in rows])

    def copy(self, source: Row, target: Row, length: int, carried: dict[int, Tensors]) -> None:
        """Give a new row on the same rank the first `length` tokens of another, after which the state is `carried`."""
        self._grow_to_write(target, length)
        if self._holds(target):
            for tensors in self.pool.layers.values():
                for tensor in tensors:
                    tensor[target.blocks] = tensor[source.blocks[: len(target.blocks)]]
        target.length = length
        target.carried = carried
        target.boundaries = {at: state for at, state in source.boundaries.items() if at <= length}

    @torch.no_grad()
    def read(self, row: Row, count: int) -> None:
        """Have a paused row read its next `count` tokens in one pass, outside `model.decoding()`."""
        self._grow_to_write(row, row.length + count)
        ids = torch.tensor(row.ids[row.length : row.length + count])
        history = _RowHistory(self, row, row.parent.stop + row.length, row.parent.rope_length)
        states, _ = run_chunk(self._model, history, ids, history.stop)

        places = self._places(row, range(row.length, row.length + count))
        row.carried = {}
        for state in states:
            if state.paged:
                whole = (self._by_token(tensor, history.stop, count, state.stride) for tensor in state.tensors)
                self.pool.write(state.layer, *places, tuple(tensor.transpose(0, 2) for tensor in whole), state.stride)
            else:
                row.carried[state.layer] = tuple(tensor.clone() for tensor in state.tensors)
        row.length += count

    def paged_state(self, row: Row, tokens: range) -> Iterator[LayerState]:
        """Yield each layer's state for this rank's shard of some of a row's tokens, as a span stores a chunk's."""
        shard = SequenceShard.of(self._cp_group, len(tokens))
        first = row.parent.stop + tokens.start + shard.own(len(tokens)).start
        for layer, held in self.pool.layers.items():
            if self._holds(row):
                whole = self._gather(row, layer, tokens)
            else:
                whole = tuple(each.new_zeros(1, each.size(1), len(tokens), each.size(3)) for each in held)
            self._cp_group.all_reduce(whole)
            stride = self.pool.strides[layer]
            own = (shard.trim(shard.take(tensor, 2), 2) for tensor in whole)
            yield LayerState(layer, tuple(_at_block_ends(each, first, stride) for each in own), True, stride)

    def page(self, row: Row, layer: int) -> Page | None:
        """Return all that a row has read as one page, or None if this rank has none of it."""
        first, stride = row.parent.stop, self.pool.strides.get(layer, 1)
        positions = block_ends(range(first, first + row.length), stride)
        if not (positions and self._holds(row)):
            return None
        tensors = tuple(_at_block_ends(each, first, stride) for each in self._gather(row, layer, range(row.length)))
        return _RowPage(row.parent.local_stop(stride), tensors, stride=stride, positions=positions)

    def as_record(self, numbers: Mapping[Row, int]) -> Record:
        """Return the rows' state for a snapshot. Each row gets a new part for the tokens since the last snapshot."""
        parts: dict[str, Part] = {}
        rows = []
        for row in chain.from_iterable(self._rows_by_rank):
            rows.append([numbers[row], row.rank, row.length, list(row.blocks)])
            tokens = range(max(row.saved, default=0), row.length)
            if tokens and self._holds(row):
                row.saved[row.length] = Part(partial(self._gather_layers, row, tokens), group="rows", is_volatile=True)
            parts |= {f"{numbers[row]}/{stop}": part for stop, part in row.saved.items()}
        layers = [[layer, self.pool.strides[layer], len(tensors)] for layer, tensors in self.pool.layers.items()]
        return Record({"rows": rows, "layers": layers}, parts)

    def restore(self, record: Record, rows: Mapping[int, Row]) -> None:
        """Give new rows, by their numbers, the blocks that they had in a snapshot."""
        for number, rank, length, blocks in record.facts["rows"]:
            row = rows[number]
            self.open(row, rank)
            self._pools[rank].take_these(blocks)
            row.length, row.blocks = length, list(blocks)
            self._grow_to_write(row, length)
            for stop, part in record.parts_in(str(number)).items():
                places = self._places(row, range(max(row.saved, default=0), int(stop)))
                tensors = (tensor.transpose(0, 2) for tensor in part.load(self._model.device))
                for layer, stride, count in record.facts["layers"]:
                    self.pool.write(layer, *places, tuple(islice(tensors, count)), stride)
                row.saved[int(stop)] = part

    def _places(self, row: Row, tokens: range) -> tuple[Tensor, Tensor]:
        """Return the block of each of a row's tokens on this rank, and its offset in that."""
        indices = torch.arange(tokens.start, tokens.stop)
        blocks = torch.tensor(row.blocks)[indices // self.block_tokens]
        if not self._holds(row):
            blocks.fill_(self.pool.scratch_block)
        return blocks.to(self._model.device), (indices % self.block_tokens).to(self._model.device)

    def _gather_layers(self, row: Row, tokens: range) -> Iterator[Tensor]:
        for layer in self.pool.layers:
            yield from self._gather(row, layer, tokens)

    def _holds(self, row: Row) -> bool:
        return row.rank == self._cp_group.rank

    def _grow_to_write(self, row: Row, tokens: int) -> None:
        self.grow(row, tokens)
        self.pool.clear_up_to(max(row.blocks, default=-1) + 1)  # or the next step would clear what is written now

    def _gather(self, row: Row, layer: int, tokens: range) -> Tensors:
        first, offset = divmod(tokens.start, self.block_tokens)
        blocks = row.blocks[first : self.blocks_for(tokens.stop)]
        by_head = (tensor[blocks].transpose(0, 1).flatten(1, 2) for tensor in self.pool.layers[layer])
        return tuple(tensor[None, :, offset : offset + len(tokens)] for tensor in by_head)

    def _by_token(self, own: Tensor, start: int, count: int, stride: int) -> Tensor:
        """Join the ranks' state for `count` tokens from position `start` on, with zeros where no block ends."""
        shard = SequenceShard.of(self._cp_group, count)
        padded = own.new_zeros(1, own.size(1), ceil_div(count, self._cp_group.size), own.size(3))
        _at_block_ends(shard.trim(padded, 2), start + shard.own(count).start, stride).copy_(own)
        return shard.whole(padded, 2)


def _at_block_ends(by_token: Tensor, first: int, stride: int) -> Tensor:
    """Return a view of the entries that end a block. The tensor's first token is at position `first`."""
    ends = block_ends(range(first, first + by_token.size(2)), stride)
    return by_token[:, :, ends.start - first :: stride]


@dataclass(frozen=True)
class _RowPage(OwnPage):
    positions: range = range(0)

    @property
    def runs(self) -> list[range]:
        return [self.positions]


@dataclass
class _RowHistory:
    """What the next tokens of a paused row can see."""

    store: RowStore
    row: Row
    stop: int
    rope_length: int

    def pages(self, layer: int, since: int, before: int) -> Iterable[Page]:
        yield from self.row.parent.pages(layer, since, before)
        if page := self.store.page(self.row, layer):
            yield page

    def boundary(self, layer: int, position: int) -> Boundary | None:
        tensors = (self.row.carried or {}).get(layer)
        return Boundary(tensors, None) if tensors else None
