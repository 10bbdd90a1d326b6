"""How much disk a step's snapshots take, and how often one is due."""

from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import parse_duration
from longstraw.plan.footprint import Footprint
from longstraw.plan.goodput.model import young_daly_interval
from longstraw.plan.job import Job
from longstraw.plan.machines import ASSUMED_DISK_RATE
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import WIDE_BYTES
from longstraw.specs.sizes import Sizes

ASSUMED_SECONDS = 1.0  # the cost of a snapshot, until one has been measured
_LEAST_SECONDS = 0.1  # a cheaper snapshot counts as costing this, so that they do not come every few seconds


def snapshot_interval(config: LongStrawConfig, cost_seconds: float) -> float:
    """Return the seconds between snapshots of this cost, or 0 if the run takes none."""
    if not config.objective_spec.model.uses_engine:
        return 0
    if config.snapshot_interval != "auto":
        return parse_duration(config.snapshot_interval)
    return young_daly_interval(parse_duration(config.mtbf), max(cost_seconds, _LEAST_SECONDS))


def snapshot_bytes(job: Job, sizes: Sizes, footprint: Footprint) -> int:
    """Return the most disk that one rank's snapshots take. The gradients are there twice while one is written."""
    responses = min(sizes.sample_batch_size, job.planning.batch_sequences * job.prompts) if job.samples else 0
    rows = ceil_div(responses * job.row_tokens(sizes) * job.state_bytes_per_token, job.cp_size)
    lasting = sum(footprint.state.values()) + sum(footprint.attention.values())
    return lasting + rows + 2 * _gradient_bytes(job, footprint)


def planned_snapshots(job: Job, sizes: Sizes, footprint: Footprint, step_seconds: float) -> dict[str, float]:
    """Return the `snapshots` of a plan. Each is taken to write all gradients, which is the most that one rewrites."""
    seconds = max(ASSUMED_SECONDS, _gradient_bytes(job, footprint) / ASSUMED_DISK_RATE)
    interval = snapshot_interval(job.config, seconds)
    return {
        "interval_seconds": interval,
        "per_step": int(step_seconds // interval) if interval else 0,
        "seconds_each": seconds,
        "disk_bytes": snapshot_bytes(job, sizes, footprint) if interval else 0,
    }


def _gradient_bytes(job: Job, footprint: Footprint) -> int:
    trained = job.weights.trained * job.optimizer_bytes // max(1, job.weights.optimizer_bytes)  # this rank's share
    return sum(footprint.gradient.values()) + trained * WIDE_BYTES
