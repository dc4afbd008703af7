"""Turns the bytes of users' files into text: UTF-8, UTF-16 or Windows-1252."""

import json
import re
from typing import IO

NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252"
BLOCK = 1 << 20


def _encoding(start: bytes, sample: bytes) -> str:
    """The first of the three that fits. Detectors that go by statistics misread short files, so none is asked."""
    unicode = json.detect_encoding(start)
    if "32" in unicode:
        raise UnicodeError(unicode)
    if "16" in unicode or sample.isascii():
        return unicode
    from bs4 import UnicodeDammit

    return "cp1252" if UnicodeDammit(sample, ["utf-8", "cp1252"]).original_encoding == "cp1252" else unicode


def decode(data: bytes) -> str:
    """Raises UnicodeError."""
    return data.decode(_encoding(data, data))


def encoding_of(file: IO[bytes], whole: bool = True) -> str:
    """Of a file of any size. Without `whole`, only its start is looked at."""
    start = block = file.read(BLOCK) + file.readline(BLOCK)
    while whole and block and block.isascii() and b"\0" not in start[:2]:  # ASCII fits either of the other two
        block = file.read(BLOCK) + file.readline(BLOCK)
    first = re.search(rb"[\x80-\xff]+", block)
    return _encoding(start, first[0] if first else b"")
