"""Removes a sweep from its store. Only what a sweep writes is touched, since a folder may be named by mistake."""

import contextlib

from orchestrator.store.sweeps import TRACKERS, SweepStore

# The trackers' records go first, and the ledger before the files that it names.
PARTS = (*(f"{name}.json" for name in TRACKERS), *TRACKERS, "head.json", "ledger", "metrics", "trials", "logs")
PARTS += ("set-aside", "retraining", "requests")
LAST_PARTS = ("claims", "format.json")  # by these a folder is known for a sweep, also one that is half deleted


def empty(store: SweepStore) -> None:
    """The caller holds the claim."""
    for part in PARTS:
        store.files.delete(f"{store.name}/{part}")


def remove_rest(store: SweepStore) -> list[str]:
    """Once the claim is released. Gives the files that are not ours, which stay."""
    for part in LAST_PARTS:
        store.files.delete(f"{store.name}/{part}")
    if folder := store.files.local(store.name):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return list(store.files.list(store.name))
