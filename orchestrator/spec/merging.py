"""Lays a spec over what it extends, and the overrides over that."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.core.config import as_list
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, is_within, keeps_null, parent_keys
from orchestrator.spec import needs, reading
from orchestrator.spec.axes import Setting, Space, Variants
from orchestrator.spec.forms import SpaceReader, borrowing, check_key, is_distribution
from orchestrator.spec.needs import Need, Upstream
from orchestrator.spec.reading import Node, Origin
from orchestrator.spec.space import walk

MAX_FILES = 100
# A layer that gives one of these keys replaces the whole section. One that gives only an option amends it.
HEADS = {"objective": ("objective.minimize", "objective.maximize"), "scheduler": ("scheduler.name",)}
HEADS |= {"search.sampler": ("search.sampler.class",)}
SHORTHANDS = {"scheduler": "scheduler.name", "arguments": "arguments.style"}

Source = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


@dataclass
class Document:
    """Everything that a spec says, merged but not yet validated."""

    origin: Origin
    stem: str | None = None
    path: Path | None = None
    overrides: list[Node] = field(default_factory=list)
    settings: dict[str, Setting] = field(default_factory=dict)
    space: Space = field(default_factory=dict)
    where: list[Setting] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)
    ever_varied: set[str] = field(default_factory=set)  # also the keys of variants that a later layer left out
    pinned: set[str] = field(default_factory=set)  # keys that had a value only as an axis
    files: set[Path] = field(default_factory=set)
    needs: dict[str, Need] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)  # the names in any layer's `needs`, inherited or not
    upstream: dict[str, Upstream] = field(default_factory=dict)  # for each of `needs`, once a chain has read it
    unknown: dict[str, str] = field(default_factory=dict)  # keys that hold a stand-in, with what they stand for
    layers: int = 0
    layer_of: dict[str, int] = field(default_factory=dict)  # the last that set or varied a key

    def copy(self) -> "Document":
        """Loading notes what it finds in the document, so it is given a copy."""
        return Document(**{name: copy.copy(value) for name, value in vars(self).items()})

    def folder_of(self, key: str) -> Path:
        """Where a path under this key starts from."""
        return next((x.origin for name, x in self.settings.items() if is_within(name, key)), self.origin).folder

    def add(self, root: Node, chain: tuple[Path, ...] = (), inherited: bool = False) -> None:
        if not isinstance(root.value, dict):
            what = "is empty" if root.value is None else "is not a mapping"
            raise SpecError(
                f"the spec {what}. It needs keys such as `recipe: function`; see `sweep init`.", root.origin
            )
        entries = dict(root.value)
        self.note_needs(root)
        self._extend(entries.pop("extends", None), chain)
        self.layers += 1
        for key, node in [(key, entries.pop(key)) for key in list(entries) if is_within(key, "needs")]:
            if not inherited:
                self._need(key, node)
        if inherited:
            entries.pop("name", None)
        if "where" in entries:
            where = entries.pop("where")
            items = where.value if isinstance(where.value, list) else [where]
            self.where = [] if where.value is None else self.where + [Setting(x.data(), x.origin) for x in items]
        in_space = {name: entries.pop(name) for name in list(entries) if is_within(name, "space")}
        self._set(self._flatten(entries))
        self._vary(in_space)

    def note_needs(self, root: Node) -> None:
        """Before any space is read, since they decide what `near` and `top` mean there."""
        for key, node in root.value.items() if isinstance(root.value, dict) else ():
            with contextlib.suppress(SpecError):
                self.needed.update(name for name, _ in (needs.entries(key, node) if is_within(key, "needs") else ()))

    def _need(self, key: str, node: Node) -> None:
        try:
            if key == "needs" and node.value is None:
                return self.needs.clear()
            for name, said in needs.entries(key, node):
                needs.amend(self.needs, name, said)
        except SpecError as error:
            self.problems += error.problems
        return None

    def _extend(self, node: Node | None, chain: tuple[Path, ...]) -> None:
        if node is None or node.value is None:
            return
        for name in as_list(node.data()):
            if not isinstance(name, str) or "\0" in name:
                raise SpecError("extends takes the path of a spec, or a list of them.", node.origin)
            path = locate(name, node.origin.folder).resolve()
            if path in chain:
                cycle = " -> ".join(reading.display(item) for item in (*chain[chain.index(path) :], path))
                raise SpecError(f"extends goes round in a cycle: {cycle}.", node.origin)
            if path not in self.files:  # a shared base counts once, so it cannot undo what came between
                self.files.add(path)
                if len(self.files) > MAX_FILES:
                    raise SpecError(f"a spec may extend at most {MAX_FILES} files.", node.origin)
                self.add(reading.read_file(path, node.origin), (*chain, path), inherited=True)

    def _leaves(self, key: str, node: Node) -> Iterator[tuple[str, Setting]]:
        try:
            check_key(key, node.origin)
            mapping = node.value if isinstance(node.value, dict) and key != "params" else {}
            if is_distribution(mapping) or borrowing(mapping, self.needed):
                raise SpecError(f"{key} holds an axis, which works only under `space`. Move it there.", node.origin)
        except SpecError as error:
            self.problems += error.problems
            self.broken.add(key)
            return
        # A sampler's argument may map the dotted keys of axes, which must not be nested.
        if isinstance(node.value, dict) and node.value and not key.startswith("search.sampler.args."):
            for name, child in node.value.items():
                yield from self._leaves(f"{key}.{name}", child)
        else:
            yield SHORTHANDS.get(key, key) if isinstance(node.value, str) else key, Setting(node.data(), node.origin)

    def _flatten(self, entries: dict[str, Node]) -> dict[str, Setting]:
        layer: dict[str, Setting] = {}
        for name, node in entries.items():
            for key, setting in self._leaves(name, node):
                if key in layer:
                    twice = f"{key} is given twice, here and on line {layer[key].origin.line}. Keep one."
                    self.problems.append(setting.origin.problem(twice))
                layer[key] = setting
        for key, setting in layer.items():
            for parent in parent_keys(key):
                if parent in layer and layer[parent].value not in (None, {}):
                    twice = (
                        f"{parent} is given twice, as a section here and a value on line {layer[parent].origin.line}."
                    )
                    self.problems.append(setting.origin.problem(twice))
        return layer

    def _set(self, layer: dict[str, Setting]) -> None:
        replaced = {key for key, setting in layer.items() if setting.value != {}}
        self.layer_of |= dict.fromkeys(replaced, self.layers)
        self.pinned |= (replaced & {key for _, key, _ in walk(self.space)}) - self.settings.keys()
        self.space = _pin(self.space, {key: layer[key] for key in replaced}, layer, self.problems)
        replaced |= {section for section, heads in HEADS.items() if any(head in layer for head in heads)}
        above = {parent for key in layer for parent in parent_keys(key)}
        self.settings = {
            key: setting
            for key, setting in self.settings.items()
            if key not in above and key not in replaced and replaced.isdisjoint(parent_keys(key))
        }
        filled = above | {parent for key in self.settings for parent in parent_keys(key)}
        for key, setting in layer.items():
            if key not in filled and (setting.value is not None or keeps_null(key)):
                self.settings[key] = setting

    def _vary(self, entries: dict[str, Node]) -> None:
        named: list[tuple[str, Node]] = []
        for name, node in entries.items():
            if name != "space":
                named.append((name.removeprefix("space."), node))
            elif isinstance(node.value, dict):
                named += node.value.items()
            elif node.value is None:
                self.space = {}
            else:
                self.problems.append(node.origin.problem("space must map keys to axes, such as `seed: [0, 1]`."))
        layer = SpaceReader(self.problems, self.warnings, self.broken, self.needed, self.layers).read(iter(named))
        varied = walk({key: axis for key, axis in layer.items() if axis})
        self.layer_of |= {key: self.layers for _, key, _ in varied}
        inherited = {key: axis for key, axis in self.space.items() if layer.keys().isdisjoint(parent_keys(key))}
        self.space = {key: axis for key, axis in {**inherited, **layer}.items() if axis is not None}
        self.ever_varied.update(key for path, key, _ in walk(self.space) if path)


def _pin(space: Space, pins: dict[str, Setting], layer: dict[str, Setting], problems: list[Problem]) -> Space:
    """Drop the axes that a later layer sets. Setting the label of variants picks one, and is no key itself."""
    kept: Space = {}
    for key, axis in space.items():
        if isinstance(axis, Variants):
            names = list(axis.spaces)
            if key in pins:
                layer.pop(key, None)
                if (name := as_text(pins[key].value)) in names:
                    axis, names = dataclasses.replace(axis, searched=False, weights=None), [name]
                elif name is None:
                    continue
                else:
                    problems.append(pins[key].origin.problem(f"{key} must name a variant: {', '.join(names)}."))
            spaces = {name: _pin(axis.spaces[name], pins, layer, problems) for name in names}
            kept[key] = dataclasses.replace(axis, spaces=spaces)
        elif key not in pins and pins.keys().isdisjoint(parent_keys(key)):
            kept[key] = axis
            for inner in (name for name in pins if is_within(name, key)):
                problems.append(
                    pins[inner].origin.problem(f"{inner} lies inside the axis space.{key}. Set {key} whole.")
                )
    return kept


def locate(name: str, folder: Path) -> Path:
    return Path(os.path.abspath(folder / os.path.expanduser(name)))


def read_document(source: Source, overrides: Overrides = ()) -> Document:
    """`source` is a file, `-` for standard input, inline JSON or a mapping."""
    here, path = Path.cwd(), None
    if isinstance(source, Mapping):
        root = reading.from_python(source, Origin("<spec>", 1, here))
    elif source == "-":
        root = reading.read_file(None)
    elif isinstance(source, str) and source.lstrip().startswith("{"):
        root = reading.read_text(source, "<inline>", here)
    else:
        root = reading.read_file(path := locate(str(source), here))
    if isinstance(overrides, Mapping):
        given = reading.from_python(overrides, Origin("<override>", 1, here))
        document = merge(root, path, [given])
        document.overrides = [Node({key: node}, given.origin) for key, node in given.value.items()]
        return document
    layers, problems = [], []
    for number, text in enumerate([overrides] if isinstance(overrides, str) else overrides, start=1):
        try:
            layers.append(reading.read_override(text, number))
        except SpecError as error:
            problems += error.problems
    document = merge(root, path, layers)
    document.problems += problems
    return document


def merge(root: Node, path: Path | None, overrides: list[Node]) -> Document:
    """`path` is the file that `root` was read from."""
    document = Document(root.origin, path.stem if path else None, path and path.resolve(), overrides)
    chain = (document.path,) if document.path else ()
    for layer in overrides:
        document.note_needs(layer)
    document.add(root, chain)
    for layer in overrides:
        try:
            document.add(layer, chain)
        except SpecError as error:
            document.problems += error.problems
    return document
