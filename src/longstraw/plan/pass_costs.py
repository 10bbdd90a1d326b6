"""The work of single passes through the model, from which each objective builds the phases of its step.

Throughout, `backward=True` counts a forward pass together with its backward pass, and `calls` is how many times the
model is called to cover the tokens. Each call reads the weights and launches the ops again.
"""

import math
from collections.abc import Iterable

from longstraw.plan.job import Job
from longstraw.plan.work import FUSED_BACKWARD, Work
from longstraw.specs.layers import WIDE_BYTES, LayerSpec
from longstraw.specs.passes import Pass
from longstraw.specs.sizes import Sizes

# Ops that one call launches.
_OPERATIONS_PER_BLOCK = 40
_OPERATIONS_PER_EXPERT_BLOCK = 80
_OPERATIONS_PER_PAGE = 20

# Bytes of device memory that a forward pass reads and writes.
_TRAFFIC_PER_GRAPH_BYTE = 12  # for each byte that autograd would save
_TRAFFIC_PER_UNFUSED_ELEMENT = {False: 24, True: 96}  # indexed by whether the keys are gathered
_TRAFFIC_PER_SCORED_LOGIT = 40
_TRAFFIC_PER_SAMPLED_LOGIT = 200
_TRAFFIC_PER_RECURRENT_BYTE = 6  # for each byte of recurrent state, in each decoding step

_ELEMENTWISE_BACKWARD = 1.5  # the cost of the backward pass of all but matrices and attention, in forward passes
_SKIPPED_SHARE_OF_LAST_BLOCK = 0.75  # a prompt's chunk stops once the last block has stored its state


def model_flops(job: Job, sizes: Sizes, passes: Iterable[Pass]) -> float:
    """Return the FLOPs of the passes that a step really ran."""
    costs = PassCosts(job, sizes)
    total = 0.0
    for one in passes:
        forward_only = one.forward - one.backward
        total += forward_only * costs.flops(one.positions, backward=False, logits_share=one.logits)
        if one.backward:
            total += one.backward * costs.flops(one.positions, backward=True, logits_share=one.logits)
    return total


class PassCosts:
    """The work of each kind of pass, for one job at given sizes."""

    def __init__(self, job: Job, sizes: Sizes) -> None:
        self._job = job
        self._sizes = sizes
        self._prompt_placement = job.placements(sizes)[0]

    def flops(self, positions: range, backward: bool, logits_share: float) -> float:
        """Return the FLOPs of one pass over `positions`."""
        if logits_share:
            return self.with_logits(positions, 1, backward, logits_share).flops
        return self._state_only(positions, backward).flops

    def with_logits(self, positions: range, calls: int, backward: bool, logits_share: float = 1) -> Work:
        """Return the work of a pass through every layer, in which `logits_share` of the tokens reach the LM head."""
        tokens = len(positions)
        head = self._lm_head(tokens, calls, backward, _TRAFFIC_PER_SCORED_LOGIT)
        work = self._tokenwise(tokens, calls, backward) + head * logits_share
        for layer in self._job.layers.layers:
            work += self._token_mixing(layer, tokens, calls, positions, backward)
        return work

    def over_prompt(self, backward: bool) -> Work:
        """Return the work of one pass over the longest prompt, with the transfers of its own offloaded state."""
        # The read stores the state. The sweep fetches the boundaries, and the gradient of the pages.
        placement = self._prompt_placement
        tier_bytes = placement.bytes_with_gradient if backward else placement.state_bytes
        transfers = Work(host_bytes=tier_bytes["host"], disk_bytes=tier_bytes["disk"]) * self._job.cp_size
        return self._state_only(range(self._job.read_tokens), backward) + transfers

    def sweep(self, kept_tokens: int) -> Work:
        """Return the work of the sweep. The prompt's last `kept_tokens` have graphs, and need no forward pass."""
        end = self._job.read_tokens
        return self.over_prompt(backward=True) - self._state_only(range(end - kept_tokens, end), backward=False)

    def over_responses(self, responses: int, backward: bool) -> Work:
        """Return the work of computing the log-probabilities of so many responses to one prompt."""
        job, sizes = self._job, self._sizes
        length = job.response_tokens
        responses_per_batch = max(1, min(sizes.replay_batch_size, sizes.replay_tokens // length))
        calls = math.ceil(responses / responses_per_batch)
        is_chunked = length > sizes.replay_tokens
        if is_chunked:
            calls *= math.ceil(length / sizes.chunk_size)
        work = self._after_prompt(responses, calls, backward, _TRAFFIC_PER_SCORED_LOGIT, job.prompt_tokens)
        if backward and is_chunked:  # such a response is read as a span before it is swept
            work += self.over_responses(responses, backward=False)
        return work

    def decoding(self, responses: int) -> Work:
        """Return one prompt's share of the work of sampling so many responses to each open prompt."""
        job, sizes = self._job, self._sizes
        batches = math.ceil(responses / min(sizes.sample_batch_size, responses))
        calls = batches * job.response_tokens
        visible_tokens = min(job.prompt_tokens, job.config.sparse_sampling_tokens or job.prompt_tokens)
        page_bytes_per_rank = visible_tokens * job.state_bytes_per_token / job.cp_size
        state_traffic = Work(
            activation_bytes=_TRAFFIC_PER_RECURRENT_BYTE * responses * job.response_tokens * job.boundary_bytes,
            weight_bytes=calls * page_bytes_per_rank,  # each call streams the pages, as it does the weights
        )
        forward = self._after_prompt(
            responses, calls, False, _TRAFFIC_PER_SAMPLED_LOGIT, visible_tokens, job.open_prompts(sizes)
        )
        return forward + state_traffic

    def _state_only(self, positions: range, backward: bool) -> Work:
        """Return the work of a pass in chunks, each of which stops at the last layer's state."""
        plan = self._job.layers
        tokens = len(positions)
        chunks = math.ceil(tokens / self._sizes.chunk_size)
        last_index = max(index for index, layer in enumerate(plan.layers) if layer.has_gradient)
        work = self._tokenwise(tokens, chunks, backward) * (1 - _SKIPPED_SHARE_OF_LAST_BLOCK / plan.blocks)
        for index, layer in enumerate(plan.layers):
            if index != last_index:
                work += self._token_mixing(layer, tokens, chunks, positions, backward)
        return work

    def _after_prompt(
        self,
        responses: int,
        calls: int,
        backward: bool,
        traffic_per_logit: int,
        visible_tokens: int,
        prompts_per_call: int = 1,
    ) -> Work:
        """Return the work of running one prompt's responses. Full attention sees `visible_tokens` of the prompt."""
        job = self._job
        tokens = responses * job.response_tokens
        own_calls = calls / prompts_per_call  # the prompts in a call share the weights, but not the pages
        work = self._tokenwise(tokens, own_calls, backward)
        for layer in job.layers.layers:
            start = visible_tokens if layer.sees_all else job.prompt_tokens
            positions = range(start, start + job.response_tokens)
            work += self._token_mixing(layer, tokens, calls, positions, backward)
        return work + self._lm_head(tokens, own_calls, backward, traffic_per_logit)

    def _lm_head(self, tokens: int, calls: float, backward: bool, traffic_per_logit: int) -> Work:
        job, plan = self._job, self._job.layers
        parameters = plan.vocabulary * plan.hidden
        forward = Work(
            matmul_flops=2 * tokens * parameters,
            activation_bytes=tokens * plan.vocabulary * traffic_per_logit,
            weight_bytes=calls * parameters * job.item_bytes,
        )
        return forward * _matrix_products(backward, is_trained=not job.weights.adapter)

    def _tokenwise(self, tokens: int, calls: float, backward: bool) -> Work:
        """Return the work of all that acts on each token alone: linear layers, norms and activations."""
        job, plan, weights = self._job, self._job.layers, self._job.weights
        base_products = _matrix_products(backward, is_trained=not weights.adapter)
        adapter_products = _matrix_products(backward, is_trained=True)
        # A call of few tokens visits only some of the routed experts.
        parameters_per_call = min(weights.in_layers, weights.per_token * tokens / max(1, calls))
        # A backward pass writes each gradient, and reads and writes its sum.
        gradient_bytes_per_call = 3 * weights.trained * WIDE_BYTES if backward else 0
        matrices = Work(
            matmul_flops=2 * tokens * (weights.per_token * base_products + weights.adapter * adapter_products),
            weight_bytes=calls * (parameters_per_call * job.item_bytes * base_products + gradient_bytes_per_call),
        )

        operations_per_block = _OPERATIONS_PER_EXPERT_BLOCK if plan.experts_per_token else _OPERATIONS_PER_BLOCK
        operations_per_call = plan.blocks * operations_per_block + sum(layer.operations for layer in plan.layers)
        elementwise = Work(
            fp32_flops=tokens * sum(layer.fp32_flops_per_token for layer in plan.layers),
            activation_bytes=tokens * job.graph_bytes_per_token() * _TRAFFIC_PER_GRAPH_BYTE,
            operations=calls * operations_per_call,
        )
        elementwise *= 1 + _ELEMENTWISE_BACKWARD * backward
        return matrices + elementwise + self._sharded_weight_traffic(tokens, calls, backward)

    def _sharded_weight_traffic(self, tokens: int, calls: float, backward: bool) -> Work:
        """Return the bytes that FSDP and expert parallelism send."""
        job, plan, layout = self._job, self._job.layers, self._job.layout
        bytes_per_parameter = job.item_bytes
        if backward:
            bytes_per_parameter += job.item_bytes  # the shards are gathered again
            if not job.weights.adapter:
                bytes_per_parameter += WIDE_BYTES  # and their gradient is reduced in fp32
        total_bytes = calls * job.gathered_parameters * bytes_per_parameter * job.cp_size
        if layout.expert_parallel:
            expert_visits = tokens * plan.experts_per_token * job.weights.shardable.expert_layers
            # An input goes out and an output comes back. Backward, the input goes again, and so do both gradients.
            tensors_per_visit = 5 if backward else 2
            total_bytes += expert_visits * plan.hidden * job.item_bytes * tensors_per_visit
        return Work(world_bytes=total_bytes * (layout.ranks - 1) / layout.ranks)

    def _token_mixing(self, layer: LayerSpec, tokens: int, calls: int, positions: range, backward: bool) -> Work:
        """Return the work of one layer's visits to earlier tokens, for `tokens` queries lying evenly in `positions`."""
        pairs = layer.pairs
        if pairs is None or not positions:
            return self._context_parallel_traffic(layer, tokens, backward)
        backward = backward and layer.has_gradient

        keys_per_query = _mean_keys(positions, pairs.reach or math.inf)
        if pairs.unfused:
            traffic_per_pair = pairs.unfused * _TRAFFIC_PER_UNFUSED_ELEMENT[pairs.scattered]
            compute = Work(fp32_flops=pairs.flops, activation_bytes=traffic_per_pair) * (tokens * keys_per_query)
        else:
            compute = Work(attention_flops=pairs.flops * tokens * keys_per_query)

        earlier_keys = _mean_keys(positions, math.inf)
        visited_keys = earlier_keys if pairs.scattered else keys_per_query  # selected keys can lie in any page
        compute += Work(operations=calls * visited_keys / self._sizes.page_size * _OPERATIONS_PER_PAGE)
        compute *= 1 + FUSED_BACKWARD * backward

        fetched_keys_per_call = min(visited_keys, keys_per_query * tokens / calls)  # a call fetches a key only once
        fetches_per_key = calls * fetched_keys_per_call / earlier_keys
        transfers = self._page_transfers(layer, positions, fetches_per_key, backward)
        return compute + transfers + self._context_parallel_traffic(layer, tokens, backward)

    def _page_transfers(self, layer: LayerSpec, positions: range, fetches_per_key: float, backward: bool) -> Work:
        """Return the bytes that one layer moves to visit the prompt's offloaded pages."""
        job, placement = self._job, self._prompt_placement
        bytes_per_element = job.item_bytes
        if backward:
            bytes_per_element += job.item_bytes  # the page is fetched again
            if job.exact:
                bytes_per_element += 2 * WIDE_BYTES  # and its gradient is fetched and stored
        bytes_per_key = layer.paged_per_token * bytes_per_element
        disk_keys = _mean_keys(positions, placement.host_start)
        host_keys = _mean_keys(positions, placement.device_start) - disk_keys
        return Work(host_bytes=host_keys, disk_bytes=disk_keys) * (fetches_per_key * bytes_per_key)

    def _context_parallel_traffic(self, layer: LayerSpec, tokens: int, backward: bool) -> Work:
        """Return the bytes that one layer sends within the context-parallel group."""
        item_bytes, cp_size = self._job.item_bytes, self._job.cp_size
        bytes_per_query_element = item_bytes  # the queries go to every rank
        if layer.has_gradient:
            bytes_per_query_element += item_bytes  # the outputs come back
            if backward:
                bytes_per_query_element += 3 * item_bytes + WIDE_BYTES  # three tensors go, and one comes back in fp32
        directions = 2 if backward else 1
        all_to_all_bytes = layer.by_head_per_token * item_bytes * directions / cp_size
        bytes_per_token_and_peer = layer.query_width * bytes_per_query_element + all_to_all_bytes
        return Work(cp_group_bytes=tokens * (cp_size - 1) * bytes_per_token_and_peer)


def _matrix_products(backward: bool, is_trained: bool) -> int:
    """Count a matrix's products: one forward, one for its input's gradient, and one for its own if it is trained."""
    if not backward:
        return 1
    return 3 if is_trained else 2


def _mean_keys(positions: range, limit: float) -> float:
    """Return the mean of `min(position, limit)` over `positions`: how many keys a query sees, if at most `limit`."""
    start, stop = positions.start, positions.stop
    knee = min(max(limit, start), stop)  # where the count of keys stops rising
    rising_sum = (knee**2 - start**2) / 2
    flat_sum = (stop - knee) * min(limit, stop)
    return (rising_sum + flat_sum) / (stop - start)
