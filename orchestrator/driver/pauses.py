"""Times the pauses that save, so that a scheduler can go without a checkpoint that costs more than it keeps."""

import statistics
import time
from collections import deque

from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner

CHEAP = 0.25  # seconds. Below this, timing decides nothing, so that a search stays repeatable


class Pauses:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._seconds = planner, deque[float](maxlen=5)

    def begin(self, attempt: Attempt) -> None:
        """Call when a scheduler has given the attempt its ending."""
        if not attempt.ending or attempt.ending.state != "paused" or attempt.spec.recipe.saves_unasked:
            return
        now, trial = time.monotonic(), attempt.trial
        if len(self._seconds) > 1 and (pause := statistics.median_low(self._seconds)) > CHEAP:
            attempt.unsaved = not self._planner.scheduler(trial).is_worth_saving(trial, now - attempt.started, pause)
        attempt.paused_at = 0.0 if attempt.unsaved else now

    def saved(self, attempt: Attempt) -> None:
        if attempt.paused_at:
            self._seconds.append(time.monotonic() - attempt.paused_at)
