"""Decides what a report means for its trial, and how it is answered. `sweep debug` judges reports by the same rules.

`objectives` is always the names of the objectives' metrics.
"""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.core.messages import Action, Reported
from orchestrator.core.records import Report, StateChange, Warned
from orchestrator.core.scoring.objective import diverged_metric
from orchestrator.core.scoring.state import divergence_error, missing_objective_error
from orchestrator.driver.policies.stops import is_external_pause


class Reply(NamedTuple):
    """What a worker is told after a report, apart from what only step sharing knows."""

    action: Action
    save_weights: bool
    delivers_ending: bool = False  # the worker learns of its ending from this reply, and needs no separate notice
    has_reusable_state: bool = False  # the trial stops here in a state from which other trials could go on
    tells_forks: bool = False  # the answer lists the steps at which to save for other trials


def repeats_last_report(message: Reported, earlier: Sequence[Report]) -> bool:
    """Tell whether a function has only returned what it last reported. That report stands, with its weights."""
    if not message.returned or not earlier:
        return False
    return message.report.metrics.items() <= earlier[-1].metrics.items()


def self_resume_warning(message: Reported, earlier: Sequence[Report], first_step: float) -> Warned | None:
    """Return a warning if a trial that was started from nothing seems to have resumed from files of its own.

    `first_step` is the step of an earlier attempt's first report, or infinity if there was none.
    """
    report = message.report
    if earlier or message.returned or report.step <= first_step:
        return None
    text = (
        f"Trial {report.id} had no checkpoint, yet went on at step {report.step}, perhaps from its "
        "own files. Its score leaves out the earlier steps. Have it save where the sweep takes checkpoints."
    )
    return Warned(id=report.id, text=text, topic="resumed by itself")


def fatal_ending(
    report: Report, earlier: Sequence[Report], objectives: Sequence[str], must_have_objective: bool
) -> StateChange | None:
    """Return how the trial ends if it cannot go on from this report: it has diverged, or it lacks its objective.

    `must_have_objective` is false for a recipe that may give its objective only in a later report.
    """
    diverged = diverged_metric(report.metrics, objectives)
    if diverged is not None:
        return StateChange(id=report.id, state="diverged", error=divergence_error(report, diverged))
    missing = [metric for metric in objectives if metric not in report.metrics]
    if not missing or not must_have_objective:
        return None
    # A trial that has given the objective before may leave it out of some reports.
    if any(missing[0] in other.metrics for other in earlier):
        return None
    return StateChange(id=report.id, state="failed", error=missing_objective_error(objectives, [*earlier, report]))


def was_judged_before(message: Reported, judged_until: float) -> bool:
    """Tell whether a report is replayed from another trial, at a progress where this trial was judged already.

    A trial that starts from another's checkpoint first replays that trial's reports. `judged_until` is the progress up
    to which the scheduler had judged the trial's own reports before.
    """
    return message.inherited and message.report.progress <= judged_until


def verdict_applies(verdict: Action, message: Reported, ending: StateChange | None) -> bool:
    """Tell whether the scheduler's verdict on a report stops or pauses the trial.

    It does not if the worker is not waiting for an answer, or if this is its last report anyway. `ending` is how the
    attempt has already been asked to end. A pause for an outside cause, such as an interrupt, gives way to the verdict,
    or the trial would pass this rung unjudged. Any other ending holds.
    """
    if verdict == Action.CONTINUE or not message.waits or message.last:
        return False
    return ending is None or is_external_pause(ending)


def reply_to(
    message: Reported,
    recorded: Report,
    *,
    ending: StateChange | None,
    action: Action,
    is_scored: bool,
    can_pause: bool = True,
) -> Reply:
    """Return what the worker is told once its report has been recorded.

    Args:
        recorded: The report as it was stored. It names weights only if they are wanted, and its `saves` says whether
            the trial has ever offered a way to save.
        ending: How the attempt is to end, if it has been asked to.
        action: What that ending asks of the worker.
        is_scored: Whether the report has a finite value for every objective.
        can_pause: Whether the trial would go on from a checkpoint.
    """
    save_weights = bool(recorded.weights)
    if ending is None:
        return Reply(action=action, save_weights=save_weights, tells_forks=message.waits)
    can_save_only_later = can_pause and recorded.saves and not message.report.saves
    if is_external_pause(ending) and can_save_only_later:
        return Reply(action=Action.CONTINUE, save_weights=save_weights)  # it pauses at its next call that can save
    return Reply(
        action=action,
        save_weights=save_weights,
        delivers_ending=message.waits,
        has_reusable_state=is_scored and not message.last and not message.inherited,
        tells_forks=message.waits,
    )
