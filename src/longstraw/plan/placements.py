"""Where the data of a step's spans lies while one prompt is trained on, placed in the same order as in a run."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

from longstraw.plan.job import Job
from longstraw.specs.placement import Placement, TierBudget, tier_bytes
from longstraw.specs.sizes import Sizes


@dataclass(frozen=True)
class SpanPlacements:
    state: Placement
    gradient: Placement | None = None
    attention: Placement | None = None  # the results that the read keeps for the sweep


@dataclass(frozen=True)
class Placements:
    prompt: SpanPlacements  # the longest, which is the one that is trained on
    others: SpanPlacements | None  # the wave's other prompts and its long episodes, as one span with no gradient yet
    response: SpanPlacements | None  # a response that is too long for one graph
    reference: SpanPlacements | None  # the reference model's prompt, and the documents that it keeps

    @property
    def spans(self) -> list[SpanPlacements]:
        return [span for span in (self.prompt, self.others, self.response, self.reference) if span]

    @property
    def prompts(self) -> list[SpanPlacements]:
        return [span for span in (self.prompt, self.others) if span]

    @property
    def policy(self) -> list[SpanPlacements]:
        return [span for span in (self.prompt, self.others, self.response) if span]

    @property
    def policy_bytes(self) -> dict[str, int]:
        """The policy's state and gradient in each tier, which share one budget."""
        return tier_bytes(*(each for span in self.policy for each in (span.state, span.gradient)))

    @property
    def attention_bytes(self) -> dict[str, int]:
        """The kept results of attention in each tier."""
        return tier_bytes(*(span.attention for span in self.policy))

    @property
    def offloads(self) -> bool:
        """Whether any state or gradient is kept off the device."""
        return any(each.device_start for span in self.spans for each in (span.state, span.gradient) if each)


@lru_cache(maxsize=16)
def place(job: Job, sizes: Sizes, finished_tokens: int = 0) -> Placements:
    """Place a wave's state, then one prompt's gradient, and then a long response. Each gets what the earlier leave.

    `finished_tokens` are those of the wave's earlier prompts, which were read before this one and are closed by now.
    """
    pages = _Filling(sizes.tier_budget)
    results = _Filling(sizes.attention_budget) if sizes.keep_attention and job.keeps_gradient else None

    def state(tokens: int) -> Placement:
        return pages.take(pages.budget.place_state(job.state_shape(sizes, tokens, job.keeps_gradient)))

    def attention(tokens: int) -> Placement | None:
        if results is None:
            return None
        return results.take(results.budget.place_attention(job.state_shape(sizes, max(0, tokens), exact=True)))

    if finished_tokens:
        state(finished_tokens)
        attention(finished_tokens - sizes.kept_tokens)
    prompt_state = state(job.read_tokens)
    prompt_attention = attention(job.read_tokens - max(0, sizes.kept_tokens - finished_tokens))
    others = None
    if sizes.open_prompts > 1 or job.episode_span_tokens(sizes):
        tokens = job.open_tokens(sizes) - job.read_tokens - finished_tokens
        kept_tokens = max(0, sizes.kept_tokens - job.read_tokens - finished_tokens)
        others = SpanPlacements(
            state(tokens + job.episode_span_tokens(sizes)), attention=attention(tokens - kept_tokens)
        )
    pages.budget = sizes.tier_budget.remaining_after(prompt_state, others.state if others else None)
    if results:
        results.budget = sizes.attention_budget.remaining_after(prompt_attention, others.attention if others else None)
    prompt = SpanPlacements(prompt_state, pages.take(pages.budget.place_gradient(prompt_state)), prompt_attention)

    response = None
    if job.trains and job.response_tokens > sizes.replay_tokens:
        response_state = pages.take(pages.budget.place_state(job.state_shape(sizes, job.response_tokens, exact=True)))
        response_gradient = pages.budget.place_gradient(response_state)
        response = SpanPlacements(response_state, response_gradient, attention(job.response_tokens))
    reference = SpanPlacements(_reference_state(job.reference, sizes)) if job.uses_reference else None
    return Placements(prompt, others, response, reference)


def borrowed_from(placements: Placements, sizes: Sizes) -> list[int]:
    """Return, for each of the `prompts`, the position from which its pages are on the device while sampling."""
    held = [each for span in placements.prompts for each in (span.state, span.attention)]
    spare_bytes = sizes.sampling_bytes - tier_bytes(*held)["device"]
    starts = []
    for span in placements.prompts:
        starts.append(span.state.first_borrowed(spare_bytes))
        spare_bytes -= span.state.shape.page_bytes(starts[-1], span.state.device_start)
    return starts


@dataclass
class _Filling:
    budget: TierBudget

    def take(self, placement: Placement) -> Placement:
        self.budget = self.budget.remaining_after(placement)
        return placement


def _reference_state(job: Job, sizes: Sizes) -> Placement:
    """Return the placement of one prompt, and of the recurring documents that fit on the device beside it."""
    budget = sizes.reference_tier_budget

    def overflows(tokens: int) -> bool:
        return not budget.fits_on_device(job.state_shape(sizes, tokens, exact=False).state_bytes())

    tokens = job.prompt_tokens + job.recurring_tokens
    if overflows(tokens):
        tokens = bisect_left(range(1, tokens + 1), True, key=overflows)
    return budget.place_state(job.state_shape(sizes, max(job.read_tokens, tokens), exact=False))
