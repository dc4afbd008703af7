"""Shortens an example that is too long, so that it keeps its special tokens, its system text and its question."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from orchestrator.recipes.chat.turns import Turn, group_exchanges, options_of

MIN_ROOM = 8  # tokens that even the longest system text leaves for the question and the answer

Item = TypeVar("Item")


def newest_turns(turns: Sequence[Turn], fits: Callable[[Sequence[Turn]], bool]) -> list[Turn]:
    """Return a conversation that is too long without its oldest exchanges, of which as few as possible are dropped.

    An exchange is a prompt with all that answers it. The last one always stays, even if it does not fit.
    """
    exchanges = group_exchanges(turns)

    def without_first(count: int) -> list[Turn]:
        kept = list(itertools.chain.from_iterable(exchanges[count:]))
        if count:
            kept[0] = _with_system_messages_of(turns[0], kept[0])
        kept[-1] = dataclasses.replace(kept[-1], options=options_of(turns))
        return kept

    last = len(exchanges) - 1
    dropped = bisect.bisect_left(range(last), True, lo=min(1, last), key=lambda count: fits(without_first(count)))
    return without_first(dropped)


def _with_system_messages_of(first: Turn, turn: Turn) -> Turn:
    """Return a turn that begins with the first turn's system messages, which it has if they are more than one text."""
    system_messages = list(itertools.takewhile(lambda message: message["role"] == "system", first.context or ()))
    if not system_messages:
        return turn
    return dataclasses.replace(turn, context=[*system_messages, *turn.messages_before_answer])


class Cut(NamedTuple):
    """The ranges of an exchange's tokens that are kept."""

    ranges: tuple[slice, ...]

    @classmethod
    def choose(cls, opening: int, answer_start: int, length: int, limit: int) -> "Cut":
        """Return how to cut one exchange of `length` tokens to `limit`.

        The opening, which is all before the question, is kept. Of the room that is left the question may always take
        half. It loses its middle, since an instruction stands before or after a long text. The answer loses its end.
        """
        opening = min(opening, answer_start)
        needed_room = min(MIN_ROOM, (limit + 1) // 2, length - opening)
        opening_kept = min(opening, limit - needed_room)
        room = limit - opening_kept
        question_kept = min(answer_start - opening, max(room - (length - answer_start), room // 2))
        question_start_kept = question_kept // 2
        return cls(
            ranges=(
                slice(0, opening_kept),
                slice(opening, opening + question_start_kept),
                slice(answer_start - (question_kept - question_start_kept), answer_start + room - question_kept),
            )
        )

    def apply(self, items: list[Item]) -> list[Item]:
        """Return what is kept of a list that has an item for each token."""
        return [item for kept in self.ranges for item in items[kept]]
