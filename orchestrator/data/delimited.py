"""CSV and its kin, with the title lines, delimiters and quotes that people's programs leave."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.data.cells import fold
from orchestrator.data.faults import BadRow, TableError, refusing
from orchestrator.data.streams import open_text, suffix

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # lines


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]


def find_header(path: str, wanted: Sequence[str], whole: bool) -> Header:
    """The line and the delimiter that give most of the wanted names, and then most columns."""
    with open_text(path, whole) as file:
        lines = [file.readline(100_000) for _ in range(HEADER_WITHIN)]
    folded = set(map(fold, wanted))
    delimiters = "\t" + DELIMITERS if suffix(path) != ".csv" else DELIMITERS
    candidates = [
        Header(number, mark, [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))])
        for number, line in enumerate(lines, start=1)
        if line.strip() and not line.lower().startswith("sep=")
        for mark in delimiters
    ]
    if not candidates:
        return Header(0, ",", [])
    best = max(candidates, key=lambda x: (len(folded & set(map(fold, x.cells))), -x.line, len(x.cells)))
    if folded.isdisjoint(map(fold, best.cells)):
        return next((item for item in candidates if sum(map(bool, item.cells)) > 1), best)
    return best


def _records(path: str, header: Header, quoting: int, bad: BadRow) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        spaced = f"{header.delimiter} " in next(itertools.islice(file, header.line - 1, None))
        options: dict[str, Any] = {"delimiter": header.delimiter, "quoting": quoting, "skipinitialspace": spaced}
        reader = csv.reader(file, strict=True, **options)
        width = max(at for at, cell in enumerate(header.cells, start=1) if cell)
        line = header.line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header.cells:
                    if any(cell.strip() for cell in cells[max(width, len(header.cells)) :]):
                        advice = f"Put quotes around text that holds {header.delimiter!r}"
                        bad(line, f"this row has {len(cells)} cells, but the header has {len(header.cells)}. {advice}")
                    else:
                        yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            advice = 'Quotes within text are written "", not \\". In Spark, set the option escape to a quote'
            raise TableError(f"{path}:{line}: a quote in this row is not closed ({error}). {advice}.") from None


def _quoting(path: str, header: Header) -> int:
    """Tab-separated files such as GLUE's treat quotes as text. They show it by a quote that no writer would leave."""
    if header.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    stray = False
    with contextlib.suppress(TableError):
        for _, cells in _records(path, header, csv.QUOTE_NONE, refusing(path)):
            if len(cells) != len(header.cells):
                break
            for cell in cells:
                enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
                stray |= '"' in (cell[1:-1].replace('""', "") if enclosed else cell)
        else:
            return csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL
    return csv.QUOTE_MINIMAL


def records(path: str, wanted: Sequence[str], bad: BadRow) -> Iterator[tuple[int, list[str]]]:
    header = find_header(path, wanted, whole=True)
    return _records(path, header, _quoting(path, header), bad)
