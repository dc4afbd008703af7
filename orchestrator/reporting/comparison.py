"""Shows what differs between sweeps, and their winners side by side, for `sweep compare`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from orchestrator.core.formatting import format_table, format_usage
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json, flatten, format_param, format_value, is_number, is_within, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.reporting import documents, findings, score_text, summary

Value = TypeVar("Value")

IGNORED_KEYS = ("name", "store", "tracking")  # they change no result
MAX_METRICS = 8  # beside the score
MAX_VALUE_LENGTH = 1000  # characters, before the middle of a value is cut out
CELL_WIDTH = 60


class Comparison:
    """The differences between several sweeps. Each list that it holds has one entry for each sweep.

    Attributes:
        names: The sweeps' names, or their addresses where the names are the same.
        spec_differences: The values of each key in which the specs differ.
        winner_differences: The values of each key in which the winners differ.
    """

    def __init__(self, outcomes: Sequence[SweepOutcome]) -> None:
        self.outcomes = outcomes
        name_counts = Counter(outcome.name for outcome in outcomes)
        self.names = [outcome.name if name_counts[outcome.name] == 1 else outcome.store.address for outcome in outcomes]
        self._winners = [outcome.ranking.best for outcome in outcomes]
        self.spec_differences = _differences([_written_keys(outcome) for outcome in outcomes])
        self.winner_differences = self._compare_winners()
        self.warnings = [*self._comparability_warnings(), *self._warnings_of_each_sweep()]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `sweep compare --json` prints."""
        document = {
            "sweeps": [_sweep_document(outcome) for outcome in self.outcomes],
            "spec": self.spec_differences,
            "winners": self.winner_differences,
            "warnings": self.warnings,
        }
        return dict(json_safe(document))

    def text(self) -> str:
        """Return the tables and the warnings that `sweep compare` prints."""
        return summary.join_paragraphs(
            [
                self._differences_table("The specs differ in", self.spec_differences),
                self._differences_table("The winners differ in", self.winner_differences),
                format_table(["", *self.names], [*self._overview_rows(), *self._metric_rows()]),
                summary.warning_lines(self.warnings),
            ]
        )

    def _compare_winners(self) -> dict[str, list[Any]]:
        """Return each winner's value for every key in which the winners differ.

        Whole configurations are compared within one recipe. Different recipes have different keys, so then only the
        values of the axes are compared.
        """
        recipes = {outcome.spec.get("recipe") for outcome in self.outcomes}
        if len(recipes) > 1:
            return _differences([winner.trial.params if winner else None for winner in self._winners])
        return _differences([_configured_keys(winner.trial) if winner else None for winner in self._winners])

    def _comparability_warnings(self) -> Iterator[str]:
        """Warn where a gap between the winners' scores may come from their objectives, inputs or devices."""
        objective_texts = {
            exact_json([objective.model_dump(exclude={"target"}) for objective in outcome.objectives])
            for outcome in self.outcomes
        }
        if len(objective_texts) > 1:
            yield "The objectives differ, so the scores cannot be compared."
        inputs = [winner.trial.inputs if winner else None for winner in self._winners]
        for key, content_identities in _differences(inputs).items():
            if len({identity for identity in content_identities if identity}) > 1:
                yield f"The winners' {key} differs in content, so a gap may come from that."
        if len({winner.trial.ran_on for winner in self._winners if winner}) > 1:
            yield "The winners ran on different devices or precisions."

    def _warnings_of_each_sweep(self) -> Iterator[str]:
        for name, outcome, winner in zip(self.names, self.outcomes, self._winners, strict=True):
            if outcome.trials_to_finish:
                yield f"{name} has unfinished trials, so its winner may change."
            if winner and winner.trial.changes:
                yield f"{name}: the winner's values changed in mid-run, and those shown are its first."
            for warning in ranking_warnings(outcome):
                yield f"{name}: {warning}"

    def _overview_rows(self) -> list[list[str]]:
        computes = [documents.compute_totals(outcome) for outcome in self.outcomes]
        return [
            ["trials", *(findings.tally(outcome) for outcome in self.outcomes)],
            ["compute", *(format_usage(compute["device_hours"], compute["cost"]) for compute in computes)],
            ["winner", *(outcome.best or "none" for outcome in self.outcomes)],
            ["score", *(score_text.best_score_text(outcome) for outcome in self.outcomes)],
        ]

    def _metric_rows(self) -> list[list[str]]:
        """Return a row for each metric in which the winners' scoring reports differ."""
        reports = [winner.report if winner else None for winner in self._winners]
        differences = _differences([report.metrics if report else None for report in reports])
        objective_metrics = {metric for outcome in self.outcomes for metric in outcome.metrics}
        if len(objective_metrics) == 1:  # the row "score" shows it already
            differences.pop(objective_metrics.pop(), None)
        rows = []
        for metric, values in list(differences.items())[:MAX_METRICS]:
            rows.append([metric, *(format_value(value) if is_number(value) else "-" for value in values)])
        return rows

    def _differences_table(self, title: str, differences: dict[str, list[Any]]) -> str:
        if not differences:
            return f"{title} nothing."
        rows = [[key, *(_value_cell(key, value) for value in values)] for key, values in differences.items()]
        return format_table([title, *self.names], rows)


def _differences(mappings: Sequence[Mapping[str, Value] | None]) -> dict[str, list[Value | None]]:
    """Return each mapping's value for every key in which they differ, with None where a mapping lacks the key.

    None in place of a mapping stands for a sweep without a winner, and makes no key differ.
    """
    present = [mapping for mapping in mappings if mapping is not None]
    differences = {}
    for key in dict.fromkeys(key for mapping in present for key in mapping):
        if len({exact_json(mapping.get(key)) for mapping in present}) > 1:
            differences[key] = [mapping.get(key) if mapping else None for mapping in mappings]
    return differences


def _written_keys(outcome: SweepOutcome) -> dict[str, Any]:
    """Return a sweep's spec by dotted key. Each axis stays whole, under `space.KEY`."""
    without_space = flatten({**outcome.spec, "space": None})
    keys = {key: value for key, value in without_space.items() if not is_within(key, IGNORED_KEYS)}
    axes = {f"space.{key}": axis for key, axis in outcome.spec.get("space", {}).items()}
    return keys | axes


def _configured_keys(trial: TrialRecord) -> dict[str, Any]:
    """Return a trial's configuration and its axes by dotted key, without empty lists and mappings."""
    values = flatten(trial.config) | trial.params
    return {key: value for key, value in values.items() if value not in ({}, [])}


def _sweep_document(outcome: SweepOutcome) -> dict[str, object]:
    """Return one sweep's entry under `sweeps` in the JSON."""
    winner = outcome.ranking.best
    return {
        "name": outcome.name,
        "address": outcome.store.address,
        "objective": outcome.metrics,
        "score": score_text.best_score(outcome),
        "best": documents.trial_row(outcome, winner) if winner else None,
        "trials": findings.state_counts(outcome),
        "compute": documents.compute_totals(outcome),
    }


def _value_cell(key: str, value: object) -> str:
    """Return a value as text for a table. A long one keeps mostly its end, since paths differ there."""
    if value is None:
        return "-"
    text = format_param(key, value, MAX_VALUE_LENGTH)
    if len(text) <= CELL_WIDTH:
        return text
    start_length = CELL_WIDTH // 3
    end_length = CELL_WIDTH - start_length
    return f"{text[:start_length]}…{text[-end_length:]}"
