"""Runs a trial's steps on the cores that the driver lends it, for as long as that makes them quicker."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

TIMED_SECONDS = 0.5  # of steps, over which a speed is measured


@dataclass
class _Timing:
    """The seconds that some steps have taken, and their tokens."""

    seconds: float = 0.0
    tokens: float = 0.0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class BorrowedThreads:
    """Sets torch's number of threads before each step.

    More threads can be slower: for a tiny model, or where another program uses those cores. So the steps are timed
    first without the loan, and after each loss the trial does without it for twice as long again.
    """

    def __init__(self, lent_cores: Callable[[], int], clock: Callable[[], float] = time.perf_counter) -> None:
        self._lent_cores = lent_cores
        self._clock = clock
        self._borrowed = 0
        self._alone = _Timing()
        self._borrowing = _Timing()
        self._seconds_alone_first = TIMED_SECONDS
        self._is_first_step = True

    @contextlib.contextmanager
    def step(self, tokens: float) -> Iterator[None]:
        """Run one step of so many tokens. Its threads stay set for an evaluation that follows."""
        may_borrow = self._alone.seconds >= self._seconds_alone_first
        borrowed = self._lent_cores() if may_borrow else 0
        self._borrow(borrowed)
        began = self._clock()
        yield
        if self._is_first_step:  # it also allocates memory and chooses kernels
            self._is_first_step = False
            return
        timing = self._borrowing if borrowed else self._alone
        timing.seconds += self._clock() - began
        timing.tokens += tokens
        if self._borrowing.seconds >= TIMED_SECONDS:
            if self._borrowing.speed < self._alone.speed:
                self._seconds_alone_first = 2 * self._alone.seconds
            self._borrowing = _Timing()

    def give_back(self) -> None:
        """Go back to the worker's own number of threads."""
        self._borrow(0)

    def _borrow(self, cores: int) -> None:
        if cores != self._borrowed:
            torch.set_num_threads(max(torch.get_num_threads() - self._borrowed + cores, 1))
            self._borrowed = cores
