"""Times a worker's passes, and makes it as slow as `pipeline.devices` says."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import torch


class Clock:
    def __init__(self, device: torch.device, slowdown: float = 1.0) -> None:
        self._device, self._slowdown = device, slowdown
        self._seconds: dict[str, float] = defaultdict(float)

    def now(self) -> float:
        """Once the device has done what it was given. Transfers on other streams are not waited for."""
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def timing(self, name: str, slowed: bool = True) -> Iterator[None]:
        started = self.now()
        yield
        if slowed and self._slowdown > 1:
            time.sleep((self.now() - started) * (self._slowdown - 1))
        self._seconds[name] += self.now() - started

    def take(self) -> dict[str, float]:
        """The seconds under each name since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
