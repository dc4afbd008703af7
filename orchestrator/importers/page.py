"""Builds the text of an imported spec, with its comments."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.core.errors import Problem
from orchestrator.spec.writing import LINE_WIDTH, to_yaml

FORBIDDEN_IN_YAML = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]")
INDENT = "  "


@dataclass
class Imported:
    """The spec that an importer made of another tool's file."""

    text: str
    notes: list[Problem]  # where it differs from the original. The text has these too, as comments


def one_line(text: str) -> str:
    """Return a text on one line, without the characters that YAML forbids even in a comment."""
    return " ".join(FORBIDDEN_IN_YAML.sub(" ", text).split())


class CommentedYaml:
    """A YAML file that is written from top to bottom. `str` gives its text."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines).strip("\n") + "\n"

    def blank_line(self) -> None:
        """Add a blank line, unless the last line is one."""
        if not self._lines or self._lines[-1] != "":
            self._lines.append("")

    def comment(self, paragraphs: Iterable[str], indent: str = "") -> None:
        """Add each paragraph as a wrapped comment."""
        for paragraph in paragraphs:
            for line in textwrap.wrap(one_line(paragraph), LINE_WIDTH, break_on_hyphens=False):
                self._lines.append(f"{indent}# {line}")

    def start_section(self, key: str) -> None:
        """Add a blank line and a key whose entries follow, indented."""
        self.blank_line()
        self._lines.append(f"{key}:")

    def open_key(self, key: str, indent: str) -> None:
        """Add a key of any spelling whose entries follow, indented further."""
        quoted_key = to_yaml([key], flow=True).strip()[1:-1]
        self._lines.append(f"{indent}{quoted_key}:")

    def put(self, key: str, value: object, indent: str = "") -> None:
        """Add a key with its value, on one line where that fits, as people write it."""
        # Write `{key: value}` with everything in brackets, and then strip the outer braces.
        in_braces = to_yaml({key: value}, flow=True).strip()
        text = in_braces[1:-1]
        fits_one_line = "\n" not in text and not text.startswith("?")  # YAML writes a long key as `? KEY`
        if not fits_one_line:
            # None brackets only the innermost collections. For a scalar, that would be this mapping itself.
            flow = None if isinstance(value, list | dict) else False
            text = to_yaml({key: value}, flow=flow).rstrip("\n")
        for line in text.removesuffix("\n...").split("\n"):
            self._lines.append(indent + line if line else line)
