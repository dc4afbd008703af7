"""Parses YAML 1.2 or JSON into nodes, within limits that keep aliases from filling the memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, parse_scalar
from orchestrator.spec.nodes import Node, Origin

MAX_DEPTH = 50
MAX_VALUES = 200_000  # with every alias expanded
MAX_CHARACTERS = 32 * 2**20  # with every alias expanded
TOO_DEEP = f"a spec may nest at most {MAX_DEPTH} levels deep"
STANDARD_TAG = "tag:yaml.org,2002:"
SUPPORTED_TAGS = ("", "!", "str", "int", "float", "bool", "null", "seq", "map")
# An escaped backslash is matched too, so that the text after it is not taken for an escape.
BACKSLASH_OR_SURROGATE_PAIR = r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
UNQUOTED_REFERENCE = r"""(?<!["'])\$\{"""
# The name between the braces of a placeholder that a trial fills in, such as `{trial.seed}` or `{params:hydra}`.
PLACEHOLDER_NAME = r"(?:trial\.\w+|weights|params(?::\w+)?)"
UNQUOTED_PLACEHOLDER = rf"""(?<![^\s\[,])[^\s\[,"']*(?<!\$)\{{{PLACEHOLDER_NAME}\}}[^\s\],}}]*"""
NON_BREAKING_SPACE = "\xa0"

Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse(text: str, source: str, folder: Path) -> Node:
    """Return the tree of a YAML or JSON text. `source` names the text in messages, and its paths start at `folder`."""
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    try:
        return _TreeBuilder(yaml.parse(text, Loader), source, folder).build()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.YAMLError, UnicodeError) as error:
        byte_offset = getattr(error, "position", 0)
        line = text.encode(errors="replace").count(b"\n", 0, byte_offset) + 1
        raise SpecError("this line holds a control character. Remove it.", f"{source}:{line}") from None


def _json_as_yaml(text: str) -> str:
    """Replace what JSON allows and YAML does not: tabs as indentation, and escaped surrogate pairs."""

    def decode_pair(match: re.Match[str]) -> str:
        is_backslash = match[0] == "\\\\"
        return match[0] if is_backslash else json.loads(f'"{match[0]}"')

    text = re.sub(r"(?m)^[ \t]+", " ", text)
    return re.sub(BACKSLASH_OR_SURROGATE_PAIR, decode_pair, text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> SpecError:
    """Return PyYAML's error in our words, with a hint if its line shows one of the usual causes."""
    lines = text.splitlines() or [""]
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line_and_previous = lines[max(index - 1, 0) : index + 1]

    message = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        start_line = min(error.context_mark.line + 1, len(lines))
        message += f", {error.context} that starts on line {start_line}"

    unquoted_placeholder = re.search(UNQUOTED_PLACEHOLDER, lines[index])
    if re.match(r" *\t", lines[index]):
        message = "this line is indented with a tab. YAML needs spaces"
    elif any(NON_BREAKING_SPACE in line for line in line_and_previous):
        message += ". There is a non-breaking space here or on the line above, where YAML needs a plain one"
    elif "nesting depth" in message:
        message = TOO_DEEP
    elif re.search(UNQUOTED_REFERENCE, lines[index]):
        message += ". Inside [...] or {...}, put quotes around a ${...}"
    elif unquoted_placeholder:
        message += f'. Put quotes around a value with a placeholder, as in "{unquoted_placeholder[0]}"'
    return SpecError(f"{message}.", f"{source}:{index + 1}")


class _TreeBuilder:
    """Builds nodes from the parser's events, so that a limit is met before the memory is spent."""

    def __init__(self, events: Iterator[yaml.Event], source: str, folder: Path) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._problems: list[Problem] = []
        self._last_origin = Origin(source=source, line=1, folder=folder)
        self._value_count = 0

    def build(self) -> Node:
        """Return the root of the one document that is not empty, or a null node if all are empty."""
        root = Node(None, self._last_origin)
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            document = self._node(event, depth=0)
            if document.value is None:
                continue
            if root.value is not None:
                raise SpecError("a second YAML document starts here, but a spec is one.", document.origin)
            root = document
        if self._problems:
            raise SpecError(self._problems)
        return root

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        """Return the node that begins with this event, after reading all the events that belong to it."""
        origin = self._origin_of(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise SpecError(f"*{event.anchor} names no anchor that ends above it. Quote it if it is text.", origin)
            anchored = self._anchors[event.anchor]
            self._count_against_limits(anchored.size, depth + anchored.depth, origin)
            return anchored

        self._count_against_limits(1, depth, origin)
        tag = (getattr(event, "tag", None) or "").removeprefix(STANDARD_TAG)
        if tag not in SUPPORTED_TAGS:
            raise SpecError(f"the tag {tag} is not supported. Quote the value if it is text.", origin)
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, tag, origin)
        else:
            node = self._collection(event, depth, origin)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _origin_of(self, event: yaml.Event) -> Origin:
        """Return the place of an event. All values on one line share one Origin, which saves memory."""
        assert event.start_mark is not None
        line = event.start_mark.line + 1
        last = self._last_origin
        if line != last.line:
            self._last_origin = Origin(source=last.source, line=line, folder=last.folder)
        return self._last_origin

    def _count_against_limits(self, values: int, depth: int, origin: Origin) -> None:
        """Add `values` to the count of values read. Raises SpecError if that count or `depth` passes its limit."""
        self._value_count += values
        if self._value_count > MAX_VALUES:
            raise SpecError(f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded.", origin)
        if depth > MAX_DEPTH:
            raise SpecError(f"{TOO_DEEP}.", origin)

    def _collection(self, start: yaml.NodeEvent, depth: int, origin: Origin) -> Node:
        """Read the events up to the end of a list or a mapping, and return its node.

        YAML takes an unquoted placeholder such as `{trial.seed}` for a mapping. Its node is that text instead.
        """
        children: list[Node] = []
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            assert isinstance(event, yaml.NodeEvent)
            children.append(self._node(event, depth + 1))
        if _is_placeholder(start, children):
            text = f"{{{children[0].value}}}"
            return Node(text, origin, characters=len(text))
        node = Node(
            value=children if isinstance(start, yaml.SequenceStartEvent) else self._mapping(children),
            origin=origin,
            size=1 + sum(child.size for child in children),
            depth=1 + max((child.depth for child in children), default=0),
            characters=sum(child.characters for child in children),
        )
        if node.characters > MAX_CHARACTERS:
            raise SpecError(f"the aliases expand to more than the limit of {MAX_CHARACTERS // 2**20} MiB.", origin)
        return node

    def _mapping(self, keys_and_values: list[Node]) -> dict[str, Node]:
        """Pair alternating keys and values. Written keys beat those that `<<` merges, and early merges beat late."""
        written: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            name = "null" if key.value is None else as_text(key.value)
            if not isinstance(name, str):
                self._problems.append(key.origin.problem("a key must be text. Quote a value that starts with {."))
            elif name == "<<":
                for part in node.as_list():
                    if isinstance(part.value, dict):
                        merged = {**part.value, **merged}
                    else:
                        self._problems.append(key.origin.problem("<< merges only mappings."))
            elif name in written:
                message = f"{name} is given twice, here and on line {written[name].origin.line}. Keep one."
                self._problems.append(key.origin.problem(message))
            else:
                written[name] = Node(node.value, key.origin)
        return {**merged, **written}


def _is_placeholder(start: yaml.NodeEvent, children: list[Node]) -> bool:
    """Tell whether a collection is a pair of braces around nothing but the name of a placeholder."""
    if not isinstance(start, yaml.MappingStartEvent) or not start.flow_style or len(children) != 2:
        return False
    key, value = children
    has_no_value = value.value is None and not value.characters
    return has_no_value and isinstance(key.value, str) and re.fullmatch(PLACEHOLDER_NAME, key.value) is not None


def _scalar(event: yaml.ScalarEvent, tag: str, origin: Origin) -> Node:
    """Return the node of a scalar. It is text if it is tagged as text, or if it is quoted and has no tag."""
    is_text = tag in ("str", "!") or (event.style and not tag)
    value = event.value if is_text else parse_scalar(event.value)
    if tag == "float" and isinstance(value, int):
        value = parse_scalar(f"{value}.0")
    return Node(value, origin, characters=len(event.value))
