"""Commits a ledger on one thread and deletes files on another, so that the driver's loop never waits for the store."""

import concurrent.futures
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.store.ledger_writer import LedgerWriter, Safety

log = logging.getLogger(__name__)

Deletion = Callable[[], None]
POLL_INTERVAL = 0.1
GRACE_SECONDS = 2.0  # that each thread is given to finish, even when the caller wants to give up


class _Commit(NamedTuple):
    """A commit that has been asked for."""

    safety: Safety
    deletions: list[Deletion]  # these may run once it has succeeded


class BackgroundWriter:
    """Runs a LedgerWriter's commits, and the deletions that have to wait for them.

    Attributes:
        error: What the latest commit raised, until the owner clears it or the store is back.
        failing_since: When the present run of failed commits began, by `time.monotonic`.
    """

    def __init__(self, writer: LedgerWriter, sweep_address: str) -> None:
        self.error: Exception | None = None
        self.failing_since: float | None = None
        self._writer = writer
        self._sweep_address = sweep_address
        self._write_thread = concurrent.futures.ThreadPoolExecutor(1, "ledger")
        self._delete_thread = concurrent.futures.ThreadPoolExecutor(1, "delete")
        self._next_deletions: list[Deletion] = []  # they go with the next commit
        self._waiting_commits: deque[_Commit] = deque()
        self._write_is_queued = False
        self._warn_once = functools.cache(log.warning)

    def commit(self, safety: Safety) -> None:
        """Ask for a commit, and return at once."""
        if self._next_deletions:  # no crash may bring back a ledger that names deleted files
            safety = Safety.MACHINE
        self._waiting_commits.append(_Commit(safety=safety, deletions=self._next_deletions))
        self._next_deletions = []
        if not self._write_is_queued:
            self._write_is_queued = True
            self._write_thread.submit(self._write)

    def delete_after_commit(self, deletion: Deletion) -> None:
        """Run a deletion once the next commit has succeeded."""
        self._next_deletions.append(deletion)

    def delete_soon(self, deletion: Deletion) -> None:
        """Run a deletion that needs no further commit."""
        self._delete_thread.submit(self._try_deletion, deletion)

    def wait_until_idle(self, give_up: Callable[[], bool]) -> bool:
        """Wait for all commits and deletions that were asked for. Return False if `give_up` ended the wait."""
        # Writes come first, since they queue deletions. Each thread works in order, so an empty task marks the end.
        for thread in (self._write_thread, self._delete_thread):
            end_of_queue = thread.submit(lambda: None)
            started = time.monotonic()
            while concurrent.futures.wait([end_of_queue], POLL_INTERVAL).not_done:
                if give_up() and time.monotonic() - started > GRACE_SECONDS:
                    return False
        return True

    def close(self) -> None:
        """Drop the commits and deletions that have not begun, and let both threads end without waiting for them."""
        self._waiting_commits.clear()
        self._write_thread.submit(self._writer.close)
        self._write_thread.shutdown(wait=False)
        self._delete_thread.shutdown(wait=False, cancel_futures=True)

    def _write(self) -> None:
        """Do all waiting commits as one, at the highest safety asked for, and then start their deletions.

        They are merged because a store that is slow to fail would otherwise delay the exit once for each. A failure is
        kept in `error` and not raised, and the commit waits to be tried again with the next one.
        """
        self._write_is_queued = False
        commits = [self._waiting_commits.popleft() for _ in range(len(self._waiting_commits))]
        if not commits:
            return
        deletions = [deletion for commit in commits for deletion in commit.deletions]
        started = time.monotonic()
        try:
            self._writer.commit(max(commit.safety for commit in commits))
        except Exception as error:
            log.debug("The store failed: %r", error)
            self.error = error
            if not self.failing_since:
                self.failing_since = started
            self._waiting_commits.append(_Commit(safety=Safety.MACHINE, deletions=deletions))
            return
        self.failing_since = None
        if isinstance(self.error, StoreDown):
            self.error = None
        for deletion in deletions:
            self.delete_soon(deletion)

    def _try_deletion(self, deletion: Deletion) -> None:
        """Run a deletion, and if the store is down, queue it to be tried again after the next commit.

        Any other StoreError only gives a warning, since a leftover file does no harm.
        """
        try:
            deletion()
        except StoreDown:
            self._waiting_commits.append(_Commit(safety=Safety.SOON, deletions=[deletion]))
        except StoreError as error:
            log.debug("A deletion failed: %s", error)
            self._warn_once(f"Files that are no longer needed pile up in {self._sweep_address}: {error.__cause__}")
