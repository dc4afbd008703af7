"""Keeps compiled graphs in the store, so that a new worker need not compile what another has."""

import contextlib
import os
from collections.abc import Iterator

from orchestrator.store.backends.files import files_under
from orchestrator.store.cache import ROOT
from orchestrator.training.devices import Device
from orchestrator.trial.trial import Trial


@contextlib.contextmanager
def kept(trial: Trial, device: Device) -> Iterator[None]:
    """Restore it once for each worker, and afterwards add what is new. An empty cache is normal."""
    key = f"compiler-{device.compiler_version()}-{device.torch_type}"
    files, stored, local = (
        trial.context.shared_cache.files,
        f"{ROOT}/{key}",
        device.compiler_cache(trial.context.shared_cache.copies / key),
    )

    def restore() -> set[str]:
        local.mkdir(parents=True, exist_ok=True)
        names: set[str] = set()
        for part in files.folders(stored):
            for name, path in files_under(trial.context.shared_cache.find(f"{key}/{part}") or local / "none").items():
                names.add(name)
                if not (local / name).exists():
                    (local / name).parent.mkdir(parents=True, exist_ok=True)
                    draft = (local / name).with_name(f"{path.name}.{os.getpid()}.tmp")
                    draft.write_bytes(path.read_bytes())
                    draft.replace(local / name)
        return names

    known = trial.cached((files.address(), key), restore)
    try:
        yield
    finally:
        new = {x: path for x, path in files_under(local).items() if x not in known and not _transient(x)}
        if new and trial.context.ranks.local_rank == 0:
            trial.context.shared_cache.publish(f"{key}/{trial.id}.{trial.context.start_count}.{trial.rank}", new)
        known.update(new)


def _transient(name: str) -> bool:
    return name.endswith((".lock", ".tmp")) or "locks" in name.split("/")
