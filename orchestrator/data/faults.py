"""Collects and words what is wrong with a table, or with some of its rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level

MAX_ROWS_NAMED = 10
MAX_DISTINCT_FAULTS = 20  # for each RowOutcome. Any more are lumped together, which bounds the memory
SKIP_ADVICE = " Set data.skip_invalid to true to leave such rows out."
TEST_ADVICE = " Correct such rows, or take them out of data.test."  # `data.skip_invalid` would make new trials

RowOutcome = Literal["used", "left out", "refused"]
BadRow = Callable[[int, str], None]  # is given the line of a row that cannot be parsed, and why


class TableError(TrialError):
    """A table cannot be read. `column` is set when the fault is a missing or an ambiguous column."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


class Invalid(ValueError):
    """One row cannot be used. The text is a sentence about "this row", without its full stop."""


def refusing(path: str) -> BadRow:
    """Return a handler that raises TableError at the file's first bad row."""

    def refuse(line: int, text: str) -> None:
        raise TableError(f"{path}:{line}: {text}.")

    return refuse


class Place(NamedTuple):
    """The location of a row."""

    file: str
    line: int  # or the row's number, where a format has no lines

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class _Occurrences:
    """The rows that share one fault."""

    count: int = 0
    first_places: list[Place] = field(default_factory=list)
    last_place: Place | None = None

    def add(self, place: Place) -> None:
        """Count a row, once even if several of its cells have the fault."""
        if place == self.last_place:
            return
        self.last_place = place
        self.count += 1
        if len(self.first_places) < MAX_ROWS_NAMED:
            self.first_places.append(place)

    def describe(self, text: str) -> str:
        """Return the fault's text after its first place, followed by a list of the other places."""
        first, *others = sorted(self.first_places)
        message = f"{first}: {text}."
        if not others:
            return message
        listed = ", ".join(str(place.line if place.file == first.file else place) for place in others)
        if self.count > MAX_ROWS_NAMED:
            listed += f" and {self.count - MAX_ROWS_NAMED:,} more"
        return f"{message} Likewise at {listed}."


class Faults:
    """Collects the faults of rows, and reports each distinct one once, with the first rows that have it.

    Attributes:
        skip: Whether an unusable row is left out with a warning. Otherwise it is an error.
        advice: The sentence that ends each error.
        skipped: The number of rows that were not used.
    """

    def __init__(self, skip: bool = False, advice: str = SKIP_ADVICE) -> None:
        self.skip = skip
        self.advice = advice
        self.skipped = 0
        self._occurrences: dict[tuple[RowOutcome, str], _Occurrences] = {}
        self._distinct_faults: Counter[RowOutcome] = Counter()

    def invalid(self, place: Place, text: object) -> None:
        """Record a row that cannot be used."""
        self.skipped += 1
        self._add("left out" if self.skip else "refused", place, str(text))

    def leave_out(self, place: Place, text: str) -> None:
        """Record a row that the data itself says not to learn. That is never an error."""
        self.skipped += 1
        self._add("left out", place, text)

    def warn(self, place: Place, text: str) -> None:
        """Record something doubtful about a row that is used all the same."""
        self._add("used", place, text)

    def _add(self, outcome: RowOutcome, place: Place, text: str) -> None:
        """Record a row's fault. Beyond MAX_DISTINCT_FAULTS for one outcome, new texts give way to a generic one."""
        if (outcome, text) not in self._occurrences:
            self._distinct_faults[outcome] += 1
            if self._distinct_faults[outcome] > MAX_DISTINCT_FAULTS:
                text = "this row has yet another fault"
            self._occurrences.setdefault((outcome, text), _Occurrences())
        self._occurrences[outcome, text].add(place)

    def findings(self, key: str) -> list[Finding]:
        """Return one finding about the spec key `key` for each distinct fault."""
        findings: list[Finding] = []
        for (outcome, text), rows in self._occurrences.items():
            message = rows.describe(text)
            if outcome == "refused":
                message += self.advice
            elif outcome == "left out":
                message += f" {rows.count:,} {'row is' if rows.count == 1 else 'rows are'} left out."
            level = Level.ERROR if outcome == "refused" else Level.WARNING
            findings.append(Finding(key=key, message=message, level=level))
        return findings

    def settle(self) -> list[str]:
        """Raise TableError if any row was unusable and `skip` is false. Otherwise return the warnings' texts."""
        return settle(self.findings(""))


def settle(findings: list[Finding]) -> list[str]:
    """Raise one TableError with all the errors among the findings. If there are none, return the warnings."""
    errors = [finding.message for finding in findings if finding.level is Level.ERROR]
    if errors:
        raise TableError("\n".join(errors))
    return [finding.message for finding in findings]
