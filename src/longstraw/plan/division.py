"""Dividing the memory that a job's sizes leave among state, its gradient, attention's results and kept graphs."""

from bisect import bisect_left
from dataclasses import replace

from longstraw.plan.footprint import fixed_bytes, footprint, kept_graph_bytes, transit_bytes
from longstraw.plan.job import Job
from longstraw.plan.machines import Machine
from longstraw.plan.placements import Placements, place
from longstraw.specs.placement import TierBudget, pinnable_bytes, tier_bytes
from longstraw.specs.sizes import Sizes

# The least share of a prompt's graphs that is worth keeping. Less would save under 2% of a step.
_SHARE_WORTH_KEEPING = 1 / 16


def with_all_offloaded(job: Job, machine: Machine, sizes: Sizes) -> Sizes:
    """Return the sizes with no device memory for state, and with the host tier divided between policy and reference."""
    host_bytes = pinnable_bytes(machine.host_bytes, job.config.cpu_offload)
    reference_bytes = 0
    if job.uses_reference:  # its state has no gradient
        reference_bytes = host_bytes // 4 if job.keeps_gradient else host_bytes // 2
    ratio = job.config.capsule_ratio
    return replace(
        sizes,
        tier_budget=TierBudget(ratio, 0, host_bytes - reference_bytes),
        reference_tier_budget=TierBudget(ratio, 0, reference_bytes),
        attention_budget=TierBudget(ratio, 0, 0),
        sampling_bytes=0,
    )


def with_all_on_device(job: Job, sizes: Sizes) -> Sizes:
    """Return the sizes with just the device memory that all spans need, as far as `capsule_ratio` allows them any."""
    wanted = place(job, _unbounded(sizes))
    policy_bytes = wanted.policy_bytes["device"]
    attention_bytes = wanted.attention_bytes["device"]
    reference_bytes = job.reference.state_shape(sizes, job.reference.read_tokens, exact=False).state_bytes()
    return replace(
        sizes.with_capsule_bytes(policy_bytes),
        reference_tier_budget=replace(sizes.reference_tier_budget, capsule_bytes=reference_bytes),
        attention_budget=replace(sizes.attention_budget, capsule_bytes=attention_bytes),
    )


def divide_memory(job: Job, machine: Machine, sizes: Sizes, usable_bytes: int) -> Sizes | None:
    """Return the sizes with their budgets, and with `kept_tokens` if that is `auto`. Return None if they do not fit.

    The device goes first to pages, then to their gradient, the reference's state, attention's results and kept graphs.
    Each phase has its own room, since sampling holds no graph and no gradient, and training holds no responses.
    """
    chooses_kept = job.config.kept_tokens == "auto"
    bare = with_all_offloaded(job, machine, replace(sizes, kept_tokens=0) if chooses_kept else sizes)
    wanted = place(job, _unbounded(bare))
    training_bytes, sampling_bytes = fixed_bytes(job, bare, machine)
    last_boundaries = (len(wanted.spans) - 1) * job.boundary_bytes // job.cp_size  # they stay on the device anyway
    room, transit = usable_bytes - last_boundaries, transit_bytes(job, bare)
    # Pages in transit need room too, in neither phase, while training, or in both.
    for while_training, while_sampling in ((0, 0), (transit, 0), (transit, transit)):
        training_room, sampling_room = room - training_bytes - while_training, room - sampling_bytes - while_sampling
        divided = _divided(job, bare, wanted, training_room, sampling_room)
        if footprint(job, divided, machine).peak_bytes <= usable_bytes:
            return divided
    return bare if footprint(job, bare, machine).peak_bytes <= usable_bytes else None


def _unbounded(sizes: Sizes) -> Sizes:
    return sizes.with_tier_budgets(lambda budget: replace(budget, capsule_bytes=None))


def _divided(job: Job, sizes: Sizes, wanted: Placements, training_room: int, sampling_room: int) -> Sizes:
    prompt_bytes = tier_bytes(*(span.state for span in wanted.prompts))["device"]
    policy_bytes = wanted.policy_bytes["device"]
    if job.shares_document_between_waves(sizes):  # its gradient from the earlier waves is there while sampling
        prompt_bytes += tier_bytes(wanted.prompt.gradient)["device"]
    capsule_bytes = max(0, min(training_room, policy_bytes if prompt_bytes <= sampling_room else sampling_room))
    page_bytes = sum(span.state.shape.page_bytes(0, span.state.shape.tokens) for span in wanted.prompts)
    if page_bytes <= sampling_room < prompt_bytes:  # boundaries on the device would take the room of borrowed pages
        share_of_pages = page_bytes / prompt_bytes
        capsule_bytes = min(capsule_bytes, int((sampling_room - page_bytes) / (1 - share_of_pages)))
    spare_bytes = max(0, min(training_room - capsule_bytes, sampling_room - prompt_bytes))

    reference_bytes = _reference_bytes(job, sizes, spare_bytes)
    attention_bytes = min(spare_bytes - reference_bytes, wanted.attention_bytes["device"])
    spare_bytes -= reference_bytes + attention_bytes
    graph_bytes = 0
    if job.config.kept_tokens == "auto":
        sizes = replace(sizes, kept_tokens=_most_kept_tokens(job, sizes, spare_bytes))
        graph_bytes = kept_graph_bytes(job, sizes)

    capsule_bytes += spare_bytes - graph_bytes
    if job.episode:  # however long episodes turn out, their spans are made while sampling
        capsule_bytes = max(0, min(capsule_bytes, sampling_room - reference_bytes - attention_bytes - graph_bytes))
    sizes = replace(
        sizes.with_capsule_bytes(capsule_bytes),
        reference_tier_budget=replace(sizes.reference_tier_budget, capsule_bytes=reference_bytes),
        attention_budget=replace(sizes.attention_budget, capsule_bytes=attention_bytes),
        open_bytes=job.open_bytes(sizes),
    )
    if job.config.capsule_ratio is None and not job.config.sparse_sampling_tokens:
        sizes = replace(sizes, sampling_bytes=max(0, sampling_room - reference_bytes - graph_bytes))
    return _with_host_for_attention(job, sizes) if sizes.keep_attention and sizes.tier_budget.host_bytes else sizes


def _with_host_for_attention(job: Job, sizes: Sizes) -> Sizes:
    """Give attention's results as much as they need of the host memory that the state and its gradient leave."""
    placements = place(job, sizes)
    taken = placements.policy_bytes["host"]
    needed = placements.attention_bytes["disk"]
    host_bytes = max(0, min(needed, sizes.tier_budget.host_bytes - taken))
    return replace(
        sizes,
        tier_budget=replace(sizes.tier_budget, host_bytes=sizes.tier_budget.host_bytes - host_bytes),
        attention_budget=replace(sizes.attention_budget, host_bytes=host_bytes),
    )


def _reference_bytes(job: Job, sizes: Sizes, spare_bytes: int) -> int:
    """Return the reference's part of `spare_bytes`: one prompt, and up to half of the rest for recurring documents."""
    if not job.uses_reference:
        return 0
    job = job.reference
    prompt_bytes = job.state_shape(sizes, job.prompt_tokens, exact=False).state_bytes() + job.boundary_bytes
    recurring_bytes = job.state_shape(sizes, job.recurring_tokens, exact=False).state_bytes()
    cache_bytes = min(recurring_bytes, max(0, spare_bytes - prompt_bytes) // 2)
    return min(spare_bytes, prompt_bytes + cache_bytes)


def _most_kept_tokens(job: Job, sizes: Sizes, spare_bytes: int) -> int:
    """Return whole chunks, or all open tokens. A kept graph holds its chunk's state, so `capsule_ratio` limits them."""
    if not (job.keeps_gradient and job.planning.gains_from_kept_graphs(sizes)):
        return 0
    open_tokens = job.open_tokens(sizes)
    ratio = job.config.capsule_ratio
    most_tokens = open_tokens if ratio is None else int(ratio * open_tokens)

    def is_too_many(tokens: int) -> bool:
        return tokens > most_tokens or kept_graph_bytes(job, replace(sizes, kept_tokens=tokens)) > spare_bytes

    if not is_too_many(open_tokens):
        return open_tokens
    whole_chunks = range(sizes.chunk_size, open_tokens, sizes.chunk_size)
    tokens = bisect_left(whole_chunks, True, key=is_too_many) * sizes.chunk_size
    return tokens if tokens >= _SHARE_WORTH_KEEPING * job.prompt_tokens else 0
