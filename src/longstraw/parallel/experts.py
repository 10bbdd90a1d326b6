"""Expert parallelism: routed experts are divided among all ranks, and tokens go to their experts' ranks and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from longstraw.compat.registries import parameter_slots
from longstraw.parallel.shards import local_gradient, local_tensor, rows_per_rank
from longstraw.parallel.tensor_parallel import RowExchange
from longstraw.parallel.world import World


class ParallelExperts:
    """One layer's routed experts, of which each rank holds a run.

    An expert's rank keeps no graph, since it may be serving another replica. The backward pass sends the inputs again.
    """

    def __init__(self, module: Any, width: int, chosen: int, world: World) -> None:
        self.module = module
        self._world_group = world.world_group
        self._scheduler = world.scheduler
        self._weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        self._experts_per_rank = rows_per_rank(module.num_experts, world.world_group.size)
        self._exchange = RowExchange(world)

        # When only other ranks need these experts, this one takes part with no tokens of its own.
        like = local_tensor(next(iter(self._weights.values())))
        self._own_experts = len(like)  # the last rank may have fewer
        no_rows = like.new_empty(0, width)
        no_choices = like.new_empty(0, dtype=torch.long)
        self._forward_number = world.scheduler.register(partial(self._dispatch, no_choices, no_rows))
        self._backward_number = world.scheduler.register(partial(self._dispatch, no_choices, no_rows, no_rows))
        nothing = (no_rows, no_choices.view(0, chosen), like.new_empty(0, chosen))
        self._decoding_number = world.scheduler.register(partial(self._decode, *nothing))

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Replace the stock module's forward. `hidden` is `[tokens, width]`, and the others are `[tokens, chosen]`."""
        anchors = [hidden.new_empty(0, requires_grad=True)] if self._trained else []
        outputs = _ExpertsFunction.apply(self, hidden, choices, *anchors)
        return (outputs * weights.unsqueeze(2)).sum(1).to(hidden.dtype)

    def decoding_forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Compute `forward` for a few rows with no gradient, in shapes that do not depend on the choices."""
        return self._scheduler.run(self._decoding_number, partial(self._decode, hidden, choices, weights))

    def run(self, hidden: Tensor, choices: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return each chosen expert's output or, given the output's `gradient`, the gradient of the expert's input.

        The result and `gradient` are `[tokens, chosen, width]`.
        """
        rows = [hidden.repeat_interleave(choices.size(1), dim=0)]
        number = self._forward_number
        if gradient is not None:
            rows.append(gradient.flatten(0, 1))
            number = self._backward_number
            self._scheduler.begin_backward()
        results = self._scheduler.run(number, partial(self._dispatch, choices.flatten().long(), *rows))
        return results.unflatten(0, choices.shape)

    @torch.no_grad()
    def _decode(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Run this rank's experts on every row. A choice of another rank's expert gets a weight of zero."""
        rows = len(hidden)
        hidden, choices, weights = map(self._exchange.gathered, (hidden, choices.long(), weights.float()))
        if not len(hidden):
            return hidden
        local_choices = choices - self._world_group.rank * self._experts_per_rank
        within = local_choices.clamp(0, self._own_experts - 1)
        with self._with_local_experts_only({}):
            terms = type(self.module).forward(self.module, hidden, within, weights * (within == local_choices))
        return self._exchange.summed(terms, rows)

    @torch.no_grad()
    def _dispatch(self, choices: Tensor, inputs: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Send each row to its expert's rank, compute the rows that arrive here, and send the results back."""
        group = self._world_group
        order = choices.argsort(stable=True)
        # Both are [ranks, experts of one rank].
        sent_counts = choices.new_zeros(group.size, self._experts_per_rank)
        sent_counts.view(-1).index_add_(0, choices, torch.ones_like(choices))
        received_counts = group.all_to_all(sent_counts)
        sent, received = torch.stack([sent_counts, received_counts]).sum(2).tolist()  # the one wait for the device
        local_experts = torch.arange(self._experts_per_rank, device=choices.device).repeat(group.size)
        local_choices = local_experts.repeat_interleave(received_counts.flatten(), output_size=sum(received))

        local_inputs = group.all_to_all(inputs[order], sent, received)
        output_gradient = None if gradient is None else group.all_to_all(gradient[order], sent, received)
        if not len(local_choices):
            results = local_inputs
        elif output_gradient is None:
            results = self._local_forward(local_choices, local_inputs, {})
        else:
            results = self._local_backward(local_choices, local_inputs, output_gradient)
        return torch.empty_like(inputs).index_copy_(0, order, group.all_to_all(results, received, sent))

    def _local_forward(self, choices: Tensor, inputs: Tensor, leaves: dict[str, Tensor]) -> Tensor:
        with self._with_local_experts_only(leaves):
            return type(self.module).forward(self.module, inputs, choices.unsqueeze(1), inputs.new_ones(len(inputs), 1))

    def _local_backward(self, choices: Tensor, inputs: Tensor, gradient: Tensor) -> Tensor:
        """Compute the outputs again, add to the gradient of the experts' weights, and return that of `inputs`."""
        leaves = {name: local_tensor(weight).detach().requires_grad_() for name, weight in self._trained.items()}
        # This may run inside a checkpointed call, whose hooks must not see these tensors.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            outputs = self._local_forward(choices, inputs.requires_grad_(), leaves)
            input_gradient, *weight_gradients = torch.autograd.grad(outputs, [inputs, *leaves.values()], gradient)
        for weight, weight_gradient in zip(self._trained.values(), weight_gradients, strict=True):
            local_gradient(weight).add_(weight_gradient)
        return input_gradient

    @contextmanager
    def _with_local_experts_only(self, leaves: dict[str, Tensor]) -> Iterator[None]:
        """Make the stock module look as if it had only this rank's experts, with `leaves` for the weights so named."""
        num_experts = self.module.num_experts
        parameters = parameter_slots(self.module)
        self.module.num_experts = self._own_experts
        for name, weight in self._weights.items():
            parameters[name] = local_tensor(weight).detach()
        parameters.update(leaves)
        try:
            yield
        finally:
            self.module.num_experts = num_experts
            parameters.update(self._weights)


class _ExpertsFunction(torch.autograd.Function):
    """Runs the experts under autograd. An anchor stands for their weights, so that trained ones get a backward pass."""

    @staticmethod
    def forward(ctx: Any, experts: ParallelExperts, hidden: Tensor, choices: Tensor, *_anchors: Tensor) -> Tensor:
        ctx.experts = experts
        ctx.save_for_backward(hidden, choices)
        return experts.run(hidden, choices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, choices = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        gradients[1] = ctx.experts.run(hidden, choices, gradient).sum(1)
        return tuple(gradients)
