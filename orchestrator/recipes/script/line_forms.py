"""Notices when the objective is printed in two kinds of line, which may be two phases although no word says so.

A phase is training, validation or test. A line's form is what is left when its values are ignored (see `_Form`). Lines
of two forms that keep alternating are probably two curves under one name.
"""

import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.recipes.capture.readings import LOOSE, names_a_phase
from orchestrator.recipes.script.parsing import Pair

WORD = re.compile(r"\b[^\W\d]{2,}\b")
MAX_FORMS = 100


class MixedLines(NamedTuple):
    """An example of each of two kinds of line that both give the objective."""

    one: str
    other: str


class _Form(NamedTuple):
    """What lines of one kind have in common."""

    shape: str
    phase: str
    heading: str
    batch_count: str
    words_before: tuple[str, ...]


@dataclass
class _Lines:
    """The lines of one form."""

    first_line: str
    numbers: list[float] = field(default_factory=list)
    turns: int = 0  # how many unbroken runs of lines of this form there have been


class LineForms:
    """Groups the lines that give the first objective by their form."""

    def __init__(self) -> None:
        self._lines_by_form: dict[_Form, _Lines] = {}
        self._latest_form: _Form | None = None

    def add(self, pair: Pair, line: str, heading_phase: str, batch_count: str) -> MixedLines | None:
        """Take note of a line, and return an example of each of two forms of its shape and phase if they alternate.

        Args:
            pair: The objective, as the line gives it.
            heading_phase: The phase that the latest heading has named.
            batch_count: The 9 of a `3/9` in the line, or "".
        """
        has_own_phase = bool(pair.phase) or names_a_phase(pair.name)
        form = _Form(
            shape=pair.shape,
            phase=pair.phase,
            heading="" if has_own_phase else heading_phase,
            batch_count=batch_count,
            words_before=tuple(WORD.findall(pair.text_before)),
        )
        if form not in self._lines_by_form:
            if len(self._lines_by_form) >= MAX_FORMS:
                return None
            self._lines_by_form[form] = _Lines(first_line=line)
        lines = self._lines_by_form[form]
        lines.numbers.append(pair.number)
        if form != self._latest_form:
            lines.turns += 1
        self._latest_form = form
        return self._alternating_forms(pair.shape, pair.phase)

    def _alternating_forms(self, shape: str, phase: str) -> MixedLines | None:
        """Return examples of the first two forms of this shape and phase that have each had several turns.

        Return None if there are no two such forms. Unless the shape is LOOSE, also return None if the rarer form only
        repeats numbers of the other.
        """
        recurring = (
            lines
            for form, lines in self._lines_by_form.items()
            if lines.turns > 1 and form.shape == shape and form.phase == phase
        )
        first_two = list(itertools.islice(recurring, 2))
        if len(first_two) < 2:
            return None
        frequent, rare = sorted(first_two, key=lambda lines: -len(lines.numbers))
        if shape != LOOSE and set(rare.numbers) <= set(frequent.numbers):  # one only repeats the other
            return None
        return MixedLines(one=frequent.first_line, other=rare.first_line)

    def stray_first_line(self) -> MixedLines | None:
        """Return the first line and a line of the main curve, if the first is unique and better than all of that curve.

        Such a line is probably no evaluation, yet it would give the score. Better means further in the direction in
        which the curve moves.
        """
        if len(self._lines_by_form) < 2:
            return None
        first, *others = self._lines_by_form.values()
        main = max(others, key=lambda lines: len(lines.numbers))
        curve = main.numbers
        if len(first.numbers) != 1 or curve[-1] == curve[0]:
            return None
        is_falling = curve[-1] < curve[0]
        is_beyond_curve = first.numbers[0] < min(curve) if is_falling else first.numbers[0] > max(curve)
        return MixedLines(one=first.first_line, other=main.first_line) if is_beyond_curve else None
