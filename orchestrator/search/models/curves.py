"""What a partial learning curve says of its end."""

import bisect
import math
from collections.abc import Sequence

from orchestrator.search.schedulers.base import SLACK, Candidate

LEAST_RUN = 0.2  # of a run, before its own curve is believed
TAKE_OFF = 0.03  # of the way to the best, before which a curve counts as flat
LONGEST_PLATEAU = 0.5  # of a run
SLOWEST = 0.4  # the least share of its recent pace that a curve is taken to keep
STILL = 0.002, 0.05  # of its own value, and of how far apart curves start


def is_hopeless(trial: Candidate, best: float, end: float) -> bool:
    """Extrapolated at its recent pace, it would not catch the best."""
    scores, progress = trial.scores, trial.progress
    if len(scores) < 4 or trial.reached < LEAST_RUN * end * SLACK:
        return False
    flat = scores[0] - scores[-1] < TAKE_OFF * (scores[0] - best)
    if flat and trial.reached < LONGEST_PLATEAU * end:  # its pace says nothing before it has started to learn
        return False
    back = len(scores) - 1 - max(2, len(scores) // 3)
    span = trial.reached - progress[back]
    pace = (scores[back] - scores[-1]) / span if span > 0 else math.inf
    since_start = (scores[0] - scores[back]) / (progress[back] - progress[0] or math.inf)
    if 0 < pace < since_start:  # it is slowing down, and will go on doing so
        pace *= max(pace / since_start, SLOWEST)
    return scores[-1] - max(pace, 0) * max(end - trial.reached, span) > best


def stuck(curves: Sequence[Sequence[float]], scores: Sequence[float]) -> list[bool]:
    """Which of them have not moved from a value that they share with two more.

    Models that learn nothing all stay at the loss of a guess. Early on that often beats the ones that will learn.
    """
    starts = sorted(curve[0] for curve in curves if curve)
    spread = STILL[1] * (starts[len(starts) * 3 // 4] - starts[0]) if starts else 0
    bars = [min(STILL[0] * abs(score), spread) for score in scores]
    still = [
        len(curve) > 2 and max(*curve[:3], score) - min(*curve[:3], score) < bar
        for curve, score, bar in zip(curves, scores, bars, strict=True)
    ]
    levels = sorted(score for score, flag in zip(scores, still, strict=True) if flag)
    return [
        flag and bisect.bisect(levels, score + bar) - bisect.bisect(levels, score - bar) > 2
        for flag, score, bar in zip(still, scores, bars, strict=True)
    ]
