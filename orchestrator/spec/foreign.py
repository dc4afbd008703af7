"""Recognises an axis that was written as another tool or Python would have it, and gives our form for it."""

import re
from collections.abc import Mapping

from orchestrator.core.values import is_number, parse_scalar

LONGEST = 1000
LIBRARIES = ("tune", "hp", "trial", "np", "numpy", "random", "stats", "optuna", "ray", "scipy", "torch")
WRAPPERS = ("tag", "sort", "shuffle", "glob", "list", "float", "int", "str", "bool")  # Hydra's, and Python's
CALL = re.compile(r"((?:[A-Za-z_]\w*\.)*)([A-Za-z_]\w*)\s*\(")
NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
ITEM = r"[^\s,]+"


def as_axis(text: str, forms: Mapping[str, str], calls_only: bool) -> str | None:
    """Our axis written out, or the name of its form. `forms` maps other tools' names to ours."""
    text = text.strip()
    if "${" in text or len(text) > LONGEST:
        return None
    if re.search(r"\bfor \w+ in \S*\(", text):  # a list comprehension, whose brackets YAML has taken
        return "grid"
    if CALL.match(text):
        return _from_call(text, forms)
    if calls_only:
        return None
    if ends := re.fullmatch(rf"({NUMBER})\s*(?:\.\.\.?|~|\sto\s)\s*({NUMBER})", text):
        return f"{{uniform: [{ends[1]}, {ends[2]}]}}"
    if re.fullmatch(rf"{ITEM}(\s*,\s*{ITEM})+", text) and "(" not in text:
        return "[" + ", ".join(item.strip() for item in text.split(",")) + "]"
    return None


def _from_call(text: str, forms: Mapping[str, str]) -> str | None:
    calls = [(x[1], x[2].lower().removeprefix("suggest_").replace("_", ""), x.end()) for x in CALL.finditer(text)]
    owner, name, end = next((call for call in calls if call[1] not in WRAPPERS), calls[0])
    if name not in forms or (owner and owner.partition(".")[0] not in LIBRARIES):
        return "grid" if name in WRAPPERS or owner.startswith(("tune.", "hp.", "ray.tune.")) else None
    form = forms[name]
    if form == "uniform" and calls[0][1] == "int":
        form = "int"
    if form in ("uniform", "int") and re.search(r"\blog\b(?!\s*=\s*False)", text):
        form = f"log{form}"
    arguments = [item.strip(" []") for item in text[end:].partition(")")[0].split(",")]
    if "stats" in owner or text.count("[") > 1:  # SciPy takes a start and a width
        return form
    if form in ("grid", "choice") and text.endswith(")") and not owner.startswith(("hp", "trial")):
        return f"{{{form}: [{', '.join(arguments)}]}}"
    if len(arguments) != 2 or not all(is_number(parse_scalar(item)) for item in arguments) or form == "logrange":
        return form
    low, high = arguments
    if name in ("range", "arange", "randint", "lograndint") and owner != "random.":  # these leave out their upper end
        return f"{{{form}: [{low}, {int(high) - 1}]}}" if high.isdecimal() else form
    return form if form in ("range", "value") else f"{{{form}: [{low}, {high}]}}"
