"""Decides which of two requests to stop a trial holds, and how long the trial has before its workers are killed.

A request is an "ending": the state change that the attempt is to end with. All times are in seconds.
"""

from orchestrator.core.records import StateChange

GRACE = 5.0  # for a trial to reach a report or a heartbeat, once it has been asked to stop
GRACE_TO_SAVE = 60.0  # for a trial that is known to save, so that waiting keeps its work
GRACE_WHILE_SAVING = 1800.0  # is added while a checkpoint is being written
GRACE_ON_DRAIN = 600.0  # applies if Ray knows of no deadline for the node
EXTERNAL_REASONS = ("interrupt", "drain", "outage", "budget", "share")


def is_external_pause(ending: StateChange | None) -> bool:
    """Tell whether an ending is a pause that has nothing to do with the trial's own results."""
    return ending is not None and ending.reason in EXTERNAL_REASONS


def overrides(new: StateChange, current: StateChange | None) -> bool:
    """Tell whether a new request to stop replaces the one that the attempt has already.

    The first request normally holds. A pause for a drain, an outage or another's share gives way to any other request,
    since the trial would otherwise go on in this run. The user's cancellation replaces any pause.
    """
    if current is None or current.reason in ("drain", "outage", "share"):
        return True
    return new.reason == "request" and current.state == "paused"


def drain_overrides(current: StateChange | None) -> bool:
    """Tell whether a pause for a draining node replaces the request that the attempt has already."""
    return current is None or current.reason in ("outage", "share")


def grace_period(will_save: bool) -> float:
    """Return how long a trial has to stop. It gets longer if it will save a checkpoint first."""
    return GRACE_TO_SAVE if will_save else GRACE


def drain_grace_period(node_seconds_left: float | None) -> float:
    """Return how long a trial has to leave a draining node: all the time that the node has left, if it is known."""
    if node_seconds_left is None:
        return max(GRACE_ON_DRAIN, GRACE)
    return max(node_seconds_left, GRACE)


def deadline_after_checkpoint(deadline: float, now: float) -> float:
    """Return the deadline of a trial that has just stored a checkpoint, and may still need a moment to end."""
    return max(deadline, now + GRACE)


def deadline_during_outage(deadline: float, now: float, outage_seconds: float) -> float:
    """Return a stopping trial's deadline, put off while the store is down, since it may be waiting to upload files."""
    if outage_seconds > 2 * GRACE:
        return max(deadline, now + GRACE_TO_SAVE)
    return deadline


def is_overdue(deadline: float, now: float, is_saving: bool) -> bool:
    """Tell whether a trial has had its time to stop, so that its workers must be killed."""
    if is_saving:
        return now > deadline + GRACE_WHILE_SAVING
    return now > deadline


def time_limit_ending(
    trial_id: str, current: StateChange | None, seconds_used: float, limit: float | None
) -> StateChange | None:
    """Return the cancellation of a trial that has run past limits.trial_time, unless it has been given that already."""
    if not limit or seconds_used <= limit:
        return None
    if current is not None and current.reason == "trial_time":
        return None
    error = f"The trial ran past limits.trial_time, {limit:g} s."
    return StateChange(id=trial_id, state="cancelled", reason="trial_time", error=error, verdict=limit)
