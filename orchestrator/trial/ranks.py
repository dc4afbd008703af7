"""How the workers of one trial agree, on a channel of their own that the trial's collectives cannot disturb."""

import json
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from orchestrator.core.errors import TrialError

REPORT, HEARTBEAT, ANSWER, SAVED, END, FAILED = range(6)
CALLS = {REPORT: "called report", HEARTBEAT: "called heartbeat", END: "has returned", FAILED: "has failed"}
WIDTH = 3
DEADLOCK_AFTER = 15.0


class OutOfStep(TrialError):
    """The ranks no longer make the same calls, so their group cannot be used again."""


class Ranks:
    """`store` is a torch.distributed store that all of them share. One rank alone needs none."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, local_rank: int | None = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self.local_rank = rank if local_rank is None else local_rank  # its place among those on its node
        self.ending: list[list[int]] | None = None  # set once a round has seen any rank end
        self._shares = 0
        if size > 1:
            import torch.distributed as dist

            self._group = dist.ProcessGroupGloo(dist.PrefixStore("control", store), rank, size, timedelta(days=30))

    def collectives(self) -> int:
        """How many collective calls this rank has begun in the default process group."""
        import torch.distributed as dist

        try:
            return int(dist.group.WORLD._get_sequence_number_for_group()) if dist.is_initialized() else 0
        except (RuntimeError, AttributeError):
            return 0

    def publish_position(self) -> None:
        """Called from a side thread, so that a rank which is stuck can still be seen."""
        if self.size > 1:
            self.store.set(f"position/{self.rank}", str(self.collectives()))

    def gather(self, kind: int, values: Sequence[int] = (), patience: float | None = None) -> list[list[int]]:
        """Each rank's kind of call and its values."""
        row = [kind, *values, *[0] * (WIDTH - len(values))]
        if self.size == 1:
            return [row]
        import torch

        rows = [torch.empty(1 + WIDTH, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        work = self._group.allgather([rows], [torch.tensor(row, dtype=torch.int64, device="cpu")])
        started = checked = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - started
            time.sleep(min(waited / 10, 0.02))
            if patience is not None and waited > patience:
                raise OutOfStep("The other ranks did not end with this one.")
            if time.monotonic() - checked > DEADLOCK_AFTER:
                checked = time.monotonic()
                self._check_deadlock(kind, work)
        work.wait()
        found = [item.tolist() for item in rows]
        if any(item[0] >= END for item in found):
            self.ending = found
        return found

    def _check_deadlock(self, kind: int, work: Any) -> None:
        import torch.distributed as dist

        if not dist.is_initialized():  # destroyed by the trial, so there is no count to compare
            return
        own = self.collectives()
        for rank in range(self.size):
            key = f"position/{rank}"
            if self.store.check([key]) and int(self.store.get(key)) > own and not work.is_completed():
                raise OutOfStep(
                    f"Rank {self.rank} {CALLS.get(kind, 'is saving')}, while rank {rank} waits in a collective call. "
                    "Every rank must make the same collective calls, and call report and heartbeat alike."
                )

    def agree(self, kind: int, values: Sequence[int] = ()) -> list[list[int]]:
        """Each rank's values, once all have made the same call."""
        rows = self.ending or self.gather(kind, values)
        if any(row[0] != kind for row in rows):
            raise OutOfStep(disagreement(rows))
        return [row[1:] for row in rows]

    def share(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        if self.size == 1:
            return [value]
        self._shares += 1
        self.store.set(f"share/{self._shares % 2}/{self.rank}", json.dumps(value))
        self.agree(SAVED)
        return [json.loads(self.store.get(f"share/{self._shares % 2}/{rank}")) for rank in range(self.size)]


def disagreement(rows: list[list[int]]) -> str:
    first = {row[0]: rank for rank, row in reversed(list(enumerate(rows)))}
    calls = ", while ".join(f"rank {rank} {CALLS.get(kind, 'is saving')}" for kind, rank in sorted(first.items()))
    return f"The ranks disagree: {calls}. Every rank must call report, and heartbeat, the same number of times."
