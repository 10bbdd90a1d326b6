"""The link between the planner and a real run: it describes the model and the machine, and checks the result."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from longstraw.attention.delta_rule import CHANNEL_DELTA_RULE, DELTA_RULE
from longstraw.attention.selected.select import INDEX_SCORES
from longstraw.attention.state_space import SCAN
from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.errors import UserError
from longstraw.kernels.registry import Case
from longstraw.models.devices import choose_device, choose_dtype, device_name, dtype_name
from longstraw.models.load.second_model import find_second_model, settings_of
from longstraw.models.load.source import ModelSource
from longstraw.models.rates import known_gpu
from longstraw.models.sharding.checks import can_shard_model, require_shardable
from longstraw.models.weights import count_weights
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.launch.resources import local_ranks
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.job import Job, SecondModel
from longstraw.plan.machines import Machine, planned_gpu
from longstraw.plan.proposal import with_chosen_layout
from longstraw.specs.layers import LayerPlan
from longstraw.state import gauges
from longstraw.state.tiers.disk import open_scratch_file
from longstraw.state.tiers.storage import scratch_folder

_RECURRENCES = {"recurrent": DELTA_RULE, "Kimi delta": CHANNEL_DELTA_RULE, "Mamba-2": SCAN}  # by layer kind
_USUAL_WIDTH = 128  # of a head


def planned_dtype(config: LongStrawConfig, model: Any) -> torch.dtype:
    """Return the dtype that the model has or will be loaded in. `model` is the caller's own, or None."""
    if model is not None:
        return model.dtype
    gpu = planned_gpu(config.device, config.gpu_figures)
    if gpu is None:
        return choose_dtype(config.dtype, choose_device(config.device))
    name = gpu.dtype if config.dtype == "auto" else config.dtype
    return getattr(torch, name)


def fit_job(
    config: LongStrawConfig,
    source: ModelSource,
    model: Any,
    prompt_tokens: int,
    trains: bool = True,
    recurring_tokens: int = 0,
    given_response_tokens: int = 0,
    teacher_extra_tokens: int = 0,
) -> PlannedSizing:
    """Plan a job on this machine, or on the GPU that `device` names. `model` is the caller's own, or None."""
    require_shardable(config, source, model)
    dtype = planned_dtype(config, model)
    weights = count_weights(config, source, model, dtype)
    job = Job(
        config,
        source.plan.with_fused(_fused_kinds(config, source.plan, dtype)),
        weights,
        dtype.itemsize,
        prompt_tokens,
        trains,
        recurring_tokens,
        given_response_tokens,
        teacher_extra_tokens,
    )
    if config.second_model_name and job.uses_reference:
        job = replace(job, second_model=_second_model(config.second_model_name, config, dtype))
    disk_bytes = _free_disk_bytes(scratch_folder(config.offload_dir))
    if gpu := planned_gpu(config.device, config.gpu_figures):
        # This disk says something about the named GPU's machine only if the user chose the folder.
        machine = gpu.machine(dtype_name(dtype), disk_bytes if config.offload_dir else None, config.num_gpus)
    else:
        device = choose_device(config.device)
        known = known_gpu(device)
        rates = known.rates(dtype_name(dtype)) if known else None
        machine = replace(present_machine(config, device, model), disk_bytes=disk_bytes, rates=rates)
    sizing = PlannedSizing(job, machine)
    return with_chosen_layout(sizing, lambda: model is None and can_shard_model(config, source)) if trains else sizing


def _second_model(name: str, config: LongStrawConfig, dtype: torch.dtype) -> SecondModel:
    source = find_second_model(name, config)
    weights = count_weights(source.settled(settings_of(name, config)), source, None, dtype)
    return SecondModel(source.plan.with_fused(_fused_kinds(config, source.plan, dtype)), weights)


def _fused_kinds(config: LongStrawConfig, layers: LayerPlan, dtype: torch.dtype) -> frozenset[str]:
    """Return the kinds of layer that will have a GPU's fused kernels. A named GPU is taken to have the `cuda` extra."""
    kinds = frozenset(layer.kind for layer in layers.alike if layer.on_gpu)
    if gpu := planned_gpu(config.device, config.gpu_figures):
        return kinds if gpu.dtype == "bfloat16" and dtype.itemsize == 2 else frozenset()
    case = Case(choose_device(config.device), dtype, _USUAL_WIDTH, _USUAL_WIDTH)
    if not case.has_tensor_cores:
        return frozenset()
    fused = set()
    for kind in kinds:
        if path := _RECURRENCES.get(kind):
            is_fused = path.choose(case) is not path.reference.load(case)
        else:  # the smallest kernel shows if Triton works
            is_fused = INDEX_SCORES.choose(case).is_fused
        if is_fused:
            fused.add(kind)
    return frozenset(fused)


def refit(sizing: PlannedSizing, layers: LayerPlan, world_group: RankGroup | None = None) -> PlannedSizing:
    """Plan again, with the layers as a real pass showed them and the memory of the rank that has the least."""
    own = sizing.machine
    gathered = (world_group or RankGroup()).all_gather_json([own.device_bytes, own.host_bytes])
    device_bytes, host_bytes = zip(*gathered, strict=True)
    machine = replace(own, device_bytes=min(device_bytes), host_bytes=min(host_bytes))
    refitted = PlannedSizing(replace(sizing.job, layers=layers.with_fused(sizing.job.layers.fused_kinds)), machine)
    require_room(refitted)
    return refitted


def require_room(sizing: PlannedSizing) -> None:
    """Raise a `UserError` if the job does not fit on the device, or its offloaded state does not fit on the disk."""
    if sizing.excess_bytes:
        raise UserError(sizing.explain_excess())
    disk_bytes = sizing.footprint.tier_bytes("disk")
    if disk_bytes:
        open_scratch_file(scratch_folder(sizing.config.offload_dir), disk_bytes).close()


def memory_warnings(sizing: PlannedSizing) -> Iterator[str]:
    """Yield a warning for each memory setting that will not work as the user expects."""
    config = sizing.config
    if (config.budget_bytes or 0) > sizing.machine.device_bytes:
        free = size(sizing.budget_bytes)
        yield f"memory_budget is {config.memory_budget}, but only {free} is free. That is the limit."
    disk_bytes = sizing.footprint.tier_bytes("disk")
    folder = scratch_folder(config.offload_dir)
    if disk_bytes and not planned_gpu(config.device, config.gpu_figures) and _is_in_memory(folder):
        yield (
            f"{folder} is in memory, so {size(disk_bytes)} of state will be too. Set offload_dir to a folder on a disk."
        )


def present_machine(config: LongStrawConfig, device: torch.device, model: Any) -> Machine:
    """Measure one rank's share of this machine's memory. `model` is the caller's own, or None."""
    ranks = local_ranks(config.parallel)
    gauges.trim()
    used_bytes = gauges.used_bytes(device)
    model_bytes = 0
    if model:
        model_bytes = sum(weight.nbytes for weight in model.parameters() if weight.device.type == device.type)
    on_gpu = device.type == "cuda"
    ranks_per_device = 1 if on_gpu else ranks
    return Machine(
        name=device_name(device),
        on_gpu=on_gpu,
        device_bytes=(used_bytes + gauges.free_bytes(device)) // ranks_per_device,
        host_bytes=gauges.free_bytes(gauges.HOST) // ranks if on_gpu else 0,
        disk_bytes=None,
        taken_bytes=max(0, used_bytes - model_bytes),
        ranks=ranks,
    )


def _free_disk_bytes(folder: Path) -> int:
    """Return the free space where `folder` is or would be made, or 0 if no file can be written there."""
    try:
        folder = folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            return 0
        return shutil.disk_usage(nearest).free
    except OSError:
        return 0


def _is_in_memory(folder: Path) -> bool:
    """Return whether `folder` is on a file system that lives in RAM."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # The deepest mount point holds the folder. Of several mounts at one point, the last hides the others.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return mount.fstype in ("tmpfs", "ramfs")
