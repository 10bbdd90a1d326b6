"""The table of rollout sources."""

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.rollouts.episodes import Episodes
from longstraw.rollouts.local import LocalSampler
from longstraw.rollouts.served import SERVER, ServerSampler
from longstraw.rollouts.source import RolloutSource
from longstraw.rollouts.supplied import SuppliedRows

# An example goes to the first source that accepts it.
SOURCES: dict[str, type[RolloutSource]] = {
    "supplied": SuppliedRows,
    SERVER: ServerSampler,
    "episodes": Episodes,
    "local": LocalSampler,
}


def choose_source(config: LongStrawConfig, example: Example) -> str:
    """Return the name of the source for this example."""
    return next(name for name, source in SOURCES.items() if source.accepts(config, example))
