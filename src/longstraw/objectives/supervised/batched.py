"""The base of the objectives that run a stock model on whole batches, under autocast.

Each row draws its own dropout masks, so the result does not depend on how rows are split among batches and ranks.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from longstraw.data.supervised.arrays import Arrays
from longstraw.engine.decode.sampling import noise_key
from longstraw.errors import UnsupportedModelError
from longstraw.objectives.supervised.objective import Supervised
from longstraw.specs.passes import Pass

_DROPOUT = -1  # the `purpose` that seeds dropout


class Batched(Supervised):
    @abstractmethod
    def batch_loss(self, examples: Sequence[Arrays]) -> Tensor:
        """Return the examples' summed loss. It is called inside `forward_mode`."""

    @property
    def trained_module(self) -> torch.nn.Module:
        return self.context.model

    def summed_loss(self, examples: Sequence[Arrays], weight: float) -> float:
        total = 0.0
        size = min(self.context.sizes.replay_batch_size, self.config.rows_per_batch)
        with self.context.monitor.phase("batch", len(examples), "rows") as progress:
            for start in range(0, len(examples), size):
                batch = examples[start : start + size]
                with self.forward_mode(batch):
                    loss = self.batch_loss(batch)
                if loss.requires_grad:
                    (loss * weight).backward()
                    self.context.counts.passes.append(Pass(range(1), len(batch), len(batch)))
                total += loss.item()
                progress(len(batch))
        return total

    @contextmanager
    def forward_mode(self, examples: Sequence[Arrays]) -> Iterator[None]:
        """Run the model under autocast, with these examples' dropout if gradients are on."""
        device = next(self.trained_module.parameters()).device
        dtype = getattr(torch, self.config.dtype)
        generators = [torch.Generator(device).manual_seed(self.seed(example, _DROPOUT)) for example in examples]
        shared = torch.Generator(device).manual_seed(noise_key(self.config.seed, self.step))
        modes = {module: module.training for module in self.trained_module.modules()}
        try:
            self.trained_module.train(torch.is_grad_enabled())
            with torch.autocast(device.type, dtype, dtype != torch.float32), _RowDropout(generators, shared):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


class _RowDropout(TorchFunctionMode):
    """Dropout in which each row has a generator of its own. A table that all rows use draws from `shared`."""

    def __init__(self, generators: Sequence[torch.Generator], shared: torch.Generator) -> None:
        super().__init__()
        self._generators = generators
        self._shared = shared

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is functional.dropout:
            function = self._dropout
        elif function is functional.scaled_dot_product_attention:
            function = self._attention
        return function(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return input
        generators = self._generators if input.ndim > 2 else [self._shared]
        if len(input) % len(generators):
            raise UnsupportedModelError("This model's dropout is not by row. Set it to 0 in config_overrides.")
        kept = torch.empty(input.shape, dtype=torch.bool, device=input.device)
        for rows, generator in zip(kept.chunk(len(generators)), generators, strict=True):
            rows.bernoulli_(1 - p, generator=generator)
        return (input * kept).mul_(1 / (1 - p) if p < 1 else 0)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0, **options: Any
    ) -> Tensor:
        """Compute attention step by step, as the fused kernels draw their dropout from torch's own generator."""
        if not dropout_p:
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        if options.get("is_causal") or options.get("enable_gqa"):
            raise UnsupportedModelError("This attention's dropout is not implemented. Set it to 0 in config_overrides.")
        scores = (query * (options.get("scale") or query.size(-1) ** -0.5)) @ key.mT
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.where(attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
