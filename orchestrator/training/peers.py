"""Small collective calls between a trial's workers, on the CPU, so that they never wait for a device."""

from typing import Any

import torch
import torch.distributed as dist

from orchestrator.trial.trial import Trial


class Peers:
    def __init__(self, trial: Trial, purpose: str) -> None:
        """Each purpose has a Gloo group of its own, which a warm worker keeps."""
        self.rank, self.size = trial.rank, trial.world_size
        self.group = trial.cached(("gloo", purpose), lambda: dist.new_group(backend="gloo")) if self.size > 1 else None

    def total(self, *values: int) -> list[int]:
        if self.group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, group=self.group)
        return list(tensor.tolist())

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values
