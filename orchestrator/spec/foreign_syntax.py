"""Recognises an axis that is written as another tool or Python would have it, so that a message can give our form."""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.core.values import is_number, parse_scalar
from orchestrator.spec.forms import EXAMPLES
from orchestrator.spec.nodes import Node

# Other tools' names for each of our forms, in lower case and without separators.
FOREIGN_NAMES = {
    "grid": "values gridsearch list",
    "choice": "choices categorical oneof options probabilities weights",
    "uniform": "quniform float randfloat interval distribution",
    "loguniform": "loguniformvalues qloguniform qloguniformvalues logfloat invloguniform invloguniformvalues",
    "int": "randint qrandint intuniform integer uniformint",
    "logint": "lograndint qlograndint intloguniform",
    "normal": "randn qrandn qnormal gaussian",
    "lognormal": "qlognormal",
    "range": "linspace arange step",
    "logrange": "logspace geomspace count",
    "value": "constant",
}
FORM_BY_NAME = {name: form for form, names in FOREIGN_NAMES.items() for name in [form, *names.split()]}
LIBRARIES = ("tune", "hp", "trial", "np", "numpy", "random", "stats", "optuna", "ray", "scipy", "torch")
WRAPPERS = ("tag", "sort", "shuffle", "glob", "list", "float", "int", "str", "bool")  # Hydra's, and Python's
EXCLUDE_UPPER_BOUND = ("range", "arange", "randint", "lograndint")

MAX_TEXT_LENGTH = 1000
CALL = re.compile(r"(?P<qualifier>(?:[A-Za-z_]\w*\.)*)(?P<name>[A-Za-z_]\w*)\s*\(")
NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
NUMBER_RANGE = rf"(?P<low>{NUMBER})\s*(?:\.\.\.?|~|\sto\s)\s*(?P<high>{NUMBER})"
COMMA_SEPARATED = r"[^\s,]+(\s*,\s*[^\s,]+)+"
COMPREHENSION = r"\bfor \w+ in \S*\("  # without its brackets, which YAML has taken for a list


class Suggestion(NamedTuple):
    """What a mapping has in place of an axis form, and the form that was probably meant."""

    written: str
    form: str


class _Call(NamedTuple):
    """The start of a function call in a text."""

    qualifier: str  # such as "np.random."
    name: str  # in lower case and without separators
    arguments_start: int


def suggest_for_mapping(mapping: Mapping[str, Node]) -> Suggestion | None:
    """Return our form for a mapping with another tool's name for it or a misspelling, or None if it has neither."""
    for name, node in mapping.items():
        bare_name = re.sub(r"[-_:= ]", "", name.lower())
        form = FORM_BY_NAME.get(bare_name)
        if not form and isinstance(node.value, list) and "." not in name:
            form = _misspelt_form(bare_name)
        if form:
            return Suggestion(written=name, form=form)
    return None


def _misspelt_form(name: str) -> str | None:
    """Return the axis form that a name is close to or an anagram of, or None if there is none.

    A short name must be an anagram, since short names that merely resemble a form are often keys in their own right.
    """
    matches: list[str] = []
    if 5 < len(name) < 20:
        matches += difflib.get_close_matches(name, EXAMPLES, n=1, cutoff=0.82)
    matches += [form for form in EXAMPLES if len(form) > 3 and sorted(form) == sorted(name)]
    return matches[0] if matches else None


def suggest_for_text(text: str, calls_only: bool) -> str | None:
    """Return our axis for a text such as `tune.uniform(0, 1)`, `1..5` or `a,b`, or None if it looks like no axis.

    Where the values cannot be carried over, an example of the right form is returned. With `calls_only`, only calls and
    comprehensions are recognised, and not `1..5` or `a,b`.
    """
    text = text.strip()
    if "${" in text or len(text) > MAX_TEXT_LENGTH:
        return None
    if re.search(COMPREHENSION, text):
        return EXAMPLES["grid"]
    if CALL.match(text):
        return _suggest_for_call(text)
    if calls_only:
        return None
    bounds = re.fullmatch(NUMBER_RANGE, text)
    if bounds:
        return f"{{uniform: [{bounds['low']}, {bounds['high']}]}}"
    if re.fullmatch(COMMA_SEPARATED, text) and "(" not in text:
        items = ", ".join(item.strip() for item in text.split(","))
        return f"[{items}]"
    return None


def _suggest_for_call(text: str) -> str | None:
    """Return our axis for a text that begins with a call, or None if the call is no known way to write an axis."""
    calls = [
        _Call(
            qualifier=match["qualifier"],
            name=match["name"].lower().removeprefix("suggest_").replace("_", ""),
            arguments_start=match.end(),
        )
        for match in CALL.finditer(text)
    ]
    outermost = calls[0]
    # Look through wrappers such as Hydra's `tag(log, interval(1, 9))` for the call that gives the values.
    call = next((call for call in calls if call.name not in WRAPPERS), outermost)

    is_from_known_library = not call.qualifier or call.qualifier.partition(".")[0] in LIBRARIES
    if call.name not in FORM_BY_NAME or not is_from_known_library:
        is_some_axis = call.name in WRAPPERS or call.qualifier.startswith(("tune.", "hp.", "ray.tune."))
        return EXAMPLES["grid"] if is_some_axis else None

    form = FORM_BY_NAME[call.name]
    if form == "uniform" and outermost.name == "int":
        form = "int"
    if form in ("uniform", "int") and re.search(r"\blog\b(?!\s*=\s*False)", text):
        form = f"log{form}"
    values = _values_of_call(text, call, form)
    return EXAMPLES[form] if values is None else f"{{{form}: [{', '.join(values)}]}}"


def _values_of_call(text: str, call: _Call, form: str) -> list[str] | None:
    """Return the values that our form needs to do what the call does, or None if its arguments do not tell."""
    argument_text = text[call.arguments_start :].partition(")")[0]
    arguments = [argument.strip(" []") for argument in argument_text.split(",")]
    # SciPy's arguments need not be bounds, and nested lists cannot be split at their commas.
    if "stats" in call.qualifier or text.count("[") > 1:
        return None
    takes_label_first = call.qualifier.startswith(("hp", "trial"))  # Hyperopt and Optuna take the param's name first
    if form in ("grid", "choice") and text.endswith(")") and not takes_label_first:
        return arguments
    are_two_numbers = len(arguments) == 2 and all(is_number(parse_scalar(argument)) for argument in arguments)
    if not are_two_numbers or form == "logrange":
        return None
    low, high = arguments
    if call.name in EXCLUDE_UPPER_BOUND and call.qualifier != "random.":  # `random.randint` includes its upper bound
        return [low, str(int(high) - 1)] if high.isdecimal() else None
    return None if form in ("range", "value") else [low, high]
