"""Keeps the printed lines that came nearest to giving an objective, for the error when none did."""

import re
from typing import NamedTuple

from orchestrator.recipes.capture.advice import as_setting, pattern_advice, shorten
from orchestrator.recipes.script.parsed_lines import split_bar

LINES_SHOWN = 3
MAX_LINE_LENGTH = 1000
LINES_ALL_CONSIDERED = 10_000
SAMPLE_EVERY = 97
SYNONYMS = {"valid": "val", "validation": "val", "eval": "val", "accuracy": "acc", "training": "train"}
WORD = re.compile(r"[^\W_]+")
LETTERS = re.compile(r"[^\W\d_]+")
NUMBER = r"[-+.\deE]+"


class _NearLine(NamedTuple):
    text: str
    shared_words: int  # with the objective's name


class _Table(NamedTuple):
    heading: str  # holds the objective's name
    row: str  # the line after it, which ends in a number


def _words(text: str) -> set[str]:
    """Return the words of a text in lower case, with one spelling for all synonyms."""
    return {SYNONYMS.get(word, word) for word in WORD.findall(text.lower())}


class NearMisses:
    """The few lines that share most words with one objective's name."""

    def __init__(self, objective: str) -> None:
        self._objective = objective
        self._objective_words = _words(objective)
        # A line can share a word with the objective only if it holds one of these, which is quick to look for.
        spellings = self._objective_words | {word for word, meant in SYNONYMS.items() if meant in self._objective_words}
        self._hint = re.compile("|".join(map(re.escape, spellings)) or "^")
        self._hinting_lines = 0
        self._lines: dict[str, _NearLine] = {}  # the latest of each form, which is its text without the numbers
        self._heading: str | None = None  # the previous line, if it named the objective
        self._table: _Table | None = None

    def consider(self, line: str) -> None:
        """Keep a printed line if it is among the nearest so far.

        A line that names the objective and is followed by a row of numbers is also kept, as the heading of a table.
        """
        line = line[:MAX_LINE_LENGTH]
        if self._heading and _looks_like_a_row(line):
            self._table = _Table(heading=self._heading, row=line)
        if not self._hint.search(line.lower()) or not self._is_due():
            self._heading = None
            return
        shared_words = len(self._objective_words & _words(line))
        names_objective = shared_words == len(self._objective_words) and self._objective in line
        self._heading = line if names_objective else None
        if shared_words and (names_objective or re.search(r"\d", line)):
            form = re.sub(r"[\d.]+", "", line)
            self._lines[form] = _NearLine(text=line, shared_words=shared_words)
            if len(self._lines) > LINES_SHOWN:
                farthest = min(self._lines, key=lambda form: self._lines[form].shared_words)
                del self._lines[farthest]

    def _is_due(self) -> bool:
        """Tell whether to look at one more line. Of a flood of them, only a sample is looked at."""
        self._hinting_lines += 1
        return self._hinting_lines <= LINES_ALL_CONSIDERED or self._hinting_lines % SAMPLE_EVERY == 0

    def describe(self) -> str:
        """Return the nearest lines with a pattern that would read the objective from them, or "" if none was near."""
        nearest = sorted(self._lines.values(), key=lambda line: -line.shared_words)
        if not nearest:
            return ""
        message = ["These lines came nearest:"]
        message += [f"  {shorten(line.text)}" for line in nearest]
        labels = [word for word in LETTERS.findall(nearest[0].text) if _words(word) & self._objective_words]
        if self._table:
            message.append(f"  {shorten(self._table.row)}")
            message.append(f"To read that column: {as_setting(self._column_pattern(self._table))}")
        elif labels:
            message.append(pattern_advice(nearest[0].text, self._objective, labels[-1]))
        return "\n".join(message) + "\n"

    def _column_pattern(self, table: _Table) -> str:
        """Return a pattern for the objective's column in the table's rows, counting the columns from the right."""
        heading = table.heading
        bar, _ = split_bar(heading)
        if bar:
            heading = re.sub(r"\s*\d+%\|.*", "", heading)
        after_name = heading.partition(self._objective)[2]
        later_headings = after_name.partition(" ")[2].split()
        row_label = table.row.split()[0]
        start = rf"^\s*{row_label}\s.*" if row_label.isalpha() else ""
        later_columns = rf"(?:\s+\S+){{{len(later_headings)}}}" if later_headings else ""
        return rf"{start}\s(?P<{self._objective}>{NUMBER}){later_columns}\s*$"


def _looks_like_a_row(line: str) -> bool:
    cells = line.split()
    return len(cells) > 1 and re.fullmatch(NUMBER, cells[-1]) is not None
