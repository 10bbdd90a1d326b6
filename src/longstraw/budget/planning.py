"""`plan_run`, which predicts a run's memory and time from its settings and its model's config."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from longstraw.budget.fitting import fit_job, memory_warnings, planned_dtype
from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig, config_or_default
from longstraw.config.units import size
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, dtype_name
from longstraw.models.load.source import ModelSource, find_source
from longstraw.models.rates import machine_name, measure_rates
from longstraw.models.rope import position_limit
from longstraw.models.sharding.checks import can_shard_model
from longstraw.parallel.launch.resources import sharing_cores
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.machines import GPUS_PER_MACHINE, Rates, planned_gpu
from longstraw.plan.report import Plan
from longstraw.plan.saved_rates import rates_file, saved_rates
from longstraw.state.gauges import HOST, free_bytes
from longstraw.state.tiers.storage import scratch_folder


def plan_run(config: LongStrawConfig | None = None, **settings: Any) -> Plan:
    """Predict the memory and time of a step whose prompt fills `max_context_length`.

    Keyword arguments override the settings of `config`. No weights or data are read.
    """
    config = config_or_default(config).updated(settings)
    if config.objective_spec.planning is None:
        raise UserError(f"plan predicts for causal LMs. {config.objective} measures its memory as a run starts.")
    source = find_source(config, None, with_weights=False)
    dtype = planned_dtype(config, None)
    config = source.settled(config).updated({"dtype": dtype_name(dtype)})
    return plan_of_fit(fit_job(config, source, None, source.prompt_limit(config)), source)


def plan_of_fit(sizing: PlannedSizing, source: ModelSource) -> Plan:
    """Build the `Plan` of a job that `fit_job` has sized. Its config must have the dtype resolved."""
    config = sizing.config
    rates = _rates(sizing, source)
    positions = position_limit(source.config.get_text_config()) or MAX_CONTEXT_LENGTH
    can_shard = config.num_gpus > 1 and can_shard_model(config, source)
    return Plan.of(sizing, rates, positions - config.reserved_tokens, list(_notes(sizing, source)), can_shard)


def _rates(sizing: PlannedSizing, source: ModelSource) -> Rates:
    """Return a named GPU's assumed throughput, or measure this machine's. The doctor's rates replace assumed ones."""
    config, footprint = sizing.config, sizing.footprint
    saved = saved_rates(name, config.dtype) if (name := _measured_machine(config)) else {}
    if gpu := planned_gpu(config.device, config.gpu_figures):
        return replace(gpu.rates(config.dtype), **saved)
    disk_is_cached = footprint.tier_bytes("disk") + footprint.peak_bytes < free_bytes(HOST)
    with sharing_cores(sizing.machine.ranks):
        rates = measure_rates(choose_device(config.device), planned_dtype(config, None), source.plan, disk_is_cached)
    if disk_is_cached:
        saved.pop("disk_bytes", None)
    return replace(rates, **saved | rates.of_one_device())


def _measured_machine(config: LongStrawConfig) -> str | None:
    """Return the name under which the doctor has saved the planned device's rates, if it has."""
    if config.gpu_figures:
        return None
    gpu = planned_gpu(config.device, None)
    name = gpu.name if gpu else machine_name(choose_device(config.device))
    return name if rates_file(name, config.dtype).is_file() else None


def _notes(sizing: PlannedSizing, source: ModelSource) -> Iterator[str]:
    """Yield the reasons why the job does not fit, any warnings, and what the plan assumes."""
    config = sizing.config
    if sizing.excess_bytes:
        yield sizing.explain_excess()
    if sizing.disk_excess_bytes:
        if sizing.machine.disk_bytes:
            problem = f"is {size(sizing.disk_excess_bytes)} short of room for the state"
        else:
            problem = "cannot take the state"
        yield f"{scratch_folder(config.offload_dir)} {problem}. Set offload_dir to another folder."
    yield from memory_warnings(sizing)
    if source.is_extended:
        yield f"The model's own {source.own_length:,} positions would be extended with YaRN."
    if measured := _measured_machine(config):
        yield f"This uses the rates that `longstraw doctor` measured, from {rates_file(measured, config.dtype)}."
    if planned_gpu(config.device, config.gpu_figures):
        disk = "" if config.offload_dir else ", and a disk that takes the rest"
        yield f"This assumes {size(sizing.machine.host_bytes)} of host memory for each GPU{disk}."
        if not measured:
            yield "Speeds are an assumed share of the maker's figures. `longstraw doctor` on that GPU measures them."
        if config.num_gpus > 1:
            yield f"A machine is taken to have {GPUS_PER_MACHINE} GPUs, each with 400 Gbit/s to other machines."
