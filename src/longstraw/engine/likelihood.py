"""The summed negative log-likelihood of given tokens, when its weight in the loss is known beforehand."""

import torch
from torch import Tensor

from longstraw.engine.logprobs import tiles
from longstraw.models.attach import AttachedModel
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.tiles import LOGITS_PER_BLOCK

NO_TARGET = -1


def own_part(values: Tensor, share: SequenceShard, filler: int) -> Tensor:
    """Of `[rows, tokens]`."""
    own = share.take(values, 1).clone()
    own[:, len(share.own(values.size(1))) :] = filler
    return own


def summed_loss(
    model: AttachedModel, hidden: Tensor, targets: Tensor, share: SequenceShard, weight: float
) -> tuple[Tensor, Tensor]:
    """For this rank's share of `targets`: their loss, and a root that gives `hidden` the gradient of `weight` times it.

    Each block of logits goes backward as soon as it is made, so none is kept or made twice. Only targets get logits.
    """
    own, height = own_part(targets, share, NO_TARGET).flatten(), max(1, LOGITS_PER_BLOCK // model.vocab_size)
    places, rows = (own != NO_TARGET).nonzero().flatten(), hidden.detach().flatten(0, 1)
    blocks = -(
        -max(model.cp_group.all_gather_json(len(places))) // height
    )  # a sharded head is gathered by all ranks in step
    total, gradient = rows.new_zeros((), dtype=torch.float64), torch.zeros_like(rows)
    for block in places.tensor_split(blocks) if blocks else ():
        inputs = (rows[block] if len(block) else rows[:1]).requires_grad_(torch.is_grad_enabled())
        logits = model.logits(inputs)[: len(block)]
        slope = torch.empty_like(logits) if logits.requires_grad else None
        for tile, logprobs in tiles(logits.detach(), 1.0):
            wanted = own[block[tile], None]
            total -= logprobs.gather(1, wanted).sum(dtype=total.dtype)
            if slope is not None:  # of -log p_t it is p - (1 at t)
                slope[tile] = logprobs.exp_().scatter_add_(1, wanted, -torch.ones_like(logprobs[:, :1])).mul_(weight)
        if slope is not None:
            logits.backward(slope)
            assert inputs.grad is not None
            gradient[block] = inputs.grad[: len(block)]
    return total, (hidden * gradient.view_as(hidden)).sum()
