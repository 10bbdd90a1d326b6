"""The sizes that set a step's memory. They change its result only by floating-point rounding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.placement import TierBudget, whole_chunks

# All count tokens, and tables are indexed by `on_gpu`. A CPU is fastest while a chunk's tensors stay in its cache.
# A GPU needs thousands of tokens to hide the launch of each kernel.
USUAL_CHUNK = {False: 512, True: 8192}
PAGE_SIZE = {False: 4096, True: 32768}
# The tokens of short rows that go in one graph. A larger graph is no faster.
BATCH_TOKENS = {False: 2048, True: 65536}
LEAST_SHARED_TOKENS = {False: 64, True: 512}  # a shorter prefix is cheaper to read again than to share
QUESTION_TOKENS = 256  # assumed for each prompt of a wave after the first
TOKENS_WORTH_A_COPY = 16  # in a response, from which sampling repays a faster copy of the weights
SMALLEST_CHUNK = 64  # the smallest that the planner chooses
_SMALLEST_SHRUNK_CHUNK = 8  # after running out of memory

_MOST_CHUNKS_PER_PAGE = 16  # so that the pages in transit shrink with the chunk

# The settings that the planner derives from the memory budget when they are `auto`.
DERIVED = settings_with(Trait.AUTO_SIZE)


@dataclass(frozen=True)
class Sizes:
    """The sizes that a run uses now. The fields in `DERIVED` are the settings of the same names, resolved."""

    chunk_size: int
    replay_batch_size: int
    sample_batch_size: int
    replay_tokens: int
    kept_tokens: int
    merge_lora: bool
    tier_budget: TierBudget  # the budget for the policy's state
    reference_tier_budget: TierBudget
    on_gpu: bool
    cp_size: int = 1  # the ranks that share each chunk and each page
    recompute_layers: bool = False
    keep_attention: bool = False
    attention_budget: TierBudget = field(default_factory=TierBudget)  # for the results that `keep_attention` keeps
    sampling_bytes: int = 0  # the most of the device that the policy's spans take while sampling
    open_prompts: int = 1  # how many of the longest prompts make a wave
    open_bytes: int = 0  # the state of such a wave
    names: Sequence[str] = DERIVED  # the settings among the fields that apply to this model

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Read what `dataclasses.asdict` gave."""
        names = ("tier_budget", "reference_tier_budget", "attention_budget")
        converted: dict[str, Any] = {name: TierBudget(**fields[name]) for name in names}
        return cls(**{**fields, **converted, "names": tuple(fields["names"])})

    @property
    def page_size(self) -> int:
        """The tokens in a page, which is a whole number of chunks."""
        wanted = PAGE_SIZE[self.on_gpu] * self.cp_size
        return min(whole_chunks(wanted, self.chunk_size), _MOST_CHUNKS_PER_PAGE * self.chunk_size)

    @property
    def settings(self) -> dict[str, int]:
        """The values of the settings in `names`. Checkpoints and metrics store these."""
        return {name: getattr(self, name) for name in self.names}

    @property
    def formatted_settings(self) -> dict[str, str]:
        return {name: format_setting(value) for name, value in self.settings.items()}

    def halved(self) -> Self:
        """Return the sizes with each one halved, down to its least, and half of the device memory for state."""
        chunk_size = max(self.chunk_size // 2, min(self.chunk_size, _SMALLEST_SHRUNK_CHUNK))
        smaller = replace(
            self,
            chunk_size=chunk_size,
            replay_batch_size=ceil_div(self.replay_batch_size, 2),
            sample_batch_size=ceil_div(self.sample_batch_size, 2),
            replay_tokens=max(self.replay_tokens // 2, min(self.replay_tokens, chunk_size)),
            kept_tokens=self.kept_tokens // 2 if self.kept_tokens >= 2 * SMALLEST_CHUNK else 0,
            merge_lora=False,
            sampling_bytes=self.sampling_bytes // 2,
            open_prompts=ceil_div(self.open_prompts, 2),
            open_bytes=self.open_bytes // 2,
        )
        return smaller.with_tier_budgets(lambda budget: replace(budget, capsule_bytes=(budget.capsule_bytes or 0) // 2))

    def halved_but_chunk(self) -> Self:
        """Return the `halved` sizes with this chunk, and so with pages like those that have been read."""
        halved = self.halved()
        replay_tokens = max(halved.replay_tokens, min(self.replay_tokens, self.chunk_size))
        return replace(halved, chunk_size=self.chunk_size, replay_tokens=replay_tokens)

    def with_less_on_host(self, held_bytes: int) -> Self:
        """Return the sizes with a GPU's host tier halved. It held `held_bytes` when host memory ran short."""
        if not held_bytes:
            return self

        def halve(budget: TierBudget) -> TierBudget:
            return replace(budget, host_bytes=min(held_bytes, budget.host_bytes) // 2)

        return self.with_tier_budgets(halve)

    def with_capsule_bytes(self, capsule_bytes: int) -> Self:
        """Return the sizes with so much device memory for the policy's state."""
        return replace(self, tier_budget=replace(self.tier_budget, capsule_bytes=capsule_bytes))

    def with_tier_budgets(self, change: Callable[[TierBudget], TierBudget]) -> Self:
        """Return the sizes with `change` applied to each of the three budgets."""
        return replace(
            self,
            tier_budget=change(self.tier_budget),
            reference_tier_budget=change(self.reference_tier_budget),
            attention_budget=change(self.attention_budget),
        )


def format_setting(value: int) -> str:
    """Format a count with thousands separators, or a flag as `true` or `false`."""
    return str(value).lower() if isinstance(value, bool) else f"{value:,}"
