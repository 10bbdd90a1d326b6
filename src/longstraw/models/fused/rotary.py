"""Rotary positions while decoding, as one matrix product for the queries and one for the keys.

A family's rotary function is linear, and the same for every head and layer. So its image of the identity matrix, taken
once for a token, is all of it, whichever channels it pairs.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longstraw.kernels.probing import are_close, why_unusable

ROTARY_FUNCTION = "apply_rotary_pos_emb"  # its name in each of transformers' modeling files
_MOST_TABLES = 4  # a model has one table of angles for each kind of layer

# Whether the matrices gave what a rotary function does, the first time that they were compared.
_AGREES: WeakKeyDictionary[Callable[..., Any], bool] = WeakKeyDictionary()


class RotaryMatrices:
    """Stands in for a rotary function. Any call but the usual one, with one token in each row, goes to the function."""

    def __init__(self, rotate: Callable[..., Any]) -> None:
        self._rotate = rotate
        self._matrices: list[tuple[Tensor, Tensor, Tensor]] = []  # the cosines, the sines and their matrices

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not _is_usual(args):
            return self._rotate(*args, **kwargs)
        if self._rotate not in _AGREES:
            _AGREES[self._rotate] = why_unusable(lambda: self._agrees(*args)) is None
        return self._by_matrices(*args) if _AGREES[self._rotate] else self._rotate(*args)

    def _by_matrices(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        matrices = self._matrices_for(q, cos, sin)
        return torch.bmm(q.squeeze(2), matrices).unsqueeze(2), torch.bmm(k.squeeze(2), matrices).unsqueeze(2)

    def _matrices_for(self, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Return each row's `[width, width]` matrix. The identity's rows go through the function as heads."""
        batch, _, _, width = q.shape
        for known_cos, known_sin, matrices in self._matrices:
            if known_cos is cos and known_sin is sin and matrices.size(1) == width:
                return matrices
        identity = torch.eye(width, dtype=q.dtype, device=q.device).unsqueeze(1).expand(batch, -1, -1, -1)
        matrices = self._rotate(identity, identity[:, :1], cos, sin)[0].squeeze(2)
        self._matrices = [(cos, sin, matrices), *self._matrices[: _MOST_TABLES - 1]]
        return matrices

    def _agrees(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        """Compare at made-up angles, as the real ones are all zero at the first position."""
        cos, sin = cos * 0.6 + 0.1, sin * 0.5 + 0.4
        found, wanted = self._by_matrices(q, k, cos, sin), self._rotate(q, k, cos, sin)
        same_kind = all(a.shape == b.shape and a.dtype == b.dtype for a, b in zip(found, wanted, strict=True))
        return same_kind and are_close(found, wanted, max(4 * torch.finfo(q.dtype).eps, 2e-3))


def _is_usual(args: tuple[Any, ...]) -> bool:
    if len(args) != 4 or not all(isinstance(arg, Tensor) for arg in args) or torch.is_grad_enabled():
        return False
    q, k, cos, _ = args
    is_one_token = q.ndim == k.ndim == 4 and q.size(2) == k.size(2) == 1 and cos.ndim == 3 and cos.size(1) == 1
    return is_one_token and q.size(3) == k.size(3) and q.dtype == k.dtype == cos.dtype
