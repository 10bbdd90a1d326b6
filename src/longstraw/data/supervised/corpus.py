"""Running text as one stream of tokens, cut into windows. Each example has a window's "ids"."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from longstraw.config.settings import LongStrawConfig
from longstraw.data.parsing.columns import as_text
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.cache import cached
from longstraw.data.supervised.records import Needs, Progress, Records
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import is_text
from longstraw.data.tokens import PIECE_CHARACTERS, Ids, tokenize_each
from longstraw.errors import UserError

_NEEDS = Needs((("text",),), {}, takes_text=True)
_TOKENS = "tokens.bin"


@dataclass(frozen=True)
class Frame:
    """The special tokens around something."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()

    def around(self, ids: Ids) -> Ids:
        """Where it does not have them already."""
        before = () if list(ids[: len(self.before)]) == list(self.before) else self.before
        after = () if list(ids[len(ids) - len(self.after) :]) == list(self.after) else self.after
        return np.concatenate([np.array(before, np.int32), ids, np.array(after, np.int32)])


class Texts(Records):
    def __init__(self, data: Any, setting: str, config: LongStrawConfig) -> None:
        super().__init__(data, setting, config, _NEEDS)

    def documents(self, progress: Progress) -> Iterator[str]:
        return self.scan(_text, progress)


class Corpus(ArraySet):
    def __init__(
        self, texts: Texts, config: LongStrawConfig, tokenizer: Any, document: Frame, window: Frame, progress: Progress
    ) -> None:
        """Each document goes into the stream in one frame, and each window comes out of it in the other."""
        assert config.max_context_length is not None
        self._frame, self._width = window, config.max_context_length - len(window.before) - len(window.after)
        if self._width < 1:
            raise UserError(f"max_context_length {config.max_context_length} holds only special tokens. Raise it.")

        def write(folder: Path) -> dict[str, Any]:
            tokens = largest = 0
            with (folder / _TOKENS).open("wb") as file:
                for batch in _batches(texts.documents(progress)):
                    ids = np.concatenate([document.around(own) for own in tokenize_each(tokenizer, batch)])
                    file.write(ids.astype("<i4", copy=False).data)
                    tokens, largest = tokens + len(ids), max(largest, int(ids.max(initial=0)))
            return {"tokens": tokens, "largest_id": largest, "bad": [texts.bad.count, texts.bad.first]}

        recipe = ["tokens", _identity(tokenizer), list(document.before), list(document.after)]
        folder, facts = cached(config, texts, recipe, write)
        self._path, self.largest_id, (texts.bad.count, texts.bad.first) = (
            folder / _TOKENS,
            facts["largest_id"],
            facts["bad"],
        )
        # A window of one token has nothing to predict, and that token is a document's end.
        starts = range(0, facts["tokens"] - 1, self._width)
        if not starts:
            raise UserError(f"{texts.location} has no token to learn from.")
        with self._path.open("rb") as file:
            digests = [xxh3_64_intdigest(file.read(4 * self._width)) >> 1 for _ in starts]
        lengths = [
            min(self._width, facts["tokens"] - start) + config.max_context_length - self._width for start in starts
        ]
        super().__init__(texts.location, lengths, digests, list(texts.bad.warnings(texts.location)))

    @property
    def layout(self) -> str:
        return "text"

    def held_out(self, share: float, seed: int) -> NDArray[np.bool_]:
        """The last windows, so that at most one document lies on both sides."""
        return np.arange(len(self)) >= max(1, len(self) - ceil(share * len(self)))

    def __str__(self) -> str:
        return f"{int(self.lengths.sum()):,} tokens, packed into {len(self):,} rows of up to {self.longest:,}"

    def _load(self, index: int) -> Arrays:
        try:
            ids = np.fromfile(self._path, "<i4", self._width, offset=4 * self._width * index)
        except OSError as error:
            raise UserError(f"Cannot read {self._path}: {error.strerror}. Resume, and it is made again.") from None
        return {"ids": np.concatenate([self._frame.before, ids, self._frame.after]).astype(np.int32)}

    def _source(self, index: int) -> str:
        return f"{self.location}, token {index * self._width + 1:,}"


def _text(columns: Values, _folder: Path | None) -> str:
    if not (text := as_text("text", columns["text"])).strip():
        raise BadRow("it has no token to learn from, as its text is empty")
    if not is_text(text):
        raise BadRow("it holds half of a surrogate pair, which is not text")
    return text


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= PIECE_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _identity(tokenizer: Any) -> str:
    if tokenizer.is_fast:
        described = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
    else:
        described = {"vocabulary": tokenizer.get_vocab(), "options": repr(tokenizer.init_kwargs)}
    parts = [type(tokenizer).__name__, tokenizer.split_special_tokens, described]
    return xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
