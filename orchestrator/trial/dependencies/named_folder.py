"""Decides which files of a folder that a trial names count as read, although Python was not seen to open them."""

import os
from collections.abc import Collection

from orchestrator.trial.dependencies import relevance

MAX_FILES = 200_000
# Libraries read these formats in native code.
NATIVE_SUFFIXES = (
    *(".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".hdf5", ".nc", ".mdb", ".tfrecord", ".tfrecords"),
    *(".onnx", ".gguf", ".model", ".duckdb"),
)


class NamedFolder:
    """A folder that was given to the trial, with the files that it held at that time.

    Attributes:
        files: Their paths within the folder, without hidden ones and logs.
        is_too_large: It has over MAX_FILES files. Then `files` is empty.
    """

    def __init__(self, event_path: str, store: str) -> None:
        """`event_path` is the folder's path as an auditor writes it. The `store` is left out, if it lies in there."""
        self.event_path = event_path
        self.path = os.path.normpath(event_path)
        self._store = store
        self.is_too_large = False
        self.files = self._walk()

    def unseen_inputs(self, opened: Collection[str]) -> list[str]:
        """Return the files that native code may have read, given the paths of all that Python has opened.

        If Python has opened none of the folder's files, any may have been read. Otherwise only those may have been
        that are of a native format, of which Python has opened no file.
        """
        prefix = f"{self.path}/"
        opened_suffixes = {os.path.splitext(path)[1] for path in opened if path.startswith(prefix)}
        if not opened_suffixes:
            return self.files
        unseen_suffixes = tuple(suffix for suffix in NATIVE_SUFFIXES if suffix not in opened_suffixes)
        return [name for name in self.files if name.endswith(unseen_suffixes)]

    def new_files(self) -> set[str]:
        """Return the files that have appeared since, which the trial is taken to have written."""
        return set() if self.is_too_large else set(self._walk()) - set(self.files)

    def _walk(self) -> list[str]:
        files: list[str] = []
        for folder, subfolders, names in os.walk(self.path, followlinks=True):
            subfolders[:] = [name for name in subfolders if self._may_hold_inputs(folder, name)]
            prefix = f"{folder}/"[len(self.path) + 1 :]
            files += [prefix + name for name in names if name[0] != "." and not relevance.is_log(name)]
            if len(files) > MAX_FILES:
                self.is_too_large = True
                return []
        return files

    def _may_hold_inputs(self, folder: str, name: str) -> bool:
        return not name.startswith(".") and name != "__pycache__" and f"{folder}/{name}" != self._store
