"""The interface between a GRPO step and wherever its trajectories come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from longstraw.agents.runner import EpisodeRunner
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.prompt import Prompt
from longstraw.rollouts.prompt_specs import PromptSpec


@dataclass(frozen=True)
class RolloutRequest:
    """A request for one prompt's next trajectories."""

    spec: PromptSpec  # `spec.path.ids` has the prompt's tokens
    prompt: Prompt | None  # it has been read, if the source `needs_pages`
    drawn: int  # how many trajectories the prompt has already
    episodes: EpisodeBatch | None = None  # in place of `prompt`, the tree into which a run's episodes are read
    # A source may pass it the trajectories before it returns, so that they are scored while it samples others.
    on_ready: Callable[[list[Trajectory]], None] = lambda trajectories: None


class RolloutSource(ABC):
    """Produces trajectories. Every rank has one of each source, and prompts go by their number in the step's batch."""

    needs_pages: ClassVar[bool]  # it samples from the prompt's state in this process
    is_journalled: ClassVar[bool]  # its trajectories are costly or random, so a resumed step reuses them

    def __init__(self, context: RunContext, runner: EpisodeRunner | None = None) -> None:
        """Every run constructs every source, so leave anything costly to `begin`. Only rank 0 may have a `runner`."""
        self.context = context
        self.runner = runner

    @staticmethod
    @abstractmethod
    def accepts(config: LongStrawConfig, example: Example) -> bool:
        """Return whether this source can give the example's trajectories. Only rank 0 is asked."""

    @abstractmethod
    def begin(self, step: int, examples: Mapping[int, Example]) -> None:
        """Prepare for some prompts of the batch that begins at `step`. All ranks call it. Rank 0 has the examples."""

    @abstractmethod
    def generate(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        """Return new trajectories for each request.

        All ranks of one context-parallel group call this together, and must return the same trajectories.
        """

    def can_draw_more(self, drawn: int) -> bool:
        """Return whether a group of `drawn` trajectories with equal rewards may ask for more."""
        return False

    def gives_rewards(self, number: int) -> bool:
        """Return whether this prompt's trajectories come with their rewards, so that no reward function is called."""
        return False
