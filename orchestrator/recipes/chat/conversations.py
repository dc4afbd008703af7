"""Reads a table as trees of rows, and collects every fault in it. Nothing here imports torch."""

import contextlib
import functools
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy

from orchestrator.core.findings import Finding, Level
from orchestrator.data import copies
from orchestrator.data.cells import display_text, fold, is_blank
from orchestrator.data.faults import SKIP_ADVICE, TEST_ADVICE, Faults, Invalid, Place, TableError
from orchestrator.data.row_marks import BAD_ANSWER, SPLIT, RowMarks
from orchestrator.data.tables import Cells, Table
from orchestrator.recipes.chat import advice, layouts, trees
from orchestrator.recipes.chat.columns import ColumnSelection, wanted_columns
from orchestrator.recipes.chat.overlap import TurnDigests, turn_digest
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import Record, Turn

RecordHandler = Callable[[Record], object]


@dataclass
class Reading:
    """What reading one split's table found. It holds a few numbers for each row, and no text.

    Attributes:
        name: The table's name, for messages.
        parents: For each row, the number of its parent's row, or `trees.NO_PARENT`.
        usable: For each row, whether it and all its ancestors can be used.
        turn_digests: The digests by which copies are found, once the rows have been read.
        columns: The table's columns, without those whose name is empty or occurs twice.
        skipped: The number of rows that were left out.
    """

    name: str
    split: str
    parents: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, int))
    usable: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, bool))
    turn_digests: TurnDigests = field(init=False)
    columns: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skipped: int = 0

    @property
    def has_failed(self) -> bool:
        """Whether any finding is an error."""
        return any(finding.level is Level.ERROR for finding in self.findings)

    def add_finding(self, message: str, level: Level = Level.ERROR) -> None:
        """Add a finding about the key that names this split's table."""
        self.findings.append(Finding(key=f"data.{self.split}", message=message, level=level))


def read(
    table: Table, data: Data, split: str, on_record: RecordHandler | None = None, has_folds: bool = False
) -> Reading:
    """Check every row of a split's table, and link the rows into trees. Faults become findings, and are not raised.

    `on_record` is given every row in order. An unusable row has no turns. With `has_folds`, any row may be scored.
    """
    reading = Reading(name=table.name, split=split)
    faults = Faults(data.skip_invalid, TEST_ADVICE if split == "test" else SKIP_ADVICE)
    may_be_scored = split != "train" or not data.validation or has_folds
    try:
        header = table.columns([column.name for column in wanted_columns(data, split)])
        reading.columns = [name for name, count in Counter(header).items() if name and count == 1]
        selection = ColumnSelection(table.name, header, data, split)
        reading.findings += selection.findings
        if not reading.has_failed:
            _read_rows(table, data, selection, reading, faults, on_record, may_be_scored)
    except TableError as error:
        reading.add_finding(str(error))
    reading.findings = [*faults.findings(f"data.{split}"), *reading.findings]
    reading.skipped = faults.skipped
    if not reading.usable.any() and not reading.has_failed:
        reasons = [finding.message for finding in reading.findings]
        headline = f"{table.name} has no usable rows." if reasons else f"{table.name} has no rows."
        reading.add_finding("\n".join([headline, *reasons]))
    return reading


def _read_rows(
    table: Table,
    data: Data,
    selection: ColumnSelection,
    reading: Reading,
    faults: Faults,
    on_record: RecordHandler | None,
    may_be_scored: bool,
) -> None:
    """Go through the rows, fill in the reading's `parents` and `usable`, and warn of columns that go unused."""
    used_columns = [*selection.required, *selection.optional]
    other_columns = [name for name in reading.columns if name not in used_columns]
    settled = set(map(fold, [*used_columns, *data.ignore_columns]))
    unsettled_columns = [name for name in other_columns if fold(name) not in settled]
    marks = RowMarks(unsettled_columns if reading.split == "train" else [], [SPLIT, BAD_ANSWER])
    # These unused columns look as if training should use them. They get a warning if any row fills them.
    suspect_columns = list(filter(advice.may_affect_training, unsettled_columns))
    filled_suspects: list[str] = []
    parent_column = data.parent_id if data.parent_id in used_columns else None
    shown_columns = reading.columns if may_be_scored else []  # in the table of predictions
    turn_digests = array(copies.DIGEST_TYPE)
    turn_starts = array("q", [0])  # for each row, and then for the end
    with contextlib.closing(trees.ParentLinks(data, faults)) as links:
        for place, cells in table.rows(selection.required, [*selection.optional, *other_columns], faults):
            for name in suspect_columns:
                if name not in filled_suspects and not is_blank(cells.get(name)):
                    filled_suspects.append(name)
            marks.see(place, cells)
            used_cells = {name: cells.get(name) for name in used_columns}
            turns = _usable_turns(used_cells, place, data, faults)
            turn_digests.extend(map(turn_digest, turns))
            turn_starts.append(len(turn_digests))
            if on_record:
                shown_cells = {name: display_text(cells.get(name)) for name in shown_columns}
                on_record(Record(place=place, turns=turns, cells=shown_cells))
            if parent_column:
                links.add(place, used_cells[data.id], used_cells[parent_column])
        unusable = numpy.diff(turn_starts) == 0
        if len(unusable) and parent_column:
            forest = links.resolve(unusable)
        else:
            forest = trees.Forest(parents=numpy.full(len(unusable), trees.NO_PARENT), unusable=unusable)
    reading.parents = forest.parents
    reading.usable = ~forest.unusable
    reading.turn_digests = TurnDigests(numpy.asarray(turn_digests), numpy.asarray(turn_starts), forest.parents)
    if forest.error:
        reading.add_finding(forest.error)
    reading.findings += [Finding(key="data.ignore_columns", message=text) for text in marks.refusals()]
    if filled_suspects and not reading.has_failed:
        listed = ", ".join(map(advice.describe_unused, filled_suspects))
        reading.add_finding(f"{table.name} has columns that training does not use: {listed}.", Level.WARNING)


def _usable_turns(cells: Cells, place: Place, data: Data, faults: Faults) -> list[Turn]:
    """Return the row's turns. If it has nothing to learn or cannot be used, record why and return an empty list."""
    try:
        turns = layouts.turns_of(cells, data, functools.partial(faults.warn, place))
    except Invalid as error:
        faults.invalid(place, error)
        return []
    if data.mask_prompt:  # otherwise the prompts are learned too, so even a turn whose answer has weight 0 is of use
        turns = layouts.up_to_last_learned(turns)
        if not turns:
            faults.leave_out(place, "this row gives every answer the weight 0")
    return turns
