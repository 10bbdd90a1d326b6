"""Coloured shapes with captions, and telling which one a picture shows."""

import random
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE = 16
COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 70, 240)}
SHAPES = ("square", "ring", "triangle")
KINDS = list(product(COLOURS, SHAPES))
_PLACES = [(x, y, side) for side in (10, 11, 12) for x in range(1, SIZE - side) for y in range(1, SIZE - side)]


def caption(kind: tuple[str, str]) -> str:
    return f"a {' '.join(kind)}"


def write_rows(folder: Path, count: int) -> list[dict[str, str]]:
    draw, rows = random.Random(0), []
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
        _picture(*kind, *draw.choice(_PLACES)).save(path := folder / f"{number}.png")
        rows.append({"image": str(path), "caption": caption(kind)})
    return rows


def kinds_of(pictures: np.ndarray) -> list[tuple[str, str]]:
    """For `[count, height, width, 3]`: the kind of the nearest of all pictures that could be drawn."""
    known = np.array([[_picture(*kind, *place) for place in _PLACES] for kind in KINDS], float)
    return [KINDS[((known - picture) ** 2).sum((2, 3, 4)).min(1).argmin()] for picture in pictures]


def _picture(colour: str, shape: str, x: int, y: int, side: int) -> Image.Image:
    image, right, bottom, fill = Image.new("RGB", (SIZE, SIZE)), x + side - 1, y + side - 1, COLOURS[colour]
    pen = ImageDraw.Draw(image)
    if shape == "square":
        pen.rectangle((x, y, right, bottom), fill)
    elif shape == "ring":
        pen.ellipse((x, y, right, bottom), outline=fill, width=3)
    else:
        pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], fill)
    return image
