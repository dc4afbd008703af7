"""One row for each trial, for pandas and for spreadsheets."""

import csv
import io
import json
from typing import TYPE_CHECKING, Any

from orchestrator.outcomes.sweep_outcome import SweepOutcome

if TYPE_CHECKING:
    import pandas

LAST = ("seconds", "attempts", "device", "precision", "checkpoint", "mlflow_run_id", "error", "stale")


def rows(results: SweepOutcome) -> tuple[list[str], list[list[Any]]]:
    """The header, and the trials best first. An axis or a metric whose name is taken gets a prefix."""
    trials, single = results.trials, len(results.objectives) == 1
    columns: dict[str, list[Any]] = {"rank": list(range(1, len(trials) + 1))}
    for name in ("id", "state", *["score"] * single, "step", "seed"):
        columns[name] = [trial[name] for trial in trials]
    if not single:
        front = set(results.pareto)
        columns["pareto"] = [trial["id"] in front for trial in trials]
    elif results.seeds:
        groups = {name: group for group in results.groups for name in group["trials"]}
        columns["mean"] = [groups[trial["id"]]["mean"] for trial in trials]
        for at, name in enumerate(("interval_low", "interval_high")):
            columns[name] = [(groups[trial["id"]]["interval"] or [None, None])[at] for trial in trials]
    for field, prefix in (("params", "param:"), ("borrowed", "borrowed:"), ("metrics", "metric:")):
        for key in dict.fromkeys(key for trial in trials for key in trial.get(field, ())):
            if field == "metrics" or key != "seed":
                name = prefix + key if key in columns or key in (*LAST, "changes") else key
                columns[name] = [trial.get(field, {}).get(key) for trial in trials]
    columns |= {name: [trial[name] for trial in trials] for name in LAST}
    if any("changes" in trial for trial in trials):
        columns["changes"] = [trial.get("changes") for trial in trials]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def frame(results: SweepOutcome) -> "pandas.DataFrame":
    import pandas

    header, lines = rows(results)
    return pandas.DataFrame(lines, columns=header)


def curves(results: SweepOutcome) -> "pandas.DataFrame":
    import pandas

    lines = [
        (item.trial.id, report.step, metric, value)
        for item in results.ranking.order
        for report in item.trial.reports
        for metric, value in report.metrics.items()
    ]
    return pandas.DataFrame(lines, columns=["id", "step", "metric", "value"])


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return "'" + value
    return value


def to_csv(results: SweepOutcome) -> str:
    header, lines = rows(results)
    stream = io.StringIO()
    csv.writer(stream).writerows([_inert(value) for value in line] for line in (header, *lines))
    text = stream.getvalue()
    return text if text.isascii() else "\ufeff" + text  # without the mark, Excel does not read UTF-8
