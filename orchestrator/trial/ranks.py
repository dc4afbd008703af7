"""Lets the workers of one trial agree, on a channel of their own that the trial's collective calls cannot disturb.

They do so in rounds. In each, every rank sends a row of integers: the kind of call that it is in, and a few values.
"""

import json
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from orchestrator.core.errors import TrialError

if TYPE_CHECKING:
    from torch.distributed import Store, Work

# The kinds of call. With the last two, a rank has left the trial.
REPORT, HEARTBEAT, ANSWER, SHARE, END, FAILED = range(6)
_CALL_DESCRIPTIONS = {REPORT: "called report", HEARTBEAT: "called heartbeat", END: "has returned", FAILED: "has failed"}

VALUES_PER_ROW = 3
DEADLOCK_CHECK_EVERY = 15.0  # seconds
LONGEST_POLL_INTERVAL = 0.02  # seconds


class OutOfStep(TrialError):
    """The ranks no longer make the same calls, so their group cannot be used again."""


class Ranks:
    """One worker's view of its group.

    Attributes:
        store: A torch.distributed store that all ranks share. A single rank needs none.
        local_rank: This rank's place among those on its node.
        ending: The rows of the round in which some rank left the trial, once there has been one.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, store: "Store | None" = None, local_rank: int | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.store: Store = store
        self.local_rank = rank if local_rank is None else local_rank
        self.ending: list[list[int]] | None = None
        self._share_count = 0
        if size > 1:
            import torch.distributed as dist

            self._group = dist.ProcessGroupGloo(dist.PrefixStore("control", store), rank, size, timedelta(days=30))

    def agree(self, kind: int, values: Sequence[int] = ()) -> list[list[int]]:
        """Wait for all ranks, and return each one's values. Raises OutOfStep unless all are in this kind of call.

        The result has one list for each rank, padded with zeros to VALUES_PER_ROW. Once a rank has left the trial, no
        new round is held, and the round in which it left is used instead.
        """
        rows = self.ending or self.gather(kind, values)
        if any(row[0] != kind for row in rows):
            raise OutOfStep(disagreement(rows))
        return [row[1:] for row in rows]

    def share(self, value: Any) -> list[Any]:
        """Exchange any JSON value between all ranks, and return each rank's."""
        if self.size == 1:
            return [value]
        self._share_count += 1
        # Two sets of keys take turns, so that a fast rank cannot overwrite a value that a slow one has yet to read.
        prefix = f"share/{self._share_count % 2}"
        self.store.set(f"{prefix}/{self.rank}", json.dumps(value))
        self.agree(SHARE)
        return [json.loads(self.store.get(f"{prefix}/{rank}")) for rank in range(self.size)]

    def gather(self, kind: int, values: Sequence[int] = (), patience: float | None = None) -> list[list[int]]:
        """Wait for all ranks, and return each one's row.

        A row is the kind of call followed by the values. Unlike `agree`, this accepts rows of different kinds. If one
        says that its rank has left the trial, the rows are kept in `ending`. Raises OutOfStep after `patience` seconds,
        if that is given.
        """
        padding = [0] * (VALUES_PER_ROW - len(values))
        own_row = [kind, *values, *padding]
        if self.size == 1:
            return [own_row]
        import torch

        tensors = [torch.empty(1 + VALUES_PER_ROW, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        work = self._group.allgather([tensors], [torch.tensor(own_row, dtype=torch.int64, device="cpu")])
        self._wait(work, kind, patience)
        rows = [tensor.tolist() for tensor in tensors]
        if any(row[0] in (END, FAILED) for row in rows):
            self.ending = rows
        return rows

    def _wait(self, work: "Work", kind: int, patience: float | None) -> None:
        """Poll until the round is complete, quickly at first, and look for a deadlock from time to time."""
        started = time.monotonic()
        last_checked = started
        while not work.is_completed():
            waited = time.monotonic() - started
            time.sleep(min(waited / 10, LONGEST_POLL_INTERVAL))
            if patience is not None and waited > patience:
                raise OutOfStep("The other ranks did not end with this one.")
            if time.monotonic() - last_checked > DEADLOCK_CHECK_EVERY:
                last_checked = time.monotonic()
                self._check_deadlock(kind, work)
        work.wait()

    def _check_deadlock(self, kind: int, work: "Work") -> None:
        """Raise OutOfStep if another rank waits in a collective call that this rank has not begun, and never will."""
        import torch.distributed as dist

        if not dist.is_initialized():  # the trial has destroyed its process group, so there is no count to compare
            return
        own_count = self.collectives()
        for rank in range(self.size):
            key = f"position/{rank}"
            is_ahead = self.store.check([key]) and int(self.store.get(key)) > own_count
            if is_ahead and not work.is_completed():
                raise OutOfStep(
                    f"Rank {self.rank} {_describe_call(kind)}, while rank {rank} waits in a collective call. "
                    "Every rank must make the same collective calls, and call report and heartbeat alike."
                )

    def collectives(self) -> int:
        """Return how many collective calls this rank has begun in the default process group."""
        import torch.distributed as dist

        try:
            return int(dist.group.WORLD._get_sequence_number_for_group()) if dist.is_initialized() else 0
        except (RuntimeError, AttributeError):
            return 0

    def publish_position(self) -> None:
        """Show the others this rank's count of collective calls. A side thread calls this, so a stuck rank is seen."""
        if self.size > 1:
            self.store.set(f"position/{self.rank}", str(self.collectives()))


def disagreement(rows: list[list[int]]) -> str:
    """Return the error for a round whose ranks were in different calls.

    It names the first rank in each kind of call.
    """
    first_rank_by_kind: dict[int, int] = {}
    for rank, row in enumerate(rows):
        first_rank_by_kind.setdefault(row[0], rank)
    calls = [f"rank {rank} {_describe_call(kind)}" for kind, rank in sorted(first_rank_by_kind.items())]
    return (
        f"The ranks disagree: {', while '.join(calls)}. "
        "Every rank must call report, and heartbeat, the same number of times."
    )


def _describe_call(kind: int) -> str:
    return _CALL_DESCRIPTIONS.get(kind, "is saving")
