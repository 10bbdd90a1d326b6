"""Telling the encoding of a text file that a user saved."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNMARKED = {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}  # by which bytes are zero


def detect_encoding(start: bytes) -> str:
    """The encoding that a file's first four bytes show; UTF-8, with or without a mark, if none."""
    zeros = "".join("x" if byte else "0" for byte in start[:4])
    return next((name for mark, name in _MARKS if start.startswith(mark)), _UNMARKED.get(zeros, "utf-8-sig"))
