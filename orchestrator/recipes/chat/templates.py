"""Turns conversations into tokens and labels, under the user's markers or under the model's own chat template."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import Warn
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat import answer_spans, cutting, omissions
from orchestrator.recipes.chat.markers import Markers, start_tokens
from orchestrator.recipes.chat.rendering import ChatTemplate, Renderer
from orchestrator.recipes.chat.sections import Data, EosAfter
from orchestrator.recipes.chat.token_offsets import TextTokenizer, TokenizedText
from orchestrator.recipes.chat.turns import REASONING_KEYS, Turn, messages_of, options_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

USE_MARKERS = "Set data.template to markers."


class Segment(NamedTuple):
    """The tokens of one stretch of a conversation."""

    kind: Literal["prompt", "answer"]
    tokens: list[int]


class Encoded(NamedTuple):
    """One example as tokens."""

    tokens: list[int]
    labelled: list[bool]  # whether each token is to be predicted. Its id cannot tell, since padding may be EOS
    cut: bool = False  # whether tokens were lost to a limit on the length


class Template(ABC):
    """A way to write conversations as tokens.

    Attributes:
        start_tokens: The special tokens that the model expects before a plain text.
        end_of_turn: The token that is learned after each answer, if there is one.
        stop_tokens: The tokens that end a generated answer.
        stop_strings: The texts that end one.
        jinja: The chat template, or several by name, with which the saved tokenizer writes conversations in this way.
    """

    end_of_turn: int | None
    stop_tokens: list[int]
    stop_strings: list[str]
    jinja: ChatTemplate

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data) -> None:
        self.tokenizer = tokenizer
        self.data = data
        self.start_tokens = start_tokens(tokenizer)
        self._text_tokenizer = TextTokenizer(tokenizer)

    @abstractmethod
    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        """Return the conversation's tokens, uncut, with one answer segment for each turn. The last is an answer."""

    @abstractmethod
    def prompt_text(self, system: str, turns: Sequence[Turn]) -> str:
        """Return all that comes before the final answer, as the saved chat template writes it."""

    @abstractmethod
    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        """Warn of what would be left out of this conversation. Raises Invalid if the rest would teach a wrong thing."""

    def encode(self, system: str, turns: Sequence[Turn], max_length: int | None = None) -> Encoded:
        """Return the conversation as an example, cut to `max_length` if that is given. Raises Invalid."""
        if turns[-1].raw:
            return self._encode_whole_text(turns[-1].answer, max_length)
        segments = self.segments(system, turns)
        if max_length is None or _length(segments) <= max_length:
            return self._label(segments, turns)

        turns = cutting.newest_turns(turns, lambda kept: _length(self.segments(system, kept)) <= max_length)
        segments = self.segments(system, turns)
        tokens, labelled, _ = self._label(segments, turns)
        if len(tokens) <= max_length:
            return Encoded(tokens=tokens, labelled=labelled, cut=True)
        answer_start = len(tokens) - len(segments[-1].tokens)
        cut = cutting.Cut.choose(self._opening_length(system, turns), answer_start, len(tokens), max_length)
        return Encoded(tokens=cut.apply(tokens), labelled=cut.apply(labelled), cut=True)

    def prompt(self, system: str, turns: Sequence[Turn], max_length: int | None = None) -> list[int]:
        """Return the tokens from which the final answer is generated, cut to `max_length` if that is given."""

        def tokens_of(kept: Sequence[Turn]) -> list[int]:
            return self.tokenize(self.prompt_text(system, kept))

        tokens = tokens_of(turns)
        if max_length is None or len(tokens) <= max_length:
            return tokens
        turns = cutting.newest_turns(turns, lambda kept: len(tokens_of(kept)) <= max_length)
        tokens = tokens_of(turns)
        if len(tokens) <= max_length:
            return tokens
        opening = self._opening_length(system, turns)
        return cutting.Cut.choose(opening, answer_start=len(tokens), length=len(tokens), limit=max_length).apply(tokens)

    def _opening_length(self, system: str, turns: Sequence[Turn]) -> int:
        """Return the number of tokens before the first question: special tokens, the system text and any tools."""
        system_messages = [message for message in turns[0].context or () if message["role"] == "system"]
        question = {"role": "user", "content": answer_spans.PLACEHOLDER}
        probe = Turn(prompt="", answer="", context=[*system_messages, question], options=options_of(turns))
        opening, _, _ = self.prompt_text(system, [probe]).partition(answer_spans.PLACEHOLDER)
        return len(self.tokenize(opening))

    def _label(self, segments: Sequence[Segment], turns: Sequence[Turn]) -> Encoded:
        """Join the segments, and mark the tokens that are learned."""
        data = self.data
        remaining_turns = iter(turns)
        tokens: list[int] = []
        labelled: list[bool] = []
        for segment in segments:
            if segment.kind == "answer":
                is_masked = data.mask_prompt and data.only_last_answer and segment is not segments[-1]
                is_learned = next(remaining_turns).learned and not is_masked
            else:
                is_learned = not data.mask_prompt
            tokens += segment.tokens
            labelled += [is_learned] * len(segment.tokens)
        return Encoded(tokens=tokens, labelled=labelled)

    def _encode_whole_text(self, text: str, max_length: int | None) -> Encoded:
        """Return a text without a template as an example, with every token learned.

        It gets the start tokens and the EOS that it does not already have. A text that is too long loses its end.
        """
        tokens = self.tokenize(text)
        start = self.start_tokens
        while start and tokens[: len(start)] == start:
            tokens = tokens[len(start) :]
        tokens = start + tokens
        if tokens[-1:] != [self.tokenizer.eos_token_id]:
            tokens.append(self.tokenizer.eos_token_id)
        kept = tokens[:max_length]
        return Encoded(tokens=kept, labelled=[True] * len(kept), cut=len(kept) < len(tokens))

    def special_tokens_in_use(self) -> list[int]:
        """Return the tokenizer's added tokens that this template writes around a prompt and an answer."""
        tokens = self.encode("", [Turn(prompt="Hello", answer="Hello", raw=bool(self.data.text))]).tokens
        return sorted(self.tokenizer.added_tokens_decoder.keys() & set(tokens))

    def reference(self, system: str, turns: Sequence[Turn]) -> str:
        """Return the final answer as the model should write it, with its reasoning and tool calls."""
        if not turns[-1].extras:
            return turns[-1].answer
        tokens = self.segments(system, turns)[-1].tokens
        if tokens[-1] in self.stop_tokens:
            tokens = tokens[:-1]
        return str(self.tokenizer.decode(tokens)).strip()

    def tokenize(self, text: str) -> list[int]:
        """Return the tokens of a text, without any that the tokenizer would add around it."""
        return list(self._text_tokenizer.tokens(text).tolist())


def _length(segments: Sequence[Segment]) -> int:
    return sum(len(segment.tokens) for segment in segments)


class MarkerTemplate(Template):
    """Writes a marker before each message. An answer is tokenized apart from its prompt, as it is when generated."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", data: Data, markers: Markers) -> None:
        super().__init__(tokenizer, data)
        self._markers = markers
        ends_with_eos = markers.frames["assistant"].end or data.text
        self.end_of_turn = tokenizer.eos_token_id if ends_with_eos else None
        self.stop_tokens = [tokenizer.eos_token_id]
        roles = ("system", "user", "assistant") if data.system or data.messages else ("user", "assistant")
        self.stop_strings = [markers.frames[role].start for role in roles if markers.frames[role].start.strip()]
        self.jinja = markers.to_jinja()

    def _texts(self, system: str, turns: Sequence[Turn]) -> list[tuple[str, str]]:
        """Return for each turn the text before its answer, and that of its answer. Raises Invalid."""
        markers = self._markers
        answer_frame = markers.frames["assistant"]
        opening = markers.before(messages_of(system, turns[:1])[0]["role"])
        if system:
            opening += markers.framed("system", system)
        texts = []
        for turn in turns:
            before = turn.messages_before_answer
            if "tool_calls" in turn.extras or any(message["role"] == "tool" for message in before):
                raise Invalid(
                    "this row has a tool call, which markers cannot spell. Use a model whose chat template has tools"
                )
            prompt = "".join(markers.framed(message["role"], message["content"]) for message in before)
            texts.append((opening + prompt + answer_frame.start, turn.answer + answer_frame.end))
            opening = ""
        return texts

    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        segments = []
        for prompt, answer in self._texts(system, turns):
            segments += [Segment("prompt", self.tokenize(prompt)), Segment("answer", self.tokenize(answer))]
        return segments

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        keys = {key for message in messages_of("", turns) for key in message} | options_of(turns).keys()
        left_out = {
            omissions.REASONING_NAME if key in REASONING_KEYS else key for key in keys - omissions.STANDARD_KEYS
        }
        for name in sorted(left_out):
            warn(f"markers leave out this row's {name}, which only a model's own chat template can spell")

    def prompt_text(self, system: str, turns: Sequence[Turn]) -> str:
        *before_final_answer, _ = itertools.chain.from_iterable(self._texts(system, turns))
        return "".join(before_final_answer)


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
        self.jinja = tokenizer.chat_template
        self.end_of_turn = self._find_end_of_turn()
        if self.end_of_turn is None:  # the model could not learn to stop
            self.jinja = _ending_with_eos(tokenizer.chat_template)
            self.end_of_turn = self._find_end_of_turn()
        if self.end_of_turn is None and not data.text:
            raise TrialError(
                "The model's chat template ends an answer with text that is no special token, so the model could not "
                f"learn to stop. Add that text to the tokenizer as a special token. Or else: {USE_MARKERS}"
            )
        if data.text:
            self.end_of_turn = tokenizer.eos_token_id
        self._omission_checker = omissions.OmissionChecker(self._renderer)
        self.stop_strings = []

    def _find_end_of_turn(self) -> int | None:
        """Start to render with `jinja`, and return the special token with which that ends an answer, if any."""
        self._renderer = Renderer(self.tokenizer, self.jinja)
        try:
            *_, greeting = self.segments("", [Turn(prompt="Hello", answer="Hello")])
        except Invalid as error:
            raise TrialError(f"Even for a plain greeting, {error}. {USE_MARKERS}") from None
        end_of_turn = self._special_tokens.intersection(greeting.tokens[-1:])
        self.stop_tokens = sorted({self.tokenizer.eos_token_id, *end_of_turn})
        return min(end_of_turn, default=None)

    def check(self, system: str, turns: Sequence[Turn], warn: Warn) -> None:
        if not turns[-1].raw:
            self._omission_checker.check(messages_of(system, turns), options_of(turns), warn)

    def segments(self, system: str, turns: Sequence[Turn]) -> list[Segment]:
        text, spans = answer_spans.render_with_spans(self._renderer, system, turns)
        tokenized = self._text_tokenizer.with_offsets(text)
        tokens = tokenized.tokens
        segments: list[Segment] = []
        prompt_start = 0
        for turn, span in zip(turns, spans, strict=True):
            answer_start, answer_end = _tokens_in_span(tokenized, span, prompt_start)
            # The span of a tool call may already hold the token that ends the turn.
            is_closed = "tool_calls" in turn.extras and tokens[answer_end - 1] in self._special_tokens
            if not is_closed:
                answer_end = self._include_end_of_turn(text, tokenized, answer_end)
            segments.append(Segment("prompt", tokens[prompt_start:answer_start]))
            segments.append(Segment("answer", tokens[answer_start:answer_end]))
            prompt_start = answer_end
        return segments

    def _include_end_of_turn(self, text: str, tokenized: TokenizedText, answer_end: int) -> int:
        """Return an answer's end, moved past the special token that follows it with only white space between.

        That token ends the turn, and is learned so that the model learns to stop.

        `answer_end` and the result are indices of tokens, and are exclusive. Without such a token the end is
        unchanged.
        """
        for index in range(answer_end, len(tokenized.tokens)):
            if tokenized.tokens[index] in self._special_tokens:
                return index + 1
            if text[tokenized.starts[index] : tokenized.ends[index]].strip():
                break
        return answer_end

    def prompt_text(self, system: str, turns: Sequence[Turn]) -> str:
        *before_final_answer, _ = messages_of(system, turns)
        return self._renderer.render(before_final_answer, options_of(turns), add_generation_prompt=True)


def _ending_with_eos(jinja: ChatTemplate) -> ChatTemplate:
    """Return a chat template, or several by name, that also writes the EOS after a conversation's last answer."""
    ending = "{% if messages[-1]['role'] == 'assistant' and not add_generation_prompt %}{{ eos_token }}{% endif %}"
    if isinstance(jinja, dict):
        return {name: source.removesuffix("\n") + ending for name, source in jinja.items()}
    return jinja.removesuffix("\n") + ending  # Jinja drops a line break only at a template's very end


def _tokens_in_span(tokenized: TokenizedText, span: answer_spans.Span, search_from: int) -> tuple[int, int]:
    """Return the start and the end index of the tokens that overlap a span of characters."""
    first = bisect.bisect_right(tokenized.ends, span.start, lo=search_from)
    end = bisect.bisect_left(tokenized.starts, span.end, lo=first)
    return first, end


def _choose_markers(tokenizer: "PreTrainedTokenizerBase", data: Data) -> Markers | None:
    """Return the markers to write conversations with, or None for the model's own chat template.

    A model that was trained with markers keeps those, unless the keys ask for others.
    """
    saved = Markers.from_jinja(tokenizer.chat_template)
    if not saved and not _uses_markers(tokenizer, data):
        return None
    from_keys = Markers.from_keys(data, tokenizer)
    asks_for_markers = data.template == "markers" or data.eos_after.model_dump() != EosAfter().model_dump()
    if saved and (saved.frames == from_keys.frames or not asks_for_markers):
        return saved
    return from_keys


def _uses_markers(tokenizer: "PreTrainedTokenizerBase", data: Data) -> bool:
    if data.template != "auto":
        return data.template == "markers"
    return not tokenizer.chat_template or Markers.from_jinja(tokenizer.chat_template) is not None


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
    markers = _choose_markers(tokenizer, data)
    return MarkerTemplate(tokenizer, data, markers) if markers else ModelTemplate(tokenizer, data)
