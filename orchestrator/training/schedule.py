"""The learning-rate schedule, in steps. It needs no torch, so the driver can tell where two trials part."""

import math
from collections.abc import Callable
from dataclasses import dataclass

SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass(frozen=True)
class Schedule:
    shape: str
    warmup: int
    decay: int
    floor: float
    hold: int = 0  # steps at the peak, between the warmup and the decay

    @property
    def decays_after(self) -> int:
        return self.warmup + self.hold

    def factor(self, step: int) -> float:
        if step <= self.warmup:
            return step / self.warmup
        if step <= self.decays_after or self.shape == "constant":
            return 1.0
        left = SHAPES[self.shape](min(1, (step - self.decays_after - 1) / self.decay))
        return self.floor + (1 - self.floor) * left
