"""Sorts the values of one objective into series.

Values with the same label are of one kind. A kind has several series in three cases:

- Its lines name a part, such as a fold or a class. Each part is a series.
- It starts again, at an earlier epoch or step or in another of a tracker's runs. Each such run is a series.
- It gives several values at one position. The first at each position is a series, the second is another, and so on.
  These are called turns.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from orchestrator.recipes.capture.readings import (
    BAR,
    BRACKETS,
    OTHER_RUN,
    OUTPUT,
    PATTERN,
    RUNNING_MEAN,
    TRAINING_LOOPS,
    UNNAMED,
    Field,
    Label,
    Position,
    Reading,
    lacks_step,
)
from orchestrator.recipes.capture.summary import Summary, Value

MAX_TURNS = 8  # more values at one position are batches, which make one series
MAX_STRIDE_CHANGES = 3  # regular evaluations have only a first stride, the usual one and a last one
REMEMBERED_EPOCHS = 16
MAX_RUNS = 200  # of one kind. Later ones are added to the last
MAX_KINDS = 50  # further kinds of line are not told apart by their words
SHAPES_IN_NAMES = (BAR, BRACKETS, OTHER_RUN, PATTERN, RUNNING_MEAN, UNNAMED)
MAX_TITLE_WORDS = 4


@dataclass(eq=False, slots=True)
class Series:
    """The values of an objective that belong together."""

    index: int  # in the order of their first values
    name: str
    kind: "Kind"
    run: "Run"
    turn: int
    sample: str  # its first line, or "" if it comes from a library
    summary: Summary = field(default_factory=Summary)
    # The earlier series of its source whose last, lowest or highest value it has repeated with each of its own.
    repeats: list["Series"] = field(default_factory=list)

    @property
    def label(self) -> Label:
        """How its values were given."""
        return self.kind.label


@dataclass(eq=False, slots=True)
class Run:
    """One part or one run of a kind, which has a series for each turn."""

    name: str
    part: str  # such as "fold-2", or "" if its lines name none
    turns: list[Series] = field(default_factory=list)
    turn: int = 0  # the index of the latest value's turn
    has_batches: bool = False  # it gave too many values at one position for those to be turns
    position: Position = ()
    has_epoch: bool = False
    heading_epoch: float | None = None
    stride: float = 0.0  # how far its position last advanced, or 0 if it never has
    stride_changes: int = 0
    first_epochs: set[float | None] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Kind:
    """All values with one label."""

    label: Label
    name: str
    runs: list[Run] = field(default_factory=list)
    run_by_key: dict[tuple[str, str], Run] = field(default_factory=dict)  # by the part and the reading's `run`
    latest_by_part: dict[str, Run] = field(default_factory=dict)


class SeriesTable:
    """All series of one objective. Its memory does not grow with their lengths.

    Attributes:
        series: In the order of their first values.
    """

    def __init__(self) -> None:
        self.series: list[Series] = []
        self._kinds: dict[Label, Kind] = {}
        self._names: set[str] = set()
        self._loop_tests: list[Series] = []  # those that a training loop has marked as tests

    def add(self, given: Field, value: Value, reading: Reading) -> Series | None:
        """Add a value to the series that it belongs to, and return that. Return None if it only repeats a value."""
        if self._loop_tests and given.label.source == OUTPUT and self._echoes_a_test(value):
            given = given._replace(label=given.label._replace(phase="test"))
        kind = self._kinds.get(given.label) or self._continued_kind(given, reading) or self._new_kind(given)
        run = kind.run_by_key.get((given.part, reading.run)) or self._find_run(kind, given.part, reading)
        if run.turns:
            advance = _advance(run, reading)
            if advance is not None and advance <= 0 and _is_repeat(run, value, advance):
                return None
            if advance is not None and advance < 0 and _begins_again(run, reading):
                run = self._new_run(kind, given.part, reading)
            elif advance == 0 and _takes_turns(run):
                run.turn += 1
                run.has_batches = run.turn == MAX_TURNS
            else:
                run.turn = 0
                if advance and advance != run.stride:
                    run.stride = advance
                    run.stride_changes += 1
        if len(run.first_epochs) < REMEMBERED_EPOCHS:
            run.first_epochs.add(_epoch_of(reading))
        run.position = reading.position
        run.has_epoch = reading.layout.has_epoch
        run.heading_epoch = reading.heading_epoch

        if run.turn == len(run.turns):
            self._new_series(kind, run, reading.line)
        series = run.turns[run.turn]
        if series.repeats:
            series.repeats = [earlier for earlier in series.repeats if earlier.summary.ends_or_peaks_at(value)]
        series.summary.add(value)
        return series

    def _echoes_a_test(self, value: Value) -> bool:
        """Tell whether a printed value is that of a training loop's test. Such a line looks like any evaluation's."""
        loop_series = (series for series in self.series if series.label.source in TRAINING_LOOPS)
        echoed = [series for series in loop_series if any(map(value.matches, series.summary.latest))]
        return bool(echoed) and all(series in self._loop_tests for series in echoed)

    def _continued_kind(self, given: Field, reading: Reading) -> Kind | None:
        """Return the kind whose next evaluation this line is, although its words differ, or None.

        A program may add words to some of its lines, such as "new best" or another metric. Such a line takes the place
        of the usual one: it comes at a later epoch, or at the usual distance in steps.
        """
        label = given.label
        if label.source != OUTPUT or len(reading.position) != 1:
            return None
        essence = label._replace(role="", words=())
        similar = [kind for kind in self._kinds.values() if kind.label._replace(role="", words=()) == essence]
        with_positions = [kind for kind in similar if kind.runs[-1].position]
        run = with_positions[0].latest_by_part.get(given.part) if len(with_positions) == 1 else None
        if run is None or len(run.turns) != 1:
            return None
        advance = _advance(run, reading) or 0
        is_next = advance > 0 if reading.layout.has_epoch else advance > 0 and run.stride in (0, advance)
        return with_positions[0] if is_next else None

    def _new_kind(self, given: Field) -> Kind:
        if len(self._kinds) >= MAX_KINDS and given.label.source == OUTPUT:
            given = given._replace(label=given.label._replace(words=()), title="other lines")
        if given.label not in self._kinds:
            self._kinds[given.label] = Kind(label=given.label, name=self._unused_name(_kind_name(given)))
        return self._kinds[given.label]

    def _find_run(self, kind: Kind, part: str, reading: Reading) -> Run:
        """Return the run for a new part, heading or tracker's run. Only a part is sure to begin a run of its own."""
        latest = kind.latest_by_part.get(part)
        if latest is None:
            return self._new_run(kind, part, reading)
        advance = _advance(latest, reading)
        has_no_run_yet = not kind.run_by_key  # as after a resume
        if has_no_run_yet or (advance is not None and advance > 0):
            return latest
        return self._new_run(kind, part, reading)

    def _new_run(self, kind: Kind, part: str, reading: Reading) -> Run:
        if len(kind.runs) >= MAX_RUNS:
            kind.runs[-1].turn = 0
            return kind.runs[-1]
        # The first run has the kind's own name, so that a program with one run has the same names in all its trials.
        suffix = part if part and part not in kind.latest_by_part else f"run-{len(kind.runs) + 1}"
        run = Run(name=self._unused_name(f"{kind.name}.{suffix}") if kind.runs else kind.name, part=part)
        kind.runs.append(run)
        kind.run_by_key[part, reading.run] = run
        kind.latest_by_part[part] = run
        return run

    def _new_series(self, kind: Kind, run: Run, line: str) -> Series:
        turn = len(run.turns)
        series = Series(
            index=len(self.series),
            name=f"{run.name}.turn-{turn + 1}" if turn else run.name,
            kind=kind,
            run=run,
            turn=turn,
            sample=line,
        )
        source = kind.label.source
        series.repeats = [other for other in self.series if other.label.source == source and other.kind is not kind]
        run.turns.append(series)
        self.series.append(series)
        if source in TRAINING_LOOPS and kind.label.phase == "test":
            self._loop_tests.append(series)
        return series

    def _unused_name(self, name: str) -> str:
        unused = name
        number = 1
        while unused in self._names:
            number += 1
            unused = f"{name}-{number}"
        self._names.add(unused)
        return unused

    def restore(self, stored: dict[str, Any]) -> None:
        """Take up a series that `as_stored` has described. The program's next value of its kind continues it."""
        source, shape, phase, role, words, is_per_batch, rank = stored["label"]
        label = Label(source, shape, phase, role, tuple(words), is_per_batch, rank)
        if label in self._kinds:
            return
        kind = Kind(label=label, name=self._unused_name(stored["name"]))
        run = Run(name=kind.name, part=stored["part"], has_batches=stored["has_batches"])
        kind.runs.append(run)
        kind.latest_by_part[run.part] = run
        self._kinds[label] = kind
        summary = self._new_series(kind, run, line="").summary
        for number, text in stored["values"]:
            summary.add(Value(float(number), text))
        summary.count = stored["count"]


def as_stored(series: Series) -> dict[str, object]:
    """Return what a checkpoint stores of a series, so that lines after a resume can be compared with it."""
    summary = series.summary
    values = (summary.first, summary.lowest, summary.highest, summary.last)
    return {
        "name": series.kind.name,
        "label": series.label,
        "part": series.run.part,
        "has_batches": series.run.has_batches,
        "count": summary.count,
        "values": [(repr(value.number), value.text) for value in values],
    }


def _advance(run: Run, reading: Reading) -> float | None:
    """Return how far a reading lies past a run's latest value, or None if their positions cannot be compared.

    The result is negative if the program has gone back. An epoch from a heading shows only that much, and that a count
    within the epoch has rightly begun again.
    """
    earlier = run.position
    later = reading.position
    if reading.heading_epoch != run.heading_epoch and not reading.layout.has_epoch:
        if reading.heading_epoch is not None and run.heading_epoch is not None:
            return reading.heading_epoch - run.heading_epoch
    if not later or len(later) != len(earlier) or reading.layout.has_epoch != run.has_epoch:
        return None
    if later == earlier and lacks_step(run.turns[0].label, later):
        return None
    if later[0] != earlier[0]:
        return later[0] - earlier[0]
    return later[-1] - earlier[-1]


def _begins_again(run: Run, reading: Reading) -> bool:
    """Tell whether a reading that goes back begins a new run. An epoch that has not come yet is only out of order."""
    return len(run.first_epochs) == REMEMBERED_EPOCHS or _epoch_of(reading) in run.first_epochs


def _epoch_of(reading: Reading) -> float | None:
    return reading.position[0] if reading.layout.has_epoch else reading.heading_epoch


def _takes_turns(run: Run) -> bool:
    """Tell whether a second value at one position is of another series.

    It is not if the values are batches. Nor if they come at irregular steps, as the ends of episodes do, which may
    coincide.
    """
    label = run.turns[0].label
    if run.has_batches or label.is_per_batch:
        return False
    is_irregular = run.stride_changes > MAX_STRIDE_CHANGES and len(run.turns) == 1
    return run.has_epoch or label.source in TRAINING_LOOPS or not is_irregular


def _is_repeat(run: Run, value: Value, advance: float) -> bool:
    """Tell whether a value that does not advance repeats one of the run, as an evaluation of saved weights does."""
    if not _takes_turns(run):
        return False
    if advance == 0 and run.turn:
        return value.matches(run.turns[run.turn].summary.last)
    return run.turns[0].summary.ends_or_peaks_at(value)


def _kind_name(given: Field) -> str:
    """Return a name such as `val-loss` or `tensorboard-train`, which needs no quotes in YAML or in a shell."""
    label = given.label
    words = re.findall(r"\w+", given.title.lower().replace("@", ""))[-MAX_TITLE_WORDS:]
    if label.source != OUTPUT:
        words = [label.source, *label.words]
    if label.phase and not any(word.startswith(label.phase) for word in words):
        words.append(label.phase)
    if label.shape in SHAPES_IN_NAMES:
        words.append(label.shape)
    if label.rank:
        words.append(f"rank-{label.rank}")
    return "-".join(words) or OUTPUT
