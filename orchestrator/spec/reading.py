"""Text to a tree in which every value knows its file and line."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.text import NOT_TEXT, decode
from orchestrator.core.values import as_text, parse_scalar

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 50
MAX_VALUES = 200_000  # with every alias expanded
MAX_CHARACTERS = 32 * 2**20  # likewise
STANDARD_TAG = "tag:yaml.org,2002:"
Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a value was written, and the folder that its paths start from."""

    source: str
    line: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.source}:{self.line}"

    def problem(self, message: str) -> Problem:
        return Problem(str(self), message)


@dataclass(slots=True)
class Node:
    """A scalar, a list of nodes or a mapping to nodes. A mapping's entries carry the line of their key."""

    value: Any
    origin: Origin
    size: int = 1
    depth: int = 0
    characters: int = 0

    def data(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        return self.value


def display(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("../..") else relative


def read_source(path: Path | None, asked_at: object = "", kind: str = "spec") -> tuple[str, str]:
    """The text of a file or of standard input, and its name for messages."""
    source = display(path) if path else "<stdin>"
    try:
        with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SpecError(f"a {kind} may hold at most {MAX_BYTES // 2**20} MiB.", f"{source}:1")
        return decode(data), source
    except UnicodeError:
        raise SpecError(f"this {NOT_TEXT}.", f"{source}:1") from None
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}.", asked_at) from None


def read_file(path: Path | None, asked_at: object = "") -> Node:
    return read_text(*read_source(path, asked_at), path.parent if path else Path.cwd())


def read_text(text: str, source: str, folder: Path) -> Node:
    if len(text) > MAX_BYTES:
        raise SpecError(f"a spec may hold at most {MAX_BYTES // 2**20} MiB.", f"{source}:1")
    if text.lstrip().startswith("{"):  # JSON allows tabs and escaped surrogate pairs, which YAML does not
        text = re.sub(r"(?m)^[ \t]+", " ", text)
        pair = r"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
        text = re.sub(pair, lambda found: found[0] if len(found[0]) == 2 else json.loads(f'"{found[0]}"'), text)
    try:
        return _Builder(yaml.parse(text, Loader), source, folder).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.YAMLError, UnicodeError) as error:
        line = text.encode(errors="replace").count(b"\n", 0, getattr(error, "position", 0)) + 1
        raise SpecError("this line holds a control character. Remove it.", f"{source}:{line}") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> SpecError:
    lines = text.splitlines() or [""]
    at = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f", {error.context} that starts on line {min(error.context_mark.line + 1, len(lines))}"
    if re.match(r" *\t", lines[at]):
        message = "this line is indented with a tab. YAML needs spaces"
    elif any("\xa0" in line for line in lines[max(at - 1, 0) : at + 1]):
        message += ". There is a non-breaking space here or on the line above, where YAML needs a plain one"
    elif "nesting depth" in message:
        message = f"a spec may nest at most {MAX_DEPTH} levels deep"
    elif re.search(r"""(?<!["'])\$\{""", lines[at]):
        message += ". Inside [...] or {...}, put quotes around a ${...}"
    return SpecError(message + ".", f"{source}:{at + 1}")


class _Builder:
    """Works from events, so that a limit is met before the memory is spent."""

    def __init__(self, events: Iterator[yaml.Event], source: str, folder: Path) -> None:
        self.events, self.source, self.folder = events, source, folder
        self.anchors: dict[str, Node] = {}
        self.problems: list[Problem] = []
        self.origin = Origin(source, 1, folder)
        self.count = 0

    def document(self) -> Node:
        root = Node(None, self.origin)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, 0)
                if node.value is not None and root.value is not None:
                    raise SpecError("a second YAML document starts here, but a spec is one.", node.origin)
                root = root if node.value is None else node
        if self.problems:
            raise SpecError(self.problems)
        return root

    def node(self, event: Any, depth: int) -> Node:
        if event.start_mark.line + 1 != self.origin.line:
            self.origin = Origin(self.source, event.start_mark.line + 1, self.folder)
        origin = self.origin
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise SpecError(f"*{event.anchor} names no anchor that ends above it. Quote it if it is text.", origin)
            node = self.anchors[event.anchor]
            self.spend(node.size, depth + node.depth, origin)
            return node
        self.spend(1, depth, origin)
        tag = (event.tag or "").removeprefix(STANDARD_TAG)
        if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
            raise SpecError(f"the tag {tag} is not supported. Quote the value if it is text.", origin)
        if isinstance(event, yaml.ScalarEvent):
            text = tag in ("str", "!") or (event.style and not tag)
            node = Node(event.value if text else parse_scalar(event.value), origin, characters=len(event.value))
            if tag == "float" and isinstance(node.value, int):
                node.value = parse_scalar(f"{node.value}.0")
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            node = Node(
                children if isinstance(event, yaml.SequenceStartEvent) else self.mapping(children),
                origin,
                1 + sum(item.size for item in children),
                1 + max((item.depth for item in children), default=0),
                sum(item.characters for item in children),
            )
            if node.characters > MAX_CHARACTERS:
                raise SpecError(f"the aliases expand to more than the limit of {MAX_CHARACTERS >> 20} MiB.", origin)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def spend(self, values: int, depth: int, origin: Origin) -> None:
        self.count += values
        if self.count > MAX_VALUES:
            raise SpecError(f"a spec may hold at most {MAX_VALUES:,} values, with its aliases expanded.", origin)
        if depth > MAX_DEPTH:
            raise SpecError(f"a spec may nest at most {MAX_DEPTH} levels deep.", origin)

    def mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            name = "null" if key.value is None else as_text(key.value)
            if not isinstance(name, str):
                self.problems.append(key.origin.problem("a key must be text. Quote a value that starts with {."))
            elif name == "<<":
                for part in node.value if isinstance(node.value, list) else [node]:
                    if isinstance(part.value, dict):
                        merged = {**part.value, **merged}
                    else:
                        self.problems.append(key.origin.problem("<< merges only mappings."))
            elif name in own:
                first = own[name].origin.line
                self.problems.append(key.origin.problem(f"{name} is given twice, here and on line {first}. Keep one."))
            else:
                own[name] = Node(node.value, key.origin)
        return {**merged, **own}


def from_python(value: Any, origin: Origin, depth: int = 0) -> Node:
    """The tree for a spec or an override that was given as Python objects."""
    if depth > MAX_DEPTH:
        raise SpecError(f"a spec may nest at most {MAX_DEPTH} levels deep.", origin)
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        value = OmegaConf.to_container(value)
    elif hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        if not depth and callable(value.get("function")):
            from orchestrator.spec import functions, references

            value = {**value, "function": references.escape(functions.reference(value["function"], origin))}
        return Node({str(key): from_python(item, origin, depth + 1) for key, item in value.items()}, origin)
    if isinstance(value, list | tuple | range):
        if len(value) > MAX_VALUES:
            raise SpecError(f"a spec may hold at most {MAX_VALUES:,} values.", origin)
        return Node([from_python(item, origin, depth + 1) for item in value], origin)
    if isinstance(value, os.PathLike):
        return Node(os.fspath(value), origin)
    if value is None or isinstance(value, str | int | float):
        return Node(value, origin)
    raise SpecError(f"a spec holds only what YAML can, not a {type(value).__name__}.", origin)


def read_override(text: str, number: int) -> Node:
    """`KEY=VALUE`. The value is YAML when it opens with a bracket or a quote, and one scalar otherwise."""
    origin = Origin("<override>", number, Path.cwd())
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise SpecError(f"an override is KEY=VALUE, but {text[:80]!r} is not.", origin)
    if not value.lstrip().startswith(("[", "{", '"', "'")):
        return Node({name.strip(): Node(parse_scalar(value), origin)}, origin)
    try:
        data = read_text(value, origin.source, origin.folder).data()
    except SpecError as error:
        raise SpecError(origin.problem(f"{name}: {problem.message}") for problem in error.problems) from None
    return from_python({name.strip(): data}, origin)
