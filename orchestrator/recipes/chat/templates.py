"""Turns conversations into tokens and labels, under the user's markers or under the model's own chat template."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import Warn
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat import answer_spans, omissions
from orchestrator.recipes.chat.rendering import Renderer
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import REASONING_KEYS, Turn, messages_of, options_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

USE_MARKERS = "Set data.template to markers."


class Segment(NamedTuple):
    """The tokens of one stretch of a conversation."""

    kind: Literal["system", "prompt", "answer"]
    tokens: list[int]


class Encoded(NamedTuple):
    """One example as tokens."""

    tokens: list[int]
    labelled: list[bool]  # whether each token is to be predicted. Its id cannot tell, since padding may be EOS
    cut: bool = False  # whether tokens were lost to a limit on the length

    def keep_last(self, length: int) -> "Encoded":
        """Return the example with at most its last `length` tokens."""
        cut = self.cut or len(self.tokens) > length
        return Encoded(tokens=self.tokens[-length:], labelled=self.labelled[-length:], cut=cut)


class Template(ABC):
    """A way to write conversations as tokens.

    Attributes:
        stop_tokens: The tokens that end a generated answer.
        stop_strings: The texts that end one.
        jinja: The chat template, or several by name, with which the saved tokenizer writes conversations in this way.
    """

    stop_tokens: list[int]
    stop_strings: list[str]
    jinja: str | dict[str, str]

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data) -> None:
        self.tokenizer = tokenizer
        self.data = data

    @abstractmethod
    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        """Return the conversation's tokens, uncut, with one answer segment for each turn. The last is an answer."""

    @abstractmethod
    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        """Return the tokens of all that comes before the final answer."""

    @abstractmethod
    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        """Warn of what would be left out of this conversation. Raises Invalid if the rest would teach a wrong thing."""

    def encode(self, system: str, turns: Sequence[Turn]) -> Encoded:
        """Return the conversation as an example of at most `data.max_length` tokens. Raises Invalid."""
        if turns[-1].raw:
            return self._encode_whole_text(turns[-1].answer)
        data = self.data
        segments = self.segments(system, turns)
        remaining_turns = iter(turns)
        tokens: list[int] = []
        labelled: list[bool] = []
        for segment in segments:
            if segment.kind == "answer":
                is_masked = data.mask_prompt and data.only_last_answer and segment is not segments[-1]
                is_learned = next(remaining_turns).learned and not is_masked
            else:
                is_learned = not data.mask_prompt
            kept = self._truncate(segment)
            tokens += kept
            labelled += [is_learned] * len(kept)
        cut = any(len(segment.tokens) > data.max_length for segment in segments)
        return Encoded(tokens=tokens, labelled=labelled, cut=cut).keep_last(data.max_length)

    def _encode_whole_text(self, text: str) -> Encoded:
        """Return a text without a template as an example, with EOS added and every token learned.

        A text that is too long keeps its first `data.max_length` tokens, and so loses the EOS.
        """
        tokens = list(self.tokenizer.encode(text, verbose=False))
        if tokens[-1:] != [self.tokenizer.eos_token_id]:
            tokens.append(self.tokenizer.eos_token_id)
        kept = tokens[: self.data.max_length]
        return Encoded(tokens=kept, labelled=[True] * len(kept), cut=len(kept) < len(tokens))

    def reference(self, system: str, turns: Sequence[Turn]) -> str:
        """Return the final answer as the model should write it, with its reasoning and tool calls."""
        if not turns[-1].extras:
            return turns[-1].answer
        tokens = self.segments(system, turns)[-1].tokens
        if tokens[-1] in self.stop_tokens:
            tokens = tokens[:-1]
        return str(self.tokenizer.decode(tokens)).strip()

    def _truncate(self, segment: Segment) -> list[int]:
        """Return at most `data.max_length` tokens of a segment: the end of a prompt, or the start of anything else."""
        limit = self.data.max_length
        return segment.tokens[-limit:] if segment.kind == "prompt" else segment.tokens[:limit]

    def tokenize(self, text: str) -> list[int]:
        """Return the tokens of a text, without any that the tokenizer would add around it."""
        return list(self.tokenizer.encode(text, add_special_tokens=False))


class _Frame(NamedTuple):
    """The texts before and after a message of one role."""

    start: str
    end: str


class MarkerTemplate(Template):
    """Writes the markers that the `data` keys give before each message, and tokenizes each segment on its own."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data) -> None:
        super().__init__(tokenizer, data)
        eos = tokenizer.eos_token
        self._frames = {
            "system": _Frame(start=data.system_start, end=eos if data.eos_after.system else ""),
            "user": _Frame(start=data.prompt_start, end=eos if data.eos_after.prompt else ""),
            "assistant": _Frame(start=data.answer_start, end=eos if data.eos_after.answer else ""),
        }
        self.stop_tokens = [tokenizer.eos_token_id]
        self.stop_strings = data.markers
        self.jinja = (
            f"{{% set around = {json.dumps(self._frames, ensure_ascii=False)} %}}"
            "{% for message in messages %}"
            "{{ around[message['role']][0] + message['content'] + around[message['role']][1] }}"
            "{% endfor %}"
            "{% if messages[-1]['role'] != 'assistant' %}{{ around['assistant'][0] }}{% endif %}"
        )

    def _framed(self, role: str, content: str) -> str:
        frame = self._frames[role]
        return frame.start + content + frame.end

    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        segments = [Segment("system", self.tokenize(self._framed("system", system)))] if system else []
        answer_frame = self._frames["assistant"]
        for turn in turns:
            before = turn.messages_before_answer
            if "tool_calls" in turn.extras or any(message["role"] == "tool" for message in before):
                raise Invalid(
                    "this row has a tool call, which markers cannot spell. Use a model whose chat template has tools"
                )
            prompt = "".join(self._framed(message["role"], message["content"]) for message in before)
            segments.append(Segment("prompt", self.tokenize(prompt + answer_frame.start)))
            segments.append(Segment("answer", self.tokenize(turn.answer + answer_frame.end)))
        return segments

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        keys = {key for message in messages_of("", turns) for key in message} | options_of(turns).keys()
        left_out = {
            omissions.REASONING_NAME if key in REASONING_KEYS else key for key in keys - omissions.STANDARD_KEYS
        }
        for name in sorted(left_out):
            warn(f"markers leave out this row's {name}, which only a model's own chat template can spell")

    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        *before_final_answer, _ = self.segments(system, turns)
        return [token for segment in before_final_answer for token in self._truncate(segment)]


class ModelTemplate(Template):
    """Uses the model's own chat template. The whole text is tokenized at once, as `apply_chat_template` does it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data) -> None:
        """Find the token that ends a turn, by rendering a short greeting. Raises TrialError for an unfit template."""
        super().__init__(tokenizer, data)
        if not tokenizer.chat_template:
            raise TrialError(f"data.template is model, but the tokenizer has no chat template. {USE_MARKERS}")
        if not tokenizer.is_fast:
            raise TrialError(f"Only a fast tokenizer can tell where a chat template puts the answers. {USE_MARKERS}")
        self._special_tokens = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._special_tokens.add(tokenizer.eos_token_id)
        self._renderer = Renderer(tokenizer)
        self._omission_checker = omissions.OmissionChecker(self._renderer)
        self._has_end_of_turn_token = False  # `segments` reads this, so it is set before the greeting is rendered
        try:
            *_, greeting = self.segments("", [Turn(prompt="Hello", answer="Hello")])
        except Invalid as error:
            raise TrialError(f"Even for a plain greeting, {error}. {USE_MARKERS}") from None
        end_of_turn = self._special_tokens.intersection(greeting.tokens[-1:])
        self._has_end_of_turn_token = bool(end_of_turn)
        self.stop_tokens = sorted({tokenizer.eos_token_id, *end_of_turn})
        self.stop_strings = []
        self.jinja = tokenizer.chat_template

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        if turns[-1].raw:
            return
        self._omission_checker.check(messages_of(system, turns), options_of(turns), warn)
        if not self._has_end_of_turn_token:
            warn(
                "the model's chat template ends this row with none of the tokenizer's special tokens, so the model "
                "does not learn to stop. Add its tokens to the tokenizer, or set data.template to markers"
            )

    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        text, spans = answer_spans.render_with_spans(self._renderer, system, turns)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens = encoding["input_ids"]
        offsets = encoding["offset_mapping"]  # each token's start and end in the text
        segments: list[Segment] = []
        prompt_start = 0
        for turn, span in zip(turns, spans, strict=True):
            answer_start, answer_end = _tokens_in_span(offsets, span, prompt_start)
            # The span of a tool call may already hold the token that ends the turn.
            is_closed = (
                self._has_end_of_turn_token
                and "tool_calls" in turn.extras
                and tokens[answer_end - 1] in self._special_tokens
            )
            if not is_closed:
                answer_end = self._include_end_of_turn(text, tokens, offsets, answer_end)
            segments.append(Segment("prompt", tokens[prompt_start:answer_start]))
            segments.append(Segment("answer", tokens[answer_start:answer_end]))
            prompt_start = answer_end
        return segments

    def _include_end_of_turn(
        self, text: str, tokens: list[int], offsets: list[tuple[int, int]], answer_end: int
    ) -> int:
        """Return an answer's end, moved past the special token that follows it with only white space between.

        That token ends the turn, and is learned so that the model learns to stop.

        `answer_end` and the result are indices into `tokens`, and are exclusive. Without such a token the end is
        unchanged.
        """
        for index in range(answer_end, len(tokens)):
            if tokens[index] in self._special_tokens:
                return index + 1
            start, end = offsets[index]
            if text[start:end].strip():
                break
        return answer_end

    def prompt(self, system: str, turns: Sequence[Turn]) -> list[int]:
        *before_final_answer, _ = messages_of(system, turns)
        return self.tokenize(self._renderer.render(before_final_answer, options_of(turns), add_generation_prompt=True))


def _tokens_in_span(offsets: list[tuple[int, int]], span: answer_spans.Span, search_from: int) -> tuple[int, int]:
    """Return the start and the end index of the tokens that overlap a span of characters."""
    count = len(offsets)
    span_start, span_end = span
    first = next((index for index in range(search_from, count) if offsets[index][1] > span_start), count)
    end = next((index for index in range(first, count) if offsets[index][0] >= span_end), count)
    return first, end


def _uses_markers(tokenizer: "PreTrainedTokenizerBase", data: Data) -> bool:
    return data.template == "markers" or (data.template == "auto" and not tokenizer.chat_template)


def configure_tokenizer(tokenizer: "PreTrainedTokenizerBase", data: Data) -> "PreTrainedTokenizerBase":
    """Give a tokenizer that was just opened its pad token, the marker tokens and padding on the left, and return it."""
    if tokenizer.eos_token is None:
        raise TrialError("The tokenizer has no EOS token. Name one in data.tokenizer_kwargs.eos_token.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
    if data.add_marker_tokens and _uses_markers(tokenizer, data):
        tokenizer.add_tokens(data.markers, special_tokens=True)
    tokenizer.padding_side = "left"
    return tokenizer


def build(tokenizer: "PreTrainedTokenizerBase", data: Data) -> Template:
    """Return the template that `data.template` chooses for this tokenizer."""
    if _uses_markers(tokenizer, data):
        return MarkerTemplate(tokenizer, data)
    return ModelTemplate(tokenizer, data)
