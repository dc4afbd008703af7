"""Lets one driver at a time hold a sweep.

Claims are files with rising numbers, called epochs. Whoever creates the next one holds the sweep, and rewrites it at
intervals as a heartbeat.
"""

import contextlib
import json
import logging
import os
import re
import socket
import threading
import time
from typing import TypedDict, cast

import psutil

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.store.backends.protocol import Files

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 2.0
HEARTBEAT_TIMEOUT = 12.0  # a claim that stays unchanged for so many seconds has lost its driver
TIMEOUTS_BY_CLOCK = 5  # a heartbeat's own time must be so many timeouts old, since two machines' clocks may differ
POLL_INTERVAL = 0.2


class ClaimLost(StoreError):
    """Another driver has taken the sweep over."""


class Holder(TypedDict, total=False):
    """The content of a claim's file. A damaged file has none of the keys."""

    host: str
    space: str  # tells apart containers with the same host name, in which a process id means different processes
    pid: int
    slurm_job: str  # the id of the Slurm job that the process belongs to, or ""
    since: float
    beat: float  # the time of the latest heartbeat
    released: bool
    epoch: int  # it is not stored, and `current_holder` adds it


def current_holder(files: Files, folder: str) -> Holder | None:
    """Return the latest claim, with its `epoch`, or None if its driver has ended or has long been silent.

    This compares the last heartbeat with this machine's clock, and does not wait for the next one.
    """
    epoch, holder = _latest_claim(files, folder)
    if _is_known_to_be_gone(holder):
        return None
    if time.time() - holder.get("beat", 0) > TIMEOUTS_BY_CLOCK * HEARTBEAT_TIMEOUT:
        return None
    return {**holder, "epoch": epoch}


def was_ever_held(files: Files, folder: str) -> bool:
    """Tell whether the folder's latest claim is one that a driver wrote."""
    _, holder = _latest_claim(files, folder)
    return holder.keys() >= {"host", "pid", "beat"}


def last_slurm_job(files: Files, folder: str) -> str:
    """Return the id of the Slurm job that has held the folder's latest claim, or an empty text if none has."""
    _, holder = _latest_claim(files, folder)
    return holder.get("slurm_job", "")


class Claim:
    """This process's hold on a sweep, or on an entry of the cache. A thread renews it until it is released."""

    def __init__(self, files: Files, folder: str, quiet: bool = False, after: int = 0) -> None:
        """Take the claim, or raise a SpecError that names its live holder.

        If the last holder may still be alive, this first waits up to HEARTBEAT_TIMEOUT for its next heartbeat.

        Args:
            quiet: Whether to wait for a silent holder without a warning.
            after: An epoch that the new one must exceed.
        """
        self.files = files
        self.folder = folder
        self._content: Holder = {**_this_process(), "since": time.time(), "beat": time.time()}
        self.epoch = self._acquire(quiet, after)
        self.renewed = time.monotonic()  # when the store last took a heartbeat
        self._lost = False
        self._stop_heartbeat = threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, name="claim", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> bool:
        """Whether a check has found that another driver has taken over. This does not ask the store."""
        return self._lost

    def check(self) -> None:
        """Raise ClaimLost if another driver has created the next claim."""
        if not self._lost and self.files.read(_file_name(self.folder, self.epoch + 1)) is not None:
            self._lost = True
        if self._lost:
            raise ClaimLost("Another driver has taken this sweep over, so this one stops.")

    def release(self) -> None:
        """Stop the heartbeat, and mark the claim as released, so that the next driver need not wait."""
        self._stop_heartbeat.set()
        self._thread.join(HEARTBEAT_TIMEOUT)
        if self._thread.is_alive():  # the store is down, and the claim will lapse
            return
        with contextlib.suppress(StoreError):
            self._rewrite({"released": True})

    def _acquire(self, quiet: bool, after: int) -> int:
        """Create the next claim's file once the latest holder is gone, and return its epoch."""
        while True:
            latest_epoch, holder = _latest_claim(self.files, self.folder)
            if not _is_known_to_be_gone(holder):
                self._wait_until_silent(latest_epoch, holder, quiet)
            epoch = max(latest_epoch, after) + 1
            if self.files.create(_file_name(self.folder, epoch), json.dumps(self._content).encode()):
                return epoch
            # Another process has created that file first, so look at the new holder.

    def _wait_until_silent(self, epoch: int, holder: Holder, quiet: bool) -> None:
        """Return once another's claim has ended or timed out, and raise SpecError at its next heartbeat.

        This watches the file for a change, so that no two clocks need to agree.
        """
        since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(holder.get("since", 0)))
        who = f"process {holder.get('pid')} on {holder.get('host')}, since {since}"
        if not quiet:
            log.warning(f"The sweep was held by {who}. Waiting up to {HEARTBEAT_TIMEOUT:.0f} s for a sign of life.")
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)
            holder_now = _read_claim(self.files, self.folder, epoch)
            if _is_known_to_be_gone(holder_now):
                return
            if holder_now != holder:
                raise SpecError(f"This sweep is held by {who}. Wait for it, or pause it with `sweep stop`.")

    def _send_heartbeats(self) -> None:
        while not self._stop_heartbeat.wait(HEARTBEAT_INTERVAL):
            with contextlib.suppress(StoreError):  # the ledger's own writes report a store that is down
                self._rewrite({"beat": time.time()})
                self.renewed = time.monotonic()

    def _rewrite(self, changes: Holder) -> None:
        """Write this claim's file again with some keys changed. Raise ClaimLost if another driver has taken over."""
        self.check()
        self.files.write(_file_name(self.folder, self.epoch), json.dumps({**self._content, **changes}).encode())


def _this_process() -> Holder:
    """Return the keys of a claim that identify this process."""
    space = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        space = boot_id.read().strip() + os.readlink("/proc/self/ns/pid")
    slurm_job = os.environ.get("SLURM_JOB_ID", "")
    return {"host": socket.gethostname(), "space": space, "pid": os.getpid(), "slurm_job": slurm_job}


def _is_known_to_be_gone(holder: Holder) -> bool:
    """Tell whether a claim was released, or belongs to a process on this machine that has ended.

    False does not mean that the holder is alive, since a process on another machine cannot be looked up.
    """
    if holder.get("released"):
        return True
    here = _this_process()
    if holder.get("host") != here["host"] or holder.get("space") != here["space"]:
        return False
    try:
        return bool(psutil.Process(holder.get("pid")).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _file_name(folder: str, epoch: int) -> str:
    return f"{folder}/{epoch:06d}.json"


def _latest_claim(files: Files, folder: str) -> tuple[int, Holder]:
    """Return the highest epoch with its claim. A folder without claims gives epoch 0, as if that were released."""
    epochs = [int(name.removesuffix(".json")) for name in files.list(folder) if re.fullmatch(r"\d{6,}\.json", name)]
    epoch = max(epochs, default=0)
    if not epoch:
        return 0, {"released": True}
    return epoch, _read_claim(files, folder, epoch)


def _read_claim(files: Files, folder: str, epoch: int) -> Holder:
    """Return a claim's content. A damaged one is empty, and so counts as that of a silent driver on another machine."""
    try:
        content = json.loads(files.read(_file_name(folder, epoch)) or "{}")
    except ValueError:
        return {}
    return cast(Holder, content) if isinstance(content, dict) else {}
