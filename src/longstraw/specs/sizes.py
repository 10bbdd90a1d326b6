"""The sizes that set a step's memory. They change its result only by rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.specs.placement import TierBudget, whole_chunks

# Both are indexed by "on a GPU". A CPU is fastest while a chunk's tensors stay in its cache; a GPU needs
# thousands of tokens to hide the launch of each kernel.
LARGEST_CHUNK = {False: 512, True: 8192}
PAGE_SIZE = {False: 4096, True: 32768}
BATCH_TOKENS = {False: 2048, True: 65536}  # of short rows in one graph, past which it is no faster
LEAST_SHARED_TOKENS = {False: 64, True: 512}  # fewer cost less to read again than a pass of their own does
QUESTION_TOKENS = 256  # the room that is planned for each further prompt of a wave
SMALLEST_CHUNK = 64  # that is planned
_SMALLEST_SHRUNK_CHUNK = 8
_MOST_CHUNKS_PER_PAGE = 16  # so that the pages in transit shrink with the chunk

DERIVED = settings_with(Trait.AUTO_SIZE)


@dataclass(frozen=True)
class Sizes:
    chunk_size: int
    replay_batch_size: int
    sample_batch_size: int
    replay_tokens: int
    kept_tokens: int
    merge_lora: bool
    tier_budget: TierBudget
    reference_tier_budget: TierBudget
    on_gpu: bool
    ranks: int = 1  # that share each chunk and each page
    open_bytes: int = 0  # planned for the prompts that are open at once
    names: Sequence[str] = DERIVED  # of the settings among these that the model uses

    @property
    def page_size(self) -> int:
        wanted = PAGE_SIZE[self.on_gpu] * self.ranks
        return min(whole_chunks(wanted, self.chunk_size), _MOST_CHUNKS_PER_PAGE * self.chunk_size)

    @property
    def settings(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.names}

    @property
    def formatted_settings(self) -> dict[str, str]:
        return {name: shown(value) for name, value in self.settings.items()}

    def halved(self) -> Self:
        chunk_size = max(self.chunk_size // 2, min(self.chunk_size, _SMALLEST_SHRUNK_CHUNK))
        return replace(
            self,
            chunk_size=chunk_size,
            replay_batch_size=-(-self.replay_batch_size // 2),
            sample_batch_size=-(-self.sample_batch_size // 2),
            replay_tokens=max(self.replay_tokens // 2, min(self.replay_tokens, chunk_size)),
            kept_tokens=self.kept_tokens // 2 if self.kept_tokens >= 2 * SMALLEST_CHUNK else 0,
            merge_lora=False,
        ).with_tier_budgets(lambda room: replace(room, capsule_bytes=(room.capsule_bytes or 0) // 2))

    def with_less_on_host(self, held_bytes: int) -> Self:
        """For a GPU's host, whose tier held `held_bytes` when memory ran short."""
        if not held_bytes:
            return self
        return self.with_tier_budgets(lambda room: replace(room, host_bytes=min(held_bytes, room.host_bytes) // 2))

    def with_tier_budgets(self, change: Callable[[TierBudget], TierBudget]) -> Self:
        return replace(
            self, tier_budget=change(self.tier_budget), reference_tier_budget=change(self.reference_tier_budget)
        )


def shown(value: int) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:,}"
