"""Says how each kind of ledger record changes a trial.

An "attempt" is one stay of a trial on a worker group. A report is "settled", and can give the score, once the weights
that go with it are stored or are no longer waited for. The records are described in `records`, and the fields that they
change in `trial_record`.
"""

from collections.abc import Callable
from typing import Any

from orchestrator.core import records
from orchestrator.core.trial_record import ENDED, LoggedParam, Span, TrialRecord

MAX_LOGGED_NAMES = 100  # whose latest values a trial's record holds, for constraints


def apply_record(trial: TrialRecord, record: records.Record) -> None:
    """Number the record among the trial's own, and change the trial as it says."""
    trial.count += 1
    _TRANSITIONS[type(record)](trial, record)


def _start(trial: TrialRecord, start: records.Start) -> None:
    """Begin an attempt. Reports and PBT changes past the checkpoint that it continues from are forgotten."""
    del trial.reports[start.reports :]
    _settle_all_reports(trial)  # weights that the last attempt had not stored are no longer waited for
    trial.starts += 1
    trial.changes = [change for change in trial.changes if change["reports"] < start.reports]
    if start.change:
        trial.changes.append({**start.change, "reports": start.reports, "attempt": trial.starts})
    paused_by_scheduler = trial.state == "paused" and trial.reason == "scheduler"
    if not paused_by_scheduler:  # in the results, going on after a scheduler's pause is not a new attempt
        trial.attempts += 1
    if trial.state == "failed":  # forget the micro batch sizes that were lowered to fit, since they did not help
        trial.micro_batches = {}
    _set_starting_point(trial, start)
    trial.state = "running"
    trial.reason = None
    trial.error = None
    trial.verdict = None
    trial.series = {}
    trial.device = start.device
    trial.precision = start.precision
    trial.spans.append(Span(slot=start.slot, start=start.time, number=trial.count))


def _set_starting_point(trial: TrialRecord, start: records.Start) -> None:
    """Set the step at which an attempt begins, and reset what no longer applies if it starts afresh.

    A trial starts afresh on its first start, when it has no checkpoint, and when it takes its first steps from another
    trial, the `origin`. Its clock, reads, warnings and recipe revision are then reset.
    """
    if trial.starts == 1 or not start.resumed or start.origin:
        trial.clock = 0.0
        trial.modules = {}
        trial.reads = []
        trial.warnings = {}
        trial.revision = start.revision
        trial.origin = start.origin
    if start.origin:
        trial.step = start.origin["step"]
        trial.clock = start.origin["seconds"]
    elif start.change:  # a PBT exploit
        trial.step = start.change["step"]
    elif start.resumed and trial.resume_point:
        trial.step = trial.resume_point.step
    else:
        trial.step = 0


def _report(trial: TrialRecord, report: records.Report) -> None:
    """Add a report. One that names a checkpoint cannot give the score until that checkpoint's record arrives."""
    report.settled = not report.weights
    report.number = trial.count
    trial.reports.append(report)
    trial.saves |= report.saves
    _advance(trial, report.step)


def _log(trial: TrialRecord, log: records.Log) -> None:
    log.number = trial.count
    log.attempt = trial.starts
    if log.metrics:
        trial.logs.append(log)
        if len(trial.last_logged) < MAX_LOGGED_NAMES:
            trial.last_logged.update(log.metrics)
        else:
            trial.last_logged.update((name, value) for name, value in log.metrics.items() if name in trial.last_logged)


def _log_batch(trial: TrialRecord, batch: records.LogBatch) -> None:
    """Add the logs, each with a number of its own, as if they had come one by one."""
    trial.count -= 1
    for step, metrics, time in batch.logs:
        trial.count += 1
        _log(trial, records.Log(step, metrics, time, trial.id))


def _measured(trial: TrialRecord, measured: records.Measured) -> None:
    trial.scale = [measured.steps_per_epoch, measured.tokens_per_step]
    trial.step = measured.step


def _checkpoint(trial: TrialRecord, checkpoint: records.Checkpoint) -> None:
    """Add a checkpoint. If it holds the weights of the report before it, that report can now give the score."""
    trial.checkpoints[checkpoint.name] = checkpoint
    trial.saves |= checkpoint.resumable
    _advance(trial, checkpoint.step)
    if 0 < checkpoint.reports <= len(trial.reports):
        report = trial.reports[checkpoint.reports - 1]
        if report.weights == checkpoint.name:
            report.settled = True


def _drop(trial: TrialRecord, drop: records.Drop) -> None:
    trial.checkpoints.pop(drop.name, None)
    trial.set_aside = [name for name in trial.set_aside if name != drop.name]


def _set_aside(trial: TrialRecord, record: records.SetAside) -> None:
    trial.checkpoints.pop(record.name, None)
    trial.set_aside = [*trial.set_aside, record.name]


def _artifact(trial: TrialRecord, artifact: records.Artifact) -> None:
    trial.artifacts[artifact.name] = trial.count


def _params(trial: TrialRecord, params: records.Params) -> None:
    """Add logged params. The first value of each stays, since trackers cannot change a param."""
    new = {name: LoggedParam(number=trial.count, value=value) for name, value in params.values.items()}
    trial.logged_params = new | trial.logged_params


def _verdict(trial: TrialRecord, verdict: records.Verdict) -> None:
    trial.judged = verdict


def _imported(trial: TrialRecord, imported: records.Imported) -> None:
    trial.add_modules(imported.modules)


def _used(trial: TrialRecord, used: records.Used) -> None:
    trial.add_reads(used.rows)


def _accepted(trial: TrialRecord, accepted: records.Accepted) -> None:
    """Clear every ground on which the trial was stale."""
    trial.modules = {}
    trial.reads = accepted.rows
    trial.revision = accepted.revision
    if trial.origin:
        trial.origin = {**trial.origin, "branch": {}}


def _warned(trial: TrialRecord, warning: records.Warned) -> None:
    trial.warnings.setdefault(warning.topic or warning.text, warning.text)


def _micro_batch(trial: TrialRecord, lowered: records.MicroBatch) -> None:
    trial.micro_batches.pop(lowered.shape, None)  # so that the latest comes last
    trial.micro_batches[lowered.shape] = lowered.size


def _attribution(trial: TrialRecord, attribution: records.Attribution) -> None:
    trial.attributions |= attribution.steps


def _unsaved(trial: TrialRecord, unsaved: records.Unsaved) -> None:
    for index in unsaved.reports:
        trial.reports[index].unsaved = True
    trial.cache.pop("curve", None)


def _final_weights(trial: TrialRecord, final: records.FinalWeights) -> None:
    report = trial.reports[final.report]
    report.weights = final.name
    report.unsaved = False
    report.settled = True
    trial.attributions[final.name] = report.step
    trial.cache.pop("curve", None)


def _scored_at_last(trial: TrialRecord, record: records.ScoredAtLast) -> None:
    trial.scored_at_last = True


def _series_read(trial: TrialRecord, record: records.SeriesRead) -> None:
    trial.series = record.choices


def _evaluated(trial: TrialRecord, evaluated: records.Evaluated) -> None:
    result = evaluated.result
    _put_evaluation_aside(trial, result["name"])
    trial.past_evaluations = [past for past in trial.past_evaluations if past["time"] != result["time"]]
    trial.evaluations[result["name"]] = result


def _evaluation_set_aside(trial: TrialRecord, record: records.EvaluationSetAside) -> None:
    _put_evaluation_aside(trial, record.name)


def _put_evaluation_aside(trial: TrialRecord, name: str) -> None:
    if name in trial.evaluations:
        trial.past_evaluations.append(trial.evaluations.pop(name))


def _retraction(trial: TrialRecord, retraction: records.Retraction) -> None:
    """Take back all of the trial's reports, because its program restarted from nothing or its metrics were misread.

    After a restart the steps were really trained, so they stay in `trained`, and `failed_at` keeps the progress up to
    which a scheduler need not judge the trial again. The logs so far become void too. After a misreading the reported
    steps and progress were wrong, so both are taken back.
    """
    if retraction.restarted:
        trial.failed_at = max(trial.failed_at, trial.progress)
        trial.void_logs = trial.count
        trial.clock = 0.0  # it gets all of limits.trial_time again
    else:
        trial.failed_at = -1.0
        trial.trained = max(trial.trained - trial.step, 0)
    trial.reports = []
    trial.retractions += 1
    trial.step = 0
    trial.origin = None
    trial.void_reports = trial.count


def _state_change(trial: TrialRecord, change: records.StateChange) -> None:
    """Give the trial a new state, which ends its attempt if one is running."""
    trial.judged = None
    _advance(trial, change.step)
    if change.state == "failed":
        trial.failed_at = max(trial.failed_at, trial.progress)
    trial.state = change.state
    trial.reason = change.reason
    trial.error = change.error
    trial.verdict = change.verdict
    trial.seconds += change.seconds
    trial.clock += change.seconds
    trial.add_modules(change.modules or {})
    if trial.spans and trial.spans[-1].end is None:
        trial.spans[-1].end = change.time
    # If none of its weights ever arrived, a score without weights is better than no score.
    if trial.state in ENDED and not any(report.settled for report in trial.reports):
        _settle_all_reports(trial)


def _advance(trial: TrialRecord, step: int) -> None:
    """Note that the trial has reached this step, and count the steps on the way as trained."""
    if step > trial.step:
        trial.trained += step - trial.step
        trial.step = step


def _settle_all_reports(trial: TrialRecord) -> None:
    for report in trial.reports:
        report.settled = True


_TRANSITIONS: dict[type, Callable[[TrialRecord, Any], None]] = {
    records.Start: _start,
    records.Report: _report,
    records.Log: _log,
    records.LogBatch: _log_batch,
    records.Measured: _measured,
    records.Checkpoint: _checkpoint,
    records.Drop: _drop,
    records.Artifact: _artifact,
    records.Params: _params,
    records.Verdict: _verdict,
    records.Imported: _imported,
    records.Used: _used,
    records.Accepted: _accepted,
    records.SetAside: _set_aside,
    records.Warned: _warned,
    records.MicroBatch: _micro_batch,
    records.Attribution: _attribution,
    records.Unsaved: _unsaved,
    records.FinalWeights: _final_weights,
    records.ScoredAtLast: _scored_at_last,
    records.SeriesRead: _series_read,
    records.Evaluated: _evaluated,
    records.EvaluationSetAside: _evaluation_set_aside,
    records.Retraction: _retraction,
    records.StateChange: _state_change,
    records.Abandoned: _state_change,
}
