"""Latents expanded to each head's keys and values, a tile at a time, so that a fused kernel can attend over them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from longstraw.attention.kernel import KeyRun
from longstraw.specs.tiles import EXPANDED_PER_TILE
from longstraw.state.pages import OwnPage, accumulation_dtype


@dataclass(frozen=True)
class Expansion:
    """A latent has `rank` channels that `matrix` expands, and then a rotary key that all heads share."""

    matrix: Tensor  # [heads, key channels + value channels, rank]
    key_channels: int
    width: int  # keys and values are padded to this, since fused kernels want one width

    def tiles(self, run: KeyRun) -> Iterator[KeyRun]:
        """Cut a run of latents into parts whose expansion is of bounded size."""
        fitting = EXPANDED_PER_TILE[self.matrix.is_cuda] // (len(run.page.tensors[0]) * len(self.matrix) * self.width)
        tokens = 1 << max(0, fitting.bit_length() - 1)
        return (run.part(slice(first, first + tokens)) for first in range(0, len(run.positions), tokens))

    def expanded(self, run: KeyRun, with_gradients: bool = False) -> KeyRun:
        """Return the keys and values of a run of latents, as a page of their own."""
        latents, rotary_keys = self._halves(run)
        keys, values = torch.einsum("btc,hdc->bhtd", latents, self.matrix).tensor_split([self.key_channels], dim=3)
        keys = torch.cat([keys, rotary_keys.unsqueeze(1).expand(-1, keys.size(1), -1, -1)], dim=3)
        tensors = tuple(pad(tensor, (0, self.width - tensor.size(3))).contiguous() for tensor in (keys, values))
        gradients: tuple[Tensor, ...] = ()
        if with_gradients:
            gradients = tuple(torch.zeros_like(tensor, dtype=accumulation_dtype(tensor.dtype)) for tensor in tensors)
        return KeyRun(OwnPage(0, tensors, gradients), slice(0, len(run.positions)), run.positions)

    @contextmanager
    def differentiated(self, run: KeyRun, latents_need_gradient: bool, dmatrix: Tensor | None) -> Iterator[KeyRun]:
        """Yield the expanded run. Its gradient then goes on to the latents' page, and to `dmatrix` if there is one."""
        expanded = self.expanded(run, with_gradients=True)
        yield expanded
        latents, rotary_keys = self._halves(run)
        with expanded.gradients() as (dk, dv):
            value_channels = self.matrix.size(1) - self.key_channels
            joined = torch.cat([dk[..., : self.key_channels], dv[..., :value_channels]], dim=3).to(latents.dtype)
            drotary = dk.narrow(3, self.key_channels, rotary_keys.size(2)).sum(1)
        if dmatrix is not None:
            dmatrix += torch.einsum("bhtd,btc->hdc", joined, latents)
        if latents_need_gradient:
            dlatents = torch.einsum("bhtd,hdc->btc", joined, self.matrix).to(drotary.dtype)
            run.page.add_gradient(run.tokens, torch.cat([dlatents, drotary], dim=2).unsqueeze(1))

    def _halves(self, run: KeyRun) -> tuple[Tensor, ...]:
        return run.keys_and_values[0].squeeze(1).tensor_split([self.matrix.size(2)], dim=2)
