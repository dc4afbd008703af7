"""Turns the bytes of users' files into text: UTF-8, UTF-16 or Windows-1252.

Two library calls decide, by rule. A detector that goes by statistics would need only one, but it misreads some valid
files without an error. chardet does that to Japanese in UTF-16 without a byte order mark.
"""

import json
import re
from typing import IO

NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252"
BLOCK = 1 << 20  # bytes
NON_ASCII_RUN = re.compile(rb"[\x80-\xff]+")


def decode(data: bytes) -> str:
    """Return the bytes as text. Raises UnicodeError if they are in none of the supported encodings."""
    return data.decode(_encoding(start=data, sample=data))


def encoding_of(file: IO[bytes], whole: bool = True) -> str:
    """Return the encoding of a file of any size, going by its start and by its first character outside ASCII.

    The file is read from its present position, and is not rewound. Without `whole`, that character is looked for only
    in the first block. Raises UnicodeError for UTF-32.
    """
    start = _read_block(file)
    block = start
    # json says "utf-8" when it sees no sign of another Unicode encoding, so the file may still be Windows-1252.
    may_be_8_bit = json.detect_encoding(start) == "utf-8"
    while whole and may_be_8_bit and block and block.isascii():
        block = _read_block(file)
    first_non_ascii = NON_ASCII_RUN.search(block)
    return _encoding(start=start, sample=first_non_ascii[0] if first_non_ascii else b"")


def _read_block(file: IO[bytes]) -> bytes:
    """Read a block and the rest of its last line, so that no character is cut in two."""
    return file.read(BLOCK) + file.readline(BLOCK)


def _encoding(start: bytes, sample: bytes) -> str:
    """Return the encoding of a file that begins with `start`. `sample` tells UTF-8 from Windows-1252."""
    unicode_encoding = json.detect_encoding(start)  # by a byte order mark, or by the zero bytes of the first character
    if unicode_encoding.startswith("utf-32"):
        raise UnicodeError(unicode_encoding)
    if unicode_encoding.startswith("utf-16") or sample.isascii():
        return unicode_encoding
    from bs4 import UnicodeDammit

    is_windows_1252 = UnicodeDammit(sample, ["utf-8", "cp1252"]).original_encoding == "cp1252"
    return "cp1252" if is_windows_1252 else unicode_encoding
