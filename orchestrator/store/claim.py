"""One driver for each sweep. Claims are numbered, and whoever creates the next number holds the sweep."""

import contextlib
import json
import logging
import os
import re
import socket
import threading
import time
from typing import Any

import psutil

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.store.backends.files import Files

log = logging.getLogger(__name__)
BEAT = 2.0
PATIENCE = 12.0  # a claim that stays unchanged this long has lost its driver


class ClaimLost(StoreError):
    pass


def _identity() -> dict[str, Any]:
    """`space` tells containers with the same host name apart, since their process ids mean other things."""
    space = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        space = boot.read().strip() + os.readlink("/proc/self/ns/pid")
    return {"host": socket.gethostname(), "space": space, "pid": os.getpid()}


def _gone(holder: dict[str, Any]) -> bool:
    if holder.get("released"):
        return True
    here = _identity()
    if (holder.get("host"), holder.get("space")) != (here["host"], here["space"]):
        return False
    try:
        return bool(psutil.Process(holder.get("pid")).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _name(folder: str, epoch: int) -> str:
    return f"{folder}/{epoch:06d}.json"


def latest(files: Files, folder: str) -> tuple[int, dict[str, Any]]:
    epoch = max((int(name[:-5]) for name in files.list(folder) if re.fullmatch(r"\d{6,}\.json", name)), default=0)
    return epoch, _read(files, folder, epoch) if epoch else {"released": True}


def exists(files: Files, folder: str) -> bool:
    """Whether a driver has ever held it."""
    return latest(files, folder)[1].keys() >= {"host", "pid", "beat"}


def _read(files: Files, folder: str, epoch: int) -> dict[str, Any]:
    """A damaged claim is like that of a stranger who has gone silent."""
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(files.read(_name(folder, epoch)) or "{}"), dict):
            return found
    return {}


def holder(files: Files, folder: str) -> dict[str, Any] | None:
    """Who seems to hold it, with its `epoch`, judged by the clock and without waiting."""
    epoch, claim = latest(files, folder)
    return None if _gone(claim) or time.time() - claim.get("beat", 0) > 5 * PATIENCE else {**claim, "epoch": epoch}


class Claim:
    def __init__(self, files: Files, folder: str, quiet: bool = False, after: int = 0) -> None:
        """Take the claim, or raise a SpecError that names its live holder. Its epoch is higher than `after`."""
        self.files, self.folder = files, folder
        self._content = {**_identity(), "since": time.time(), "beat": time.time()}
        while True:
            epoch, other = latest(files, folder)
            if not _gone(other):
                self._outwait(epoch, other, quiet)
            self.epoch = max(epoch, after) + 1
            if files.create(_name(folder, self.epoch), json.dumps(self._content).encode()):
                break
        self._lost, self.renewed = False, time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="claim", daemon=True)
        self._thread.start()

    def _outwait(self, epoch: int, other: dict[str, Any], quiet: bool) -> None:
        """Watches for a change, so that no two clocks need to agree."""
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(other.get("since", 0)))
        who = f"process {other.get('pid')} on {other.get('host')}, since {since}"
        if not quiet:
            log.warning(f"The sweep was held by {who}. Waiting up to {PATIENCE:.0f} s for a sign of life.")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.2)
            now = _read(self.files, self.folder, epoch)
            if _gone(now):
                return
            if now != other:
                raise SpecError(f"This sweep is held by {who}. Wait for it, or pause it with `sweep stop`.")

    def _beat(self) -> None:
        while not self._over.wait(BEAT):
            with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
                self._write(beat=time.time())
                self.renewed = time.monotonic()

    def _write(self, **changes: object) -> None:
        self.check()
        self.files.write(_name(self.folder, self.epoch), json.dumps({**self._content, **changes}).encode())

    def check(self) -> None:
        self._lost = self._lost or self.files.read(_name(self.folder, self.epoch + 1)) is not None
        if self._lost:
            raise ClaimLost("Another driver has taken this sweep over, so this one stops.")

    @property
    def lost(self) -> bool:
        return self._lost

    def release(self) -> None:
        self._over.set()
        self._thread.join(PATIENCE)
        with contextlib.suppress(StoreError):
            if not self._thread.is_alive():  # else the store is down, and the claim lapses
                self._write(released=True)
