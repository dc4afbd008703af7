"""Resolves `${key}`, `${calc:...}`, `${env:...}`, `${oc.NAME:...}` and references to needed sweeps, for one trial.

The syntax is OmegaConf's, and `calc` and `env` need no quotes around their arguments. Keys are looked up here, since
an OmegaConf tree takes milliseconds for each cell and cannot say which values came from the environment.

A needed sweep is one that the spec lists in `needs`. Until it has finished it answers with stand-ins, which are
placeholder values. A key is "hidden" if its value came from an environment variable, and is stored and shown as it is
written. Only some of those values are secrets, which `core/redaction.py` defines. "The chain" here is the stack of keys
that are being resolved, each of which refers to the next.
"""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import Redactor, is_credential, is_credential_name, is_secret_default, secrets_among
from orchestrator.core.values import is_number, nest, parent_keys, parse_scalar, to_plain
from orchestrator.spec import expressions, needs
from orchestrator.spec.axes import Setting
from orchestrator.spec.reference_syntax import LITERAL_HINT, Parts, Reference, Unresolved, has_reference, parse

MAX_CHAIN = 40  # references that may lead from one to the next
MAX_SIZE = 1_000_000  # characters or items that one value may grow to
MAX_EXACT_DIGITS = 15  # a float does not keep more
TRUE_WORDS = ("yes", "y", "on", "true")


class Resolver:
    """Resolves the references in a spec's keys, and notes which keys depend on a variable, a stand-in or weights.

    Attributes:
        settings: The keys as they are written.
        defaults: The values of the keys that the spec leaves out.
        upstream: The needed sweeps by name, or None where no key may refer to one.
        unknown: The keys whose values depend on a placeholder for the result of a sweep that has not run.
        weights: The keys that hold a needed sweep's weights, each with the folder of those.
        hidden: The keys whose values came from the environment.
        secrets: The secrets that came from the environment, each by the reference that is shown in its place.
        links: Each key or item that holds a reference, paired with each key that it has looked up.
    """

    def __init__(
        self,
        settings: Mapping[str, Setting],
        defaults: Mapping[str, Any],
        upstream: Mapping[str, needs.Upstream] | None = None,
        unknown: Collection[str] = (),
    ) -> None:
        self.settings = settings
        self.defaults = defaults
        self.upstream = upstream
        self.unknown = set(unknown)
        self.weights: dict[str, str] = {}
        self.hidden: set[str] = set()
        self.secrets: dict[str, str] = {}
        self.links: set[tuple[str, str]] = set()
        self._resolved: dict[str, Any] = {}
        self._chain: list[str] = []  # the keys that are being resolved, each of which waits for the next
        self._hidden_items: set[str] = set()  # `hidden`, and the items within those keys

    def value(self, key: str) -> Any:
        """Return the resolved value of a key that the spec sets. Raises SpecError if a reference in it fails."""
        return self._resolve(key, self.settings[key])

    def lookup(self, key: str) -> Any:
        """Return the value of a key, of a whole section, or of an item within a value, such as `optimizer.betas.0`.

        A key that the spec does not set gives its default. Raises Unresolved if there is no such key.
        """
        if self._chain:
            self.links.add((self._chain[-1], key))
        if key in self.settings:
            value = self.value(key)
            # Validation has not run yet, so a boolean key may still hold a text such as `no`.
            if isinstance(self.defaults.get(key), bool) and isinstance(value, str):
                return value.lower() in TRUE_WORDS
            return value
        if key in self.defaults:
            return self.defaults[key]

        all_keys = {**self.defaults, **self.settings}
        prefix = f"{key}."
        section = {name.removeprefix(prefix): self.lookup(name) for name in all_keys if name.startswith(prefix)}
        if section:
            return nest(section)
        with contextlib.suppress(KeyError, IndexError, ValueError, TypeError):
            return self._item_within_value(key)
        raise Unresolved(f"there is no key {key[:80]}.{did_you_mean(key, all_keys)}", key)

    def follow(self, path: str) -> Any:
        """Return the value of `${path}`. The path may have indices in brackets, and leading dots make it relative."""
        # Turn brackets into dotted keys: `.[0]` becomes `.0`, and then `a[0]` becomes `a.0`.
        path = re.sub(r"^(\.*)\[([\w-]+)\]", r"\1\2", path)
        path = re.sub(r"\[([\w-]+)\]", r".\1", path)
        for key in self._absolute_keys(path):
            try:
                return _check_size(self.lookup(key.lstrip(".")))
            except Unresolved as error:
                failure = Unresolved(f"{error} {LITERAL_HINT}", error.key)
        raise failure

    def call(self, resolver: str, arguments: Parts) -> Any:
        """Return the value of `${resolver:arguments}` for one of our own resolvers."""
        if resolver == "calc":
            return self.calculate(arguments)
        if resolver == "env":
            return self._environment_value(self._join(arguments))
        if resolver in needs.RESOLVERS:
            sweep_name, *rest = (_unquote(argument) for argument in self._join(arguments).split(","))
            return self._ask_needed_sweep(resolver, sweep_name, rest)
        if "env" in resolver:
            hint = "Write ${env:NAME}."
        else:
            hint = f"There are calc, env, {', '.join(needs.RESOLVERS)} and OmegaConf's oc.*. {LITERAL_HINT}"
        raise Unresolved(f"${{{resolver[:40]}:…}} is not a resolver. {hint}")

    def calculate(self, parts: Parts) -> Any:
        """Return the value of an expression from `calc` or `where`.

        References in it enter as variables and never as text, so that a value cannot change the expression.
        """
        variables: dict[str, Any] = {}
        text = ""
        for index, part in enumerate(parts):
            if isinstance(part, Reference):
                variables[f"_ref{index}"] = self._evaluate(part)
                text += f"_ref{index}"
            else:
                text += part
        text = _unquote(text)

        def look_up(name: str) -> Any:
            return to_plain(variables[name] if name in variables else self.lookup(name))

        try:
            return expressions.evaluate(text, look_up)
        except expressions.ExpressionError as error:
            shown = re.sub(r"_ref\d+", "${…}", text[:200])
            raise Unresolved(f"in `{shown}`, {error}.") from None

    def read_variable(self, name: str, resolver: str, *default: str | None) -> str | None:
        """Return an environment variable and note any secret in it. If it is not set, return the default, if given.

        `resolver` is `env` or `oc.env`, as the spec wrote it. `default` holds at most one value, which may be None.
        Raises Unresolved if the variable is not set and there is no default.
        """
        value = _value_or_secret_default(name, *default)
        if value is not None:
            self._hide_chain()
            self.secrets |= secrets_among({name: value}, resolver)
            if "notify" in self._chain and not os.path.exists(value):  # a webhook's variable may have any name
                self.secrets[f"${{{resolver}:{name}}}"] = value
            return value
        if default:
            return default[0]
        way_out = "Set it." if is_credential_name(name) else f"Set it, or write ${{{resolver}:{name},default}}."
        raise Unresolved(f"the environment variable {name} is not set. {way_out}")

    def note_derived_secrets(self, source: str, value: object) -> None:
        """Note each item of a value that was parsed from `source` as a secret, if that text holds a secret."""
        references = [reference for reference, secret in self.secrets.items() if secret and secret in source]
        for reference in references:
            for index, text in enumerate(_leaf_texts(value)):
                if text != source:
                    self.secrets[f"{reference}[{index}]"] = text

    def _resolve(self, key: str, setting: Setting) -> Any:
        """Return the resolved value of a key, or of an item such as `key.0`, and remember it.

        If the value depends on a variable, a stand-in or a needed sweep's weights, every key on the chain is marked as
        depending on that too. This also happens when the value comes from the cache.
        """
        if key not in self._resolved:
            if not has_reference(setting.value):
                if key in self.unknown:
                    self.unknown.update(self._chain)
                return setting.value
            self._resolved[key] = self._expand_in_chain(key, setting)
        if key in self._hidden_items:
            self._hide_chain()
        if key in self.unknown:
            self.unknown.update(self._chain)
        if key in self.weights:
            self._note_weights_in_chain(self.weights[key])
        return self._resolved[key]

    def _expand_in_chain(self, key: str, setting: Setting) -> Any:
        """Return a value with its references filled in, and keep its key on the chain of open keys meanwhile.

        Raises SpecError for a cycle or a reference that fails.
        """
        if key in self._chain:
            cycle = " -> ".join([*self._chain[self._chain.index(key) :], key])
            raise SpecError(f"references go round in a cycle: {cycle}.", setting.origin)
        if len(self._chain) >= MAX_CHAIN:
            raise SpecError(f"a chain of references may have at most {MAX_CHAIN} links.", setting.origin)
        self._chain.append(key)
        try:
            if isinstance(setting.value, str):
                return self._expand_text(setting.value)
            return self._expand_container(key, setting)
        except Unresolved as error:
            raise SpecError(Redactor(self.secrets)(f"{key}: {error}"), setting.origin) from None
        finally:
            self._chain.pop()

    def _expand_text(self, text: str) -> Any:
        """Return a text with its references filled in. A text that is one reference takes the type of its value."""
        parts = parse(text)
        if len(parts) == 1 and isinstance(parts[0], Reference):
            return self._evaluate(parts[0])
        return self._join(parts)

    def _expand_container(self, key: str, setting: Setting) -> list[Any] | dict[str, Any]:
        """Return a list or a mapping with each of its items resolved."""
        is_mapping = isinstance(setting.value, dict)
        written_items = setting.value.items() if is_mapping else enumerate(setting.value)
        items: dict[Any, Any] = {}
        size = 0
        for name, item in written_items:
            undotted_name = str(name).replace(".", "·")  # a dot would count as a level in relative references
            items[name] = self._resolve(f"{key}.{undotted_name}", Setting(item, setting.origin))
            size += _size(items[name])
            if size > MAX_SIZE:
                raise _too_large("items")
        return items if is_mapping else list(items.values())

    def _join(self, parts: Parts) -> str:
        """Return the parts as one text, with the value of each reference in its place."""
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            value = self._evaluate(part)
            text += getattr(value, "text", None) or str(to_plain(value))  # a number as it was typed: 3.10 stays 3.10
            if len(text) > MAX_SIZE:
                raise _too_large("characters")
        return text

    def _evaluate(self, reference: Reference) -> Any:
        """Return the value of one reference, which calls a resolver if it has a colon and names a key otherwise."""
        if reference.omegaconf_text:
            from orchestrator.spec import oc_resolvers

            return _check_size(oc_resolvers.evaluate(reference.omegaconf_text, self))
        parts = reference.parts
        if parts and isinstance(parts[0], str) and ":" in parts[0]:
            resolver, _, first_argument = parts[0].partition(":")
            return self.call(resolver.strip(), (first_argument, *parts[1:]))
        return self.follow(self._join(parts).strip())

    def _item_within_value(self, key: str) -> Any:
        """Return an item of a list or a mapping, such as `optimizer.betas.0`.

        Raises KeyError, IndexError, ValueError or TypeError if there is no such item.
        """
        path = next((parent for parent in parent_keys(key) if parent in self.settings or parent in self.defaults), "")
        indices = key[len(path) + 1 :].split(".")
        # `setting` is None once the value needs no more resolving: it is a default, or has been resolved below.
        setting = self.settings.get(path)
        value = setting.value if setting else self.defaults[path]
        for index in indices:
            if setting and isinstance(value, str):  # a reference may give the list or the mapping
                value = self._resolve(path, Setting(value, setting.origin))
                setting = None
            value = value[int(index)] if isinstance(value, list | tuple) else value[index]
            path = f"{path}.{index}"
        return self._resolve(path, Setting(value, setting.origin)) if setting else value

    def _absolute_keys(self, path: str) -> list[str]:
        """Return the keys that a path may mean, in the order in which to try them.

        Each leading dot goes up one level. Within a list the dots count from the item, as in OmegaConf, and where that
        finds nothing they count from the list's own key.
        """
        name = path.lstrip(".")
        levels_up = len(path) - len(name)
        if not levels_up or not self._chain:
            return [path]
        item = self._chain[-1]
        written_key = next(key for key in (item, *parent_keys(item)) if key in self.settings)
        return [".".join([*start.split(".")[:-levels_up], name]) for start in (item, written_key)]

    def _environment_value(self, arguments: str) -> Any:
        """Return the value of `${env:NAME}` or `${env:NAME,default}`, given the text after the colon."""
        name, comma, default = (part.strip() for part in arguments.partition(","))
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Unresolved("${env:NAME} takes the name of a variable, and then an optional default.")
        if comma and name not in os.environ:
            unquoted = _unquote(default)
            if is_secret_default(name, unquoted):
                text = self.read_variable(name, "env", unquoted) or ""
                return _parse_variable(text) if unquoted == default else text
            return parse_scalar(default) if unquoted == default else unquoted
        return _parse_variable(self.read_variable(name, "env") or "")

    def _ask_needed_sweep(self, resolver: str, sweep_name: str, arguments: list[str]) -> Any:
        """Return the value of `${best:...}`, `${weights:...}` or `${fit:...}`.

        The keys that are being resolved are marked if the answer is a placeholder, a secret or a folder of weights.
        """
        if len(arguments) not in needs.ARGUMENT_COUNTS[resolver] or not all(arguments):
            raise Unresolved(f"write {needs.RESOLVERS[resolver]}, with a name from needs.")
        if self.upstream is None:
            raise Unresolved("a key that steers the sweep cannot come from a needed one, except search.start.")
        upstream = self.upstream.get(sweep_name)
        if not upstream:
            raise Unresolved(needs.not_needed_message(sweep_name, list(self.upstream)))
        if not upstream.known:
            self.unknown.update(self._chain)
        try:
            if resolver == "fit":
                return upstream.fit(arguments[0], arguments[1:], self.lookup)
            if resolver == "weights":
                # The first key on the chain is the one that will hold the weights in the end.
                folder = upstream.weights(self._chain[0] if self._chain else "")
                self._note_weights_in_chain(folder)
                return folder
            answer = upstream.best(arguments[0])
        except SpecError as error:
            if error.problems[0].place:  # the mistake is another key's, and has its own place
                raise
            raise Unresolved(str(error)) from None
        if answer.secret:
            self._hide_chain()
            self.secrets |= upstream.secrets
        return answer.value

    def _hide_chain(self) -> None:
        """Note that all the keys that are being resolved hold a value from the environment."""
        self._hidden_items.update(self._chain)
        self.hidden.update(key for key in self._chain if key in self.settings)

    def _note_weights_in_chain(self, folder: str) -> None:
        """Note that all the keys that are being resolved hold the weights in this folder.

        Raises Unresolved if one of them holds other weights already.
        """
        for key in self._chain:
            if self.weights.setdefault(key, folder) != folder:
                raise Unresolved("one key can hold the weights of only one sweep.")


class SecretlessResolver(Resolver):
    """A Resolver to which a credential's variable gives its own name, so that no value changes when that is renewed."""

    def read_variable(self, name: str, resolver: str, *default: str | None) -> str | None:
        if is_credential(name, _value_or_secret_default(name, *default) or ""):
            return f"secret-{name}"
        return super().read_variable(name, resolver, *default)


def _value_or_secret_default(name: str, default: str | None = None) -> str | None:
    """Return a variable's value, or else its default if that is a secret, which is then treated like such a value."""
    if name in os.environ:
        return os.environ[name]
    return default if default and is_secret_default(name, default) else None


def _unquote(text: str) -> str:
    """Return a text without its outer spaces, and without the quotes if one pair encloses all of it."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[-1] == text[0] and text[0] not in text[1:-1]
    return text[1:-1] if is_quoted else text


def _parse_variable(text: str) -> object:
    """Return a variable's text as a boolean or a number if it surely is one. A token such as 007 must stay as it is."""
    value = parse_scalar(text)
    if isinstance(value, bool):
        return value
    if is_number(value) and len(text) <= MAX_EXACT_DIGITS:
        has_leading_zero_or_underscore = re.match(r"[-+]?0[0-9xo]|.*_", text)
        if not has_leading_zero_or_underscore:
            return value
    return text


def _leaf_texts(value: object) -> list[str]:
    """Return the text of every scalar within a value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _leaf_texts(item)]
    return [str(value)]


def _size(value: object) -> int:
    """Return the number of items and characters in a value."""
    if isinstance(value, dict):
        return 1 + sum(map(_size, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(_size, value))
    return 1 + len(value) if isinstance(value, str) else 1


def _check_size(value: object) -> object:
    """Return the value as it is. Raises Unresolved if it has grown past the limit."""
    if _size(value) > MAX_SIZE:
        raise _too_large("items")
    return value


def _too_large(unit: str) -> Unresolved:
    return Unresolved(f"its references expand past the limit of {MAX_SIZE:,} {unit}.")
