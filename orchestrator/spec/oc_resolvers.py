"""OmegaConf's own resolvers, `${oc.NAME:...}`. Its grammar reads their arguments, and keys are looked up in a trial."""

import functools
from pathlib import Path
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from orchestrator.core.errors import SpecError
from orchestrator.core.values import to_plain
from orchestrator.spec.reading import read_text
from orchestrator.spec.references import Resolver, Unresolved

LONGEST = 2000
NAMES = "calc, env, oc.env, oc.select, oc.decode, oc.create, oc.deprecated, oc.dict.keys and oc.dict.values"


@functools.lru_cache(maxsize=4096)
def _tree(text: str, rule: str = "configValue") -> Any:
    """None where the grammar refuses the text."""
    try:
        return grammar_parser.parse(text, rule, "DEFAULT_MODE" if rule == "configValue" else "VALUE_MODE")
    except (OmegaConfBaseException, RecursionError):
        return None


def extent(text: str) -> str:
    """The reference that the text begins with. A brace may lie within quotes, so each is tried as its end."""
    ends = [at + 1 for at, character in enumerate(text[:LONGEST]) if character == "}"]
    if not (found := next((text[:end] for end in ends[:50] if _tree(text[:end])), None)):
        hint = "Put quotes around an argument with brackets or commas." if ends else "Its closing } is missing."
        raise Unresolved(f"OmegaConf cannot read {text[:80]}. {hint}")
    return found


def _from_yaml(text: str) -> Any:
    try:
        return to_plain(read_text(text, "", Path()).data())
    except SpecError:
        raise Unresolved("oc.create was given text that is not YAML.") from None


def evaluate(text: str, resolver: Resolver, rule: str = "configValue") -> Any:
    def follow(key: Any, _: object = None) -> Any:
        return to_plain(resolver.follow(getattr(key, "raw", key)))  # before OmegaConf 2.4 a key is plain text

    def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        match name, args:
            case "oc.env", (str(variable), *default) if len(default) < 2:
                return resolver.variable(variable, "oc.env", *(x if x is None else str(x) for x in default))
            case "oc.select", (str(key), *default) if len(default) < 2:
                try:
                    return follow(key)
                except Unresolved:
                    return default[0] if default else None
            case "oc.decode", (None,):
                return None
            case "oc.decode", (str(source),):
                return resolver.derived(source, evaluate(source, resolver, "singleElement"))
            case "oc.create", (dict() | list() as container,):
                return container
            case "oc.create", (str(source),):
                return resolver.derived(source, _from_yaml(source))
            case "oc.deprecated", (str(key), *_):
                return follow(key)
            case "oc.dict.keys" | "oc.dict.values", (str(key),) if isinstance(found := follow(key), dict):
                return list(found if name.endswith("keys") else found.values())
            case "calc" | "env", _:
                return to_plain(resolver.call(name, (",".join(map(str, args)),)))
        raise Unresolved(f"${{{name[:40]}:…}} is not a resolver, or does not take these arguments. There are {NAMES}.")

    # The text may be a secret, so no error quotes it.
    if not (tree := _tree(text, rule)):
        raise Unresolved("oc.decode was given text that OmegaConf cannot read.")
    try:
        return GrammarVisitor(follow, call, None).visit(tree)
    except (OmegaConfBaseException, RecursionError) as error:
        raise Unresolved(f"OmegaConf cannot resolve it ({type(error).__name__}).") from None
