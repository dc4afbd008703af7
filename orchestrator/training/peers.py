"""Makes small collective calls between a trial's workers. They run on the CPU, so they never wait for a device."""

from typing import Any

import torch
import torch.distributed as dist

from orchestrator.trial.trial import Trial


class Peers:
    """All workers of a trial, joined in a Gloo group. Each `purpose` has its own group, which later trials reuse.

    Every rank must make the same calls in the same order. A trial with one worker has no group.
    """

    def __init__(self, trial: Trial, purpose: str) -> None:
        self.rank = trial.rank
        self.size = trial.world_size
        self.group: dist.ProcessGroup | None = None
        if self.size > 1:
            self.group = trial.cached(("gloo", purpose), lambda: dist.new_group(backend="gloo"))

    def total(self, *values: int) -> list[int]:
        """Return the sum of each of these values over all ranks."""
        if self.group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, group=self.group)
        return list(tensor.tolist())

    def gather(self, value: object) -> list[Any]:
        """Return every rank's value, in order of rank. The values are pickled, and need not be of one type."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values
