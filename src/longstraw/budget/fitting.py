"""From settings, a model's config and the present machine to the sizes that fit."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype, device_name
from longstraw.models.load.source import ModelSource
from longstraw.models.sharding.checks import require_shardable
from longstraw.models.weights import count_weights
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.launch.resources import local_ranks
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.job import Job
from longstraw.plan.machines import PRESETS, Machine
from longstraw.specs.layers import LayerPlan
from longstraw.state import gauges
from longstraw.state.tiers.disk import open_scratch_file
from longstraw.state.tiers.storage import scratch_folder


def planned_dtype(config: LongStrawConfig, model: Any) -> torch.dtype:
    if model is not None:
        return model.dtype
    if config.device in PRESETS:
        return getattr(torch, PRESETS[config.device].dtype if config.dtype == "auto" else config.dtype)
    return choose_dtype(config.dtype, choose_device(config.device))


def fit_job(
    config: LongStrawConfig,
    source: ModelSource,
    model: Any,
    prompt_tokens: int,
    trains: bool = True,
    recurring_tokens: int = 0,
) -> PlannedSizing:
    """`model` is the caller's own, or None."""
    if config.cuda_graphs and (source.plan.experts_per_token or "indexer" in source.plan.counts):
        raise UserError(
            "cuda_graphs cannot record routed experts or an indexer, whose work depends on the tokens. Unset it."
        )
    require_shardable(config, source, model)
    dtype = planned_dtype(config, model)
    weights = count_weights(config, source, model, dtype)
    job = Job(config, source.plan, weights, dtype.itemsize, prompt_tokens, trains, recurring_tokens)
    disk_bytes = _free_on_disk(scratch_folder(config.offload_dir))
    if config.device in PRESETS:
        return PlannedSizing(
            job, PRESETS[config.device].machine(disk_bytes if config.offload_dir else None, config.num_gpus)
        )
    return PlannedSizing(
        job, replace(present_machine(config, choose_device(config.device), model), disk_bytes=disk_bytes)
    )


def refit(fit: PlannedSizing, layers: LayerPlan, world_group: RankGroup | None = None) -> PlannedSizing:
    """With the layers as a real pass showed them, and the room of the rank that has least."""
    rooms = (world_group or RankGroup()).all_gather_json([fit.machine.device_bytes, fit.machine.host_bytes])
    device_bytes, host_bytes = map(min, zip(*rooms, strict=True))
    fit = PlannedSizing(
        replace(fit.job, layers=layers), replace(fit.machine, device_bytes=device_bytes, host_bytes=host_bytes)
    )
    require_room(fit)
    return fit


def require_room(fit: PlannedSizing) -> None:
    if fit.excess_bytes:
        raise UserError(fit.why_not())
    if needed := fit.footprint.tier_bytes("disk"):
        open_scratch_file(scratch_folder(fit.config.offload_dir), needed).close()


def memory_warnings(fit: PlannedSizing) -> Iterator[str]:
    config = fit.config
    if (config.budget_bytes or 0) > fit.machine.device_bytes:
        yield f"memory_budget is {config.memory_budget}, but only {size(fit.budget_bytes)} is free. That is the limit."
    needed, folder = fit.footprint.tier_bytes("disk"), scratch_folder(config.offload_dir)
    if needed and config.device not in PRESETS and _is_in_memory(folder):
        yield f"{folder} is in memory, so {size(needed)} of state will be too. Set offload_dir to a folder on a disk."


def present_machine(config: LongStrawConfig, device: torch.device, model: Any) -> Machine:
    """One rank's share of it."""
    ranks = local_ranks(config)
    gauges.trim()
    used, on_gpu = gauges.used_bytes(device), device.type == "cuda"
    loaded = sum(p.nbytes for p in model.parameters() if p.device.type == device.type) if model else 0
    return Machine(
        name=device_name(device),
        on_gpu=on_gpu,
        device_bytes=(used + gauges.free_bytes(device)) // (1 if on_gpu else ranks),
        host_bytes=gauges.free_bytes(gauges.HOST) // ranks if on_gpu else 0,
        disk_bytes=None,
        taken_bytes=max(0, used - loaded),
        ranks=ranks,
    )


def _free_on_disk(folder: Path) -> int:
    """Where it is, or would be made. Nothing is free where no file can be written."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        return shutil.disk_usage(nearest).free if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) else 0
    except OSError:
        return 0


def _is_in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
