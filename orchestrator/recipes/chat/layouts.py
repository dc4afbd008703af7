"""Turns one row of a table into turns, by the columns that the `data` keys name."""

from collections.abc import Sequence

from orchestrator.data.cells import Warn, is_blank, is_null, kind_of, structure, text_of
from orchestrator.data.faults import Invalid
from orchestrator.data.tables import Cells
from orchestrator.recipes.chat import advice, messages, tool_calls
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import Message, TemplateOptions, Turn

TOOL_COLUMNS = ("tools", "functions")
KWARGS_COLUMN = "chat_template_kwargs"
TEMPLATE_COLUMNS = (*TOOL_COLUMNS, KWARGS_COLUMN)  # they are used wherever they exist
# The arguments of `apply_chat_template`, and the variables that it sets. A row may not replace those.
RESERVED_OPTIONS = {
    *("conversation", "conversations", "messages", "chat_template", "tokenize", "tokenizer_kwargs", "self"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def turns_of(cells: Cells, data: Data, warn: Warn) -> list[Turn]:
    """Return the turns of one row. Raises Invalid if the row cannot be used."""
    if data.text:
        text = _text(cells, data.text, warn)
        if not text.strip():
            raise Invalid(f"this row has no {data.text}")
        return [Turn(prompt="", answer=text, raw=True)]
    if data.messages:
        conversation = messages.read(cells[data.messages], data.messages, warn)
        turns = messages.to_turns(conversation, data.messages)
    else:
        turns = _prompt_and_answer_turns(cells, data, warn)
    if data.history and not is_blank(cells.get(data.history)):
        turns = [*_history_turns(cells[data.history], data.history, warn), *turns]
        turns[0].system = next((turn.system for turn in turns if turn.system), "")
    if data.system:
        _apply_system_column(turns[0], cells, data.system, warn)
    options = _template_options(cells, warn)
    turns[-1].options = options
    for turn in turns:
        tool_calls.drop_undeclared_null_arguments(turn, options.get("tools", ()), warn)
    if any(turn.learned and not turn.answer.strip() and not turn.extras for turn in turns):
        warn("this row has an empty answer, which is learned as such")
    if any(turn.context is None and not turn.prompt for turn in turns):
        warn("this row's prompt is empty")
    return turns


def _text(cells: Cells, column: str, warn: Warn) -> str:
    return text_of(cells.get(column), column, warn, advice.for_non_text)


def _apply_system_column(first_turn: Turn, cells: Cells, column: str, warn: Warn) -> None:
    """Give the first turn the system text in the row's column, unless its messages brought their own."""
    system = _text(cells, column, warn)
    if not system.strip():
        return
    if not first_turn.system:
        first_turn.system = system
    elif first_turn.system != system:
        warn(f"this row's {column} is left out, since its messages begin with another system text")


def _prompt_and_answer_turns(cells: Cells, data: Data, warn: Warn) -> list[Turn]:
    """Return the turns of a row with prompt and answer columns, each of which may hold text or messages.

    Raises Invalid if the answer is missing, or is a list of messages that neither begins with an answer nor repeats the
    prompt.
    """
    answer_cell = cells[data.answer]
    if is_null(answer_cell):
        raise Invalid(f"this row has no {data.answer}")
    parsed_answer = structure(answer_cell)
    answer_is_messages = messages.is_messages(parsed_answer)

    prompt_messages = _prompt_messages(cells, data, warn)
    if prompt_messages is None:
        prompt = _prompt_text(cells, data, warn)
        # After a plain prompt, a JSON object is the text to learn, even if it looks like a message.
        answer_is_json_text = isinstance(answer_cell, str) and isinstance(parsed_answer, dict)
        if answer_is_json_text or not answer_is_messages:
            return [Turn(prompt=prompt, answer=_text(cells, data.answer, warn))]
        prompt_messages = [{"role": "user", "content": prompt}]

    if answer_is_messages:
        answer_messages = messages.read(parsed_answer, data.answer, warn)
    else:
        answer_messages = [{"role": "assistant", "content": _text(cells, data.answer, warn)}]
    if answer_messages[0]["role"] == "assistant":
        return messages.to_turns([*prompt_messages, *answer_messages], data.answer)
    # Many sets of preferences repeat the prompt in the answer's column.
    repeats_prompt = {message["content"] for message in prompt_messages} <= {
        message["content"] for message in answer_messages
    }
    if not repeats_prompt:
        raise Invalid(f"this row's {data.answer} does not begin with an answer{advice.for_non_text(answer_messages)}")
    return messages.to_turns(answer_messages, data.answer)


def _prompt_messages(cells: Cells, data: Data, warn: Warn) -> list[Message] | None:
    """Return the prompt as messages if its only filled column holds some, and otherwise None."""
    filled_columns = [column for column in data.prompt if not is_blank(cells.get(column))]
    if len(filled_columns) != 1:
        return None
    [column] = filled_columns
    parsed = structure(cells[column])
    if not messages.is_messages(parsed):
        return None
    prompt = messages.read(parsed, column, warn)
    for message in prompt:
        if message["role"] == "assistant":  # as in TRL, answers inside a prompt are not learned
            message[messages.LEARNED_KEY] = False
    return prompt


def _prompt_text(cells: Cells, data: Data, warn: Warn) -> str:
    """Return the prompt's cells that are not empty, joined into one text."""
    texts = [_text(cells, column, warn) for column in data.prompt if cells.get(column) != []]
    return data.prompt_separator.join(text for text in texts if text.strip())


def _history_turns(cell: object, column: str, warn: Warn) -> list[Turn]:
    """Return the earlier turns in a cell of messages or of [prompt, answer] pairs. As in Alpaca, they are learned."""
    history = structure(cell)
    if messages.is_messages(history):
        return messages.to_turns(messages.read(history, column, warn), column)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Invalid(f"this row's {column} must be a list of [prompt, answer] pairs, but is {kind_of(history)}")
    return [
        Turn(prompt=text_of(prompt, column, warn), answer=text_of(answer, column, warn)) for prompt, answer in history
    ]


def _template_options(cells: Cells, warn: Warn) -> TemplateOptions:
    """Return the variables that the row sets for the chat template, with its tools among them. Raises Invalid."""
    cell = cells.get(KWARGS_COLUMN)
    options = {} if is_blank(cell) else structure(cell)
    if not isinstance(options, dict):
        raise Invalid(f"this row's {KWARGS_COLUMN} must be a mapping, but is {kind_of(options)}")
    reserved = RESERVED_OPTIONS.intersection(options)
    if reserved:
        raise Invalid(f"this row's {KWARGS_COLUMN} sets {min(reserved)}, which is not a template's own variable")
    tools = [tool for column in TOOL_COLUMNS for tool in tool_calls.read_definitions(cells.get(column), column, warn)]
    return {**options, "tools": tools} if tools else dict(options)


def up_to_last_learned(turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns up to the last answer that is learned, which takes over the conversation's template options.

    Later turns would only push that answer out of `data.max_length`.
    """
    kept = list(turns)
    while kept and not kept[-1].learned:
        kept.pop()
    if kept:
        kept[-1].options = turns[-1].options
    return kept
