"""Finds and hides the secrets that a spec writes out, so that the spec can be stored and shown.

These are the passwords of its addresses, the credentials under `resources.env`, the defaults in references to
credentials, and copies of the environment's secrets, as a shell leaves one in `params.token=$HF_TOKEN`.
"""

from collections.abc import Iterator
from typing import Any

from orchestrator.core.redaction import (
    MASK,
    Redactor,
    is_credential,
    masked,
    passwords_in,
    secret_defaults_in,
    without_secret_defaults,
)
from orchestrator.core.values import as_text
from orchestrator.spec.axes import Choice, Grid
from orchestrator.spec.document import Document
from orchestrator.spec.reference_syntax import has_reference
from orchestrator.spec.space import walk

VARIABLES = "resources.env."


def secrets_in(document: Document) -> dict[str, str]:
    """Return the secrets that a spec's keys and axes write out, each by the reference that is shown in its place."""
    secrets: dict[str, str] = {}
    for key, value in written_values(document):
        if isinstance(value, str):
            secrets |= masked([*passwords_in(value), *secret_defaults_in(value, _variable_of(key))])
        reference = _credential_reference(key, value)
        if reference:
            text = as_text(value)
            secrets |= masked([text]) if reference in secrets else {reference: text}  # an axis may give several
    return secrets


def hide(key: str, value: Any, redact: Redactor) -> Any:
    """Return the value of a dotted key without secrets. A credential under `resources.env` becomes its reference."""
    if isinstance(value, dict):
        return {name: hide(f"{key}.{name}", item, redact) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(key, item, redact) for item in value]
    reference = _credential_reference(key, value)
    if reference:
        return reference
    if type(value) is not str:
        return value
    return redact.data(without_secret_defaults(value, _variable_of(key)))


def written_values(document: Document) -> Iterator[tuple[str, Any]]:
    """Yield each scalar that a spec's keys and axes write out, with its dotted key."""
    for key, setting in document.settings.items():
        yield from leaves(setting.value, key)
    for _, key, axis in walk(document.space):
        if isinstance(axis, Grid | Choice):
            yield from leaves([option.value for option in axis.options], key)


def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each scalar within a value, with its dotted key. The items of a list have the key of that list."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def missing_password_message(key: str) -> str:
    """Return the message for an address that was copied from a store or an export, which keep no passwords."""
    return f"{key} has {MASK} for the password of an address, since no password is stored. Write ${{env:NAME}} there."


def _variable_of(key: str) -> str:
    """Return the name of the variable that a key under `resources.env` sets, or an empty text for any other key."""
    return key.partition(VARIABLES)[2].partition(".")[0]


def _credential_reference(key: str, value: object) -> str | None:
    """Return `${env:NAME}` if the value is written out for a variable with a credential's name, and otherwise None."""
    if VARIABLES not in key or value is None or has_reference(value):
        return None
    # In a space, the name of a form such as `choice` may stand before or after that of the variable.
    for name in key.partition(VARIABLES)[2].split("."):
        if is_credential(name, str(as_text(value))):
            return f"${{env:{name}}}"
    return None
