"""Generates the JSON Schema of a spec from the configuration classes, for editors."""

from typing import Any

from pydantic import BaseModel

from orchestrator.recipes import registry
from orchestrator.spec import needs
from orchestrator.spec.forms import EXAMPLES, RECOMMENDED_SEARCH
from orchestrator.spec.settings import Common, Settings

Schema = dict[str, Any]

ANNOTATIONS = ("description", "default")
# While schemas are merged, a section lists under this keyword what other recipes allow for the same key.
NON_SECTION_FORMS = "x-non-section-forms"

TEXT_OR_TEXTS: Schema = {"type": ["string", "array"], "items": {"type": "string"}}
NULL_OR_REFERENCE: list[Schema] = [{"type": "null"}, {"type": "string", "pattern": r"\$\{"}]
# An editor may read YAML 1.1, in which 1e-5 is text, or YAML 1.2, in which `yes` is.
NUMBER_TEXT: Schema = {"type": "string", "pattern": r"^[-+]?[0-9.][0-9._]*([eE][-+]?[0-9]+)?$"}
BOOLEAN_TEXT: Schema = {"enum": ["yes", "no", "on", "off"]}


def _ref(key: str) -> Schema:
    return {"$ref": f"#/$defs/{key}"}


# What some keys accept beside their full form.
SHORT_FORMS: dict[str, list[Schema]] = {
    "scheduler": [_ref("scheduler.name")],
    "seeds": [_ref("seeds.count"), _ref("seeds.values")],
    "tracking": [_ref("tracking.enabled")],
    "tracking.wandb": [_ref("tracking.wandb.enabled")],
    "tracking.tensorboard": [_ref("tracking.tensorboard.enabled")],
    "arguments": [_ref("arguments.style")],
    "search.start": [{"type": "object"}],
    "train.evaluators.NAME.tasks": [{"type": "string"}],
}


def schema() -> Schema:
    """Return one schema for the specs of all installed recipes. A file may inherit `recipe`, so any key is allowed."""
    recipe_names = registry.names()
    all_keys = _merge(_model_schema(Settings), _model_schema(Common))
    all_keys["properties"]["recipe"]["enum"] = recipe_names
    for name in recipe_names:
        all_keys = _merge(all_keys, _model_schema(registry.load(name).config_class))

    definitions: Schema = {
        "axis": _axis_schema(),
        "space": {"type": ["object", "null"], "additionalProperties": _ref("axis")},
    }
    root = _loosen(all_keys, definitions)
    needed_spec = {"anyOf": [{"type": ["string", "null"]}, {"$ref": "#"}]}
    root["properties"] |= {
        "extends": {**TEXT_OR_TEXTS, "description": "A spec, or a list of them, merged underneath this one."},
        "needs": {
            "type": ["object", "null"],
            "additionalProperties": needed_spec,
            "description": "Sweeps that run first.",
        },
        "space": {**_ref("space"), "description": "The axes."},
        "where": {**TEXT_OR_TEXTS, "description": "Conditions that a trial must meet."},
    }
    root["patternProperties"][r"^space\."] = _ref("axis")
    root["patternProperties"][r"^needs\."] = {}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Sweep spec",
        **root,
        "$defs": definitions,
    }


def _model_schema(model: type[BaseModel]) -> Schema:
    """Return the schema of a configuration class. It has no `$ref`, since recipes have classes of the same name."""
    generated = model.model_json_schema(by_alias=True)
    definitions = generated.pop("$defs", {})
    return dict(_simplify(generated, definitions))


def _simplify(node: Any, definitions: Schema) -> Any:
    """Return a part of pydantic's schema with each `$ref` inlined, and without titles or required keys.

    A number or a boolean may also be given as the text that an editor's YAML parser may take it for.
    """
    if isinstance(node, list):
        return [_simplify(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        name = node["$ref"].rpartition("/")[2]
        node = {**definitions[name], **_without(node, "$ref")}
        definitions = {**definitions, name: {}}  # where a class holds itself, anything is allowed
    if isinstance(node.get("title"), str):  # otherwise it is a key named "title"
        node = _without(node, "title")
    if isinstance(node.get("required"), list):  # a required key may come from `extends` or from an axis
        node = _without(node, "required")
    node = {keyword: _simplify(value, definitions) for keyword, value in node.items()}
    if node.get("type") in ("number", "integer", "boolean"):
        text_form = BOOLEAN_TEXT if node["type"] == "boolean" else NUMBER_TEXT
        return {**_annotations(node), "anyOf": [_without(node, *ANNOTATIONS), text_form]}
    return node


def _without(node: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}


def _annotations(node: Schema) -> Schema:
    return {keyword: node[keyword] for keyword in ANNOTATIONS if keyword in node}


def _merge(left: Schema, right: Schema) -> Schema:
    """Return a schema that allows what either of two schemas for the same key allows.

    Two sections are merged key by key. A plain key keeps its default only if both schemas are equal.
    """
    if "properties" in left and "properties" in right:
        properties = dict(left["properties"])
        for name, inner in right["properties"].items():
            properties[name] = _merge(properties[name], inner) if name in properties else inner
        return {**left, "properties": properties}
    if "properties" in left or "properties" in right:  # it must stay a section, so that its keys can be dotted
        section, other = (left, right) if "properties" in left else (right, left)
        return {**section, NON_SECTION_FORMS: [*section.get(NON_SECTION_FORMS, []), other]}

    annotations = _annotations(left)
    if left != right:
        annotations.pop("default", None)
    left_rules = _without(left, *ANNOTATIONS)
    right_rules = _without(right, *ANNOTATIONS)
    return annotations | (left_rules if left_rules == right_rules else {"anyOf": [left_rules, right_rules]})


def _loosen(section: Schema, definitions: Schema, prefix: str = "") -> Schema:
    """Return a section's schema in which every key may be dotted, be null, or hold a reference.

    Each key's own schema is added to `definitions` under its dotted key, so that all ways to write the key share it.
    """
    properties: Schema = {}
    patterns: Schema = {}
    for name, inner in section["properties"].items():
        key = prefix + name
        other_forms = inner.get(NON_SECTION_FORMS, [])
        # A subsection's keys may also be written at this level, as `name.key`.
        if "properties" in inner:
            inner = _loosen(inner, definitions, f"{key}.")
            properties |= {f"{name}.{inner_key}": target for inner_key, target in inner["properties"].items()}
            patterns |= {f"^{name}\\.{pattern.removeprefix('^')}": {} for pattern in inner["patternProperties"]}
        # Any dotted key is allowed beneath these.
        if key == "objective" or any(_is_free_mapping(form) for form in (inner, *other_forms)):
            patterns[f"^{name}\\."] = {}

        named_entry = inner.get("additionalProperties")  # such as one of several callbacks
        if isinstance(named_entry, dict) and "properties" in named_entry:
            loose_entry = _loosen(named_entry, definitions, f"{key}.NAME.")
            inner = {**inner, "additionalProperties": loose_entry, "patternProperties": {r"\.": {}}}
        # `objective` is a list, but a single objective may be written without one.
        short_forms = [inner["items"]] if key == "objective" else SHORT_FORMS.get(key, [])
        definitions[key] = {**_annotations(inner), "anyOf": [inner, *other_forms, *short_forms, *NULL_OR_REFERENCE]}
        properties[name] = _ref(key)
    return {"type": "object", "properties": properties, "patternProperties": patterns, "additionalProperties": False}


def _is_free_mapping(node: Schema) -> bool:
    """Tell whether a schema is that of a mapping whose keys the user chooses."""
    return node.get("type") == "object" and "properties" not in node


def _axis_schema() -> Schema:
    """Return the schema of an entry under `space`, which is an axis or a section of axes."""
    number = {"anyOf": [{"type": "number"}, NUMBER_TEXT]}
    pair = {"type": "array", "minItems": 2, "maxItems": 2, "items": number}
    values_or_variants = {"type": ["array", "object"], "additionalProperties": _ref("space")}
    keys: Schema = {form: {**pair, "description": example} for form, example in EXAMPLES.items()}
    keys["value"] = {}
    keys["choice"] = values_or_variants
    keys["grid"] = {"anyOf": [values_or_variants, {"const": "recommended"}]}
    keys["search"] = {"anyOf": [{"const": "recommended", "description": RECOMMENDED_SEARCH}, _ref("axis")]}
    keys |= {form: {"description": example} for form, example in needs.FORMS.items()}
    keys |= {"step": number, "count": number, "weights": {"type": "array", "items": number}}
    return {"properties": keys, "additionalProperties": _ref("axis")}
