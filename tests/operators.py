"""Recording the operators that torch runs, and the collectives of a rank."""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longstraw.parallel.groups import RankGroup

aten = torch.ops.aten
WAITING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.masked_select,
    aten._unique2,
    aten.unique_consecutive,
)
# Like views, these launch nothing.
FREE = (aten._unsafe_view, aten.empty, aten.empty_like, aten.new_empty, aten.scalar_tensor)


class Operators(TorchDispatchMode):
    """Lists each operator that is not a view, with the shapes of its tensors. Pass `mark` as a sampler's `progress`."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._marks = []

    def __torch_dispatch__(self, op, _types, given=(), named=None):
        if not (op.is_view or op.overloadpacket in FREE):
            tensors = [leaf for leaf in tree_leaves((given, named)) if isinstance(leaf, torch.Tensor)]
            self.calls.append((op.overloadpacket, [tuple(tensor.shape) for tensor in tensors]))
        return op(*given, **(named or {}))

    def mark(self, _count):
        self._marks.append(len(self.calls))

    @property
    def by_token(self):
        """The calls of each token but the first."""
        return [self.calls[start:stop] for start, stop in pairwise(self._marks)]

    def count(self, op):
        return sum(called is op for called, _ in self.calls)


class Mirrored(RankGroup):
    """One of two ranks, whose peer always has the same tensors. It counts the collectives."""

    def __init__(self, rank=0):
        super().__init__()
        self.rank, self.size, self.collectives = rank, 2, 0

    def all_gather_json(self, value):
        return [value, value]

    def _run(self, _collective, tensor, *arguments):
        self.collectives += 1
        if arguments:
            tensor.view(-1, arguments[0].numel()).copy_(arguments[0].view(-1))
