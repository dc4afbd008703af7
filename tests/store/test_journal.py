import contextlib
import threading

import pytest

from orchestrator.core.errors import StoreError
from orchestrator.store.journal import Journal
from orchestrator.store.ledger_writer import LedgerWriter, Safety
from orchestrator.store.sweeps import SweepStore


def test_commits_that_wait_behind_a_slow_write_share_the_next(tmp_path, monkeypatch):
    entered, released, writes = threading.Event(), threading.Event(), []

    def fail_slowly(_, safety):
        writes.append(safety)
        entered.set()
        released.wait()
        raise StoreError("timed out")

    monkeypatch.setattr(LedgerWriter, "commit", fail_slowly)
    with contextlib.closing(Journal(SweepStore(str(tmp_path), "s"))) as journal:
        journal.commit()
        entered.wait()
        for safety in (Safety.SOON, Safety.PROCESS, Safety.SOON) * 30:
            journal.commit(safety)
        with pytest.raises(StoreError, match="timed out"):
            journal.flush(give_up=released.set)  # first called once the flush waits too
    assert writes == [Safety.SOON, Safety.MACHINE]
