"""Tells when the next checkpoint is due under `train.checkpoint_every`."""

import time

from orchestrator.core.config import parse_seconds
from orchestrator.training import durations
from orchestrator.training.durations import RunLength


class CheckpointTimer:
    """Follows an interval that is either a wall-clock time since the last save, or an amount of training."""

    def __init__(self, interval: str, run_length: RunLength) -> None:
        self._every_seconds: float | None = None
        self._every_steps: int | None = None
        if durations.is_wall_time(interval):
            self._every_seconds = parse_seconds(interval)
        else:
            self._every_steps = run_length.every(interval)
        self._last_save_time = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Tell whether a checkpoint is due after this step."""
        if self._every_seconds is not None:
            return time.monotonic() - self._last_save_time >= self._every_seconds
        return durations.is_due(step, self._every_steps)

    def restart(self) -> None:
        """Start a wall-clock interval anew, because a checkpoint has just been saved."""
        self._last_save_time = time.monotonic()
