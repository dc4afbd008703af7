"""Tells whether a program that was given a checkpoint has gone on from it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass
class Course:
    """The ends of a curve, with the positions that the program itself gave for them."""

    first: list[float] = field(default_factory=list)
    last: list[float] = field(default_factory=list)
    first_number: float | None = None
    last_number: float | None = None
    count: int = 0
    rising: bool = True  # whether its positions tell anything

    def add(self, position: Sequence[float], number: float) -> None:
        if not self.count:
            self.first_number = number
        if position:
            self.rising &= not self.last or (len(position) == len(self.last) and list(position) >= self.last)
            self.first, self.last = self.first or list(position), list(position)
        self.last_number, self.count = number, self.count + 1

    def skips(self, position: Sequence[float]) -> bool:
        """Whether an evaluation is missing between the last one and this, by their usual distance."""
        if not self.rising or len(position) != len(self.last):
            return False
        for first, last, now in zip(self.first, self.last, position, strict=True):
            stride = (last - first) / (self.count - 1) if self.count > 1 else last
            if now - last > 1.5 * max(stride, float(now).is_integer() and float(last).is_integer()):
                return True
        return False


class Verdict(enum.Enum):
    NEW = enum.auto()
    REPEATED = enum.auto()
    DOUBTED = enum.auto()  # the next one will tell
    RESTARTED = enum.auto()


class Continuation:
    """`was_read` says whether the checkpoint's files have been read, or None where the disk does not record that."""

    def __init__(self, course: Course, step: int, was_read: Callable[[], bool | None]) -> None:
        self._course, self._step, self._was_read = course, step, was_read
        self._resumed = self._doubted = False

    def judge(self, position: Sequence[float], number: float, step: int | None) -> Verdict:
        """For each evaluation, until one is new."""
        course, at = self._course, list(position)
        tells = course.rising and bool(course.last) and (course.first < course.last or course.count <= 2)
        if tells and len(at) == len(course.last):
            return self._by_position(at, number)
        if not self._resumed and self._began_anew(number):
            return Verdict.RESTARTED
        self._resumed = True
        # Without its position, it is an evaluation before the training goes on.
        behind = step is not None and step <= self._step and not course.count
        return Verdict.REPEATED if tells or behind else Verdict.NEW

    def _by_position(self, at: list[float], number: float) -> Verdict:
        course = self._course
        if at > course.last:
            return Verdict.NEW
        if self._doubted:
            return Verdict.RESTARTED
        if self._resumed or at > course.first:
            self._resumed = True
            return Verdict.REPEATED
        if self._began_anew(number):
            return Verdict.RESTARTED
        self._doubted = course.first < course.last  # some evaluate what they have loaded, and call that epoch 0
        return Verdict.DOUBTED if self._doubted else Verdict.REPEATED

    def _began_anew(self, number: float) -> bool:
        if (read := self._was_read()) is not None:
            return not read
        course = self._course
        return number == course.first_number and (course.count == 1 or number != course.last_number)
