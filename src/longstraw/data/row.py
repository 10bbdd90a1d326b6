"""The row: one prompt, with all that its rewards need."""

from dataclasses import dataclass, field
from typing import Any

from longstraw.data.conversation.messages import Messages
from longstraw.data.supplied import SuppliedResponses

COLUMNS_LAYOUT = "columns"  # of a row for an agent or an environment that has no prompt


@dataclass(frozen=True)
class Row:
    """One prompt, before it is tokenized. A record with several questions makes several rows."""

    index: int  # from 0, over all files
    source: str  # the file and the line, for messages
    prompt: str | Messages
    columns: dict[str, Any]  # what the rewards are given: every column but `prompt` and the supplied responses
    context: str | None = None  # its document, where the layout marks one
    layout: str = "trl"
    answer: Any = None
    usual_reward: str | None = None  # the built-in reward that scores it if the user sets none
    supplied: SuppliedResponses | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # its own arguments for the chat template
    inserted: tuple[str, ...] = ()  # the texts of the columns that a string prompt was built from
    decimal_mark: str | None = None  # what its answer is read with, if its file could have a comma or a point

    @property
    def texts(self) -> list[str]:
        """The content of each message, or the prompt itself if it is a string."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        return [message.get("content") or "" for message in self.prompt]

    @property
    def document(self) -> str:
        """The part of the prompt whose middle may be cut: its context, or else its longest text."""
        if self.context and any(self.context.strip() in text for text in self.texts):
            return self.context
        return max(self.texts, key=len)

    @property
    def lacks_prompt(self) -> bool:
        """Whether `prompt` is only the text of the columns, which tells rows apart and stands for their size."""
        return self.layout == COLUMNS_LAYOUT

    @property
    def brings_rewards(self) -> bool:
        """Whether the row supplies responses that are already scored, so that no reward function sees it."""
        return self.supplied is not None and self.supplied.are_scored
