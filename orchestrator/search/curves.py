"""What a partial learning curve says of its end."""

import math
from collections.abc import Sequence

from orchestrator.search.schedulers.base import SLACK, Candidate

LEAST_RUN = 0.2  # of a run, before its own curve is believed
TAKE_OFF = 0.03  # of the way to the best, before which a curve counts as flat
LONGEST_PLATEAU = 0.5  # of a run
SLOWEST = 0.4  # the least share of its recent pace that a curve is taken to keep
STILL = 0.1, 0.005  # of how far lively curves move, and of its own value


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
    """Which of them have not moved while others have.

    A model that learns nothing stays at the loss of a guess. Early on that often beats the ones that will learn.
    """
    moves = [max(curve[:3]) - min(curve[:3]) if len(curve) > 2 else math.inf for curve in curves]
    known = sorted(move for move in moves if move < math.inf)
    little = STILL[0] * known[len(known) * 3 // 4] if len(known) > 2 else 0
    return [
        move < little and move < (bar := min(little, STILL[1] * abs(curve[0]))) and abs(curve[0] - score) < 3 * bar
        for curve, score, move in zip(curves, scores, moves, strict=True)
    ]
