"""Tells whether a program that was given a checkpoint has gone on from it, or has started again from nothing."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

SKIPPING_STRIDES = 1.5  # a jump of more than this many usual distances has left out an evaluation


@dataclass
class CurveEnds:
    """The first and the last evaluation of a curve. Checkpoints store these fields by their names.

    A position is how far the program itself said that it had come, such as its epoch and its step.
    """

    first: list[float] = field(default_factory=list)  # the first position that was given
    last: list[float] = field(default_factory=list)  # the last one
    first_number: float | None = None  # the first objective's value
    last_number: float | None = None
    count: int = 0  # of evaluations
    rising: bool = True  # the positions have never gone back, so they can be relied on

    def add(self, position: Sequence[float], number: float) -> None:
        """Take note of the curve's next evaluation."""
        if not self.count:
            self.first_number = number
        self.last_number = number
        self.count += 1
        if not position:
            return
        if self.last:
            self.rising &= len(position) == len(self.last) and list(position) >= self.last
        if not self.first:
            self.first = list(position)
        self.last = list(position)

    def skips_an_evaluation(self, position: Sequence[float]) -> bool:
        """Tell whether this position is so far past the last that an evaluation between them must be missing.

        Each part of the position is compared with its mean advance so far. Return False if positions cannot be
        compared.
        """
        if not self.rising or len(position) != len(self.last):
            return False
        for first, last, current in zip(self.first, self.last, position, strict=True):
            stride = (last - first) / (self.count - 1) if self.count > 1 else last
            least_stride = 1 if float(current).is_integer() and float(last).is_integer() else 0
            if current - last > SKIPPING_STRIDES * max(stride, least_stride):
                return True
        return False


class Verdict(enum.Enum):
    """What an evaluation after a resume turns out to be."""

    NEW = enum.auto()  # it continues the curve
    REPEATED = enum.auto()  # the curve has it already
    UNDECIDED = enum.auto()  # the next one will tell
    RESTARTED = enum.auto()  # the program has ignored its checkpoint


class ResumeCheck:
    """Judges each evaluation after a resume, until one is new."""

    def __init__(self, ends: CurveEnds, resumed_step: int, was_checkpoint_read: Callable[[], bool | None]) -> None:
        """`was_checkpoint_read` returns None where the disk does not record reads."""
        self._ends = ends
        self._resumed_step = resumed_step
        self._was_checkpoint_read = was_checkpoint_read
        self._has_resumed = False
        self._is_undecided = False

    def judge(self, position: Sequence[float], number: float, step: int | None) -> Verdict:
        """Return the verdict on an evaluation, given its position, its first objective and the step that it names."""
        ends = self._ends
        positions_are_reliable = ends.rising and bool(ends.last) and (ends.first < ends.last or ends.count <= 2)
        if positions_are_reliable and len(position) == len(ends.last):
            return self._judge_by_position(list(position), number)
        if not self._has_resumed and self._has_restarted(number):
            return Verdict.RESTARTED
        self._has_resumed = True
        if positions_are_reliable:  # unlike the others it lacks a position, so it is taken to precede the training
            return Verdict.REPEATED
        # If the checkpoint recorded nothing of the curve's ends, only the named step can show a repeat.
        is_behind = step is not None and step <= self._resumed_step and not ends.count
        return Verdict.REPEATED if is_behind else Verdict.NEW

    def _judge_by_position(self, position: list[float], number: float) -> Verdict:
        """Return the verdict on an evaluation whose position can be compared with those of the curve's ends.

        Past the last position it is new, and after the first it is a repeat. At or before the first, the program has
        either restarted or only evaluated what it has loaded. If `_has_restarted` does not show a restart, the next
        evaluation decides: unless that one is new, the program has restarted.
        """
        ends = self._ends
        if position > ends.last:
            return Verdict.NEW
        if self._is_undecided:
            return Verdict.RESTARTED
        if self._has_resumed or position > ends.first:
            self._has_resumed = True
            return Verdict.REPEATED
        if self._has_restarted(number):
            return Verdict.RESTARTED
        self._is_undecided = ends.first < ends.last  # some programs evaluate what they have loaded, as epoch 0
        return Verdict.UNDECIDED if self._is_undecided else Verdict.REPEATED

    def _has_restarted(self, number: float) -> bool:
        """Tell whether the program has started from nothing, which is so if it has not read its checkpoint.

        Where that is unknown, a restart is assumed if `number`, the first objective's value, equals the curve's first
        value. A longer curve that also ended on that value gives no such evidence.
        """
        was_read = self._was_checkpoint_read()
        if was_read is not None:
            return not was_read
        ends = self._ends
        return number == ends.first_number and (ends.count == 1 or number != ends.last_number)
