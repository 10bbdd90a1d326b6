"""The memory and speed of a machine, and presets for the GPUs that `longstraw plan` knows by name."""

from dataclasses import dataclass

from longstraw.config.units import GIB, MIB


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

    def between(self, ranks: int) -> float:
        """Return the bytes per second that a rank sends within a group of so many ranks."""
        return self.near_bytes if ranks <= GPUS_PER_MACHINE else self.far_bytes


GPUS_PER_MACHINE = 8
ASSUMED_DISK_RATE = 2e9  # bytes per second, for a local NVMe drive

_ASSUMED_HOST_BYTES = 128 * GIB  # the host memory for each GPU
_CUDA_CONTEXT_BYTES = 768 * MIB
_ASSUMED_LAUNCH_RATE = 1e5  # ops per second
_ASSUMED_NETWORK_RATE = 50e9  # bytes per second, for a 400 Gbit/s adapter on each GPU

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

    def machine(self, disk_bytes: int | None, ranks: int = 1) -> Machine:
        """Return the memory that one rank is assumed to have, in a job of so many `ranks`."""
        return Machine(
            name=self.name,
            on_gpu=True,
            device_bytes=int(self.memory_gib * GIB) - _CUDA_CONTEXT_BYTES,
            host_bytes=_ASSUMED_HOST_BYTES,
            disk_bytes=disk_bytes,
            ranks=min(ranks, GPUS_PER_MACHINE),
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
        )


PRESETS = {
    preset.name.lower(): preset
    for preset in (
        Preset("P4", 7.4, "float32", 5.5, 5.5, 192, 12),
        Preset("T4", 15.0, "float16", 65, 8.1, 320, 12),
        Preset("RTX4090", 24.0, "bfloat16", 165, 82.6, 1008, 24),
        Preset("A100", 80.0, "bfloat16", 312, 19.5, 2039, 24, 300),
        Preset("H100", 79.6, "bfloat16", 989, 67, 3350, 48, 450),
        Preset("H20", 140.4, "bfloat16", 148, 44, 4800, 48, 450),
        Preset("H200", 140.4, "bfloat16", 989, 67, 4800, 48, 450),
    )
}
