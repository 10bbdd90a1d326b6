"""The memory and speed of a machine, and presets for the GPUs that `longstraw plan` knows by name."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from longstraw.config.units import GIB, MIB
from longstraw.errors import UserError, brief


@dataclass(frozen=True)
class Machine:
    """The memory that one rank can have. On a CPU the device is the host, and `host_bytes` is 0."""

    name: str
    on_gpu: bool
    device_bytes: int
    host_bytes: int  # the free host memory
    disk_bytes: int | None  # the free space for offloaded state, or None if that is not known
    taken_bytes: int = 0  # the device memory that this process held before the run
    ranks: int = 1  # how many ranks run on this machine
    rates: "Rates | None" = None  # those of its model of GPU, if that is known

    @property
    def assumed_rates(self) -> "Rates":
        """The throughput by which sizes are chosen. Only its proportions matter."""
        return self.rates or (PRESETS["a100"].rates("bfloat16") if self.on_gpu else _ASSUMED_CPU_RATES)

    def disk_excess_bytes(self, bytes_per_rank: int) -> int:
        """Return how far so many bytes on disk are over the free space. All of a machine's ranks share the folder."""
        if self.disk_bytes is None:
            return 0
        return max(0, bytes_per_rank * self.ranks - self.disk_bytes)


@dataclass(frozen=True)
class Rates:
    """The throughput that one rank achieves. Each field is an amount per second."""

    matmul_flops: float  # matrix products in the model's dtype
    fp32_flops: float
    attention_flops: float
    activation_bytes: float  # read or written by ops on a chunk's tensors
    weight_bytes: float  # weights that are streamed to multiply a few rows
    operations: float  # ops launched
    host_bytes: float  # between the device and host memory
    disk_bytes: float  # between the device and the disk
    near_bytes: float = 1.5e9  # sent to ranks on the same machine. This default is for gloo on CPUs.
    far_bytes: float = 1.5e9  # sent to ranks on other machines
    collectives: float = 3e3  # small ones, one after another. This default is for gloo on CPUs.
    syncs: float = 2e4

    def of_one_device(self) -> dict[str, float]:
        """Return the rates that can be measured with no disk and no other rank."""
        names = ("matmul_flops", "fp32_flops", "attention_flops", "activation_bytes", "weight_bytes", "operations")
        return {name: getattr(self, name) for name in (*names, "host_bytes")}

    def between(self, ranks: int) -> float:
        """Return the bytes per second that a rank sends within a group of so many ranks."""
        return self.near_bytes if ranks <= GPUS_PER_MACHINE else self.far_bytes


GPUS_PER_MACHINE = 8
ASSUMED_DISK_RATE = 2e9  # bytes per second, for a local NVMe drive

_ASSUMED_HOST_BYTES = 128 * GIB  # the host memory for each GPU
_CUDA_CONTEXT_BYTES = 768 * MIB
_ASSUMED_LAUNCH_RATE = 1e5  # ops per second
_ASSUMED_COLLECTIVE_RATE = 5e4  # per second, for NCCL within a machine
_ASSUMED_NETWORK_RATE = 50e9  # bytes per second, for a 400 Gbit/s adapter on each GPU

_ASSUMED_CPU_RATES = Rates(
    matmul_flops=1e11,
    fp32_flops=5e10,
    attention_flops=8e10,
    activation_bytes=3e10,
    weight_bytes=6e9,
    operations=2e5,
    host_bytes=1e10,
    disk_bytes=ASSUMED_DISK_RATE,
)

# The shares of the maker's figures that a run is assumed to reach.
_ASSUMED_MATMUL_SHARE = 0.6
_ASSUMED_ATTENTION_SHARE = 0.4
_ASSUMED_BANDWIDTH_SHARE = 0.7


@dataclass(frozen=True)
class Preset:
    """The maker's figures for one model of GPU."""

    name: str
    memory_gib: float
    dtype: str  # the fastest that its hardware supports
    tflops: float  # dense, in that dtype
    fp32_tflops: float
    memory_gb_per_second: float
    link_gb_per_second: float  # the speed of the link to the host
    nvlink_gb_per_second: float = 0  # the speed in one direction

    def machine(self, dtype: str, disk_bytes: int | None, ranks: int = 1) -> Machine:
        """Return the memory that one rank is assumed to have, in a job of so many `ranks`."""
        return Machine(
            name=self.name,
            on_gpu=True,
            device_bytes=int(self.memory_gib * GIB) - _CUDA_CONTEXT_BYTES,
            host_bytes=_ASSUMED_HOST_BYTES,
            disk_bytes=disk_bytes,
            ranks=min(ranks, GPUS_PER_MACHINE),
            rates=self.rates(dtype),
        )

    def peak_flops(self, dtype: str) -> float:
        """Return the maker's FLOP/s in `dtype`. A GPU that supports bfloat16 is as fast in float16."""
        is_supported = dtype == self.dtype or (dtype, self.dtype) == ("float16", "bfloat16")
        return 1e12 * (self.tflops if is_supported else self.fp32_tflops)

    def rates(self, dtype: str) -> Rates:
        """Return the throughput that a model in `dtype` is assumed to reach."""
        flops = self.peak_flops(dtype)
        bandwidth = 1e9 * self.memory_gb_per_second * _ASSUMED_BANDWIDTH_SHARE
        peer_bandwidth = 1e9 * (self.nvlink_gb_per_second or self.link_gb_per_second)
        return Rates(
            matmul_flops=flops * _ASSUMED_MATMUL_SHARE,
            fp32_flops=1e12 * self.fp32_tflops * _ASSUMED_MATMUL_SHARE,
            attention_flops=flops * _ASSUMED_ATTENTION_SHARE,
            activation_bytes=bandwidth,
            weight_bytes=bandwidth,
            operations=_ASSUMED_LAUNCH_RATE,
            host_bytes=1e9 * self.link_gb_per_second,
            disk_bytes=ASSUMED_DISK_RATE,
            near_bytes=peer_bandwidth * _ASSUMED_BANDWIDTH_SHARE,
            far_bytes=min(peer_bandwidth, _ASSUMED_NETWORK_RATE) * _ASSUMED_BANDWIDTH_SHARE,
            collectives=_ASSUMED_COLLECTIVE_RATE,
        )


PRESETS = {
    preset.name.lower(): preset
    for preset in (
        Preset("P4", 7.4, "float32", 5.5, 5.5, 192, 12),
        Preset("T4", 15.0, "float16", 65, 8.1, 320, 12),
        Preset("RTX4090", 24.0, "bfloat16", 165, 82.6, 1008, 24),
        Preset("RTX5090", 31.8, "bfloat16", 209.5, 104.8, 1792, 48),
        Preset("L40S", 45.0, "bfloat16", 362, 91.6, 864, 24),
        Preset("A100", 80.0, "bfloat16", 312, 19.5, 2039, 24, 300),
        Preset("H100", 79.6, "bfloat16", 989, 67, 3350, 48, 450),
        Preset("H20", 140.4, "bfloat16", 148, 44, 4800, 48, 450),
        Preset("H200", 140.4, "bfloat16", 989, 67, 4800, 48, 450),
        Preset("B200", 179.0, "bfloat16", 2250, 75, 7700, 48, 900),
    )
}


def planned_gpu(device: str, figures: Mapping[str, Any] | None) -> Preset | None:
    """Return the GPU that the settings `device` and `gpu_figures` describe, or None for the present machine."""
    preset = PRESETS.get(device)
    if not figures:
        return preset
    names = [field.name for field in fields(Preset) if field.name != "name"]
    for name, value in figures.items():
        if name not in names:
            raise UserError(f"gpu_figures has {brief(name)}, which is none of {', '.join(names)}.")
        if name == "dtype" and value not in ("bfloat16", "float16", "float32"):
            raise UserError(f"In gpu_figures, dtype must be bfloat16, float16 or float32, not {brief(value)}.")
        if name != "dtype" and not (type(value) in (int, float) and 0 < value < 1e9):
            raise UserError(f"In gpu_figures, {name} must be a number above 0, not {brief(value)}.")
    if preset:
        return replace(preset, **figures)
    if missing := [name for name in ("memory_gib", "tflops", "memory_gb_per_second") if name not in figures]:
        raise UserError(f"gpu_figures needs {' and '.join(missing)}, or else device must name a GPU to start from.")
    usual = {"name": "the given GPU", "dtype": "bfloat16", "fp32_tflops": figures["tflops"] / 16}
    return Preset(**{**usual, "link_gb_per_second": 24, **figures})
