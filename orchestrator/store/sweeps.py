"""Says where each part of a sweep lies in a store."""

import contextlib
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from orchestrator.core.errors import SpecError, StoreDown, StoreError
from orchestrator.core.history import History
from orchestrator.core.records import NO_FILES, Checkpoint
from orchestrator.store import claim
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import Files
from orchestrator.store.ledger import FORMAT_FILE, PER_TRIAL_FOLDERS, Ledger
from orchestrator.store.ledger_reader import LedgerReader
from orchestrator.store.metrics import Metrics

FORMAT = 3
FORMAT_CONTENT = json.dumps({"version": FORMAT}).encode()
MAX_OUTPUT_BYTES = 20 * 2**20  # of a trial's printed output that is read into memory
MAX_ARCHIVES_PER_SECOND = 100  # an archive is named by the time, with a number if that name is taken

# These are the parts of a sweep's folder, beside the ledger's head. Archiving and removal both go by them.
TRACKERS = ("mlflow", "wandb", "tensorboard")  # each may have a folder of its name
TRACKER_FILES = tuple(f"{tracker}.json" for tracker in TRACKERS)
CODE_FOLDER = "code"  # see `kept_code.py`
# The ledger is first, so that a move or a deletion that is cut short does not leave it naming files that are gone.
RESULT_FOLDERS = ("ledger", *PER_TRIAL_FOLDERS, "logs", CODE_FOLDER)
WORKING_FOLDERS = ("set-aside", "retraining", "requests")  # an archive does not take these along
IDENTITY_PARTS = ("claims", FORMAT_FILE)  # by these a folder is known for a sweep, even one that is half deleted

# In a checkpoint that other trials start from, this folder holds the trial's outputs and artifacts as they were then.
OUTPUT_SNAPSHOT = ".trial"
SCRIPT_CHECKPOINT = "checkpoint"  # the folder among a trial's outputs where its script is told to save
SCRIPT_SPARES = "torch-saves"  # the folder among a trial's outputs for its script's other saves


class SweepStore:
    """One sweep's files in a store. Opening it writes nothing. `threads` and `patience` are those of `open_files`."""

    def __init__(
        self,
        location: str,
        name: str,
        threads: int | None = None,
        patience: float | None = None,
        files: Files | None = None,
    ) -> None:
        self.location = location
        self.name = name
        self.files = files or open_files(location, threads, patience)
        self.claims = f"{name}/claims"
        self.ledger = Ledger(self.files, name)
        self.metrics = Metrics(self.files, name)

    @classmethod
    def at(cls, address: str) -> "SweepStore":
        """Open a sweep by its own folder or s3:// address."""
        if "://" not in address:
            address = os.path.abspath(address)
        location, _, name = address.rstrip("/").rpartition("/")
        return cls(location or "/", name)

    @property
    def address(self) -> str:
        """The sweep's own folder or s3:// address."""
        return self.files.address(self.name)

    def check_format(self, create: bool = False) -> None:
        """Raise SpecError if the store or the sweep has a format that is too new. `create` adds missing format files.

        Each sweep has a version beside the store's, since a sweep's folder can be moved alone.
        """
        contents = {name: self.files.read(name) for name in (FORMAT_FILE, f"{self.name}/{FORMAT_FILE}")}
        for name, content in contents.items():
            if content:
                _require_known_format(content, self.files.address(name))
        for name, content in contents.items():
            if create and content is None:
                self.files.create(name, FORMAT_CONTENT)

    def upgrade_format_file(self) -> None:
        """Mark the sweep as being in the present format.

        The store's own version stays, so that an older release can still run its other sweeps.
        """
        self.files.write(f"{self.name}/{FORMAT_FILE}", FORMAT_CONTENT)

    def reader(self) -> LedgerReader:
        """Check the format, and return a new reader of the ledger."""
        self.check_format()
        return LedgerReader(self.ledger)

    def history(self) -> History:
        """Return the history, for a caller that only reads. A trial that a dead driver left running shows as paused."""
        history = self.reader().read()
        if history.counts["running"] and not self.holder():
            for record in history.abandoned():
                history.apply(record)
        return history

    def holder(self) -> claim.Holder | None:
        """Return the claim of the driver that seems to be running the sweep, or None."""
        return claim.current_holder(self.files, self.claims)

    def is_sweep(self) -> bool:
        """Tell whether the folder holds ledger files or a claim that a driver wrote.

        Subfolders named `ledger` or `claims` are not enough, since any folder may have those.
        """
        return bool(self.ledger.listing()) or claim.was_ever_held(self.files, self.claims)

    def size(self, folders: Sequence[str] = ()) -> int:
        """Return the bytes in these folders of the store, or else in the sweep. Hard links to one file count once."""
        size_by_file: dict[int | tuple[str, str], int] = {}
        for folder in folders or [self.name]:
            for name, size in self.files.list(folder).items():
                with contextlib.suppress(FileNotFoundError):
                    path = self.files.local(f"{folder}/{name}")
                    identity = path.stat().st_ino if path else (folder, name)
                    size_by_file[identity] = size
        return sum(size_by_file.values())

    def trial_folder(self, trial: str, *parts: str) -> str:
        """Return the name in the store of a trial's folder, or of something beneath that."""
        return "/".join((self.name, "trials", trial, *parts))

    def attempt_folder(self, trial: str, evaluation: str | None = None) -> str:
        """Return the name in the store of the folder with the logs and outputs of a trial, or of its evaluation."""
        return self.trial_folder(trial, "evaluations", evaluation) if evaluation else self.trial_folder(trial)

    def checkpoint(self, trial: str, name: str) -> str:
        """Return the name in the store of a checkpoint's folder."""
        return self.trial_folder(trial, "checkpoints", name)

    def checkpoint_damage(self, checkpoint: Checkpoint) -> str | None:
        """Return what a checkpoint's folder lacks of the files that its record counts, or None if it is whole."""
        folder = self.checkpoint(checkpoint.id, checkpoint.name)
        address = self.files.address(folder)
        sizes = self.files.list(folder)
        stored_bytes = sum(sizes.values())
        if len(sizes) < checkpoint.files:
            return f"{address} has lost {checkpoint.files - len(sizes)} of its {checkpoint.files} files"
        if stored_bytes < checkpoint.size:
            return f"{address} has {stored_bytes:,} of its {checkpoint.size:,} bytes"
        if sizes or checkpoint.files == NO_FILES:
            return None
        # Format 1 does not count the files, so an empty folder may be all that was saved.
        local_folder = self.files.local(folder)
        if local_folder and local_folder.is_dir():
            return None
        return f"{address} is missing"

    def log_files(self, trial: str, rank: int = 0, evaluation: str | None = None) -> dict[str, int]:
        """Return the size of each log file of one rank, by its name in the store, oldest first."""
        folder = f"{self.attempt_folder(trial, evaluation)}/logs"
        sizes = self.files.list(folder)
        names = [name for name in sizes if name.startswith(f"rank-{rank}.")]
        names.sort(key=lambda name: (len(name), name))  # so that attempt 10 follows attempt 9
        return {f"{folder}/{name}": sizes[name] for name in names}

    def output(self, trial: str) -> str:
        """Return what rank 0 of the trial has printed, or nothing if that is over MAX_OUTPUT_BYTES."""
        sizes = self.log_files(trial)
        if sum(sizes.values()) > MAX_OUTPUT_BYTES:
            return ""
        return b"".join(self.files.read(name) or b"" for name in sizes).decode(errors="replace")

    def tracked(self, tracker: str = "mlflow") -> dict[str, Any]:
        """Return the sweep's saved notes on a tracker, such as its address and run ids, or {} if none can be read."""
        try:
            return dict(json.loads(self.files.read(f"{self.name}/{tracker}.json") or "{}"))
        except (ValueError, TypeError, StoreDown):
            return {}

    def create_empty_archive(self) -> "SweepStore":
        """Create an empty sweep beside this one, under this one's name with the date and time."""
        dated_name = f"{self.name}.{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in range(MAX_ARCHIVES_PER_SECOND):
            name = f"{dated_name}-{attempt}" if attempt else dated_name
            if self.files.create(f"{name}/{FORMAT_FILE}", FORMAT_CONTENT):
                return SweepStore(self.location, name)
        raise StoreError(f"Found no free name beside {self.address}.")

    def archive(self) -> "SweepStore":
        """Move all results to a new sweep with a dated name, and return that. The caller must hold the claim."""
        archive = self.create_empty_archive()
        self.files.delete(self.ledger.head)  # left behind, the head would make the moved ledger look lost
        for folder in (*RESULT_FOLDERS, *TRACKERS):
            self.files.rename(f"{self.name}/{folder}", f"{archive.name}/{folder}")
        for name in TRACKER_FILES:
            content = self.files.read(f"{self.name}/{name}")
            if content:
                self.files.write(f"{archive.name}/{name}", content)
                self.files.delete(f"{self.name}/{name}")
        return archive


def _require_known_format(content: bytes, address: str) -> None:
    """Raise SpecError unless a format file names a version that this release can read."""
    try:
        version = json.loads(content)["version"]
        is_newer = version > FORMAT
    except (ValueError, KeyError, TypeError):
        raise SpecError(f"{address} is not a store's format file.") from None
    if is_newer:
        raise SpecError(
            f"{address} has format version {version}, which is newer than this "
            f"release's {FORMAT}. Nothing was touched. Upgrade sweep-orchestrator to open it."
        )


def sweeps_in(location: str, files: Files | None = None) -> list[SweepStore]:
    """Return all sweeps of a store, in the order of their names. `files` is that store, if it is open already."""
    files = files or open_files(location)
    names = sorted(files.folders(""))
    candidates = (SweepStore(location, name, files=files) for name in names if not name.startswith("."))
    return [store for store in candidates if store.is_sweep()]


def checkpoint_name(step: int, attempt: int, count: int, refreshes: int) -> str:
    """Return the name of a checkpoint. `count` tells apart the saves of one attempt.

    A trial that begins anew counts its attempts from 1 again. So the name also says how often that has happened, and a
    path that the user has noted never comes to mean other weights.
    """
    suffix = f"-rerun{refreshes}" if refreshes else ""
    return f"step-{step}.{attempt}.{count}{suffix}"


def refreshes_of(checkpoint: str) -> int:
    """Return how often a checkpoint's name says that its trial had begun anew, or 0 if the name does not say."""
    match = re.search(r"-rerun(\d+)", checkpoint)
    return int(match[1]) if match else 0


def attempt_of(checkpoint: str) -> int:
    """Return the attempt that a checkpoint's name says has saved it, or 0 if the name does not say."""
    match = re.search(r"step-\d+\.(\d+)\.", checkpoint)
    return int(match[1]) if match else 0


def unshared_store(location: str, nodes: str) -> str:
    """Return the error message for a store in a folder that these nodes cannot see."""
    return (
        f"The store {location} is a folder that cannot be seen from {nodes}. "
        "Use store=s3://BUCKET/PREFIX, or a folder that every node mounts."
    )
