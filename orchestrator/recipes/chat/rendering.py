"""Renders conversations with a model's own chat template."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.turns import Message, TemplateOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_ERROR_CHARACTERS = 200
ChatTemplate = str | dict[str, str]  # Jinja's source, or several by name


class Renderer:
    """Runs a tokenizer's chat template, and turns its failures into faults of the row."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", jinja: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        self._jinja = jinja

    def render(self, messages: Sequence[Message], options: TemplateOptions, add_generation_prompt: bool = False) -> str:
        """Return the conversation as text. Raises Invalid if the template refuses it.

        With `add_generation_prompt`, the text ends where the model would begin to write.
        """
        if any("tool_calls" in message for message in messages) and self._needs_arguments_as_text:
            to_json = functools.partial(json.dumps, ensure_ascii=False)
            messages = [replace_in_calls(message, "arguments", to_json) for message in messages]
        return self._apply_template(messages, options, add_generation_prompt)

    def _apply_template(
        self, messages: Sequence[Message], options: TemplateOptions, add_generation_prompt: bool
    ) -> str:
        """Call `apply_chat_template` on the messages as they are. Raises Invalid if that fails."""
        copies = [dict(message) for message in messages]  # some templates change them
        try:
            text: str = self.tokenizer.apply_chat_template(
                copies,
                chat_template=self._source(has_tools="tools" in options),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **options,
            )
            text.encode()  # fails on a lone surrogate, which JSON can hold and the tokenizer cannot
        except UnicodeError:
            raise Invalid("this row is not valid Unicode text") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            reason = str(error)[:MAX_ERROR_CHARACTERS].rstrip(".!")
            raise Invalid(f"the model's chat template refuses this row: {reason}") from None
        return text

    def _source(self, has_tools: bool) -> str:
        """Return the template's source. Of several, this chooses as transformers does."""
        if isinstance(self._jinja, str):
            return self._jinja
        return self._jinja["tool_use" if has_tools and "tool_use" in self._jinja else "default"]

    @functools.cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Whether the template wants a tool call's arguments as JSON text, as rendering a sample call shows.

        A few templates join the arguments to other text. Given a mapping, they fail or print it as Python does.
        """
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
        conversation: list[Message] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "{'x': 'y'}" in self._apply_template(conversation, {}, add_generation_prompt=False)
        except Invalid as error:
            return "dict" in str(error)


def replace_in_calls(message: Message, field: str, replace: Callable[[Any], str]) -> Message:
    """Return a copy of a message in which one field of each called function has been passed through `replace`."""
    calls: list[dict[str, Any]] = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        calls.append(call | {"function": function | {field: replace(function[field])}})
    return {**message, "tool_calls": calls} if calls else dict(message)
