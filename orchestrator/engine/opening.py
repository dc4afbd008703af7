"""The start of a run: takes up the stored trials, and says what will be reused."""

import os
import time
import uuid
from collections import Counter
from pathlib import Path

from orchestrator.core.history import Record
from orchestrator.core.usercode import import_root
from orchestrator.engine import provenance
from orchestrator.engine.coordinator import Coordinator
from orchestrator.engine.observer import Observer
from orchestrator.search.planner import Planner, Work
from orchestrator.search.stored_trials import is_done
from orchestrator.spec import writing
from orchestrator.store.digests import Digests


def open_run(coordinator: Coordinator) -> Work | None:
    """Gives the first work. A rerun that changes nothing writes nothing."""
    spec, journal = coordinator.spec, coordinator.journal
    history, planner, observer = journal.history, coordinator.planner, coordinator.observer
    trials = [x for found in planner.found for x in (found.trial, *found.repeats) if x.id in history.trials]
    run: Record = {"spec": writing.merged(spec.document), "objective": [x.model_dump() for x in planner.objectives]}
    run |= {"seeds": spec.seeds, "total": spec.total}
    earlier = history.runs[-1] if history.runs else {}
    same = all(earlier.get(key) == value for key, value in run.items()) and set(earlier["members"]) == {
        x.id for x in trials
    }
    opened = False

    def emit(record: Record | None) -> None:
        nonlocal opened
        if not opened:
            opened = True
            uid = history.runs[0]["uid"] if history.runs else uuid.uuid4().hex
            facts = {"uid": uid, "time": time.time(), "members": [x.id for x in trials], **provenance.collect(spec)}
            journal.emit({"kind": "run", **run, **facts})
        if record:
            journal.emit(record)

    planner.emit = emit
    if not same:
        emit(None)
    records = [history.trials[trial.id] for trial in trials]
    counts = Counter(
        "reused" if is_done(x, spec.settings) else "retried" if x.state == "failed" else "continued" for x in records
    )
    planner.restore()
    observer.watch(planner)
    if first := planner.next():
        emit(None)
        _warn_of_changed_modules(planner, observer)
    counts["new"] = max(spec.total - len(records), 0) if first else 0
    tally = ", ".join(f"{counts[word]:,} {word}" for word in ("reused", "continued", "retried", "new"))
    observer.say(f"Sweep {spec.settings.name}: {tally}." + " Nothing to run." * (first is None))
    coordinator.tidy(*planner.entries.values())  # after a lower `keep`, or a kill before a deletion
    journal.flush()
    return first


def _warn_of_changed_modules(planner: Planner, observer: Observer) -> None:
    digests, changed = Digests(), set()
    for entry in planner.entries.values():
        for name, content in entry.record.modules.items():
            path = str(import_root(Path(entry.spec.inputs["function"].location)) / name)
            if not os.path.isfile(path) or digests.of(path) != content:
                changed.add(name)
    if changed:
        observer.warn(
            f"{', '.join(sorted(changed))} changed since earlier trials imported it, and those are reused. "
            "List it under `code` to make it count in the ids, or use `sweep reset`."
        )
