"""One row of a table as turns, by the columns that the `data` keys name."""

from collections.abc import Collection, Sequence
from typing import Any

from orchestrator.data.cells import Warn, fold, is_blank, is_null, kind_of, structure, text_of
from orchestrator.data.faults import Invalid
from orchestrator.data.tables import Cells
from orchestrator.recipes.chat import messages
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import Turn

TOOLS, KWARGS = ("tools", "functions"), "chat_template_kwargs"
FOR_THE_TEMPLATE = (*TOOLS, KWARGS)  # columns that are used wherever they exist
# The arguments of `apply_chat_template`, and the variables that it sets. A row may not replace those.
RESERVED = {"conversation", "conversations", "messages", "chat_template", "tokenize", "tokenizer_kwargs", "self"}
RESERVED |= {"add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"}
RESERVED |= {"return_tensors", "return_dict", "return_assistant_tokens_mask"}
LAYOUTS = {
    ("messages",): "OpenAI's or TRL's conversations: set data.messages to messages",
    ("conversations",): "ShareGPT: set data.messages to conversations",
    ("prompt", "completion"): "TRL's prompts and completions: set data.prompt to prompt and data.answer to completion",
    (
        "prompt",
        "chosen",
    ): "preferences: to learn the better answers, set data.prompt to prompt and data.answer to chosen",
    ("chosen", "rejected"): "preferences: to learn the better conversations, set data.messages to chosen",
    ("input", "preferred_output"): "OpenAI's preferences, which chat does not train on",
    ("prompt", "completions"): "TRL's stepwise supervision, which chat does not train on",
    ("input_ids",): "tokens. Give the text that they were made from",
    ("text",): "whole texts: set data.text to text",
}
ADVICE = {word: f"to use it, set data.{word}" for word in ("system", "history")}
ADVICE |= {"parent": "to use it, set data.parent_id", "context": "to use it, list it in data.prompt"}
ADVICE |= dict.fromkeys(("label", "kto"), "answers that it marks as bad are learned too")
ADVICE |= {"split": "rows that it marks for testing are learned too"}
# A column with one of these words in its name could change what is learned, unless it only describes another.
BEARING = {*ADVICE, "instruction", "input", "prompt", "question", "query", "document", "persona"}
BEARING |= {"output", "answer", "response", "completion", "message", "conversation", "chosen", "rejected"}
BEARING |= {"tool", "function", "reasoning", "thinking", "thought", "think", "cot", "rationale"}
BEARING |= {"weight", "mask", "loss", "train", "image", "video", "audio", "prefix", "suffix"}
DESCRIBING = {"id", "idx", "source", "type", "category", "count", "length", "len", "token", "model", "lang", "language"}


def guess(header: Collection[str]) -> str:
    """A sentence for the error about a missing column."""
    names = {fold(name) for name in header}
    found = next((text for columns, text in LAYOUTS.items() if names >= set(map(fold, columns))), None)
    return f" The file seems to hold {found}." if found else ""


def bears_on_training(column: str) -> bool:
    words = [word.removesuffix("s") if word != "loss" else word for word in fold(column).split()]
    return words == ["parent", "id"] or (not BEARING.isdisjoint(words) and words[-1] not in DESCRIBING)


def unused(column: str) -> str:
    advice = next((text for word, text in ADVICE.items() if word in fold(column)), None)
    return f"{column} ({advice})" if advice else column


def _advice(value: Any) -> str:
    inner = value.get("messages") if isinstance(value, dict) else value
    if messages.is_messages(inner):
        nested = ", once they are a column of their own" * isinstance(value, dict)
        return f". These seem to be conversations, which data.messages reads{nested}"
    if isinstance(value, dict) and "answer_start" in value:
        return ". These seem to be SQuAD's answers. Save one text for each row"
    if isinstance(value, list) and value and isinstance(value[0], list):
        return ". These seem to be Alpaca's earlier turns, which data.history reads"
    if isinstance(value, list) and value and isinstance(value[0], int):
        return ". These seem to be tokens. Give the text that they were made from"
    return ". These seem to be several texts or fields. Save the one to train on as a column of its own"


def _text(cells: Cells, name: str, warn: Warn) -> str:
    return text_of(cells.get(name), name, warn, _advice)


def turns_of(cells: Cells, data: Data, warn: Warn) -> list[Turn]:
    """Raises Invalid."""
    if data.text:
        if not (text := _text(cells, data.text, warn)).strip():
            raise Invalid(f"this row has no {data.text}")
        return [Turn("", text, raw=True)]
    if data.messages:
        turns = messages.to_turns(messages.read(cells[data.messages], data.messages, warn), data.messages)
    else:
        turns = _prompt_and_answer(cells, data, warn)
    if data.history and not is_blank(cells.get(data.history)):
        turns = [*_history(cells[data.history], data.history, warn), *turns]
        turns[0].system = next((turn.system for turn in turns if turn.system), "")
    if data.system and (system := _text(cells, data.system, warn)).strip():
        if turns[0].system not in ("", system):
            warn(f"this row's {data.system} is left out, since its messages begin with another system text")
        turns[0].system = turns[0].system or system
    turns[-1].options = _options(cells, warn)
    for turn in turns:
        messages.drop_filled_arguments(turn, turns[-1].options.get("tools", ()), warn)
    if any(turn.learned and not turn.answer.strip() and not turn.extras for turn in turns):
        warn("this row has an empty answer, which is learned as such")
    if any(turn.context is None and not turn.prompt for turn in turns):
        warn("this row's prompt is empty")
    return turns


def _prompt_and_answer(cells: Cells, data: Data, warn: Warn) -> list[Turn]:
    if is_null(answer := cells[data.answer]):
        raise Invalid(f"this row has no {data.answer}")
    given = [name for name in data.prompt if not is_blank(cells.get(name))]
    asked, answered = structure(cells[given[0]]) if len(given) == 1 else None, structure(answer)
    if messages.is_messages(asked):
        before = messages.read(asked, given[0], warn)
        before = [x | {messages.LEARNED: False} if x["role"] == "assistant" else x for x in before]  # as in TRL
    else:
        texts = (_text(cells, name, warn) for name in data.prompt if cells.get(name) != [])
        prompt = data.prompt_separator.join(filter(str.strip, texts))
        is_json_text = isinstance(answer, str) and isinstance(answered, dict)
        if is_json_text or not messages.is_messages(answered):
            return [Turn(prompt, _text(cells, data.answer, warn))]
        before = [{"role": "user", "content": prompt}]
    if not messages.is_messages(answered):
        after = [{"role": "assistant", "content": _text(cells, data.answer, warn)}]
        return messages.to_turns([*before, *after], data.answer)
    after = messages.read(answered, data.answer, warn)
    if after[0]["role"] != "assistant":  # many sets of preferences repeat the prompt there
        if not {x["content"] for x in before} <= {x["content"] for x in after}:
            raise Invalid(f"this row's {data.answer} does not begin with an answer{_advice(after)}")
        before = []
    return messages.to_turns([*before, *after], data.answer)


def _history(cell: Any, name: str, warn: Warn) -> list[Turn]:
    """Alpaca's earlier answers are learned too."""
    if messages.is_messages(pairs := structure(cell)):
        return messages.to_turns(messages.read(pairs, name, warn), name)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Invalid(f"this row's {name} must be a list of [prompt, answer] pairs, but is {kind_of(pairs)}")
    return [Turn(text_of(prompt, name, warn), text_of(answer, name, warn)) for prompt, answer in pairs]


def _options(cells: Cells, warn: Warn) -> dict[str, Any]:
    options = {} if is_blank(cell := cells.get(KWARGS)) else structure(cell)
    if not isinstance(options, dict):
        raise Invalid(f"this row's {KWARGS} must be a mapping, but is {kind_of(options)}")
    if reserved := sorted(RESERVED & options.keys()):
        raise Invalid(f"this row's {KWARGS} sets {reserved[0]}, which is not a template's own variable")
    tools = [tool for name in TOOLS for tool in messages.tools(cells.get(name), name, warn)]
    return options | ({"tools": tools} if tools else {})


def learned_part(turns: Sequence[Turn]) -> list[Turn]:
    """Without what follows the last answer that is learned. It would only push that out of `data.max_length`."""
    kept = list(turns[: max((at + 1 for at, turn in enumerate(turns) if turn.learned), default=0)])
    if kept:
        kept[-1].options = turns[-1].options
    return kept
