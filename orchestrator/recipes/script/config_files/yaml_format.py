"""Reads and rewrites YAML as a tree of nodes, in which no scalar is given a type.

Readers disagree on what `2e-5`, `on` or `!include x` mean. So each scalar is written back bare, quoted or tagged, as it
was, and the program's own reader decides as before. An alias is a second reference to the same node.
"""

import copy
import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from orchestrator.recipes.placeholders import PLACEHOLDER
from orchestrator.recipes.script.config_files.formats import (
    MAX_DEPTH,
    TOO_DEEP,
    BrokenFile,
    Change,
    Format,
    KeyPath,
    float_text,
)

BARE = "?"  # the tag of a scalar that has neither quotes nor a tag of its own
TEXT = "tag:yaml.org,2002:str"
LIST = "tag:yaml.org,2002:seq"
MAPPING = "tag:yaml.org,2002:map"
MERGE = "tag:yaml.org,2002:merge"
NULLS = ("", "~", "null", "Null", "NULL")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
MAX_VALUES = 200_000  # with the aliases expanded
UNLIMITED_WIDTH = 2**30

WORD = re.compile(r"[A-Za-z_][\w/.-]*", re.ASCII)
WORDS_WITH_A_TYPE = re.compile(r"y|n|yes|no|on|off|true|false|null|none|nan|inf|e[-\d]+|[_\d.e-]+", re.IGNORECASE)
FITS_IN_BRACKETS = re.compile(r"[\w/.+-]+")
LEADING_COMMENTS = re.compile(r"(?:[ ]*(?:#.*)?\r?\n)*")


class _Resolver:
    """Gives a node without a tag one that says only how it is written."""

    def resolve(self, kind: type[Node], value: object, implicit: Any) -> str:
        if kind is ScalarNode:
            return BARE if implicit[0] else TEXT
        return LIST if kind is SequenceNode else MAPPING


class _Composer(_Resolver, yaml.BaseLoader):
    """Builds the tree, and notes the names of its anchors."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.anchor_names: dict[Node, str] = {}

    def compose_node(self, parent: Node | None, index: Any) -> Any:
        event = self.peek_event()
        defines_anchor = event.anchor is not None and not isinstance(event, yaml.AliasEvent)
        if defines_anchor:
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, though PyYAML does not
        node: Any = super().compose_node(parent, index)
        if defines_anchor:
            self.anchor_names[node] = event.anchor
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!":
            node.tag = "!"
        return node


class _Dumper(_Resolver, yaml.BaseDumper):
    """Writes a tree with its bare scalars bare, and with its anchors under their own names."""

    anchor_names: dict[Node, str]

    def anchor_node(self, node: Node) -> None:
        if not self._is_written_each_time(node):
            super().anchor_node(node)

    def serialize_node(self, node: Node, parent: Node | None, index: Any) -> None:
        if self._is_written_each_time(node):
            self.anchors[node] = None
            self.serialized_nodes.pop(node, None)
        super().serialize_node(node, parent, index)

    def _is_written_each_time(self, node: Node) -> bool:
        """Tell whether a node is a scalar without an anchor. A copied mapping shares those with its original."""
        return isinstance(node, ScalarNode) and node not in self.anchor_names

    def generate_anchor(self, node: Node) -> str:
        name = self.anchor_names.get(node)
        if name is None or name in self.anchors.values():
            return f"sweep-{super().generate_anchor(node)}"
        return name

    def choose_scalar_style(self) -> str:
        event: Any = self.event
        is_bare = event.implicit[0]
        return "" if is_bare else str(super().choose_scalar_style())


class Entry(NamedTuple):
    """A key of a mapping, with its value."""

    key: Node
    value: Node


class _Tree(NamedTuple):
    """A parsed file. Its nodes are shared between trials, so their content is never changed."""

    root: Node
    anchor_names: dict[Node, str]
    version: tuple[int, int] | None


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> _Tree:
    try:
        composer = _Composer(text)
        root = composer.get_single_node()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        reason = ", ".join(part for part in (error.context, error.problem) if part)
        raise BrokenFile(reason, mark.line + 1 if mark else 1) from None
    except yaml.reader.ReaderError as error:
        raise BrokenFile(error.reason, text.count("\n", 0, error.position) + 1) from None
    if root is None or _is_null(root):
        root = MappingNode(MAPPING, [])
    return _Tree(root=root, anchor_names=composer.anchor_names, version=composer.yaml_version)


def _is_null(node: Node) -> bool:
    return node.tag == BARE and node.value in NULLS


def _is_merge_key(key: Node) -> bool:
    return key.tag == MERGE or (key.tag == BARE and key.value == "<<")


def _entries(mapping: Node) -> dict[str, Entry]:
    """Return a mapping's entries by the text of their keys, with those that it inherits through `<<`."""
    entries: dict[str, Entry] = {}
    waiting = [mapping]  # the next one is last, and an earlier one prevails
    seen = set()
    while waiting:
        source = waiting.pop()
        if source in seen or not isinstance(source, MappingNode):
            continue
        seen.add(source)
        own: dict[str, Entry] = {}
        inherited: list[Node] = []
        for key, value in source.value:
            if _is_merge_key(key):
                inherited += value.value if isinstance(value, SequenceNode) else [value]
            elif isinstance(key, ScalarNode):
                own[key.value] = Entry(key=key, value=value)
        entries |= {name: entry for name, entry in own.items() if name not in entries}
        waiting += reversed(inherited)
    return entries


def _read(text: str) -> object:
    return _outline(_parse(text).root, depth=0, budget=iter(range(MAX_VALUES)))


def _outline(node: Node, depth: int, budget: Iterator[int]) -> object:
    """Return a node as plain data. Each value takes one item from `budget`."""
    if depth > MAX_DEPTH:
        raise BrokenFile(TOO_DEEP, node.start_mark.line + 1)
    if next(budget, None) is None:
        raise BrokenFile(f"it expands to more than {MAX_VALUES:,} values", node.start_mark.line + 1)
    if isinstance(node, MappingNode):
        section = {name: _outline(entry.value, depth + 1, budget) for name, entry in _entries(node).items()}
        in_braces = "{" + ",".join(section) + "}"
        is_unquoted_placeholder = PLACEHOLDER.fullmatch(in_braces) and list(section.values()) == [None]
        return in_braces if is_unquoted_placeholder else section
    if isinstance(node, SequenceNode):
        return [_outline(item, depth + 1, budget) for item in node.value]
    if node.tag == BARE and node.value.lower() in BOOLEANS:
        return BOOLEANS[node.value.lower()]
    return None if _is_null(node) else node.value


def _rewrite(text: str, changes: Sequence[Change]) -> str:
    tree = _parse(text)
    root = tree.root
    for path, value in changes:
        root = _with_value(root, path, value)
    _choose_layout(root, seen=set())
    dumper = type("Dumper", (_Dumper,), {"anchor_names": tree.anchor_names})
    body = yaml.serialize(root, Dumper=dumper, allow_unicode=True, width=UNLIMITED_WIDTH, version=tree.version)
    # The first comments are kept, since a program may read them, as Hydra does with `# @package`.
    header = LEADING_COMMENTS.match(text)
    return f"{header[0] if header else ''}{body}"


def _with_value(node: Node | None, path: KeyPath, value: object) -> Node:
    """Return a node that has this value at the path.

    The nodes along the path are copied, so that other aliases of them keep their meaning.
    """
    if not path:
        new_node = _node_for(value)
        if isinstance(node, SequenceNode) and isinstance(new_node, SequenceNode):
            new_node.tag = node.tag  # such as that of a tuple
        return new_node
    assert node is not None
    step = path[0]
    changed = copy.copy(node)
    if isinstance(step, int):
        changed.value = list(node.value)
        changed.value[step] = _with_value(node.value[step], path[1:], value)
        return changed
    entry = _entries(node).get(step)
    child = _with_value(entry.value if entry else None, path[1:], value)
    if any(key.value == step for key, _ in node.value):
        changed.value = [(key, child if key.value == step else item) for key, item in node.value]
    else:  # a key that overrides an inherited one must be spelled like that
        changed.value = [*node.value, (copy.copy(entry.key) if entry else _node_for(step), child)]
    return changed


def _node_for(value: object) -> Node:
    """Return the node of a value, spelled so that every reader of YAML gives it the same type."""
    if isinstance(value, dict):
        return MappingNode(MAPPING, [(_node_for(name), _node_for(item)) for name, item in value.items()])
    if isinstance(value, list):
        return SequenceNode(LIST, [_node_for(item) for item in value], flow_style=True)
    if isinstance(value, str):
        is_plain_word = WORD.fullmatch(value) and not WORDS_WITH_A_TYPE.fullmatch(value)
        return ScalarNode(BARE, value) if is_plain_word else ScalarNode(TEXT, value, style='"')
    if isinstance(value, float):
        return ScalarNode(BARE, float_text(value) if math.isfinite(value) else re.sub("(?=inf|nan)", ".", repr(value)))
    return ScalarNode(BARE, json.dumps(value))


def _choose_layout(node: Node, seen: set[Node]) -> None:
    """Leave brackets only around scalars that can stay as they are in there. This changes no meaning."""
    if isinstance(node, ScalarNode) or node in seen:
        return
    seen.add(node)
    children = node.value if isinstance(node, SequenceNode) else [child for pair in node.value for child in pair]
    for child in children:
        _choose_layout(child, seen)
        fits = isinstance(child, ScalarNode) and (child.tag != BARE or FITS_IN_BRACKETS.fullmatch(child.value))
        if not fits:
            node.flow_style = False  # type: ignore[attr-defined]


YAML = Format(name="YAML", read=_read, rewrite=_rewrite)
