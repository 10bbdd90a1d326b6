"""Learning which mask a model asks transformers for, without building it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from longstraw.models.patching import replaced
from longstraw.models.refusal import refuse

_WINDOW = "longstraw_window"  # the attribute of a stand-in mask that holds its window
_IS_CHUNKED = "longstraw_is_chunked"  # and the one that says that the window does not slide
_FAR = 2**24 + 5  # a position past any context, and on no round border


def describe_mask(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    device: Any = None,
    **_sizes: Any,
) -> Tensor | None:
    """Stand in for transformers' mask builders. Some families state their window nowhere but in their mask.

    The result is None or an empty tensor that carries the window, which it loses if the model computes with it.
    """
    is_fixed = bool(local_size) and mask_function is _chunked_mask(local_size)
    is_known = is_fixed or (local_size != 0 and _is_causal_window(mask_function, local_size or _FAR + 1))
    if is_known and local_size is None and allow_is_causal_skip:
        return None
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)
    if is_known:  # any other is refused only once it is used: models also ask for masks that no layer takes
        setattr(mask, _WINDOW, local_size)
        setattr(mask, _IS_CHUNKED, is_fixed)
    return mask


def without_padding() -> AbstractContextManager[None]:
    """Have transformers' chunked mask count from position 0. It would look each row's padding up on the device."""
    return replaced(vars(masking_utils), "chunked_causal_mask_function", lambda size, _padding: _chunked_mask(size))


@cache
def _chunked_mask(size: int) -> Callable[..., Tensor]:
    overlay = masking_utils.chunked_overlay(size, torch.zeros(1, dtype=torch.long, device="cpu"))
    return masking_utils.and_masks(overlay, masking_utils.causal_mask_function)


def never_packed() -> AbstractContextManager[None]:
    """Tell transformers that no row packs several sequences.

    To find that out, it would wait for the device to compare the positions.
    """
    return replaced(vars(masking_utils), "find_packed_sequence_indices", lambda _positions: None)


def window_of(mask: Any, argument: int | None) -> int | None:
    """Return the window of an attention call, from its mask and its argument `sliding_window`."""
    if mask is not None and not hasattr(mask, _WINDOW):
        refuse("its attention has a mask or bias that is neither causal nor a causal sliding window")
    window = getattr(mask, _WINDOW, None)
    if argument is not None and argument != window:
        refuse(f"its attention is given a sliding window of {argument}, which its mask does not have")
    return window


def is_chunked(mask: Any) -> bool:
    """Return whether the mask's window begins at each multiple of its size, and does not slide."""
    return getattr(mask, _IS_CHUNKED, False)


@lru_cache(maxsize=8)
def _is_causal_window(mask_function: Callable[..., Tensor], window: int) -> bool:
    """Return whether a far query sees just the last `window` keys, by asking about those at the edges."""
    keys = torch.tensor([0, max(0, _FAR - window), _FAR - window + 1, _FAR - 1, _FAR, _FAR + 1], device="cpu")
    try:
        seen = mask_function(0, 0, torch.tensor(_FAR, device="cpu"), keys)
    except (IndexError, RuntimeError):  # it looks tokens up in a table of its own
        return False
    return seen.tolist() == [_FAR - window < key <= _FAR for key in keys.tolist()]
