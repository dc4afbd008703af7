"""Begins a run: it takes up the stored trials, records the run, and says what will be reused.

A stored trial is stale if something that it read, or its recipe, has changed since, although its id is the same.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import platform
import time
import uuid
from collections import Counter
from collections.abc import Sequence

from orchestrator.core import git_commits
from orchestrator.core.records import Record, Run
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver import stale_trials
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.series_choices import read_again
from orchestrator.driver.stale_trials import OnStale
from orchestrator.driver.unrecorded_trials import record_named_files
from orchestrator.outcomes import spec_owner
from orchestrator.outcomes.evaluation_reuse import EvaluationReview, trials_lacking_weights
from orchestrator.outcomes.reruns import trials_to_rerun
from orchestrator.outcomes.staleness import Staleness, warning
from orchestrator.search import stored_trials
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.search.samplers.named import named_sampler
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec import writing
from orchestrator.spec.methods import OPEN_ENDED
from orchestrator.spec.project_folder import uploaded_folder
from orchestrator.spec.sweep import Spec
from orchestrator.store import refresh as refreshing
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
PACKAGES = ("sweep-orchestrator", "ray", "torch", "transformers", "datasets", "peft", "optuna", "mlflow", "numpy")


class RunRecorder:
    """Emits the Run record only ahead of another record, so that a rerun which changes nothing stores nothing."""

    def __init__(
        self, spec: Spec, journal: Journal, member_ids: list[str], earlier_ids: dict[str, str] | None = None
    ) -> None:
        """`member_ids` are the stored trials inside the spec's space, and `earlier_ids` is from `new_earlier_ids`."""
        self._spec = spec
        self._journal = journal
        self._member_ids = member_ids
        self._earlier_ids = earlier_ids or {}
        self._merged_spec = writing.merged(spec.document)
        self._objectives = [objective.stored() for objective in spec.settings.objective]
        self._seeds = list(spec.replicates.seeds)
        self._warnings = [str(problem) for problem in spec.warnings]
        self._has_begun = False

    def begin_if_edited(self) -> None:
        """Record the run now, unless the ledger's last run asked for the same."""
        runs = self._journal.history.runs
        if not runs or not self._is_same_as(runs[-1]):
            self.begin()

    def _is_same_as(self, run: Run) -> bool:
        """Tell whether a recorded run had the same spec and the same trials as this one."""
        return (
            run.spec == self._merged_spec
            and _with_defaults(run.objective) == _with_defaults(self._objectives)
            and run.seeds == self._seeds
            and run.rungs == list(self._spec.ladder.rungs)
            and run.total == self._spec.total
            and set(run.trials) == set(self._member_ids)
            and bool(run.warnings) == bool(self._warnings)
            and not self._earlier_ids
            and not spec_owner.has_moved(self._spec, self._journal.history)
        )

    def begin(self) -> None:
        """Record the run, unless that has been done."""
        if self._has_begun:
            return
        self._has_begun = True
        earlier_runs = self._journal.history.runs
        spec_folder = self._spec.document.origin.folder
        run = Run(
            spec=self._merged_spec,
            objective=self._objectives,
            seeds=self._seeds,
            total=self._spec.total,
            uid=earlier_runs[0].uid if earlier_runs else uuid.uuid4().hex,
            time=time.time(),
            members=self._member_ids,
            host=platform.node(),
            job=_ray_job_id(),
            git=git_commits.describe(spec_folder, top=uploaded_folder(str(spec_folder))),
            versions=_package_versions(),
            warnings=self._warnings,
            owner=spec_owner.owner_of(self._spec),
            earlier_ids=self._earlier_ids,
            comparison=self._spec.replicates.stored(),
            evaluations=self._spec.evaluations,
            steering=self._spec.steering,
            rungs=list(self._spec.ladder.rungs),
        )
        log.debug("Running on %s with %s.", run.host, run.versions)
        self._journal.emit(run)

    def emit(self, record: Record) -> None:
        """Add a record to the ledger, after the Run record if that is still missing."""
        self.begin()
        self._journal.emit(record)


def _with_defaults(objectives: list[dict[str, object]]) -> list[dict[str, object]]:
    """Return stored objectives with all their keys, since the formats differ in which ones they leave out."""
    return [Objective.from_stored(objective).model_dump() for objective in objectives]


def _package_versions() -> dict[str, str]:
    """Return the versions of Python and of those of PACKAGES that are installed."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _ray_job_id() -> str | None:
    """Return the id of the Ray job that this process runs in, if it does."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_id: str | None = job_config.get("metadata", {}).get("job_submission_id")
    return job_id


def resume(
    spec: Spec,
    journal: Journal,
    make_sampler: MakeSampler = named_sampler,
    on_stale: OnStale = OnStale.RERUN,
    earlier: Sequence[EarlierSweep] = (),
    staleness: Staleness | None = None,
) -> tuple[Coordinator, Attempt | None]:
    """Take up a sweep where its ledger ends. Return the coordinator, and the first attempt if anything is left to run.

    `earlier` are the sweeps that the search learns from. A caller that needs the sweep's `staleness` again may give it.
    """
    spec_owner.require_owner(spec, journal.store, journal.history)
    configurations = stored_trials.stored_configurations(spec, journal.history)
    staleness = staleness or Staleness.of(spec, journal.store, journal.history)
    members = stored_trials.members(configurations, journal.history)
    records = [record for record, _ in members]
    read_again(journal, records, spec.settings.objective)
    stale_trials.review_evaluations(EvaluationReview(spec, journal.history, staleness), members, on_stale, journal.emit)
    stale = staleness.among(members)
    if on_stale is OnStale.RERUN:
        planned_records = [member.as_planned() for member in members]
        stale |= trials_lacking_weights(planned_records, spec.evaluations, spec.settings.objective, spec.replicates)
    to_refresh = trials_to_rerun(spec, records, stale) if on_stale is OnStale.RERUN else {}
    counts = Counter("refreshed" if record.id in to_refresh else _treatment(record, spec) for record in records)
    refreshing.finish_moving(journal)
    if to_refresh:
        stale_trials.require_rerun_is_possible(spec, journal, to_refresh)
        stale_trials.rerun(journal, to_refresh, stale, len(records))

    earlier_ids = spec.new_earlier_ids(member.spec for member in members)
    recorder = RunRecorder(spec, journal, [record.id for record in records], earlier_ids)
    recorder.begin_if_edited()
    stale_trials.remember_unchanged(journal, staleness)
    if stale and on_stale is OnStale.ACCEPT:
        stale_trials.accept(journal, staleness, [member for member in members if member.record.id in stale])
    record_named_files(journal, members)
    planner = Planner(spec, journal.history, recorder.emit, make_sampler, earlier)
    planner.restore(configurations, staleness.as_donor(spec, members))
    searches = StoredSearches(spec, journal.history, (trials[0] for trials in configurations))
    first = planner.next()
    if first:
        recorder.begin()
        expected_total = stored_trials.expected_total(spec, [member.as_planned() for member in members], searches)
        counts["new"] = max(expected_total - len(records), 0)
    else:  # the unfinished trials stay so, unless their stored reports have just got them pruned
        done = [trial for trial in planner.trials.values() if stored_trials.is_done(trial.record, spec.settings)]
        counts = Counter(reused=len(done))

    leaves_stale = bool(stale) and on_stale is OnStale.LEAVE
    if leaves_stale:
        log.warning(*warning(stale, len(records)))
    opening = f"Sweep {spec.settings.name}: {_tally(counts, is_open_ended=bool(first) and searches.is_open)}."
    if first and first.evaluation:
        opening += " Stored weights are evaluated."
    log.info(opening if first else f"{opening} {_why_nothing_runs(planner, leaves_stale)}")

    coordinator = Coordinator(journal, planner)
    coordinator.drop_checkpoints(*planner.trials.values())  # after a lower `keep`, or a kill before a deletion
    journal.flush()
    return coordinator, first


def _treatment(record: TrialRecord, spec: Spec) -> str:
    """Return the word for what this run does with a stored trial that is not refreshed."""
    if stored_trials.is_done(record, spec.settings):
        return "reused"
    return "retried" if record.state == "failed" else "continued"


def _tally(counts: Counter[str], is_open_ended: bool) -> str:
    words = ["reused", "refreshed", "continued", "retried"]
    if not counts["refreshed"]:
        words.remove("refreshed")
    new = f"and new trials {OPEN_ENDED}" if is_open_ended else f"{counts['new']:,} new"
    return ", ".join([*(f"{counts[word]:,} {word}" for word in words), new])


def _why_nothing_runs(planner: Planner, leaves_stale: bool) -> str:
    if planner.ended_by:
        return f"Nothing more runs until {planner.ended_by} is raised."
    if planner.on_target:
        return f"Nothing to run. Trial {planner.on_target.record.id} has reached the target."
    return "Only the stale trials are left to run." if leaves_stale else "Nothing to run."
