"""Defines a conversation as the recipe holds it, whatever layout it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.faults import Place

Message = dict[str, Any]  # as chat templates take it
TemplateOptions = dict[str, Any]  # variables for a chat template, such as `tools`
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each data set and each template uses one of these


@dataclass(slots=True)
class Turn:
    """One answer, with all that came since the previous answer. Prepared data stores the fields in this order.

    Attributes:
        system: The conversation's system text, if this turn begins the conversation.
        context: The messages before the answer, in place of `prompt`, unless they are one plain message of the user's.
        extras: The answer's further keys: tool calls, reasoning and the like.
        learned: Whether the answer's tokens count in the loss.
        options: The variables for the chat template, such as `tools`. A row keeps them on its last turn.
        raw: Whether the answer is a whole text, which no template frames.
    """

    prompt: str
    answer: str
    system: str = ""
    context: list[Message] | None = None
    extras: Message = field(default_factory=dict)
    learned: bool = True
    options: TemplateOptions = field(default_factory=dict)
    raw: bool = False

    @property
    def messages_before_answer(self) -> list[Message]:
        """The context, or else the prompt as a message of the user's."""
        if self.context is None:
            return [{"role": "user", "content": self.prompt}]
        return self.context

    @property
    def is_plain(self) -> bool:
        """Whether the turn is only a prompt and an answer, both of them text."""
        return self.context is None and not self.extras and not self.options

    @property
    def starts_exchange(self) -> bool:
        """Whether the answer follows a new prompt, and not a tool's result or another answer."""
        if self.context is None:
            return True
        return bool(self.context) and self.context[0]["role"] != "tool"


@dataclass(slots=True)
class Record:
    """One row of the data."""

    place: Place
    turns: list[Turn]
    cells: dict[str, str] = field(default_factory=dict)  # for the predictions table


def messages_of(system: str, turns: Sequence[Turn]) -> list[Message]:
    """Return the conversation as the list of messages that a chat template takes."""
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        messages.extend(turn.messages_before_answer)
        messages.append({"role": "assistant", "content": turn.answer, **turn.extras})
    return messages


def options_of(turns: Sequence[Turn]) -> TemplateOptions:
    """Return the template options of all the turns. Where they disagree, the later turn wins."""
    return {name: value for turn in turns for name, value in turn.options.items()}


def group_exchanges(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Group the turns into prompts with all that answers them, so that a tool's result never loses its call."""
    exchanges: list[list[Turn]] = []
    for turn in turns:
        if turn.starts_exchange or not exchanges:
            exchanges.append([])
        exchanges[-1].append(turn)
    return exchanges
