"""How a run's work and weights are divided among its ranks."""

from dataclasses import dataclass
from typing import Self

from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.errors import UserError

LAYOUT_SETTINGS = settings_with(Trait.PARALLEL_LAYOUT)


@dataclass(frozen=True)
class ParallelLayout:
    """Neighbouring ranks form a team, which shares its prompts. Weights that are spread lie over all ranks."""

    ranks: int = 1
    dp_size: int = 1
    shards_weights: bool = False
    expert_parallel: bool = False

    @classmethod
    def of(cls, config: LongStrawConfig) -> Self:
        """One rank has nothing to spread weights over."""
        ranks, teams = config.num_gpus, config.data_parallel_size
        if ranks % teams:
            raise UserError(f"data_parallel_size {teams} does not divide num_gpus {ranks}. Choose one that does.")
        if config.prompts_per_step < teams:
            raise UserError(
                f"data_parallel_size is {teams}, but prompts_per_step is {config.prompts_per_step}, so some ranks "
                f"would have no prompt. Set prompts_per_step to {teams} or more, or raise batch_size."
            )
        return cls(ranks, teams, config.shard_weights and ranks > 1, config.expert_parallel and ranks > 1)

    @property
    def cp_size(self) -> int:
        return self.ranks // self.dp_size

    @property
    def divides_weights(self) -> bool:
        return self.shards_weights or self.expert_parallel

    @property
    def settings(self) -> dict[str, int]:
        return dict(zip(LAYOUT_SETTINGS, vars(self).values(), strict=True))

    def __str__(self) -> str:
        sharing = f"{self.dp_size} teams of {self.cp_size}" if self.dp_size > 1 else "which share each prompt"
        spread = ["sharded weights"] * self.shards_weights + ["experts divided"] * self.expert_parallel
        return f"{self.ranks} ranks, {'in ' * (self.dp_size > 1)}{sharing}" + f"; {' and '.join(spread)}" * bool(spread)


def part_of(count: int, rank: int, ranks: int) -> range:
    """One rank's run of `count` things. The later ranks get the longer runs."""
    least, more = divmod(count, ranks)
    start = rank * least + max(0, rank - (ranks - more))
    return range(start, start + least + (rank >= ranks - more))
