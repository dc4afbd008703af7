"""Describes what acts on a trial at each step, which tells for how many steps two trials train alike.

Two trials that differ only in something that begins late, such as a learning rate cooldown, can share their earlier
steps. A trial's "root" is a digest of all that acts from its first step, and a "turn" is something that begins to act
later. Two trials with one root train alike until their turns differ.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.core.values import digest

ENDLESS = 2**62  # stands for an infinite step where an integer is needed


class Turn(NamedTuple):
    """Something that begins to act on training at this step, such as a cooldown."""

    step: int
    what: str


class Prefix(NamedTuple):
    """All that has acted on a trial up to some step. Trials with equal prefixes at a step are the same up to it."""

    root: str
    turns: tuple[Turn, ...]


class Stretch(NamedTuple):
    """A run of steps during which nothing new begins to act."""

    prefix: Prefix
    after: int  # the step before its first
    last: float


@dataclass(frozen=True)
class Trajectory:
    """The course of one trial's training.

    "The state at a step" means the state after that step's update, and before any evaluation there.
    """

    turns: tuple[Turn, ...] = ()  # in order
    end: float = math.inf  # its last step, where that is known
    length: int = 0  # the steps in its schedule, of which its progress is a fraction
    # The steps whose checkpoints trials of later runs may want to start from, each with a reason such as "cooldown".
    spares: dict[int, str] = field(default_factory=dict)
    cools_after: int | None = None  # the last step before the cooldown of a warmup-stable-decay schedule
    exact: bool = True  # false while the steps in an epoch or the tokens in a step are only guessed at
    root: str = ""  # a digest of all that acts from the start. It is empty for a trial that shares nothing

    @property
    def horizon(self) -> float:
        """The last step that the trial could have in common with another.

        That is its end. If the end is unknown, it is the step before its last turn, and infinite without turns.
        """
        if self.turns and self.end == math.inf:
            return self.turns[-1].step - 1
        return self.end

    def through(self, step: float) -> Prefix:
        """Return all that has acted on the trial up to and including this step."""
        return Prefix(root=self.root, turns=tuple(turn for turn in self.turns if turn.step <= step))

    def state(self, step: int) -> str:
        """Return a digest of all that has acted up to this step. Trials with equal digests are alike up to it."""
        return _state_name(self.through(step))

    @functools.cached_property
    def states(self) -> frozenset[str]:
        """Every value that `state` takes along the trial: one at the start, and a new one at each step with a turn."""
        steps = [0, *(turn.step for turn in self.turns)]
        return frozenset(self.state(step) for step in steps)

    def common(self, other: "Trajectory") -> int:
        """Return the last step up to which the two trials train alike, or 0 if there is no such finite step."""
        if not self.root or self.root != other.root:
            return 0
        last = min(self.end, other.end)
        for own_turn, other_turn in itertools.zip_longest(self.turns, other.turns):
            if own_turn != other_turn:
                first_difference = min(turn.step for turn in (own_turn, other_turn) if turn)
                last = min(last, first_difference - 1)
                break
        return int(last) if last < math.inf else 0

    def stretches(self, start: int = 0) -> Iterator[Stretch]:
        """Split the steps after `start`, up to the trial's end, at each turn, and yield the pieces in order."""
        last_steps = {min(turn.step - 1, self.end) for turn in self.turns} | {self.end}
        for last in sorted(last_steps):
            if last > start:
                yield Stretch(prefix=self.through(last), after=start, last=last)
                start = int(min(last, ENDLESS))


@functools.lru_cache(maxsize=4096)
def _state_name(prefix: Prefix) -> str:
    return digest(prefix, length=20)


def steps_to_train(trials: Iterable[tuple[Trajectory, int]]) -> int:
    """Return how many steps these trials need in all, when each step that several share is trained once.

    Each trial is given as its trajectory, whose end must be known, and the step that it has already reached.
    """
    ranges_by_prefix: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)
    for index, (trajectory, start) in enumerate(trials):
        for stretch in trajectory.stretches(start):
            owner = stretch.prefix if trajectory.root else index  # a trial without a root shares with no other
            ranges_by_prefix[owner].append((stretch.after, stretch.last))
    return int(sum(_union_length(ranges) for ranges in ranges_by_prefix.values()))


def _union_length(ranges: list[tuple[int, float]]) -> float:
    """Return how many steps lie in at least one range. Each is given by the step before its first, and its last."""
    total = 0.0
    covered_until = 0.0
    for after, last in sorted(ranges):
        total += max(last - max(after, covered_until), 0)
        covered_until = max(covered_until, last)
    return total
