"""Measuring the present device's speed, in a few seconds, on tensors shaped like a model's."""

import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle
from math import prod
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from longstraw.attention.dense.select import ATTENTION
from longstraw.config.units import MIB
from longstraw.kernels.probing import synchronize
from longstraw.kernels.registry import Case
from longstraw.models.devices import device_name, dtype_name
from longstraw.models.fused.frozen import frozen_linear
from longstraw.plan.machines import ASSUMED_DISK_RATE, PRESETS, Preset, Rates
from longstraw.specs.layers import LayerPlan
from longstraw.specs.sizes import USUAL_CHUNK

_ROUNDS = 15  # trials take turns, so that a busy moment spoils only one round of each
_SECONDS_PER_TRIAL = 0.04
# These are keyed by whether the device is a GPU.
_WIDEST = {False: 2048, True: 8192}
_SQUARE_SIDE = {False: 512, True: 4096}
_STREAMED_MATRIX = {False: (1024, 1024), True: (8192, 4096)}  # it takes longer to read than to launch
_STREAMED_BYTES = 128 * MIB  # more than a cache holds
_DECODED_ROWS = 8
_LORA_RANK = 16
# The share of its rate in a loop that an op reaches among a model's other work. They were fitted to steps of six small
# models on a CPU.
_REACHED_IN_A_MODEL = {"matmul_flops": 0.8, "attention_flops": 0.95, "activation_bytes": 0.75, "weight_bytes": 0.85}


class _Trial(NamedTuple):
    amount: float  # the FLOPs, bytes or ops of one call
    run: Callable[[], object]


@torch.no_grad()
def measure_rates(device: torch.device, dtype: torch.dtype, layers: LayerPlan, disk_is_cached: bool) -> Rates:
    """Return the device's measured rates. `disk_is_cached` says that the state on disk would fit in the file cache."""
    trials = _Trials(device, dtype, layers).by_name()
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(_ROUNDS):
        for name, trial in trials.items():
            samples[name].append(_rate(trial, device))
    rates = {name: median(found) * _REACHED_IN_A_MODEL.get(name, 1) for name, found in samples.items()}
    # From the file cache, the kernel copies it, into memory that was just allocated.
    return Rates(**rates, disk_bytes=rates["host_bytes"] / 4 if disk_is_cached else ASSUMED_DISK_RATE)


class _Trials:
    """Builds one trial for each rate.

    Results go to tensors that exist. In a new process, a fresh one costs more in page faults than the op does.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, layers: LayerPlan) -> None:
        self._device = device
        self._dtype = dtype
        self._layers = layers
        self._generator = torch.Generator(device).manual_seed(0)
        self._on_gpu = device.type == "cuda"
        widest = _WIDEST[self._on_gpu]
        self._tokens = min(USUAL_CHUNK[self._on_gpu], widest)
        self._hidden = min(layers.hidden, widest)
        self._mlp = min(layers.mlp, widest)
        two_largest_tensors = 2 * self._mlp * max(self._hidden, self._tokens)
        self._pool = self._draw(max(_STREAMED_BYTES // dtype.itemsize, two_largest_tensors))

    def by_name(self) -> dict[str, _Trial]:
        """Return the trials under the names of the fields of `Rates`."""
        return {
            "matmul_flops": self._projection_with_lora(),
            "fp32_flops": self._small_fp32_products(),
            "attention_flops": self._attention(),
            "activation_bytes": self._gated_activation(),
            "weight_bytes": self._decoding_projection(),
            "operations": self._tiny_operations(),
            "host_bytes": self._copy_from_host(),
        }

    def _projection_with_lora(self) -> _Trial:
        tokens, hidden, mlp = self._tokens, self._hidden, self._mlp
        x = self._draw(tokens, hidden)
        matrices = self._uncached(mlp, hidden)
        down = self._draw(_LORA_RANK, hidden)
        up = self._draw(_LORA_RANK, mlp)
        flops = 2 * tokens * (hidden * mlp + _LORA_RANK * (hidden + mlp))
        return _Trial(flops, lambda: frozen_linear(x, next(matrices), None).addmm_(linear(x, down), up))

    def _small_fp32_products(self) -> _Trial:
        blocks = self._draw(self._tokens // 16, 64, 64).float()
        squares = torch.empty_like(blocks)
        return _Trial(2 * blocks.numel() * 64, lambda: torch.bmm(blocks, blocks.mT, out=squares))

    def _attention(self) -> _Trial:
        width = max((layer.pairs.head_width for layer in self._layers.layers if layer.pairs), default=64)
        case = Case(self._device, self._dtype, width, width)
        flops, _, run = ATTENTION.trial(ATTENTION.choose(case), case)
        return _Trial(flops, run)

    def _gated_activation(self) -> _Trial:
        gates = self._uncached(self._tokens, max(self._mlp, 512))
        gated = torch.empty_like(next(gates))
        return _Trial(5 * gated.nbytes, lambda: silu(torch.mul(next(gates), next(gates), out=gated), inplace=True))

    def _decoding_projection(self) -> _Trial:
        weights = self._uncached(*_STREAMED_MATRIX[self._on_gpu])
        rows = self._draw(_DECODED_ROWS, next(weights).size(1))
        return _Trial(next(weights).nbytes, lambda: linear(rows, next(weights)))

    def _tiny_operations(self) -> _Trial:
        rows = self._draw(_DECODED_ROWS, 64)
        weight = self._draw(64, 64)
        return _Trial(2, lambda: linear(rows, weight).float().square().mean(-1))

    def _copy_from_host(self) -> _Trial:
        sources = self._uncached(*_STREAMED_MATRIX[self._on_gpu])
        target = torch.empty_like(next(sources))
        if self._on_gpu:
            sources = cycle([target.cpu().pin_memory()])
        return _Trial(target.nbytes, lambda: target.copy_(next(sources)))

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._device, dtype=self._dtype)

    def _uncached(self, *shape: int) -> Iterator[Tensor]:
        """Return an endless series of tensors of that shape, none of which is in the cache when its turn comes."""
        count = len(self._pool) // prod(shape)
        return cycle(self._pool[: count * prod(shape)].view(count, *shape))


def _rate(trial: _Trial, device: torch.device) -> float:
    """Return the trial's amount per second, after one call to warm up."""
    trial.run()
    synchronize(device)
    started = time.perf_counter()
    calls = 0
    while time.perf_counter() - started < _SECONDS_PER_TRIAL:
        trial.run()
        calls += 1
        if calls.bit_count() == 1:  # or a GPU would be given seconds of work in that time
            synchronize(device)
    synchronize(device)
    return trial.amount * calls / (time.perf_counter() - started)


def known_gpu(device: torch.device) -> Preset | None:
    """Return the maker's figures for this device, if it is a GPU that is known by name."""
    words = set(re.split(r"[ -]", device_name(device).lower().replace("rtx ", "rtx")))
    presets = PRESETS.keys() & words
    is_other_variant = bool(words & {"pcie", "nvl", "laptop"})
    return PRESETS[presets.pop()] if device.type == "cuda" and presets and not is_other_variant else None


def machine_name(device: torch.device) -> str:
    """Return the name under which the device's rates are saved. A known GPU has that of its preset."""
    gpu = known_gpu(device)
    return gpu.name if gpu else device_name(device)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the maker's figure for a GPU that is known by name, or else the best rate of a bare matrix product."""
    on_gpu = device.type == "cuda"
    if gpu := known_gpu(device):
        return gpu.peak_flops(dtype_name(dtype))
    side = _SQUARE_SIDE[on_gpu]
    x = torch.ones(side, side, device=device, dtype=dtype)
    product = torch.ones_like(x)
    trial = _Trial(2 * side**3, lambda: torch.mm(x, x.T, out=product))
    return max(_rate(trial, device) for _ in range(3))
