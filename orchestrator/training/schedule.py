"""Defines the learning-rate schedule. It needs no torch, so the driver can tell when two trials' rates differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Each maps the fraction of the decay that is done to the rate's height, from 1 at the peak to 0 at the floor.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass(frozen=True)
class Schedule:
    """A learning rate that rises linearly, stays at its peak, and then decays to a floor. Steps count from 1."""

    shape: str  # one of DECAY_SHAPES, or "constant" for no decay
    warmup: int  # in steps
    decay: int  # in steps
    floor: float  # as a fraction of the peak rate
    hold: int = 0  # the steps at the peak, between the warmup and the decay

    @property
    def decays_after(self) -> int:
        """The last step before the decay."""
        return self.warmup + self.hold

    def factor(self, step: int) -> float:
        """Return the learning rate at this step, as a fraction of the peak rate."""
        if step <= self.warmup:
            return step / self.warmup
        if step <= self.decays_after or self.shape == "constant":
            return 1.0
        done = min(1, (step - self.decays_after - 1) / self.decay)
        left = DECAY_SHAPES[self.shape](done)
        return self.floor + (1 - self.floor) * left
