"""Leads each path in a trial's configuration to the content that its id names, on whatever node it runs."""

import os
from pathlib import Path
from typing import Any

from orchestrator.core.assignment import Assignment, InputFile, single_files
from orchestrator.core.errors import InputChanged
from orchestrator.core.usercode import code_root
from orchestrator.core.values import digest
from orchestrator.store.backends.files import LONGEST_OUTAGE, open_files
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import machine_cache
from orchestrator.trial.inputs import InputGuard, has_content, path_stamp
from orchestrator.trial.reads import Reads


def _from_s3(found: InputFile) -> Path:
    from orchestrator.store.backends.s3 import S3Files

    source, name = S3Files(found.location, patience=LONGEST_OUTAGE), found.location.rstrip("/").rpartition("/")[2]

    def download(folder: Path) -> None:
        source.fetch("", folder / name) if "" in source.etags() else source.download("", folder / name)

    return (
        SharedCache(open_files(str(machine_cache()))).entry(f"s3-{digest([found.content, name], 32)}", download) / name
    )


def _moves(assignment: Assignment, cache: SharedCache, copy: dict[str, bytes]) -> dict[str, str]:
    """Where each input is found that this node does not have at its own path."""
    moves = {}
    for key, found in single_files(assignment.task.files).items():
        entry, name = assignment.environment.uploads.get(key, ("", ""))
        if found.location.startswith("s3://"):
            moves[found.location] = str(_from_s3(found))
        elif found.is_code and found.location in copy and (not entry or os.path.exists(found.location)):
            continue
        elif found.location and not has_content(found.location, found.content, path_stamp(found.location)):
            if not entry or not (folder := cache.find(entry)):
                raise InputChanged(found.location)
            moves[found.location] = str(folder / name)
    return moves


def localize(
    assignment: Assignment, cache: SharedCache, copy: dict[str, bytes], reads: Reads
) -> tuple[dict[str, Any], InputGuard]:
    """The configuration for this node, and what the trial must be held to."""
    moves = _moves(assignment, cache, copy)
    places = {key: moves.get(found.location, found.location) for key, found in assignment.task.files.items()}
    root = code_root(places, assignment.task.config.get("folder"))
    code, data = dict[str, str](), dict[str, str]()
    for key, found in single_files(assignment.task.files).items():
        (code if found.is_program(key) else data).update(found.parts)
    for old, new in moves.items():
        data.pop(old, None)
        if old in code and old.endswith(".py"):  # what lay around it has come along
            within = os.path.relpath(new, code_root({"": new}, None))
            shift = {x: f"{new[: -len(within)]}{x[len(old) - len(within) :]}" for x in (*copy, *code)}
            shift = {x: y for x, y in shift.items() if x.startswith(old[: -len(within)])}
            copy = copy | {shift[x]: source for x, source in copy.items() if x in shift}
            code = {shift.get(x, x): content for x, content in code.items()}
    if assignment.environment.uploads:  # on another node, a file that is not there cannot be misread
        code = {path: content for path, content in code.items() if path not in moves and os.path.exists(path)}
    is_python = any(found.is_code for found in assignment.task.files.values())
    config = _moved(assignment.task.config, moves)
    for key, found in assignment.task.files.items():
        if key.startswith("params.") and found.location in moves:  # a needed sweep's weights
            config = _replaced(config, key.split("."), found.location, moves[found.location])
    return config, InputGuard(code, data, copy, root, assignment.storage.store, reads, is_python)


def _moved(config: dict[str, Any], moves: dict[str, str]) -> dict[str, Any]:
    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "params" else move(item) for key, item in value.items()}
        if isinstance(value, list):
            return [move(item) for item in value]
        if isinstance(value, str):
            file, _, name = value.rpartition(":")
            return moves.get(value) or (f"{moves[file]}:{name}" if file in moves else value)
        return value

    return move(config) if moves else config


def _replaced(value: Any, path: list[str], old: str, new: str) -> Any:
    if path:
        return value | {path[0]: _replaced(value[path[0]], path[1:], old, new)}
    if isinstance(value, dict):
        return {key: _replaced(item, [], old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, [], old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
