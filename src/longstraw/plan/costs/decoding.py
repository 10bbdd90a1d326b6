"""The work of sampling: what one token of a batch takes, and how many tokens and batches a prompt needs."""

from longstraw.plan.costs.work import ROUND_COLLECTIVES, Work
from longstraw.plan.job import Job
from longstraw.plan.placements import borrowed_from, place
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.layers import LayerSpec
from longstraw.specs.sizes import Sizes
from longstraw.specs.tiles import decode_block_tokens

# Operators in one token, without views. A test compares them with the decoder's.
_OPERATIONS_PER_TOKEN = 60  # embedding, positions, tables, the LM head and the draw
_OPERATIONS_PER_NORM = {False: 4, True: 1}  # indexed by `on_gpu`, for a norm that is fused
_OPERATIONS_PER_STOCK_NORM = 8
_OPERATIONS_PER_BLOCK = 4  # the two residual sums, and the MLP's activation
_OPERATIONS_PER_EXPERT_BLOCK = 15
_OPERATIONS_PER_FURTHER_PAGE = 2
_OPERATIONS_PER_EXCHANGE = 4
_PRODUCTS_PER_BLOCK = {"plain": 7, "adapted": 15, "merged": 4, "joined": 8}

# Bytes of device memory that are read and written.
_TRAFFIC_PER_ACTIVATION_BYTE = 12
_TRAFFIC_PER_SAMPLED_LOGIT = 200
_TRAFFIC_PER_RECURRENT_BYTE = 5
_TRAFFIC_PER_COPIED_BYTE = 6
_PACKED_SPEEDUP = 2  # of a CPU's products of a few rows, over weights that are not packed


def sampling_work(job: Job, sizes: Sizes) -> Work:
    """Return one prompt's share of the work of sampling, with every response as long as it may be."""
    group_size = job.planning.batch_sequences
    full_waves, rest = divmod(job.prompts, sizes.open_prompts)
    work = _wave_work(job, sizes, sizes.open_prompts, group_size) * full_waves
    if rest:
        work += _wave_work(job, sizes, rest, group_size)
    return work * (1 / job.prompts)


def token_work(job: Job, sizes: Sizes, rows: int, prompts: float) -> Work:
    """Return the mean work of one token in each of `rows` rows, which follow so many `prompts`."""
    plan, weights = job.layers, job.weights
    head = plan.vocabulary * plan.hidden
    weight_bytes = (min(weights.in_layers, weights.per_token * rows) + head + weights.adapter) * job.item_bytes
    if sizes.merge_lora and not sizes.on_gpu:
        weight_bytes //= _PACKED_SPEEDUP
    activation_bytes = plan.blocks * (4 * plan.hidden + 2 * plan.mlp) * job.item_bytes * _TRAFFIC_PER_ACTIVATION_BYTE
    on_every_rank = Work(
        matmul_flops=2 * rows * (weights.per_token + weights.adapter), activation_bytes=rows * activation_bytes
    )
    drawing = Work(matmul_flops=2 * head, activation_bytes=plan.vocabulary * _TRAFFIC_PER_SAMPLED_LOGIT)
    drawn_rows = ceil_div(rows, job.cp_size)  # each rank draws for its share
    work = (on_every_rank + drawing * drawn_rows) * job.cp_size
    if job.layout.divides_weights:
        work += _exchange_work(job, rows)
        weight_bytes = _divided_weight_bytes(job, rows)
    work += Work(weight_bytes=weight_bytes, activation_bytes=_TRAFFIC_PER_RECURRENT_BYTE * rows * job.boundary_bytes)
    for layer, count in plan.alike.items():
        work += _mixing_work(job, sizes, layer, rows, prompts) * count

    fetched, pages = _offloaded_work(job, sizes)
    further_pages = (max(1, prompts) - 1 + pages) * sum(count for layer, count in plan.alike.items() if layer.pairs)
    launches = _operations_per_token(job, sizes) + _OPERATIONS_PER_FURTHER_PAGE * further_pages
    if job.uses_graphs(sizes.on_gpu) and not pages:
        launches = 1
    # Each row's noise is an operator of its own. The host waits once, for the tokens that the ranks have gathered.
    return work + fetched + Work(operations=launches + drawn_rows, syncs=1, collectives=int(job.cp_size > 1))


def _divided_weight_bytes(job: Job, rows: int) -> int:
    """Return the bytes that one rank reads of weights that are used where they lie, for the rows of all replicas."""
    weights, layout = job.weights, job.layout
    whole = weights.in_layers - weights.shardable.experts + job.layers.vocabulary * job.layers.hidden
    experts = min(weights.shardable.experts, weights.per_token * rows * layout.dp_size) // layout.ranks
    return ((whole // layout.ranks if layout.shards_weights else whole) + experts + weights.adapter) * job.item_bytes


def _exchange_work(job: Job, rows: int) -> Work:
    """Return the collectives in which one token's activations go to such weights and come back."""
    plan, layout = job.layers, job.layout
    calls = job.weights.shardable.expert_layers
    elements = calls * 2 * plan.hidden
    if layout.shards_weights:
        calls += plan.blocks * _PRODUCTS_PER_BLOCK["plain"] + 2  # with the embedding and the LM head
        elements += plan.blocks * (5 * plan.hidden + 2 * plan.mlp) + plan.vocabulary // job.cp_size
    ways = 2 if layout.dp_size > 1 else 1  # one replica's ranks have the inputs already
    return Work(
        world_bytes=ways * rows * elements * job.item_bytes * job.cp_size,
        collectives=ways * calls + ROUND_COLLECTIVES,
        operations=_OPERATIONS_PER_EXCHANGE * ways * calls,
    )


def _wave_work(job: Job, sizes: Sizes, prompts: int, group_size: int) -> Work:
    full_batches, rest = divmod(prompts * group_size, sizes.sample_batch_size)
    work = Work()
    for rows, batches in ((sizes.sample_batch_size, full_batches), (rest, 1)):
        if rows and batches:
            work += token_work(job, sizes, rows, ceil_div(rows, group_size)) * (batches * job.drawn_tokens)

    if sizes.merge_lora:
        work += Work(activation_bytes=_TRAFFIC_PER_COPIED_BYTE * job.copied_bytes(sizes.on_gpu) * job.cp_size)
    placements = place(job, sizes)
    for span, first in zip(placements.prompts, borrowed_from(placements, sizes), strict=True):
        state = span.state
        on_disk = state.shape.page_bytes(min(first, state.host_start), state.host_start)
        on_host = state.shape.page_bytes(first, state.device_start) - on_disk
        work += Work(host_bytes=on_host, disk_bytes=on_disk) * job.cp_size
    return work


def _mixing_work(job: Job, sizes: Sizes, layer: LayerSpec, rows: int, prompts: float) -> Work:
    """Return one layer's visit to earlier tokens. A document's pages are read once, for all of its rows."""
    cp_size = job.cp_size
    sent_elements = layer.query_width * layer.has_gradient + layer.by_head_per_token / 4 / cp_size
    collectives = int(cp_size > 1)
    work = Work(cp_group_bytes=rows * sent_elements * job.item_bytes * cp_size * (cp_size - 1), collectives=collectives)
    if layer.pairs is None:
        return work
    shared = job.prompt_tokens
    if layer.sees_all:
        shared = min(shared, job.config.sparse_sampling_tokens or shared)
    own = (job.response_tokens + decode_block_tokens(job.response_tokens, sizes.on_gpu)) / 2
    documents = max(1, prompts / job.prompts_per_document)
    if reach := layer.pairs.reach:
        shared, own = min(shared, reach), min(own, 3 * reach)
    read_tokens = rows * (shared + own) * 3 if layer.pairs.scattered else documents * shared + rows * own
    pair_flops = layer.pairs.flops * rows * (shared + own) / layer.pairs.stride
    work += Work(weight_bytes=read_tokens * layer.paged_per_token * job.item_bytes / cp_size)
    in_fp32 = layer.pairs.in_fp32 and not layer.has_gradient  # of the kernels for decoding, only an indexer's may be
    return work + (Work(fp32_flops=pair_flops) if in_fp32 else Work(attention_flops=pair_flops))


def _offloaded_work(job: Job, sizes: Sizes) -> tuple[Work, int]:
    """Return the transfers of the pages that stay offloaded while sampling, and how many of those a layer has."""
    placements = place(job, sizes)
    state, first = placements.prompt.state, borrowed_from(placements, sizes)[0]
    if not first:
        return Work(), 0
    elements = 0.0  # that are fetched of each offloaded token
    for layer, count in job.layers.alike.items():
        if layer.pairs is None:
            continue
        share = 1.0
        if layer.window:
            share = min(first, max(0, first - (job.read_tokens - layer.window))) / first
        elif layer.pairs.scattered:
            share = min(1, (layer.pairs.reach or 0) / sizes.page_size) * job.planning.batch_sequences
        elif layer.sees_all and job.config.sparse_sampling_tokens:
            share = min(1, job.config.sparse_sampling_tokens / job.prompt_tokens)
        elements += count * share * layer.paged_per_token
    on_disk = min(first, state.host_start)
    fetched = Work(host_bytes=first - on_disk, disk_bytes=on_disk) * (elements * job.item_bytes)
    return fetched, ceil_div(first, sizes.page_size)


def _operations_per_token(job: Job, sizes: Sizes) -> int:
    plan = job.layers
    if sizes.merge_lora and job.copied_bytes(sizes.on_gpu):
        products = "joined" if job.weights.adapter and job.item_bytes < 4 else "merged"
    else:
        products = "adapted" if job.weights.adapter else "plain"
    per_norm = _OPERATIONS_PER_NORM[sizes.on_gpu] if plan.has_fused_norms else _OPERATIONS_PER_STOCK_NORM
    per_block = 2 * per_norm + _PRODUCTS_PER_BLOCK[products] + _OPERATIONS_PER_BLOCK
    if plan.experts_per_token:
        per_block += _OPERATIONS_PER_EXPERT_BLOCK
    in_layers = sum(count * (layer.decode_operations + layer.norms * per_norm) for layer, count in plan.alike.items())
    return _OPERATIONS_PER_TOKEN + plan.blocks * per_block + in_layers
