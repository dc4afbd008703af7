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
from collections.abc import Sequence
from pathlib import Path

from orchestrator.core.records import Record, Run
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.coordinator import Coordinator
from orchestrator.outcomes.staleness import Staleness, warning
from orchestrator.search import stored_trials
from orchestrator.search.attempt import Attempt
from orchestrator.search.budget import budget
from orchestrator.search.planner import Planner
from orchestrator.search.samplers.base import MakeSampler, named_sampler
from orchestrator.search.warm_start.sources import Earlier
from orchestrator.spec import writing
from orchestrator.spec.sweep import Spec
from orchestrator.store import refresh as refreshing
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
PACKAGES = ("sweep-orchestrator", "ray", "torch", "transformers", "datasets", "peft", "optuna", "mlflow", "numpy")


class RunRecorder:
    """Records the run ahead of its first record, so that a rerun which changes nothing adds nothing to the ledger."""

    def __init__(self, spec: Spec, journal: Journal, members: list[str]) -> None:
        self.spec, self.journal, self.members, self.begun = spec, journal, members, False
        objectives = [objective.stored() for objective in spec.settings.objective]
        self.asked = writing.merged(spec.document), objectives, spec.seeds, spec.total
        self.warnings = [str(problem) for problem in spec.warnings]

    def begin_if_edited(self) -> None:
        last = self.journal.history.runs[-1] if self.journal.history.runs else None
        if (
            not last
            or (last.spec, last.objective, last.seeds, last.total) != self.asked
            or {*last.trials} != {*self.members}
            or bool(last.warnings) != bool(self.warnings)
        ):
            self.begin()

    def begin(self) -> None:
        if not self.begun:
            self.begun, runs = True, self.journal.history.runs
            uid, folder = runs[0].uid if runs else uuid.uuid4().hex, self.spec.document.origin.folder
            self.journal.emit(Run(*self.asked, uid, time.time(), self.members, *_provenance(folder), self.warnings))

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
    spec: Spec,
    journal: Journal,
    make_sampler: MakeSampler = named_sampler,
    refresh: bool = False,
    earlier: Sequence[Earlier] = (),
) -> tuple[Coordinator, Attempt | None]:
    """Gives the coordinator, and the first attempt if anything is left to run."""
    stored = stored_trials.stored_configurations(spec, journal.history)
    staleness = Staleness(spec.settings.recipe, spec.settings.objective, journal.store.output)
    members = stored_trials.members(stored, journal.history)
    stale = staleness.among(members)
    candidates = members if refresh and stale else []
    again = dict.fromkeys(x.id for x, _ in candidates if x.id in stale or _rested_on_rivals(x, spec))
    counts = Counter("refreshed" if record.id in again else _fate(record, spec) for record, _ in members)
    refreshing.finish_moving(journal)
    if again:
        budget.check_refresh(spec, journal.history, again)
        aside = refreshing.refresh(journal, again)
        others = f", and {len(again) - len(stale):,} that were judged against them" * (len(again) > len(stale))
        log.info(f"Running {len(stale):,} stale trials again{others}. The old results are in {aside.address}")
    recorder = RunRecorder(spec, journal, [record.id for record, _ in members])
    recorder.begin_if_edited()
    planner = Planner(spec, journal.history, recorder.emit, make_sampler, earlier)
    planner.restore(stored, staleness.reasons)
    if first := planner.next():
        recorder.begin()
    for text in [] if refresh else warning(stale, len(members)):
        log.warning(text)
    counts["new"] = max(spec.total - len(members), 0) if first else 0
    words = ("reused", *["refreshed"] * refresh, "continued", "retried", "new")
    tally = ", ".join(f"{counts[word]:,} {word}" for word in words)
    idle = " Only --refresh would run anything." if stale else " Nothing to run."
    idle = f" Nothing more runs until {planner.ended_by} is raised." if planner.ended_by else idle
    log.info(f"Sweep {spec.settings.name}: {tally}." + idle * (first is None))
    coordinator = Coordinator(journal, planner)
    coordinator.drop_checkpoints(*planner.trials.values())  # after a lower `keep`, or a kill before a deletion
    journal.flush()
    return coordinator, first


def _rested_on_rivals(record: TrialRecord, spec: Spec) -> bool:
    return bool(record.starts) and (record.state == "pruned" or spec.settings.scheduler.name == "pbt")


def _fate(record: TrialRecord, spec: Spec) -> str:
    if stored_trials.is_done(record, spec.settings):
        return "reused"
    return "retried" if record.state == "failed" else "continued"
