"""The data of `sft`: conversations, or prompts with completions."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.token_tree import TokenTree
from longstraw.data.digests import digest
from longstraw.data.notices import NoticeCounts
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.dialogue_encoder import DialogueEncoder
from longstraw.data.supervised.records import Records, ReportFraction
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import Locator
from longstraw.data.tokens import Ids
from longstraw.errors import UserError

_DOCUMENT_TOKENS = 512  # a first prompt this long is taken to be a document that other rows may share
_TOKEN_DTYPE = np.dtype("<i4")


class Dialogues(ArraySet):
    """Examples that are the arrays of a `TokenTree`. A row's length is the most tokens that the model sees at once.

    Rows are tokenized once, into the spool, as their number of branches, the "branches" and the "ids". A trained token
    is stored as its bitwise complement, which is negative.
    """

    def __init__(
        self, data: Any, setting: str, config: LongStrawConfig, encoder: DialogueEncoder, progress: ReportFraction
    ) -> None:
        assert config.max_context_length is not None
        self.largest_id = 0
        self._records = Records(data, setting, config, encoder.schema)
        self._encoder = encoder
        self._spool = Spool()
        self._record_indices = array("q")  # the record that each example came from
        self._offsets = array("q", [0])  # example i is the bytes from offset i to offset i + 1
        self._prompt_digests = array("q")
        lengths, digests = array("q"), array("q")
        overlong: dict[int, int] = {}  # the length of each record that is too long
        notices = NoticeCounts()
        for index, (tree, uncut_length, found) in enumerate(self._records.scan(self._encoder.encode, progress)):
            if found:
                notices.add(self._records.source(index), found)
            if not tree.trained.any():
                continue
            if uncut_length > config.max_context_length:
                overlong[index] = uncut_length
            if tree.longest <= config.max_context_length:
                lengths.append(tree.longest)
                digests.append(self._store(index, tree))
        location = self._records.location
        warnings = [*self._records.bad.warnings(location), *notices.warnings()]
        if overlong:
            warnings.append(self._overlong_warning(overlong, config))
        if not lengths:
            raise UserError(f"No row of {location} has anything to learn within truncation_length. Raise or unset it.")
        super().__init__(location, lengths, digests, warnings)

    @property
    def layout(self) -> str:
        return ", ".join(self._records.layouts)

    @property
    def first_conversation(self) -> Conversation | None:
        return self._encoder.first_conversation

    def prompt_ids(self, text: str) -> Ids:
        """Tokenize a user's prompt as one of these rows would begin: as plain text, or as a chat message."""
        return self._encoder.prompt_ids(text)

    def documents(self) -> NDArray[np.int64]:
        return np.array(self._prompt_digests)[self.indices]

    def __str__(self) -> str:
        return f"{len(self):,} rows ({self.layout}), of up to {self.longest:,} tokens"

    def _store(self, record_index: int, tree: TokenTree) -> int:
        """Add an example, and return its digest."""
        arrays = tree.as_arrays()
        tokens = np.where(arrays["trained"], ~arrays["ids"], arrays["ids"]).astype(_TOKEN_DTYPE).tobytes()
        forks = np.array(arrays.get("branches", []), _TOKEN_DTYPE).tobytes()
        count = np.array(len(tree.branches), _TOKEN_DTYPE).tobytes()
        locator = self._spool.add(record_index, count + forks + tokens)
        self._offsets.append(locator.offset + locator.size)
        self._record_indices.append(record_index)
        self._prompt_digests.append(digest(_shared_prompt(tree).astype(_TOKEN_DTYPE)))
        self.largest_id = max(self.largest_id, int(arrays["ids"].max()))
        return digest(forks + tokens)

    def _load(self, index: int) -> Arrays:
        start, stop = self._offsets[index : index + 2]
        stored = np.frombuffer(self._spool.read(Locator(0, offset=start, size=stop - start)), _TOKEN_DTYPE)
        forks, tokens = np.split(stored[1:], [2 * stored[0]])
        arrays: Arrays = {"ids": np.maximum(tokens, ~tokens), "trained": tokens < 0}
        if len(forks):
            arrays["branches"] = forks.reshape(-1, 2)
        return arrays

    def _source(self, index: int) -> str:
        return self._records.source(self._record_indices[index])

    def _overlong_warning(self, overlong: dict[int, int], config: LongStrawConfig) -> str:
        """Describe the rows that are too long. Raise instead if `overlong` is "error", or if no row is left."""
        problem = f"{len(overlong):,} rows of {self._records.location} are over {config.max_context_length:,} tokens"
        if config.overlong == "error" or not self._record_indices:
            choices = "skip or truncate_middle" if self._record_indices else "truncate_middle"
            raise UserError(
                f"{problem} (max_context_length). The first is {self._records.source(min(overlong))}; the longest has "
                f"{max(overlong.values()):,}. Raise that length, or set overlong to {choices}."
            )
        outcome = "skipped" if config.overlong == "skip" else "cut in the middle"
        return f"{problem}, and are {outcome}."


def _shared_prompt(tree: TokenTree) -> Ids:
    """Return what rows must share to be held out together: a long first prompt, or else all before the last answer."""
    if len(tree.first_prompt) >= _DOCUMENT_TOKENS:
        return tree.first_prompt
    answer_starts = np.flatnonzero(tree.trained[1:] & ~tree.trained[:-1]) + 1
    return tree.ids[: answer_starts[-1]] if answer_starts[-1] > 1 else tree.ids  # or else all of it is trained
