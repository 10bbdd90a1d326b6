"""How a run's work and weights are divided among its ranks."""

from dataclasses import dataclass
from typing import Self

from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.config.views import ParallelSettings
from longstraw.errors import UserError

LAYOUT_SETTINGS = settings_with(Trait.PARALLEL_LAYOUT)


@dataclass(frozen=True)
class ParallelLayout:
    """The division of ranks into `dp_size` context-parallel groups, and of the weights among all ranks.

    A context-parallel group is a run of neighbouring ranks that share their prompts.
    """

    # The fields are in the order of `LAYOUT_SETTINGS`.
    ranks: int = 1
    dp_size: int = 1
    shards_weights: bool = False
    expert_parallel: bool = False

    @classmethod
    def of(cls, settings: ParallelSettings) -> Self:
        """Check the settings and return their layout. With one rank, no weights are divided whatever they say."""
        ranks, dp_size = settings.num_gpus, settings.data_parallel_size
        if ranks % dp_size:
            raise UserError(f"data_parallel_size {dp_size} does not divide num_gpus {ranks}. Choose one that does.")
        if settings.prompts_per_step < dp_size:
            raise UserError(
                f"data_parallel_size is {dp_size}, but prompts_per_step is {settings.prompts_per_step}, so some ranks "
                f"would have no prompt. Set prompts_per_step to {dp_size} or more, or raise batch_size."
            )
        return cls(ranks, dp_size, settings.shard_weights and ranks > 1, settings.expert_parallel and ranks > 1)

    @property
    def cp_size(self) -> int:
        """The number of ranks in one context-parallel group."""
        return self.ranks // self.dp_size

    @property
    def divides_weights(self) -> bool:
        """Whether a rank holds only part of the model."""
        return self.shards_weights or self.expert_parallel

    @property
    def settings(self) -> dict[str, int]:
        """The settings that give this layout."""
        values = (self.ranks, self.dp_size, self.shards_weights, self.expert_parallel)
        return dict(zip(LAYOUT_SETTINGS, values, strict=True))

    def __str__(self) -> str:
        if self.dp_size > 1:
            text = f"{self.ranks} ranks, in {self.dp_size} context-parallel groups of {self.cp_size}"
        else:
            text = f"{self.ranks} ranks, which share each prompt"
        divisions = []
        if self.shards_weights:
            divisions.append("sharded weights")
        if self.expert_parallel:
            divisions.append("experts divided")
        if divisions:
            text += "; " + " and ".join(divisions)
        return text


def part_of(count: int, rank: int, ranks: int) -> range:
    """Return the consecutive indices that `rank` owns when `ranks` divide `count` items. Later ranks get any extra."""
    base_length, longer_parts = divmod(count, ranks)
    first_longer_rank = ranks - longer_parts
    if rank < first_longer_rank:
        return range(rank * base_length, (rank + 1) * base_length)
    start = rank * base_length + rank - first_longer_rank
    return range(start, start + base_length + 1)
