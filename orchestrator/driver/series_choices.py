"""Keeps all trials of a program on the same series of an objective, and ends a sweep whose series is not evident.

Each trial chooses among its own series (see `core.series`). But a trial that was stopped early, or that never
evaluated, has not shown all that the program prints. So what whole trials have shown is applied to the others.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.core.encoding import decode_metrics
from orchestrator.core.records import Attribution, Metrics, Report, Retraction, SeriesRead
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.series import (
    REPEAT,
    SERIES_FILE,
    WORSE_PHASE,
    SeriesChoice,
    row_of,
    series_error,
    series_refusal,
    wanted_series,
)
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.checkpoint_removal import CheckpointRemover
from orchestrator.driver.program_profiles import ProgramId
from orchestrator.store.journal import Journal


@dataclass
class _Known:
    """What whole trials of one program have shown of one objective."""

    counted: str = ""
    passed_over: dict[str, str] = field(default_factory=dict)  # why each series is not used, by its name
    ends_with_mean: bool | None = None  # one trial that does not shows that others do so by chance


class KnownSeries:
    """The series that each program's trials are scored by."""

    def __init__(self, journal: Journal, objectives: Sequence[Objective]) -> None:
        self._journal = journal
        self._objectives = objectives
        self._known: dict[ProgramId, dict[str, _Known]] = defaultdict(lambda: defaultdict(_Known))

    def profile_of(self, record: TrialRecord) -> dict[str, Any]:
        """Return what a trial is told of its program's series, by objective."""
        known = self._known.get(_program_id(record), {})
        return {metric: asdict(item) for metric, item in known.items()}

    def recall(self, records: Iterable[TrialRecord]) -> None:
        """Take in what stored trials have shown."""
        for record in records:
            self._learn(record)

    def take_in(self, record: TrialRecord, others: Iterable[TrialRecord]) -> list[TrialRecord]:
        """Compare a trial that has just ended with the others of its program. Return those that lose their scores."""
        outranked = [record] if self._take_score_if_outranked(record) else []
        if not outranked and self._learn(record):
            outranked += [other for other in others if self._take_score_if_outranked(other)]
        return outranked

    def _learn(self, record: TrialRecord) -> bool:
        """Note how a whole trial was read. Return whether it has set a series aside that no trial had before."""
        is_news = False
        for objective in self._objectives:
            choice = record.series.get(objective.metric)
            if not choice or not choice["has_ended"] or series_error(objective.metric, choice, objective.series):
                continue
            known = self._known[_program_id(record)][objective.metric]
            known.counted = choice["counted"]
            if known.ends_with_mean is not False:
                known.ends_with_mean = choice.get("ends_with_mean", known.ends_with_mean)
            for row in choice["series"]:
                if row["reason"] and known.passed_over.get(row["name"], REPEAT) == REPEAT:
                    is_news |= row["reason"] != REPEAT
                    known.passed_over[row["name"]] = row["reason"]
            known.passed_over.pop(known.counted, None)
        return is_news

    def _take_score_if_outranked(self, record: TrialRecord) -> bool:
        """Record that a trial lacks the series that counts, if it was read from one that whole trials have set aside.

        A trial that ran to its end has applied the rules itself, so it is outranked only by a better phase.
        """
        if not record.series or record.state not in ("completed", "pruned", "cancelled"):
            return False
        for objective in self._objectives:
            choice = record.series.get(objective.metric)
            if not choice or objective.series:
                continue
            known = self._known[_program_id(record)][objective.metric]
            reason = known.passed_over.get(choice["counted"], REPEAT)
            if reason == WORSE_PHASE or (reason != REPEAT and not choice["has_ended"]):
                amended: SeriesChoice = {**choice, "evident": known.counted}
                self._journal.emit(SeriesRead(id=record.id, choices=record.series | {objective.metric: amended}))
                return True
        return False


def reason_to_stop(
    records: Iterable[TrialRecord], all_records: Callable[[], Iterable[TrialRecord]], objectives: Sequence[Objective]
) -> str | None:
    """Return why a sweep cannot go on after these trials: no series is evident, or none has the name that is picked."""
    for record in records:
        for objective in objectives:
            choice = record.series.get(objective.metric)
            if not choice or not choice["has_ended"] or record.ledger_status.state != "completed":
                continue
            wanted = wanted_series(choice, objective.series)
            is_unknown = bool(objective.series) and not row_of(choice, wanted)
            if not wanted or (is_unknown and not _any_has(all_records(), objective.metric, wanted)):
                return f"Trial {record.id}: {series_refusal(objective.metric, choice, objective.series)}"
    return None


def _any_has(records: Iterable[TrialRecord], metric: str, name: str) -> bool:
    choices = (record.series[metric] for record in records if metric in record.series)
    return any(choice["counted"] == name or row_of(choice, name) for choice in choices)


def read_again(journal: Journal, records: Iterable[TrialRecord], objectives: Sequence[Objective]) -> None:
    """Replace the reports of trials that were read from another series than is now wanted, if its values are stored."""
    remover = None
    for record in records:
        choices = record.series
        if any(objective.metric not in choices for objective in objectives):
            continue
        wanted = {item.metric: wanted_series(choices[item.metric], item.series) for item in objectives}
        rows = [row_of(choices[metric], name) for metric, name in wanted.items()]
        is_current = all(choices[metric]["counted"] == name for metric, name in wanted.items())
        if is_current or not all(row and row["is_stored"] for row in rows):
            continue
        remover = remover or CheckpointRemover(journal)
        _replace_reports(journal, remover, record, list(_stored_reports(journal, record, wanted)))
        now_counted = {metric: choices[metric] | {"counted": name} for metric, name in wanted.items()}
        journal.emit(SeriesRead(id=record.id, choices=now_counted))  # type: ignore[arg-type]


def _stored_reports(journal: Journal, record: TrialRecord, wanted: dict[str, str]) -> Iterator[tuple[int, Metrics]]:
    """Yield the step and the metrics of each report that these series give, one series for each objective."""
    content = journal.store.files.read(journal.store.trial_folder(record.id, SERIES_FILE)) or b""
    by_objective: dict[str, list[tuple[int, Metrics]]] = {metric: [] for metric in wanted}
    for line in content.splitlines():
        metric, name, step, metrics = json.loads(line)
        if wanted.get(metric) == name:
            by_objective[metric].append((step, decode_metrics(metrics)))
    for parts in zip(*by_objective.values(), strict=False):
        yield parts[-1][0], {name: value for _, metrics in parts for name, value in metrics.items()}


def _replace_reports(
    journal: Journal, remover: CheckpointRemover, record: TrialRecord, reports: list[tuple[int, Metrics]]
) -> None:
    """Take back a trial's reports and make these instead. Weights that it saved at its end go with the last of them."""
    last_report = record.reports[-1] if record.reports else None
    final_weights = record.checkpoints.get(last_report.weights or "") if last_report else None
    saved_only_at_end = any(report.unsaved for report in record.reports)
    for name in list(record.checkpoints):
        if not final_weights or name != final_weights.name:
            remover.drop_one_void(record, name)
    ended_at = record.last_heard
    journal.emit(Retraction(id=record.id))
    for count, (step, metrics) in enumerate(reports, 1):
        report = Report(id=record.id, step=step, progress=step, metrics=metrics, time=ended_at)
        if final_weights and count == len(reports):
            report.weights = final_weights.name
        report.unsaved = final_weights is not None and saved_only_at_end and not report.weights
        journal.emit(report)
    if final_weights and reports:
        journal.emit(replace(final_weights, step=reports[-1][0], reports=len(reports), resumable=False, fork=None))
        journal.emit(Attribution(id=record.id, steps={final_weights.name: reports[-1][0]}))


def _program_id(record: TrialRecord) -> ProgramId:
    return tuple(record.inputs.values())
