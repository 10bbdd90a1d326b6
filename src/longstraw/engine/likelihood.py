"""The summed negative log-likelihood of given tokens, when its weight in the loss is known beforehand."""

import math

import torch
from torch import Tensor

from longstraw.engine.logprobs import logprob_tiles
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.tiles import LOGITS_PER_BLOCK

NO_TARGET = -1


def local_part(values: Tensor, shard: SequenceShard, filler: int) -> Tensor:
    """Return this rank's shard of `[rows, tokens]`, with `filler` where the shard is only padding."""
    local = shard.take(values, 1).clone()
    local[:, len(shard.own(values.size(1))) :] = filler
    return local


def summed_nll(
    model: AttachedModel, hidden: Tensor, targets: Tensor, shard: SequenceShard, weight: float
) -> tuple[Tensor, Tensor]:
    """Return the loss of this rank's `targets`, and a scalar that gives `hidden` the gradient of `weight` times it.

    Each block of logits goes backward as soon as it is made, so none is kept or made twice. Only targets get logits.
    """
    local_targets = local_part(targets, shard, NO_TARGET).flatten()
    indices = (local_targets != NO_TARGET).nonzero().flatten()
    rows = hidden.detach().flatten(0, 1)
    # All ranks gather a sharded LM head together, so all run the same number of blocks.
    most_targets = max(model.cp_group.all_gather_json(len(indices)))
    num_blocks = math.ceil(most_targets / max(1, LOGITS_PER_BLOCK // model.vocab_size))
    blocks = indices.tensor_split(num_blocks) if num_blocks else ()

    total = rows.new_zeros((), dtype=torch.float64)
    gradient = torch.zeros_like(rows)
    for block in blocks:
        inputs = rows[block] if len(block) else rows[:1]
        inputs.requires_grad_(torch.is_grad_enabled())
        logits = model.logits(inputs)[: len(block)]
        logits_gradient = torch.empty_like(logits) if logits.requires_grad else None
        for tile, logprobs in logprob_tiles(logits.detach(), 1.0):
            wanted = local_targets[block[tile], None]
            total -= logprobs.gather(1, wanted).sum(dtype=total.dtype)
            if logits_gradient is not None:  # the gradient of -log p_t is p, less 1 at t
                minus_one = -torch.ones_like(logprobs[:, :1])
                logits_gradient[tile] = logprobs.exp_().scatter_add_(1, wanted, minus_one).mul_(weight)
        if logits_gradient is not None:
            logits.backward(logits_gradient)
            assert inputs.grad is not None
            gradient[block] = inputs.grad[: len(block)]
    return total, (hidden * gradient.view_as(hidden)).sum()
