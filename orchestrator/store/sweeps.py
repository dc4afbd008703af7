"""Where each part of a sweep lies in a store."""

import json
import os
import re
import time
from typing import Any

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.core.history import History
from orchestrator.store import claim
from orchestrator.store.files import open_files
from orchestrator.store.ledger import LedgerReader

FORMAT = 1
LONGEST_OUTPUT = 20 * 2**20
OLD_BOOKMARK = ".unreported.json"  # in a script's checkpoint from an earlier release


class SweepStore:
    """Opening one writes nothing."""

    def __init__(self, location: str, name: str, threads: int | None = None) -> None:
        self.location, self.name = location, name
        self.files = open_files(location, threads)
        self.claims, self.ledger = f"{name}/claims", f"{name}/ledger"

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

    def reader(self) -> LedgerReader:
        self.check_format()
        return LedgerReader(self.files, self.ledger)

    def history(self) -> History:
        """For those who only look. A trial that a dead driver left running is shown as paused."""
        history = History()
        for record in self.reader().read():
            history.apply(record)
        if history.counts["running"] and not self.holder():
            for record in history.abandoned():
                history.apply(record)
        return history

    def holder(self) -> dict[str, Any] | None:
        return claim.holder(self.files, self.claims)

    def trial_folder(self, trial: str, *parts: str) -> str:
        return "/".join((self.name, "trials", trial, *parts))

    def checkpoint(self, trial: str, name: str) -> str:
        return self.trial_folder(trial, "checkpoints", name)

    def output(self, trial: str) -> str:
        """What rank 0 of the trial has printed. Empty if that is very much."""
        sizes = {x: size for x, size in self.files.list(self.trial_folder(trial, "logs")).items() if x[:7] == "rank-0."}
        names = sorted(sizes, key=lambda x: (len(x), x)) if sum(sizes.values()) <= LONGEST_OUTPUT else []
        return b"".join(self.files.read(self.trial_folder(trial, "logs", x)) or b"" for x in names).decode(
            errors="replace"
        )

    def request(self, epoch: int, trial: str | None) -> None:
        """Ask the driver of this claim to pause the sweep, or to cancel one trial."""
        self.files.write(f"{self.name}/requests/{epoch}/{trial or 'stop'}", b"")

    def requests(self, epoch: int) -> list[str]:
        return list(self.files.list(f"{self.name}/requests/{epoch}"))

    def tracked(self) -> dict[str, Any]:
        """The MLflow server and the run ids that the tracker last wrote."""
        try:
            return dict(json.loads(self.files.read(f"{self.name}/mlflow.json") or "{}"))
        except ValueError:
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
        for part in ("ledger", "trials", "logs"):
            self.files.rename(f"{self.name}/{part}", f"{target.name}/{part}")
        if data := self.files.read(f"{self.name}/mlflow.json"):
            self.files.write(f"{target.name}/mlflow.json", data)
            self.files.delete(f"{self.name}/mlflow.json")
        if (last := claim.latest(self.files, self.claims)[0]) > 0:  # later claims there must outrank its ledger
            self.files.write(f"{target.claims}/{last:06d}.json", b'{"released": true}')
        return target


def checkpoint_name(step: int, attempt: int, count: int) -> str:
    return f"step-{step}.{attempt}.{count}"


def attempt_of(checkpoint: str) -> int:
    return int(found[1]) if (found := re.search(r"step-\d+\.(\d+)\.", checkpoint)) else 0


def unshared_store(location: str, nodes: str) -> str:
    return (
        f"The store {location} is a folder that cannot be seen from {nodes}. "
        "Use store=s3://BUCKET/PREFIX, or a folder that every node mounts."
    )
