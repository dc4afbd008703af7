"""Conversations to tokens and labels, under markers or under the model's own chat template."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import Warn
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat import rendering
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import REASONING, Turn, messages_of, options_of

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

    @abstractmethod
    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        """Tells what of this conversation would be left out. Raises Invalid if the rest would teach a wrong thing."""

    def encode(self, system: str, turns: Sequence[Turn]) -> Encoded:
        """Raises Invalid."""
        data, limit = self.data, self.data.max_length
        if turns[-1].raw:
            whole = list(self.tokenizer.encode(turns[-1].answer, verbose=False))
            whole += [self.tokenizer.eos_token_id] * (whole[-1:] != [self.tokenizer.eos_token_id])
            return Encoded(whole[:limit], [True] * len(whole[:limit]), len(whole) > limit)
        pieces, answers = self.pieces(system, turns), iter(turns)
        tokens: list[int] = []
        labelled: list[bool] = []
        for piece in pieces:
            learned = not data.mask_prompt
            if piece.kind == "answer":
                learned = next(answers).learned and (learned or piece is pieces[-1] or not data.only_last_answer)
            tokens += (kept := self._limited(piece))
            labelled += [learned] * len(kept)
        return Encoded(tokens, labelled, any(len(x.tokens) > limit for x in pieces)).last(limit)

    def reference(self, system: str, turns: Sequence[Turn]) -> str:
        """The final answer as the model should write it, with its reasoning and tool calls."""
        if not turns[-1].extras:
            return turns[-1].answer
        tokens = self.pieces(system, turns)[-1].tokens
        return str(self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)).strip()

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
        self._around = {
            "system": [data.system_start, self._ends["system"]],
            "user": [data.prompt_start, self._ends["prompt"]],
            "assistant": [data.answer_start, self._ends["answer"]],
        }
        self.jinja = (
            f"{{% set around = {json.dumps(self._around, ensure_ascii=False)} %}}{{% for message in messages %}}"
            "{{ around[message['role']][0] + message['content'] + around[message['role']][1] }}{% endfor %}"
            "{% if messages[-1]['role'] != 'assistant' %}{{ around['assistant'][0] }}{% endif %}"
        )

    def pieces(self, system: str, turns: Sequence[Turn]) -> list[Piece]:
        texts = [("system", system.join(self._around["system"]))] if system else []
        for turn in turns:
            if any(message["role"] == "tool" for message in turn.before) or "tool_calls" in turn.extras:
                raise Invalid(
                    "this row has a tool call, which markers cannot spell. Use a model whose chat template has tools"
                )
            before = "".join(message["content"].join(self._around[message["role"]]) for message in turn.before)
            texts += [("prompt", before + self.data.answer_start), ("answer", turn.answer + self._ends["answer"])]
        return [Piece(kind, self.tokens(text)) for kind, text in texts]

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        keys = {key for message in messages_of("", turns) for key in message} | options_of(turns).keys()
        lost = keys - {"role", "content", "tool_calls", "tool_call_id"}
        for key in sorted({rendering.REASONING_NAME if key in REASONING else key for key in lost}):
            warn(f"markers leave out this row's {key}, which only a model's own chat template can spell")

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
        self._renderer, self._closes = rendering.Renderer(tokenizer), False
        try:
            end_of_turn = self._special.intersection(self.pieces("", [Turn("Hello", "Hello")])[-1].tokens[-1:])
        except Invalid as error:
            raise TrialError(f"Even for a plain greeting, {error}. {USE_MARKERS}") from None
        self._closes = bool(end_of_turn)
        self.stop_tokens, self.stop_strings = sorted({tokenizer.eos_token_id, *end_of_turn}), []
        self.jinja = tokenizer.chat_template

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        if turns[-1].raw:
            return
        self._renderer.check(messages_of(system, turns), options_of(turns), warn)
        if not self._closes:
            warn(
                "the model's chat template ends this row with none of the tokenizer's special tokens, so the model "
                "does not learn to stop. Add its tokens to the tokenizer, or set data.template to markers"
            )

    def pieces(self, system: str, turns: Sequence[Turn]) -> list[Piece]:
        text, spans = self._renderer.answers(system, turns)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, offsets = encoded["input_ids"], encoded["offset_mapping"]
        pieces, done = [], 0
        for turn, (start, end) in zip(turns, spans, strict=True):
            first = next((at for at in range(done, len(tokens)) if offsets[at][1] > start), len(tokens))
            last = next((at for at in range(first, len(tokens)) if offsets[at][0] >= end), len(tokens))
            is_closed = self._closes and "tool_calls" in turn.extras and tokens[last - 1] in self._special
            for at in () if is_closed else range(last, len(tokens)):  # the token that ends the turn is learned too
                if tokens[at] in self._special:
                    last = at + 1
                if last > at or text[slice(*offsets[at])].strip():
                    break
            pieces += [Piece("prompt", tokens[done:first]), Piece("answer", tokens[first:last])]
            done = last
        return pieces

    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        return self.tokens(self._renderer.render(messages_of(system, turns)[:-1], options_of(turns), opening=True))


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
