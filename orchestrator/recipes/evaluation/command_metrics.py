"""Gathers the printed lines and the taps' events of an evaluation's command into one value for each metric."""

from collections.abc import Callable
from typing import TypeVar

from orchestrator.core.errors import TrialError
from orchestrator.core.evaluation import EvaluationTask, Measurements
from orchestrator.core.formatting import format_table
from orchestrator.core.metric_names import COUNTERS
from orchestrator.core.series import SeriesChoice
from orchestrator.recipes.capture.metric_names import MetricNames
from orchestrator.recipes.capture.readings import LOOSE, OUTPUT, PLAIN, Label, Reading, layout_of
from orchestrator.recipes.capture.selection import Selection
from orchestrator.recipes.capture.summary import Value
from orchestrator.recipes.capture.taps.events import Event
from orchestrator.recipes.capture.trust import Trust
from orchestrator.recipes.evaluation.noise import SettingsDump, is_incidental_number
from orchestrator.recipes.evaluation.result_tables import ResultTables
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.output import OutputReader

Key = TypeVar("Key")

MAX_PRINTED_METRICS = 100  # of those that nothing asks for. The latest are kept, since results come last
TABLE_LABEL = Label(source=OUTPUT, words=("table",))
STANDARD_ERRORS_IN_INTERVAL = 1.96  # at 95%, to either side


class CommandMetrics:
    """Reads one command. Each metric's last value counts, and a required one's is that of its evident series."""

    def __init__(
        self, evaluation: EvaluationTask, patterns: list[str], vocabulary: Vocabulary, redact: Callable[[str], str]
    ) -> None:
        required = evaluation.required
        trust = Trust(None)
        self._evaluation = evaluation
        self._redact = redact
        self._names = MetricNames(required, trust.sources, redact)
        self._selections = {metric: Selection(metric, "", trust, "last", known={}) for metric in required}
        # For each required metric, the last value of each series by its index. The latest to have come is last.
        self._last_values: dict[str, dict[int, float]] = {metric: {} for metric in required}
        self._first_rank_output = OutputReader(required, patterns, vocabulary, redact, rank=0)
        self._other_ranks_output = OutputReader(required, patterns, vocabulary, redact, rank=1)
        self._tables = ResultTables()
        self._settings_dump = SettingsDump()
        self._printed: dict[str, float] = {}  # found among the printed lines, without a pattern
        self._stated: dict[str, float] = {}  # matched by a pattern, or given to a library

    def read_line(self, line: str, is_stderr: bool, is_first_rank: bool = True) -> None:
        """Take in a line that the command has printed."""
        if not is_first_rank:
            for reading in self._other_ranks_output.read(line, is_stderr):
                self._add(reading)
            return
        is_table_row = not is_stderr and self._tables.read(line)
        only_stated = self._settings_dump.holds(line) or is_table_row
        for reading in self._first_rank_output.read(line, is_stderr):
            self._add(reading, is_stderr=is_stderr, only_stated=only_stated, is_table_row=is_table_row)

    def read_event(self, event: Event) -> None:
        """Take in an event from the command's taps. Only metrics matter."""
        if event["kind"] == "metrics":
            self._add(Reading.from_event(event))

    def _add(
        self, reading: Reading, *, is_stderr: bool = False, only_stated: bool = False, is_table_row: bool = False
    ) -> None:
        """Add a reading's numbers. With `only_stated`, those that nothing asks for need a pattern to count."""
        routes = self._names.routes(reading.layout)
        for index, field in routes.objectives:
            if is_table_row and _is_found_by_guess(field.label):  # the table itself gives it, under its whole name
                continue
            value = Value(reading.numbers[index], reading.texts[index] if reading.texts else "")
            series = self._selections[field.name].table.add(field, value, reading)
            if series:
                _put_last(self._last_values[field.name], series.index, value.number)
        for name, index in routes.others:
            field = reading.layout.fields[index]
            if name.lower() in COUNTERS:
                continue
            if not _is_found_by_guess(field.label):
                self._stated[name] = reading.numbers[index]
            elif not only_stated and not is_incidental_number(field.name, reading.line, is_stderr):
                _put_last(self._printed, name, reading.numbers[index])
                if len(self._printed) > MAX_PRINTED_METRICS:
                    del self._printed[next(iter(self._printed))]

    def finish(self, seconds: float) -> Measurements:
        """Return the metrics of a command that has ended well after so many seconds.

        Raises TrialError if it is not evident which series of a required metric counts.
        """
        for reading in (*self._first_rank_output.finish(), *self._other_ranks_output.finish()):
            self._add(reading)
        results = self._tables.results()
        for name in results.keys() & self._selections.keys():
            result = results[name]
            layout = layout_of((name,), TABLE_LABEL)
            self._add(Reading(layout, numbers=[result.value], line=result.line, texts=(result.text,)))

        metrics = self._printed | self._stated | {name: result.value for name, result in results.items()}
        for metric, selection in self._selections.items():
            if selection.table.series:
                metrics[metric] = self._value_that_counts(selection)
            elif metric == "seconds":
                metrics[metric] = seconds
        intervals = {}
        for name, result in results.items():
            if result.standard_error is not None and metrics[name] == result.value:
                margin = STANDARD_ERRORS_IN_INTERVAL * result.standard_error
                intervals[name] = (result.value - margin, result.value + margin)
        return Measurements(metrics=metrics, intervals=intervals, sample="its examples" if intervals else "")

    def _value_that_counts(self, selection: Selection) -> float:
        """Return the last value of a required metric's evident series, or raise TrialError if it has none."""
        _, choice = selection.settle()
        evident = choice.evident
        if evident is None:
            raise TrialError(self._describe_unclear(selection.objective, selection.described(choice)))
        if evident.single_value is not None:
            return evident.single_value
        members = {series.index for series in evident.members}
        last_values = self._last_values[selection.objective]
        return next(last_values[index] for index in reversed(last_values) if index in members)

    def _describe_unclear(self, metric: str, choice: SeriesChoice) -> str:
        """Return the error for a required metric with several series, which shows them all."""
        name = self._evaluation.name
        rows = [
            [row["name"], f"{row['count']:,}", row["last"], row["reason"], self._redact(row["sample"])]
            for row in choice["series"]
        ]
        table = format_table(["series", "values", "last", "remark", "first line"], rows)
        indented = "\n".join(f"  {line}" for line in table.splitlines())
        return (
            f"It is not evident which series of {metric} is the result of evaluate.{name}.\n{indented}\n"
            f"Give each a name of its own, or match the line that counts in evaluate.{name}.metrics.patterns."
        )


def _is_found_by_guess(label: Label) -> bool:
    """Tell whether a value was only found among printed text, and neither matched by a pattern nor logged."""
    return label.source == OUTPUT and label.shape in (PLAIN, LOOSE)


def _put_last(values: dict[Key, float], key: Key, value: float) -> None:
    """Set a value, and move its key to the end."""
    values.pop(key, None)
    values[key] = value
