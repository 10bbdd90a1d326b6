"""The data of `sft`: conversations, or prompts with completions."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.dialogue_encoder import DialogueEncoder
from longstraw.data.supervised.records import Records, ReportFraction, Schema
from longstraw.data.tables.spool import Spool
from longstraw.data.tables.table import Locator
from longstraw.data.tokens import Ids
from longstraw.errors import UserError

_SCHEMA = Schema(layouts=(("prompt", "completion"), ("messages",), ("conversations",)), aliases={})
_DOCUMENT_TOKENS = 512  # a first prompt this long is taken to be a document that other rows may share
_TOKEN_DTYPE = np.dtype("<i4")


class Dialogues(ArraySet):
    """Examples with "ids", and a mask "trained" of the tokens that the loss covers.

    Rows are tokenized once, into the spool. A trained token is stored as its bitwise complement, which is negative.
    """

    def __init__(
        self, data: Any, setting: str, config: LongStrawConfig, tokenizer: Any, progress: ReportFraction
    ) -> None:
        assert config.max_context_length is not None
        self.largest_id = 0
        self._records = Records(data, setting, config, _SCHEMA)
        self._encoder = DialogueEncoder(tokenizer, config)
        self._spool = Spool()
        self._record_indices = array("q")  # the record that each example came from
        self._offsets = array("q", [0])  # example i is the bytes from offset i to offset i + 1
        self._prompt_digests = array("q")
        digests = array("q")
        overlong: dict[int, int] = {}  # the length of each record that is too long
        for index, (ids, trained, uncut_length) in enumerate(self._records.scan(self._encoder.encode, progress)):
            if uncut_length > config.max_context_length:
                overlong[index] = uncut_length
            if len(ids) > config.max_context_length:
                continue
            stored = np.where(trained, ~ids, ids).astype(_TOKEN_DTYPE).tobytes()
            locator = self._spool.add(index, stored)
            self._offsets.append(locator.offset + locator.size)
            self._record_indices.append(index)
            self._prompt_digests.append(digest(_shared_prompt(ids, trained).astype(_TOKEN_DTYPE)))
            digests.append(digest(stored))
            self.largest_id = max(self.largest_id, int(ids.max()))
        location = self._records.location
        warnings = list(self._records.bad.warnings(location))
        if overlong:
            warnings.append(self._overlong_warning(overlong, config))
        lengths = np.diff(self._offsets) // _TOKEN_DTYPE.itemsize
        super().__init__(location, lengths.tolist(), digests, warnings)

    @property
    def layout(self) -> str:
        return ", ".join(self._records.layouts)

    @property
    def is_plain_text(self) -> bool:
        return not self._encoder.has_seen_messages

    def prompt_ids(self, text: str) -> Ids:
        """Tokenize a user's prompt as one of these rows would begin: as plain text, or as a chat message."""
        if not self.is_plain_text:
            text = self._encoder.render([{"role": "user", "content": text}], add_generation_prompt=True)
        ids, _ = self._encoder.tokenize(text, turns=[], add_start=self.is_plain_text)
        return ids

    def documents(self) -> NDArray[np.int64]:
        return np.array(self._prompt_digests)[self.indices]

    def __str__(self) -> str:
        return f"{len(self):,} rows ({self.layout}), of up to {self.longest:,} tokens"

    def _load(self, index: int) -> Arrays:
        start, stop = self._offsets[index : index + 2]
        stored = np.frombuffer(self._spool.read(Locator(0, offset=start, size=stop - start)), _TOKEN_DTYPE)
        return {"ids": np.maximum(stored, ~stored), "trained": stored < 0}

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


def _shared_prompt(ids: Ids, trained: NDArray[np.bool_]) -> Ids:
    """Return what rows must share to be held out together: a long first prompt, or else all before the last answer."""
    answer_starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
    if answer_starts[0] >= _DOCUMENT_TOKENS:
        return ids[: answer_starts[0]]
    return ids[: answer_starts[-1]]
