"""Finds the `${...}` references in a text, and escapes a text so that it has none."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_NESTING = 10
TOKEN = re.compile(r"(?P<backslashes>\\*)\$\{|[{}]")
OPENING = re.compile(r"(?P<backslashes>\\*)\$\{")
OMEGACONF_RESOLVER = re.compile(r"\s*oc\.[\w.]+\s*:")
LITERAL_HINT = r"Write \${ for a literal ${."


@dataclass(frozen=True)
class Reference:
    """One `${...}`. Its parts are the texts and the nested references between its braces."""

    parts: tuple["str | Reference", ...] = ()
    omegaconf_text: str = ""  # the whole of a `${oc.NAME:...}`, which OmegaConf parses and which has no parts


Parts = tuple[str | Reference, ...]


class Unresolved(LookupError):
    """A reference cannot be resolved. `key` is set when the cause is a key that does not exist."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@lru_cache(maxsize=4096)
def parse(text: str) -> Parts:
    """Split a text into plain pieces and references. Raises Unresolved if it is malformed.

    Before a `${`, each pair of backslashes stands for one, and a backslash that is left over makes the `${` plain text.
    """
    levels: list[list[str | Reference]] = [[]]  # the parts of the whole text, and then of each reference that is open
    position = 0
    while token := TOKEN.search(text, position):
        parts = levels[-1]
        parts.append(text[position : token.start()])
        position = token.end()
        if token["backslashes"] is not None:
            pairs, is_escaped = divmod(len(token["backslashes"]), 2)
            parts.append("\\" * pairs + ("${" if is_escaped else ""))
            if is_escaped:
                continue
            if OMEGACONF_RESOLVER.match(text, position):
                start = position - len("${")
                reference = _omegaconf_reference(text[start:])
                parts.append(reference)
                position = start + len(reference.omegaconf_text)
            else:
                levels.append([])
        elif token[0] == "}" and len(levels) > 1:
            levels.pop()
            levels[-1].append(Reference(parts=_without_empty(parts)))
        else:
            parts.append(token[0])
        if len(levels) > MAX_NESTING:
            raise Unresolved("references nest too deeply.")
    if len(levels) > 1:
        raise Unresolved(f"a ${{ is never closed. {LITERAL_HINT}")
    return _without_empty([*levels[0], text[position:]])


def _without_empty(parts: list[str | Reference]) -> Parts:
    return tuple(part for part in parts if part != "")


def _omegaconf_reference(text: str) -> Reference:
    """Return the `${oc.NAME:...}` that a text begins with."""
    from orchestrator.spec.oc_grammar import leading_reference

    try:
        return Reference(omegaconf_text=leading_reference(text))
    except ValueError as error:
        raise Unresolved(str(error)) from None


def has_reference(value: object) -> bool:
    """Tell whether a value, or any item within it, holds a `${`."""
    if isinstance(value, str):
        return "${" in value
    if isinstance(value, dict):
        return any(map(has_reference, value.values()))
    if isinstance(value, list):
        return any(map(has_reference, value))
    return False


def escape(value: Any) -> Any:
    """Return the value with every `${` in it escaped, so that resolving it gives this very value back."""
    if isinstance(value, str):
        return OPENING.sub(lambda opening: opening["backslashes"] * 2 + "\\${", value)
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return value
