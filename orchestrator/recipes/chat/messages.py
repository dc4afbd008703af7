"""Lists of messages as OpenAI, TRL and ShareGPT spell them, brought to the form that chat templates take."""

import json
from collections.abc import Sequence
from typing import Any

from orchestrator.data.cells import Warn, is_blank, is_null, kind_of, structure, text_of
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.turns import REASONING, Message, Turn

SPELLINGS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bard", "bing", "function_call", "tool_call"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
ROLES = {spelling: role for role, others in SPELLINGS.items() for spelling in (role, *others)}
WEIGHTS = ("weight", "train", "training", "loss")  # OpenAI's, Axolotl's two and ms-swift's
CONTENTS = {"content", "value", "refusal", "tool_calls", "function_call"}
READ = {"role", "from", *CONTENTS, *REASONING, *WEIGHTS}
ARGUMENTS = ("arguments", "parameters", "args", "input")
BOOKKEEPING = {"id", "index", "type", "timestamp", "created_at", "lang", "language", "annotations", "metadata"}
LEARNED = "learned"  # a key of ours, until the messages become turns


def is_messages(value: Any) -> bool:
    """`value` has been through `structure`. An answer may well be other JSON with a role in it."""
    first = structure(value[0]) if isinstance(value, list) and value else value
    return _has_role(first) and _role(first) in ROLES and not CONTENTS.isdisjoint(first)


def _has_role(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.get("role") or item.get("from"))


def _role(item: dict[str, Any]) -> str:
    return str(item.get("role") or item["from"]).strip().lower()


def read(cell: Any, name: str, warn: Warn) -> list[Message]:
    """`name` is the column's. Raises Invalid."""
    items = structure(cell)
    if _has_role(items):  # `datasets` turns a list of mappings into this
        sizes = {len(x) if isinstance(x, list) else None for x in items.values()}
        if sizes == {None} or isinstance(items.get("role"), str):
            items = [items]
        elif len(sizes) == 1:
            items = [dict(zip(items, x, strict=True)) for x in zip(*items.values(), strict=True)]
    if is_blank(items):
        raise Invalid(f"this row has no {name}")
    if not isinstance(items, list) or not all(_has_role(structure(item)) for item in items):
        raise Invalid(f"this row's {name} must be a list of objects with a role and a content, but is {kind_of(items)}")
    items = [structure(item) for item in items]
    messages = [_message(item, name, warn) for item in items]
    sides = [x["role"] == "assistant" for x in messages if x["role"] != "system"]
    results = any(x["role"] == "tool" for x in messages)
    is_sharegpt = not items[0].get("role")  # whose speakers must alternate
    if is_sharegpt and not results and len(sides) > 1 and sides != [bool(at % 2) for at in range(len(sides))]:
        raise Invalid(f"this row's {name} must alternate user and assistant, and begin with the user")
    return messages


def _message(item: dict[str, Any], name: str, warn: Warn) -> Message:
    spelled = _role(item)
    if spelled not in ROLES:
        raise Invalid(f"this row's {name} has the role {spelled[:40]!r}, which is none of {', '.join(SPELLINGS)}")
    role, content = ROLES[spelled], item.get("value") if is_null(item.get("content")) else item["content"]
    calls = [*_items(item.get("tool_calls"), "tool_calls"), *_items(item.get("function_call"), "function_call")]
    if spelled in ("function_call", "tool_call") and not calls:
        calls, content = _items(content, spelled), None
    thoughts = [text_of(item.get(key), key, warn) for key in REASONING]
    if CONTENTS.isdisjoint(item) and not any(thoughts):
        raise Invalid(f"this row's {name} has a {role} message without the key content")
    if item.get("refusal") and is_blank(content):
        content = item["refusal"]
    elif item.get("refusal"):
        warn("this row has a refusal beside an answer, and only the answer is learned")
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)  # a result is data, and models read it as JSON
    if role == "assistant" and is_null(content) and not (calls or any(thoughts)):
        raise Invalid(f"this row's {name} has an answer without content")
    message: Message = {"role": role, "content": _content(content, f"{role} message", thoughts, warn)}
    if role != "assistant" and (calls or any(thoughts)):
        raise Invalid(f"this row's {name} has tool calls or reasoning in a {role} message")
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if thought := "\n".join(dict.fromkeys(filter(str.strip, thoughts))):
        message |= dict.fromkeys(REASONING, thought)
    message |= {key: x for key, x in item.items() if key not in READ and key not in BOOKKEEPING and not is_blank(x)}
    weights = {key: item[key] for key in WEIGHTS if not is_null(item.get(key))}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise Invalid(f"this row's {name} has a {key} that is neither 0 nor 1")
        if weight and role != "assistant":
            warn(f"this row's {name} has a {key} for a {role} message, but only data.mask_prompt: false learns those")
    return message | ({LEARNED: all(weights.values())} if role == "assistant" else {})


def _are_parts(content: Any) -> bool:
    parts = (isinstance(x, dict) and "text" in x and x.keys() <= {"type", "text", "cache_control"} for x in content)
    return isinstance(content, list) and bool(content) and all(parts)


def _content(content: Any, name: str, thoughts: list[str], warn: Warn) -> str:
    """Parts that hold reasoning go to `thoughts`."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return text_of(content, name, warn)
    texts = []
    for part in content:
        kind = part.get("type") or "text"
        text = part.get("text") if is_null(part.get(str(kind))) else part[kind]
        if kind not in ("text", "input_text", "output_text", "refusal", *REASONING) or text is None:
            raise Invalid(f"this row's {name} has content that is not text, but of the type {str(kind)[:40]}")
        (thoughts if kind in REASONING else texts).append(_content(text, name, thoughts, warn))
    return "".join(texts)


def _items(cell: Any, name: str) -> list[dict[str, Any]]:
    """One mapping or several, perhaps saved as text."""
    if is_blank(cell):
        return []
    items = [structure(item) for item in found] if isinstance(found := structure(cell), list) else [found]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    if not all(isinstance(x, dict) and isinstance(x.get("name"), str) and x["name"] for x in functions):
        raise Invalid(f"this row's {name} must be JSON that gives each function's name")
    return items


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates want the arguments as a mapping. OpenAI keeps them as text, which would be quoted twice."""
    function = call.get("function", call)
    keys = [key for key in function if key not in ("name", "id", "type", "index") and not is_null(function[key])]
    if keys and not (known := [key for key in ARGUMENTS if key in keys]):
        raise Invalid(f"this row has a tool call with the key {keys[0][:40]}, but without arguments")
    given = function[known[0]] if keys else None
    if not isinstance(arguments := {} if is_blank(given) else structure(given), dict):
        raise Invalid("this row has a tool call whose arguments are not a JSON object")
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools(cell: Any, name: str, warn: Warn) -> list[dict[str, Any]]:
    if not is_blank(cell) and "{" not in str(cell):
        warn(f"this row's {name} holds no definitions of functions, so it is not used")
        return []
    return [_without_filling(x if "function" in x else {"type": "function", "function": x}) for x in _items(cell, name)]


def _without_filling(schema: Any) -> Any:
    """`datasets` and pandas give each mapping the keys of all others in its column, as nulls. No schema means those."""
    if isinstance(schema, dict):
        return {key: _without_filling(x) for key, x in schema.items() if x is not None or key in ("default", "const")}
    return list(map(_without_filling, schema)) if isinstance(schema, list) else schema


def drop_filled_arguments(turn: Turn, defined: Sequence[dict[str, Any]], warn: Warn) -> None:
    """Those nulls again. One that the function does take may be meant."""
    for function in (call["function"] for call in turn.extras.get("tool_calls", ())):
        for own in (x["function"] for x in defined if x["function"]["name"] == function["name"]):
            schema = structure(own.get("parameters"))
            taken = schema.get("properties", schema) if isinstance(schema, dict) else {}
            function["arguments"] = {
                key: x for key, x in function["arguments"].items() if x is not None or key in taken
            }
        if None in function["arguments"].values():
            warn("this row has a tool call with a null argument, which is learned. `datasets` may have added it")


def to_turns(messages: Sequence[Message], name: str) -> list[Turn]:
    if not messages or messages[-1]["role"] != "assistant":
        raise Invalid(f"this row's {name} must end with an answer")
    if len(messages) == 1:
        raise Invalid(f"this row's {name} has nothing before its answer")
    system, turns = "", list[Turn]()
    if messages[0]["role"] == "system" and len(messages[0]) == 2:
        system, messages = messages[0]["content"], messages[1:]
    context: list[Message] = []
    for message in messages:
        if message["role"] != "assistant":
            context.append(message)
            continue
        extras = {key: value for key, value in message.items() if key not in ("role", "content", LEARNED)}
        turn = Turn("", message["content"], context=context, extras=extras, learned=message.get(LEARNED, True))
        if len(context) == 1 and context[0]["role"] == "user" and len(context[0]) == 2:
            turn.prompt, turn.context = context[0]["content"], None
        turns.append(turn)
        context = []
    turns[0].system = system if system.strip() else ""
    return turns
