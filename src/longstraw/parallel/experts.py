"""Routed experts that are divided among all ranks. Each token goes to its experts' ranks and back, all to all."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import gradient_of, held
from longstraw.parallel.world import World


class Experts:
    """Their rank keeps no graph, as it may be serving another team. The backward pass sends the inputs again."""

    def __init__(self, module: Any, width: int, world: World) -> None:
        self.module, self._world_group, self._scheduler = module, world.world_group, world.scheduler
        self._weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        self._count = module.num_experts // world.world_group.size
        like = held(next(iter(self._weights.values())))
        rows, choices = like.new_empty(0, width), like.new_empty(0, dtype=torch.long)
        self._forward = world.scheduler.offer(partial(self._visit, choices, rows))
        self._backward = world.scheduler.offer(partial(self._visit, choices, rows, rows))

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """As the stock module's: `hidden` is `[tokens, width]`, and the others are `[tokens, chosen]`."""
        anchors = [hidden.new_empty(0, requires_grad=True)] if self._trained else []
        outputs = _Visit.apply(self, hidden, choices, *anchors)
        return (outputs * weights.unsqueeze(2)).sum(1).to(hidden.dtype)

    def run(self, hidden: Tensor, choices: Tensor, gradient: Tensor | None = None) -> Tensor:
        """`[tokens, chosen, width]`: each chosen expert's output, or given its gradient, that of its input."""
        rows = [
            hidden.repeat_interleave(choices.size(1), dim=0),
            *([] if gradient is None else [gradient.flatten(0, 1)]),
        ]
        number = self._forward if gradient is None else self._backward
        return self._scheduler.run(number, partial(self._visit, choices.flatten().long(), *rows)).unflatten(
            0, choices.shape
        )

    @torch.no_grad()
    def _visit(self, choices: Tensor, *rows: Tensor) -> Tensor:
        order, size = choices.argsort(stable=True), self._world_group.size
        counts = choices.bincount(minlength=size * self._count).view(size, self._count).cpu()
        arriving = self._world_group.all_to_all(counts)
        sent, received = counts.sum(1).tolist(), arriving.sum(1).tolist()
        own_choices = torch.arange(self._count).repeat(size).repeat_interleave(arriving.flatten()).to(choices.device)
        arrived = [self._world_group.all_to_all(each[order], sent, received) for each in rows]
        compute: Any = self._outputs if len(rows) == 1 else self._gradient
        results = compute(own_choices, *arrived) if len(own_choices) else arrived[0]
        return torch.empty_like(rows[0]).index_copy_(0, order, self._world_group.all_to_all(results, received, sent))

    def _outputs(self, choices: Tensor, rows: Tensor, leaves: dict[str, Tensor] | None = None) -> Tensor:
        with self._holding_own(leaves or {}):
            return type(self.module).forward(self.module, rows, choices.unsqueeze(1), rows.new_ones(len(rows), 1))

    def _gradient(self, choices: Tensor, rows: Tensor, gradient: Tensor) -> Tensor:
        leaves = {name: held(weight).detach().requires_grad_() for name, weight in self._trained.items()}
        # This may run inside a checkpointed call, whose hooks must not see these tensors.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            outputs = self._outputs(choices, rows.requires_grad_(), leaves)
            of_rows, *of_weights = torch.autograd.grad(outputs, [rows, *leaves.values()], gradient)
        for weight, own in zip(self._trained.values(), of_weights, strict=True):
            gradient_of(weight).add_(own)
        return of_rows

    @contextmanager
    def _holding_own(self, leaves: dict[str, Tensor]) -> Iterator[None]:
        """The stock module, as if it had no other experts."""
        count, parameters = self.module.num_experts, parameter_slots(self.module)
        self.module.num_experts = self._count
        parameters.update({name: held(weight).detach() for name, weight in self._weights.items()} | leaves)
        try:
            yield
        finally:
            self.module.num_experts = count
            parameters.update(self._weights)


class _Visit(torch.autograd.Function):
    """An anchor stands for the experts' own weights, so that there is a backward pass wherever they are trained."""

    @staticmethod
    def forward(ctx: Any, experts: Experts, hidden: Tensor, choices: Tensor, *_anchors: Tensor) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(hidden, choices)
        return experts.run(hidden, choices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden = ctx.experts.run(*ctx.saved_tensors, gradient).sum(1)
        return None, of_hidden, *[None] * (len(ctx.needs_input_grad) - 2)
