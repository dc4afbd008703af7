"""Tries what a sweep relies on in a store, for `sweep doctor`."""

from concurrent.futures import ThreadPoolExecutor

from orchestrator.core.errors import StoreError
from orchestrator.store.backends.files import Files

RIVALS = 4


def try_conditional_writes(files: Files, folder: str) -> None:
    name, contents = f"{folder}/claim", [str(number).encode() for number in range(RIVALS)]
    with ThreadPoolExecutor(RIVALS) as pool:
        won = list(pool.map(lambda content: files.create(name, content), contents))
    if sum(won) != 1 or files.create(name, b"late") or files.read(name) != contents[won.index(True)]:
        raise StoreError("It lets a conditional write replace a file, so two drivers could both hold a sweep.")
    if "claim" not in files.list(folder):
        raise StoreError("A file that has just been written is not listed.")


def try_deletes(files: Files, folder: str) -> None:
    files.write(f"{folder}/old/file", b"old")
    files.delete(f"{folder}/old")
    if files.read(f"{folder}/old/file") is not None:
        raise StoreError("A deleted file is still there, so checkpoints would pile up.")
