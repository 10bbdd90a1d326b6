"""The questions that the planner asks about an objective's step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from longstraw.plan.costs.work import Work
from longstraw.plan.job import Job
from longstraw.specs.sizes import Sizes


class ObjectivePlanning(ABC):
    """The shape of one objective's step, for one job. The planner reaches it as `job.planning`.

    To plan a new objective, subclass this or one of its subclasses, and name the class in the objective table.
    """

    prefers_large_graphs = False  # a larger graph is taken even for no predicted gain, as sequences may be short
    freezes_first_weights = True  # for its reference model, if it has one and that is no second model
    models_with_logits = 1  # in a replay

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def uses_reference(self) -> bool:
        """Whether a reference model or a teacher reads the prompts too."""
        return False

    @property
    def response_tokens(self) -> int:
        return self.job.config.reserved_tokens

    @property
    def held_in_replay_bytes(self) -> int:
        """The memory that a prompt's replay needs beside its graphs."""
        return 0

    @property
    @abstractmethod
    def batch_sequences(self) -> int:
        """The most sequences that one context-parallel group could replay in one batch."""

    @property
    @abstractmethod
    def replays(self) -> bool:
        """Whether the job replays those sequences to compute their log-probabilities."""

    @property
    @abstractmethod
    def replayed_length(self) -> int:
        """The most tokens in one replayed sequence."""

    @property
    @abstractmethod
    def ordinary_sampled_sequences(self) -> int:
        """How many sequences each rank of an ordinary data-parallel trainer would sample at once."""

    @abstractmethod
    def work_per_prompt(self, sizes: Sizes) -> dict[str, Work]:
        """Return the work of each phase, in order, for one prompt or row of the greatest length."""

    @abstractmethod
    def useful_replay_tokens(self, sizes: Sizes) -> Sequence[int]:
        """Return the values of `replay_tokens` at which the step gets faster, in rising order."""

    @abstractmethod
    def gains_from_kept_graphs(self, sizes: Sizes) -> bool:
        """Return whether keeping the read's graphs would save the sweep a forward pass."""
