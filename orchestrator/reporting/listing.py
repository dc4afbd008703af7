"""Lists every sweep of a store for `sweep list`, from the ledgers alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict, cast

from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.core.formatting import format_bytes, format_table, format_usage
from orchestrator.core.history import History
from orchestrator.core.proxy import full_size_name
from orchestrator.core.trial_record import UNFINISHED
from orchestrator.core.values import format_value, json_safe
from orchestrator.outcomes import sweep_outcome
from orchestrator.outcomes.archives import archive_names
from orchestrator.outcomes.sweep_outcome import Score, SweepOutcome
from orchestrator.reporting import documents, findings, score_text
from orchestrator.store.sweeps import SweepStore, sweeps_in

READER_THREADS = 8
MAX_DESCRIPTION_LENGTH = 60  # characters


class SweepRow(TypedDict):
    """One sweep in the JSON of `sweep list`. If its ledger cannot be read, the fields that need it are None."""

    name: str
    address: str
    disk: dict[str, int]
    recipe: str | None
    objective: list[str] | None  # the names of the metrics
    best: str | None
    score: Score | None
    trials: dict[str, int] | None  # the number in each state
    total: int | None  # the number of trials that it has or plans
    open_ended: bool | None  # its searches stop by themselves, so `total` counts only the trials that it has
    compute: documents.ComputeTotals | None
    updated: float | None  # the time of its last sign of life
    error: str | None  # why its ledger cannot be read
    state: str
    description: str
    archives: list[str]  # the names of the sweeps that hold its replaced stale trials


def sweeps(location: str) -> list[SweepRow]:
    """Return a row for each sweep that has run in a store, the most recently active first.

    The archives of a sweep's replaced stale trials have no rows. They are named in that sweep's, and count in its disk.
    The rungs of a sweep's proxy have none either, and count in its disk and its state.
    """
    with ThreadPoolExecutor(READER_THREADS) as pool:
        rows = {row["name"]: row for row in pool.map(_read_row, sweeps_in(location)) if row}
    for row in list(rows.values()):
        row["archives"] = [name for name in row["archives"] if name in rows]
        row["disk"]["bytes"] += sum(rows.pop(name)["disk"]["bytes"] for name in row["archives"])
    for name in list(rows):
        owner = rows.get(full_size_name(name) or "")
        if owner:
            _add_rung(owner, rows.pop(name))
    return sorted(rows.values(), key=lambda row: (-(row["updated"] or 0), row["name"]))


def _add_rung(row: SweepRow, rung: SweepRow) -> None:
    """Count a rung's row in that of its full-size sweep, which is running or stopped for as long as the rung is."""
    row["disk"]["bytes"] += rung["disk"]["bytes"]
    is_more_recent = (rung["updated"] or 0) > (row["updated"] or 0)
    if is_more_recent:
        row["updated"] = rung["updated"]
    if rung["state"] == "running" or (is_more_recent and rung["state"] != "finished"):
        row["state"] = rung["state"]


def _read_row(store: SweepStore) -> SweepRow | None:
    """Return one sweep's row, or None if it has never run."""
    disk = {"bytes": store.size()}
    try:
        history = store.history()
    except (StoreDamaged, SpecError) as error:  # one such sweep must not hide the others
        return _unreadable_row(store, disk, error)
    if not history.runs:
        return None
    outcome = sweep_outcome.from_history(store, history)
    latest_run = history.runs[-1]
    row = SweepRow(
        name=store.name,
        address=store.address,
        disk=disk,
        recipe=latest_run.spec.get("recipe"),
        objective=outcome.metrics,
        best=outcome.best,
        score=score_text.best_score(outcome),
        trials=findings.state_counts(outcome),
        total=len(outcome.records) if latest_run.open_ended else max(latest_run.total, len(outcome.records)),
        open_ended=latest_run.open_ended,
        compute=documents.compute_totals(outcome),
        updated=_last_active(history),
        error=None,
        state=_sweep_state(outcome),
        description=outcome.description,
        archives=archive_names(store.name, history),
    )
    return cast(SweepRow, json_safe(row))


def _unreadable_row(store: SweepStore, disk: dict[str, int], error: Exception) -> SweepRow:
    """Return the row of a sweep whose ledger is damaged, or in a format that this release cannot read."""
    return SweepRow(
        name=store.name,
        address=store.address,
        disk=disk,
        recipe=None,
        objective=None,
        best=None,
        score=None,
        trials=None,
        total=None,
        open_ended=None,
        compute=None,
        updated=None,
        error=str(error),
        state="damaged" if isinstance(error, StoreDamaged) else "unreadable",
        description="",
        archives=[],
    )


def _sweep_state(outcome: SweepOutcome) -> str:
    """Return "running", or else the state in which the sweep's latest run ended.

    A run that recorded no end is "interrupted", and one that finished without an answer is "failed".
    """
    if outcome.store.holder():  # a driver seems to be running it
        return "running"
    ending = outcome.history.runs[-1].end
    if ending is None:
        return "interrupted"
    if ending.state == "finished" and not outcome.has_answer:
        return "failed"
    return ending.state


def _last_active(history: History) -> float:
    """Return the latest time at which a sweep's driver or one of its trials is known to have run."""
    latest_run = history.runs[-1]
    times = [latest_run.time]
    times += [trial.last_heard for trial in history.trials.values() if trial.spans]
    if latest_run.end:
        times.append(latest_run.end.time)
    return max(times)


def text(rows: list[SweepRow]) -> str:
    """Return the rows as a table for a terminal."""
    header = ["sweep", "state", "trials ended", "best", "compute", "disk", "last active"]
    if not any(row["description"] for row in rows):
        return format_table(header, [_cells(row) for row in rows])
    descriptions = [format_value(" ".join(row["description"].split()), MAX_DESCRIPTION_LENGTH) for row in rows]
    cells = [[*_cells(row), description] for row, description in zip(rows, descriptions, strict=True)]
    return format_table([*header, "description"], cells)


def _cells(row: SweepRow) -> list[str]:
    """Return one sweep's cells in the table."""
    disk = format_bytes(row["disk"]["bytes"])
    state_counts = row["trials"]
    compute = row["compute"]
    if state_counts is None or compute is None:  # its ledger cannot be read
        return [row["name"], row["state"], "-", "-", "-", disk, "-"]
    ended = sum(count for state, count in state_counts.items() if state not in UNFINISHED)
    progress = f"{ended:,} of {row['total']:,}"
    if row["open_ended"] and row["state"] != "finished":
        progress = f"{ended:,} so far"
    if "failed" in state_counts:
        progress += f" ({state_counts['failed']:,} failed)"
    usage = format_usage(compute["device_hours"], compute["cost"])
    last_active = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["updated"]))
    return [row["name"], row["state"], progress, _best_score_cell(row), usage, disk, last_active]


def _best_score_cell(row: SweepRow) -> str:
    if not row["best"] or not row["objective"]:
        return "-"
    scores = row["score"] if isinstance(row["score"], list) else [row["score"]]
    pairs = zip(row["objective"], scores, strict=True)
    return ", ".join(f"{metric} = {format_value(score)}" for metric, score in pairs)
