"""Small pieces of text for people."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from orchestrator.core.values import show_param


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    total: int  # how many rows there would be without a limit

    @property
    def more(self) -> str:
        return f"… and {self.total - len(self.rows):,} more" if self.total > len(self.rows) else ""


def printable(text: str) -> str:
    """Users' text must not move the cursor or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(line[at]) for line in lines) for at in range(len(header))]
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)] for line in lines
    )
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def values(params: Mapping[str, Any]) -> str:
    return printable(" ".join(f"{key}={show_param(key, value, 50)}" for key, value in params.items()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def rounded(number: float) -> str:
    """To three digits, as sizes are spoken of: 1.3B."""
    number = float(f"{number:.3g}")
    unit, name = next((x for x in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= x[0]), (1, ""))
    return f"{number / unit:g}{name}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if 0.01 <= seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def amounts(device_hours: float, cost: float | None) -> str:
    money = "" if cost is None else f" and a cost of {cost:,.2f}" if cost >= 0.1 else f" and a cost of {cost:.2g}"
    return (f"{device_hours:,.1f}" if device_hours >= 10 else f"{device_hours:.2g}") + f" device hours{money}"


def _without_advice(error: str) -> str:
    """After an objective that never came, the lines that follow are the program's own, and no cause."""
    return found[0] if (found := re.match(r"The \w+ did not report its objective.*", error)) else error.strip()


def _telling_line(error: str) -> str:
    """The last, unless advice follows an exception, as Hydra's does."""
    raised = re.findall(r"^[\w.]+(?:Error|Exception): .*", error, re.MULTILINE)
    return str(raised[-1] if raised else error.rpartition("\n")[2])


def gist(error: str | None) -> str:
    """An error in one line. A script's says little without how it ended, so that is added."""
    first, _, rest = _without_advice(error or "").partition("\n")
    last = _telling_line(rest)
    ending = re.match(r"The script.*? (exited with status .*?)\. Its last lines:$", first)
    return f"{last} (the script {ending[1]})" if ending else last or first


def cause(error: str) -> str:
    """What errors share when they have one cause: their telling line, without its numbers."""
    return re.sub(r"\d+(\.\d+)?(e-?\d+)?", "N", _telling_line(_without_advice(error)))[:300]


def size_text(size: int) -> str:
    if size < 2**20 / 10:
        return f"{size / 2**10:.1f} KiB"
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
