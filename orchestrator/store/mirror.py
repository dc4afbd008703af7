"""Keeps the copy on S3 of a running trial's logs and outputs up to date with its local scratch folder."""

import contextlib
import json
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import StoreError
from orchestrator.store.backends.disk import files_under
from orchestrator.store.backends.protocol import Files

SYNC_INTERVAL = 10.0  # seconds between two updates, unless they are slow
MAX_TIME_SHARE = 0.05  # slow updates are spaced out, so that they take only this fraction of the time
MAX_SLOWDOWN = 60  # but the interval grows by no more than this factor
# This file lists the stamps of the outputs that came from the store. It is written once they all have.
FETCHED_FILE = ".fetched.json"


class FileStamp(NamedTuple):
    """The facts by which a change to a file is noticed."""

    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        status = path.stat()
        return cls(size=status.st_size, modified_ns=status.st_mtime_ns)


def file_stamps(root: Path, subfolder: str) -> dict[str, FileStamp]:
    """Return the stamp of every file in a subfolder, by its name within `root`."""
    stamps = {}
    with contextlib.suppress(OSError):  # the trial may be changing its folders
        for name, path in files_under(root / subfolder).items():
            with contextlib.suppress(OSError):
                stamps[f"{subfolder}/{name}"] = FileStamp.of(path)
    return stamps


class Mirror:
    """Copies `logs` and `outputs` from the local folder `root` to the store's `folder`, on a thread and on request."""

    def __init__(self, files: Files, root: Path, folder: str) -> None:
        self.files = files
        self.root = root
        self.folder = folder
        self._stored: dict[str, FileStamp] = {}  # each file's stamp when the store got it
        self._outputs_are_fetched = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def start(self) -> None:
        """Begin to update the store at intervals."""
        threading.Thread(target=self._update_until_stopped, name="mirror", daemon=True).start()

    def stop(self) -> None:
        """End the updates at intervals, without waiting for one that is under way."""
        self._stopped.set()

    def update(self, logs: bool = True, at_rest: bool = False) -> None:
        """Upload the files that have changed, and delete from the store those that the trial has deleted.

        Args:
            logs: Whether to upload the logs beside the outputs.
            at_rest: Whether nothing writes to the files any more, so that they need not be copied first.
        """
        with self._lock:
            self._notice_fetched_outputs()
            present: dict[str, FileStamp] = {}
            if self._outputs_are_fetched:
                present |= file_stamps(self.root, "outputs")
            if logs:
                present |= file_stamps(self.root, "logs")
            changed = {name: stamp for name, stamp in present.items() if stamp != self._stored.get(name)}
            if at_rest:
                self.files.upload({f"{self.folder}/{name}": self.root / name for name in changed})
                self._stored |= changed
            elif changed:
                self._upload_copies(changed)
            self._remove_deleted(present)

    def _update_until_stopped(self) -> None:
        pause = SYNC_INTERVAL
        while not self._stopped.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(StoreError):  # the trial's last update will report it
                self.update()
            pause_for_time_share = (time.monotonic() - started) / MAX_TIME_SHARE
            pause = min(max(pause_for_time_share, SYNC_INTERVAL), MAX_SLOWDOWN * SYNC_INTERVAL)

    def _notice_fetched_outputs(self) -> None:
        """Begin to mirror the outputs once those of earlier attempts have been downloaded.

        FETCHED_FILE lists the downloaded files. They are noted as stored, so that they are not uploaded again.
        """
        fetched_file = self.root / FETCHED_FILE
        if self._outputs_are_fetched or not fetched_file.exists():
            return
        self._outputs_are_fetched = True
        for name, stamp in json.loads(fetched_file.read_text()).items():
            self._stored[name] = FileStamp(*stamp)

    def _upload_copies(self, changed: dict[str, FileStamp]) -> None:
        """Upload files that the trial may still be writing, from copies of them.

        A file that changes while it is copied waits for the next update, unless it is a log.
        """
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.root) as scratch:
            copies = {}
            for index, (name, stamp) in enumerate(changed.items()):
                copy = Path(scratch, str(index))
                with contextlib.suppress(OSError):
                    shutil.copyfile(self.root / name, copy)
                    if name.startswith("logs/") or FileStamp.of(self.root / name) == stamp:
                        copies[name] = copy
            self.files.upload({f"{self.folder}/{name}": copy for name, copy in copies.items()})
            self._stored |= {name: changed[name] for name in copies}

    def _remove_deleted(self, present: dict[str, FileStamp]) -> None:
        """Delete the stored files that the trial no longer has.

        `present` has the files that this update looked at. It may leave out the logs, so the disk is checked too.
        """
        deleted = [name for name in self._stored.keys() - present.keys() if not (self.root / name).exists()]
        with contextlib.suppress(StoreError):  # a file too many is no reason to stop
            if self.root.exists():  # otherwise the whole scratch folder was cleaned up, and not by the trial
                self.files.remove([f"{self.folder}/{name}" for name in deleted])
        for name in deleted:
            del self._stored[name]
