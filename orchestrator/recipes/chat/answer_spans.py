"""Finds where a chat template puts each answer in the text that it renders.

Templates trim texts, and write earlier turns in other ways than the last. So their source is not read. They are given
the conversation a second time, with placeholders or numbered marks in it, and the two texts are compared.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.rendering import Renderer
from orchestrator.recipes.chat.turns import Message, TemplateOptions, Turn, messages_of, options_of

# These are private-use characters, which no template treats specially.
PLACEHOLDER = "\ue000answer\ue001"
MARK = re.compile("\ue000(\\d+)\ue001")
# The end of a tool call is recognized by this many of its last characters.
LONGEST_CALL_ENDING = 200
SHORTEST_CALL_ENDING = 8
NOT_LOCATED = "the model's chat template rewrites the text around this row's answers, so they cannot be told from it"


class Span(NamedTuple):
    """A range of characters."""

    start: int
    end: int


class _MarkedText(NamedTuple):
    """A rendering of marked messages, after the marks were taken out."""

    text: str
    content_ends: dict[int, int]  # where each message's content ends in the text, by the message's index


def render_with_spans(renderer: Renderer, system: str, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
    """Return the rendered conversation, and the span of each answer in it. Raises Invalid."""
    messages = messages_of(system, turns)
    options = options_of(turns)
    text = renderer.render(messages, options)
    answers_are_only_text = not any(turn.extras for turn in turns)
    if answers_are_only_text:
        spans = _locate_by_placeholders(renderer, text, messages, options)
        if spans:
            return text, spans
    return text, _MarkLocator(renderer, text, messages, options).locate()


def _locate_by_placeholders(
    renderer: Renderer, text: str, messages: list[Message], options: TemplateOptions
) -> list[Span] | None:
    """Find the answers by the text that surrounds a placeholder for each, or return None if that text differs.

    This takes only one more rendering, however many answers there are.
    """
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    with_placeholders = [
        message | {"content": PLACEHOLDER} if message["role"] == "assistant" else message for message in messages
    ]
    opening, *following_texts = renderer.render(with_placeholders, options).split(PLACEHOLDER)
    if len(following_texts) != len(answers) or not text.startswith(opening) or not text.endswith(following_texts[-1]):
        return None
    spans: list[Span] = []
    start = len(opening)
    for number, (answer, following) in enumerate(zip(answers, following_texts, strict=True), start=1):
        if number == len(answers):
            end = len(text) - len(following)
        elif text.startswith(answer + following, start):
            end = start + len(answer)
        else:  # the template has trimmed or otherwise changed the answer
            end = text.find(following, start)
        if end < start:
            return None
        spans.append(Span(start, end))
        start = end + len(following)
    return spans


class _MarkLocator:
    """Finds the answers of one conversation by a numbered mark at the end of each message's content.

    This also works for answers with reasoning or tool calls, but takes further renderings for each answer.
    """

    def __init__(self, renderer: Renderer, text: str, messages: list[Message], options: TemplateOptions) -> None:
        self._renderer = renderer
        self._text = text
        self._options = options
        self._messages = [_add_mark(message, index) for index, message in enumerate(messages)]
        whole = self._render(self._messages)
        if whole.text != text:
            raise Invalid(NOT_LOCATED)
        self._content_ends = whole.content_ends

    def locate(self) -> list[Span]:
        """Return the span of each answer. Raises Invalid if one cannot be found."""
        spans: list[Span] = []
        previous_end = 0
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            start = max(self._answer_start(index), previous_end)
            end = self._tool_calls_end(index, start) if "tool_calls" in message else self._content_ends.get(index)
            if end is None or end < start:
                raise Invalid(NOT_LOCATED)
            spans.append(Span(start, end))
            previous_end = end
        return spans

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> _MarkedText:
        return _remove_marks(self._renderer.render(messages, self._options, add_generation_prompt))

    def _answer_start(self, index: int) -> int:
        """Return where the template would have the model begin to write the answer at this index.

        Earlier turns may be written differently in a prompt than in the whole text. So the position is counted from an
        anchor: the end of the last earlier message that both of them show.
        """
        if index > 0:
            prompt = self._render(self._messages[:index], add_generation_prompt=True)
        else:  # a template takes no empty conversation, but it opens a first answer like any other
            prompt = self._render([self._messages[0] | {"content": PLACEHOLDER}])
        in_both = prompt.content_ends.keys() & self._content_ends.keys()
        anchor_in_text = 0
        anchor_in_prompt = 0
        if in_both:
            anchor = max(in_both, key=lambda earlier: self._content_ends[earlier])
            anchor_in_text = self._content_ends[anchor]
            anchor_in_prompt = prompt.content_ends[anchor]
        # The lead-in is what the prompt has between the anchor and the answer, such as the assistant's header.
        lead_in, _, _ = prompt.text[anchor_in_prompt:].partition(PLACEHOLDER)
        actual = self._text[anchor_in_text : anchor_in_text + len(lead_in)]
        return anchor_in_text + self._common_prefix_length(lead_in, actual)

    def _common_prefix_length(self, expected: str, actual: str) -> int:
        """Return how many characters two texts start with in common, counting only whole tokens of the first.

        So `<think>` and `<tool_call>` have nothing in common.
        """
        common = len(os.path.commonprefix([expected, actual]))  # noqa: RUF071
        if common == len(expected):
            return common
        encoding = self._renderer.tokenizer(expected, add_special_tokens=False, return_offsets_mapping=True)
        return max((end for _, end in encoding["offset_mapping"] if end <= common), default=0)

    def _tool_calls_end(self, index: int, start: int) -> int | None:
        """Return where the answer with tool calls at this index ends, or None. Such an answer carries no mark.

        The conversation is rendered up to that answer, and the ending of that rendering is looked for in the whole
        text, between `start`, where the answer begins, and the end of the next marked message.
        """
        later_ends = [end for later, end in self._content_ends.items() if later > index and end > start]
        search_within = Span(start, min(later_ends, default=len(self._text)))
        up_to_calls = self._render(self._messages[: index + 1]).text.rstrip()
        end = _find_same_ending(self._text, up_to_calls, search_within)
        if end is not None:
            return end
        without_eos = up_to_calls.removesuffix(self._renderer.tokenizer.eos_token)  # it may close only the last turn
        return _find_same_ending(self._text, without_eos, search_within)


def _add_mark(message: Message, index: int) -> Message:
    """Return the message with a numbered mark after its content, but before white space that a template may trim.

    Tool calls and empty prompts stay unmarked, since a template may treat them differently once they have content.
    """
    content = message["content"]
    body = content.rstrip()
    if "tool_calls" in message or (not body and message["role"] != "assistant"):
        return message
    trailing_space = content[len(body) :]
    return message | {"content": f"{body}\ue000{index}\ue001{trailing_space}"}


def _remove_marks(rendered: str) -> _MarkedText:
    """Return a rendering without its marks, and the positions that they had in what is left."""
    parts = MARK.split(rendered)
    texts = parts[0::2]
    indices = parts[1::2]
    content_ends: dict[int, int] = {}
    position = 0
    for text_before, index in zip(texts, indices, strict=False):
        position += len(text_before)
        content_ends[int(index)] = position
    return _MarkedText(text="".join(texts), content_ends=content_ends)


def _find_same_ending(text: str, shorter_rendering: str, within: Span) -> int | None:
    """Return the position in the text that corresponds to the end of a rendering of fewer messages, or None.

    That rendering need not be a prefix of the text, since templates drop earlier reasoning. It still ends alike.
    """
    if text.startswith(shorter_rendering):
        return len(shorter_rendering)
    longest = min(len(shorter_rendering), LONGEST_CALL_ENDING)
    for size in range(longest, SHORTEST_CALL_ENDING - 1, -1):
        position = text.find(shorter_rendering[-size:], within.start, within.end)
        if position >= 0:
            return position + size
    return None
