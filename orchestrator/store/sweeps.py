"""Where each part of a sweep lies in a store."""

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
from orchestrator.store.backends.files import open_files
from orchestrator.store.ledger import Ledger
from orchestrator.store.ledger_reader import LedgerReader
from orchestrator.store.metrics import Metrics

FORMAT = 2
TRACKERS = ("mlflow", "wandb", "tensorboard")
LONGEST_OUTPUT = 20 * 2**20
OUTPUT_SNAPSHOT = ".trial"  # in a fork point: the trial's folder and artifacts as they were then
SCRIPT_CHECKPOINT, SCRIPT_SPARES = "checkpoint", "torch-saves"  # among a trial's outputs: where its script saves


class SweepStore:
    """Opening one writes nothing."""

    def __init__(self, location: str, name: str, threads: int | None = None, patience: float | None = None) -> None:
        self.location, self.name = location, name
        self.files = open_files(location, threads, patience)
        self.claims = f"{name}/claims"
        self.ledger, self.metrics = Ledger(self.files, name), Metrics(self.files, name)

    @classmethod
    def at(cls, address: str) -> "SweepStore":
        """From a sweep's own folder or s3:// address."""
        location, _, name = (address if "://" in address else os.path.abspath(address)).rstrip("/").rpartition("/")
        return cls(location or "/", name)

    @property
    def address(self) -> str:
        return self.files.address(self.name)

    def check_format(self, create: bool = False) -> None:
        """The store has a version, and so has each sweep, since a sweep's folder can be moved alone."""
        names = ("format.json", f"{self.name}/format.json")
        found = {name: self.files.read(name) for name in names}
        for name, data in found.items():
            try:
                newer = (version := json.loads(data)["version"] if data else FORMAT) > FORMAT
            except (ValueError, KeyError, TypeError):
                raise SpecError(f"{self.files.address(name)} is not a store's format file.") from None
            if newer:
                raise SpecError(
                    f"{self.files.address(name)} has format version {version}, which is newer than this "
                    f"release's {FORMAT}. Nothing was touched. Upgrade sweep-orchestrator to open it."
                )
        for name in names:
            if create and found[name] is None:
                self.files.create(name, json.dumps({"version": FORMAT}).encode())

    def raise_format(self) -> None:
        """Only the sweep's own version rises, so an earlier release can still run the store's other sweeps."""
        self.files.write(f"{self.name}/format.json", json.dumps({"version": FORMAT}).encode())

    def reader(self) -> LedgerReader:
        self.check_format()
        return LedgerReader(self.ledger)

    def history(self) -> History:
        """For those who only look. A trial that a dead driver left running is shown as paused."""
        history = self.reader().read()
        if history.counts["running"] and not self.holder():
            for record in history.abandoned():
                history.apply(record)
        return history

    def holder(self) -> dict[str, Any] | None:
        return claim.holder(self.files, self.claims)

    def is_sweep(self) -> bool:
        """Any folder may have parts that are named like a sweep's."""
        return bool(self.ledger.listing()) or claim.exists(self.files, self.claims)

    def size(self, folders: Sequence[str] = ()) -> int:
        """In bytes: of these folders in the store, or else of the sweep. Hard links to one file count once."""
        sizes: dict[object, int] = {}
        for folder in folders or [self.name]:
            for name, size in self.files.list(folder).items():
                with contextlib.suppress(FileNotFoundError):
                    path = self.files.local(f"{folder}/{name}")
                    sizes[path.stat().st_ino if path else (folder, name)] = size
        return sum(sizes.values())

    def trial_folder(self, trial: str, *parts: str) -> str:
        return "/".join((self.name, "trials", trial, *parts))

    def checkpoint(self, trial: str, name: str) -> str:
        return self.trial_folder(trial, "checkpoints", name)

    def lacks(self, saved: Checkpoint) -> str | None:
        """What is wrong with a checkpoint's files, if anything."""
        name = self.checkpoint(saved.id, saved.name)
        sizes, folder = self.files.list(name), self.files.address(name)
        if len(sizes) < saved.files:
            return f"{folder} has lost {saved.files - len(sizes)} of its {saved.files} files"
        if sum(sizes.values()) < saved.size:
            return f"{folder} has {sum(sizes.values()):,} of its {saved.size:,} bytes"
        in_place = self.files.local(name)
        return None if sizes or saved.files == NO_FILES or (in_place and in_place.is_dir()) else f"{folder} is missing"

    def log_files(self, trial: str, rank: int = 0) -> dict[str, int]:
        """Their sizes, by their names in the store, oldest first."""
        sizes = self.files.list(folder := self.trial_folder(trial, "logs"))
        own = sorted((x for x in sizes if x.startswith(f"rank-{rank}.")), key=lambda x: (len(x), x))
        return {f"{folder}/{name}": sizes[name] for name in own}

    def output(self, trial: str) -> str:
        """What rank 0 of the trial has printed. Empty if that is very much."""
        sizes = self.log_files(trial)
        names = sizes if sum(sizes.values()) <= LONGEST_OUTPUT else ()
        return b"".join(self.files.read(name) or b"" for name in names).decode(errors="replace")

    def tracked(self, tracker: str = "mlflow") -> dict[str, Any]:
        """The place and the run ids that were last written to this tracker."""
        try:
            return dict(json.loads(self.files.read(f"{self.name}/{tracker}.json") or "{}"))
        except (ValueError, TypeError, StoreDown):
            return {}

    def dated_sibling(self) -> "SweepStore":
        """A new, empty sweep beside this one."""
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for attempt in range(100):
            target = SweepStore(self.location, f"{self.name}.{stamp}" + f"-{attempt}" * bool(attempt))
            if self.files.create(f"{target.name}/format.json", json.dumps({"version": FORMAT}).encode()):
                return target
        raise StoreError(f"Found no free name beside {self.address}.")

    def set_aside(self) -> "SweepStore":
        """Move everything to a dated name beside this one. The caller holds the claim."""
        target = self.dated_sibling()
        # The ledger goes first: a reset that is cut short must not leave it naming checkpoints that have left.
        self.files.delete(self.ledger.head)
        for part in ("ledger", "metrics", "trials", "logs", *TRACKERS):
            self.files.rename(f"{self.name}/{part}", f"{target.name}/{part}")
        for name in (f"{tracker}.json" for tracker in TRACKERS):
            if data := self.files.read(f"{self.name}/{name}"):
                self.files.write(f"{target.name}/{name}", data)
                self.files.delete(f"{self.name}/{name}")
        return target


def sweeps_in(location: str) -> list[SweepStore]:
    stores = (SweepStore(location, name) for name in sorted(open_files(location).folders("")) if name[:1] != ".")
    return [store for store in stores if store.is_sweep()]


def checkpoint_name(step: int, attempt: int, count: int) -> str:
    return f"step-{step}.{attempt}.{count}"


def attempt_of(checkpoint: str) -> int:
    return int(found[1]) if (found := re.search(r"step-\d+\.(\d+)\.", checkpoint)) else 0


def unshared_store(location: str, nodes: str) -> str:
    return (
        f"The store {location} is a folder that cannot be seen from {nodes}. "
        "Use store=s3://BUCKET/PREFIX, or a folder that every node mounts."
    )
