"""Decides the state in which an ended attempt leaves its trial, and what else the driver must do about it.

The reason "lost" pauses a trial only to queue it again at once. It is used for any attempt that must be repeated, also
where no worker was lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.core.error_text import error_summary
from orchestrator.core.messages import AttemptEnded, Failed
from orchestrator.core.records import Checkpoint, Reason, StateChange, Warned
from orchestrator.core.scoring.objective import any_has_objectives
from orchestrator.core.scoring.state import missing_objective_error
from orchestrator.core.trial_record import TrialRecord

REQUEUE_REASONS = ("lost", "drain", "outage", "budget", "share")


@dataclass(kw_only=True, slots=True)
class EndedAttempt:
    """All that is known of an attempt when its last message arrives."""

    record: TrialRecord
    message: AttemptEnded
    objectives: Sequence[str]  # the names of their metrics
    requested: StateChange | None = None  # the ending that the driver had asked for
    error: Failed | None = None  # the first that any rank raised
    step: int = 0  # the furthest that it reached
    fork_point: Checkpoint | None = None  # the checkpoint of another trial that it started from
    was_draining: bool = False  # one of its nodes was about to go
    sweep_halted: bool = False
    retries_used: int = 0  # by the trial's earlier attempts in this run
    max_retries: int = 0


@dataclass(frozen=True, slots=True)
class Decision:
    """The trial's next state, with what the coordinator must do besides recording it."""

    change: StateChange
    uses_retry: bool = False  # the attempt counts against limits.retries
    smaller_micro_batch: int = 0  # trials of this shape take at most so many examples at once from now on
    stop_sharing: Warned | None = None  # the trial must train all its steps itself, and is given this warning
    give_up: str | None = None  # the whole sweep must end, for this reason
    warning: str | None = None  # for the console
    debug_note: str | None = None  # for the debug log


def decide(attempt: EndedAttempt) -> Decision:
    """Return what an attempt's end means. The first rule that applies wins."""
    earlier_ending = _standing_ending(attempt)
    if earlier_ending:
        return Decision(earlier_ending)
    error = attempt.error
    if error and error.lost_checkpoint:
        return Decision(_paused(attempt, "lost"))
    if error and error.smaller_micro_batch:
        return _after_out_of_memory(attempt, error)
    if attempt.message.lost:
        return _after_lost_workers(attempt)
    if error:
        return _after_error(attempt, error)
    return Decision(_clean_ending(attempt))


def is_requeued(change: StateChange, sweep_halted: bool) -> bool:
    """Tell whether a trial that has left its slot with this change goes back to the front of the queue."""
    if change.reason == "interrupt":
        return not sweep_halted  # without a halt, an update removed the trial, and a later one may have restored it
    return change.reason in REQUEUE_REASONS


def _standing_ending(attempt: EndedAttempt) -> StateChange | None:
    """Return an ending that was decided earlier and holds whatever else went wrong, or None if there is none.

    A divergence or a failure that the driver has found always holds. If the workers were lost, the user's cancellation
    holds first, then the scheduler's verdict if its checkpoints were stored, and then any request that is not the
    scheduler's.
    """
    requested = attempt.requested
    if requested is None:
        return None
    workers_lost = bool(attempt.message.lost)
    if workers_lost and requested.reason != "request":
        stored_verdict = attempt.record.ending  # the scheduler's, once the checkpoints that it needs are stored
        if stored_verdict:
            return stored_verdict
    if requested.state in ("diverged", "failed"):
        return requested
    is_from_scheduler = requested.reason in (None, "scheduler")  # a prune has no reason
    if workers_lost and not is_from_scheduler:
        return requested
    return None


def _after_out_of_memory(attempt: EndedAttempt, error: Failed) -> Decision:
    """Go on with a smaller micro batch, unless the trial was to end for good anyway."""
    if attempt.requested and attempt.requested.state != "paused":
        return Decision(attempt.requested)
    return Decision(_paused(attempt, "lost"), smaller_micro_batch=error.smaller_micro_batch)


def _after_lost_workers(attempt: EndedAttempt) -> Decision:
    """Pause the trial if the loss of its workers was expected, and otherwise spend one of its retries."""
    if attempt.was_draining:
        return Decision(_paused(attempt, "drain"))
    if attempt.sweep_halted:
        return Decision(_paused(attempt, "interrupt"))
    cause = attempt.message.lost
    return _retry(
        attempt,
        warning=f"Trial {attempt.record.id} lost its workers ({cause}). It continues on a new group.",
        final_error=f"The trial lost its workers {attempt.retries_used + 1} times: {cause}.",
    )


def _after_error(attempt: EndedAttempt, error: Failed) -> Decision:
    """Fail the trial, unless something other than the trial may be to blame for the error."""
    trial_id = attempt.record.id
    if error.void:  # an input file was written to while the trial ran, so the attempt does not count
        warning = f"{error.text} Trial {trial_id} repeats its unsaved work."
        return _retry(attempt, warning=warning, final_error=error.text)
    if error.leftover:
        note = f"Trial {trial_id} failed on a used worker, and is tried on a new one."
        return Decision(_paused(attempt, "lost"), debug_note=note)
    if error.halts:  # every other trial would meet this error too
        return Decision(_paused(attempt, "interrupt"), give_up=error.text)
    if error.diverged:
        return Decision(StateChange(id=trial_id, state="diverged", error=error.text))
    fork_point = attempt.fork_point
    if fork_point and 0 < attempt.step <= fork_point.step:  # it never got past that checkpoint, which may be at fault
        text = (
            f"Trial {trial_id} could not go on from step {fork_point.step} of trial {fork_point.id}, so it is trained "
            f"from the start: {error_summary(error.text)}"
        )
        return Decision(_paused(attempt, "lost"), stop_sharing=Warned(id=trial_id, text=text, topic="unshared"))
    return Decision(StateChange(id=trial_id, state="failed", error=error.text))


def _clean_ending(attempt: EndedAttempt) -> StateChange:
    """Return the state of a trial whose attempt raised nothing and kept its workers."""
    record = attempt.record
    if attempt.requested and attempt.message.stopped:
        return attempt.requested
    if not any_has_objectives(record.reports, attempt.objectives):
        error = missing_objective_error(attempt.objectives, record.reports, attempt.message.returned)
        return StateChange(id=record.id, state="failed", error=error)
    return StateChange(id=record.id, state="completed")


def _retry(attempt: EndedAttempt, warning: str, final_error: str) -> Decision:
    """Let the trial go on with `warning`, or fail it with `final_error` if it has used all its retries."""
    if attempt.retries_used >= attempt.max_retries:
        return Decision(StateChange(id=attempt.record.id, state="failed", error=final_error), uses_retry=True)
    return Decision(_paused(attempt, "lost"), uses_retry=True, warning=warning)


def _paused(attempt: EndedAttempt, reason: Reason) -> StateChange:
    return StateChange(id=attempt.record.id, state="paused", reason=reason)
