"""Telling the encoding of a text file that a user saved."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(start: bytes) -> str:
    """The encoding that a file's first four bytes declare; UTF-8, with or without a mark, if none."""
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
