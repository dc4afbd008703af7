"""Finds the numbers in a printed JSON object or Python dict, with their places in the line. Nothing is evaluated."""

import contextlib
import json
import re
from typing import NamedTuple

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
MAX_DEPTH = 10

KEY = re.compile(rf"\s*(?P<key>{QUOTED}|[-\w.]+)\s*:\s*")
# A number may be in quotes, as transformers prints it, or be the first argument of a call such as `tensor(0.3)`.
NUMERIC_VALUE = re.compile(rf"""(?:[\w.]+\()?(?P<quote>["']?)(?P<number>(?>{NUMBER}))(?P=quote)(?=\s*[,)}}])""")
TOKEN = re.compile(rf"{QUOTED}|[][(){{}},]")
WORD_VALUE = re.compile(r"""["'](?P<word>[^\W\d][\w-]{0,20})["']""")


class Entry(NamedTuple):
    """A number in a dict."""

    keys: tuple[str, ...]  # from the outermost to its own
    key_start: int
    span: tuple[int, int]


class PrintedDict(NamedTuple):
    """What a dict holds."""

    numbers: list[Entry]
    words: list[str]  # its values that are one word, such as the name of a phase
    end: int


def parse_dict(line: str, start: int) -> PrintedDict | None:
    """Return the dict that begins at this opening brace, or None if the text there is no dict."""
    found = PrintedDict(numbers=[], words=[], end=0)
    end = _read_members(line, start + 1, (), found)
    return found._replace(end=end) if end else None


def _read_members(line: str, at: int, outer_keys: tuple[str, ...], found: PrintedDict) -> int | None:
    """Add the members that follow an opening brace to `found`. Return the place after the closing one, or None."""
    while key := KEY.match(line, at):
        keys = (*outer_keys, _unquoted(key["key"]))
        at = key.end()
        numeric = NUMERIC_VALUE.match(line, at)
        word = WORD_VALUE.match(line, at)
        if numeric:
            found.numbers.append(Entry(keys=keys, key_start=key.start("key"), span=numeric.span("number")))
        elif word:
            found.words.append(word["word"])
        elif line.startswith("{", at) and len(keys) <= MAX_DEPTH:
            _read_members(line, at + 1, keys, found)
        delimiter = _end_of_value(line, at)
        if delimiter is None:
            return None
        at = delimiter.end()
        if delimiter[0] == "}":
            return at
    rest = line[at:].lstrip()
    return len(line) - len(rest) + 1 if rest.startswith("}") else None


def _end_of_value(line: str, at: int) -> re.Match[str] | None:
    """Return the comma or the closing brace that ends the value which begins here."""
    depth = 0
    for token in TOKEN.finditer(line, at):
        text = token[0]
        if not depth and text in (",", "}"):
            return token
        if text in ("{", "[", "("):
            depth += 1
        elif text in ("}", "]", ")"):
            depth -= 1
    return None


def _unquoted(key: str) -> str:
    if key.startswith('"') and "\\" in key:
        with contextlib.suppress(ValueError):
            return str(json.loads(key))
    return key[1:-1] if key[0] in "\"'" else key
