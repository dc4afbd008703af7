"""Reads CSV and TSV files, with the title lines, delimiters and quotes that people's programs leave."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.data.cells import fold
from orchestrator.data.faults import BadRow, TableError, refusing
from orchestrator.data.streams import open_text, suffix

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 30
MAX_HEADER_CHARACTERS = 100_000
MAX_CELL_CHARACTERS = 2**31 - 1


@dataclass(frozen=True)
class Header:
    """The line that names the columns. An empty file has one at line 0, without cells."""

    line: int
    delimiter: str
    cells: list[str]


def records(path: str, wanted: Sequence[str], on_bad_row: BadRow) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row below the header, which the `wanted` column names help to find."""
    header = find_header(path, wanted, whole=True)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if _quotes_are_text(path, header) else csv.QUOTE_MINIMAL
    return _read_records(path, header, quoting, on_bad_row)


def find_header(path: str, wanted: Sequence[str], whole: bool) -> Header:
    """Return the header: of the file's first lines, the earliest that has the most of the `wanted` column names.

    Each line is tried with each delimiter, and a tie goes to the delimiter that gives the most cells. If no line has a
    wanted name, the header is the first line with several filled cells, or else the first that is not blank. With
    `whole` false, the encoding is judged by the file's start alone.
    """
    candidates = _header_candidates(path, whole)
    if not candidates:
        return Header(line=0, delimiter=",", cells=[])
    wanted_names = set(map(fold, wanted))

    def count_wanted(header: Header) -> int:
        return len(wanted_names.intersection(map(fold, header.cells)))

    best = max(candidates, key=lambda header: (count_wanted(header), -header.line, len(header.cells)))
    if count_wanted(best):
        return best
    for candidate in candidates:
        filled_cells = [cell for cell in candidate.cells if cell]
        if len(filled_cells) > 1:
            return candidate
    return best


def _header_candidates(path: str, whole: bool) -> list[Header]:
    """Return each of the file's first lines, split by each possible delimiter. The likelier delimiter comes first."""
    with open_text(path, whole) as file:
        lines = [file.readline(MAX_HEADER_CHARACTERS) for _ in range(HEADER_WITHIN_LINES)]
    delimiters = DELIMITERS if suffix(path) == ".csv" else "\t" + DELIMITERS
    candidates: list[Header] = []
    for number, line in enumerate(lines, start=1):
        is_excel_delimiter_hint = line.lower().startswith("sep=")
        if not line.strip() or is_excel_delimiter_hint:
            continue
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(Header(line=number, delimiter=delimiter, cells=[cell.strip() for cell in cells]))
    return candidates


def _read_records(
    path: str, header: Header, quoting: Literal[0, 3], on_bad_row: BadRow
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and the row's cells.

    Empty rows and repeats of the header are skipped. A row with text beyond the header's last column goes to
    `on_bad_row`. Broken quoting raises TableError.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    width = len(header.cells)
    with open_text(path) as file:
        header_text = next(itertools.islice(file, header.line - 1, None))
        space_follows_delimiter = f"{header.delimiter} " in header_text
        reader = csv.reader(
            file, strict=True, delimiter=header.delimiter, quoting=quoting, skipinitialspace=space_follows_delimiter
        )
        line = header.line + 1
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                if any(stripped[width:]):
                    advice = f"Put quotes around text that holds {header.delimiter!r}"
                    on_bad_row(line, f"this row has {len(cells)} cells, but the header has {width}. {advice}")
                elif any(stripped) and stripped != header.cells:
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            advice = 'Quotes within text are written "", not \\". In Spark, set the option escape to a quote'
            raise TableError(f"{path}:{line}: a quote in this row is not closed ({error}). {advice}.") from None


def _quotes_are_text(path: str, header: Header) -> bool:
    """Tell whether a tab-separated file treats quotes as plain text, as GLUE's files do.

    Such a file has the header's number of cells on every line, and a quote that no CSV writer would leave.
    """
    if header.delimiter != "\t":
        return False
    has_stray_quote = False
    try:
        for _, cells in _read_records(path, header, csv.QUOTE_NONE, refusing(path)):
            if len(cells) != len(header.cells):
                return False
            has_stray_quote = has_stray_quote or any(map(_has_stray_quote, cells))
    except TableError:
        return False
    return has_stray_quote


def _has_stray_quote(cell: str) -> bool:
    """Tell whether a raw cell has a quote that neither encloses it nor is doubled inside enclosing quotes."""
    is_enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
    if is_enclosed:
        return '"' in cell[1:-1].replace('""', "")
    return '"' in cell
