"""Brings tool definitions and tool calls to the form that chat templates take."""

from collections.abc import Sequence
from typing import Any

from orchestrator.data.cells import Warn, is_blank, is_null, structure
from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.turns import Turn

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
IDENTIFYING_KEYS = ("name", "id", "type", "index")
NULLABLE_SCHEMA_KEYS = ("default", "const")  # in a JSON schema, null is a real value of these
MAX_KEY_CHARACTERS_SHOWN = 40


def parse_functions(cell: object, name: str) -> list[dict[str, Any]]:
    """Return the calls or the definitions in a cell: one mapping or several, perhaps saved as text.

    Raises Invalid unless each names a function. `name` is what the error calls the cell.
    """
    if is_blank(cell):
        return []
    parsed = structure(cell)
    items = [structure(item) for item in parsed] if isinstance(parsed, list) else [parsed]
    if not all(map(_names_a_function, items)):
        raise Invalid(f"this row's {name} must be JSON that gives each function's name")
    return items


def _names_a_function(item: object) -> bool:
    """Tell whether the item has a name, either itself or under the key `function`."""
    if not isinstance(item, dict):
        return False
    function = item.get("function", item)
    return isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"] != ""


def normalize_call(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with its arguments as a mapping. Raises Invalid.

    OpenAI keeps the arguments as JSON text, which a template would quote a second time.
    """
    function = call.get("function", call)
    normalized = {"id": call["id"]} if call.get("id") else {}
    normalized["type"] = "function"
    normalized["function"] = {"name": function["name"], "arguments": _arguments_of(function)}
    return normalized


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    """Return a called function's arguments, under whichever of the usual keys they are. Raises Invalid."""
    filled_keys = [key for key, value in function.items() if key not in IDENTIFYING_KEYS and not is_null(value)]
    if not filled_keys:
        return {}
    arguments_key = next((key for key in ARGUMENT_KEYS if key in filled_keys), None)
    if arguments_key is None:
        unknown_key = filled_keys[0][:MAX_KEY_CHARACTERS_SHOWN]
        raise Invalid(f"this row has a tool call with the key {unknown_key}, but without arguments")
    if is_blank(function[arguments_key]):
        return {}
    arguments = structure(function[arguments_key])
    if not isinstance(arguments, dict):
        raise Invalid("this row has a tool call whose arguments are not a JSON object")
    return arguments


def read_definitions(cell: object, column: str, warn: Warn) -> list[dict[str, Any]]:
    """Return the tools that a cell defines, each as `{"type": "function", "function": ...}`. Raises Invalid."""
    if not is_blank(cell) and "{" not in str(cell):
        warn(f"this row's {column} holds no definitions of functions, so it is not used")
        return []
    definitions: list[dict[str, Any]] = []
    for item in parse_functions(cell, column):
        definition = item if "function" in item else {"type": "function", "function": item}
        definitions.append(_without_null_keys(definition))
    return definitions


def _without_null_keys(schema: Any) -> Any:
    """Return a copy of a JSON schema without the keys whose value is null.

    `datasets` and pandas give each mapping the keys of all others in its column, as nulls. Those are no part of the
    schema.
    """
    if isinstance(schema, list):
        return [_without_null_keys(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_null_keys(value)
        for key, value in schema.items()
        if value is not None or key in NULLABLE_SCHEMA_KEYS
    }


def drop_undeclared_null_arguments(turn: Turn, definitions: Sequence[dict[str, Any]], warn: Warn) -> None:
    """Remove each null argument that the called tool does not declare from the turn's calls, in place.

    `datasets` and pandas add such nulls. A null for a declared parameter may be meant, so it stays, with a warning.
    """
    for call in turn.extras.get("tool_calls", ()):
        called = call["function"]
        for definition in definitions:
            if definition["function"]["name"] != called["name"]:
                continue
            schema = structure(definition["function"].get("parameters"))
            declared = schema.get("properties", schema) if isinstance(schema, dict) else {}
            called["arguments"] = {
                name: value for name, value in called["arguments"].items() if value is not None or name in declared
            }
        if None in called["arguments"].values():
            warn("this row has a tool call with a null argument, which is learned. `datasets` may have added it")
