"""What is wrong with a table, or with some of its rows."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level

NAMED_ROWS = 10
MOST_KINDS = 20  # of each level, so that a file of nothing but faults takes no memory
SKIP = " Set data.skip_invalid to true to leave such rows out."
Outcome = Literal["used", "left out", "refused"]


class TableError(TrialError):
    """`column` is set when the fault is a missing column."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


class Invalid(ValueError):
    """One row cannot be used. The text is a sentence about "this row", without its full stop."""


BadRow = Callable[[int, str], None]  # is given the line of a row that cannot be parsed, and why


def refusing(path: str) -> BadRow:
    def refuse(line: int, text: str) -> None:
        raise TableError(f"{path}:{line}: {text}.")

    return refuse


class Place(NamedTuple):
    file: str
    line: int  # or the row's number, where a format has no lines

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Faults:
    """Tells of each kind of fault once, with its first rows. With `skip`, an unusable row is only a warning."""

    def __init__(self, skip: bool = False, advice: str = SKIP) -> None:
        self.skip, self.advice, self.skipped = skip, advice, 0
        self._places: dict[tuple[Outcome, str], list[Place]] = {}
        self._counts = Counter[tuple[Outcome, str]]()
        self._kinds = Counter[Outcome]()

    def invalid(self, place: Place, text: object) -> None:
        self.skipped += 1
        self._add("left out" if self.skip else "refused", place, str(text))

    def leave_out(self, place: Place, text: str) -> None:
        """For a row that the data itself says not to learn."""
        self.skipped += 1
        self._add("left out", place, text)

    def warn(self, place: Place, text: str) -> None:
        self._add("used", place, text)

    def _add(self, outcome: Outcome, place: Place, text: str) -> None:
        if (outcome, text) not in self._places:
            self._kinds[outcome] += 1
            text = text if self._kinds[outcome] <= MOST_KINDS else "this row has yet another fault"
        places = self._places.setdefault((outcome, text), [])
        if place not in places[-1:]:
            self._counts[outcome, text] += 1
            places[NAMED_ROWS:] = []
            places.append(place)

    def findings(self, key: str) -> list[Finding]:
        found = []
        for (outcome, text), places in self._places.items():
            first, *others = sorted(places[:NAMED_ROWS])
            count = self._counts[outcome, text]
            named = ", ".join(str(x.line if x.file == first.file else x) for x in others)
            rest = f" and {count - NAMED_ROWS:,} more" * (count > NAMED_ROWS)
            left_out = f" {count:,} {'row is' if count == 1 else 'rows are'} left out."
            ending = {"used": "", "left out": left_out, "refused": self.advice}[outcome]
            message = f"{first}: {text}." + f" Likewise at {named}{rest}." * bool(others) + ending
            found.append(Finding(key, message, Level.ERROR if outcome == "refused" else Level.WARNING))
        return found

    def settle(self) -> list[str]:
        """Raises the errors, or gives the warnings."""
        return settle(self.findings(""))


def settle(findings: list[Finding]) -> list[str]:
    if errors := [finding.message for finding in findings if finding.level is Level.ERROR]:
        raise TableError("\n".join(errors))
    return [finding.message for finding in findings]
