"""Conversations to tokens and labels, under markers or under the model's own chat template."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.conversations import Turn
from orchestrator.recipes.chat.sections import Data

STAND_IN = "\ue000answer\ue001"  # private-use characters, which no template treats specially
USE_MARKERS = "Set data.template to markers."


class Piece(NamedTuple):
    kind: str  # system, prompt or answer
    tokens: list[int]


class Encoded(NamedTuple):
    tokens: list[int]
    labelled: list[bool]  # whether each token is to be predicted. By position, since padding may be the EOS token
    cut: bool = False

    def last(self, length: int) -> "Encoded":
        return Encoded(self.tokens[-length:], self.labelled[-length:], self.cut or len(self.tokens) > length)


class Template(ABC):
    stop_tokens: list[int]  # what ends a generated answer
    stop_strings: list[str]
    jinja: Any  # what the saved tokenizer renders conversations with

    def __init__(self, tokenizer: Any, data: Data) -> None:
        self.tokenizer, self.data = tokenizer, data

    @abstractmethod
    def pieces(self, system: str, turns: Sequence[Turn]) -> list[Piece]:
        """Uncut. The last one is the final answer."""

    @abstractmethod
    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        """All that comes before the final answer."""

    def encode(self, system: str, turns: Sequence[Turn]) -> Encoded:
        data, pieces = self.data, self.pieces(system, turns)
        tokens: list[int] = []
        labelled: list[bool] = []
        for piece in pieces:
            learned = piece.kind == "answer" and (piece is pieces[-1] or not data.only_last_answer)
            tokens += (kept := self._limited(piece))
            labelled += [learned or not data.mask_prompt] * len(kept)
        return Encoded(tokens, labelled, any(len(x.tokens) > data.max_length for x in pieces)).last(data.max_length)

    def _limited(self, piece: Piece) -> list[int]:
        limit = self.data.max_length
        return piece.tokens[-limit:] if piece.kind == "prompt" else piece.tokens[:limit]

    def tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


class Markers(Template):
    def __init__(self, tokenizer: Any, data: Data) -> None:
        super().__init__(tokenizer, data)
        self._ends = {kind: tokenizer.eos_token * wanted for kind, wanted in data.eos_after}
        self.stop_tokens, self.stop_strings = [tokenizer.eos_token_id], data.markers
        around = {
            "system": [data.system_start, self._ends["system"]],
            "user": [data.prompt_start, self._ends["prompt"] + data.answer_start],
            "assistant": ["", self._ends["answer"]],
        }
        self.jinja = (
            f"{{% set around = {json.dumps(around, ensure_ascii=False)} %}}{{% for message in messages %}}"
            "{{ around[message['role']][0] + message['content'] + around[message['role']][1] }}{% endfor %}"
        )

    def pieces(self, system: str, turns: Sequence[Turn]) -> list[Piece]:
        data, ends = self.data, self._ends
        texts = [("system", data.system_start + system + ends["system"])] if system else []
        for turn in turns:
            texts.append(("prompt", data.prompt_start + turn.prompt + ends["prompt"] + data.answer_start))
            texts.append(("answer", turn.answer + ends["answer"]))
        return [Piece(kind, self.tokens(text)) for kind, text in texts]

    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        return [token for piece in self.pieces(system, turns)[:-1] for token in self._limited(piece)]


class ModelTemplate(Template):
    """The whole text is tokenized at once, so the tokens are those of `apply_chat_template`."""

    def __init__(self, tokenizer: Any, data: Data) -> None:
        super().__init__(tokenizer, data)
        if not tokenizer.chat_template:
            raise TrialError(f"data.template is model, but the tokenizer has no chat template. {USE_MARKERS}")
        if not tokenizer.is_fast:
            raise TrialError(f"Only a fast tokenizer can tell where a chat template puts the answers. {USE_MARKERS}")
        self._special = {at for at, x in tokenizer.added_tokens_decoder.items() if x.special} | {tokenizer.eos_token_id}
        end_of_turn = self._special.intersection(self.pieces("", [Turn("Hello", "Hello")])[-1].tokens[-1:])
        self.stop_tokens, self.stop_strings = sorted({tokenizer.eos_token_id, *end_of_turn}), []
        self.jinja = tokenizer.chat_template

    def _render(self, system: str, turns: Sequence[Turn], answers: Sequence[str]) -> str:
        """With one answer too few, the text ends where the model would begin to write."""
        messages = [{"role": "system", "content": system}] if system else []
        for at, turn in enumerate(turns):
            messages.append({"role": "user", "content": turn.prompt})
            messages += [{"role": "assistant", "content": answer} for answer in answers[at : at + 1]]
        try:
            options = {"tokenize": False, "add_generation_prompt": len(answers) < len(turns)}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except jinja2.TemplateError as error:
            raise TrialError(f"The model's chat template refuses a conversation: {error}. {USE_MARKERS}") from None

    def _answer_spans(self, text: str, system: str, turns: Sequence[Turn]) -> list[tuple[int, int]]:
        """Found from what surrounds them, since templates trim answers, and render earlier turns in other ways."""
        around = self._render(system, turns, [STAND_IN] * len(turns)).split(STAND_IN)
        spans, start = [], len(around[0])
        fits = len(around) == len(turns) + 1 and text.startswith(around[0]) and text.endswith(around[-1])
        for number, (turn, after) in enumerate(zip(turns, around[1:], strict=False), start=1):
            skipped = len(turn.answer) if text.startswith(turn.answer + after, start) else 0
            end = len(text) - len(after) if number == len(turns) else text.find(after, start + skipped)
            fits = fits and end >= start
            spans.append((start, end))
            start = end + len(after)
        if not fits:
            shown = turns[-1].answer[:60]
            raise TrialError(f"The model's chat template rewrites the text around the answer {shown!r}. {USE_MARKERS}")
        return spans

    def pieces(self, system: str, turns: Sequence[Turn]) -> list[Piece]:
        text = self._render(system, turns, [turn.answer for turn in turns])
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
        pieces, done = [], 0
        for start, end in self._answer_spans(text, system, turns):
            first = next((at for at in range(done, len(tokens)) if offsets[at][1] > start), len(tokens))
            last = next((at for at in range(first, len(tokens)) if offsets[at][0] >= end), len(tokens))
            for at in range(last, len(tokens)):  # the token that ends the turn is learned with the answer
                if tokens[at] in self._special:
                    last = at + 1
                if last > at or text[slice(*offsets[at])].strip():
                    break
            pieces += [Piece("prompt", tokens[done:first]), Piece("answer", tokens[first:last])]
            done = last
        return pieces

    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        return self.tokens(self._render(system, turns, [turn.answer for turn in turns[:-1]]))


def uses_markers(tokenizer: Any, data: Data) -> bool:
    return data.template == "markers" or (data.template == "auto" and not tokenizer.chat_template)


def complete(tokenizer: Any, data: Data) -> Any:
    """Gives a tokenizer that was just opened its pad token and the marker tokens."""
    if tokenizer.eos_token is None:
        raise TrialError("The tokenizer has no EOS token. Name one in data.tokenizer_kwargs.eos_token.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
    if data.add_marker_tokens and uses_markers(tokenizer, data):
        tokenizer.add_tokens(data.markers, special_tokens=True)
    tokenizer.padding_side = "left"
    return tokenizer


def build(tokenizer: Any, data: Data) -> Template:
    return Markers(tokenizer, data) if uses_markers(tokenizer, data) else ModelTemplate(tokenizer, data)
