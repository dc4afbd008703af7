"""Holds the helpers for local files that both backends, and their callers, need."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.errors import StoreError


def files_under(folder: Path) -> dict[str, Path]:
    """Return every file beneath a folder, by its name within that folder, in sorted order."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


@contextlib.contextmanager
def disk_errors(path: Path | str) -> Iterator[None]:
    """Turn an OSError into a StoreError that names the path."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"The store cannot use {path}: {error.strerror or error}.") from error
