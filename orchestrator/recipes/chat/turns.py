"""A conversation as the recipe holds it, whatever layout it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.faults import Place

Message = dict[str, Any]  # as chat templates take it
REASONING = ("reasoning_content", "reasoning", "thinking")  # data and templates each use one of these


@dataclass(slots=True)
class Turn:
    """One answer, with all that came since the one before."""

    prompt: str
    answer: str
    system: str = ""  # of the conversation, if this turn begins it
    context: list[Message] | None = None  # in place of the prompt, unless that is one plain message of the user's
    extras: Message = field(default_factory=dict)  # the answer's further keys: tool calls, reasoning and the like
    learned: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    raw: bool = False  # the answer is a whole text, which no template frames

    @property
    def before(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if self.context is None else self.context

    @property
    def is_plain(self) -> bool:
        return self.context is None and not self.extras and not self.options

    @property
    def follows_a_prompt(self) -> bool:
        """Otherwise it goes on with an exchange, as after a tool's result."""
        return self.context is None or (bool(self.context) and self.context[0]["role"] != "tool")


@dataclass(slots=True)
class Record:
    """One row of the data."""

    place: Place
    turns: list[Turn]
    cells: dict[str, str] = field(default_factory=dict)  # for the predictions table


def messages_of(system: str, turns: Sequence[Turn]) -> list[Message]:
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        messages += [*turn.before, {"role": "assistant", "content": turn.answer, **turn.extras}]
    return messages


def options_of(turns: Sequence[Turn]) -> dict[str, Any]:
    return {name: value for turn in turns for name, value in turn.options.items()}


def exchanges(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Each is a prompt with all that answers it, so that a tool's result never loses its call."""
    found: list[list[Turn]] = []
    for turn in turns:
        if turn.follows_a_prompt or not found:
            found.append([])
        found[-1].append(turn)
    return found
