"""Reads YAML as W&B's client does: version 1.1, where `no` is false and the last of two equal keys wins."""

import math
import re
from pathlib import Path

import yaml

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import format_value, is_number, parse_scalar, to_plain
from orchestrator.spec import reading
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reading import MAX_BYTES
from orchestrator.spec.yaml_parser import MAX_DEPTH, MAX_VALUES, STANDARD_TAG

TYPED_TAGS = ("null", "bool", "int", "float")
TEXT_TAGS = ("str", "timestamp", "value", "merge", "python/str", "python/unicode")
MAX_FILE_DEPTH = MAX_DEPTH - 10  # the spec nests its values a little deeper
MAX_NUMBER = 1e18


def read_sweep_file(file: str, notes: list[Problem]) -> Node:
    """Return the tree of a W&B sweep file, or of standard input for `-`. A repeated key adds a note to `notes`."""
    text, source = reading.read_source(None if file == "-" else Path(file).absolute(), kind="sweep file")
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs
        text = re.sub(r"(?m)^[ \t]+", " ", text)
    text = re.sub(r"(?m)[ \t]+(?=\r?$)", "", text)  # PyYAML trips over a tab at the end of a line
    builder = _TreeBuilder(source, notes)
    try:
        documents = [builder.build(document, depth=0) for document in yaml.compose_all(text, yaml.SafeLoader)]
    except (yaml.YAMLError, RecursionError) as error:
        reading.read_text(text, source, Path.cwd())  # this raises a more helpful error for most mistakes
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        raise SpecError(f"this is not valid YAML: {getattr(error, 'problem', error)}.", f"{source}:{line}") from None
    documents = [document for document in documents if document.value is not None]
    if len(documents) > 1:
        raise SpecError("a second YAML document starts here, but a sweep file is one.", documents[1].origin)
    return documents[0] if documents else Node(None, Origin(source=source, line=1, folder=Path.cwd()))


def given_keys(section: Node, name: str, example: str) -> dict[str, Node]:
    """Return the keys of a section that are not null. Raises SpecError with the example if it is no mapping."""
    if not isinstance(section.value, dict):
        raise SpecError(f"{name} must be a mapping, such as {example}.", section.origin)
    return {key: node for key, node in section.value.items() if node.value is not None}


def read_number(node: Node, name: str, above: float = -math.inf) -> float:
    """Return the number that the key `name` holds, even in quotes. Raises SpecError unless it is above `above`."""
    value = to_plain(parse_scalar(node.value) if isinstance(node.value, str) else node.value)
    if not is_number(value) or not above < value < MAX_NUMBER:
        rule = "a number" if above == -math.inf else f"a number above {above}"
        raise SpecError(f"{name} is {format_value(node.data())}, but must be {rule}.", node.origin)
    return value


class _TreeBuilder:
    """Turns PyYAML's nodes into ours, within limits that keep aliases from filling the memory."""

    def __init__(self, source: str, notes: list[Problem]) -> None:
        self._source = source
        self._folder = Path.cwd()
        self._notes = notes
        self._value_count = 0
        self._character_count = 0

    def build(self, item: yaml.Node, depth: int) -> Node:
        """Return our node for one of PyYAML's, which lies at this depth."""
        origin = self._origin_of(item)
        self._value_count += 1
        self._character_count += len(item.value)
        if self._value_count > MAX_VALUES or self._character_count > MAX_BYTES or depth > MAX_FILE_DEPTH:
            raise SpecError("with its aliases expanded, this file is too large or nests too deeply.", origin)

        tag = item.tag.removeprefix(STANDARD_TAG)
        if isinstance(item, yaml.ScalarNode) and tag in TYPED_TAGS:
            return Node(_typed_scalar(item, tag, origin), origin)
        if isinstance(item, yaml.ScalarNode) and tag in TEXT_TAGS:
            return Node(_text_or_float(item), origin)
        if isinstance(item, yaml.SequenceNode) and tag in ("seq", "python/tuple"):
            return Node([self.build(child, depth + 1) for child in item.value], origin)
        if isinstance(item, yaml.MappingNode) and tag == "map":
            return Node(self._mapping(item, depth), origin)
        raise SpecError(f"the tag {tag} is not supported. Quote the value if it is text.", origin)

    def _origin_of(self, item: yaml.Node) -> Origin:
        return Origin(source=self._source, line=item.start_mark.line + 1, folder=self._folder)

    def _mapping(self, item: yaml.MappingNode, depth: int) -> dict[str, Node]:
        """Return a mapping's entries. Keys written out beat those that `<<` merges, and early merges beat late."""
        written: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, child in item.value:
            origin = self._origin_of(key)
            node = self.build(child, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError("a key must be text. Quote a value that starts with {.", origin)
            if key.tag == STANDARD_TAG + "merge":
                for part in node.as_list():
                    if not isinstance(part.value, dict):
                        raise SpecError("<< merges only mappings.", origin)
                    merged = {**part.value, **merged}
                continue
            if key.value in written:
                line = written[key.value].origin.line
                message = f"{key.value} is also on line {line}. As in W&B, the last one counts."
                self._notes.append(origin.problem(message))
            written[key.value] = Node(node.value, origin)
        return {**merged, **written}


def _typed_scalar(item: yaml.ScalarNode, tag: str, origin: Origin) -> object:
    """Return the value of a null, a boolean or a number under YAML 1.1."""
    try:
        return yaml.constructor.SafeConstructor().construct_object(item)
    except (ValueError, KeyError, IndexError):
        raise SpecError(f"{item.value[:80]!r} is not a valid {tag}.", origin) from None


def _text_or_float(item: yaml.ScalarNode) -> str | float:
    """Return the value of a scalar that YAML 1.1 reads as text.

    YAML 1.1 takes 1e-5 for text. Unless such a number is quoted or tagged, it is returned as a float.
    """
    as_written = (item.start_mark.buffer or "")[item.start_mark.index : item.end_mark.index]
    is_quoted_or_tagged = item.style or "!" in as_written
    if not is_quoted_or_tagged:
        number = parse_scalar(item.value)
        if isinstance(number, float) and math.isfinite(number):
            return number
    return item.value
