"""Validation of the arguments that a caller hands to the engine."""

from collections.abc import Sequence, Sized

import numpy as np
import torch
from torch import Tensor

from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.errors import UserError, brief
from longstraw.models.attach import AttachedModel
from longstraw.models.rope import position_limit

IdsLike = Sequence[int] | np.ndarray | Tensor


def require_count(name: str, value: object, least: int = 1) -> None:
    """Raise `UserError` unless the argument of that name is an integer of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise UserError(f"{name} must be a whole number, at least {least}, not {brief(value)}.")


def checked_ids(name: str, ids: IdsLike, model: AttachedModel) -> Tensor:
    """Validate token ids and return a copy in host memory, so that the sweep recomputes the tokens that were read."""
    is_scalar = getattr(ids, "ndim", None) == 0  # such a tensor has `__len__`, but raises when it is called
    if isinstance(ids, Sized) and not is_scalar and len(ids) > MAX_CONTEXT_LENGTH:
        raise UserError(f"The {name} has {len(ids):,} tokens, and the most is {MAX_CONTEXT_LENGTH:,}.")
    try:
        tensor = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The {name} must be token ids, as a list or a 1-D tensor, not {brief(ids)}.") from None
    if tensor.ndim != 1 or len(tensor) == 0:
        raise UserError(f"The {name} must be one non-empty row of token ids; its shape is {list(tensor.shape)}.")
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise UserError(f"The {name}'s token ids must be integers, not {tensor.dtype}.")
    tensor = tensor.cpu()
    if tensor.dtype != torch.int32:
        tensor = tensor.long()  # a narrower type may not hold the vocabulary's size
    outside = tensor[(tensor < 0) | (tensor >= model.vocab_size)]
    if len(outside):
        raise UserError(
            f"The {name} holds token id {int(outside[0])}, but the model has {model.vocab_size} tokens. "
            "Is the tokenizer this model's own?"
        )
    return tensor.to(torch.int32, copy=True)


def require_positions(model: AttachedModel, positions: int) -> None:
    """Raise `UserError` if the model has learned position embeddings, and too few of them."""
    limit = position_limit(model.config)
    if limit and positions > limit:
        raise UserError(f"This needs {positions:,} positions, and the model has embeddings for {limit:,}.")
