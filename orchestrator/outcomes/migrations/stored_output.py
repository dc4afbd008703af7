"""Reads a script's stored output again, and tells whether that gives another score than the trial's reports do."""

from typing import NamedTuple

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.capture.candidates import Candidate, further_candidates
from orchestrator.recipes.capture.choice import choose
from orchestrator.recipes.capture.series import SeriesTable
from orchestrator.recipes.capture.summary import Value
from orchestrator.recipes.capture.trust import Trust
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.output import OutputReader
from orchestrator.recipes.script.output_pipes import as_displayed


class PrintedSeries(NamedTuple):
    """What a trial's output gives for one objective. Numbers are kept as their reprs, by which NaN equals NaN."""

    contenders: list[Candidate]  # the one series that counts, or those among which that is not evident
    values: list[tuple[int, str]]  # each with the index of its series

    def values_of(self, candidate: Candidate) -> list[str]:
        """Return the reports that a candidate would give."""
        if candidate.single_value is not None:
            return [repr(candidate.single_value)]
        members = {series.index for series in candidate.members}
        return [text for index, text in self.values if index in members]

    def values_of_kind(self, candidate: Candidate) -> set[str]:
        """Return the values of a candidate and of the other runs of its kind. A resumed script begins a new run."""
        runs = (other for other in self.contenders if other.kind is candidate.kind and not other.members[0].turn)
        return {text for run in runs for text in self.values_of(run)}


def read_output(output: str, objective: Objective, record: TrialRecord, stored: list[str]) -> PrintedSeries:
    """Return the series that today's reader finds for an objective in a trial's stored output.

    A log does not say which lines were standard error, where an indented line is source code that a warning quotes. So
    an indented line counts only if its value is among the `stored` ones.
    """
    reader = OutputReader((objective.metric,), patterns=[], vocabulary=Vocabulary.of(record.params))
    table = SeriesTable()
    values: list[tuple[int, str]] = []
    reported = set(stored)
    for line in [*output.split("\n"), None]:
        for reading in reader.finish() if line is None else reader.read(as_displayed(line), is_stderr=False):
            for field, number, text in zip(reading.layout.fields, reading.numbers, reading.texts, strict=False):
                may_be_code = reading.line.startswith(("  ", "\t")) and repr(number) not in reported
                if field.name == objective.metric and not may_be_code:
                    series = table.add(field, Value(number, text), reading)
                    values.append((series.index if series else -1, repr(number)))
    choice = choose(table, objective.metric, Trust(chosen_sources=None), has_ended=True)
    offered = [*choice.candidates, *further_candidates(choice.candidates, "min" if objective.minimize else "max")]
    picked = [candidate for candidate in offered if candidate.name == objective.series]
    return PrintedSeries(contenders=picked or choice.contenders, values=values)


def has_another_score(record: TrialRecord, objective: Objective, printed: PrintedSeries, stored: list[str]) -> bool:
    """Tell whether a trial's `stored` values differ from the series that counts, so that its score does too."""
    if record.state == "completed" and record.starts == 1:
        if len(printed.contenders) != 1:
            return True
        return _score(printed.values_of(printed.contenders[0]), objective) != _score(stored, objective)
    # A trial that was stopped has printed more than it reported, and one that was resumed has printed some lines twice.
    if record.state == "pruned" and all(candidate.phase == "train" for candidate in printed.contenders):
        return True  # it was pruned before its first evaluation
    return not any(printed.values_of_kind(candidate).issuperset(stored) for candidate in printed.contenders)


def _score(values: list[str], objective: Objective) -> object:
    """Return what decides the score that these values give."""
    if objective.smooth > 1:
        return values
    if objective.at == "last":
        return values[-1]
    return repr(min((float(text) for text in values), key=lambda number: objective.sign * number))
