"""Tries what a sweep relies on in a store, for `sweep doctor`."""

from concurrent.futures import ThreadPoolExecutor

from orchestrator.core.errors import StoreError
from orchestrator.store.backends.protocol import Files

COMPETING_WRITERS = 4


def try_conditional_writes(files: Files, folder: str) -> None:
    """Raise StoreError unless exactly one of several writers creates a file, and that file is listed at once."""
    name = f"{folder}/claim"
    contents = [str(number).encode() for number in range(COMPETING_WRITERS)]
    with ThreadPoolExecutor(COMPETING_WRITERS) as pool:
        created = list(pool.map(lambda content: files.create(name, content), contents))
    winners = [content for content, won in zip(contents, created, strict=True) if won]
    if len(winners) != 1 or files.create(name, b"late") or files.read(name) != winners[0]:
        raise StoreError("It lets a conditional write replace a file, so two drivers could both hold a sweep.")
    if "claim" not in files.list(folder):
        raise StoreError("A file that has just been written is not listed.")


def try_deletes(files: Files, folder: str) -> None:
    """Raise StoreError unless deleting a folder removes the file in it."""
    files.write(f"{folder}/old/file", b"old")
    files.delete(f"{folder}/old")
    if files.read(f"{folder}/old/file") is not None:
        raise StoreError("A deleted file is still there, so checkpoints would pile up.")
