"""Describes the markers of a conversation, and writes and reads them as a chat template."""

import json
import re
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.recipes.chat.sections import Data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SAVED_SETTINGS = re.compile(
    r"\{% set around = (?P<frames>\{.*?\]\}) %\}(\{% set start = (?P<start>\".*?\") %\})?\{% (if|for) "
)


class Frame(NamedTuple):
    """The texts before and after a message of one role."""

    start: str
    end: str


class Markers(NamedTuple):
    """The fixed texts with which a conversation is written."""

    frames: dict[str, Frame]  # by role
    start: str  # the special tokens with which the model expects a text to begin

    @classmethod
    def from_keys(cls, data: Data, tokenizer: "PreTrainedTokenizerBase") -> "Markers":
        """Return the markers that the `data` keys give."""
        eos = tokenizer.eos_token
        frames = {
            "system": Frame(start=data.system_start, end=eos if data.eos_after.system else ""),
            "user": Frame(start=data.prompt_start, end=eos if data.eos_after.prompt else ""),
            "assistant": Frame(start=data.answer_start, end=eos if data.eos_after.answer else ""),
        }
        return cls(frames=frames, start="".join(tokenizer.convert_ids_to_tokens(start_tokens(tokenizer))))

    @classmethod
    def from_jinja(cls, chat_template: object) -> "Markers | None":
        """Return the markers of a chat template that `to_jinja` has written, or None for any other."""
        settings = SAVED_SETTINGS.match(chat_template) if isinstance(chat_template, str) else None
        if not settings:
            return None
        frames = {role: Frame(*texts) for role, texts in json.loads(settings["frames"]).items()}
        return cls(frames=frames, start=json.loads(settings["start"] or '""'))

    def to_jinja(self) -> str:
        """Return a chat template that writes conversations with these markers."""
        return (
            f"{{% set around = {json.dumps(self.frames, ensure_ascii=False)} %}}"
            f"{{% set start = {json.dumps(self.start, ensure_ascii=False)} %}}"
            "{% if not around[messages[0]['role']][0].startswith(start) %}{{ start }}{% endif %}"
            "{% for message in messages %}"
            "{{ around[message['role']][0] + message['content'] + around[message['role']][1] }}"
            "{% endfor %}"
            "{% if messages[-1]['role'] != 'assistant' %}{{ around['assistant'][0] }}{% endif %}"
        )

    def framed(self, role: str, content: str) -> str:
        """Return a message between its markers."""
        frame = self.frames[role]
        return frame.start + content + frame.end

    def before(self, first_role: str) -> str:
        """Return what comes before a conversation's first marker, which is nothing if that marker holds it already."""
        return "" if self.frames[first_role].start.startswith(self.start) else self.start


def start_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the special tokens that a tokenizer puts before every text, such as a BOS."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    return list(encoding["input_ids"][: encoding["special_tokens_mask"].index(0)])
