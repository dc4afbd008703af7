"""Tells from a partial learning curve whether its trial can still win, and whether it is learning at all."""

import bisect
import math
from collections.abc import Sequence

from orchestrator.search.candidate import SLACK, Candidate

MIN_POINTS = 4  # of a curve, before it is extrapolated
MIN_RUN_SHARE = 0.2  # the fraction of a run that a trial must have done before its curve is extrapolated
PLATEAU_GAIN = 0.03  # a curve is still on its first plateau until it has come this fraction of the way to the best
LONGEST_PLATEAU = 0.5  # the fraction of a run after which a plateau no longer excuses a trial
TAKE_OFF_MARGIN = 3  # nor does it after so many times the plateau of the best completed trials
MIN_PACE_KEPT = 0.4  # the least fraction of its recent pace that a slowing curve is taken to keep

# A curve has not moved if it stays within both of these fractions.
STILL_SHARE_OF_LOSS = 0.002
STILL_SHARE_OF_SPREAD = 0.05  # of how far apart the curves start
STILL_POINTS = 3  # the first points of a curve that are compared with its loss
MIN_STUCK_TOGETHER = 3  # curves


def is_hopeless(trial: Candidate, best_loss: float, end: float, finishers: Sequence[Candidate]) -> bool:
    """Tell whether the trial would still be worse than `best_loss` at the progress `end`.

    It must be so both at its own recent pace, and if it went on like any of the `finishers`.
    Those are the best completed trials. They show the late drop of a schedule that decays, which no pace foretells.
    """
    losses = trial.running_losses
    progress = trial.progress
    if len(losses) < MIN_POINTS or trial.reached < MIN_RUN_SHARE * end * SLACK:
        return False
    # Its pace says nothing before it has started to learn.
    is_on_plateau = losses[0] - losses[-1] < PLATEAU_GAIN * (losses[0] - best_loss)
    if is_on_plateau and trial.reached < _longest_plateau(finishers, end):
        return False
    if any(final_loss_like(finisher, trial) < best_loss for finisher in finishers):
        return False

    recent_start = _recent_start(trial)
    recent_span = trial.reached - progress[recent_start]
    pace = (losses[recent_start] - losses[-1]) / recent_span if recent_span > 0 else math.inf
    earlier_span = progress[recent_start] - progress[0]
    earlier_pace = (losses[0] - losses[recent_start]) / (earlier_span or math.inf)
    if 0 < pace < earlier_pace:  # it is slowing down, and will go on doing so
        pace *= max(pace / earlier_pace, MIN_PACE_KEPT)
    remaining_span = max(end - trial.reached, recent_span)
    return losses[-1] - max(pace, 0) * remaining_span > best_loss


def final_loss_like(finisher: Candidate, trial: Candidate) -> float:
    """Return the loss at which a trial would end, if it went on as a completed trial did.

    If it has lately been catching up with that trial, as one with a higher rate does while the rate decays, it is taken
    to go on doing so at the same pace.
    """
    finisher_then = finisher.loss_at(trial.reached)
    if finisher_then is None:
        return trial.running_losses[-1]
    gap = trial.running_losses[-1] - finisher_then
    recent_start = _recent_start(trial)
    finisher_before = finisher.loss_at(trial.progress[recent_start])
    recent_span = trial.reached - trial.progress[recent_start]
    if gap > 0 and finisher_before is not None and recent_span > 0:
        gap_before = trial.running_losses[recent_start] - finisher_before
        gap -= max(gap_before - gap, 0) / recent_span * (finisher.reached - trial.reached)
    return finisher.running_losses[-1] + gap


def _recent_start(trial: Candidate) -> int:
    """Return the index at which the recent part of a curve begins. That is its last third, or at least two steps."""
    count = len(trial.running_losses)
    return max(count - 1 - max(2, count // 3), 0)


def _longest_plateau(finishers: Sequence[Candidate], end: float) -> float:
    """Return the progress up to which a flat curve may yet take off, going by when those of the finishers did."""
    if not finishers:
        return LONGEST_PLATEAU * end
    latest_take_off = 0.0
    for finisher in finishers:
        losses = finisher.running_losses
        off_plateau = losses[0] - PLATEAU_GAIN * (losses[0] - losses[-1])
        take_off = next(
            progress for progress, loss in zip(finisher.progress, losses, strict=True) if loss <= off_plateau
        )
        latest_take_off = max(latest_take_off, take_off)
    return min(TAKE_OFF_MARGIN * latest_take_off, LONGEST_PLATEAU * end)


def stuck(curves: Sequence[Sequence[float]], losses: Sequence[float]) -> list[bool]:
    """Tell for each curve whether it is stuck: it has not moved, and two more have stayed at the same level.

    `losses` has the present loss of each curve's trial. Models that learn nothing all stay at the loss of a blind
    guess. Early on, that often beats the ones that will learn, so they must be recognized.
    """
    spread_tolerance = STILL_SHARE_OF_SPREAD * _spread_of_starts(curves)
    tolerances = [min(STILL_SHARE_OF_LOSS * abs(loss), spread_tolerance) for loss in losses]
    still = [
        _has_not_moved(curve, loss, tolerance)
        for curve, loss, tolerance in zip(curves, losses, tolerances, strict=True)
    ]
    still_levels = sorted(loss for loss, is_still in zip(losses, still, strict=True) if is_still)

    def curves_still_at(loss: float, tolerance: float) -> int:
        return bisect.bisect(still_levels, loss + tolerance) - bisect.bisect(still_levels, loss - tolerance)

    return [
        is_still and curves_still_at(loss, tolerance) >= MIN_STUCK_TOGETHER
        for is_still, loss, tolerance in zip(still, losses, tolerances, strict=True)
    ]


def _spread_of_starts(curves: Sequence[Sequence[float]]) -> float:
    """Return the distance from the lowest of the curves' distinct first values to their upper quartile."""
    starts = sorted({curve[0] for curve in curves if curve})
    return starts[len(starts) * 3 // 4] - starts[0] if starts else 0.0


def _has_not_moved(curve: Sequence[float], loss: float, tolerance: float) -> bool:
    """Tell whether the first points of a curve and the trial's present loss all lie within the tolerance."""
    if len(curve) < STILL_POINTS:
        return False
    values = [*curve[:STILL_POINTS], loss]
    return max(values) - min(values) < tolerance
