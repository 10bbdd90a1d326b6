"""Loading the images and the arrays that a record holds, or whose files it names."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError, brief

MOST_PIXELS = 2**27
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's mode for each number of channels
# Only these formats are opened, since Pillow may run outside programs for others.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


def load_image(value: Any, folder: Path | None) -> Image.Image:
    """Decode an "image" column, which holds an image, a file's bytes, or a file's name relative to `folder`."""
    if isinstance(value, dict):  # as `datasets` stores an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, str | bytes | Path):
        raise BadRow(f"its image must be a file's name or content, not {brief(value)}")
    file = io.BytesIO(value) if isinstance(value, bytes) else _resolve("image", value, folder)
    subject = f"its image {file}" if isinstance(file, Path) else "its image"
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
            return ImageOps.exif_transpose(image)
    except Image.UnidentifiedImageError:
        raise BadRow(f"{subject} cannot be read: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadRow(f"{subject} cannot be read: {error}") from None


def fit_image(image: Image.Image, shape: tuple[int, int, int]) -> tuple[NDArray[np.uint8], list[str]]:
    """Return the pixels as [channels, height, width], and a phrase for each change that the user should hear of."""
    channels, height, width = shape
    if channels not in _MODES:
        raise UserError(f"The model takes {channels} channels and has no VAE, so its rows need 'latents'.")
    changes = []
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
    pixels = np.array(image).reshape(height, width, channels).transpose(2, 0, 1).copy()
    return pixels, changes


def load_array(name: str, value: Any, folder: Path | None, shape: tuple[int | None, ...]) -> NDArray[np.float32]:
    """Read the column `name`, which holds numbers or a file's name. None in `shape` allows any number of tokens."""
    try:
        if isinstance(value, str | Path):
            value = _read_array_file(name, _resolve(name, value, folder))
        array = np.array(value, np.float32)
    except BadRow:
        raise
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise BadRow(f"its {name} are no array of numbers, nor a .npy or .safetensors file of one ({error})") from None
    if array.ndim == len(shape) + 1 and len(array) == 1:  # a batch of one
        array = array[0]
    if not _has_shape(array, shape):
        wanted = ", ".join(str(size or "tokens") for size in shape)
        raise BadRow(f"its {name} have the shape {list(array.shape)}, and the model takes [{wanted}]")
    if not np.isfinite(array).all():
        raise BadRow(f"its {name} are not all finite")
    return array


def _has_shape(array: NDArray[Any], shape: tuple[int | None, ...]) -> bool:
    if array.ndim != len(shape) or not array.size:
        return False
    return all(wanted in (None, actual) for wanted, actual in zip(shape, array.shape, strict=True))


def _read_array_file(name: str, path: Path) -> Any:
    """Read a .npy file, or from a .safetensors file the tensor called `name` or its only tensor."""
    if path.suffix.lower() != ".safetensors":
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    tensors = load_file(path)
    if name in tensors:
        return tensors[name]
    if len(tensors) != 1:
        raise BadRow(f"{path} has no tensor called {name!r}")
    return next(iter(tensors.values()))


def _resolve(name: str, value: str | Path, folder: Path | None) -> Path:
    """Return the path of the file that the column `name` names."""
    if folder is None:
        raise BadRow(f"its {name} names a file, which works only in a local data file, or in rows given in Python")
    try:
        path = folder / Path(value).expanduser()
        if path.is_file():
            return path
    except (OSError, RuntimeError, ValueError):
        pass
    raise BadRow(f"its {name} {brief(str(value), 200)} is not a file in {folder}")
