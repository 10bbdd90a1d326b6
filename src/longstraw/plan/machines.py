"""A machine's room and speed, and those of the GPUs that `plan` knows by name."""

from dataclasses import dataclass

from longstraw.config.units import GIB, MIB


@dataclass(frozen=True)
class Machine:
    """What one rank can have. On a CPU the device is the host, and `host_bytes` is 0."""

    name: str
    on_gpu: bool
    device_bytes: int
    host_bytes: int  # that are free
    disk_bytes: int | None  # None where it is not known
    taken_bytes: int = 0  # of the device's, by this process before the run
    ranks: int = 1  # that it has


@dataclass(frozen=True)
class Rates:
    """Each is what is achieved in a second."""

    matmul_flops: float  # in the model's type
    fp32_flops: float
    attention_flops: float
    activation_bytes: float  # read or written by ops on a chunk's tensors
    weight_bytes: float  # that a few rows are multiplied by
    operations: float
    host_bytes: float  # to or from the device, as is the next
    disk_bytes: float
    near_bytes: float = 1.5e9  # that a rank sends to others on its machine. This default is for gloo on CPUs.
    far_bytes: float = 1.5e9  # and on other machines

    def between(self, ranks: int) -> float:
        return self.near_bytes if ranks <= GPUS_PER_MACHINE else self.far_bytes


GPUS_PER_MACHINE = 8
ASSUMED_DISK_RATE = 2e9  # a local NVMe drive

_ASSUMED_HOST_BYTES = 128 * GIB  # for each GPU
_CUDA_CONTEXT_BYTES = 768 * MIB
_ASSUMED_MATMUL_SHARE, _ASSUMED_ATTENTION_SHARE, _ASSUMED_BANDWIDTH_SHARE = 0.6, 0.4, 0.7  # of the maker's figures
_ASSUMED_LAUNCH_RATE = 1e5
_ASSUMED_NETWORK_RATE = 50e9  # a 400 Gbit/s adapter for each GPU


@dataclass(frozen=True)
class Preset:
    name: str
    memory_gib: float
    dtype: str  # the fastest that it has units for
    tflops: float  # dense, in that type
    fp32_tflops: float
    memory_gb_per_second: float
    link_gb_per_second: float
    nvlink_gb_per_second: float = 0  # in one direction

    def machine(self, disk_bytes: int | None, ranks: int = 1) -> Machine:
        device_bytes = int(self.memory_gib * GIB) - _CUDA_CONTEXT_BYTES
        return Machine(self.name, True, device_bytes, _ASSUMED_HOST_BYTES, disk_bytes, 0, min(ranks, GPUS_PER_MACHINE))

    def peak_flops(self, dtype: str) -> float:
        has_units = dtype == self.dtype or (dtype, self.dtype) == ("float16", "bfloat16")
        return 1e12 * (self.tflops if has_units else self.fp32_tflops)

    def rates(self, dtype: str) -> Rates:
        flops = self.peak_flops(dtype)
        bandwidth = 1e9 * self.memory_gb_per_second * _ASSUMED_BANDWIDTH_SHARE
        near = 1e9 * (self.nvlink_gb_per_second or self.link_gb_per_second)
        return Rates(
            matmul_flops=flops * _ASSUMED_MATMUL_SHARE,
            fp32_flops=1e12 * self.fp32_tflops * _ASSUMED_MATMUL_SHARE,
            attention_flops=flops * _ASSUMED_ATTENTION_SHARE,
            activation_bytes=bandwidth,
            weight_bytes=bandwidth,
            operations=_ASSUMED_LAUNCH_RATE,
            host_bytes=1e9 * self.link_gb_per_second,
            disk_bytes=ASSUMED_DISK_RATE,
            near_bytes=near * _ASSUMED_BANDWIDTH_SHARE,
            far_bytes=min(near, _ASSUMED_NETWORK_RATE) * _ASSUMED_BANDWIDTH_SHARE,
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
