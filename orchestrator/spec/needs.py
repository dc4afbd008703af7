"""`needs`: the sweeps that a spec builds on, and what it may ask of them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.core.errors import SpecError
from orchestrator.core.values import flatten
from orchestrator.spec.axes import Setting
from orchestrator.spec.reading import Node, Origin

RESOLVERS = {"best": "${best:NAME,KEY}", "weights": "${weights:NAME}", "fit": "${fit:NAME,KEY}"}
REFERENCE = re.compile(rf"(?<!\\)\$\{{\s*({'|'.join(RESOLVERS)})\s*:")
FORMS = {"near": "{near: NAME, factor: 3}", "top": "{top: NAME, count: 3}"}


@dataclass
class Need:
    """A spec by its path or inline, with the keys that are laid over it."""

    origin: Origin
    path: Node | None = None
    layers: list[Node] = field(default_factory=list)


@dataclass
class Answer:
    value: Any
    secret: bool = False  # it came from the environment
    tried: Sequence[float] = ()  # where the key is an axis of numbers: its values, or the ends of its range


@dataclass
class Winner:
    """One of a sweep's best configurations."""

    values: dict[str, Setting]  # of its axes, and of the keys that it took from other sweeps
    labels: dict[str, str]  # the variants that it is in


class Upstream(Protocol):
    """A needed sweep. A question that it cannot answer raises a SpecError."""

    known: bool  # false while it answers with stand-ins, by which a chain is checked before it runs
    axes: frozenset[str]
    secrets: dict[str, str]
    passed_on: set[str]  # the folders of weights that it took from another sweep, and has given out as values

    def best(self, key: str) -> Answer: ...

    def weights(self, key: str) -> str:
        """For that key of the asking spec."""

    def fit(self, key: str, place: Sequence[str], lookup: Callable[[str], Any]) -> float:
        """`lookup` gives the asking trial's keys. `place` may name its size and its tokens."""

    def winners(self) -> Iterator[Winner]:
        """Best first."""


def entries(name: str, node: Node) -> Iterator[tuple[str, Node]]:
    """From `needs` or a dotted key under it: each sweep's name, and what is said of it."""
    if name == "needs" and not isinstance(node.value, dict):
        raise SpecError("needs maps names to specs, as in `needs: {proxy: proxy.yaml}`.", node.origin)
    for key, inner in node.value.items() if name == "needs" else [(name.removeprefix("needs."), node)]:
        own, _, rest = key.partition(".")
        if not re.fullmatch(r"\w[\w-]{0,59}", own):
            raise SpecError(f"needs: {own[:80]!r} cannot be a name. Use letters, digits, - and _.", inner.origin)
        yield own, Node({rest: inner}, inner.origin) if rest else inner


def amend(needs: dict[str, Need], name: str, node: Node) -> None:
    """A path replaces the entry, null removes it, and keys are laid over it."""
    if node.value is None:
        needs.pop(name, None)
    elif isinstance(node.value, dict):
        needs.setdefault(name, Need(node.origin)).layers.append(node)
    elif isinstance(node.value, str) and node.value and "\0" not in node.value:
        needs[name] = Need(node.origin, node)
    else:
        raise SpecError(f"needs.{name} takes the path of a spec, or a spec itself.", node.origin)


def lacking(name: str, names: Sequence[str]) -> str:
    has = f"It has {', '.join(names)}" if names else f"Add `needs: {{{name[:60]}: FILE}}`"
    return f"{name[:60]} is not in needs, which is not inherited. {has}."


def borrowed_keys(written: Mapping[str, Any]) -> list[str]:
    """The keys, other than axes, that a merged spec takes from needed sweeps."""
    return [key for key, x in flatten({**written, "space": None, "search": None}).items() if REFERENCE.search(str(x))]


def borrowed(keys: Sequence[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """A trial's values for those keys."""
    values = flatten(config) if keys else {}
    return {key: values[key] for key in keys if key in values}
