"""Resolves `${key}`, `${calc:...}` and `${env:...}` for one trial.

The syntax is OmegaConf's. Its resolver is not used, because it takes milliseconds for each cell and
cannot say which values came from the environment.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.core.config import nearest
from orchestrator.core.errors import SpecError
from orchestrator.core.values import is_number, nest, plain, scalar
from orchestrator.spec import expressions
from orchestrator.spec.axes import Setting

MAX_CHAIN = 40
MAX_SIZE = 1_000_000  # characters or items that one value may grow to
TOKEN = re.compile(r"(\\*)\$\{|[{}]")
LITERAL = r"Write \${ for a literal ${."


@dataclass(frozen=True)
class Reference:
    parts: tuple["str | Reference", ...]


class Unresolved(LookupError):
    """A reference cannot be resolved. `key` is set when the cause is a key that does not exist."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@lru_cache(maxsize=4096)
def parse(text: str) -> tuple[str | Reference, ...]:
    stack: list[list[str | Reference]] = [[]]
    at = 0
    for token in TOKEN.finditer(text):
        stack[-1].append(text[at : token.start()])
        at = token.end()
        if token[1] is not None:
            stack[-1].append("\\" * (len(token[1]) // 2) + ("${" if len(token[1]) % 2 else ""))
            if len(token[1]) % 2 == 0:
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
    value = scalar(text)
    if is_number(value) and len(text) < 16 and not re.match(r"[-+]?0[0-9xo]|.*_", text):
        return value
    return value if isinstance(value, bool) else text


class Resolver:
    """`hidden` gathers the keys whose values came from the environment, and `secrets` those values."""

    def __init__(self, settings: Mapping[str, Setting], defaults: Mapping[str, Any]) -> None:
        self.settings, self.defaults = settings, defaults
        self.hidden: set[str] = set()
        self.secrets: dict[str, str] = {}
        self._done: dict[str, Any] = {}
        self._chain: list[str] = []

    def value(self, key: str) -> Any:
        setting = self.settings[key]
        if key not in self._done:
            if not has_reference(setting.value):
                return setting.value
            if key in self._chain:
                cycle = " -> ".join([*self._chain[self._chain.index(key) :], key])
                raise SpecError(f"references go round in a cycle: {cycle}.", setting.origin)
            if len(self._chain) >= MAX_CHAIN:
                raise SpecError(f"a chain of references may have at most {MAX_CHAIN} links.", setting.origin)
            self._chain.append(key)
            try:
                self._done[key] = self._expand(setting.value)
            except Unresolved as error:
                raise SpecError(f"{key}: {error}", setting.origin) from None
            finally:
                self._chain.pop()
        if key in self.hidden:
            self.hidden.update(self._chain)
        return self._done[key]

    def lookup(self, key: str) -> Any:
        """A key, a whole section or an item of a list. What the spec leaves out has its default."""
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
        parent, _, last = key.rpartition(".")
        if last.isdecimal() and len(last) < 9 and (parent in self.settings or parent in self.defaults):
            items = self.lookup(parent)
            if isinstance(items, list | tuple) and int(last) < len(items):
                return items[int(last)]
        hint = nearest(key, {**self.defaults, **self.settings})
        raise Unresolved(f"there is no key {key[:80]}.{hint}", key)

    def calculate(self, parts: tuple[str | Reference, ...]) -> Any:
        """Inner references enter as values, never as text, so that a value cannot change the expression."""
        inner = {f"_ref{at}": self._reference(part) for at, part in enumerate(parts) if isinstance(part, Reference)}
        text = _unquote("".join(part if isinstance(part, str) else f"_ref{at}" for at, part in enumerate(parts)))
        try:
            return expressions.evaluate(text, lambda name: plain(inner[name] if name in inner else self.lookup(name)))
        except expressions.ExpressionError as error:
            shown = re.sub(r"_ref\d+", "${…}", text[:200])
            raise Unresolved(f"in `{shown}`, {error}.") from None

    def _expand(self, value: Any) -> Any:
        if isinstance(value, str):
            parts = parse(value) if "${" in value else (value,)
            alone = len(parts) == 1 and isinstance(parts[0], Reference)
            return self._reference(parts[0]) if alone else self._join(parts)  # type: ignore[arg-type]
        if not isinstance(value, list | dict):
            return value
        items, size = [], 0
        for item in value.values() if isinstance(value, dict) else value:
            items.append(self._expand(item))
            if (size := size + _size(items[-1])) > MAX_SIZE:
                raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} items.")
        return dict(zip(value, items, strict=True)) if isinstance(value, dict) else items

    def _join(self, parts: tuple[str | Reference, ...]) -> str:
        text = ""
        for part in parts:
            value = part if isinstance(part, str) else self._reference(part)
            text += getattr(value, "text", None) or str(plain(value))  # 3.10 stays 3.10
            if len(text) > MAX_SIZE and not isinstance(part, str):
                raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} characters.")
        return text

    def _reference(self, reference: Reference) -> Any:
        first, *rest = reference.parts or ("",)
        resolver, colon, argument = first.partition(":") if isinstance(first, str) else ("", "", "")
        if not colon:
            return self._follow(self._join(reference.parts).strip())
        if resolver.strip() == "calc":
            return self.calculate((argument, *rest))
        if resolver.strip() == "env":
            return self._variable(self._join((argument, *rest)))
        hint = "Write ${env:NAME}." if "env" in resolver else f"There are calc and env. {LITERAL}"
        raise Unresolved(f"${{{resolver[:40]}:…}} is not a resolver. {hint}")

    def _follow(self, key: str) -> Any:
        key = re.sub(r"\[(\w+)\]", r".\1", key)
        if up := len(key) - len(key.lstrip(".")):
            key = ".".join([*(self._chain[-1].split(".")[:-up] if self._chain else []), key[up:]])
        try:
            value = self.lookup(key)
        except Unresolved as error:
            raise Unresolved(f"{error} {LITERAL}", error.key) from None
        if _size(value) > MAX_SIZE:
            raise Unresolved(f"its references expand past the limit of {MAX_SIZE:,} items.")
        return value

    def _variable(self, argument: str) -> Any:
        name, comma, default = argument.partition(",")
        name = name.strip()
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Unresolved("${env:NAME} takes the name of a variable, and then an optional default.")
        if name in os.environ:
            self.hidden.update(self._chain)
            self.secrets[f"${{env:{name}}}"] = os.environ[name]
            return _from_environment(os.environ[name])
        if comma:
            return scalar(default.strip()) if _unquote(default) == default.strip() else _unquote(default)
        raise Unresolved(f"the environment variable {name} is not set. Set it, or write ${{env:{name},default}}.")
