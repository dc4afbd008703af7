"""Reads `needs`, which names the sweeps that a spec builds on, and defines what a spec may ask of those sweeps."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.core.errors import SpecError
from orchestrator.core.values import flatten
from orchestrator.spec.axes import Setting
from orchestrator.spec.nodes import Node, Origin

# The references and the axis forms that take values from a needed sweep, each with an example for messages.
RESOLVERS = {"best": "${best:NAME,KEY}", "weights": "${weights:NAME}", "fit": "${fit:NAME,KEY}"}
FORMS = {"near": "{near: NAME, factor: 3}", "top": "{top: NAME, count: 3}"}
ARGUMENT_COUNTS = {"best": (1,), "weights": (0,), "fit": (1, 3)}  # what each resolver allows after NAME
REFERENCE = re.compile(rf"(?<!\\)\$\{{\s*({'|'.join(RESOLVERS)})\s*:")
SWEEP_NAME = re.compile(r"\w[\w-]{0,59}")


@dataclass
class Need:
    """One entry of `needs`: the path of a spec and the keys that are laid over it. An inline spec has only keys."""

    origin: Origin
    path: Node | None = None
    layers: list[Node] = field(default_factory=list)


@dataclass
class Answer:
    """The value that a needed sweep found best for a key."""

    value: Any
    secret: bool = False  # it came from the environment
    tried: Sequence[float] = ()  # where the key is an axis of numbers: its values, or the ends of its range


@dataclass
class Winner:
    """One of a sweep's best configurations."""

    values: dict[str, Setting]  # of its axes, and of the keys that it took from other sweeps
    labels: dict[str, str]  # the name of the variant that it is in, by the key of each axis of variants


class Upstream(Protocol):
    """A needed sweep. A question that it cannot answer raises a SpecError."""

    known: bool  # false while it has no result and gives stand-ins: placeholders by which a spec can be checked
    axes: frozenset[str]
    secrets: dict[str, str]
    passed_on: set[str]  # the folders of weights that it took from another sweep, and has given out as values

    def best(self, key: str) -> Answer:
        """Return the value that this key has in the sweep's best configuration."""

    def weights(self, key: str) -> str:
        """Return the folder of the best trial's weights. `key` is the key of the asking spec that will hold it."""

    def fit(self, key: str, size_and_tokens: Sequence[str], lookup: Callable[[str], Any]) -> float:
        """Return the value that a scaling law predicts for this key in the asking trial.

        `lookup` gives that trial's keys. `size_and_tokens` may name its size and its tokens.
        """

    def winners(self) -> Iterator[Winner]:
        """Yield the sweep's configurations, from the best down."""


def entries(key: str, node: Node) -> Iterator[tuple[str, Node]]:
    """Yield each sweep that `needs`, or a dotted key under it, mentions: its name, and what is written for it.

    `key` is `needs` or a key such as `needs.proxy.seed`, and `node` is its value. For the latter, the name is `proxy`
    and what is written is `{seed: VALUE}`. Raises SpecError for an invalid name or a `needs` that is no mapping.
    """
    if key != "needs":
        written = {key.removeprefix("needs."): node}
    elif isinstance(node.value, dict):
        written = node.value
    else:
        raise SpecError("needs maps names to specs, as in `needs: {proxy: proxy.yaml}`.", node.origin)
    for dotted_key, entry in written.items():
        name, _, inner_key = dotted_key.partition(".")
        if not SWEEP_NAME.fullmatch(name):
            raise SpecError(f"needs: {name[:80]!r} cannot be a name. Use letters, digits, - and _.", entry.origin)
        yield name, Node({inner_key: entry}, entry.origin) if inner_key else entry


def amend(needs: dict[str, Need], name: str, node: Node) -> None:
    """Apply a layer's entry for one needed sweep: a path replaces it, null removes it, and keys are laid over it."""
    if node.value is None:
        needs.pop(name, None)
    elif isinstance(node.value, dict):
        need = needs.setdefault(name, Need(origin=node.origin))
        need.layers.append(node)
    elif isinstance(node.value, str) and node.value and "\0" not in node.value:
        needs[name] = Need(origin=node.origin, path=node)
    else:
        raise SpecError(f"needs.{name} takes the path of a spec, or a spec itself.", node.origin)


def not_needed_message(name: str, needed: Sequence[str]) -> str:
    """Return the message for a reference or an axis that names a sweep which is not in `needs`."""
    hint = f"It has {', '.join(needed)}" if needed else f"Add `needs: {{{name[:60]}: FILE}}`"
    return f"{name[:60]} is not in needs, which is not inherited. {hint}."


def borrowed_keys(written: Mapping[str, Any]) -> list[str]:
    """Return the keys, other than axes and starting points, that a merged spec takes from needed sweeps."""
    values = flatten({**written, "space": None, "search": None})
    return [key for key, value in values.items() if REFERENCE.search(str(value))]


def borrowed(keys: Sequence[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that a trial's nested configuration has for the dotted keys from `borrowed_keys`."""
    if not keys:
        return {}
    values = flatten(config)
    return {key: values[key] for key in keys if key in values}
