"""Parses text with OmegaConf's grammar. This module is slow to import, so only a `${oc.NAME:...}` loads it."""

import functools
from typing import Literal

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException

MAX_REFERENCE_LENGTH = 2000
MAX_CLOSING_BRACES = 50

Rule = Literal["configValue", "singleElement"]  # a text with references in it, or one value such as a list


@functools.lru_cache(maxsize=4096)
def parse_tree(text: str, rule: Rule = "configValue") -> object | None:
    """Return the parse tree of a text, or None if the grammar refuses it."""
    lexer_mode = "DEFAULT_MODE" if rule == "configValue" else "VALUE_MODE"
    try:
        return grammar_parser.parse(text, rule, lexer_mode)
    except (OmegaConfBaseException, RecursionError):
        return None


def leading_reference(text: str) -> str:
    """Return the `${oc.NAME:...}` that a text begins with. Raises ValueError if OmegaConf cannot read it.

    A closing brace may lie within quotes, so each one is tried as the end.
    """
    ends = [index + 1 for index, character in enumerate(text[:MAX_REFERENCE_LENGTH]) if character == "}"]
    for end in ends[:MAX_CLOSING_BRACES]:
        if parse_tree(text[:end]):
            return text[:end]
    hint = "Put quotes around an argument with brackets or commas." if ends else "Its closing } is missing."
    raise ValueError(f"OmegaConf cannot read {text[:80]}. {hint}")
