"""The work of single passes through the model, from which each objective builds the phases of its step.

Throughout, `calls` is how many times the model is called to cover the tokens. Each call reads the weights and launches
the ops again.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from longstraw.plan.costs.work import FUSED_BACKWARD, Work, sharded_weight_work
from longstraw.plan.job import Job
from longstraw.plan.placements import SpanPlacements, place
from longstraw.specs.layers import WIDE_BYTES, LayerSpec
from longstraw.specs.passes import Pass
from longstraw.specs.placement import Placement, tier_bytes
from longstraw.specs.sizes import Sizes

# Ops that one call launches.
_OPERATIONS_PER_BLOCK = 40
_OPERATIONS_PER_EXPERT_BLOCK = 45
_OPERATIONS_PER_PAGE = 10
_OPERATIONS_WHEN_RECOMPUTED = 0.6  # as a share of the first pass's, since attention is left out

# Bytes of device memory that a forward pass reads and writes.
_TRAFFIC_PER_GRAPH_BYTE = 12  # for each byte that autograd would save
_TRAFFIC_PER_UNFUSED_ELEMENT = {False: 24, True: 96}  # indexed by whether the keys are gathered
_TRAFFIC_PER_SCORED_LOGIT = 40

_ELEMENTWISE_BACKWARD = 1.5  # the cost of the backward pass of all but matrices and attention, in forward passes
_SKIPPED_SHARE_OF_LAST_BLOCK = 0.75  # a prompt's chunk stops once the last block has stored its state


class _Effort(NamedTuple):
    """How often each part of the model runs over the same tokens."""

    forward: int  # each block
    attention: int  # the forward pass of the attention whose result can be kept
    backward: bool


_FORWARD = _Effort(forward=1, attention=1, backward=False)
_WITH_BACKWARD = _Effort(forward=1, attention=1, backward=True)


class _Visit(NamedTuple):
    """The earlier tokens that a pass attends to, where they may be offloaded."""

    span: SpanPlacements
    seen: range  # how many of the span's tokens its first and its last call see
    later: int = 0  # the mean number of tokens between the span's end and a query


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

    def __init__(self, job: Job, sizes: Sizes, finished_tokens: int = 0) -> None:
        """`finished_tokens` are those of the prompts that came before this one in its wave."""
        self._job = job
        self._sizes = sizes
        self._placements = place(job, sizes, finished_tokens)
        forward = 2 if sizes.recompute_layers else 1
        self._in_one_graph = _Effort(forward, attention=1, backward=True)
        self._swept = _Effort(forward, attention=0 if sizes.keep_attention and job.keeps_gradient else 1, backward=True)

    def flops(self, positions: range, backward: bool, logits_share: float) -> float:
        """Return the FLOPs of one pass over `positions`, with nothing computed twice."""
        effort = _WITH_BACKWARD if backward else _FORWARD
        if logits_share:
            return self._with_logits(positions, len(positions), 1, effort, [], logits_share).flops
        return self._state_only(positions, effort, None).flops

    def read(self) -> Work:
        """Return the work of reading the longest prompt, and of storing what is offloaded of it."""
        prompt = self._placements.prompt
        work = self._state_only(range(self._job.read_tokens), _FORWARD, prompt)
        return work + self._moving(prompt.state, prompt.attention)

    def sweep(self, kept_tokens: int) -> Work:
        """Return the work of the sweep. The prompt's last `kept_tokens` have graphs, and need no forward pass."""
        prompt, end = self._placements.prompt, self._job.read_tokens
        from_graphs = _Effort(self._swept.forward - 1, attention=0, backward=True)
        work = self._state_only(range(end - kept_tokens), self._swept, prompt)
        work += self._state_only(range(end - kept_tokens, end), from_graphs, prompt)
        return work + self._fetching_for_sweep(prompt)

    def sweep_with_logits(self) -> Work:
        """Return the work of the sweep over a row in which every token has a loss."""
        prompt, tokens = self._placements.prompt, self._job.prompt_tokens
        chunks = math.ceil(tokens / self._sizes.chunk_size)
        visits = [_Visit(prompt, self._chunk_starts(range(tokens)))]
        return self._with_logits(range(tokens), tokens, chunks, self._swept, visits) + self._fetching_for_sweep(prompt)

    def whole_row(self) -> Work:
        """Return the work of training on a row that fits in one graph."""
        tokens = self._job.prompt_tokens
        return self._with_logits(range(tokens), tokens, 1, self._in_one_graph, [])

    def replay(self, responses: int) -> Work:
        """Return the work of the log-probabilities of so many responses to one prompt, and of their backward pass."""
        prompt, response = self._placements.prompt, self._placements.response
        if response is None:
            return self._over_responses(responses, self._in_one_graph, prompt)
        # A long response is read as a span, and then swept.
        work = self._over_responses(responses, _FORWARD, prompt) + self._over_responses(responses, self._swept, prompt)
        return (
            work + (self._moving(response.state, response.attention) + self._fetching_for_sweep(response)) * responses
        )

    def tool_results(self, episodes: int) -> Work:
        """Return the work of reading what comes back to so many episodes, with a pass for each result."""
        job, shape = self._job, self._job.episode
        if not (shape and shape.tool_tokens):
            return Work()
        calls = episodes * max(shape.turns - 1, math.ceil(shape.tool_tokens / self._sizes.chunk_size))
        visits = [_Visit(self._placements.prompt, range(job.read_tokens, job.read_tokens), later=shape.tokens // 2)]
        positions = range(job.prompt_tokens, job.prompt_tokens + shape.tokens)
        return self._with_logits(positions, episodes * shape.tool_tokens, calls, _FORWARD, visits, logits_share=0)

    def scoring(self, responses: int) -> Work:
        """Return the work of replaying so many responses with no graph."""
        return self._over_responses(responses, _FORWARD, self._placements.prompt)

    def reference(self, responses: int, read_share: float) -> Work:
        """Return the work of scoring so many responses under the reference model, which reads a share of the prompt."""
        if self._job.reference is not self._job:
            sizes = replace(self._sizes, tier_budget=self._sizes.reference_tier_budget, open_prompts=1)
            its_costs = PassCosts(self._job.reference, sizes)
            return its_costs.read() * read_share + its_costs.scoring(responses)
        reference = self._placements.reference
        assert reference is not None
        read = self._state_only(range(self._job.read_tokens), _FORWARD, reference) + self._moving(reference.state)
        return read * read_share + self._over_responses(responses, _FORWARD, reference)

    def _over_responses(self, responses: int, effort: _Effort, prompt: SpanPlacements) -> Work:
        job, sizes = self._job, self._sizes
        length = job.response_tokens
        calls = math.ceil(responses / max(1, min(sizes.replay_batch_size, sizes.replay_tokens // length)))
        visits = [_Visit(prompt, range(job.read_tokens, job.read_tokens), later=length // 2)]
        if self._placements.response:
            calls *= math.ceil(length / sizes.chunk_size)
            visits.append(_Visit(self._placements.response, self._chunk_starts(range(length))))
        positions = range(job.prompt_tokens, job.prompt_tokens + length)
        return self._with_logits(positions, responses * length, calls, effort, visits, job.drawn_tokens / length)

    def _with_logits(
        self, positions: range, tokens: int, calls: int, effort: _Effort, visits: list[_Visit], logits_share: float = 1
    ) -> Work:
        """Return the work of a pass through every layer, in which `logits_share` of the tokens reach the LM head."""
        work = self._tokenwise(tokens, calls, effort) + self._lm_head(tokens, calls, effort.backward) * logits_share
        for layer, count in self._job.layers.alike.items():
            work += self._token_mixing(layer, tokens, calls, positions, effort, visits) * count
        return work

    def _state_only(self, positions: range, effort: _Effort, span: SpanPlacements | None) -> Work:
        """Return the work of a pass in chunks, each of which stops at the last layer's state."""
        plan = self._job.layers
        tokens = len(positions)
        if not tokens:
            return Work()
        chunks = math.ceil(tokens / self._sizes.chunk_size)
        visits = [_Visit(span, self._chunk_starts(positions))] if span else []
        last = next(layer for layer in reversed(plan.layers) if layer.has_gradient)
        work = self._tokenwise(tokens, chunks, effort) * (1 - _SKIPPED_SHARE_OF_LAST_BLOCK / plan.blocks)
        for layer, count in plan.alike.items():
            skipped = layer == last and layer.pairs is not None  # pages are stored before they are attended to
            work += self._token_mixing(layer, tokens, chunks, positions, effort, visits) * (count - skipped)
        return work

    def _chunk_starts(self, positions: range) -> range:
        chunk_size = self._sizes.chunk_size
        return range(positions.start, positions.start + (len(positions) - 1) // chunk_size * chunk_size)

    def _moving(self, *placements: Placement | None) -> Work:
        """Return the transfer of all that is offloaded of these, once."""
        moved = tier_bytes(*placements)
        return Work(host_bytes=moved["host"], disk_bytes=moved["disk"]) * self._job.cp_size

    def _fetching_for_sweep(self, span: SpanPlacements) -> Work:
        """Return the transfer of what a sweep takes of each chunk: its gradient, kept results and boundary."""
        shape, state = span.state.shape, span.state
        pages = Work(
            host_bytes=shape.page_bytes(state.host_start, state.device_start),
            disk_bytes=shape.page_bytes(0, state.host_start),
        )
        return self._moving(span.state, span.gradient, span.attention) - pages * self._job.cp_size

    def _lm_head(self, tokens: int, calls: float, backward: bool) -> Work:
        job, plan = self._job, self._job.layers
        parameters = plan.vocabulary * plan.hidden
        forward = Work(
            matmul_flops=2 * tokens * parameters,
            activation_bytes=tokens * plan.vocabulary * _TRAFFIC_PER_SCORED_LOGIT,
            weight_bytes=calls * parameters * job.item_bytes,
        )
        return forward * _matrix_products(_WITH_BACKWARD if backward else _FORWARD, not job.weights.adapter)

    def _tokenwise(self, tokens: int, calls: float, effort: _Effort) -> Work:
        """Return the work of all that acts on each token alone: linear layers, norms and activations."""
        job, plan, weights = self._job, self._job.layers, self._job.weights
        base_products = _matrix_products(effort, is_trained=not weights.adapter)
        adapter_products = _matrix_products(effort, is_trained=True)
        # A call of few tokens visits only some of the routed experts.
        parameters_per_call = min(weights.in_layers, weights.per_token * tokens / max(1, calls))
        # A backward pass writes each gradient, and reads and writes its sum.
        gradient_bytes_per_call = 3 * weights.trained * WIDE_BYTES if effort.backward else 0
        matrices = Work(
            matmul_flops=2 * tokens * (weights.per_token * base_products + weights.adapter * adapter_products),
            weight_bytes=calls * (parameters_per_call * job.item_bytes * base_products + gradient_bytes_per_call),
        )

        operations_per_block = _OPERATIONS_PER_EXPERT_BLOCK if plan.experts_per_token else _OPERATIONS_PER_BLOCK
        in_layers = 0.0
        for layer, count in plan.alike.items():
            in_layers += count * (calls * layer.operations + tokens * layer.operations_per_token)
        elementwise = Work(
            fp32_flops=tokens * sum(count * layer.fp32_flops_per_token for layer, count in plan.alike.items()),
            activation_bytes=tokens * job.graph_bytes_per_token * _TRAFFIC_PER_GRAPH_BYTE,
        )
        passes = effort.forward + _ELEMENTWISE_BACKWARD * effort.backward
        elementwise *= passes
        if effort.backward and self._sizes.recompute_layers:
            passes -= 1 - _OPERATIONS_WHEN_RECOMPUTED
        elementwise.operations = passes * (calls * plan.blocks * operations_per_block + in_layers)
        return matrices + elementwise + sharded_weight_work(job, tokens, calls, effort.forward, effort.backward)

    def _token_mixing(
        self, layer: LayerSpec, tokens: int, calls: int, positions: range, effort: _Effort, visits: list[_Visit]
    ) -> Work:
        """Return the work of one layer's visits to earlier tokens, for `tokens` queries lying evenly in `positions`."""
        forward = effort.attention if layer.keeps_attention else effort.forward
        backward = effort.backward and layer.has_gradient
        work = self._context_parallel_traffic(layer, tokens, calls, forward, backward)
        pairs = layer.pairs
        if pairs is None or not positions:
            return work

        keys_per_query = _mean_keys(positions, pairs.reach or math.inf)
        compute = Work(fp32_flops=pairs.flops) if pairs.in_fp32 else Work(attention_flops=pairs.flops)
        compute.activation_bytes = pairs.unfused * _TRAFFIC_PER_UNFUSED_ELEMENT[pairs.scattered]
        compute *= tokens * keys_per_query / pairs.stride
        earlier_keys = _mean_keys(positions, math.inf)
        visited_keys = earlier_keys if pairs.scattered else keys_per_query  # selected keys can lie in any page
        compute.operations = calls * visited_keys / self._sizes.page_size * _OPERATIONS_PER_PAGE
        work += compute * (forward + FUSED_BACKWARD * backward)

        # A call fetches a selected key only once for each of its tiles, which is taken to be once.
        fetched_share = min(1, keys_per_query * tokens / calls / earlier_keys) if pairs.scattered else 1
        elements = calls * fetched_share * layer.paged_per_token
        for visit in visits:
            if visit.span.state.device_start:
                fetches = (forward + backward) * self._job.item_bytes
                work += self._offloaded_keys(visit, visit.span.state, layer.window) * (elements * fetches)
            if backward and visit.span.gradient and visit.span.gradient.device_start:  # it is fetched and stored
                work += self._offloaded_keys(visit, visit.span.gradient, layer.window) * (elements * 2 * WIDE_BYTES)
        return work

    def _offloaded_keys(self, visit: _Visit, placement: Placement, window: int | None) -> Work:
        """Return how many of the keys that a call sees lie in host memory and on disk, on average."""

        def before(limit: int) -> float:
            keys = _mean_keys(visit.seen, limit)
            if window is None:
                return keys
            reach = max(0, window - visit.later) + self._sizes.page_size // 2  # pages are fetched whole
            too_old = range(max(0, visit.seen.start - reach), max(0, visit.seen.stop - reach))
            return max(0, keys - _mean_keys(too_old, limit) * (len(too_old) or 1) / (len(visit.seen) or 1))

        on_disk = before(placement.host_start)
        return Work(host_bytes=max(0, before(placement.device_start) - on_disk), disk_bytes=on_disk)

    def _context_parallel_traffic(
        self, layer: LayerSpec, tokens: int, calls: int, forward: int, backward: bool
    ) -> Work:
        """Return what one layer sends within the context-parallel group."""
        item_bytes, cp_size = self._job.item_bytes, self._job.cp_size
        if cp_size == 1:
            return Work()
        # The queries go to every rank, and the outputs come back.
        bytes_per_query_element = forward * item_bytes * (2 if layer.has_gradient else 1)
        if backward:
            bytes_per_query_element += 3 * item_bytes + WIDE_BYTES  # three tensors go, and one comes back in fp32
        all_to_all_bytes = layer.by_head_per_token * item_bytes * (forward + backward) / cp_size
        bytes_per_token_and_peer = layer.query_width * bytes_per_query_element + all_to_all_bytes
        collectives_forward = 2 if layer.pairs and layer.has_gradient else 4
        collectives_backward = 5 if layer.pairs and layer.pairs.scattered else collectives_forward
        return Work(
            cp_group_bytes=tokens * (cp_size - 1) * bytes_per_token_and_peer,
            collectives=calls * (collectives_forward * forward + collectives_backward * backward),
        )


def _matrix_products(effort: _Effort, is_trained: bool) -> int:
    """Count a matrix's products: those forward, one for its input's gradient, and one for its own if it is trained."""
    if not effort.backward:
        return effort.forward
    return effort.forward + (2 if is_trained else 1)


def _mean_keys(positions: range, limit: float) -> float:
    """Return the mean of `min(position, limit)` over `positions`: how many keys a query sees, if at most `limit`."""
    start, stop = positions.start, positions.stop
    if start == stop:
        return min(start, limit)
    knee = min(max(limit, start), stop)  # where the count of keys stops rising
    rising_sum = (knee**2 - start**2) / 2
    flat_sum = (stop - knee) * min(limit, stop)
    return (rising_sum + flat_sum) / (stop - start)
