"""The work of a step's phases, in FLOPs and bytes, and the time that it takes."""

from dataclasses import dataclass
from operator import add, sub
from typing import Self

from longstraw.plan.job import Job
from longstraw.plan.machines import Rates
from longstraw.specs.layers import WIDE_BYTES
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.sizes import Sizes

FUSED_BACKWARD = 2.5  # the cost of attention's backward pass, as a multiple of its forward pass
ROUND_COLLECTIVES = 20  # the hosts' agreement before a pass over divided weights takes as long as so many
_UPDATE_BYTES_PER_PARAMETER = 60  # the bytes that an optimizer step reads and writes for each trained parameter


@dataclass
class Work:
    """An amount of work, summed over the ranks of one context-parallel group.

    Each field but the last two is divided by the field of `Rates` that has the same name, to give seconds. The counts
    of operations, syncs and collectives are those of one rank.
    """

    matmul_flops: float = 0
    fp32_flops: float = 0
    attention_flops: float = 0
    activation_bytes: float = 0
    weight_bytes: float = 0
    operations: float = 0
    host_bytes: float = 0
    disk_bytes: float = 0
    syncs: float = 0  # waits of the host for the device
    collectives: float = 0
    cp_group_bytes: float = 0  # sent within the context-parallel group
    world_bytes: float = 0  # sent in collectives of all ranks

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(sub, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(factor * amount for amount in vars(self).values()))

    @property
    def flops(self) -> float:
        return self.matmul_flops + self.fp32_flops + self.attention_flops

    @property
    def moved_bytes(self) -> float:
        """The bytes of state that move between the device and the other tiers."""
        return self.host_bytes + self.disk_bytes

    @property
    def sent_bytes(self) -> float:
        """The bytes that are sent to other ranks."""
        return self.cp_group_bytes + self.world_bytes

    def transfer_seconds(self, rates: Rates, layout: ParallelLayout) -> float:
        """Return the time that a rank takes to move its state between tiers."""
        return (self.host_bytes / rates.host_bytes + self.disk_bytes / rates.disk_bytes) / layout.cp_size

    def traffic_seconds(self, rates: Rates, layout: ParallelLayout) -> float:
        """Return the time that a rank takes to send its tensors to other ranks."""
        cp_group_seconds = self.cp_group_bytes / rates.between(layout.cp_size)
        world_seconds = self.world_bytes / rates.between(layout.ranks)
        return (cp_group_seconds + world_seconds) / layout.cp_size + self.collectives / rates.collectives

    def seconds(self, rates: Rates, layout: ParallelLayout, on_gpu: bool) -> float:
        """Return the wall-clock time of this work.

        The group's ranks divide the computation, but each reads all the weights and launches all the ops. A GPU
        overlaps computation, launches and transfers, and a CPU does not. A GPU's products take the longer of their
        arithmetic and of reading their weights or pages. No rank computes while it waits for another.
        """
        parts = self.seconds_by_cause(rates, layout)
        wait_seconds = parts.pop("waiting for other ranks") + self.syncs / rates.syncs
        if not on_gpu:
            return sum(parts.values()) + wait_seconds
        in_products = max(parts["matrix products"] + parts["attention"], parts["reading weights and pages"])
        compute_seconds = in_products + parts["elementwise operators"]
        return max(compute_seconds, parts["launching operators"], parts["moving state between tiers"]) + wait_seconds

    def seconds_by_cause(self, rates: Rates, layout: ParallelLayout) -> dict[str, float]:
        """Return the time that each kind of work would take alone."""
        product_seconds = self.matmul_flops / rates.matmul_flops + self.fp32_flops / rates.fp32_flops
        return {
            "matrix products": product_seconds / layout.cp_size,
            "attention": self.attention_flops / rates.attention_flops / layout.cp_size,
            "elementwise operators": self.activation_bytes / rates.activation_bytes / layout.cp_size,
            "reading weights and pages": self.weight_bytes / rates.weight_bytes,
            "launching operators": self.operations / rates.operations,
            "moving state between tiers": self.transfer_seconds(rates, layout),
            "waiting for other ranks": self.traffic_seconds(rates, layout),
        }


def step_work(job: Job, sizes: Sizes) -> dict[str, Work]:
    """Return the work of each phase, for a step whose prompts and responses are all as long as they may be."""
    phases = {name: work * job.prompts for name, work in job.planning.work_per_prompt(sizes).items()}
    phases["update"] = _update_work_per_rank(job) * job.cp_size
    return phases


def step_seconds(job: Job, sizes: Sizes, rates: Rates) -> float:
    """Return the predicted time of one step."""
    return sum(work.seconds(rates, job.layout, sizes.on_gpu) for work in step_work(job, sizes).values())


def sharded_weight_work(job: Job, tokens: float, calls: float, forward: int, backward: bool) -> Work:
    """Return what FSDP and expert parallelism send for so many `calls`, each with `forward` passes over a block."""
    plan, layout = job.layers, job.layout
    if not layout.divides_weights:
        return Work()
    bytes_per_parameter = job.item_bytes
    collectives_per_block = float(layout.shards_weights)  # a block's gathers are begun together
    if backward:
        bytes_per_parameter += job.item_bytes  # the shards are gathered again
        collectives_per_block *= 2
        if not job.weights.adapter:
            bytes_per_parameter += WIDE_BYTES  # and their gradient is reduced in fp32
    total_bytes = calls * job.gathered_parameters * bytes_per_parameter * job.cp_size
    syncs_per_block = 0
    if job.weights.shardable.experts:
        expert_visits = tokens * plan.experts_per_token * job.weights.shardable.expert_layers
        # An input goes out and an output comes back. Backward, the input goes again, and so do both gradients.
        tensors_per_visit = 2 * forward + 3 * backward
        total_bytes += expert_visits * plan.hidden * job.item_bytes * tensors_per_visit
        syncs_per_block = forward + backward  # for the counts of tokens, which the ranks exchange first
        collectives_per_block += tensors_per_visit + syncs_per_block
    return Work(
        world_bytes=total_bytes * (layout.ranks - 1) / layout.ranks,
        collectives=calls * (plan.blocks * collectives_per_block + ROUND_COLLECTIVES * (1 + backward)),
        syncs=calls * plan.blocks * syncs_per_block,
    )


def _update_work_per_rank(job: Job) -> Work:
    """Return the work of the optimizer step, with the all-reduce of the gradients that every rank holds whole."""
    ranks = job.layout.ranks
    sharded_parameters = 0 if job.weights.adapter else job.sharded_parameters
    replicated_parameters = max(0, job.weights.trained - sharded_parameters)
    return Work(
        activation_bytes=(replicated_parameters + sharded_parameters / ranks) * _UPDATE_BYTES_PER_PARAMETER,
        world_bytes=2 * replicated_parameters * WIDE_BYTES * (ranks - 1) / ranks,  # a reduce-scatter and an all-gather
    )
