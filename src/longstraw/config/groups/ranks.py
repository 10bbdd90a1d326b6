"""The settings that start several processes (ranks), and divide the work and the weights among them."""

from longstraw.config.fields import Duration, SettingsGroup, Whole, setting
from longstraw.config.traits import Command, Trait

_MAX_RANKS = 4096


class RankFields(SettingsGroup):
    num_gpus: Whole = setting(
        1,
        "The number of ranks (processes), one for each device. Unset: 1, "
        "or as many as a launcher such as torchrun started.",
        ge=1,
        le=_MAX_RANKS,
        traits=Trait.PARALLEL_LAYOUT | Trait.SETS_DEFAULTS | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
        usual_in=Command.PLAN,
    )
    data_parallel_size: Whole = setting(
        1,
        "The number of data-parallel groups of ranks. Each group has its own prompts, and its ranks split each of "
        "them. Unless it, shard_weights or expert_parallel is set, the fastest layout is chosen.",
        ge=1,
        le=_MAX_RANKS,
        traits=Trait.PARALLEL_LAYOUT | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    shard_weights: bool = setting(
        False,
        "Shard the weights over all ranks, with FSDP.",
        scope="engine",
        traits=Trait.PARALLEL_LAYOUT | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    expert_parallel: bool = setting(
        False,
        "Divide the routed experts among all ranks, and send each token to the ranks that hold its experts.",
        scope="engine",
        traits=Trait.PARALLEL_LAYOUT | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    master_port: Whole | None = setting(
        None,
        "The rendezvous port of the ranks that longstraw starts itself. Unset: a free port.",
        ge=1,
        le=65535,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    rank_timeout: Duration = setting(
        "15m",
        "End the job when a rank is silent for this long, or makes no progress in a step for this long.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
