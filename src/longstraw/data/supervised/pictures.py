"""diffusion's examples: "pixels" or "latents", with a caption's "ids" or its "text_embeddings"."""

import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

from longstraw.config.settings import LongStrawConfig
from longstraw.data.digests import digest
from longstraw.data.parsing.columns import as_text
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.records import Needs, Progress, Records
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tables.text import is_text
from longstraw.data.tokens import Ids, tokenize
from longstraw.errors import UserError, brief

MOST_PIXELS = 2**27
_NEEDS = Needs(
    (("latents", "text_embeddings"), ("latents", "text"), ("image", "text_embeddings"), ("image", "text")),
    {"image": ("file_name",), "text": ("caption",)},
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by channels
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # others may call on outside programs


@dataclass(frozen=True)
class Shapes:
    """What a denoiser takes."""

    latents: tuple[int, int, int]  # channels, height and width
    pixels: tuple[int, int, int]
    text_width: int


class Pictures(ArraySet):
    """All are decoded at once to be checked, and each again when it is needed."""

    largest_id = 0  # the encoder brings its own tokenizer

    def __init__(
        self, data: Any, setting: str, config: LongStrawConfig, tokenizer: Any, shapes: Shapes, progress: Progress
    ) -> None:
        self._records, self._config = Records(data, setting, config, _NEEDS), config
        self._tokenizer, self._shapes, self._form = tokenizer, shapes, dict[str, Any]()
        self._rows, digests, changes = list[int](), list[int](), Counter[str]()
        for row, (arrays, own_changes) in enumerate(self._records.scan(self._convert, progress)):
            changes.update(own_changes)
            if arrays:
                self._rows.append(row)
                digests.append(digest(arrays))
        location = self._records.location
        if not self._rows:
            raise UserError(f"Every caption of {location} is too long. Raise max_context_length.")
        warnings = [f"{count:,} rows of {location} {change}." for change, count in changes.items()]
        super().__init__(location, [1] * len(digests), digests, [*self._records.bad.warnings(location), *warnings])
        self._digests = digests

    @property
    def layout(self) -> str:
        return ", ".join(self._records.layouts)

    def __str__(self) -> str:
        return f"{len(self):,} rows ({self.layout})"

    def _load(self, index: int) -> Arrays:
        arrays, _ = self._records.load(self._rows[index], self._convert)
        if digest(arrays) != self._digests[index]:
            raise UserError(f"{self._source(index)}: a file that it names has changed since the run began.")
        return arrays

    def _source(self, index: int) -> str:
        return self._records.source(self._rows[index])

    def _convert(self, columns: Values, folder: Path | None) -> tuple[Arrays, list[str]]:
        """No arrays for a row that is skipped. The second says what was changed."""
        found: Arrays = {}
        changes: list[str] = []
        if "image" in columns:
            found["pixels"] = _fitted(_image(columns["image"], folder), self._shapes.pixels, changes)
        else:
            found["latents"] = _array("latents", columns["latents"], folder, self._shapes.latents)
        if "text_embeddings" in columns:
            shape = (None, self._shapes.text_width)
            found["text_embeddings"] = _array("text_embeddings", columns["text_embeddings"], folder, shape)
        elif (ids := self._caption(as_text("text", columns["text"]), changes)) is None:
            return {}, changes[-1:]
        else:
            found["ids"] = ids
        form = {name: "a caption" if name == "ids" else f"{name} {list(own.shape)}" for name, own in found.items()}
        self._form = self._form or form
        if form != self._form:
            raise BadRow(f"it has {' and '.join(form.values())}, but the first row {' and '.join(self._form.values())}")
        return found, changes

    def _caption(self, text: str, changes: list[str]) -> Ids | None:
        ids, most = caption_ids(self._tokenizer, text), self._config.max_context_length or 0
        if len(ids) <= most:
            return ids
        if self._config.overlong == "error":
            raise BadRow(
                f"its caption has {len(ids):,} tokens, and max_context_length is {most:,}. Change that, or set overlong"
            )
        skips = self._config.overlong == "skip"
        changes.append(f"have a caption of over {most:,} tokens, and {'are skipped' if skips else 'lose its middle'}")
        return None if skips else np.concatenate([ids[: most - most // 2], ids[-(most // 2) :]])


def caption_ids(tokenizer: Any, text: str) -> Ids:
    if tokenizer is None:
        raise UserError(
            "There are captions, but the model has no text encoder for them. Give text_encoder_name, or rows with "
            "'text_embeddings'."
        )
    if not is_text(text):
        raise BadRow("its caption holds half of a surrogate pair, which is not text")
    return tokenize(tokenizer, text, True)


def _path(name: str, value: Any, folder: Path | None) -> Path:
    if folder is None:
        raise BadRow(f"its {name} names a file, which works only in a local data file, or in rows given in Python")
    try:
        if (path := folder / Path(value).expanduser()).is_file():
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise BadRow(f"its {name} {brief(str(value), 200)} is not a file in {folder}")


def _image(value: Any, folder: Path | None) -> Image.Image:
    value = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value  # as `datasets` stores one
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, str | bytes | Path):
        raise BadRow(f"its image must be a file's name or content, not {brief(value)}")
    file = io.BytesIO(value) if isinstance(value, bytes) else _path("image", value, folder)
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
            return ImageOps.exif_transpose(image)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        cause = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadRow(f"its image{f' {file}' * isinstance(file, Path)} cannot be read: {cause}") from None


def _fitted(image: Image.Image, shape: tuple[int, int, int], changes: list[str]) -> NDArray[np.uint8]:
    channels, height, width = shape
    if channels not in _MODES:
        raise UserError(f"The model takes {channels} channels and has no VAE, so its rows need 'latents'.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if channels < 4 and image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            changes.append("have transparent parts, which become white")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert(_MODES[channels])
    if image.size != (width, height):
        changes.append(f"have an image that is scaled, and cropped if need be, to the model's {width} x {height}")
        image = ImageOps.fit(image, (width, height))
    return np.array(image).reshape(height, width, channels).transpose(2, 0, 1).copy()


def _array(name: str, value: Any, folder: Path | None, shape: tuple[int | None, ...]) -> NDArray[np.float32]:
    try:
        if isinstance(value, str | Path):
            value = _stored(name, _path(name, value, folder))
        found = np.array(value, np.float32)
    except BadRow:
        raise
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise BadRow(f"its {name} are no array of numbers, nor a .npy or .safetensors file of one ({error})") from None
    found = found[0] if found.ndim == len(shape) + 1 and len(found) == 1 else found
    if (
        found.ndim != len(shape)
        or not found.size
        or any(a not in (None, b) for a, b in zip(shape, found.shape, strict=True))
    ):
        wanted = ", ".join(str(size or "tokens") for size in shape)
        raise BadRow(f"its {name} have the shape {list(found.shape)}, and the model takes [{wanted}]")
    if not np.isfinite(found).all():
        raise BadRow(f"its {name} are not all finite")
    return found


def _stored(name: str, path: Path) -> Any:
    if path.suffix.lower() != ".safetensors":
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    tensors = load_file(path)
    if name not in tensors and len(tensors) != 1:
        raise BadRow(f"{path} has no tensor called {name!r}")
    return tensors.get(name, next(iter(tensors.values())))
