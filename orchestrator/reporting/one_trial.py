"""`sweep show` and `sweep logs`: all that the store has of one trial."""

import time
from collections.abc import Iterator
from typing import Any

from orchestrator.core.formatting import (
    format_bytes,
    format_count,
    format_duration,
    format_params,
    format_table,
    printable,
)
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.core.values import flatten, format_param, format_value, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.store.sweeps import SweepStore

MOST_METRICS = 6  # columns
POLL_EVERY = 0.5, 3.0  # seconds, in a folder and on S3


def details(results: SweepOutcome, record: TrialRecord) -> dict[str, Any]:
    """Its row of the results, and what that leaves out. `rank` is null outside the ranking."""
    store, order = results.store, [item.trial.id for item in results.ranking.order]
    row = results.row(score_trial(record, results.objectives))
    saved = [
        {"path": results.checkpoint(record, name), "step": x.step, "bytes": x.size, "resumable": x.resumable}
        for name, x in record.checkpoints.items()
    ]
    row |= {"rank": order.index(record.id) + 1 if record.id in order else None, "reason": record.reason}
    row |= {"stale": bool(stale := results.why_stale(record)), "checkpoints": saved, "config": record.config}
    row |= {"warnings": [*record.warnings.values(), *(f"It is among the stale trials: {why}." for why in stale)]}
    row |= {"folder": store.files.address(store.trial_folder(record.id)), "artifacts": sorted(record.artifacts)}
    return dict(json_safe(row | {"reports": [{"step": x.step, "metrics": x.metrics} for x in record.reports]}))


def text(results: SweepOutcome, record: TrialRecord, rows: int) -> str:
    found, scored = details(results, record), score_trial(record, results.objectives)
    place = f"{found['rank']} of {len(results.records):,}" if found["rank"] else "outside this space"
    scores = ", ".join(f"{name} = {format_value(score)}" for name, score in results.scores(scored).items())
    ran = f"{format_duration(record.busy_seconds)} on {record.ran_on or 'an unknown device'}"
    outputs = results.store.files.list(results.store.trial_folder(record.id, "outputs"))
    facts = {
        "State": record.state + f" ({record.reason})" * bool(record.reason),
        "Rank": place,
        "Score": f"{scores} at step {found['step']}" if scores else "none",
        "Values": format_params(record.params | found.get("borrowed", {})),
        "Seed": str(record.seed),
        "Ran": f"{ran}, in {format_count(record.attempts, 'attempt')}" * bool(record.starts),
        "Shared": f"{record.shared_steps:,} steps from trial {record.origin['donor']}" if record.origin else "",
        "Changed": "; ".join(f"{format_params(x['params'])} at step {x['step']}" for x in record.changes),
        "Weights": found["checkpoint"] or "none are kept for its score",
        "Outputs": f"{format_count(len(outputs), 'file')} of {format_bytes(sum(outputs.values()))} under outputs/"
        * bool(outputs),
        "Artifacts": ", ".join(found["artifacts"]),
        "Folder": found["folder"],
    }
    lines = [f"{name:<11}{printable(fact)}" for name, fact in facts.items() if fact]
    config = [[key, format_param(key, x, 200)] for key, x in flatten(record.config).items() if x not in (None, {}, [])]
    saved = [[str(x["step"]), format_bytes(x["bytes"]), x["path"]] for x in found["checkpoints"]]
    parts = [f"Trial {record.id} of {printable(results.name)}\n\n" + "\n".join(lines)]
    parts += [_reports(results, record, rows)] if record.reports else []
    parts += [format_table(["step", "size", "checkpoint"], saved)] if saved else []
    parts += [format_table(["key", "value"], config)]
    parts += ["\n".join(f"Warning: {printable(warning)}" for warning in found["warnings"])]
    parts += ["\n".join(map(printable, (record.error or "").splitlines()))]
    return "\n\n".join(filter(None, parts))


def _reports(results: SweepOutcome, record: TrialRecord, rows: int) -> str:
    """Evenly spread, with the one that gives the score."""
    reports, best = record.reports, score_trial(record, results.objectives).report
    chosen = {round(at * (len(reports) - 1) / max(rows - 1, 1)) for at in range(rows)} | {len(reports) - 1}
    shown = [report for at, report in enumerate(reports) if at in chosen or report is best]
    names = list(dict.fromkeys([*(x.metric for x in results.objectives), *(y for x in shown for y in x.metrics)]))
    names = names[:MOST_METRICS]
    cells = [
        [str(x.step), *(format_value(x.metrics.get(name, "-")) for name in names), "score" * (x is best)] for x in shown
    ]
    more = f"\n… of {len(reports):,} reports. --json gives all" * (len(shown) < len(reports))
    return format_table(["step", *names, ""], cells) + more


def output(store: SweepStore, trial: str, rank: int, follow: bool) -> Iterator[bytes]:
    """What one rank has printed. With `follow`, also what it prints until it ends, or its sweep does."""
    read, ledger = dict[str, int](), store.reader()
    while True:
        over = not (follow and store.holder()) or ledger.read().trials[trial].state not in UNFINISHED
        for name, size in store.log_files(trial, rank).items():
            if size > read.get(name, 0):
                yield (new := store.files.read(name, read.get(name, 0)) or b"")
                read[name] = read.get(name, 0) + len(new)
        if over:
            return
        time.sleep(POLL_EVERY[store.files.local() is None])
