"""A History as lines of JSON, which stand for all the records that gave it. Fields at their defaults are left out."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from orchestrator.core.history import History, Part, Span, TrialRecord
from orchestrator.core.records import Checkpoint, Report, Run, RunEnd, Verdict, spelled, to_json, unspelled

_DEFAULTS = {
    x.name: x.default_factory() if callable(x.default_factory) else x.default
    for x in dataclasses.fields(TrialRecord)
    if x.name not in ("memo", "logs")
}


def _line(kind: str, data: dict[str, Any]) -> bytes:
    return to_json({"kind": kind, **data}).encode() + b"\n"


def _fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__match_args__}


def sweep_lines(history: History) -> Iterator[bytes]:
    """All but the trials. A run lists only those of its trials that no later run has."""
    later, lines = set[str](), []
    for run in reversed(history.runs):
        own = {"members": [name for name in run.trials if name not in later], "end": run.end and _fields(run.end)}
        lines.append(_line("past run", _fields(run) | own))
        later.update(run.trials)
    yield from reversed(lines)
    yield _line("past pins", {"pins": history.pins})
    yield from (_line("past notes", {"id": name, "notes": notes}) for name, notes in history.notes.items())


def trial_line(trial: TrialRecord) -> bytes:
    """Its `logs` must have gone into parts."""
    data = {name: value for name, default in _DEFAULTS.items() if (value := getattr(trial, name)) != default}
    data["reports"] = [
        (x.number, x.step, x.progress, spelled(x.metrics), x.time, x.saves, x.weights, x.settled) for x in trial.reports
    ]
    data["checkpoints"] = list(map(_fields, trial.checkpoints.values()))
    data["spans"] = [(x.slot, x.start, x.end, x.number) for x in trial.spans]
    return _line("past trial", data | ({"judged": _fields(trial.judged)} if trial.judged else {}))


def _trial(data: dict[str, Any]) -> TrialRecord:
    reports = data.pop("reports")
    trial = TrialRecord(**data)
    for number, step, progress, metrics, time, saves, weights, settled in reports:
        trial.reports.append(report := Report(trial.id, step, progress, unspelled(metrics), time, saves, weights))
        report.number, report.settled = number, settled
    trial.checkpoints = {saved["name"]: Checkpoint(**saved) for saved in data["checkpoints"]}
    trial.spans, trial.parts = [Span(*x) for x in data["spans"]], [Part(*x) for x in data.get("parts", ())]
    trial.judged = Verdict(**data["judged"]) if "judged" in data else None
    return trial


def restore(history: History, line: bytes) -> str | None:
    """Adds one line. Gives the id if it was a trial's."""
    data = json.loads(line)
    match data.pop("kind"):
        case "past trial":
            trial = history.trials[data["id"]] = _trial(data)
            history.counts[trial.state] += 1
            return trial.id
        case "past run":
            end = data.pop("end")
            history.runs.append(run := Run(**data))
            run.trials, run.end = dict.fromkeys(run.members), end and RunEnd(**end)
        case "past pins":
            history.pins = data["pins"]
        case "past notes":
            history.notes[data["id"]] = data["notes"]
    return None


def copy(history: History) -> History:
    """Without the logs that are not in parts yet."""
    other = History()
    for line in (*sweep_lines(history), *map(trial_line, history.trials.values())):
        restore(other, line)
    other.count = history.count
    return other
