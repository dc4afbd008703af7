"""Reads YAML as W&B's client does: version 1.1, where `no` is false and the last of two equal keys wins."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import parse_scalar
from orchestrator.spec import reading
from orchestrator.spec.reading import MAX_BYTES, MAX_DEPTH, MAX_VALUES, STANDARD_TAG, Node, Origin

TYPED = ("null", "bool", "int", "float")
TEXT = ("str", "timestamp", "value", "merge", "python/str", "python/unicode")


def read(file: str, notes: list[Problem]) -> Node:
    """`-` is standard input."""
    text, source = reading.read_source(None if file == "-" else Path(file).absolute(), kind="sweep file")
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs
        text = re.sub(r"(?m)^[ \t]+", " ", text)
    text = re.sub(r"(?m)[ \t]+(?=\r?$)", "", text)  # PyYAML trips over a tab at the end of a line
    builder = _Builder(source, notes)
    try:
        documents = [builder.node(item, 0) for item in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, RecursionError) as error:
        reading.read_text(text, source, Path.cwd())  # it words the mistake
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise SpecError(f"this is not valid YAML: {getattr(error, 'problem', error)}.", f"{source}:{line}") from None
    documents = [item for item in documents if item.value is not None]
    if len(documents) > 1:
        raise SpecError("a second YAML document starts here, but a sweep file is one.", documents[1].origin)
    return documents[0] if documents else Node(None, Origin(source, 1, Path.cwd()))


class _Builder:
    def __init__(self, source: str, notes: list[Problem]) -> None:
        self.source, self.notes, self.folder = source, notes, Path.cwd()
        self.count = self.characters = 0

    def origin(self, item: yaml.Node) -> Origin:
        return Origin(self.source, item.start_mark.line + 1, self.folder)

    def node(self, item: yaml.Node, depth: int) -> Node:
        origin, tag = self.origin(item), item.tag.removeprefix(STANDARD_TAG)
        self.count += 1
        self.characters += len(item.value)
        if self.count > MAX_VALUES or self.characters > MAX_BYTES or depth > MAX_DEPTH - 10:
            raise SpecError("with its aliases expanded, this file is too large or nests too deeply.", origin)
        if isinstance(item, yaml.ScalarNode) and tag in TYPED + TEXT:
            return Node(self.scalar(item, tag), origin)
        if isinstance(item, yaml.SequenceNode) and tag in ("seq", "python/tuple"):
            return Node([self.node(child, depth + 1) for child in item.value], origin)
        if isinstance(item, yaml.MappingNode) and tag == "map":
            return Node(self.mapping(item, depth), origin)
        raise SpecError(f"the tag {tag} is not supported. Quote the value if it is text.", origin)

    def scalar(self, item: yaml.ScalarNode, tag: str) -> Any:
        if tag in TYPED:
            try:
                return yaml.constructor.SafeConstructor().construct_object(item)
            except (ValueError, KeyError, IndexError):
                raise SpecError(f"{item.value[:80]!r} is not a valid {tag}.", self.origin(item)) from None
        # YAML 1.1 makes text of 1e-5, but whoever wrote it without quotes or a tag meant a number.
        written = (item.start_mark.buffer or "")[item.start_mark.index : item.end_mark.index]
        number = None if item.style or "!" in written else parse_scalar(item.value)
        return number if isinstance(number, float) and math.isfinite(number) else item.value

    def mapping(self, item: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, child in item.value:
            origin, node = self.origin(key), self.node(child, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError("a key must be text. Quote a value that starts with {.", origin)
            if key.tag == STANDARD_TAG + "merge":
                for part in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(part.value, dict):
                        raise SpecError("<< merges only mappings.", origin)
                    merged = {**part.value, **merged}
                continue
            if key.value in own:
                first = own[key.value].origin.line
                self.notes.append(
                    origin.problem(f"{key.value} is also on line {first}. As in W&B, the last one counts.")
                )
            own[key.value] = Node(node.value, origin)
        return {**merged, **own}
