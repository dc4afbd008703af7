"""Resolves `${key}`, `${calc:...}`, `${env:...}`, `${oc.NAME:...}` and those to needed sweeps, for one trial.

The syntax is OmegaConf's, and `calc` and `env` need no quotes around their arguments. Keys are looked up here, since
an OmegaConf tree takes milliseconds for each cell and cannot say which values came from the environment.
"""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import is_number, nest, parent_keys, parse_scalar, to_plain
from orchestrator.spec import expressions, needs
from orchestrator.spec.axes import Setting

MAX_CHAIN = 40
MAX_SIZE = 1_000_000  # characters or items that one value may grow to
TOKEN = re.compile(r"(\\*)\$\{|[{}]")
OC = re.compile(r"\s*oc\.[\w.]+\s*:")
LITERAL = r"Write \${ for a literal ${."


@dataclass(frozen=True)
class Reference:
    parts: tuple["str | Reference", ...]
    whole: str = ""  # the text of one of OmegaConf's resolvers, in place of parts


class Unresolved(LookupError):
    """A reference cannot be resolved. `key` is set when the cause is a key that does not exist."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@lru_cache(maxsize=4096)
def parse(text: str) -> tuple[str | Reference, ...]:
    stack: list[list[str | Reference]] = [[]]
    at = 0
    while token := TOKEN.search(text, at):
        stack[-1].append(text[at : token.start()])
        at = token.end()
        if token[1] is not None:
            stack[-1].append("\\" * (len(token[1]) // 2) + ("${" if len(token[1]) % 2 else ""))
            if len(token[1]) % 2 == 0 and OC.match(text, at):
                from orchestrator.spec.oc_resolvers import extent

                stack[-1].append(Reference((), whole := extent(text[at - 2 :])))
                at += len(whole) - 2
            elif len(token[1]) % 2 == 0:
                stack.append([])
        elif token[0] == "}" and len(stack) > 1:
            inner = stack.pop()
            stack[-1].append(Reference(tuple(part for part in inner if part != "")))
        else:
            stack[-1].append(token[0])
        if len(stack) > 10:
            raise Unresolved("references nest too deeply.")
    if len(stack) > 1:
        raise Unresolved(f"a ${{ is never closed. {LITERAL}")
    return tuple(part for part in [*stack[0], text[at:]] if part != "")


def has_reference(value: Any) -> bool:
    if isinstance(value, str):
        return "${" in value
    if isinstance(value, list | dict):
        return any(map(has_reference, value.values() if isinstance(value, dict) else value))
    return False


def escape(value: Any) -> Any:
    """The spelling that resolves to this very value."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", value)
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    return [escape(item) for item in value] if isinstance(value, list) else value


def _unquote(text: str) -> str:
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if quoted else text


def _size(value: Any) -> int:
    if isinstance(value, list | dict):
        return 1 + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) + 1 if isinstance(value, str) else 1


def _from_environment(text: str) -> Any:
    """A number only where it is surely one: a token such as 007 must arrive as it is."""
    value = parse_scalar(text)
    if is_number(value) and len(text) < 16 and not re.match(r"[-+]?0[0-9xo]|.*_", text):
        return value
    return value if isinstance(value, bool) else text


class Resolver:
    """`hidden` gathers the keys whose values came from the environment, and `secrets` those values."""

    def __init__(
        self,
        settings: Mapping[str, Setting],
        defaults: Mapping[str, Any],
        upstream: Mapping[str, needs.Upstream] | None = None,
        unknown: Collection[str] = (),
    ) -> None:
        """Without `upstream`, no key may refer to a needed sweep."""
        self.settings, self.defaults, self.upstream = settings, defaults, upstream
        self.unknown = set(unknown)  # the keys whose values rest on a stand-in
        self.weights: dict[str, str] = {}  # those that hold a needed sweep's weights, with their folder
        self.hidden: set[str] = set()
        self.secrets: dict[str, str] = {}
        self._done: dict[str, Any] = {}
        self._chain: list[str] = []
        self._secret_keys: set[str] = set()  # `hidden`, and the items within those keys

    def value(self, key: str) -> Any:
        return self._resolve(key, self.settings[key])

    def _resolve(self, key: str, setting: Setting) -> Any:
        """`key` may lead on into a list, or into a mapping within one."""
        if key not in self._done:
            if not has_reference(setting.value):
                self.unknown.update(self._chain if key in self.unknown else ())
                return setting.value
            if key in self._chain:
                cycle = " -> ".join([*self._chain[self._chain.index(key) :], key])
                raise SpecError(f"references go round in a cycle: {cycle}.", setting.origin)
            if len(self._chain) >= MAX_CHAIN:
                raise SpecError(f"a chain of references may have at most {MAX_CHAIN} links.", setting.origin)
            self._chain.append(key)
            try:
                self._done[key] = self._expand(key, setting)
            except Unresolved as error:
                raise SpecError(Redactor(self.secrets)(f"{key}: {error}"), setting.origin) from None
            finally:
                self._chain.pop()
        if key in self._secret_keys:
            self._hide()
        if key in self.unknown:
            self.unknown.update(self._chain)
        if key in self.weights:
            self._hold(self.weights[key])
        return self._done[key]

    def _hold(self, weights: str) -> None:
        if any(self.weights.setdefault(key, weights) != weights for key in self._chain):
            raise Unresolved("one key can hold the weights of only one sweep.")

    def _hide(self) -> None:
        self._secret_keys.update(self._chain)
        self.hidden.update(key for key in self._chain if key in self.settings)

    def lookup(self, key: str) -> Any:
        """A key, a whole section or an item within a value. What the spec leaves out has its default."""
        if key in self.settings:
            value = self.value(key)
            if isinstance(self.defaults.get(key), bool) and isinstance(value, str):
                return value.lower() in ("yes", "y", "on", "true")
            return value
        if key in self.defaults:
            return self.defaults[key]
        names = [name for name in {**self.defaults, **self.settings} if name.startswith(key + ".")]
        if names:
            return nest({name[len(key) + 1 :]: self.lookup(name) for name in names})
        owner = next((x for x in parent_keys(key) if x in self.settings or x in self.defaults), "")
        with contextlib.suppress(KeyError, IndexError, ValueError, TypeError):
            setting = self.settings.get(owner)
            value = setting.value if setting else self.defaults[owner]
            for part in key[len(owner) + 1 :].split("."):
                if setting and isinstance(value, str):  # a reference may give the list or the mapping
                    value, setting = self._resolve(owner, Setting(value, setting.origin)), None
                value, owner = value[int(part)] if isinstance(value, list | tuple) else value[part], f"{owner}.{part}"
            return self._resolve(owner, Setting(value, setting.origin)) if setting else value
        hint = did_you_mean(key, {**self.defaults, **self.settings})
        raise Unresolved(f"there is no key {key[:80]}.{hint}", key)

    def calculate(self, parts: tuple[str | Reference, ...]) -> Any:
        """Inner references enter as values, never as text, so that a value cannot change the expression."""
        inner = {f"_ref{at}": self._reference(part) for at, part in enumerate(parts) if isinstance(part, Reference)}
        text = _unquote("".join(part if isinstance(part, str) else f"_ref{at}" for at, part in enumerate(parts)))
        try:
            return expressions.evaluate(
                text, lambda name: to_plain(inner[name] if name in inner else self.lookup(name))
            )
        except expressions.ExpressionError as error:
            shown = re.sub(r"_ref\d+", "${…}", text[:200])
            raise Unresolved(f"in `{shown}`, {error}.") from None

    def _expand(self, key: str, setting: Setting) -> Any:
        if isinstance(value := setting.value, str):
            parts = parse(value)
            alone = len(parts) == 1 and isinstance(parts[0], Reference)
            return self._reference(parts[0]) if alone else self._join(parts)  # type: ignore[arg-type]
        items, size = {}, 0
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            items[name] = self._resolve(f"{key}.{str(name).replace('.', '·')}", Setting(item, setting.origin))
            if (size := size + _size(items[name])) > MAX_SIZE:
                raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} items.")
        return items if isinstance(value, dict) else list(items.values())

    def _join(self, parts: tuple[str | Reference, ...]) -> str:
        text = ""
        for part in parts:
            value = part if isinstance(part, str) else self._reference(part)
            text += getattr(value, "text", None) or str(to_plain(value))  # 3.10 stays 3.10
            if len(text) > MAX_SIZE and not isinstance(part, str):
                raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} characters.")
        return text

    def _reference(self, reference: Reference) -> Any:
        if reference.whole:
            from orchestrator.spec.oc_resolvers import evaluate

            return _bounded(evaluate(reference.whole, self))
        first, *rest = reference.parts or ("",)
        name, colon, argument = first.partition(":") if isinstance(first, str) else ("", "", "")
        return self.call(name.strip(), (argument, *rest)) if colon else self.follow(self._join(reference.parts).strip())

    def call(self, resolver: str, parts: tuple[str | Reference, ...]) -> Any:
        if resolver == "calc":
            return self.calculate(parts)
        if resolver in needs.RESOLVERS:
            return self._borrow(resolver, *(_unquote(part) for part in self._join(parts).split(",")))
        if resolver != "env":
            known = f"There are calc, env, {', '.join(needs.RESOLVERS)} and OmegaConf's oc.*. {LITERAL}"
            hint = "Write ${env:NAME}." if "env" in resolver else known
            raise Unresolved(f"${{{resolver[:40]}:…}} is not a resolver. {hint}")
        name, comma, default = (part.strip() for part in self._join(parts).partition(","))
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Unresolved("${env:NAME} takes the name of a variable, and then an optional default.")
        if comma and name not in os.environ:
            return parse_scalar(default) if _unquote(default) == default else _unquote(default)
        return _from_environment(self.variable(name, "env"))

    def _borrow(self, resolver: str, name: str, *arguments: str) -> Any:
        if len(arguments) not in {"best": (1,), "weights": (0,), "fit": (1, 3)}[resolver] or not all(arguments):
            raise Unresolved(f"write {needs.RESOLVERS[resolver]}, with a name from needs.")
        if self.upstream is None:
            raise Unresolved("a key that steers the sweep cannot come from a needed one, except search.start.")
        if not (upstream := self.upstream.get(name)):
            raise Unresolved(needs.lacking(name, list(self.upstream)))
        self.unknown.update(() if upstream.known else self._chain)
        try:
            if resolver == "fit":
                return upstream.fit(arguments[0], arguments[1:], self.lookup)
            if resolver == "weights":
                self._hold(folder := upstream.weights(self._chain[0] if self._chain else ""))
                return folder
            answer = upstream.best(arguments[0])
        except SpecError as error:
            if error.problems[0].place:  # another key's mistake
                raise
            raise Unresolved(str(error)) from None
        if answer.secret:
            self._hide()
            self.secrets |= upstream.secrets
        return answer.value

    def follow(self, key: str) -> Any:
        key = re.sub(r"\[([\w-]+)\]", r".\1", re.sub(r"^(\.*)\[([\w-]+)\]", r"\1\2", key))
        meanings = [key]
        if (up := len(key) - len(key.lstrip("."))) and self._chain:
            # Within a list, dots count from the item, as in OmegaConf. Where that finds nothing, from the list's key.
            starts = (
                self._chain[-1],
                next(x for x in (self._chain[-1], *parent_keys(self._chain[-1])) if x in self.settings),
            )
            meanings = [".".join([*start.split(".")[:-up], key[up:]]) for start in starts]
        for meaning in meanings:
            try:
                return _bounded(self.lookup(meaning.lstrip(".")))
            except Unresolved as error:
                failure = Unresolved(f"{error} {LITERAL}", error.key)
        raise failure

    def variable(self, name: str, resolver: str, *default: Any) -> Any:
        if name in os.environ:
            self._hide()
            self.secrets[f"${{{resolver}:{name}}}"] = os.environ[name]
        elif not default:
            raise Unresolved(
                f"the environment variable {name} is not set. Set it, or write ${{{resolver}:{name},default}}."
            )
        return os.environ.get(name, *default)

    def derived(self, source: str, value: Any) -> Any:
        """What was read out of a secret is secret too."""
        for reference in [reference for reference, secret in self.secrets.items() if secret and secret in source]:
            self.secrets |= {f"{reference}[{at}]": text for at, text in enumerate(_texts(value)) if text != source}
        return value


def _texts(value: Any) -> list[str]:
    if isinstance(value, list | dict):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [str(value)]


def _bounded(value: Any) -> Any:
    if _size(value) > MAX_SIZE:
        raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} items.")
    return value
