"""Keeps a trial's logs and outputs on S3 as they are in its scratch folder, while it runs."""

import contextlib
import json
import shutil
import tempfile
import threading
import time
from pathlib import Path

from orchestrator.core.errors import StoreError
from orchestrator.store.backends.files import Files, files_under

EVERY, SHARE = 10.0, 0.05  # a round after so many seconds, unless that would take more than this share of the time
FETCHED = ".fetched.json"  # the outputs that came from the store. It is written once they all have


def stamps(root: Path, part: str) -> dict[str, list[int]]:
    found = {}
    with contextlib.suppress(OSError):  # the trial is changing its folders
        for name, path in files_under(root / part).items():
            with contextlib.suppress(OSError):
                found[f"{part}/{name}"] = _stamp(path)
    return found


def _stamp(path: Path) -> list[int]:
    return [(status := path.stat()).st_size, status.st_mtime_ns]


class Mirror:
    def __init__(self, files: Files, root: Path, folder: str) -> None:
        self.files, self.root, self.folder = files, root, folder
        self._stored: dict[str, list[int]] = {}
        self._lock, self._over, self._has_outputs = threading.Lock(), threading.Event(), False

    def start(self) -> None:
        threading.Thread(target=self._keep_up, name="mirror", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def _keep_up(self) -> None:
        pause = EVERY
        while not self._over.wait(pause):
            started = time.monotonic()
            with contextlib.suppress(StoreError):  # the last round will report it
                self.update()
            pause = min(max((time.monotonic() - started) / SHARE, EVERY), 60 * EVERY)

    def update(self, logs: bool = True, at_rest: bool = False) -> None:
        """Sends what has changed, and deletes what the trial has deleted."""
        with self._lock:
            if not self._has_outputs and (self.root / FETCHED).exists():
                self._has_outputs = True
                self._stored |= json.loads((self.root / FETCHED).read_text())
            now = (stamps(self.root, "outputs") if self._has_outputs else {}) | (
                stamps(self.root, "logs") if logs else {}
            )
            changed = {name: stamp for name, stamp in now.items() if stamp != self._stored.get(name)}
            if at_rest:
                self.files.upload({f"{self.folder}/{name}": self.root / name for name in changed})
                self._stored |= changed
            elif changed:
                self._send_copies(changed)
            gone = [name for name in self._stored.keys() - now.keys() if not (self.root / name).exists()]
            with contextlib.suppress(StoreError):  # a file too many is no reason to stop
                if self.root.exists():
                    self.files.remove([f"{self.folder}/{name}" for name in gone])
            for name in gone:
                del self._stored[name]

    def _send_copies(self, changed: dict[str, list[int]]) -> None:
        """A file that is written to meanwhile waits for the next round, unless it is a log."""
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.root) as scratch:
            copies = {}
            for index, (name, stamp) in enumerate(changed.items()):
                with contextlib.suppress(OSError):
                    shutil.copyfile(self.root / name, copy := Path(scratch, str(index)))
                    if name.startswith("logs/") or _stamp(self.root / name) == stamp:
                        copies[name] = copy
            self.files.upload({f"{self.folder}/{name}": copy for name, copy in copies.items()})
            self._stored |= {name: changed[name] for name in copies}
