"""The memory that one rank holds at a step's peak, and what an ordinary trainer would."""

from dataclasses import dataclass

from longstraw.config.units import MIB
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.specs.layers import WIDE_BYTES
from longstraw.specs.placement import TIERS, Placement
from longstraw.specs.sizes import Sizes
from longstraw.specs.tiles import DECODE_GROWTH, KEY_BLOCK, LOGITS_PER_BLOCK, LOGITS_PER_TILE

# Measured on Linux with torch's CPU build.
_LIBRARY_BYTES = 400 * MIB  # Python with torch and transformers imported
_TOKENIZER_BYTES_PER_ENTRY = 900
_TEXT_BYTES_PER_TOKEN = 12  # a row's text and its ids
_BYTES_PER_STORED_TENSOR = 1000  # Python's own record of it
_KERNEL_BYTES = {2: 48 * MIB, 4: 32 * MIB}  # their code and caches, by the size of the model's type
_ALLOCATOR_SLACK = {False: 1.5, True: 1.0}  # by "on a GPU": glibc's holes among a graph's tensors stay resident
_KEPT_SLACK = {False: 1.25, True: 1.0}  # a later chunk's graph fills some of an earlier one's holes
_GPU_WORKSPACE_BYTES = 64 * MIB  # cuBLAS's, for the forward and the backward thread


@dataclass(frozen=True)
class Footprint:
    parts: dict[str, int]  # on the device
    state: dict[str, int]  # by tier, as is the next
    gradient: dict[str, int]

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def tier_bytes(self, tier: str) -> int:
        return self.state[tier] + self.gradient[tier]


def footprint(job: Job, sizes: Sizes, machine: Machine) -> Footprint:
    placements, weights = job.placements(sizes), job.weights
    state = {tier: sum(placement.state_bytes[tier] for placement in placements) for tier in TIERS}
    gradient = {tier: sum(placement.gradient_bytes[tier] for placement in placements) for tier in TIERS}
    state["device"] += (job.open_prompts(sizes) - 1) * job.layers.boundary_bytes(job.item_bytes)  # each has its last
    reference = job.held_bytes if job.trains and job.config.beta and not weights.adapter else 0
    parts = {
        "runtime": _runtime_bytes(job, machine) + (0 if machine.on_gpu else _record_bytes(job, placements)),
        "weights": job.held_bytes + reference,
        "gathered": _gathered_bytes(job),
        "optimizer": job.optimizer_bytes if job.trains else 0,
        "activations": int(max(_sample_bytes(job, sizes), _ALLOCATOR_SLACK[sizes.on_gpu] * _graph_bytes(job, sizes))),
        "kept": int(_KEPT_SLACK[sizes.on_gpu] * _kept_bytes(job, sizes)),
        "exchange": int(_ALLOCATOR_SLACK[sizes.on_gpu] * _exchange_bytes(job, sizes)),
        "logits": _logit_bytes(job, sizes),
        "statistics": _statistics_bytes(job, sizes),
        "state": state["device"],
        "gradient": gradient["device"],
        "transit": transit_bytes(job, sizes) if any(placement.device_start for placement in placements) else 0,
    }
    # A rank maps its own rows, and about as many beside them.
    mapped = int(weights.loading_bytes * min(1, 2 * job.held_bytes / max(1, weights.held_bytes)))
    while_loading = 0 if machine.on_gpu else parts["runtime"] + job.held_bytes + mapped
    parts["loading"] = max(0, while_loading - sum(parts.values()))
    return Footprint(parts, state, gradient)


def transit_bytes(job: Job, sizes: Sizes) -> int:
    """One layer's page in use and the next on its way, and the writes that wait: four tensors of gradient."""
    widest = max(layer.paged_per_token for layer in job.layers.layers)
    page = min(sizes.page_size, max(job.prompt_tokens, job.response_tokens)) * widest // job.ranks
    return page * (2 * job.item_bytes + 3 * WIDE_BYTES) + job.layers.boundary_bytes(job.item_bytes)


def ordinary_footprint(job: Job, machine: Machine) -> dict[str, int]:
    """A floor for a data-parallel trainer that checkpoints each block and takes one sequence at a time.

    It samples with a copy of the prompt for each response, all read in one pass. This is the larger of the two stages.
    """
    layers, tokens = job.layers, job.prompt_tokens + job.response_tokens
    rows = 0 if job.config.is_supervised else -(-job.config.num_generations // job.layout.ranks)
    one_block = job.graph_bytes_per_token() // layers.blocks
    cached = sum(layer.paged_per_token * min(tokens, layer.window or tokens) for layer in layers.layers)
    state = cached * job.item_bytes + layers.boundary_bytes(job.item_bytes)
    sampling = {"state": rows * state, "activations": rows * tokens * one_block // 2}
    training = {
        "activations": tokens * (layers.blocks * layers.hidden * job.item_bytes + one_block),
        "logits": (job.response_tokens or tokens) * layers.vocabulary * 2 * WIDE_BYTES,
    }
    return {
        "runtime": _runtime_bytes(job, machine),
        "weights": job.weights.held_bytes,
        "optimizer": job.weights.optimizer_bytes,
        **max(sampling, training, key=lambda parts: sum(parts.values())),
    }


def _runtime_bytes(job: Job, machine: Machine) -> int:
    if machine.on_gpu:
        return machine.taken_bytes + _GPU_WORKSPACE_BYTES
    # The usual figure is a floor, so that the same settings give the same sizes from run to run.
    usual = _LIBRARY_BYTES + job.layers.vocabulary * _TOKENIZER_BYTES_PER_ENTRY
    text = job.config.prompts_per_step * job.prompt_tokens * _TEXT_BYTES_PER_TOKEN
    return max(usual, machine.taken_bytes) + _KERNEL_BYTES.get(job.item_bytes, 0) + text


def _record_bytes(job: Job, placements: list[Placement]) -> int:
    paged = sum(layer.paged_per_token > 0 for layer in job.layers.layers)
    carried = len(job.layers.layers) - paged
    shapes = [placement.shape for placement in placements]
    pages = sum(shape.tokens // shape.page_size for shape in shapes)
    boundaries = sum(shape.tokens // shape.chunk_size for shape in shapes if shape.exact)
    return (4 * paged * pages + 2 * carried * boundaries) * _BYTES_PER_STORED_TENSOR


def _sample_bytes(job: Job, sizes: Sizes) -> int:
    """Each row holds its own tokens' state, its recurrent state twice, and several copies of its scores."""
    layers = job.layers
    own = -(-job.response_tokens // DECODE_GROWTH) * DECODE_GROWTH * layers.state_bytes_per_token(job.item_bytes)
    moved = own // max(1, sum(layer.paged_per_token > 0 for layer in layers.layers))  # one layer's, as it grows
    scores = layers.vocabulary * WIDE_BYTES * (12 if job.config.top_p < 1 else 6)
    row = _ALLOCATOR_SLACK[sizes.on_gpu] * (own + moved + 2 * layers.boundary_bytes(job.item_bytes) + scores)
    return (
        int(min(sizes.sample_batch_size, job.responses * job.open_prompts(sizes)) * row)
        + sizes.merge_lora * job.merged_bytes
    )


def _kept_bytes(job: Job, sizes: Sizes) -> int:
    tokens = min(sizes.kept_tokens, job.most_open_tokens(sizes)) if job.exact and sizes.kept_tokens else 0
    graphs = -(-tokens // sizes.chunk_size) + job.open_prompts(sizes) - 1
    saved = tokens * _saved_per_prompt_token(job) // job.ranks
    return saved + graphs * (job.weights.graph_bytes + 2 * job.layers.boundary_bytes(job.item_bytes)) if tokens else 0


def _saved_per_prompt_token(job: Job) -> int:
    """A chunk's last block ends at its state."""
    per_token = job.graph_bytes_per_token()
    return per_token - per_token // job.layers.blocks * 2 // 3


def _statistics_bytes(job: Job, sizes: Sizes) -> int:
    """Two keys for each block. A latent is all key; other pages are half."""
    if not (job.trains and job.config.sparse_sampling_tokens):
        return 0
    layers = (layer for layer in job.layers.layers if layer.sees_all)
    per_block = sum(layer.paged_per_token * (1 + (layer.kind == "latent")) for layer in layers) * job.item_bytes
    return job.most_open_tokens(sizes) // KEY_BLOCK * per_block // job.ranks


def _graph_bytes(job: Job, sizes: Sizes) -> int:
    """The larger of one chunk of the prompt and one block of responses."""
    layers, per_token = job.layers, job.graph_bytes_per_token()
    one_block = per_token // layers.blocks
    boundary = layers.boundary_bytes(job.item_bytes)

    def one_pass(tokens: int, rows: int, saved_per_token: int) -> int:
        return tokens * (saved_per_token + one_block) + _scratch_bytes(job, sizes, tokens) + 3 * rows * boundary

    chunk = -(-min(sizes.chunk_size, job.prompt_tokens) // job.ranks)
    # With no graph, a chunk's state alone is held to its end.
    recomputes = job.exact and sizes.kept_tokens < job.most_open_tokens(sizes)
    saved = _saved_per_prompt_token(job) if recomputes else layers.state_bytes_per_token(job.item_bytes)
    replay = one_pass(_replayed_tokens(job, sizes), _replayed_rows(job, sizes), per_token)
    largest = job.weights.largest_trained // (job.layout.ranks if job.layout.expert_parallel else 1)
    one_gradient = 2 * job.trains * largest * job.item_bytes  # as it is made, and added to its sum
    return max(one_pass(chunk, 1, saved), replay) + job.weights.graph_bytes + one_gradient


def _gathered_bytes(job: Job) -> int:
    """A unit as it arrives and as it is used, and another team's beside it. If trained, its gradient goes in fp32."""
    model, layout = job.weights.shardable, job.layout
    unit = (model.largest_dense_unit if layout.expert_parallel else model.largest_unit) * layout.shards_weights
    return unit * ((2 + (layout.dp_size > 1)) * job.item_bytes + (0 if job.weights.adapter else 2 * WIDE_BYTES))


def _exchange_bytes(job: Job, sizes: Sizes) -> int:
    """Attention's backward pass has all ranks' queries, outputs and gradients, and copies of them for each page."""
    tokens = max(min(sizes.chunk_size, job.prompt_tokens), _replayed_tokens(job, sizes) * job.ranks)
    widest = max(layer.query_width for layer in job.layers.layers)
    return tokens * widest * (5 * job.item_bytes + 3 * WIDE_BYTES) if job.ranks > 1 else 0


def _scratch_bytes(job: Job, sizes: Sizes, tokens: int) -> int:
    """What the most demanding layer takes while it visits one page."""
    keys, most = min(sizes.page_size, job.prompt_tokens + job.response_tokens) // job.ranks, 0
    for layer in job.layers.layers:
        if pairs := layer.pairs:
            page_gradient = 0 if pairs.scattered else 2 * keys * layer.paged_per_token
            tile = min(tokens * job.ranks * min(keys, pairs.reach or keys) * pairs.unfused, pairs.tile[sizes.on_gpu])
            most = max(most, (page_gradient + 3 * tile) * WIDE_BYTES)
    return most


def _replayed_rows(job: Job, sizes: Sizes) -> int:
    replays = job.trains or job.config.is_supervised
    return min(sizes.replay_batch_size, job.responses, sizes.replay_tokens) if replays else 0


def _replayed_tokens(job: Job, sizes: Sizes) -> int:
    length = job.prompt_tokens if job.config.is_supervised else job.response_tokens
    most = sizes.replay_tokens if length <= sizes.replay_tokens else max(sizes.replay_tokens, sizes.chunk_size)
    return -(-min(most, _replayed_rows(job, sizes) * length) // job.ranks)


def _logit_bytes(job: Job, sizes: Sizes) -> int:
    """One block and its gradient, and the tiles in fp32."""
    block = min(_replayed_tokens(job, sizes) * job.layers.vocabulary, LOGITS_PER_BLOCK)
    return 2 * block * job.item_bytes + 3 * min(block, LOGITS_PER_TILE[sizes.on_gpu]) * WIDE_BYTES
