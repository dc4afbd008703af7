"""The JSON Schema of a spec, generated from the configuration classes."""

from typing import Any

from pydantic import BaseModel

from orchestrator.recipes import registry
from orchestrator.spec import needs
from orchestrator.spec.forms import EXAMPLES
from orchestrator.spec.settings import Common, Settings

Schema = dict[str, Any]
TEXTS: Schema = {"type": ["string", "array"], "items": {"type": "string"}}
ANY_KEY: list[Schema] = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
NUMBER_TEXT: Schema = {"type": "string", "pattern": r"^[-+]?[0-9.][0-9._]*([eE][-+]?[0-9]+)?$"}  # 1e-5, to YAML 1.1
BOOLEAN_TEXT: Schema = {"enum": ["yes", "no", "on", "off"]}


def _inline(node: Any, definitions: Schema) -> Any:
    """Without references, since recipes have classes of the same name."""
    if isinstance(node, list):
        return [_inline(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = {**definitions[node["$ref"].rpartition("/")[2]], **{key: x for key, x in node.items() if key != "$ref"}}
    node = {key: _inline(x, definitions) for key, x in node.items() if not (key == "title" and isinstance(x, str))}
    if isinstance(node.get("required"), list):
        del node["required"]  # it may come from `extends` or from an axis
    if node.get("type") in ("number", "integer", "boolean"):
        notes = {key: node.pop(key) for key in ("description", "default") if key in node}
        return {**notes, "anyOf": [node, BOOLEAN_TEXT if node["type"] == "boolean" else NUMBER_TEXT]}
    return node


def _of(model: type[BaseModel]) -> Schema:
    generated = model.model_json_schema(by_alias=True)
    return dict(_inline(generated, generated.pop("$defs", {})))


def _merge(left: Schema, right: Schema) -> Schema:
    """A key's schema in any recipe, as `recipe` may be inherited. Defaults differ, so they go."""
    if "properties" in left and "properties" in right:
        merged = dict(left["properties"])
        for name, schema in right["properties"].items():
            merged[name] = _merge(merged[name], schema) if name in merged else schema
        return {**left, "properties": merged}
    bare = [{key: x for key, x in side.items() if key not in ("description", "default")} for side in (left, right)]
    notes = {
        key: left[key] for key in ("description", "default") if key in left and (key != "default" or left == right)
    }
    return notes | (bare[0] if bare[0] == bare[1] else {"anyOf": bare})


def _loosen(schema: Schema, definitions: Schema, path: str = "") -> Schema:
    """Let every key be dotted, be null, or hold a reference."""
    properties, patterns = {}, {}
    for name, inner in schema["properties"].items():
        key = path + name
        if "properties" in inner:
            inner = _loosen(inner, definitions, f"{key}.")
            properties |= {f"{name}.{rest}": target for rest, target in inner["properties"].items()}
            patterns |= {f"^{name}\\.{rest[1:]}": {} for rest in inner["patternProperties"]}
        elif inner.get("type") == "object" or key == "objective":
            patterns[f"^{name}\\."] = {}
        if isinstance(entry := inner.get("additionalProperties"), dict) and "properties" in entry:
            inner = {
                **inner,
                "additionalProperties": _loosen(entry, definitions, f"{key}.NAME."),
                "patternProperties": {r"\.": {}},
            }
        notes = {word: inner[word] for word in ("description", "default") if word in inner}
        definitions[key] = {**notes, "anyOf": [inner, *_short_forms(key, inner), *ANY_KEY]}
        properties[name] = {"$ref": f"#/$defs/{key}"}
    return {"type": "object", "properties": properties, "patternProperties": patterns, "additionalProperties": False}


def _short_forms(key: str, schema: Schema) -> list[Schema]:
    if key == "objective":
        return [schema["items"]]
    forms: dict[str, list[Schema]] = {
        "scheduler": [{"$ref": "#/$defs/scheduler.name"}],
        "seeds": [{"$ref": "#/$defs/seeds.count"}, {"$ref": "#/$defs/seeds.values"}],
        "tracking": [{"$ref": "#/$defs/tracking.enabled"}],
        "tracking.wandb": [{"$ref": "#/$defs/tracking.wandb.enabled"}],
        "tracking.tensorboard": [{"$ref": "#/$defs/tracking.tensorboard.enabled"}],
        "arguments": [{"$ref": "#/$defs/arguments.style"}],
        "search.start": [{"type": "object"}],
        "train.evaluators.NAME.tasks": [{"type": "string"}],
    }
    return forms.get(key, [])


def _axis() -> Schema:
    number = {"anyOf": [{"type": "number"}, NUMBER_TEXT]}
    pair = {"type": "array", "minItems": 2, "maxItems": 2, "items": number}
    variants = {"type": ["array", "object"], "additionalProperties": {"$ref": "#/$defs/space"}}
    forms: Schema = {form: {**pair, "description": example} for form, example in EXAMPLES.items()}
    forms |= {"value": {}, "choice": variants, "grid": {"anyOf": [variants, {"const": "recommended"}]}}
    forms |= {form: {"description": example} for form, example in needs.FORMS.items()}
    forms |= {"step": number, "count": number, "weights": {"type": "array", "items": number}}
    return {"properties": forms, "additionalProperties": {"$ref": "#/$defs/axis"}}


def schema() -> Schema:
    whole = _merge(_of(Settings), _of(Common))
    for name in registry.names():
        whole = _merge(whole, _of(registry.load(name).config_class))
    definitions: Schema = {"axis": _axis()}
    definitions["space"] = {"type": ["object", "null"], "additionalProperties": {"$ref": "#/$defs/axis"}}
    root = _loosen(whole, definitions)
    needed = {"anyOf": [{"type": ["string", "null"]}, {"$ref": "#"}]}
    root["properties"] |= {
        "extends": {**TEXTS, "description": "A spec, or a list of them, merged underneath this one."},
        "needs": {"type": ["object", "null"], "additionalProperties": needed, "description": "Sweeps that run first."},
        "space": {"$ref": "#/$defs/space", "description": "The axes."},
        "where": {**TEXTS, "description": "Conditions that a trial must meet."},
    }
    root["patternProperties"][r"^space\."] = {"$ref": "#/$defs/axis"}
    root["patternProperties"][r"^needs\."] = {}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Sweep spec",
        **root,
        "$defs": definitions,
    }
