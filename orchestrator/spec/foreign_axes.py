"""Recognises a mapping that describes an axis in another tool's words, so that a message can give our form.

Tools agree on little but the parts of such a description: two bounds, or a kind together with its values. Names are
compared in lower case and without separators, so that `min_value`, `MinValue` and `minvalue` are one.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.core.values import format_value, is_number, parse_scalar, to_plain
from orchestrator.spec.foreign_syntax import FORM_BY_NAME

LOWER_BOUND = re.compile(r"(min|minimum|low|lower)(val|value|bound|limit)?")
UPPER_BOUND = re.compile(r"(max|maximum|high|upper)(val|value|bound|limit)?")
KIND_KEY = re.compile(r"(param|parameter|hp|search)?(type|kind|class|classname|name)|dist|distribution")
VALUES_KEY = re.compile(
    r"(possible|feasible)?(vals?|values?|points)|bounds|range|domain|choices|options|categories|list"
)
SCALE_KEY = re.compile(r".*(type|kind|name|dist|distribution|scale|scaling|sampling|prior)")
WRAPPER_KEY = re.compile(r"attributes|feasiblespace|.+valuespec|config")  # the rest of the description lies inside
KIND_SUFFIX = re.compile(r"(valuespec|distribution|parameterrange|parameter|range)$")
FORM_BY_KIND = FORM_BY_NAME | {
    **dict.fromkeys(["double", "real", "continuous", "range", "log"], "uniform"),
    **dict.fromkeys(["discrete", "category", "ordinal", "enum"], "choice"),
    **dict.fromkeys(["const", "fixed"], "value"),
}
# These kinds also name schedules and initializations, so by themselves they do not show that an axis is meant.
EVERYDAY_KINDS = ("constant", "step", "linspace", "count", "list", "weights", "value", "fixed", "log", "grid")


class ForeignAxis(NamedTuple):
    """What shows that a mapping is another tool's axis, and how to write it here."""

    written: str  # the keys that show it
    form: str
    translation: str | None  # our axis with the mapping's own values, if those are evident


def recognise(mapping: Mapping[str, Any], is_in_a_variant: bool) -> ForeignAxis | None:
    """Return the axis that a mapping of plain values describes, or None if it may be a section of keys.

    A kind beside fixed values of any name counts too, since such a section would vary nothing. In a variant it does
    not, since fixed values are the usual thing there.
    """
    fields = _fields(mapping)
    kind_key, kind = _kind(mapping, fields)
    low_key = next((key for key in fields if LOWER_BOUND.fullmatch(_bare(key))), None)
    high_key = next((key for key in fields if UPPER_BOUND.fullmatch(_bare(key))), None)
    if low_key and high_key:
        bounds = [fields[low_key], fields[high_key]]
        are_axes = any(isinstance(bound, list | dict) for bound in bounds)
        if not are_axes:
            return _interval(f"{low_key} with {high_key}", kind, [_as_number(bound) for bound in bounds], fields)
    if not kind:
        return None

    values_key = next((key for key in fields if VALUES_KEY.fullmatch(_bare(key))), None)
    form = FORM_BY_KIND[kind]
    if values_key is None or isinstance(fields[values_key], dict):
        is_fixed = len(fields) > 1 and not any(isinstance(value, list | dict) for value in fields.values())
        is_meant = is_fixed and not is_in_a_variant and kind not in EVERYDAY_KINDS
        return ForeignAxis(f"{kind_key}: {fields.get(kind_key)}", _scaled(form, fields), None) if is_meant else None

    written = f"{kind_key} with {values_key}"
    values = fields[values_key]
    if form in ("grid", "choice", "value"):
        return ForeignAxis(written, form, _axis_text(form, values))
    numbers = [_as_number(value) for value in values] if isinstance(values, list) else []
    if len(numbers) == 2 and None not in numbers and "normal" not in form:
        return _interval(written, kind, numbers, fields)
    return ForeignAxis(written, _scaled(form, fields), None)


def _bare(name: object) -> str:
    return re.sub(r"[-_ ]", "", str(name).lower())


def _fields(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mapping's entries, with those inside a wrapper such as `attributes` in the place of that."""
    fields: dict[str, Any] = {}
    for key, value in mapping.items():
        is_wrapper = isinstance(value, dict) and WRAPPER_KEY.fullmatch(_bare(key))
        fields |= value if is_wrapper else {key: value}
    return fields


def _kind(mapping: Mapping[str, Any], fields: Mapping[str, Any]) -> tuple[str, str]:
    """Return the key that gives a description's kind, and that kind. Both are empty if there is none."""
    candidates = [(key, value) for key, value in fields.items() if KIND_KEY.fullmatch(_bare(key))]
    candidates += [(key, key) for key in mapping if _bare(key).endswith("valuespec")]
    for key, value in candidates:
        for kind in (_bare(value), KIND_SUFFIX.sub("", _bare(value))):
            if isinstance(value, str) and kind in FORM_BY_KIND:
                return key, kind
    return "", ""


def _as_number(value: object) -> float | None:
    """Return a number, which some tools write as a text, or None for any other value."""
    number = to_plain(parse_scalar(value) if isinstance(value, str) else value)
    return number if is_number(number) else None


def _scaled(form: str, fields: Mapping[str, Any]) -> str:
    """Return the logarithmic version of a form if any field asks for that scale."""
    has_switch = any("log" in _bare(key) and to_plain(value) is True for key, value in fields.items())
    has_scale = any(SCALE_KEY.fullmatch(_bare(key)) and "log" in _bare(value) for key, value in fields.items())
    return f"log{form}" if form in ("uniform", "int") and (has_switch or has_scale) else form


def _interval(written: str, kind: str, bounds: list[Any], fields: Mapping[str, Any]) -> ForeignAxis:
    """Return the axis between two bounds. Without a kind that says so, whole bounds mean whole values."""
    form = FORM_BY_KIND.get(kind, "")
    if form not in ("uniform", "loguniform", "int", "logint") or kind == "range":
        form = "int" if all(isinstance(bound, int) for bound in bounds) else "uniform"
    form = _scaled(form, fields)
    if None in bounds:
        return ForeignAxis(written, form, None)
    # Some tools give the exponents of a logarithmic range, and some leave out the upper end of random integers.
    may_be_exponents = form.startswith("log") and ("base" in fields or min(bounds) <= 0)
    are_bounds_evident = not may_be_exponents and not kind.endswith("randint")
    return ForeignAxis(written, form, _axis_text(form, bounds) if are_bounds_evident else None)


def _axis_text(form: str, values: object) -> str:
    return f"{{{form}: {format_value(values, 200)}}}"
