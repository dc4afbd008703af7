"""Reads a spec from a file, a text, Python objects or a `KEY=VALUE` override, into a tree of nodes."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.text import NOT_TEXT, decode
from orchestrator.core.values import parse_scalar
from orchestrator.spec import yaml_parser
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.yaml_parser import MAX_DEPTH, MAX_VALUES, TOO_DEEP

MAX_BYTES = 4 * 2**20
OVERRIDE_SOURCE = "<override>"
FUNCTION_KEY = re.compile(r"(evaluate\.[^.]+\.)?function")


def locate(name: str, folder: Path) -> Path:
    """Return the absolute path of a name that may begin with ~ or be relative to `folder`."""
    return Path(os.path.abspath(folder / os.path.expanduser(name)))


def display(path: Path) -> str:
    """Return a path as messages show it: relative to the working folder, unless it lies far outside that."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("../..") else relative


def read_source(path: Path | None, asked_at: object = "", kind: str = "spec") -> tuple[str, str]:
    """Return the text of a file, or of standard input if `path` is None, and its name for messages.

    Args:
        asked_at: The place that named the file, at which a failure to open it is reported.
        kind: What messages call such a file.
    """
    source = display(path) if path else "<stdin>"
    try:
        if path:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        else:
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _too_large(kind, source)
        return decode(data), source
    except UnicodeError:
        raise SpecError(f"this {NOT_TEXT}.", f"{source}:1") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"cannot read {source}: {reason}.", asked_at) from None


def _too_large(kind: str, source: str) -> SpecError:
    return SpecError(f"a {kind} may hold at most {MAX_BYTES // 2**20} MiB.", f"{source}:1")


def read_file(path: Path | None, asked_at: object = "") -> Node:
    """Return the tree of a YAML or JSON file, or of standard input if `path` is None."""
    text, source = read_source(path, asked_at)
    return read_text(text, source, path.parent if path else Path.cwd())


def read_text(text: str, source: str, folder: Path) -> Node:
    """Return the tree of a YAML or JSON text. `source` names the text in messages, and its paths start at `folder`."""
    if len(text) > MAX_BYTES:
        raise _too_large("spec", source)
    return yaml_parser.parse(text, source, folder)


def from_python(value: Any, origin: Origin, depth: int = 0, dotted_key: str = "") -> Node:
    """Return the tree of a spec or an override that was given as Python objects.

    `depth` is how deep `value` lies in the spec, and `dotted_key` is its key. A callable that is the `function` of the
    spec or of an evaluation is replaced by an importable name, for which it may be pickled into a file.
    """
    if depth > MAX_DEPTH:
        raise SpecError(f"{TOO_DEEP}.", origin)
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        value = OmegaConf.to_container(value)
    elif hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()

    if callable(value) and FUNCTION_KEY.fullmatch(dotted_key):
        from orchestrator.spec.functions import importable_name

        value = escape(importable_name(value, origin))

    if isinstance(value, Mapping):
        prefix = f"{dotted_key}." if depth else ""
        children = {str(key): from_python(item, origin, depth + 1, f"{prefix}{key}") for key, item in value.items()}
        return Node(children, origin)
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
    """Return the tree of a `KEY=VALUE` override. Messages give its `number` in place of a line.

    The value is YAML when it opens with a bracket or a quote, and one scalar otherwise. The bracket of a placeholder,
    as in `{trial.folder}/out`, does not count.
    """
    origin = Origin(source=OVERRIDE_SOURCE, line=number, folder=Path.cwd())
    name, equals, value = text.partition("=")
    key = name.strip()
    if not equals or not key:
        raise SpecError(f"an override is KEY=VALUE, but {text[:80]!r} is not.", origin)
    opens_with_placeholder = re.match(rf"\s*\{{{yaml_parser.PLACEHOLDER_NAME}\}}", value)
    if opens_with_placeholder or not value.lstrip().startswith(("[", "{", '"', "'")):
        return Node({key: Node(parse_scalar(value), origin)}, origin)
    try:
        data = read_text(value, origin.source, origin.folder).data()
    except SpecError as error:
        raise SpecError(origin.problem(f"{name}: {problem.message}") for problem in error.problems) from None
    return from_python({key: data}, origin)
