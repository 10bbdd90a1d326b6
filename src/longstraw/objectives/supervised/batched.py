"""Running a stock model on a batch of rows at a time, in mixed precision, with dropout that no split changes."""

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

_DROPOUT = -1  # the purpose of its draws


class Batched(Supervised):
    @abstractmethod
    def loss(self, examples: Sequence[Arrays]) -> Tensor:
        """The sum of their terms, inside `running`."""

    @property
    def trained(self) -> torch.nn.Module:
        return self.context.model

    def summed(self, examples: Sequence[Arrays], weight: float) -> float:
        total, size = 0.0, min(self.context.sizes.replay_batch_size, self.config.rows_per_batch)
        with self.context.monitor.phase("batch", len(examples), "rows") as progress:
            for batch in (examples[start : start + size] for start in range(0, len(examples), size)):
                with self.running(batch):
                    loss = self.loss(batch)
                if loss.requires_grad:
                    (loss * weight).backward()
                    self.context.passes.append(Pass(range(1), len(batch), len(batch)))
                total += loss.item()
                progress(len(batch))
        return total

    @contextmanager
    def running(self, examples: Sequence[Arrays]) -> Iterator[None]:
        """Dropout is on while gradients are."""
        device, dtype = next(self.trained.parameters()).device, getattr(torch, self.config.dtype)
        generators = [torch.Generator(device).manual_seed(self.key(example, _DROPOUT)) for example in examples]
        shared = torch.Generator(device).manual_seed(noise_key(self.config.seed, self.step))
        modes = {module: module.training for module in self.trained.modules()}
        try:
            self.trained.train(torch.is_grad_enabled())
            with torch.autocast(device.type, dtype, dtype != torch.float32), _RowDropout(generators, shared):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


class _RowDropout(TorchFunctionMode):
    """Each row draws its masks from a generator of its own. A table that all rows use draws from `shared`."""

    def __init__(self, generators: Sequence[torch.Generator], shared: torch.Generator) -> None:
        super().__init__()
        self._generators, self._shared = generators, shared

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own: Any = {functional.dropout: self._dropout, functional.scaled_dot_product_attention: self._attention}
        return own.get(function, function)(*args, **kwargs or {})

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
        """The fused kernels draw from torch's own generator."""
        if not dropout_p:
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        if options.get("is_causal") or options.get("enable_gqa"):
            raise UnsupportedModelError("This attention's dropout is not implemented. Set it to 0 in config_overrides.")
        scores = (query * (options.get("scale") or query.size(-1) ** -0.5)) @ key.mT
        if attn_mask is not None:
            least = torch.finfo(scores.dtype).min
            scores = scores.where(attn_mask, least) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
