"""Decoding with sharded weights where they lie: every rank multiplies by its own rows, and only activations travel.

A rank computes for the rows of all replicas, whether or not its own is decoding. All shapes follow from the number of
rows that the scheduler's round has agreed on, so nothing waits for the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import local_tensor, rows_per_rank
from longstraw.parallel.world import World
from longstraw.specs.arithmetic import ceil_div


class RowExchange:
    """Brings all ranks' rows to each rank, and the results back."""

    def __init__(self, world: World, is_divided: bool = False) -> None:
        """The ranks of a context-parallel group have the same rows, unless those are `is_divided` among them."""
        self._group = world.world_group
        self._scheduler = world.scheduler
        self._sharers = 1 if is_divided else world.layout.cp_size
        self._parts = world.layout.cp_size if is_divided else 1
        self._is_shared_by_all = self._sharers == self._group.size

    def gathered(self, rows: Tensor) -> Tensor:
        """Return each distinct set of rows, end to end. Each is padded with zeros to the most that any has."""
        if self._is_shared_by_all:
            return rows
        most = ceil_div(self._scheduler.most_rows, self._parts)
        padded = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
        return self._group.all_gather(padded)[:: self._sharers].flatten(0, 1)

    def joined(self, columns: Tensor, rows: int) -> Tensor:
        """Given this rank's columns of the result for `gathered`, return all columns for its own so many rows."""
        if self._is_shared_by_all:
            by_rank = self._group.all_gather(columns)
        else:
            by_set = columns.unflatten(0, (self._group.size // self._sharers, -1))
            by_rank = self._group.all_to_all(by_set.repeat_interleave(self._sharers, dim=0))
        return by_rank[:, :rows].transpose(0, 1).flatten(1)

    def summed(self, terms: Tensor, rows: int) -> Tensor:
        """Given this rank's term of the result for `gathered`, return the sum for its own so many rows."""
        total = terms.float().contiguous()
        self._group.all_reduce([total])
        first = self._group.rank // self._sharers * (len(total) * self._sharers // self._group.size)
        return total[first : first + rows].to(terms.dtype)


class InPlaceLayer:
    """A linear layer or an embedding whose weight is sharded by rows."""

    def __init__(self, module: Any, world: World, is_divided: bool) -> None:
        self.module = module
        self._weight = module.weight
        self._scheduler = world.scheduler
        self._exchange = RowExchange(world, is_divided)
        self._rows_per_rank = rows_per_rank(len(self._weight), world.world_group.size)
        self._first = world.world_group.rank * self._rows_per_rank
        like = local_tensor(self._weight).detach()
        self._compute: Callable[[Tensor], Tensor]
        if isinstance(module, nn.Embedding):
            self._compute, nothing = self._embed, like.new_empty(0, dtype=torch.long)
        elif isinstance(module, nn.Linear):
            self._compute, nothing = self._multiply_by_outputs, like.new_empty(0, self._weight.size(1))
        else:  # transformers' Conv1D, whose weight has a row for each input
            self._compute, nothing = self._multiply_by_inputs, like.new_empty(0, len(self._weight))
        self._number = world.scheduler.register(torch.no_grad()(partial(self._compute, nothing)))

    def forward(self, x: Tensor) -> Tensor:
        leading = x.shape if isinstance(self.module, nn.Embedding) else x.shape[:-1]
        out = self._scheduler.run(self._number, partial(self._compute, x.flatten(0, len(leading) - 1)))
        if getattr(self.module, "bias", None) is not None:
            out = out + self.module.bias
        return out.unflatten(0, leading)

    def _multiply_by_outputs(self, x: Tensor) -> Tensor:
        own = local_tensor(self._weight)
        columns = pad(linear(self._exchange.gathered(x), own), (0, self._rows_per_rank - len(own)))
        return self._exchange.joined(columns, len(x))[:, : len(self._weight)].contiguous()

    def _multiply_by_inputs(self, x: Tensor) -> Tensor:
        own = local_tensor(self._weight)
        return self._exchange.summed(self._exchange.gathered(x).narrow(1, self._first, len(own)) @ own, len(x))

    def _embed(self, ids: Tensor) -> Tensor:
        """Run the module's own forward, which may scale, on this rank's rows."""
        module, own = self.module, local_tensor(self._weight)
        local_ids = self._exchange.gathered(ids) - self._first
        within = local_ids.clamp(0, len(own) - 1)
        parameters = parameter_slots(module)
        before = parameters["weight"], module.padding_idx
        parameters["weight"], module.padding_idx = own, None
        try:
            found = type(module).forward(module, within)
        finally:
            parameters["weight"], module.padding_idx = before
        return self._exchange.summed(found * (within == local_ids).unsqueeze(1), len(ids))
