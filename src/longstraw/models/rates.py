"""Measuring the present device's speed, in a few seconds, on tensors shaped like a model's."""

import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle
from math import prod
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from longstraw.attention.select import select_kernel
from longstraw.config.units import MIB
from longstraw.models.devices import device_name, dtype_name, synchronize
from longstraw.plan.machines import ASSUMED_DISK_RATE, PRESETS, Rates
from longstraw.plan.work import FUSED_BACKWARD
from longstraw.specs.layers import LayerPlan
from longstraw.specs.sizes import LARGEST_CHUNK

_ROUNDS, _SECONDS_PER_TRIAL = 15, 0.04  # trials take turns, so that a busy moment spoils only one of each
_WIDEST = {False: 2048, True: 8192}  # by "on a GPU"
_SQUARE_SIDE = {False: 512, True: 4096}
_STREAMED_BYTES = 128 * MIB  # more than a cache holds
_DECODED_ROWS, _RANK = 8, 16
# Among a model's other work, against a loop of one op. Fitted to steps of six small models on a CPU.
_REACHED_IN_A_MODEL = {"matmul_flops": 0.8, "attention_flops": 0.95, "activation_bytes": 0.75, "weight_bytes": 0.85}

Trial = tuple[float, Callable[[], object]]  # an amount, and what does it


@torch.no_grad()
def measure_rates(device: torch.device, dtype: torch.dtype, layers: LayerPlan, disk_is_cached: bool) -> Rates:
    """`disk_is_cached` says that the state on disk would fit in the system's file cache."""
    on_gpu = device.type == "cuda"
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.rand(shape, generator=generator, device=device, dtype=dtype)

    tokens, hidden, mlp = (min(n, _WIDEST[on_gpu]) for n in (LARGEST_CHUNK[on_gpu], layers.hidden, layers.mlp))
    pool = draw(max(_STREAMED_BYTES // dtype.itemsize, 2 * mlp * max(hidden, tokens)))

    def cold(*shape: int) -> Iterator[Tensor]:
        """One tensor after another, none of them in the cache."""
        return cycle(pool[: len(pool) // prod(shape) * prod(shape)].view(-1, *shape))

    x, matrices, down, up = draw(tokens, hidden), cold(mlp, hidden), draw(_RANK, hidden), draw(_RANK, mlp)
    blocks, gates = draw(tokens // 16, 64, 64, dtype=torch.float32), cold(tokens, max(mlp, 512))
    weights, rows, row, scale = cold(1024, 1024), draw(_DECODED_ROWS, 1024), draw(_DECODED_ROWS, 64), draw(64, 64)
    near = torch.empty_like(next(weights))
    far = cycle([near.cpu().pin_memory()]) if on_gpu else weights
    # Results go to tensors that exist. In a new process, a fresh one costs more in page faults than the op does.
    product, gated, squares = draw(tokens, mlp), torch.empty_like(next(gates)), torch.empty_like(blocks)
    trials: dict[str, Trial] = {
        "matmul_flops": (
            2 * tokens * (hidden * mlp + _RANK * (hidden + mlp)),
            lambda: torch.mm(x, next(matrices).T, out=product).addmm_(linear(x, down), up),
        ),
        "fp32_flops": (2 * blocks.numel() * 64, lambda: torch.bmm(blocks, blocks.mT, out=squares)),
        "attention_flops": _attention_trial(draw, tokens, layers),
        "activation_bytes": (5 * gated.nbytes, lambda: silu(torch.mul(next(gates), next(gates), out=gated), True)),
        "weight_bytes": (near.nbytes, lambda: linear(rows, next(weights))),
        "operations": (2, lambda: linear(row, scale).float().square().mean(-1)),
        "host_bytes": (near.nbytes, lambda: near.copy_(next(far))),
    }
    scheduler = [{name: _rate(trial, device) for name, trial in trials.items()} for _ in range(_ROUNDS)]
    rates = {name: median(found[name] for found in scheduler) for name in trials}
    for name, share in _REACHED_IN_A_MODEL.items():
        rates[name] *= share
    # From the file cache, the kernel copies it, into memory that was just allocated.
    return Rates(**rates, disk_bytes=rates["host_bytes"] / 4 if disk_is_cached else ASSUMED_DISK_RATE)


def _attention_trial(draw: Callable[..., Tensor], tokens: int, layers: LayerPlan) -> Trial:
    """Two forward passes and a backward one, as in a read and a sweep."""
    width = max((layer.pairs.head_width for layer in layers.layers if layer.pairs), default=64)
    q, keys = draw(1, 2, tokens, width), draw(1, 2, 2 * tokens, width)
    kernel = select_kernel(q.device, q.dtype, width, width)

    def run() -> None:
        kernel.forward(q, keys, keys, False, 0.1)
        kernel.backward(q, q, keys, keys, *kernel.forward(q, keys, keys, False, 0.1), False, 0.1)

    return (2 + FUSED_BACKWARD) * 4 * q.numel() * keys.size(2), run


def _rate(trial: Trial, device: torch.device) -> float:
    amount, run = trial
    run()
    synchronize(device)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < _SECONDS_PER_TRIAL:
        run()
        count += 1
    synchronize(device)
    return amount * count / (time.perf_counter() - started)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure for a GPU that is known by name. Otherwise the best rate of a bare matrix product."""
    words = re.split(r"[ -]", device_name(device).lower().replace("rtx ", "rtx"))
    if device.type == "cuda" and (known := PRESETS.keys() & words) and not {"pcie", "nvl", "laptop"} & set(words):
        return PRESETS[known.pop()].peak_flops(dtype_name(dtype))
    side = _SQUARE_SIDE[device.type == "cuda"]
    x, product = (torch.ones(side, side, device=device, dtype=dtype) for _ in range(2))
    return max(_rate((2 * side**3, lambda: torch.mm(x, x.T, out=product)), device) for _ in range(3))
