"""Turns the bytes of users' files into text: UTF-8, UTF-16 or Windows-1252. chardet tells which it is."""

import re
from typing import IO

NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252"
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
BLOCK = 1 << 20  # bytes
FIRST_ACCENT_TO_LINE_END = re.compile(rb"[\x80-\xff][^\n]{0,1000}\n?")


def decode(data: bytes) -> str:
    """Return the bytes as text. Raises UnicodeError if they are in none of the supported encodings."""
    return data.decode(_detect(data, max_bytes=len(data) + 1))


def encoding_of(file: IO[bytes], whole: bool = True) -> str:
    """Return the encoding of a file of any size. Without `whole`, only its start is read.

    chardet holds all that it examines in memory, so it is shown only the start and the first line with an accent.
    A broken line further on in a UTF-8 file then fails to decode, and does not turn the whole file into Windows-1252.
    """
    sample = file.read(BLOCK)
    if whole and sample.isascii():
        later_blocks = iter(lambda: file.read(BLOCK), b"")
        sample += next((block for block in later_blocks if not block.isascii()), b"")
    if sample.isascii():
        return _detect(sample, max_bytes=BLOCK)
    sample += file.read(BLOCK)  # the line may go on in the next block
    accented_line = next(FIRST_ACCENT_TO_LINE_END.finditer(sample))
    return _detect(sample, max_bytes=accented_line.end())


def _detect(data: bytes, max_bytes: int) -> str:
    """Return the encoding of the first `max_bytes` bytes. Raises UnicodeError if they are not text."""
    import chardet

    encoding = chardet.detect(data, max_bytes=max_bytes, include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise UnicodeError(NOT_TEXT)
    # UTF-8 reads ASCII alike, and also reads accents in a part of the file that was not examined.
    return "utf-8" if encoding == "ascii" else encoding
