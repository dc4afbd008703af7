"""What `sweep update` hands to a running sweep, and the spec that this gives there.

The driver may be on another machine, with its own files and variables. So an edit holds the spec as it was written,
with each path's folder relative to the spec's own, and only the driver builds trials from it.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import (
    TypedBool,
    TypedFloat,
    TypedInt,
    as_text,
    digest,
    exact_json,
    format_value,
    is_within,
    parse_scalar,
    to_plain,
)
from orchestrator.spec import axes, writing
from orchestrator.spec.axes import Borrowed, Recommended
from orchestrator.spec.merging import Document
from orchestrator.spec.reading import Node, Origin
from orchestrator.spec.space import walk

EDITABLE = ("search", "limits", "seeds", "objective.target")
LEFT_ALONE = ("name", "store", "tracking", "notify")  # they may be spelled otherwise on the machine that asks
SENT = ("settings", "space", "where", "warnings", "ever_varied", "pinned", "layer_of", "layers")
_AXES = axes.Grid, Recommended, Borrowed, axes.Choice, axes.Interval, axes.Normal, axes.Variants
CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*_AXES, axes.Setting, Origin, Node, Problem)}


def of_document(document: Document) -> bytes:
    """The whole spec, in place of the running one."""
    parts = {name: getattr(document, name) for name in SENT}
    parts["settings"] = {key: x for key, x in document.settings.items() if not is_within(key, LEFT_ALONE)}
    return json.dumps(_packed(parts | {"needs": _needs(document)}, document.origin.folder)).encode()


def _needs(document: Document) -> dict[str, str]:
    """Digests, since a spec in there may have a `notify` too."""
    return {
        name: digest([need.path and need.path.value, *(layer.data() for layer in need.layers)])
        for name, need in document.needs.items()
    }


def of_overrides(overrides: Sequence[Node]) -> bytes:
    """Keys to lay over the running spec. Their paths start from its folder."""
    for layer in overrides:
        if key := next((key for key in layer.value if is_within(key, LEFT_ALONE)), None):
            raise SpecError(f"{key} cannot change in a running sweep. Stop it, and run it again.", layer.origin)
    return json.dumps(_packed({"overrides": list(overrides)}, Path.cwd())).encode()


def _packed(value: Any, folder: Path) -> Any:
    if isinstance(value, TypedInt | TypedFloat | TypedBool):  # 3.10 is not 3.1 where text is wanted
        return {"scalar": as_text(value)}
    if isinstance(value, Path):
        return {"path": os.path.relpath(value, folder)}
    if type(value).__name__ in CLASSES:
        fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return {type(value).__name__: _packed(fields, folder)}
    if isinstance(value, dict):
        return {"dict": {key: _packed(item, folder) for key, item in value.items()}}
    if isinstance(value, set):
        return {"set": sorted(value)}
    return [_packed(item, folder) for item in value] if isinstance(value, list | tuple) else value


def _unpacked(value: Any, folder: Path) -> Any:
    if not isinstance(value, dict):
        return [_unpacked(item, folder) for item in value] if isinstance(value, list) else value
    ((kind, content),) = value.items()
    match kind:
        case "scalar":
            return parse_scalar(content)
        case "path":
            return folder if content == "." else Path(os.path.normpath(folder / content))
        case "dict":
            return {key: _unpacked(item, folder) for key, item in content.items()}
        case "set":
            return set(content)
    return CLASSES[kind](*_unpacked(content, folder))


def applied(running: Document, edit: bytes) -> Document:
    """Raises SpecError where more has changed than a running sweep can take."""
    try:
        parts = _unpacked(json.loads(edit), running.origin.folder)
        overrides, needs = parts.pop("overrides", None), parts.pop("needs", None)
        edited = dataclasses.replace(running.copy(), **parts)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SpecError("The running sweep cannot read this edit. Use the same version of `sweep` for both.") from None
    if overrides is None:
        edited.settings |= {key: x for key, x in running.settings.items() if is_within(key, LEFT_ALONE)}
    for layer in overrides or ():
        edited.add(layer)
    if problems := [*edited.problems, *_refusals(running, edited, _needs(edited) if needs is None else needs)]:
        raise SpecError(problems)
    return edited


def _differing(one: Document, other: Document) -> Iterator[tuple[str, str, str]]:
    """Each key with its two values, as they are written."""
    for key in dict.fromkeys([*one.settings, *other.settings]):
        values = [x.settings[key].value if key in x.settings else ... for x in (one, other)]
        if ... in values or exact_json(values[0]) != exact_json(values[1]):
            old, new = ("not set" if x is ... else format_value(as_text(x)) for x in values)
            yield key, old, new


def _refusals(running: Document, edited: Document, needs: dict[str, str]) -> Iterator[Problem]:
    """Another value for all trials would replace every one, and most often comes from an override that was left out."""
    varied = {key for document in (running, edited) for _, key, _ in walk(document.space)}
    for key, old, new in _differing(running, edited):
        if not is_within(key, (*EDITABLE, *varied)):
            yield (edited.settings[key].origin if key in edited.settings else edited.origin).problem(
                f"{key} is {old} in the running sweep, and {new} here. An update takes only the space, search, seeds, "
                "limits and target. Repeat the run's own overrides, or stop the sweep and run it again."
            )
    for name in sorted({name for name, _ in _needs(running).items() ^ needs.items()}):
        yield edited.origin.problem(f"needs.{name} cannot change in a running sweep. Stop it, and run it again.")


def changes(running: Document, edited: Document) -> list[str]:
    """For people. Both are the documents of loaded specs."""
    found = [f"{key}: {old} -> {new}" for key, old, new in _differing(running, edited)]
    spaces = [{f"space.{key}": x for key, x in writing.forms(x.space).items()} for x in (running, edited)]
    for space, document in zip(spaces, (running, edited), strict=True):
        space |= {"where": [to_plain(x.value) for x in document.where]} if document.where else {}
    for key in dict.fromkeys([*spaces[0], *spaces[1]]):
        if exact_json(spaces[0].get(key)) != exact_json(spaces[1].get(key)):
            found.append(f"{key}: " + " -> ".join(format_value(space.get(key, "not set"), 200) for space in spaces))
    return found
