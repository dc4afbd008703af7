"""Keeps compiled graphs in the store, so that a new worker need not compile what another already has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.store.backends.disk import files_under
from orchestrator.store.cache import ROOT, SharedCache
from orchestrator.training.devices import Device
from orchestrator.trial.trial import Trial


@contextlib.contextmanager
def synced_with_store(trial: Trial, device_kind: Device) -> Iterator[None]:
    """Fill the compiler's local cache from the store on entry, and upload the newly compiled files on exit.

    A worker fills its cache only for its first such trial. The store keeps one folder of files for each run of a trial
    that compiled something, and it is normal for it to have none.
    """
    shared_cache = trial.context.shared_cache
    key = f"compiler-{device_kind.compiler_version()}-{device_kind.torch_type}"
    local_folder = device_kind.use_compiler_cache(shared_cache.copies / key)
    known_names = trial.cached((shared_cache.files.address(), key), lambda: _restore(shared_cache, key, local_folder))
    try:
        yield
    finally:
        new_files = {
            name: path
            for name, path in files_under(local_folder).items()
            if name not in known_names and not _is_transient(name)
        }
        if new_files and trial.context.ranks.local_rank == 0:  # the workers of a node share the folder
            shared_cache.publish(f"{key}/{trial.id}.{trial.context.start_count}.{trial.rank}", new_files)
        known_names.update(new_files)


def _restore(shared_cache: SharedCache, key: str, local_folder: Path) -> set[str]:
    """Copy each stored file that the local folder lacks into it. Return the names of all stored files."""
    local_folder.mkdir(parents=True, exist_ok=True)
    names: set[str] = set()
    for entry in shared_cache.files.folders(f"{ROOT}/{key}"):
        entry_folder = shared_cache.find(f"{key}/{entry}")
        if entry_folder is None:
            continue
        for name, path in files_under(entry_folder).items():
            names.add(name)
            if not (local_folder / name).exists():
                _copy_atomically(path, local_folder / name)
    return names


def _copy_atomically(source: Path, target: Path) -> None:
    """Copy a file so that another worker never sees a part of it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{source.name}.{os.getpid()}.tmp")
    draft.write_bytes(source.read_bytes())
    draft.replace(target)


def _is_transient(name: str) -> bool:
    return name.endswith((".lock", ".tmp")) or "locks" in name.split("/")
