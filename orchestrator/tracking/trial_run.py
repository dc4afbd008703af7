"""Writes what is new of one trial to its run. That is everything but its logged values."""

import math
import time
from typing import Any

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest, flatten
from orchestrator.tracking import naming
from orchestrator.tracking.adapter import RUN_NAME_TAG, Point, SyncNote, TrackedRun
from orchestrator.tracking.evaluations import EvaluationUpdate
from orchestrator.tracking.points import count_logged_after, to_milliseconds
from orchestrator.tracking.ray_jobs import job_tags
from orchestrator.tracking.tracked_sweep import TrackedSweep, logs_synced, status_of
from orchestrator.tracking.trial_files import push_trial_files


def push_trial_run(sweep: TrackedSweep, trial: TrialRecord, key: str, archived_sweep: str | None = None) -> None:
    """Bring the run under this key up to date with a trial that has started, and make that run if need be.

    A run that cannot be corrected by adding to it is discarded and made anew. `archived_sweep` is given when `trial`
    holds the results from before a refresh (a rerun after its code changed), and names the sweep they were moved to.
    """
    if key in sweep.runs and not archived_sweep and _is_outdated(sweep.runs[key], trial, sweep.job.max_points):
        sweep.discard_run(key)  # a tracker cannot forget a curve
    name = naming.run_name(trial, sweep.varied_keys)
    if key not in sweep.runs:
        sweep.runs[key] = sweep.adapter.create(key, trial.spans[0].start, name)
    update = _RunUpdate(sweep, trial, key=key, name=name, archived_sweep=archived_sweep)
    if update.is_needed():
        update.write()


def _is_outdated(run: TrackedRun, trial: TrialRecord, max_points: int | None) -> bool:
    """Tell whether a run must be written anew, since adding to it cannot make it right."""
    note = run.synced
    last_retraction = trial.void_reports  # a record's number
    if last_retraction > note.get("records", 0):  # the trial has taken reports back since the run was last written
        return True
    # When a trial ends, its run is filled up to `max_points`. That leaves no room if the trial later goes on.
    if "filled" in note and count_logged_after(trial, note["filled"]):
        return True
    # Logged values that were left out under a lower `max_points` cannot be put in between those that the run has.
    old_max_points = note.get("most")  # as it was when the run was made
    if not old_max_points:
        return False
    was_thinned = count_logged_after(trial, 0) > old_max_points
    return was_thinned and old_max_points < (max_points or math.inf)


def _scores_for_sorting(scored: ScoredTrial, objectives: list[Objective], is_archived: bool) -> dict[str, float]:
    """Return a trial's scores by metric, or NaN for each if the trial must not lead the tracker's table.

    Trackers sort NaN last. That is the place for an archived trial, one that cannot win, and one that was pruned with
    a score that cannot be compared to those of full runs.
    """
    scores = scored.scores(objectives)
    was_cut_short = scored.trial.state == "pruned" and not scored.is_comparable_to_full_runs
    if is_archived or was_cut_short or not scored.may_win:
        return dict.fromkeys(scores, math.nan)
    return scores


class _RunUpdate:
    """Compares one trial with the note of what its run holds, and writes what the run lacks."""

    def __init__(
        self, sweep: TrackedSweep, trial: TrialRecord, *, key: str, name: str, archived_sweep: str | None
    ) -> None:
        objectives = [Objective.from_stored(objective) for objective in sweep.latest_invocation.objective]
        scored = score_trial(trial, objectives)
        self._sweep = sweep
        self._trial = trial
        self._key = key
        self._name = name
        self._archived_sweep = archived_sweep
        self._run = sweep.runs[key]
        self._old_note = self._run.synced
        self._records_synced = self._old_note.get("records", 0)
        self._files_synced = self._old_note.get("files", self._records_synced)
        self._is_ranked = not archived_sweep and trial.id in sweep.latest_invocation.trials
        # Another objective can change a trial's state without any new record of the trial.
        derived_state = [trial.state] if trial.stored_status else []
        self._job_tags = job_tags(sweep.history.runs_that_trained(trial))
        self._listing_digest = digest([self._is_ranked, name, *derived_state, *self._job_tags.values()])
        self._scoring_report = scored.report
        self._scores = _scores_for_sorting(scored, objectives, is_archived=bool(archived_sweep))
        self._scores_digest = digest(self._scores)
        self._evaluations = EvaluationUpdate(trial, scored.report, self._old_note.get("evaluated", {}))

    def is_needed(self) -> bool:
        """Tell whether the run lacks records, files or evaluations, or has another score, name or listing."""
        return (
            self._records_synced != self._trial.count
            or self._files_synced != self._records_synced
            or self._scores_digest != self._old_note.get("scores")
            or self._listing_digest != self._old_note.get("listing")
            or bool(self._evaluations.tags)
        )

    def write(self) -> None:
        """Write the new files, status, points, params and tags, and last the note that says what the run now holds."""
        sweep = self._sweep
        trial = self._trial
        run = self._run
        points = sweep.feed(self._key).report_points(
            trial, after=self._records_synced, last_step_held=lambda metric: sweep.adapter.last_step(run, metric)
        )
        score_points = self._score_points()
        params = self._new_params()

        note = self._old_note.copy()
        note["files"] = self._files_synced
        note["logs"] = logs_synced(run)
        if (self._key, "files") not in sweep.refused:
            with sweep.tolerating_refusal(trial, "files"):
                note["copies"] = push_trial_files(sweep, trial, run, self._files_synced, self._best_checkpoint())
                note["files"] = trial.count
        # A trial that was paused by its scheduler or for other work may go on, so it is not shown as killed.
        status = "SCHEDULED" if trial.reason in ("scheduler", "share") else status_of(trial.state)
        if status != self._old_note.get("status", "RUNNING"):
            sweep.adapter.set_status(run, status, trial.spans[-1].end or time.time())
        tags = self._tags(note)

        if "sweep.shared" in tags:
            note["shared"] = True
        note["records"] = trial.count
        note["scores"] = self._scores_digest
        note["step"] = score_points[0].step if score_points else self._old_note.get("step", -1)
        note["status"] = status
        note["listing"] = self._listing_digest
        if self._evaluations.note:
            note["evaluated"] = self._evaluations.note
        if self._archived_sweep:
            note["aside"] = True
        if not self._old_note:
            note["most"] = sweep.job.max_points
        run.synced = note
        sweep.adapter.write(
            run, points + score_points + self._evaluations.points, params, tags | self._evaluations.tags
        )

    def _score_points(self) -> list[Point]:
        """Return the points for a score that has changed.

        Trackers sort by a metric's last value. So the score has a key of its own, and each new one gets a later step.
        """
        report = self._scoring_report
        if not report or self._scores_digest == self._old_note.get("scores"):
            return []
        step = max(report.step, self._old_note.get("step", -1) + 1)
        return [
            Point(key=f"best/{metric}", value=score, time=to_milliseconds(report.time), step=step)
            for metric, score in self._scores.items()
        ]

    def _new_params(self) -> dict[str, Any]:
        """Return the params that the trial's code has newly logged and, for a new run, the trial's config and params.

        A logged param that has the name of one of those goes under `logged/`, since a tracker's param cannot change.
        """
        trial = self._trial
        is_new_run = not self._old_note
        logged = {name: value for name, (number, value) in trial.logged_params.items() if number > self._records_synced}
        if not logged and not is_new_run:
            return {}
        own_keys = {key: value for key, value in flatten(trial.config).items() if value not in (None, {}, [])}
        own_keys |= trial.params
        params = {f"logged/{name}" if name in own_keys else name: value for name, value in logged.items()}
        return params | own_keys if is_new_run else params

    def _best_checkpoint(self) -> str | None:
        """Return the name of the checkpoint that goes with the score, if the store still has it."""
        report = self._scoring_report
        return report.weights if report and report.weights in self._trial.checkpoints else None

    def _tags(self, new_note: SyncNote) -> dict[str, str | None]:
        """Return the tags to write.

        None leaves a tag as it is. A tag that no longer applies is made empty, since a tag is never deleted.
        """
        trial = self._trial
        old_note = self._old_note
        tags: dict[str, str | None] = {
            "sweep.state": "stale" if self._archived_sweep else trial.state,
            "sweep.device": trial.device,
            "sweep.aside": self._archived_sweep,
        }
        name_ranking_or_job_has_changed = self._listing_digest != old_note.get("listing")
        if name_ranking_or_job_has_changed:
            tags |= self._job_tags
            tags["sweep.ranked"] = str(self._is_ranked)
            # A run that is archived, or whose trial is not in the latest search space, keeps the name that it has.
            tags[RUN_NAME_TAG] = self._name if self._is_ranked else None
        if trial.origin:  # it started from the checkpoint of another trial, the donor
            tags["sweep.shared"] = f"{trial.shared_steps} steps from {trial.origin['donor']}"
        elif old_note.get("shared"):
            tags["sweep.shared"] = ""
        if trial.changes:
            tags["sweep.values_changed_at"] = ", ".join(str(change["step"]) for change in trial.changes)
        if trial.error or old_note.get("status") == "FAILED":
            tags["sweep.error"] = trial.error or ""
        # `sweep.checkpoint` says where the store has the best weights. It follows the run's own copies as they come and
        # go, and takes their place if the tracker has refused the files or keeps none.
        has_or_had_weights = bool(new_note.get("copies") or old_note.get("copies"))
        files_were_refused = new_note["files"] < trial.count
        if has_or_had_weights or files_were_refused or not self._sweep.adapter.keeps_files:
            store = self._sweep.store
            best = self._best_checkpoint()
            tags["sweep.checkpoint"] = store.files.address(store.checkpoint(trial.id, best)) if best else ""
        return tags
