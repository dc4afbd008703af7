"""The start of a run: takes up the stored trials, and says what will be reused."""

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import subprocess
import time
import uuid
from collections import Counter
from pathlib import Path

from orchestrator.core.records import Record, Run
from orchestrator.core.usercode import import_root
from orchestrator.driver.coordinator import Coordinator
from orchestrator.search import stored_trials
from orchestrator.search.planner import Attempt, Planner
from orchestrator.search.samplers import MakeSampler, NamedSampler
from orchestrator.spec import writing
from orchestrator.spec.sweep import Spec
from orchestrator.store.digests import Digests
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
PACKAGES = ("sweep-orchestrator", "ray", "torch", "transformers", "datasets", "peft", "optuna", "mlflow", "numpy")


class _RunRecorder:
    """Records the run ahead of its first record, so that a rerun which changes nothing adds nothing to the ledger."""

    def __init__(self, spec: Spec, journal: Journal, members: list[str]) -> None:
        self.spec, self.journal, self.members, self.begun = spec, journal, members, False
        objectives = [objective.model_dump() for objective in spec.settings.objective]
        self.asked = writing.merged(spec.document), objectives, spec.seeds, spec.total
        last = journal.history.runs[-1] if journal.history.runs else None
        if (
            not last
            or (last.spec, last.objective, last.seeds, last.total) != self.asked
            or {*last.trials} != {*members}
        ):
            self.begin()

    def begin(self) -> None:
        if not self.begun:
            self.begun, runs = True, self.journal.history.runs
            uid, folder = runs[0].uid if runs else uuid.uuid4().hex, self.spec.document.origin.folder
            self.journal.emit(Run(*self.asked, uid, time.time(), self.members, *_provenance(folder)))

    def emit(self, record: Record) -> None:
        self.begin()
        self.journal.emit(record)


def _provenance(folder: Path) -> tuple[str, str | None, str | None, dict[str, str]]:
    """The host, the Ray job, the git commit and the versions."""
    versions, commit = {"python": platform.python_version()}, None
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
        commit = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5).stdout.strip()
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    log.debug("Running on %s with %s.", platform.node(), versions)
    return platform.node(), job, commit or None, versions


def resume(
    spec: Spec, journal: Journal, make_sampler: MakeSampler = NamedSampler
) -> tuple[Coordinator, Attempt | None]:
    """Gives the coordinator, and the first attempt if anything is left to run."""
    stored = stored_trials.stored_configurations(spec, journal.history)
    records = [record for record, _ in stored_trials.members(stored, journal.history)]
    counts = Counter(
        "reused" if stored_trials.is_done(x, spec.settings) else "retried" if x.state == "failed" else "continued"
        for x in records
    )
    recorder = _RunRecorder(spec, journal, [record.id for record in records])
    planner = Planner(spec, journal.history, recorder.emit, make_sampler)
    planner.restore(stored)
    if first := planner.next():
        recorder.begin()
        _warn_of_changed_modules(planner)
    counts["new"] = max(spec.total - len(records), 0) if first else 0
    tally = ", ".join(f"{counts[word]:,} {word}" for word in ("reused", "continued", "retried", "new"))
    log.info(f"Sweep {spec.settings.name}: {tally}." + " Nothing to run." * (first is None))
    coordinator = Coordinator(journal, planner)
    coordinator.drop_checkpoints(*planner.trials.values())  # after a lower `keep`, or a kill before a deletion
    journal.flush()
    return coordinator, first


def _warn_of_changed_modules(planner: Planner) -> None:
    digests, changed = Digests(), set()
    for trial in planner.trials.values():
        for name, content in trial.record.modules.items():
            path = str(import_root(Path(trial.spec.inputs["function"].location)) / name)
            if not os.path.isfile(path) or digests.of(path) != content:
                changed.add(name)
    if changed:
        log.warning(
            f"{', '.join(sorted(changed))} changed since earlier trials imported it, and those are reused. "
            "List it under `code` to make it count in the ids, or use `sweep reset`."
        )
