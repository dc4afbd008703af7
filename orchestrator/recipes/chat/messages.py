"""Brings lists of messages, as OpenAI, TRL and ShareGPT write them, to the form that chat templates take."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.data.cells import Warn, is_blank, is_null, kind_of, structure, text_of
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat import tool_calls
from orchestrator.recipes.chat.turns import REASONING_KEYS, Message, Turn

ROLE_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call", "tool_call"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
ROLE_BY_NAME = {name: role for role, aliases in ROLE_ALIASES.items() for name in (role, *aliases)}
CALLING_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
WEIGHT_KEYS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two and ms-swift's
CONTENT_KEYS = {"content", "value", "refusal", "tool_calls", "function_call"}
METADATA_KEYS = {"id", "index", "type", "timestamp", "created_at", "lang", "language", "annotations", "metadata"}
KNOWN_KEYS = {"role", "from", *CONTENT_KEYS, *REASONING_KEYS, *WEIGHT_KEYS, *METADATA_KEYS}
TEXT_PART_KEYS = {"type", "text", "cache_control"}
TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", *REASONING_KEYS)
LEARNED_KEY = "learned"  # our own key of an answer, until the messages become turns
MAX_NAME_CHARACTERS_SHOWN = 40


def is_messages(value: Any) -> bool:
    """Tell whether a parsed cell (see `data.cells.structure`) is a message or a list that begins with one.

    A known role and some content are both needed, since an answer may well be other JSON with a role in it.
    """
    first = structure(value[0]) if isinstance(value, list) and value else value
    return _has_role(first) and _written_role(first) in ROLE_BY_NAME and not CONTENT_KEYS.isdisjoint(first)


def _has_role(item: object) -> bool:
    return isinstance(item, dict) and bool(item.get("role") or item.get("from"))


def _written_role(item: dict[str, Any]) -> str:
    return str(item.get("role") or item["from"]).strip().lower()


def read(cell: object, column: str, warn: Warn) -> list[Message]:
    """Return the messages in a cell, with standard roles and keys. Raises Invalid."""
    items = structure(cell)
    if _has_role(items):
        items = _mapping_to_list(items)
    if is_blank(items):
        raise Invalid(f"this row has no {column}")
    if not isinstance(items, list) or not all(_has_role(structure(item)) for item in items):
        raise Invalid(
            f"this row's {column} must be a list of objects with a role and a content, but is {kind_of(items)}"
        )
    items = [structure(item) for item in items]
    messages = [_normalize(item, column, warn) for item in items]
    is_sharegpt = not items[0].get("role")
    if is_sharegpt and not _speakers_alternate(messages):
        raise Invalid(f"this row's {column} must alternate user and assistant, and begin with the user")
    return messages


def _mapping_to_list(mapping: dict[str, Any]) -> object:
    """Return the list of messages that a mapping with a role stands for, or the mapping if it stands for none.

    It is either a single message, or the mapping of lists into which `datasets` turns a list of mappings.
    """
    # None stands for a value that is no list.
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    is_single_message = lengths == {None} or isinstance(mapping.get("role"), str)
    if is_single_message:
        return [mapping]
    if len(lengths) == 1:
        return [dict(zip(mapping, values, strict=True)) for values in zip(*mapping.values(), strict=True)]
    return mapping


def _speakers_alternate(messages: Sequence[Message]) -> bool:
    """Tell whether user and assistant take turns, as ShareGPT requires of a conversation without tools."""
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if "tool" in roles or len(roles) < 2:
        return True
    return "assistant" not in roles[0::2] and "user" not in roles[1::2]


def _normalize(item: dict[str, Any], column: str, warn: Warn) -> Message:
    """Return one message with a standard role, its content as text, and any calls and reasoning. Raises Invalid.

    Reasoning is stored under every one of REASONING_KEYS, since templates differ in which they read. Unknown keys are
    passed on, and an answer gets LEARNED_KEY, which is false if it has the weight 0.
    """
    written_role = _written_role(item)
    if written_role not in ROLE_BY_NAME:
        raise Invalid(
            f"this row's {column} has the role {written_role[:MAX_NAME_CHARACTERS_SHOWN]!r}, "
            f"which is none of {', '.join(ROLE_ALIASES)}"
        )
    role = ROLE_BY_NAME[written_role]
    content = item.get("value") if is_null(item.get("content")) else item["content"]
    calls = tool_calls.parse_functions(item.get("tool_calls"), "tool_calls")
    calls += tool_calls.parse_functions(item.get("function_call"), "function_call")
    if written_role in CALLING_ROLES and not calls:
        calls = tool_calls.parse_functions(content, written_role)
        content = None
    thoughts = [text_of(item.get(key), key, warn) for key in REASONING_KEYS]
    if CONTENT_KEYS.isdisjoint(item) and not any(thoughts):
        raise Invalid(f"this row's {column} has a {role} message without the key content")
    content = _content_or_refusal(content, item.get("refusal"), warn)
    if role == "tool" and isinstance(content, dict | list) and not _is_list_of_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)  # a result is data, and models read it as JSON
    if role == "assistant" and is_null(content) and not calls and not any(thoughts):
        raise Invalid(f"this row's {column} has an answer without content")

    message: Message = {"role": role, "content": _content_text(content, f"{role} message", thoughts, warn)}
    if role != "assistant" and (calls or any(thoughts)):
        raise Invalid(f"this row's {column} has tool calls or reasoning in a {role} message")
    if calls:
        message["tool_calls"] = [tool_calls.normalize_call(call) for call in calls]
    distinct_thoughts = dict.fromkeys(thought for thought in thoughts if thought.strip())
    if distinct_thoughts:
        message |= dict.fromkeys(REASONING_KEYS, "\n".join(distinct_thoughts))
    message |= {key: value for key, value in item.items() if key not in KNOWN_KEYS and not is_blank(value)}
    weights = _checked_weights(item, role, column, warn)
    if role == "assistant":
        message[LEARNED_KEY] = all(weights)
    return message


def _content_or_refusal(content: object, refusal: object, warn: Warn) -> object:
    """Return a message's content, or OpenAI's `refusal` where the content is blank."""
    if not refusal:
        return content
    if is_blank(content):
        return refusal
    warn("this row has a refusal beside an answer, and only the answer is learned")
    return content


def _checked_weights(item: dict[str, Any], role: str, column: str, warn: Warn) -> list[int]:
    """Return the loss weights that a raw message sets, under any of their keys. Raises Invalid unless 0 or 1."""
    weights: list[int] = []
    for key in WEIGHT_KEYS:
        weight = item.get(key)
        if is_null(weight):
            continue
        if weight not in (0, 1):
            raise Invalid(f"this row's {column} has a {key} that is neither 0 nor 1")
        if weight and role != "assistant":
            warn(f"this row's {column} has a {key} for a {role} message, but only data.mask_prompt: false learns those")
        weights.append(1 if weight else 0)
    return weights


def _is_list_of_text_parts(content: object) -> bool:
    """Tell whether the content is a list such as `[{"type": "text", "text": ...}]`."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and "text" in part and part.keys() <= TEXT_PART_KEYS for part in content)


def _content_text(content: object, name: str, thoughts: list[str], warn: Warn) -> str:
    """Return a message's content as one text. Parts of it that hold reasoning are appended to `thoughts` instead.

    `name` is what errors and warnings call the message. Raises Invalid for a part that is no text, such as an image.
    """
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return text_of(content, name, warn)
    texts: list[str] = []
    for part in content:
        part_type = part.get("type") or "text"
        # A part keeps its text under the name of its type, or else under `text`.
        payload = part.get("text") if is_null(part.get(str(part_type))) else part[part_type]
        if part_type not in TEXT_PART_TYPES or payload is None:
            type_name = str(part_type)[:MAX_NAME_CHARACTERS_SHOWN]
            raise Invalid(f"this row's {name} has content that is not text, but of the type {type_name}")
        text = _content_text(payload, name, thoughts, warn)
        if part_type in REASONING_KEYS:
            thoughts.append(text)
        else:
            texts.append(text)
    return "".join(texts)


def to_turns(messages: Sequence[Message], column: str) -> list[Turn]:
    """Return one turn for each answer among the messages. Raises Invalid unless they end with an answer."""
    if not messages or messages[-1]["role"] != "assistant":
        raise Invalid(f"this row's {column} must end with an answer")
    if len(messages) == 1:
        raise Invalid(f"this row's {column} has nothing before its answer")
    system = ""
    if _is_plain(messages[0], "system"):
        system = messages[0]["content"]
        messages = messages[1:]
    turns: list[Turn] = []
    context: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            turns.append(_make_turn(context, message))
            context = []
        else:
            context.append(message)
    if system.strip():
        turns[0].system = system
    return turns


def _make_turn(context: list[Message], answer: Message) -> Turn:
    """Return the turn of an answer and the messages since the previous one."""
    extras = {key: value for key, value in answer.items() if key not in ("role", "content", LEARNED_KEY)}
    learned = answer.get(LEARNED_KEY, True)
    if len(context) == 1 and _is_plain(context[0], "user"):
        return Turn(prompt=context[0]["content"], answer=answer["content"], extras=extras, learned=learned)
    return Turn(prompt="", answer=answer["content"], context=context, extras=extras, learned=learned)


def _is_plain(message: Message, role: str) -> bool:
    """Tell whether a message has this role, and nothing else but its content."""
    return message["role"] == role and message.keys() == {"role", "content"}
