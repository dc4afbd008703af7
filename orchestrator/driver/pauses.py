"""Times the pauses that save, so that a scheduler can go without a checkpoint that costs more than it keeps."""

import statistics
import time
from collections import deque

from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner

CHEAP_SECONDS = 0.25  # a pause that is quicker always saves, so that timing noise cannot change a search
RECENT_PAUSES = 5


class PauseTimer:
    """Measures how long it takes from a scheduler's pause until the trial's checkpoint is stored."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_PAUSES)

    def note_verdict(self, attempt: Attempt) -> None:
        """Decide whether an attempt that a scheduler has just paused saves, and if so start timing that save.

        The decision goes into `attempt.unsaved`. An attempt always saves until two pauses have been timed. Nothing is
        decided for a pruned attempt, or for a program that saves when it likes.
        """
        is_pause = attempt.ending is not None and attempt.ending.state == "paused"
        if not is_pause or attempt.spec.recipe.saves_unasked:
            return
        now = time.monotonic()
        if len(self._recent_seconds) > 1:
            usual_seconds = statistics.median_low(self._recent_seconds)
            if usual_seconds > CHEAP_SECONDS:
                scheduler = self._planner.scheduler(attempt.trial)
                attempt.unsaved = not scheduler.is_worth_saving(attempt.trial, now - attempt.started, usual_seconds)
        attempt.paused_at = 0.0 if attempt.unsaved else now

    def note_saved(self, attempt: Attempt) -> None:
        """Record how long the attempt took from its pause to a stored checkpoint, if that pause is being timed."""
        if attempt.paused_at:
            self._recent_seconds.append(time.monotonic() - attempt.paused_at)
