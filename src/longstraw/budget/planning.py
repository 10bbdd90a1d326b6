"""`plan_run`: a run's memory and time, from its settings and its model's config."""

from collections.abc import Iterator
from typing import Any

from longstraw.budget.fitting import fit_job, memory_warnings, planned_dtype
from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import size
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, dtype_name
from longstraw.models.load.source import ModelSource, find_source
from longstraw.models.rates import measure_rates
from longstraw.models.rope import rope_settings
from longstraw.models.sharding.checks import can_shard_model
from longstraw.parallel.launch.resources import sharing_cores
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.machines import GPUS_PER_MACHINE, PRESETS
from longstraw.plan.report import Plan
from longstraw.state.gauges import HOST, free_bytes
from longstraw.state.tiers.storage import scratch_folder


def plan_run(config: LongStrawConfig | None = None, **settings: Any) -> Plan:
    """For a prompt that fills `max_context_length`. Any setting may be overridden. No weights or data are read."""
    if not isinstance(config, LongStrawConfig | None):
        raise UserError(f"config must be a LongStrawConfig, not a {type(config).__name__}.")
    config = (config or LongStrawConfig()).updated(settings)
    if not config.is_causal:
        raise UserError(f"plan predicts for causal LMs. {config.objective} measures its memory as a run starts.")
    source, dtype = find_source(config, None, with_weights=False), planned_dtype(config, None)
    config = source.settled(config).updated({"dtype": dtype_name(dtype)})
    return plan_of_fit(fit_job(config, source, None, source.prompt_limit(config)), source)


def plan_of_fit(fit: PlannedSizing, source: ModelSource) -> Plan:
    """`fit`'s config has its dtype resolved."""
    config, dtype = fit.job.config, planned_dtype(fit.job.config, None)
    if config.device in PRESETS:
        rates = PRESETS[config.device].rates(config.dtype)
    else:
        is_cached = fit.footprint.tier_bytes("disk") + fit.footprint.peak_bytes < free_bytes(HOST)
        with sharing_cores(fit.machine.ranks):
            rates = measure_rates(choose_device(config.device), dtype, source.plan, is_cached)
    positions = MAX_CONTEXT_LENGTH if rope_settings(source.config.get_text_config()) else source.own_length
    spreads = config.num_gpus > 1 and can_shard_model(config, source)
    return Plan.of(fit, rates, positions - config.reserved_tokens, list(_notes(fit, source)), spreads)


def _notes(fit: PlannedSizing, source: ModelSource) -> Iterator[str]:
    config = fit.job.config
    if fit.excess_bytes:
        yield fit.why_not()
    if fit.disk_excess_bytes:
        problem = f"is {size(fit.disk_excess_bytes)} short of room for" if fit.machine.disk_bytes else "cannot take"
        yield f"{scratch_folder(config.offload_dir)} {problem} the state. Set offload_dir to another folder."
    yield from memory_warnings(fit)
    if source.is_extended:
        yield f"The model's own {source.own_length:,} positions would be extended with YaRN."
    if config.device in PRESETS:
        disk = "" if config.offload_dir else ", and a disk that takes the rest"
        yield f"This assumes {size(fit.machine.host_bytes)} of host memory for each GPU{disk}."
        yield "Speeds are an assumed share of the maker's figures. No prediction has been checked on a GPU."
        if config.num_gpus > 1:
            yield f"A machine is taken to have {GPUS_PER_MACHINE} GPUs, each with 400 Gbit/s to other machines."
