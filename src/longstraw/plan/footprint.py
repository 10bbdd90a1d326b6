"""The memory that one rank holds at a step's peak, and what an ordinary trainer would hold. All sizes are in bytes."""

from dataclasses import dataclass

from longstraw.config.units import MIB
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.placements import borrowed_from, place
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import WIDE_BYTES
from longstraw.specs.placement import tier_bytes
from longstraw.specs.sizes import Sizes
from longstraw.specs.tiles import EXPANDED_PER_TILE, KEY_BLOCK, LOGITS_PER_BLOCK, LOGITS_PER_TILE, decode_block_tokens

# Measured on Linux with torch's CPU build.
_LIBRARY_BYTES = 460 * MIB  # Python with torch, transformers, peft and the trainer imported
_TOKENIZER_BYTES_PER_ENTRY = 900
_TEXT_BYTES_PER_TOKEN = 12  # a row's text and its ids
_BYTES_PER_STORED_TENSOR = 1000  # the Python objects that track it
_KERNEL_BYTES = {2: 48 * MIB, 4: 32 * MIB}  # kernels' code and caches, by the element size of the model's dtype

# These two factors are indexed by `on_gpu`.
_ALLOCATOR_SLACK = {False: 1.5, True: 1.0}  # glibc's holes among a graph's tensors stay resident
_KEPT_SLACK = {False: 1.25, True: 1.0}  # a later chunk's graph fills some of an earlier one's holes

_GPU_WORKSPACE_BYTES = 64 * MIB  # cuBLAS's workspaces, for the forward and the backward thread


_PARTS = """runtime weights gathered optimizer activations kept exchange logits statistics state gradient attention
transit loading""".split()


@dataclass(frozen=True)
class Footprint:
    """One rank's predicted memory in a step."""

    by_phase: dict[str, dict[str, int]]  # the bytes on the device while training and while sampling, by what they hold
    # These are the bytes in each tier while training.
    state: dict[str, int]
    gradient: dict[str, int]
    attention: dict[str, int]

    @property
    def parts(self) -> dict[str, int]:
        """What the device holds at the peak."""
        return max(self.by_phase.values(), key=lambda parts: sum(parts.values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def tier_bytes(self, tier: str) -> int:
        """Return all that one tier holds."""
        return self.state[tier] + self.gradient[tier] + self.attention[tier]


def footprint(job: Job, sizes: Sizes, machine: Machine) -> Footprint:
    """Predict one rank's memory in each phase of a step."""
    placements = place(job, sizes)
    state = tier_bytes(*(span.state for span in placements.spans))
    gradient = tier_bytes(*(span.gradient for span in placements.spans))
    attention = placements.attention_bytes
    offloads = placements.offloads or attention["host"] + attention["disk"] > 0

    training, sampling = _fixed_parts(job, sizes, machine)
    training["activations"] -= _graph_bytes_in_place_of_kept(job, sizes)
    training["state"] += state["device"]
    training["gradient"] = gradient["device"]
    training["attention"] = attention["device"]
    training["transit"] = transit_bytes(job, sizes) if offloads else 0
    # On a CPU, loading the model can take more memory than a step does.
    loading_peak = 0 if machine.on_gpu else training["runtime"] + job.weight_bytes + _mapped_checkpoint_bytes(job)
    if job.second_model and not machine.on_gpu:  # which loads last
        loaded = sum(training[part] for part in ("runtime", "weights", "optimizer"))
        loading_peak = max(loading_peak, loaded + job.second_model.weights.loading_bytes)
    training["loading"] = max(0, loading_peak - sum(training.values()))
    if not job.samples:
        return Footprint({"training": training}, state, gradient, attention)

    held = [span for span in placements.spans if span is not placements.response]
    sampling["state"] += tier_bytes(*(span.state for span in held))["device"]
    borrowed = borrowed_from(placements, sizes)
    for span, first in zip(placements.prompts, borrowed, strict=True):
        sampling["state"] += span.state.shape.page_bytes(first, span.state.device_start)
    if job.shares_document_between_waves(sizes):
        sampling["gradient"] = tier_bytes(placements.prompt.gradient)["device"]
    sampling["attention"] = tier_bytes(*(span.attention for span in held))["device"]
    sampling["transit"] = training["transit"] if any(borrowed) else 0
    return Footprint({"training": training, "sampling": sampling}, state, gradient, attention)


def fixed_bytes(job: Job, sizes: Sizes, machine: Machine) -> tuple[int, int]:
    """Return what the device holds beside the spans' data, while training and while sampling."""
    training, sampling = _fixed_parts(job, sizes, machine)
    return sum(training.values()), sum(sampling.values())


def _fixed_parts(job: Job, sizes: Sizes, machine: Machine) -> tuple[dict[str, int], dict[str, int]]:
    always = dict.fromkeys(_PARTS, 0) | {
        "runtime": _runtime_bytes(job, machine) + (0 if machine.on_gpu else _bookkeeping_bytes(job, sizes)),
        "weights": job.weight_bytes + job.reference_weight_bytes,
        "gathered": _gathered_bytes(job),
        "optimizer": job.optimizer_bytes if job.trains else 0,
        "kept": kept_graph_bytes(job, sizes),
        "statistics": _key_statistics_bytes(job, sizes),
        # Each prompt has a last boundary. Those of the first two are in the placements.
        "state": max(0, sizes.open_prompts - 2) * job.boundary_bytes // job.cp_size,
    }
    slack = _ALLOCATOR_SLACK[sizes.on_gpu]
    training = always | {
        "activations": int(slack * max(_graph_bytes(job, sizes), _second_model_pass_bytes(job, sizes)))
        + job.planning.held_in_replay_bytes,
        "exchange": int(slack * _exchange_bytes(job, sizes)),
        "logits": _logit_bytes(job, sizes) * job.planning.models_with_logits,
    }
    return training, always | {"activations": _sampling_bytes(job, sizes) if job.samples else 0}


def transit_bytes(job: Job, sizes: Sizes) -> int:
    """Return the device memory that offloaded state passes through.

    That is one layer's page in use, the next page on its way, the fp32 gradients that wait to be written, and a
    boundary.
    """
    return max(_transit_bytes(job, sizes), _transit_bytes(job.reference, sizes))


def _transit_bytes(job: Job, sizes: Sizes) -> int:
    page_tokens = min(sizes.page_size, max(job.prompt_tokens, job.response_tokens))
    widest_layer = max(layer.paged_per_token for layer in job.layers.alike)
    page_elements = page_tokens * widest_layer // job.cp_size
    return page_elements * (2 * job.item_bytes + 3 * WIDE_BYTES) + job.boundary_bytes


def ordinary_footprint(job: Job, machine: Machine) -> dict[str, int]:
    """Return a lower bound for a data-parallel trainer with activation checkpointing and a micro-batch of 1.

    It samples with a copy of the prompt for each response, all read in one pass. The parts are those of sampling or of
    training, whichever takes more.
    """
    plan = job.layers
    tokens = job.prompt_tokens + job.response_tokens
    block_bytes_per_token = _block_bytes_per_token(job)

    sequences = job.planning.ordinary_sampled_sequences
    cached_elements = sum(layer.paged_per_token * min(tokens, layer.window or tokens) for layer in plan.layers)
    sampling = {
        "state": sequences * (cached_elements * job.item_bytes + job.boundary_bytes),
        "activations": sequences * tokens * block_bytes_per_token // 2,
    }

    checkpoint_bytes_per_token = plan.blocks * plan.streams * plan.hidden * job.item_bytes
    scored_tokens = job.response_tokens or tokens
    training = {
        "activations": tokens * (checkpoint_bytes_per_token + block_bytes_per_token),
        "logits": scored_tokens * plan.vocabulary * 2 * WIDE_BYTES,
    }
    return {
        "runtime": _runtime_bytes(job, machine),
        "weights": job.weights.held_bytes + (job.reference_weight_bytes if job.second_model else 0),
        "optimizer": job.weights.optimizer_bytes,
        **max(sampling, training, key=lambda parts: sum(parts.values())),
    }


# The process and the weights


def _runtime_bytes(job: Job, machine: Machine) -> int:
    """Return the memory of the libraries, the tokenizer and a step's text."""
    if machine.on_gpu:
        return machine.taken_bytes + _GPU_WORKSPACE_BYTES
    # The usual figure is a floor, so that the same settings give the same sizes from run to run.
    usual_bytes = _LIBRARY_BYTES + job.layers.vocabulary * _TOKENIZER_BYTES_PER_ENTRY
    text_bytes = job.config.prompts_per_step * job.prompt_tokens * _TEXT_BYTES_PER_TOKEN
    return max(usual_bytes, machine.taken_bytes) + _KERNEL_BYTES.get(job.item_bytes, 0) + text_bytes


def _bookkeeping_bytes(job: Job, sizes: Sizes) -> int:
    """Return the host memory of the Python objects that track the stored tensors."""
    tokens = job.open_tokens(sizes)
    pages = (tokens + job.reference.prompt_tokens * job.uses_reference) // sizes.page_size
    chunks = tokens // sizes.chunk_size if job.keeps_gradient else 0
    paged_layers = _paged_layers(job)
    recurrent_layers = len(job.layers.layers) - paged_layers
    # A layer's page is its keys and values, each with a gradient. A boundary is two tensors, as is a kept result.
    by_chunk = recurrent_layers + (paged_layers if sizes.keep_attention else 0)
    return (4 * paged_layers * pages + 2 * by_chunk * chunks) * _BYTES_PER_STORED_TENSOR


def _mapped_checkpoint_bytes(job: Job) -> int:
    """Return how much of the checkpoint a rank maps while it loads: its own shards, and about as much again."""
    mapped_share = min(1, 2 * job.weight_bytes / max(1, job.weights.held_bytes))
    return int(job.weights.loading_bytes * mapped_share)


def _gathered_bytes(job: Job) -> int:
    """Return the memory of the largest FSDP unit while it is gathered."""
    shardable, layout = job.weights.shardable, job.layout
    if not layout.shards_weights:
        return 0
    copies = 2  # the unit in use, and the next one
    if layout.dp_size > 1:
        copies += 1  # and another context-parallel group's unit beside it
    bytes_per_parameter = copies * job.item_bytes
    if not job.weights.adapter:
        bytes_per_parameter += 2 * WIDE_BYTES  # its gradient is reduced in fp32
    return shardable.largest_unit * bytes_per_parameter


# Sampling


def _sampling_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of one batch of responses while they are sampled. Each lies on one of the ranks."""
    rows = min(sizes.sample_batch_size, job.planning.batch_sequences * job.prompts)
    block_tokens = decode_block_tokens(job.row_tokens(sizes), sizes.on_gpu)
    blocks = (ceil_div(rows, job.cp_size) + bool(job.episode)) * ceil_div(job.row_tokens(sizes), block_tokens)
    # Each block gives a partial result for its row's queries, which are copied to it.
    part_bytes = 3 * max(layer.query_width for layer in job.layers.alike) * job.item_bytes
    pool_bytes = (blocks + 1) * block_tokens * job.state_bytes_per_token + blocks * part_bytes
    logit_copies = 12 if job.config.top_p < 1 else 6
    logit_bytes = _ALLOCATOR_SLACK[sizes.on_gpu] * logit_copies * job.layers.vocabulary * WIDE_BYTES
    row_bytes = job.boundary_bytes // job.cp_size

    adapter_bytes = 2 * job.weights.adapter * job.item_bytes
    copied_bytes = job.copied_bytes(sizes.on_gpu) if sizes.merge_lora else 0
    batch_bytes = pool_bytes + rows * row_bytes + int(ceil_div(rows, job.cp_size) * logit_bytes)
    return batch_bytes + adapter_bytes + copied_bytes + _between_turns_bytes(job, sizes, rows)


def _between_turns_bytes(job: Job, sizes: Sizes, rows: int) -> int:
    """Return what episodes hold beside the batch: rows' earlier recurrent states, and a pass over a tool's result."""
    if not job.episode:
        return 0
    states = rows * (1 + job.row_tokens(sizes) // sizes.chunk_size)
    tokens = ceil_div(min(sizes.chunk_size, job.response_tokens), job.cp_size)
    pass_bytes = _ALLOCATOR_SLACK[sizes.on_gpu] * _pass_bytes(job, sizes, tokens, 1, job.state_bytes_per_token)
    return states * job.boundary_bytes // job.cp_size + int(pass_bytes)


def _key_statistics_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of the key bounds by which sparse sampling ranks blocks: two keys for each block."""
    if not (job.trains and job.config.sparse_sampling_tokens):
        return 0
    elements_per_block = 0
    for layer in job.layers.layers:
        if layer.sees_all:
            # All of a latent is its key. In other pages, a key is half of a token's elements.
            elements_per_block += 2 * layer.paged_per_token if layer.kind == "latent" else layer.paged_per_token
    key_blocks = job.open_tokens(sizes) // KEY_BLOCK
    return key_blocks * elements_per_block * job.item_bytes // job.cp_size


# Autograd graphs


def _graph_bytes(job: Job, sizes: Sizes, beside_kept: bool = False) -> int:
    """Return the memory of the largest pass, which is over one chunk of a prompt or one replayed batch."""
    chunk_tokens = ceil_div(min(sizes.chunk_size, job.prompt_tokens), job.cp_size)
    # A chunk that is not run again with a graph holds only its state until it ends.
    sweep_recomputes = job.keeps_gradient and sizes.kept_tokens < job.open_tokens(sizes) and not beside_kept
    saved_per_token = _saved_bytes_per_prompt_token(job, sizes) if sweep_recomputes else job.state_bytes_per_token
    if sizes.recompute_layers and job.keeps_gradient:  # beside so small a graph, the chunk's gradient counts
        saved_per_token += _largest_block_bytes_per_token(job) + _chunk_gradient_bytes_per_token(job)
    chunk_bytes = _pass_bytes(job, sizes, chunk_tokens, 1, saved_per_token)
    replayed_per_token = job.graph_bytes_per_token
    if sizes.recompute_layers:
        replayed_per_token = _block_input_bytes_per_token(job) + _largest_block_bytes_per_token(job)
        if job.planning.replayed_length > sizes.replay_tokens:  # it is swept like a prompt
            replayed_per_token += job.state_bytes_per_token + _chunk_gradient_bytes_per_token(job)
    replay_bytes = _pass_bytes(
        job, sizes, _replayed_tokens(job, sizes), _replayed_sequences(job, sizes), replayed_per_token
    )
    return max(chunk_bytes, replay_bytes) + _saved_weight_bytes(job, sizes) + _new_gradient_bytes(job)


def _graph_bytes_in_place_of_kept(job: Job, sizes: Sizes) -> int:
    """Return what a chunk's graph does not add to the kept ones: a lone prompt's sweep has freed those by then."""
    is_alone = job.samples and job.prompts == 1 and not (job.episode or job.second_model)
    if not is_alone or sizes.kept_tokens < sizes.chunk_size:
        return 0
    return int(_ALLOCATOR_SLACK[sizes.on_gpu] * (_graph_bytes(job, sizes) - _graph_bytes(job, sizes, beside_kept=True)))


def _second_model_pass_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of the largest pass of a teacher or of a reference model of its own. It has no graph."""
    other = job.reference
    if other is job:
        return 0
    tokens = max(ceil_div(min(sizes.chunk_size, other.prompt_tokens), job.cp_size), _replayed_tokens(job, sizes))
    return _pass_bytes(other, sizes, tokens, _replayed_sequences(job, sizes), other.state_bytes_per_token)


def _pass_bytes(job: Job, sizes: Sizes, tokens: int, sequences: int, saved_bytes_per_token: int) -> int:
    """Return the memory of one pass over a rank's `tokens`: what it saves, and what the running block needs."""
    activation_bytes = tokens * (saved_bytes_per_token + _block_bytes_per_token(job))
    recurrent_bytes = 3 * sequences * job.boundary_bytes // job.cp_size
    return activation_bytes + _attention_scratch_bytes(job, sizes, tokens) + recurrent_bytes


def _attention_scratch_bytes(job: Job, sizes: Sizes, tokens: int) -> int:
    """Return the fp32 memory that the most demanding layer takes while a rank's `tokens` visit one page."""
    page_keys = min(sizes.page_size, job.prompt_tokens + job.response_tokens) // job.cp_size
    queries = tokens * job.cp_size  # every rank's queries visit this rank's keys
    most_elements = 0
    for layer in job.layers.alike:
        pairs = layer.pairs
        if pairs is None:
            continue
        gradient_elements = 0 if pairs.scattered else 2 * page_keys * layer.paged_per_token
        keys_per_query = min(page_keys, pairs.reach or page_keys) // pairs.stride
        tile_elements = min(queries * keys_per_query * pairs.unfused, pairs.tile[sizes.on_gpu])
        expanded_elements = min(page_keys * pairs.expanded_per_key, EXPANDED_PER_TILE[sizes.on_gpu])
        elements = gradient_elements + 3 * tile_elements + 6 * expanded_elements + queries * pairs.sums_per_query
        most_elements = max(most_elements, elements)
    return most_elements * WIDE_BYTES


def _new_gradient_bytes(job: Job) -> int:
    """Return the memory of the largest weight's gradient, as it is computed and as it is added to its sum."""
    if not job.trains:
        return 0
    parameters = job.weights.largest_trained
    if job.layout.divides_weights and job.weights.shardable.experts:
        parameters //= job.layout.ranks
    return 2 * parameters * job.item_bytes


def kept_graph_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of the graphs that the read keeps for the sweep."""
    if not (job.keeps_gradient and sizes.kept_tokens):
        return 0
    tokens = min(sizes.kept_tokens, job.open_tokens(sizes))
    if not tokens:
        return 0
    graphs = ceil_div(tokens, sizes.chunk_size) + sizes.open_prompts - 1
    bytes_per_graph = _saved_weight_bytes(job, sizes) + 2 * job.boundary_bytes
    saved_bytes = tokens * _saved_bytes_per_prompt_token(job, sizes) // job.cp_size + graphs * bytes_per_graph
    return int(_KEPT_SLACK[sizes.on_gpu] * saved_bytes)


def _exchange_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of context-parallel attention's backward pass.

    It holds the queries, outputs and gradients of all the group's ranks, and copies of them for each page.
    """
    if job.cp_size == 1:
        return 0
    tokens = max(min(sizes.chunk_size, job.prompt_tokens), _replayed_tokens(job, sizes) * job.cp_size)
    widest_query = max(layer.query_width for layer in job.layers.alike)
    return tokens * widest_query * (5 * job.item_bytes + 3 * WIDE_BYTES)


def _logit_bytes(job: Job, sizes: Sizes) -> int:
    """Return the memory of one block of logits with its gradient, and of its fp32 tiles."""
    block_elements = min(_replayed_tokens(job, sizes) * job.layers.vocabulary, LOGITS_PER_BLOCK)
    tile_elements = min(block_elements, LOGITS_PER_TILE[sizes.on_gpu])
    return 2 * block_elements * job.item_bytes + 3 * tile_elements * WIDE_BYTES


def _replayed_sequences(job: Job, sizes: Sizes) -> int:
    """Return the most sequences in one replayed batch."""
    if not job.planning.replays:
        return 0
    return min(sizes.replay_batch_size, job.planning.batch_sequences, sizes.replay_tokens)


def _replayed_tokens(job: Job, sizes: Sizes) -> int:
    """Return the most tokens that one rank has in one replayed graph."""
    length = job.planning.replayed_length
    graph_tokens = sizes.replay_tokens
    if length > sizes.replay_tokens:  # such a sequence is replayed in chunks
        graph_tokens = max(graph_tokens, sizes.chunk_size)
    return ceil_div(min(graph_tokens, _replayed_sequences(job, sizes) * length), job.cp_size)


def _saved_bytes_per_prompt_token(job: Job, sizes: Sizes) -> int:
    """Return what a chunk's graph saves for a token. Its last block stops at its state, a third of the way in."""
    if sizes.recompute_layers:
        return _block_input_bytes_per_token(job) + job.state_bytes_per_token
    last_block_bytes = _block_bytes_per_token(job)
    if job.layers.mlp_blocks:  # its blocks differ too much for their mean to serve
        last_block_bytes = job.layers.layers[-1].graph_bytes_per_token(job.item_bytes)
    return job.graph_bytes_per_token - last_block_bytes * 2 // 3


def _block_input_bytes_per_token(job: Job) -> int:
    """Return what a graph that recomputes its layers keeps for a token: each block's input, and attention's results."""
    plan = job.layers
    input_bytes = plan.blocks * plan.streams * plan.hidden * job.item_bytes
    return input_bytes + plan.attention_bytes_per_token(job.item_bytes, job.cp_size)


def _largest_block_bytes_per_token(job: Job) -> int:
    by_layer = [layer.graph_bytes_per_token(job.item_bytes) for layer in job.layers.alike]
    in_all_layers = sum(size * count for size, count in zip(by_layer, job.layers.alike.values(), strict=True))
    return (job.graph_bytes_per_token - in_all_layers) // job.layers.blocks + max(by_layer)


def _chunk_gradient_bytes_per_token(job: Job) -> int:
    """Return the gradient of a token's state as the sweep holds it: fetched in fp32, and cast to the model's type."""
    cast_bytes = job.state_bytes_per_token if job.item_bytes < WIDE_BYTES else 0
    return job.state_bytes_per_token // job.item_bytes * WIDE_BYTES + cast_bytes


def _saved_weight_bytes(job: Job, sizes: Sizes) -> int:
    """Return the copies of weights that a graph saves."""
    return job.weights.graph_bytes // (job.layers.blocks if sizes.recompute_layers else 1)


def _block_bytes_per_token(job: Job) -> int:
    return job.graph_bytes_per_token // job.layers.blocks


def _paged_layers(job: Job) -> int:
    return sum(count for layer, count in job.layers.alike.items() if layer.paged_per_token)
