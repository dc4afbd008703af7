"""Writes a History as lines of JSON that stand for all the records which gave it, and reads those back."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from orchestrator.core.encoding import (
    STORED_NAMES,
    decode_metrics,
    encode_metrics,
    stored_fields,
    to_json,
    with_field_names,
)
from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint, Report, Run, RunEnd, Verdict
from orchestrator.core.trial_record import LoggedParam, MetricsFile, Span, TrialRecord
from orchestrator.core.usage import Bill

READS_PER_LINE = 1000
# A trial's line leaves out the fields that have these values.
_TRIAL_DEFAULTS = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for field in dataclasses.fields(TrialRecord)
    if field.name not in ("cache", "logs", "stored_status", "sweep_scores_last")
}


def sweep_lines(history: History) -> Iterator[bytes]:
    """Yield the lines for everything but the trials: the runs, pinned hub commits, schedulers' notes and reads.

    Each trial's id is listed only under the latest run that had it, so a restored earlier run may lack some.
    """
    listed_later: set[str] = set()
    run_lines = []
    for run in reversed(history.runs):
        data = stored_fields(run)
        data["members"] = [trial_id for trial_id in run.trials if trial_id not in listed_later]
        data["end"] = stored_fields(run.end) if run.end else None
        run_lines.append(_line("past run", data))
        listed_later.update(run.trials)
    yield from reversed(run_lines)
    yield _line("past pins", {"pins": history.pins})
    for trial_id, notes in history.notes.items():
        yield _line("past notes", {"id": trial_id, "notes": notes})
    rows = history.reads.rows
    for first in range(0, len(rows), READS_PER_LINE):
        yield _line("past reads", {"first": first, "rows": rows[first : first + READS_PER_LINE]})


def trial_line(trial: TrialRecord) -> bytes:
    """Return the line for one trial, without the fields that are at their defaults.

    The line never holds `trial.logs`, so move those to a metrics file first.
    """
    data = {}
    ledger_status = trial.ledger_status._asdict()
    for name, default in _TRIAL_DEFAULTS.items():
        value = ledger_status[name] if name in ledger_status else getattr(trial, name)
        if value != default:
            data[STORED_NAMES.get(name, name)] = value
    data["reports"] = [_report_row(report) for report in trial.reports]
    data["checkpoints"] = [stored_fields(checkpoint) for checkpoint in trial.checkpoints.values()]
    data["spans"] = [(span.slot, span.start, span.end, span.number) for span in trial.spans]
    if trial.last_logged:
        data["last_logged"] = encode_metrics(trial.last_logged)
    if trial.judged:
        data["judged"] = stored_fields(trial.judged)
    return _line("past trial", data)


def restore(history: History, line: bytes) -> str | None:
    """Add one line of a snapshot to the history. Return the trial's id if the line was a trial's."""
    data = json.loads(line)
    match data.pop("kind"):
        case "past trial":
            trial = _restore_trial(with_field_names(data))
            history.add_trial(trial)
            if trial.reads:
                history.reads.reserve(trial.reads[-1][1])
            return trial.id
        case "past run":
            end = data.pop("end")
            run = Run(**data)
            run.end = RunEnd(**end) if end else None
            history.add_run(run)
        case "past pins":
            history.pins = data["pins"]
        case "past reads":
            history.reads.add(data["first"], data["rows"])
        case "past notes":
            history.notes[data["id"]] = data["notes"]
    return None


def copy(history: History) -> History:
    """Return a deep copy of the history, without the logs that are not in metrics files yet."""
    duplicate = History()
    for line in sweep_lines(history):
        restore(duplicate, line)
    for trial in history.trials.values():
        restore(duplicate, trial_line(trial))
    duplicate.count = history.count
    return duplicate


def _line(kind: str, data: dict[str, Any]) -> bytes:
    return to_json({"kind": kind, **data}).encode() + b"\n"


def _report_row(report: Report) -> tuple[object, ...]:
    """Return a report's values without their names, since a trial may have thousands of reports."""
    metrics = encode_metrics(report.metrics)
    row = (
        report.number,
        report.step,
        report.progress,
        metrics,
        report.time,
        report.saves,
        report.weights,
        report.settled,
    )
    return (*row, True) if report.unsaved else row


def _restore_report(trial_id: str, row: list[Any]) -> Report:
    number, step, progress, metrics, time, saves, weights, settled, *unsaved = row
    report = Report(
        id=trial_id,
        step=step,
        progress=progress,
        metrics=decode_metrics(metrics),
        time=time,
        saves=saves,
        weights=weights,
        unsaved=any(unsaved),
    )
    report.number = number
    report.settled = settled
    return report


def _restore_trial(data: dict[str, Any]) -> TrialRecord:
    """Build a trial from its line, and turn the plain lists and mappings in it back into records."""
    trial = TrialRecord(**data)
    trial.reports = [_restore_report(trial.id, row) for row in data["reports"]]
    trial.checkpoints = {saved["name"]: Checkpoint(**with_field_names(saved)) for saved in data["checkpoints"]}
    trial.spans = [Span(*row) for row in data["spans"]]
    trial.parts = [MetricsFile(*row) for row in trial.parts]
    trial.bills = [Bill(*row) for row in trial.bills]
    trial.old_bills = [Bill(*row) for row in trial.old_bills]
    trial.logged_params = {name: LoggedParam(*row) for name, row in trial.logged_params.items()}
    trial.last_logged = decode_metrics(data.get("last_logged", {}))
    trial.judged = Verdict(**data["judged"]) if "judged" in data else None
    return trial
