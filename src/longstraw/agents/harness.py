"""The interface of what runs episodes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from longstraw.agents.live import EpisodeContext, Finished, LiveEpisode
from longstraw.data.conversation.live import LiveChat
from longstraw.data.conversation.messages import Message
from longstraw.data.episode import Episode, shortened
from longstraw.data.examples import Example
from longstraw.data.row import Row
from longstraw.data.rows import Rows

_MOST_KEPT_CHARACTERS = 20_000  # of a message that the model did not write


class Harness(ABC):
    """Runs episodes for rank 0. Close it when done."""

    subject: str  # what messages call it, such as "The agent solve"
    reward_names: Sequence[str] = ()  # of the rewards that it gives itself
    # The arguments that it passes to reward functions beside the row's columns, or None if it cannot know them yet.
    reward_arguments: Sequence[str] | None = ()

    @abstractmethod
    def describe(self) -> str:
        """Return a line for `longstraw check` and for the start of a run."""

    def require_rows(self, rows: Rows) -> None:  # noqa: B027
        """Raise `UserError` if the rows lack a column that it needs."""

    def require_template(self, chat: LiveChat) -> None:  # noqa: B027
        """Raise `UserError` if the tokenizer cannot write its conversations."""

    def prepare(self, row: Row) -> Row:
        """Return the row as the model first meets it, or raise `BadRow`."""
        return row

    def run_all(
        self, context: EpisodeContext, examples: Mapping[int, Example], count: int, model: Any
    ) -> dict[tuple[int, int], Finished]:
        """Return the episodes of a whole batch by the prompt's number and their index, if it makes them in one call."""
        return {}

    def run(self, episode: LiveEpisode) -> Finished:
        """Run one episode, in a thread of its own. An exception makes it a failed one."""
        raise NotImplementedError

    def restored_columns(self, context: EpisodeContext, row: Row, episode: Episode) -> dict[str, Any]:
        """Return what stands for `Finished.columns` of an episode from before the run was resumed."""
        return episode.columns

    def release(self, finished: Finished) -> None:  # noqa: B027
        """Take back what an episode has held, once it is scored or given up."""

    def close(self) -> None:  # noqa: B027
        """Stop its threads and servers."""


def for_the_record(message: Message) -> Message:
    """Return a prompt's message, without the middle of a long text that no tool gave. Its tokens are recorded whole."""
    if message["role"] == "tool":
        return message
    return {**message, "content": shortened(message["content"], _MOST_KEPT_CHARACTERS)}


def row_arguments(row: Row) -> dict[str, Any]:
    """Return a row's columns, with its prompt if it has one."""
    return dict(row.columns) if row.lacks_prompt else {**row.columns, "prompt": row.prompt}
