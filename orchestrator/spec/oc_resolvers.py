"""Evaluates OmegaConf's own resolvers, `${oc.NAME:...}`. Its grammar reads their arguments, and we look keys up."""

from pathlib import Path
from typing import Any, Protocol

from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from orchestrator.core.errors import SpecError
from orchestrator.core.values import to_plain
from orchestrator.spec.oc_grammar import Rule, parse_tree
from orchestrator.spec.reading import read_text
from orchestrator.spec.reference_syntax import Parts, Unresolved

RESOLVER_NAMES = "calc, env, oc.env, oc.select, oc.decode, oc.create, oc.deprecated, oc.dict.keys and oc.dict.values"


class Scope(Protocol):
    """Gives the keys and the environment variables of one trial. `references.Resolver` implements it."""

    def follow(self, path: str) -> Any:
        """Return the value of `${path}`."""

    def call(self, resolver: str, arguments: Parts) -> Any:
        """Return the value of `${resolver:arguments}` for one of our own resolvers."""

    def read_variable(self, name: str, resolver: str, *default: str | None) -> str | None:
        """Return an environment variable, and note that it is a secret."""

    def note_derived_secrets(self, source: str, value: object) -> None:
        """Note that a value which was parsed from `source` is secret, if that text holds a secret."""


def evaluate(text: str, scope: Scope, rule: Rule = "configValue") -> Any:
    """Return the value of a text in OmegaConf's syntax. The text may be a secret, so no error quotes it."""
    tree = parse_tree(text, rule)
    if not tree:
        raise Unresolved("oc.decode was given text that OmegaConf cannot read.")
    callbacks = _Callbacks(scope)
    try:
        return GrammarVisitor(callbacks.look_up, callbacks.call_resolver, None).visit(tree)
    except (OmegaConfBaseException, RecursionError) as error:
        raise Unresolved(f"OmegaConf cannot resolve it ({type(error).__name__}).") from None


class _Callbacks:
    """The two functions that OmegaConf's visitor calls for the references that it meets."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def look_up(self, key: Any, memo: object = None) -> Any:
        """Return the value of `${key}`."""
        path = getattr(key, "raw", key)  # before OmegaConf 2.4 a key is plain text
        return to_plain(self._scope.follow(path))

    def call_resolver(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        """Return the value of `${name:args}`. Raises Unresolved if no such resolver takes these arguments."""
        match name, args:
            case "oc.env", (str(variable), *default) if len(default) <= 1:
                default_text = [None if value is None else str(value) for value in default]
                return self._scope.read_variable(variable, "oc.env", *default_text)
            case "oc.select", (str(key), *default) if len(default) <= 1:
                return self._select(key, default[0] if default else None)
            case "oc.decode", (None,):
                return None
            case "oc.decode", (str(source),):
                value = evaluate(source, self._scope, "singleElement")
                self._scope.note_derived_secrets(source, value)
                return value
            case "oc.create", (dict() | list() as container,):
                return container
            case "oc.create", (str(source),):
                value = _parse_yaml(source)
                self._scope.note_derived_secrets(source, value)
                return value
            case "oc.deprecated", (str(key), *_):
                return self.look_up(key)
            case "oc.dict.keys" | "oc.dict.values", (str(key),):
                mapping = self.look_up(key)
                if isinstance(mapping, dict):
                    return list(mapping.keys() if name == "oc.dict.keys" else mapping.values())
            case "calc" | "env", _:
                arguments = ",".join(map(str, args))
                return to_plain(self._scope.call(name, (arguments,)))
        raise Unresolved(
            f"${{{name[:40]}:…}} is not a resolver, or does not take these arguments. There are {RESOLVER_NAMES}."
        )

    def _select(self, key: str, default: object) -> object:
        try:
            return self.look_up(key)
        except Unresolved:
            return default


def _parse_yaml(text: str) -> Any:
    try:
        return to_plain(read_text(text, "", Path()).data())
    except SpecError:
        raise Unresolved("oc.create was given text that is not YAML.") from None
