"""Leads each path in a trial's configuration to the content that its id names, on whatever node it runs."""

import functools
from pathlib import Path
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Assignment, Input
from orchestrator.core.values import digest
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests, machine_cache
from orchestrator.store.files import open_files


@functools.cache
def _matches(location: str, content: str) -> bool:
    digests = Digests()
    found = digests.exists(location) and digests.of(location) == content
    digests.remember()
    return found


def _from_s3(found: Input) -> Path:
    from orchestrator.store.s3 import S3Files

    source, name = S3Files(found.location), found.location.rstrip("/").rpartition("/")[2]

    def download(folder: Path) -> None:
        source.fetch("", folder / name) if "" in source.etags() else source.download("", folder / name)

    return (
        SharedCache(open_files(str(machine_cache()))).entry(f"s3-{digest([found.content, name], 32)}", download) / name
    )


def localize(assignment: Assignment, cache: SharedCache) -> dict[str, Any]:
    moves = {}
    for key, found in assignment.files.items():
        if found.location.startswith("s3://"):
            moves[found.location] = str(_from_s3(found))
        elif found.location and not _matches(found.location, found.content):
            entry, name = assignment.uploads.get(key, ("", ""))
            if not entry or not (folder := cache.find(entry)):
                raise TrialError(
                    f"{found.location} has changed or gone since the sweep started. Run the command again."
                )
            moves[found.location] = str(folder / name)

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "params" else move(item) for key, item in value.items()}
        if isinstance(value, list):
            return [move(item) for item in value]
        if isinstance(value, str):
            file, _, name = value.rpartition(":")
            return moves.get(value) or (f"{moves[file]}:{name}" if file in moves else value)
        return value

    return move(assignment.config) if moves else assignment.config
