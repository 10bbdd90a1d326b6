"""The pool in which the decoder keeps the state of the responses' own tokens, in blocks that any row may take."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from longstraw.state.pages import Tensors


class BlockPool:
    """Holds `capacity` blocks of `block_tokens` tokens in every layer, and one more that is written and never read.

    A row's blocks need not be neighbours, so a row grows, pauses and ends without any copy. Free blocks are handed out
    lowest first, which keeps those in use at the front. Attention reads only the first `extent`.
    """

    def __init__(self, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.block_tokens = block_tokens
        self.scratch_block = capacity
        self._free = list(range(capacity))  # a heap
        self._layers: dict[int, Tensors] = {}
        self.strides: dict[int, int] = {}  # by layer. Every token has a place, but only a block's last one counts.
        self._cleared = 0  # the blocks before this one hold finite numbers, as even masked keys must

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    @property
    def layers(self) -> dict[int, Tensors]:
        """The tensors of each layer that has stored any, each `[blocks, heads, block_tokens, width]`."""
        return self._layers

    def take(self) -> int:
        """Return a free block."""
        if not self._free:
            raise MemoryError("the decoder's pool has no free block")
        return heapq.heappop(self._free)

    def take_these(self, blocks: Sequence[int]) -> None:
        self._free = sorted(set(self._free).difference(blocks))

    def give_back(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free, block)

    def clear_up_to(self, extent: int) -> None:
        """Make the first `extent` blocks safe to attend to. On a CPU, the others take no memory until then."""
        if extent <= self._cleared:
            return
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[self._cleared : extent].zero_()
        self._cleared = extent

    def write(self, layer: int, blocks: Tensor, offsets: Tensor, tensors: Tensors, stride: int = 1) -> None:
        """Store one token of each row, given as `[rows, heads, 1, width]`, at its block and its offset in that."""
        if layer not in self._layers:
            self._layers[layer] = tuple(map(self._allocate, tensors))
            self.strides[layer] = stride
        for held, tensor in zip(self._layers[layer], tensors, strict=True):
            held[blocks, :, offsets] = tensor.squeeze(2)

    def pack(self, block_lists: Sequence[list[int]]) -> None:
        """Move the blocks in use, which are those of `block_lists`, to the front. The lists are updated in place."""
        used = self.used
        sources, targets = [], []
        for blocks in block_lists:
            for index, block in enumerate(blocks):
                if block >= used:
                    blocks[index] = self.take()
                    sources.append(block)
                    targets.append(blocks[index])
        self.give_back(sources)
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[targets] = tensor[sources]

    def _allocate(self, like: Tensor) -> Tensor:
        _, heads, _, width = like.shape
        tensor = torch.empty(self.capacity + 1, heads, self.block_tokens, width, dtype=like.dtype, device=like.device)
        tensor[: self._cleared].zero_()
        return tensor
