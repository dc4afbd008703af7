"""Finds the secrets in a project's `.env` files, which a trial may load into its own environment and then print."""

import os
from collections.abc import Iterable
from pathlib import Path

from dotenv.parser import parse_stream

from orchestrator.core.redaction import masked, secrets_among


def secrets_in(folders: Iterable[Path]) -> dict[str, str]:
    """Return the secrets in the `.env` file of each folder, in the form that a Redactor takes.

    They are masked and not shown as references, since the environment may give the same name another value.
    """
    secrets: dict[str, str] = {}
    for folder in folders:
        for name, value in _variables(folder / ".env"):
            secrets |= masked(secrets_among({name: value}).values())
    return secrets


def _variables(path: Path) -> list[tuple[str, str]]:
    """Return the names and values that a file sets, or nothing if it cannot be read."""
    if not os.path.isfile(path):  # a virtual environment or a pipe may have this name
        return []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return [(line.key, line.value) for line in parse_stream(file) if line.key and line.value]
    except OSError:
        return []
