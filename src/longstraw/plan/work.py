"""What each phase of a step computes and moves, and how long that takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from longstraw.plan.job import Job
from longstraw.plan.machines import Rates
from longstraw.specs.layers import WIDE_BYTES, LayerSpec
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.passes import Pass
from longstraw.specs.placement import Placement
from longstraw.specs.sizes import Sizes

_OPERATIONS_PER_BLOCK, _OPERATIONS_PER_EXPERT_BLOCK, _OPERATIONS_PER_PAGE = 40, 80, 20
_TRAFFIC_PER_GRAPH_BYTE = 12  # bytes that a forward pass reads and writes for each that it would save
_TRAFFIC_PER_UNFUSED_NUMBER = {False: 24, True: 96}  # by whether the keys are gathered
_TRAFFIC_PER_LOGIT = 40
_TRAFFIC_PER_DRAWN_LOGIT = 200
_TRAFFIC_PER_TRAINED_WEIGHT = 60
FUSED_BACKWARD, _BACKWARD = 2.5, 1.5  # times the forward pass, for attention and for all but matrices


@dataclass(frozen=True)
class Work:
    """Of one team's ranks together. But for the last two, its fields are those of `Rates`."""

    matmul_flops: float = 0
    fp32_flops: float = 0
    attention_flops: float = 0
    activation_bytes: float = 0
    weight_bytes: float = 0
    operations: float = 0
    host_bytes: float = 0
    disk_bytes: float = 0
    team_bytes: float = 0  # sent within the team
    world_bytes: float = 0  # sent to any rank

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(factor * amount for amount in vars(self).values()))

    @property
    def flops(self) -> float:
        return self.matmul_flops + self.fp32_flops + self.attention_flops

    @property
    def moved_bytes(self) -> float:
        return self.host_bytes + self.disk_bytes

    def transfer_seconds(self, rates: Rates) -> float:
        return self.host_bytes / rates.host_bytes + self.disk_bytes / rates.disk_bytes

    def traffic_seconds(self, rates: Rates, layout: ParallelLayout) -> float:
        within, among = rates.between(layout.cp_size), rates.between(layout.ranks)
        return (self.team_bytes / within + self.world_bytes / among) / layout.cp_size

    def seconds(self, rates: Rates, layout: ParallelLayout, on_gpu: bool) -> float:
        """Ranks divide all but the weights to read and the ops to launch. A GPU computes while those go on.

        No rank computes while it waits for another's tensors.
        """
        ranks = layout.cp_size
        work = self.matmul_flops / rates.matmul_flops + self.fp32_flops / rates.fp32_flops
        work += self.attention_flops / rates.attention_flops + self.activation_bytes / rates.activation_bytes
        compute = work / ranks + self.weight_bytes / rates.weight_bytes
        times = (compute, self.operations / rates.operations, self.transfer_seconds(rates) / ranks)
        return (max(times) if on_gpu else sum(times)) + self.traffic_seconds(rates, layout)


def model_flops(job: Job, sizes: Sizes, passes: Iterable[Pass]) -> float:
    flops, total = _Passes(job, sizes).flops, 0.0
    for each in passes:
        total += (each.forward - each.backward) * flops(each.positions, False, each.logits)
        total += each.backward and each.backward * flops(each.positions, True, each.logits)
    return total


def step_work(job: Job, sizes: Sizes) -> dict[str, Work]:
    """By phase, for a step whose prompts and responses are all as long as they may be."""
    one = _row_work(job, sizes) if job.config.is_supervised else _group_work(job, sizes)
    spread, ranks = 0 if job.weights.adapter else job.spread, job.layout.ranks
    whole = max(0, job.weights.trained - spread)  # their gradient is added up: there and back
    update = Work(
        activation_bytes=(whole + spread / ranks) * _TRAFFIC_PER_TRAINED_WEIGHT,
        world_bytes=2 * whole * WIDE_BYTES * (ranks - 1) / ranks,
    )
    return {**{phase: work * job.prompts for phase, work in one.items()}, "update": update * job.ranks}


def _row_work(job: Job, sizes: Sizes) -> dict[str, Work]:
    """A long row of sft is taken to have its loss on a few tokens at its end."""
    passes, positions = _Passes(job, sizes), range(job.prompt_tokens)
    if job.prompt_tokens <= sizes.replay_tokens:
        return {"batch": passes.whole(positions, 1, True, 1)}
    if job.config.objective == "sft":
        sweep = passes.over_prompt(True) + passes.forward_of_last(min(sizes.kept_tokens, job.prompt_tokens - 1)) * -1
    else:
        sweep = passes.whole(positions, math.ceil(job.prompt_tokens / sizes.chunk_size), True, 1)
    return {"read": passes.over_prompt(False), "sweep": sweep}


def _group_work(job: Job, sizes: Sizes) -> dict[str, Work]:
    config, passes, tokens = job.config, _Passes(job, sizes), job.prompt_tokens - 1
    once = 1 / config.num_iterations  # later iterations read again, and use the same responses
    shared = 1 / config.questions_per_document
    read, kept = passes.over_prompt(False), int(tokens * min(1, sizes.kept_tokens / max(1, job.open_tokens(sizes))))
    swept = max(config.sweep_share, min(1, sizes.chunk_size / max(1, tokens))) if config.gradient == "sampled" else 1
    batch = {
        "read": read * shared,
        "sample": passes.decoding() * once,
        "reference": (read * shared + passes.over_responses(False)) * once,
        "replay": passes.over_responses(backward=True),
        "sweep": (passes.over_prompt(True) + passes.forward_of_last(kept) * -1) * swept * shared,
    }
    skipped = {"reference": not config.beta, "sweep": not job.exact}
    return {phase: work for phase, work in batch.items() if not skipped.get(phase)}


class _Passes:
    def __init__(self, job: Job, sizes: Sizes) -> None:
        self._job, self._sizes = job, sizes
        self._placement: Placement = job.placements(sizes)[0]

    def flops(self, positions: range, backward: bool, logits: float) -> float:
        """With `backward`, of both directions."""
        return (self.whole(positions, 1, backward, logits) if logits else self._chunks(positions, backward)).flops

    def whole(self, positions: range, calls: int, backward: bool, logits: float) -> Work:
        """Through every layer, and for that share of the tokens through the LM head."""
        tokens, layers = len(positions), self._job.layers.layers
        work = self._dense(tokens, calls, backward) + self._logits(tokens, calls, backward, _TRAFFIC_PER_LOGIT) * logits
        return sum((self._mixing(layer, tokens, calls, positions, backward) for layer in layers), work)

    def over_prompt(self, backward: bool) -> Work:
        # The read stores the state. The sweep fetches the boundaries, and the gradient of the pages.
        stored = self._placement.bytes_with_gradient if backward else self._placement.state_bytes
        moved = Work(host_bytes=stored["host"], disk_bytes=stored["disk"]) * self._job.ranks
        return self._chunks(range(self._job.prompt_tokens - 1), backward) + moved

    def forward_of_last(self, tokens: int) -> Work:
        return self._chunks(range(self._job.prompt_tokens - 1 - tokens, self._job.prompt_tokens - 1), False)

    def _chunks(self, positions: range, backward: bool) -> Work:
        """Each ends at the last layer's state."""
        layers, tokens = self._job.layers, len(positions)
        chunks = math.ceil(tokens / self._sizes.chunk_size)
        last = max(index for index, layer in enumerate(layers.layers) if layer.has_gradient)
        work = self._dense(tokens, chunks, backward) * (1 - 0.75 / layers.blocks)
        for layer in (layer for index, layer in enumerate(layers.layers) if index != last):
            work += self._mixing(layer, tokens, chunks, positions, backward)
        return work

    def over_responses(self, backward: bool) -> Work:
        job, sizes, length = self._job, self._sizes, self._job.response_tokens
        is_span = length > sizes.replay_tokens
        rows = max(1, min(sizes.replay_batch_size, sizes.replay_tokens // length))
        calls = math.ceil(job.config.num_generations / rows) * (math.ceil(length / sizes.chunk_size) if is_span else 1)
        work = self._after_prompt(calls, backward, _TRAFFIC_PER_LOGIT, job.prompt_tokens)
        return work + self.over_responses(False) if backward and is_span else work

    def decoding(self) -> Work:
        """One prompt's share."""
        job, rows = self._job, min(self._sizes.sample_batch_size, self._job.config.num_generations)
        calls = math.ceil(job.config.num_generations / rows) * job.response_tokens
        seen = min(job.prompt_tokens, job.config.sparse_sampling_tokens or job.prompt_tokens)
        pages = seen * job.layers.state_bytes_per_token(job.item_bytes) / job.ranks
        recurrent = 6 * job.config.num_generations * job.response_tokens * job.layers.boundary_bytes(job.item_bytes)
        streamed = Work(activation_bytes=recurrent, weight_bytes=calls * pages)
        return (
            self._after_prompt(calls, False, _TRAFFIC_PER_DRAWN_LOGIT, seen, job.open_prompts(self._sizes)) + streamed
        )

    def _after_prompt(self, calls: int, backward: bool, traffic_per_logit: int, seen: int, prompts: int = 1) -> Work:
        """Full attention sees `seen` of the prompt's tokens. So many `prompts` share each call."""
        job, layers = self._job, self._job.layers
        tokens = job.config.num_generations * job.response_tokens
        work = self._dense(tokens, calls / prompts, backward)
        for layer in layers.layers:
            start = seen if layer.sees_all else job.prompt_tokens
            positions = range(start, start + job.response_tokens)
            work += self._mixing(layer, tokens, calls, positions, backward)
        return work + self._logits(tokens, calls / prompts, backward, traffic_per_logit)

    def _logits(self, tokens: int, calls: float, backward: bool, traffic_per_logit: int) -> Work:
        job, layers = self._job, self._job.layers
        head = layers.vocabulary * layers.hidden
        logits = Work(
            matmul_flops=2 * tokens * head,
            activation_bytes=tokens * layers.vocabulary * traffic_per_logit,
            weight_bytes=calls * head * job.item_bytes,
        )
        return logits * (1 + backward + (backward and not job.weights.adapter))

    def _dense(self, tokens: int, calls: float, backward: bool) -> Work:
        """All that acts on each token alone. A matrix's backward pass is one product, and one more if it is trained."""
        job, layers, weights = self._job, self._job.layers, self._job.weights
        visited = min(weights.in_layers, weights.per_token * tokens / max(1, calls))
        frozen_passes, trained_passes = (2, 3) if backward else (1, 1)
        passes = frozen_passes if weights.adapter else trained_passes
        per_block = _OPERATIONS_PER_EXPERT_BLOCK if layers.experts_per_token else _OPERATIONS_PER_BLOCK
        operations = layers.blocks * per_block + sum(layer.operations for layer in layers.layers)
        matrices = Work(
            matmul_flops=2 * tokens * (weights.per_token * passes + weights.adapter * trained_passes),
            weight_bytes=calls * (visited * job.item_bytes * passes + weights.trained * WIDE_BYTES * backward * 3),
        )
        others = Work(
            fp32_flops=tokens * sum(layer.fp32_flops_per_token for layer in layers.layers),
            activation_bytes=tokens * job.graph_bytes_per_token() * _TRAFFIC_PER_GRAPH_BYTE,
            operations=calls * operations,
        )
        return matrices + others * (1 + _BACKWARD * backward) + self._spread_weights(tokens, calls, backward)

    def _spread_weights(self, tokens: int, calls: float, backward: bool) -> Work:
        """Each pass gathers the shards, in each direction. A token's backward pass sends its input again."""
        job, layers, layout = self._job, self._job.layers, self._job.layout
        per_shard = job.item_bytes * (1 + backward) + WIDE_BYTES * (backward and not job.weights.adapter)
        visits = tokens * layers.experts_per_token * job.weights.shardable.expert_layers * layout.expert_parallel
        sent = calls * job.sharded * per_shard * job.ranks + visits * layers.hidden * job.item_bytes * (
            2 + 3 * backward
        )
        return Work(world_bytes=sent * (layout.ranks - 1) / layout.ranks)

    def _exchange(self, layer: LayerSpec, tokens: int, backward: bool) -> Work:
        """Queries go to all ranks and outputs come back. Backward, three tensors go and one comes back in fp32."""
        item, others = self._job.item_bytes, self._job.ranks - 1
        per_query = item * (1 + layer.has_gradient) + (3 * item + WIDE_BYTES) * (backward and layer.has_gradient)
        by_head = layer.by_head_per_token * item * (1 + backward) / self._job.ranks
        return Work(team_bytes=tokens * others * (layer.query_width * per_query + by_head))

    def _mixing(self, layer: LayerSpec, tokens: int, calls: int, positions: range, backward: bool) -> Work:
        """One layer's visits to earlier tokens, for `tokens` queries that are spread evenly over `positions`."""
        pairs = layer.pairs
        if pairs is None or not positions:
            return self._exchange(layer, tokens, backward)
        backward = backward and layer.has_gradient
        seen = _mean_keys(positions, pairs.reach or math.inf)
        if pairs.unfused:
            traffic = pairs.unfused * _TRAFFIC_PER_UNFUSED_NUMBER[pairs.scattered]
            work = Work(fp32_flops=pairs.flops, activation_bytes=traffic) * (tokens * seen)
        else:
            work = Work(attention_flops=pairs.flops * tokens * seen)
        visited = _mean_keys(positions, math.inf) if pairs.scattered else seen
        work += Work(operations=calls * visited / self._sizes.page_size * _OPERATIONS_PER_PAGE)

        # A call fetches each of its keys once, and its backward pass fetches them again and adds to their gradient.
        fetched = calls * min(visited, seen * tokens / calls) / _mean_keys(positions, math.inf)
        adds = 2 * WIDE_BYTES if self._job.exact else 0
        per_key = layer.paged_per_token * (self._job.item_bytes + (self._job.item_bytes + adds) * backward)
        disk, off_device = (
            _mean_keys(positions, start) for start in (self._placement.host_start, self._placement.device_start)
        )
        moved = Work(host_bytes=off_device - disk, disk_bytes=disk) * (fetched * per_key)
        return work * (1 + FUSED_BACKWARD * backward) + moved + self._exchange(layer, tokens, backward)


def _mean_keys(positions: range, most: float) -> float:
    """The mean of min(position, most)."""
    first, stop = positions.start, positions.stop
    turn = min(max(most, first), stop)
    return ((turn**2 - first**2) / 2 + (stop - turn) * min(most, stop)) / (stop - first)
