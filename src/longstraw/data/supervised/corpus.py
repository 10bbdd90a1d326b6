"""The data of `pretrain` and `mlm`: running text as one stream of tokens, cut into windows."""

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
from longstraw.data.supervised.records import Records, ReportFraction, Schema
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import PIECE_CHARACTERS, Ids, tokenize_each
from longstraw.errors import UserError

_SCHEMA = Schema(layouts=(("text",),), aliases={}, takes_text=True)
_TOKENS_FILE = "tokens.bin"
_TOKEN_DTYPE = np.dtype("<i4")


@dataclass(frozen=True)
class Frame:
    """The special tokens that go before and after a document or a window."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()

    def around(self, ids: Ids) -> Ids:
        """Add the special tokens at each end of `ids` that does not have them already."""
        parts = [ids]
        if list(ids[: len(self.before)]) != list(self.before):
            parts.insert(0, np.array(self.before, np.int32))
        if list(ids[len(ids) - len(self.after) :]) != list(self.after):
            parts.append(np.array(self.after, np.int32))
        return np.concatenate(parts)


class TextRecords(Records):
    """The records of a corpus: text files, or rows with a "text" column."""

    def __init__(self, data: Any, setting: str, config: LongStrawConfig) -> None:
        super().__init__(data, setting, config, _SCHEMA)

    def documents(self, progress: ReportFraction) -> Iterator[str]:
        """Yield the text of each record."""
        return self.scan(_document_text, progress)


class Corpus(ArraySet):
    """Packed windows of `max_context_length` tokens, each an example with "ids". The tokens are cached on disk."""

    def __init__(
        self,
        texts: TextRecords,
        config: LongStrawConfig,
        tokenizer: Any,
        document: Frame,
        window: Frame,
        progress: ReportFraction,
    ) -> None:
        """Each document enters the stream inside the frame `document`, and each window leaves it inside `window`."""
        assert config.max_context_length is not None
        frame_length = len(window.before) + len(window.after)
        self._window = window
        self._width = config.max_context_length - frame_length  # the stream's tokens in one window
        if self._width < 1:
            raise UserError(f"max_context_length {config.max_context_length} holds only special tokens. Raise it.")

        def write(folder: Path) -> dict[str, Any]:
            return _write_stream(folder / _TOKENS_FILE, texts, tokenizer, document, progress)

        recipe = ["tokens", _tokenizer_hash(tokenizer), list(document.before), list(document.after)]
        folder, metadata = cached(config, texts, recipe, write)
        self._path = folder / _TOKENS_FILE
        self.largest_id = metadata["largest_id"]
        texts.bad.count, texts.bad.first = metadata["bad"]  # on a cache hit, the records were not scanned
        total = metadata["tokens"]
        # A window of one token has nothing to predict, and that token is a document's end.
        starts = range(0, total - 1, self._width)
        if not starts:
            raise UserError(f"{texts.location} has no token to learn from.")
        window_bytes = _TOKEN_DTYPE.itemsize * self._width
        with self._path.open("rb") as file:
            digests = [xxh3_64_intdigest(file.read(window_bytes)) >> 1 for _ in starts]  # 63 bits fit an int64
        lengths = [min(self._width, total - start) + frame_length for start in starts]
        super().__init__(texts.location, lengths, digests, list(texts.bad.warnings(texts.location)))

    @property
    def layout(self) -> str:
        return "text"

    def held_out(self, fraction: float, seed: int) -> NDArray[np.bool_]:
        """Hold out the last windows, so that at most one document lies on both sides."""
        first_held_out = max(1, len(self) - ceil(fraction * len(self)))
        return np.arange(len(self)) >= first_held_out

    def __str__(self) -> str:
        return f"{int(self.lengths.sum()):,} tokens, packed into {len(self):,} rows of up to {self.longest:,}"

    def _load(self, index: int) -> Arrays:
        try:
            ids = np.fromfile(self._path, _TOKEN_DTYPE, self._width, offset=_TOKEN_DTYPE.itemsize * self._width * index)
        except OSError as error:
            raise UserError(f"Cannot read {self._path}: {error.strerror}. Resume, and it is made again.") from None
        return {"ids": np.concatenate([self._window.before, ids, self._window.after]).astype(np.int32)}

    def _source(self, index: int) -> str:
        return f"{self.location}, token {index * self._width + 1:,}"


def _write_stream(
    path: Path, texts: TextRecords, tokenizer: Any, frame: Frame, progress: ReportFraction
) -> dict[str, Any]:
    """Tokenize every document into one file, and return the metadata of its cache entry."""
    total = 0
    largest_id = 0
    with path.open("wb") as file:
        for batch in _batches(texts.documents(progress)):
            ids = np.concatenate([frame.around(document) for document in tokenize_each(tokenizer, batch)])
            file.write(ids.astype(_TOKEN_DTYPE, copy=False).data)
            total += len(ids)
            largest_id = max(largest_id, int(ids.max(initial=0)))
    return {"tokens": total, "largest_id": largest_id, "bad": [texts.bad.count, texts.bad.first]}


def _document_text(columns: Values, _folder: Path | None) -> str:
    text = as_text("text", columns["text"])
    if not text.strip():
        raise BadRow("it has no token to learn from, as its text is empty")
    require_text(text)
    return text


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    """Group texts into batches of about `PIECE_CHARACTERS` characters."""
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= PIECE_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _tokenizer_hash(tokenizer: Any) -> str:
    """Hash all that decides the ids that a tokenizer gives."""
    if tokenizer.is_fast:
        definition = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
    else:
        definition = {"vocabulary": tokenizer.get_vocab(), "options": repr(tokenizer.init_kwargs)}
    parts = [type(tokenizer).__name__, tokenizer.split_special_tokens, definition]
    return xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
