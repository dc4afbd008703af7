"""The text of an imported spec, with its comments."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.spec.writing import to_yaml

WIDTH = 110
NOT_IN_YAML = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufeff\ufffe\uffff]")


def one_line(text: str) -> str:
    return " ".join(NOT_IN_YAML.sub(" ", text).split())


class CommentedYaml:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines).strip("\n") + "\n"

    def gap(self) -> None:
        self._lines += [""] if self._lines[-1:] != [""] else []

    def comment(self, texts: Iterable[str], indent: str = "") -> None:
        for text in texts:
            self._lines += [
                f"{indent}# {line}" for line in textwrap.wrap(one_line(text), WIDTH, break_on_hyphens=False)
            ]

    def heading(self, key: str) -> None:
        self._lines.append(f"{key}:")

    def put(self, key: str, value: Any, indent: str = "") -> None:
        """On one line where it fits, as people write it."""
        text = to_yaml({key: value}, flow=True).strip()[1:-1]
        if "\n" in text or text.startswith("?"):
            text = to_yaml({key: value}, flow=None if isinstance(value, list | dict) else False).rstrip("\n")
        self._lines += [indent + line if line else line for line in text.removesuffix("\n...").split("\n")]


@dataclass
class Imported:
    text: str
    notes: list[Problem]  # the text has them too, as comments
