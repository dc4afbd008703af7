"""Times a worker's passes, and stretches them where the spec simulates a slower device."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import torch


class Clock:
    """Adds up the seconds that a device spends on each kind of work."""

    def __init__(self, device: torch.device, slowdown: float = 1.0) -> None:
        self._device = device
        self._slowdown = slowdown
        self._seconds: dict[str, float] = defaultdict(float)

    def now(self) -> float:
        """Wait until the device has done its queued work, and return the time. Other streams' transfers may go on."""
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def timing(self, name: str, slowed: bool = True) -> Iterator[None]:
        """Add the time of the enclosed work to the total under `name`.

        If `slowed`, sleep after the work until it has taken `slowdown` times as long. That sleep counts too.
        """
        started = self.now()
        yield
        if slowed and self._slowdown > 1:
            time.sleep((self.now() - started) * (self._slowdown - 1))
        self._seconds[name] += self.now() - started

    def take(self) -> dict[str, float]:
        """Return the seconds under each name since the last call, and start again from zero."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        return seconds
