"""Finds out which parts of a conversation a chat template leaves out.

Templates ignore what they do not know, without a word. So each part is replaced by a unique probe, and the probes that
are missing from the rendered text are reported.
"""

import contextlib
import json
from typing import NamedTuple

from orchestrator.data.cells import Warn
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.rendering import Renderer, replace_in_calls
from orchestrator.recipes.chat.turns import REASONING_KEYS, Message, TemplateOptions

REASONING_NAME = "reasoning (such as reasoning_content)"
THINK_END = "</think>"  # many templates cut an answer there
STANDARD_KEYS = {"role", "content", "tool_calls", "tool_call_id"}
MAX_CACHED_SHAPES = 1000


class ConversationPart(NamedTuple):
    """Something that a template may leave out."""

    name: str  # as messages to the user call it
    is_essential: bool = False  # whether the row is of no use without it


LAST_REASONING = ConversationPart(REASONING_NAME)
EARLIER_REASONING = ConversationPart(f"{REASONING_NAME} in earlier turns")
TOOL_CALL = ConversationPart("tool call", is_essential=True)
TOOL_RESULT = ConversationPart("tool result", is_essential=True)
TEXT_BESIDE_CALL = ConversationPart("text beside a tool call")


class OmissionChecker:
    """Checks conversations against one template, and probes only once for those of one structure (see `_shape_of`)."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._omissions_by_shape: dict[str, list[ConversationPart]] = {}

    def check(self, messages: list[Message], options: TemplateOptions, warn: Warn) -> None:
        """Warn of each part that the template leaves out. Raises Invalid if one of them is essential."""
        shape = _shape_of(messages, options)
        if shape not in self._omissions_by_shape:
            if len(self._omissions_by_shape) > MAX_CACHED_SHAPES:
                self._omissions_by_shape.clear()
            self._omissions_by_shape[shape] = self._find_omissions(messages, options)
        for part in self._omissions_by_shape[shape]:
            fault = f"the model's chat template leaves out this row's {part.name}"
            if part in (TOOL_CALL, TOOL_RESULT):
                raise Invalid(f"{fault}. Use a model whose template can spell such calls")
            if part.is_essential:
                raise Invalid(fault)
            warn(fault)

    def _find_omissions(self, messages: list[Message], options: TemplateOptions) -> list[ConversationPart]:
        """Return each kind of part that does not show in the rendered text, and each option that has no effect."""
        probes = _Probes()
        probed = [
            probes.substitute(message, is_last=index == len(messages) - 1) for index, message in enumerate(messages)
        ]
        text = self._renderer.render(probed, options)
        omissions = probes.missing_from(text)
        if LAST_REASONING in omissions and EARLIER_REASONING in omissions:  # the first one's warning covers both
            omissions.remove(EARLIER_REASONING)
        for name in options:
            # A variable that the template mentions may just have its default value here.
            if name != "tools" and name in str(self._renderer.tokenizer.chat_template):
                continue
            other_options = {key: value for key, value in options.items() if key != name}
            with contextlib.suppress(Invalid):
                if self._renderer.render(probed, other_options) == text:
                    omissions.append(ConversationPart(name))
        return omissions


def _shape_of(messages: list[Message], options: TemplateOptions) -> str:
    """Return a cache key that holds all that decides what a template leaves out, and none of the texts."""
    message_shapes: list[list[object]] = []
    for message in messages:
        has_content = bool(message["content"].strip())
        has_inline_reasoning = THINK_END in message["content"]
        call_count = len(message.get("tool_calls", ()))
        message_shapes.append([message["role"], has_content, has_inline_reasoning, call_count, *message.keys()])
    return json.dumps([message_shapes, options | {"tools": "tools" in options}], default=str)


class _Probes:
    """Hands out unique texts to stand for parts of a conversation, and remembers which stands for what."""

    def __init__(self) -> None:
        self._part_by_probe: dict[str, ConversationPart] = {}

    def _new(self, part: ConversationPart) -> str:
        probe = f"probe{len(self._part_by_probe) + 1}x"
        self._part_by_probe[probe] = part
        return probe

    def substitute(self, message: Message, is_last: bool) -> Message:
        """Return a copy of the message with a probe in place of each of its parts."""
        role = message["role"]
        probed = replace_in_calls(message, "name", lambda _: self._new(TOOL_CALL))
        if role == "tool":
            probed["content"] = self._new(TOOL_RESULT)
        elif message["content"].strip():
            plain_text = ConversationPart(f"{role} message", is_essential=role != "system")
            probed["content"] = self._new(TEXT_BESIDE_CALL if "tool_calls" in message else plain_text)

        reasoning = LAST_REASONING if is_last else EARLIER_REASONING
        if REASONING_KEYS[0] in message:
            probed |= dict.fromkeys(REASONING_KEYS, self._new(reasoning))
        elif role == "assistant" and THINK_END in message["content"]:
            probed["content"] = f"<think>{self._new(reasoning)}{THINK_END}{probed['content']}"

        further_keys = message.keys() - {*STANDARD_KEYS, *REASONING_KEYS}
        if role == "tool":
            further_keys.discard("name")
        for key in sorted(further_keys):
            probed[key] = self._new(ConversationPart(key))
        return probed

    def missing_from(self, text: str) -> list[ConversationPart]:
        """Return each kind of part, once, that has a probe which the text lacks."""
        return list(dict.fromkeys(part for probe, part in self._part_by_probe.items() if probe not in text))
