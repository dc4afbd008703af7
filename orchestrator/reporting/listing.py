"""`sweep list`: every sweep of a store, from the ledgers alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.core.formatting import format_bytes, format_table, format_usage
from orchestrator.core.trial_record import UNFINISHED
from orchestrator.core.values import format_value, json_safe
from orchestrator.outcomes import sweep_outcome
from orchestrator.reporting import findings
from orchestrator.store.sweeps import SweepStore, sweeps_in


def sweeps(location: str) -> list[dict[str, Any]]:
    """The latest first."""
    with ThreadPoolExecutor(8) as pool:
        rows = [row for row in pool.map(_row, sweeps_in(location)) if row]
    return sorted(rows, key=lambda row: (-(row["updated"] or 0), row["name"]))


def _row(store: SweepStore) -> dict[str, Any] | None:
    row: dict[str, Any] = {"name": store.name, "address": store.address, "disk": {"bytes": store.size()}}
    row |= dict.fromkeys(("recipe", "objective", "best", "score", "trials", "total", "compute", "updated", "error"))
    try:
        history = store.history()
    except (StoreDamaged, SpecError) as error:  # one such sweep must not hide the others
        return row | {"state": "damaged" if isinstance(error, StoreDamaged) else "unreadable", "error": str(error)}
    if not history.runs:
        return None
    results, run = sweep_outcome.from_history(store, history), history.runs[-1]
    state = "running" if store.holder() else run.end.state if run.end else "interrupted"
    state = "failed" if state == "finished" and not results.best else state
    times = [run.time, *(x.last_heard for x in history.trials.values() if x.spans), run.end.time if run.end else 0]
    row |= {"state": state, "recipe": run.spec.get("recipe"), "updated": max(times), "compute": results.compute}
    row |= {"objective": [objective.metric for objective in results.objectives], "best": results.best}
    row |= {"score": findings.best_score(results), "trials": findings.states(results)}
    return dict(json_safe(row | {"total": max(run.total, len(results.records))}))


def text(rows: list[dict[str, Any]]) -> str:
    header = ["sweep", "state", "trials ended", "best", "compute", "disk", "last active"]
    return format_table(header, list(map(_cells, rows)))


def _cells(row: dict[str, Any]) -> list[str]:
    if row["error"]:
        return [row["name"], row["state"], "-", "-", "-", format_bytes(row["disk"]["bytes"]), "-"]
    ended = sum(number for state, number in row["trials"].items() if state not in UNFINISHED)
    failed = f" ({row['trials']['failed']:,} failed)" if "failed" in row["trials"] else ""
    scores = row["score"] if isinstance(row["score"], list) else [row["score"]]
    best = (
        ", ".join(f"{x} = {format_value(y)}" for x, y in zip(row["objective"], scores, strict=True))
        if row["best"]
        else "-"
    )
    return [
        row["name"],
        row["state"],
        f"{ended:,} of {row['total']:,}{failed}",
        best,
        format_usage(row["compute"]["device_hours"], row["compute"]["cost"]),
        format_bytes(row["disk"]["bytes"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(row["updated"])),
    ]
