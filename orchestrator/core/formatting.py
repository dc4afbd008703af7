"""Formats numbers, params and tables as plain text for people."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from orchestrator.core.values import format_param

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
MAGNITUDES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))


@dataclass
class Table:
    """The first rows of a table, ready to be shown as text or as HTML."""

    title: str
    header: list[str]
    rows: list[list[str]]
    total: int  # how many rows there would be without a limit

    @property
    def more(self) -> str:
        """A line that says how many rows are left out, or an empty text if none is."""
        left_out = self.total - len(self.rows)
        return f"… and {left_out:,} more" if left_out > 0 else ""


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot move the cursor or break a row."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), text)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return the header and the rows as lines with aligned columns."""
    all_rows = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(row[column]) for row in all_rows) for column in range(len(header))]
    lines = []
    for row in all_rows:
        cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_params(params: Mapping[str, object]) -> str:
    """Return a trial's params on one line, such as `depth=2 lr=0.01`."""
    pairs = [f"{key}={format_param(key, value, limit=50)}" for key, value in params.items()]
    return printable(" ".join(pairs))


def format_count(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 trial` or `1,200 trials`."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def format_magnitude(number: float) -> str:
    """Return a number to three digits, as model sizes are spoken of, such as `1.3B`."""
    rounded = float(f"{number:.3g}")
    for unit, letter in MAGNITUDES:
        if rounded >= unit:
            return f"{rounded / unit:g}{letter}"
    return f"{rounded:g}"


def format_duration(seconds: float) -> str:
    """Return a time in seconds, minutes or hours, whichever reads best."""
    if 0.01 <= seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_usage(device_hours: float, cost: float | None) -> str:
    """Return device hours as text, with their cost if that is known."""
    hours = f"{device_hours:,.1f}" if device_hours >= 10 else f"{device_hours:.2g}"
    if cost is None:
        return f"{hours} device hours"
    money = f"{cost:,.2f}" if cost >= 0.1 else f"{cost:.2g}"
    return f"{hours} device hours and a cost of {money}"


def format_bytes(size: int) -> str:
    """Return a size in KiB, MiB or GiB, whichever reads best."""
    if size < 2**20 / 10:
        return f"{size / 2**10:.1f} KiB"
    if size < 2**30:
        return f"{size / 2**20:,.1f} MiB"
    return f"{size / 2**30:,.2f} GiB"
