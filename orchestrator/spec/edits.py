"""Encodes the edit that `sweep update` hands to a running sweep, and applies it there.

The driver may be on another machine, with its own files and variables. So an edit holds the spec as it was written,
with each path's folder relative to the spec's own, and only the driver builds trials from it. An edit passes through
the store, so the secrets that it writes out are hidden, and the driver puts back those that its own spec has.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.redaction import Redactor, hide_passwords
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
from orchestrator.spec import writing, written_secrets
from orchestrator.spec.axes import (
    Borrowed,
    Choice,
    Grid,
    Interval,
    Normal,
    Recommended,
    RecommendedSearch,
    Setting,
    Space,
    Variants,
)
from orchestrator.spec.document import Document
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.space import axis_keys

EDITABLE_KEYS = (
    "search",
    "limits",
    "seeds",
    "objective.target",
    "baseline",
    "evaluate",
    "data.test",
    "description",
    "resources.priority",
)
LOCAL_KEYS = ("name", "store", "tracking", "notify")  # never sent, since the asking machine may spell them otherwise
SENT_FIELDS = ("settings", "space", "where", "warnings", "ever_varied", "pinned", "layer_of", "layers")  # of Document
SENT_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        Grid,
        Recommended,
        RecommendedSearch,
        Borrowed,
        Choice,
        Interval,
        Normal,
        Variants,
        Setting,
        Origin,
        Node,
        Problem,
    )
}
NOT_SET = "not set"


class _Difference(NamedTuple):
    """A key whose value an edit changes, with both values as text."""

    key: str
    old: str
    new: str


def of_document(document: Document) -> bytes:
    """Return an edit that puts this whole spec in place of the running one."""
    fields = {name: getattr(document, name) for name in SENT_FIELDS}
    hide = _secret_hider(document)
    sent_keys = [key for key in document.settings if not is_within(key, LOCAL_KEYS)]
    fields["settings"] = {key: hide(key, document.settings[key]) for key in sent_keys}
    fields["space"] = _with_options_changed(document.space, hide)
    fields["needs"] = _digests_of_needs(document)
    return json.dumps(_encode(fields, document.origin.folder)).encode()


def of_overrides(overrides: Sequence[Node]) -> bytes:
    """Return an edit that lays these keys over the running spec. Their paths start from that spec's folder."""
    for override in overrides:
        for key in override.value:
            if is_within(key, LOCAL_KEYS):
                raise SpecError(f"{key} cannot change in a running sweep. Stop it, and run it again.", override.origin)
        for key, value in override.data().items():
            if written_secrets.hide(key, value, Redactor()) != value:
                message = f"{key} holds a secret, and an update passes through the store. Write ${{env:NAME}} for it."
                raise SpecError(message, override.origin)
    return json.dumps(_encode({"overrides": list(overrides)}, Path.cwd())).encode()


def applied(running: Document, edit: bytes) -> Document:
    """Return a copy of the running document with an edit applied. Raises SpecError if the sweep cannot take it.

    An edit from `of_document` replaces the document's fields, except for the keys in LOCAL_KEYS. An edit from
    `of_overrides` is laid over the document.
    """
    try:
        fields = _decode(json.loads(edit), running.origin.folder)
        overrides = fields.pop("overrides", None)
        need_digests = fields.pop("needs", None)
        edited = dataclasses.replace(running.copy(), **fields)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SpecError("The running sweep cannot read this edit. Use the same version of `sweep` for both.") from None

    # A whole spec comes without the local keys, so the running sweep keeps its own.
    if overrides is None:
        _restore_secrets(edited, running)
        edited.settings |= {key: setting for key, setting in running.settings.items() if is_within(key, LOCAL_KEYS)}
    else:
        for override in overrides:
            edited.add(override)
    if need_digests is None:  # overrides come without digests
        need_digests = _digests_of_needs(edited)
    problems = [*edited.problems, *_forbidden_changes(running, edited, need_digests)]
    if problems:
        raise SpecError(problems)
    return edited


def changes(running: Document, edited: Document) -> list[str]:
    """Return a line `KEY: OLD -> NEW` for each change between the documents of two loaded specs."""
    lines = [f"{key}: {old} -> {new}" for key, old, new in _changed_settings(running, edited)]
    old_space = _space_and_conditions(running)
    new_space = _space_and_conditions(edited)
    for key in old_space | new_space:
        if exact_json(old_space.get(key)) != exact_json(new_space.get(key)):
            old = format_value(old_space.get(key, NOT_SET), 200)
            new = format_value(new_space.get(key, NOT_SET), 200)
            lines.append(f"{key}: {old} -> {new}")
    return lines


def _secret_hider(document: Document) -> Callable[[str, Setting], Setting]:
    """Return a function that gives a key's setting without the secrets that this document writes out."""
    redact = Redactor(written_secrets.secrets_in(document))
    return lambda key, setting: Setting(written_secrets.hide(key, setting.value, redact), setting.origin)


def _restore_secrets(edited: Document, running: Document) -> None:
    """Give an edited document the running one's value for each key and option that is the same but for secrets."""
    hide = _secret_hider(running)
    originals: dict[tuple[str, str], object] = {}  # by the key, and the JSON of what is sent for the value

    def remember(key: str, setting: Setting) -> Setting:
        hidden_value = hide(key, setting).value
        if hidden_value != setting.value:
            originals[key, exact_json(hidden_value)] = setting.value
        return setting

    def restore(key: str, setting: Setting) -> Setting:
        return Setting(originals.get((key, exact_json(setting.value)), setting.value), setting.origin)

    for key, setting in running.settings.items():
        remember(key, setting)
    _with_options_changed(running.space, remember)
    edited.settings = {key: restore(key, setting) for key, setting in edited.settings.items()}
    edited.space = _with_options_changed(edited.space, restore)


def _with_options_changed(space: Space, change: Callable[[str, Setting], Setting]) -> Space:
    """Return a space in which each listed value, also within variants, is what `change` gives for it and its key."""
    changed = dict(space)
    for key, axis in space.items():
        if isinstance(axis, Variants):
            spaces = {name: _with_options_changed(inner, change) for name, inner in axis.spaces.items()}
            changed[key] = dataclasses.replace(axis, spaces=spaces)
        elif isinstance(axis, Grid | Choice):
            changed[key] = dataclasses.replace(axis, options=[change(key, option) for option in axis.options])
    return changed


def _space_and_conditions(document: Document) -> dict[str, object]:
    """Return each axis, and `where`, as a spec would write them by dotted key."""
    written = {f"space.{key}": form for key, form in writing.forms(document.space).items()}
    if document.where:
        written["where"] = [to_plain(condition.value) for condition in document.where]
    return written


def _changed_settings(running: Document, edited: Document) -> Iterator[_Difference]:
    """Yield each key outside the space that the two documents write differently, or that only one has."""
    for key in running.settings | edited.settings:
        old = running.settings.get(key)
        new = edited.settings.get(key)
        if old is None or new is None or exact_json(old.value) != exact_json(new.value):
            yield _Difference(key=key, old=_format_setting(old), new=_format_setting(new))


def _format_setting(setting: Setting | None) -> str:
    return NOT_SET if setting is None else format_value(as_text(setting.value))


def _forbidden_changes(running: Document, edited: Document, need_digests: dict[str, str]) -> Iterator[Problem]:
    """Yield a problem for each change that a running sweep cannot take.

    Only EDITABLE_KEYS and the keys of axes may change. Any other new value would replace every trial, and most often
    means that the user forgot to repeat one of the run's overrides. `need_digests` are the digests of the edited spec's
    `needs`, which must equal those of the running one.
    """
    editable = (*EDITABLE_KEYS, *axis_keys(running.space), *axis_keys(edited.space))
    for key, old, new in _changed_settings(running, edited):
        if not is_within(key, editable):
            origin = edited.settings[key].origin if key in edited.settings else edited.origin
            yield origin.problem(
                f"{key} is {old} in the running sweep, and {new} here. An update takes only the space, search, seeds, "
                "limits, target, baseline, evaluations and priority. "
                "Repeat the run's own overrides, or stop the sweep and run it again."
            )
    running_digests = _digests_of_needs(running)
    for name in sorted(running_digests | need_digests):
        if running_digests.get(name) != need_digests.get(name):
            yield edited.origin.problem(f"needs.{name} cannot change in a running sweep. Stop it, and run it again.")


def _digests_of_needs(document: Document) -> dict[str, str]:
    """Return a digest of each entry of `needs`. The entries are not sent, since one may have a secret `notify`."""
    digests: dict[str, str] = {}
    for name, need in document.needs.items():
        path = need.path.value if need.path else None
        digests[name] = digest([path, *(layer.data() for layer in need.layers)])
    return digests


def _encode(value: Any, folder: Path) -> object:
    """Return a value as JSON data. Whatever JSON lacks becomes `{TYPE: CONTENT}`, with paths relative to `folder`."""
    if isinstance(value, TypedInt | TypedFloat | TypedBool):  # sent as typed, since a text key tells 3.10 from 3.1
        return {"scalar": as_text(value)}
    if isinstance(value, Path):
        return {"path": os.path.relpath(value, folder)}
    if type(value).__name__ in SENT_CLASSES:
        arguments = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
        return {type(value).__name__: _encode(arguments, folder)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, folder) for key, item in value.items()}}
    if isinstance(value, set):
        return {"set": sorted(value)}
    if isinstance(value, list | tuple):
        return [_encode(item, folder) for item in value]
    return hide_passwords(value) if isinstance(value, str) else value  # a warning may quote an address


def _decode(value: Any, folder: Path) -> Any:
    """Return the value that `_encode` turned into this JSON data, with its paths starting from `folder`."""
    if isinstance(value, list):
        return [_decode(item, folder) for item in value]
    if not isinstance(value, dict):
        return value
    [(type_name, content)] = value.items()
    match type_name:
        case "scalar":
            return parse_scalar(content)
        case "path":
            return folder if content == "." else Path(os.path.normpath(folder / content))
        case "dict":
            return {key: _decode(item, folder) for key, item in content.items()}
        case "set":
            return set(content)
    return SENT_CLASSES[type_name](*_decode(content, folder))
