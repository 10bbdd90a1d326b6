"""Choosing the blocks of keys for sparse sampling, by the least and the greatest value of each channel in each."""

import math

import torch
from torch import Tensor

from longstraw.specs.tiles import KEY_BLOCK


class VisibleBlocks:
    """Chooses the blocks of one rank's keys in a span that sparse sampling attends to."""

    def __init__(self, visible_tokens: int | None, local_tokens: int, cp_size: int) -> None:
        self._local_tokens = local_tokens
        self._count = max(2, (visible_tokens or 0) // KEY_BLOCK // cp_size)  # two are the first and the last
        self.hides_any = bool(visible_tokens) and self._count * KEY_BLOCK < local_tokens
        self.bounds: dict[int, KeyBounds] = {}  # of the layers that hide blocks

    def add(self, layer: int, offset: int, keys: Tensor) -> None:
        if layer not in self.bounds:
            self.bounds[layer] = KeyBounds(self._local_tokens, keys)
        self.bounds[layer].add(offset, keys)

    def likeliest_offsets(self, layer: int, q: Tensor) -> Tensor:
        """Return the offsets of the tokens that scaled `[rows, heads, 1, width]` queries may attend to most."""
        bounds = self.bounds[layer]
        by_key_head = q.unflatten(1, (len(bounds.least), -1)).transpose(0, 1).flatten(1, 3)
        blocks = bounds.likeliest(by_key_head, self._count)
        offsets = (blocks.unsqueeze(1) * KEY_BLOCK + torch.arange(KEY_BLOCK, device=q.device)).flatten()
        return offsets[offsets < self._local_tokens]


class KeyBounds:
    """The bounds of one layer's keys in one span. Both are `[heads, blocks, width]`, and stay on the device."""

    def __init__(self, tokens: int, like: Tensor) -> None:
        _, heads, _, width = like.shape
        shape = (heads, math.ceil(tokens / KEY_BLOCK), width)
        self.least = like.new_full(shape, torch.inf)
        self.greatest = like.new_full(shape, -torch.inf)

    def add(self, offset: int, keys: Tensor) -> None:
        """Widen the bounds to cover `[1, heads, tokens, width]` of `keys`, which begin `offset` into the span."""
        blocks = torch.arange(offset, offset + keys.size(2), device=keys.device) // KEY_BLOCK
        index = blocks.view(1, -1, 1).expand_as(keys[0])
        self.least.scatter_reduce_(1, index, keys[0], "amin")
        self.greatest.scatter_reduce_(1, index, keys[0], "amax")

    def likeliest(self, q: Tensor, count: int) -> Tensor:
        """Return the `count` blocks, in order, that the queries may attend to most, with the first and the last.

        `q` is `[heads, queries, width]`, scaled. No key of a block scores above the sum over channels of the larger
        of q * least and q * greatest (Quest, arXiv 2406.10774).
        """
        ceilings = q.clamp(max=0) @ self.least.mT + q.clamp(min=0) @ self.greatest.mT
        weights = ceilings.float().softmax(-1).sum((0, 1))
        weights[0] = weights[-1] = torch.inf
        return weights.topk(count).indices.sort().values
