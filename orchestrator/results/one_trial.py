"""`sweep show` and `sweep logs`: all that the store has of one trial."""

import time
from collections.abc import Iterator
from typing import Any

from orchestrator.core.history import UNFINISHED, TrialRecord
from orchestrator.core.ranking import standing
from orchestrator.core.values import flatten, show, show_param, strict
from orchestrator.results.text import count, duration, printable, size_text, table, values
from orchestrator.results.view import Results
from orchestrator.store.sweeps import SweepStore

MOST_METRICS = 6  # columns
POLL_EVERY = 0.5, 3.0  # seconds, in a folder and on S3


def details(results: Results, record: TrialRecord) -> dict[str, Any]:
    """Its row of the results, and what that leaves out. `rank` is null outside the ranking."""
    store, order = results.store, [item.trial.id for item in results.ranking.order]
    row = results.row(standing(record, results.objectives))
    saved = [
        {"path": results.checkpoint(record, name), "step": x.step, "bytes": x.size, "resumable": x.resumable}
        for name, x in record.checkpoints.items()
    ]
    row |= {"rank": order.index(record.id) + 1 if record.id in order else None, "reason": record.reason}
    row |= {"stale": bool(stale := results.why_stale(record)), "checkpoints": saved, "config": record.config}
    row |= {"warnings": [*record.warnings.values(), *(f"It is among the stale trials: {why}." for why in stale)]}
    row |= {"folder": store.files.address(store.trial_folder(record.id)), "artifacts": sorted(record.artifacts)}
    return dict(strict(row | {"reports": [{"step": x.step, "metrics": x.metrics} for x in record.reports]}))


def text(results: Results, record: TrialRecord, rows: int) -> str:
    found, scored = details(results, record), standing(record, results.objectives)
    place = f"{found['rank']} of {len(results.records):,}" if found["rank"] else "outside this space"
    scores = ", ".join(f"{name} = {show(score)}" for name, score in results.scores(scored).items())
    ran = f"{duration(record.busy_seconds)} on {record.ran_on or 'an unknown device'}"
    outputs = results.store.files.list(results.store.trial_folder(record.id, "outputs"))
    facts = {
        "State": record.state + f" ({record.reason})" * bool(record.reason),
        "Rank": place,
        "Score": f"{scores} at step {found['step']}" if scores else "none",
        "Values": values(record.params | found.get("borrowed", {})),
        "Seed": str(record.seed),
        "Ran": f"{ran}, in {count(record.attempts, 'attempt')}" * bool(record.starts),
        "Shared": f"{record.shared_steps:,} steps from trial {record.origin['donor']}" if record.origin else "",
        "Changed": "; ".join(f"{values(x['params'])} at step {x['step']}" for x in record.changes),
        "Weights": found["checkpoint"] or "none are kept for its score",
        "Outputs": f"{count(len(outputs), 'file')} of {size_text(sum(outputs.values()))} under outputs/"
        * bool(outputs),
        "Artifacts": ", ".join(found["artifacts"]),
        "Folder": found["folder"],
    }
    lines = [f"{name:<11}{printable(fact)}" for name, fact in facts.items() if fact]
    config = [[key, show_param(key, x, 200)] for key, x in flatten(record.config).items() if x not in (None, {}, [])]
    saved = [[str(x["step"]), size_text(x["bytes"]), x["path"]] for x in found["checkpoints"]]
    parts = [f"Trial {record.id} of {printable(results.name)}\n\n" + "\n".join(lines)]
    parts += [_reports(results, record, rows)] if record.reports else []
    parts += [table(["step", "size", "checkpoint"], saved)] if saved else []
    parts += [table(["key", "value"], config)]
    parts += ["\n".join(f"Warning: {printable(warning)}" for warning in found["warnings"])]
    parts += ["\n".join(map(printable, (record.error or "").splitlines()))]
    return "\n\n".join(filter(None, parts))


def _reports(results: Results, record: TrialRecord, rows: int) -> str:
    """Evenly spread, with the one that gives the score."""
    reports, best = record.reports, standing(record, results.objectives).report
    chosen = {round(at * (len(reports) - 1) / max(rows - 1, 1)) for at in range(rows)} | {len(reports) - 1}
    shown = [report for at, report in enumerate(reports) if at in chosen or report is best]
    names = list(dict.fromkeys([*(x.metric for x in results.objectives), *(y for x in shown for y in x.metrics)]))
    names = names[:MOST_METRICS]
    cells = [[str(x.step), *(show(x.metrics.get(name, "-")) for name in names), "score" * (x is best)] for x in shown]
    more = f"\n… of {len(reports):,} reports. --json gives all" * (len(shown) < len(reports))
    return table(["step", *names, ""], cells) + more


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
