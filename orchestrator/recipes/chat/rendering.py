"""Runs a model's chat template, and finds out where it puts the answers and what it leaves out.

Templates trim texts, write earlier turns in other ways and ignore what they do not know. So they are not read, but
given conversations with marks in them.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jinja2

from orchestrator.data.cells import Warn
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.turns import REASONING, Message, Turn, messages_of, options_of

STAND_IN = "\ue000answer\ue001"  # private-use characters, which no template treats specially
MARK = re.compile("\ue000(\\d+)\ue001")
REASONING_NAME = "reasoning (such as reasoning_content)"
EARLIER_REASONING = f"{REASONING_NAME} in earlier turns"
THOUGHT_END = "</think>"  # many templates cut an answer there
REWRITTEN = "the model's chat template rewrites the text around this row's answers, so they cannot be told from it"
Span = tuple[int, int]
Options = dict[str, Any]


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._lost: dict[str, list[tuple[str, bool]]] = {}  # by the shape of a conversation

    def render(self, messages: Sequence[Message], options: Options, opening: bool = False) -> str:
        """With `opening`, the text ends where the model would begin to write."""
        if any("tool_calls" in message for message in messages) and self._wants_text_arguments:
            messages = [_with_calls(message, arguments=_as_json) for message in messages]
        return self._apply(messages, options, opening)

    def _apply(self, messages: Sequence[Message], options: Options, opening: bool = False) -> str:
        messages = [dict(message) for message in messages]  # some templates change them
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening, **options
            )
            return str(text.encode().decode())
        except UnicodeError:
            raise Invalid("this row is not valid Unicode text") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise Invalid(f"the model's chat template refuses this row: {str(error)[:200].rstrip('.!')}") from None

    @functools.cached_property
    def _wants_text_arguments(self) -> bool:
        """A few join the arguments to other text, and then fail or print a Python mapping."""
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return "{'x': 'y'}" in self._apply([{"role": "user", "content": "Hello"}, answer], {})
        except Invalid as error:
            return "dict" in str(error)

    def answers(self, system: str, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
        """The text, and where each answer is in it. Raises Invalid."""
        messages, options = messages_of(system, turns), options_of(turns)
        text = self.render(messages, options)
        spans = None if any(turn.extras for turn in turns) else self._by_surroundings(text, messages, options)
        return text, spans or self._by_marks(text, messages, options)

    def _by_surroundings(self, text: str, messages: list[Message], options: Options) -> list[Span] | None:
        """For answers that are only text, this takes one more rendering."""
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        hollow = [x | {"content": STAND_IN} if x["role"] == "assistant" else x for x in messages]
        around = self.render(hollow, options).split(STAND_IN)
        spans, start = [], len(around[0])
        fits = len(around) == len(answers) + 1 and text.startswith(around[0]) and text.endswith(around[-1])
        for number, (answer, after) in enumerate(zip(answers, around[1:], strict=False), start=1):
            skipped = len(answer) if text.startswith(answer + after, start) else 0
            end = len(text) - len(after) if number == len(answers) else text.find(after, start + skipped)
            fits = fits and end >= start
            spans.append((start, end))
            start = end + len(after)
        return spans if fits else None

    def _by_marks(self, text: str, messages: list[Message], options: Options) -> list[Span]:
        """An answer starts where the template would have the model begin, counted from the end of an earlier text."""
        marked = [_marked(message, at) for at, message in enumerate(messages)]
        ends, rest = _marks(self.render(marked, options))
        if rest != text:
            raise Invalid(REWRITTEN)
        spans = [(0, 0)]
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            # A template takes no empty conversation, but the first answer is opened like any other.
            known, opened = _marks(self.render(marked[:at] or [marked[0] | {"content": STAND_IN}], options, at > 0))
            anchor = max(known.keys() & ends.keys(), key=lambda x: ends[x], default=-1)
            origin, lead = ends.get(anchor, 0), opened[known.get(anchor, 0) :].partition(STAND_IN)[0]
            start = max(origin + self._shared(lead, text[origin : origin + len(lead)]), spans[-1][1])
            end = ends.get(at, -1)
            if "tool_calls" in messages[at]:
                limit = min((end for other, end in ends.items() if other > at and end > start), default=len(text))
                alone = _marks(self.render(marked[: at + 1], options))[1].rstrip()
                endings = alone, alone.removesuffix(self.tokenizer.eos_token)  # which may close only the last turn
                end = next((found for x in endings if (found := _end_of_calls(text, start, limit, x)) >= 0), -1)
            if end < start:
                raise Invalid(REWRITTEN)
            spans.append((start, end))
        return spans[1:]

    def _shared(self, lead: str, text: str) -> int:
        """How far they agree, in whole tokens: `<think>` and `<tool_call>` have nothing in common."""
        common = len(os.path.commonprefix([lead, text]))  # noqa: RUF071
        if common == len(lead):
            return common
        offsets = self.tokenizer(lead, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return max((end for _, end in offsets if end <= common), default=0)

    def check(self, messages: list[Message], options: Options, warn: Warn) -> None:
        shape = [
            [x["role"], bool(x["content"].strip()), THOUGHT_END in x["content"], len(x.get("tool_calls", ())), *x]
            for x in messages
        ]
        key = json.dumps([shape, options | {"tools": "tools" in options}], default=str)
        if key not in self._lost:
            if len(self._lost) > 1000:
                self._lost.clear()
            self._lost[key] = list(self._left_out(messages, options))
        for name, is_needed in self._lost[key]:
            if is_needed:
                advice = ". Use a model whose template can spell such calls" * name.startswith("tool")
                raise Invalid(f"the model's chat template leaves out this row's {name}{advice}")
            warn(f"the model's chat template leaves out this row's {name}")

    def _left_out(self, messages: list[Message], options: Options) -> Iterator[tuple[str, bool]]:
        """What does not show in the text, each with whether the row is of no use without it."""
        probes: list[tuple[str, bool]] = []

        def probe(name: str, is_needed: bool = False) -> str:
            probes.append((name, is_needed))
            return f"probe{len(probes)}x"

        probed = []
        for at, message in enumerate(messages):
            role = message["role"]
            own = _with_calls(message, name=lambda _: probe("tool call", True))
            if message["content"].strip() and role != "tool":
                what = "text beside a tool call" if "tool_calls" in message else f"{role} message"
                own["content"] = probe(what, role != "system" and "tool_calls" not in message)
            elif role == "tool":
                own["content"] = probe("tool result", True)
            reasoning = EARLIER_REASONING if messages[at + 1 :] else REASONING_NAME
            if REASONING[0] in message:
                own |= dict.fromkeys(REASONING, probe(reasoning))
            elif role == "assistant" and THOUGHT_END in message["content"]:
                own["content"] = f"<think>{probe(reasoning)}{THOUGHT_END}{own['content']}"
            further = message.keys() - {"role", "content", "tool_calls", "tool_call_id", *REASONING}
            own |= {key: probe(key) for key in sorted(further) if role != "tool" or key != "name"}
            probed.append(own)
        text = self.render(probed, options)
        lost = dict.fromkeys(x for number, x in enumerate(probes, start=1) if f"probe{number}x" not in text)
        yield from (x for x in lost if x[0] != EARLIER_REASONING or (REASONING_NAME, False) not in lost)
        for name in options:
            with contextlib.suppress(Invalid):
                others = {key: value for key, value in options.items() if key != name}
                if name == "tools" or name not in str(self.tokenizer.chat_template):
                    yield from [(name, False)] * (self.render(probed, others) == text)


def _as_json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def _with_calls(message: Message, **changes: Callable[[Any], Any]) -> Message:
    """A copy, with these fields of each function that it calls changed."""
    calls = [
        call | {"function": call["function"] | {key: change(call["function"][key]) for key, change in changes.items()}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _marked(message: Message, number: int) -> Message:
    """The mark stands before the white space that a template may trim."""
    body = message["content"].rstrip()
    if "tool_calls" in message or (not body and message["role"] != "assistant"):
        return message
    return message | {"content": f"{body}\ue000{number}\ue001{message['content'][len(body) :]}"}


def _marks(text: str) -> tuple[dict[int, int], str]:
    """Where each was in the text without them, and that text."""
    parts = MARK.split(text)
    places, at = {}, 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        places[int(number)] = at = at + len(before)
    return places, "".join(parts[::2])


def _end_of_calls(text: str, start: int, limit: int, ending: str) -> int:
    """`ending` is the conversation up to those calls. It ends as they do, though their reasoning may differ."""
    if text.startswith(ending):
        return len(ending)
    for size in range(min(len(ending), 200), 7, -1):
        if (found := text.find(ending[-size:], start, limit)) >= 0:
            return found + size
    return -1
