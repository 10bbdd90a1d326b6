"""The data of `diffusion`: images or their latents, with captions or their embeddings."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.parsing.columns import as_text
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.media import fit_image, load_array, load_image
from longstraw.data.supervised.records import Records, ReportFraction, Schema
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import Ids, tokenize
from longstraw.errors import UserError

_SCHEMA = Schema(
    layouts=(("latents", "text_embeddings"), ("latents", "text"), ("image", "text_embeddings"), ("image", "text")),
    aliases={"image": ("file_name",), "text": ("caption",)},
)


@dataclass(frozen=True)
class Shapes:
    """The shapes of a denoiser's inputs."""

    latents: tuple[int, int, int]  # channels, height and width
    pixels: tuple[int, int, int]
    text_width: int


class Pictures(ArraySet):
    """Examples with "pixels" or "latents", and with a caption's "ids" or its "text_embeddings".

    Every row is decoded up front to be validated, and again when it is needed.
    """

    largest_id = 0  # the text encoder brings its own tokenizer

    def __init__(
        self, data: Any, setting: str, config: LongStrawConfig, tokenizer: Any, shapes: Shapes, progress: ReportFraction
    ) -> None:
        self._records = Records(data, setting, config, _SCHEMA)
        self._config = config
        self._tokenizer = tokenizer
        self._shapes = shapes
        self._first_form: dict[str, str] = {}
        self._record_indices: list[int] = []  # the record that each example came from
        self._all_digests: list[int] = []  # unlike `digests`, a subset keeps them all
        change_counts: Counter[str] = Counter()
        for index, (arrays, changes) in enumerate(self._records.scan(self._convert, progress)):
            change_counts.update(changes)
            if arrays:
                self._record_indices.append(index)
                self._all_digests.append(digest(arrays))
        location = self._records.location
        if not self._record_indices:
            raise UserError(f"Every caption of {location} is too long. Raise max_context_length.")
        warnings = list(self._records.bad.warnings(location))
        for change, count in change_counts.items():
            warnings.append(f"{count:,} rows of {location} {change}.")
        super().__init__(location, [1] * len(self._all_digests), self._all_digests, warnings)

    @property
    def layout(self) -> str:
        return ", ".join(self._records.layouts)

    def __str__(self) -> str:
        return f"{len(self):,} rows ({self.layout})"

    def _load(self, index: int) -> Arrays:
        arrays, _ = self._records.load(self._record_indices[index], self._convert)
        if digest(arrays) != self._all_digests[index]:
            raise UserError(f"{self._source(index)}: a file that it names has changed since the run began.")
        return arrays

    def _source(self, index: int) -> str:
        return self._records.source(self._record_indices[index])

    def _convert(self, columns: Values, folder: Path | None) -> tuple[Arrays, list[str]]:
        """Return a record's arrays, and a phrase for each change made to it. A skipped record has no arrays."""
        arrays: Arrays = {}
        changes: list[str] = []
        if "image" in columns:
            arrays["pixels"], changes = fit_image(load_image(columns["image"], folder), self._shapes.pixels)
        else:
            arrays["latents"] = load_array("latents", columns["latents"], folder, self._shapes.latents)
        if "text_embeddings" in columns:
            shape = (None, self._shapes.text_width)
            arrays["text_embeddings"] = load_array("text_embeddings", columns["text_embeddings"], folder, shape)
        else:
            ids, caption_changes = self._caption(as_text("text", columns["text"]))
            if ids is None:
                return {}, caption_changes
            arrays["ids"] = ids
            changes += caption_changes
        self._require_same_form(arrays)
        return arrays, changes

    def _caption(self, text: str) -> tuple[Ids | None, list[str]]:
        """Return a caption's ids, or None if its row is skipped, and a phrase if it was too long."""
        ids = caption_ids(self._tokenizer, text)
        limit = self._config.max_context_length or 0
        if len(ids) <= limit:
            return ids, []
        if self._config.overlong == "error":
            raise BadRow(
                f"its caption has {len(ids):,} tokens, and max_context_length is {limit:,}. "
                "Change that, or set overlong"
            )
        problem = f"have a caption of over {limit:,} tokens"
        if self._config.overlong == "skip":
            return None, [f"{problem}, and are skipped"]
        half = limit // 2
        return np.concatenate([ids[: limit - half], ids[-half:]]), [f"{problem}, and lose its middle"]

    def _require_same_form(self, arrays: Arrays) -> None:
        """Refuse a row that cannot be stacked with the first one. Only captions may differ in length."""
        form = {}
        for name, array in arrays.items():
            form[name] = "a caption" if name == "ids" else f"{name} {list(array.shape)}"
        if not self._first_form:
            self._first_form = form
        if form != self._first_form:
            first = " and ".join(self._first_form.values())
            raise BadRow(f"it has {' and '.join(form.values())}, but the first row {first}")


def caption_ids(tokenizer: Any, text: str) -> Ids:
    """Tokenize a caption for the text encoder. `tokenizer` is None if the model has no text encoder."""
    if tokenizer is None:
        raise UserError(
            "There are captions, but the model has no text encoder for them. Give text_encoder_name, or rows with "
            "'text_embeddings'."
        )
    require_text(text, "its caption")
    return tokenize(tokenizer, text, add_special_tokens=True)
