"""What acts on a trial at each step, which tells how far two trials go together."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.core.values import digest

Stretch = tuple[str, tuple["Turn", ...]]  # a root, and the turns that have been taken


class Turn(NamedTuple):
    """Something that begins to act at this step."""

    step: int
    what: str


@dataclass(frozen=True)
class Trajectory:
    """The state at a step is the one after its update, and before a built-in recipe's report there."""

    turns: tuple[Turn, ...] = ()  # in order
    end: float = math.inf  # its last step, where that is known
    length: int = 0  # of its schedule, of which its progress is a share
    spares: dict[int, str] = field(default_factory=dict)  # where trials of later runs may leave it, each with its kind
    cools_after: int | None = None  # under wsd
    exact: bool = True  # false while epochs or tokens have only been guessed at
    root: str = ""  # a digest of all that acts from the start. Empty for a trial that shares nothing

    @property
    def horizon(self) -> float:
        """The last step that it could have in common with another trial."""
        return self.turns[-1].step - 1 if self.turns and self.end == math.inf else self.end

    def through(self, step: float) -> Stretch:
        return self.root, tuple(turn for turn in self.turns if turn.step <= step)

    def state(self, step: int) -> str:
        """Trials with the same name at a step are the same up to it."""
        return _name(self.through(step))

    @functools.cached_property
    def states(self) -> frozenset[str]:
        """All the names that it passes through."""
        return frozenset(self.state(step) for step in (0, *(turn.step for turn in self.turns)))

    def common(self, other: "Trajectory") -> int:
        """The last step that the two have in common."""
        if not self.root or self.root != other.root:
            return 0
        pairs = itertools.zip_longest(self.turns, other.turns)
        apart = next((min(turn.step for turn in pair if turn) for pair in pairs if pair[0] != pair[1]), math.inf)
        last = min(apart - 1, self.end, other.end)
        return int(last) if last < math.inf else 0

    def stretches(self, start: int = 0) -> Iterator[tuple[Stretch, int, float]]:
        """From this step to the end, each with the step before its first, and its last."""
        for last in sorted({self.end, *(min(turn.step - 1, self.end) for turn in self.turns)}):
            if last > start:
                yield self.through(last), start, last
                start = int(min(last, 2**62))


@functools.lru_cache(maxsize=4096)
def _name(stretch: Stretch) -> str:
    return digest(stretch, 20)


def steps_to_train(trials: Iterable[tuple[Trajectory, int]]) -> int:
    """Of trials with known ends, each from its own step on, when every stretch is trained once."""
    spans: dict[object, list[tuple[int, float]]] = defaultdict(list)
    for at, (path, start) in enumerate(trials):
        for stretch, before, last in path.stretches(start):
            spans[stretch if path.root else at].append((before, last))
    total = 0.0
    for own in spans.values():
        reached = 0.0
        for before, last in sorted(own):
            total += max(last - max(before, reached), 0)
            reached = max(reached, last)
    return int(total)
