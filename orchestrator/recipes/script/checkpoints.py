"""The folder that a script saves into, and the copies of it that become the trial's checkpoints."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from orchestrator.store.migrations import format1_checkpoints
from orchestrator.store.sweeps import OUTPUT_SNAPSHOT, SCRIPT_CHECKPOINT, SCRIPT_SPARES
from orchestrator.trial.trial import Trial

NOT_WEIGHTS = re.compile(
    r"tfevents|\.(log|out|err|csv|jsonl|png|jpe?g|svg|pdf|html|md|py|lock)$"
    r"|(log|config|args|hparams|params|overrides|hydra|metrics|results?|history)\w*\.(txt|json|ya?ml)$"
)
NUMBER = re.compile(r"[\d.]+")
MOST_WATCHED = 64
Listing = dict[str, tuple[int, int]]


def weights_in(listing: Listing) -> Listing:
    return {path: stamp for path, stamp in listing.items() if not NOT_WEIGHTS.search(os.path.basename(path))}


def _listing(root: Path) -> Listing:
    found = {}
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(OSError):  # renamed meanwhile
                status = os.stat(path := os.path.join(folder, name))
                found[path] = status.st_size, status.st_mtime_ns
    return found


class CheckpointFolder:
    """The ranks on one node share it, and the first of them looks after it.

    While it is empty, `spares` stands in for it. That has the weights which the script gave to torch.save for other
    places. They are good for an export, but the script would not resume from them.
    """

    def __init__(self, trial: Trial, is_known: bool) -> None:
        self.is_known = is_known  # to the script, which then needs no spares
        self.trial, self.path = trial, trial.folder / SCRIPT_CHECKPOINT
        self.spares = trial.folder / SCRIPT_SPARES
        self._spared: Listing = {}  # at the last report
        self.keeper = trial.context.ranks.local_rank == 0
        self.copied: Listing = {}
        self._restored: list[int] = []  # open, since a script may replace a file that it has read
        self._read: bool | None = None

    def restore(self, wait_for_all: Callable[[], object]) -> None:
        """What a crash left in the folder goes. The script would resume from it, past reports that are now void."""
        source = self.trial.checkpoint
        self.clear()
        wait_for_all()
        self.path.mkdir(exist_ok=True)
        if source and self.keeper:
            ours = shutil.ignore_patterns(format1_checkpoints.UNREPORTED_FILE, OUTPUT_SNAPSHOT)
            shutil.copytree(source, self.path, ignore=ours, dirs_exist_ok=True)
        if source and (old_state := format1_checkpoints.reader_state(source)):
            self.trial.context.resume.reader_state = old_state
        if source and self.trial.rank == 0:
            self._watch_reads()
        wait_for_all()
        self.copied = self.listing() if source else {}

    def _watch_reads(self) -> None:
        """A read renews a file's time of access when that is older than its content, on most disks."""
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as probe:
            probe.write(b".")
            _mark_unread(probe.fileno())
            marked = not _was_read(probe.fileno())
            os.pread(probe.fileno(), 1, 0)
            records_reads = marked and _was_read(probe.fileno())
        files = weights_in(listing := self.listing()) or listing
        newest = sorted((x for x in files if files[x][0]), key=lambda path: -files[path][1])[:MOST_WATCHED]
        if records_reads and newest:
            self._restored, self._read = [os.open(path, os.O_RDONLY) for path in newest], False
            for descriptor in self._restored:
                _mark_unread(descriptor)

    def was_read(self) -> bool | None:
        """Whether the script has read what was restored. None if that cannot be told."""
        if any(map(_was_read, self._restored)):
            self._read = True
            self.stop_watching()
        return self._read

    def stop_watching(self) -> None:
        while self._restored:
            os.close(self._restored.pop())

    def listing(self) -> Listing:
        return _listing(self.path) or _listing(self.spares)

    def are_spares(self, listing: Listing) -> bool:
        return next(iter(listing), "").startswith(f"{self.spares}{os.sep}")

    def drop_superseded(self) -> None:
        """At a report. `epoch-2.pt` takes the place of `epoch-1.pt`, or every copy would hold them all."""
        before, self._spared = self._spared, _listing(self.spares)
        fresh = {path for path, stamp in self._spared.items() if before.get(path) != stamp}
        kinds = {NUMBER.sub("", path) for path in fresh}
        for path in self._spared.keys() - fresh:
            if NUMBER.sub("", path) in kinds:
                Path(path).unlink(missing_ok=True)

    def drop_spares(self) -> None:
        if self.keeper:
            shutil.rmtree(self.spares, ignore_errors=True)

    def newest(self) -> Path:
        """The file or folder in it that was written last."""
        files = weights_in(_listing(self.path))
        last = max(files, key=lambda path: files[path][1], default=None)
        return self.path / Path(last).relative_to(self.path).parts[0] if last else self.path

    def holds(self, files: list[str]) -> bool:
        roots = self.path.resolve(), self.spares.resolve()
        return any(Path(file).resolve().is_relative_to(root) for file in files for root in roots)

    def copy(self, target: Path) -> None:
        self.was_read()  # before we read it ourselves
        self.copied = self.listing()
        if self.keeper and self.copied:
            source = self.spares if self.are_spares(self.copied) else self.path
            shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
        for descriptor in self._restored:
            _mark_unread(descriptor)

    def clear(self) -> None:
        self.drop_spares()
        if self.keeper:
            shutil.rmtree(self.path, ignore_errors=True)


def _mark_unread(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.utime(descriptor, ns=(0, os.fstat(descriptor).st_mtime_ns))


def _was_read(descriptor: int) -> bool:
    return os.fstat(descriptor).st_atime_ns != 0
