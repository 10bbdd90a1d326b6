"""Runs the doctor's checks, saves the rates for `longstraw plan`, and renders what a bug report should hold."""

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

import longstraw
from longstraw.doctor.check import Check
from longstraw.doctor.collectives import BANDWIDTH, LATENCY, check_collectives
from longstraw.doctor.graphs import check_graphs
from longstraw.doctor.kernels import check_kernels
from longstraw.doctor.tiers import check_disk_tier, check_host_tier
from longstraw.models.devices import device_name, dtype_name
from longstraw.models.rates import machine_name, measure_rates
from longstraw.plan.machines import Rates
from longstraw.plan.saved_rates import save_rates
from longstraw.specs.layers import LayerPlan, LayerSpec, Pairs

_PACKAGES = ("torch", "transformers", "peft", "triton", "fla-core", "flash-attn-3", "bitsandbytes")
_USUAL_MODEL = LayerPlan((LayerSpec("attention", pairs=Pairs(0, head_width=128)),), blocks=1, hidden=4096, mlp=12_288)
_RATE_OF_CHECK = {"host tier": "host_bytes", "disk tier": "disk_bytes", BANDWIDTH: "near_bytes", LATENCY: "collectives"}


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    checks: list[Check]
    rates: Rates
    rates_file: Path | None  # None if it could not be written

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        return {"machine": self.machine, "checks": list(map(asdict, self.checks)), "rates": asdict(self.rates)}

    def __str__(self) -> str:
        lines = [f"{name:<14}{value}" for name, value in self.machine.items()]
        lines.append("")
        width = max(len(check.name) for check in self.checks)
        for check in self.checks:
            result = check.problem or f"{check.speed}{', used' if check.is_used else ''}"
            lines.append(f"{check.status:<9}{check.name:<{width}}  {result}")
        failures = sum(check.status == "failed" for check in self.checks)
        lines += [
            "",
            f"Failed: {failures}. A run skips a kernel or a graph that fails." if failures else "None failed.",
        ]
        if self.rates_file:
            lines.append(f"`longstraw plan` now uses this machine's rates, which are in {self.rates_file}.")
        else:
            lines.append("The rates could not be saved for `longstraw plan`. Set XDG_CACHE_HOME to a writable folder.")
        return "\n".join(lines)


def examine(
    device: torch.device, dtype: torch.dtype, ranks: int, disk_folder: Path, on_check: Callable[[Check], None]
) -> Report:
    checks = []
    for check in _checks(device, dtype, ranks, disk_folder):
        on_check(check)
        checks.append(check)
    measured = {
        _RATE_OF_CHECK[check.name]: check.rate for check in checks if check.name in _RATE_OF_CHECK and check.rate
    }
    rates = measure_rates(device, dtype, _USUAL_MODEL, disk_is_cached=False)
    rates_file = None
    with suppress(OSError):
        rates_file = save_rates(machine_name(device), dtype_name(dtype), rates.of_one_device() | measured)
    return Report(_describe(device, dtype), checks, replace(rates, **measured), rates_file)


def _checks(device: torch.device, dtype: torch.dtype, ranks: int, disk_folder: Path) -> Iterator[Check]:
    yield from check_kernels(device, dtype)
    yield check_host_tier(device)
    yield check_disk_tier(device, disk_folder)
    yield check_graphs(device, dtype)
    yield from check_collectives(device, ranks)


def _describe(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    facts = {"device": device_name(device), "dtype": dtype_name(dtype)}
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        facts["device"] += f", sm_{major}{minor}, {torch.cuda.device_count()} visible"
        facts["CUDA"] = str(torch.version.cuda)
    facts |= {"system": platform.platform(), "python": platform.python_version(), "longstraw": longstraw.__version__}
    for name in _PACKAGES:
        try:
            facts[name] = version(name)
        except PackageNotFoundError:
            facts[name] = "not installed"
    return facts
