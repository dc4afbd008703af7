"""Words the advice in messages about columns that are missing, unused, or not what the `data` keys expect."""

from collections.abc import Collection

from orchestrator.data.cells import fold
from orchestrator.recipes.chat import messages

# By the columns that give a layout away. The first that fits is named.
KNOWN_LAYOUTS = {
    ("messages",): "OpenAI's or TRL's conversations: set data.messages to messages",
    ("conversations",): "ShareGPT: set data.messages to conversations",
    ("prompt", "completion"): "TRL's prompts and completions: set data.prompt to prompt and data.answer to completion",
    ("prompt", "chosen"): (
        "preferences: to learn the better answers, set data.prompt to prompt and data.answer to chosen"
    ),
    ("chosen", "rejected"): "preferences: to learn the better conversations, set data.messages to chosen",
    ("input", "preferred_output"): "OpenAI's preferences, which chat does not train on",
    ("prompt", "completions"): "TRL's stepwise supervision, which chat does not train on",
    ("input_ids",): "tokens. Give the text that they were made from",
    ("text",): "whole texts: set data.text to text",
}
# By a word in the name of a column that is not used.
UNUSED_COLUMN_ADVICE = {
    "system": "to use it, set data.system",
    "history": "to use it, set data.history",
    "parent": "to use it, set data.parent_id",
    "context": "to use it, list it in data.prompt",
    "label": "answers that it marks as bad are learned too",
    "kto": "answers that it marks as bad are learned too",
    "split": "rows that it marks for testing are learned too",
}
# A column with one of these words in its name may hold something that training should use.
TRAINING_WORDS = {
    *UNUSED_COLUMN_ADVICE,
    *("instruction", "input", "prompt", "question", "query", "document", "persona"),
    *("output", "answer", "response", "completion", "message", "conversation", "chosen", "rejected"),
    *("tool", "function", "reasoning", "thinking", "thought", "think", "cot", "rationale"),
    *("weight", "mask", "loss", "train", "image", "video", "audio", "prefix", "suffix"),
}
# A name that ends in one of these, such as `prompt_id`, only describes another column.
METADATA_WORDS = {
    *("id", "idx", "source", "type", "category", "count"),
    *("length", "len", "token", "model", "lang", "language"),
}


def guess_layout(header: Collection[str]) -> str:
    """Return a sentence that names the layout which the columns suggest, to end an error with. It may be empty."""
    names = {fold(name) for name in header}
    for columns, description in KNOWN_LAYOUTS.items():
        if all(fold(column) in names for column in columns):
            return f" The file seems to hold {description}."
    return ""


def may_affect_training(column: str) -> bool:
    """Tell whether a column's name suggests that using it would change what is learned."""
    words = [word if word == "loss" else word.removesuffix("s") for word in fold(column).split()]
    if words == ["parent", "id"]:
        return True
    return not TRAINING_WORDS.isdisjoint(words) and words[-1] not in METADATA_WORDS


def describe_unused(column: str) -> str:
    """Return an unused column's name, followed by advice in brackets if there is any for it."""
    for word, advice in UNUSED_COLUMN_ADVICE.items():
        if word in fold(column):
            return f"{column} ({advice})"
    return column


def for_non_text(value: object) -> str:
    """Return the end of the error about a list or a mapping where text is wanted: what it seems to be."""
    if isinstance(value, dict):
        if messages.is_messages(value.get("messages")):
            return ". These seem to be conversations, which data.messages reads, once they are a column of their own"
        if "answer_start" in value:
            return ". These seem to be SQuAD's answers. Save one text for each row"
    elif isinstance(value, list) and value:
        if messages.is_messages(value):
            return ". These seem to be conversations, which data.messages reads"
        if isinstance(value[0], list):
            return ". These seem to be Alpaca's earlier turns, which data.history reads"
        if isinstance(value[0], int):
            return ". These seem to be tokens. Give the text that they were made from"
    return ". These seem to be several texts or fields. Save the one to train on as a column of its own"
