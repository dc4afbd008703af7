"""Which examples each step, worker and pass gets. The order depends on the seed and the epoch alone."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.training.config import Train
from orchestrator.training.task import Batch, Task, real_tokens


@dataclass
class StepData:
    batches: list[Batch]
    real: int  # the first this many count. The rest only keep this worker's collective calls in line with the others'
    examples: int  # in the global batch
    count: int  # this worker's labels
    tokens: int
    step: int


def split(items: Sequence[int], parts: int) -> list[list[int]]:
    """As evenly as can be, with the longer parts first."""
    return [part.tolist() for part in numpy.array_split(numpy.asarray(items, dtype=numpy.int64), parts)]


def steps_per_epoch(examples: int, options: Train) -> int:
    steps = examples / options.batch_size
    return max(math.floor(steps) if options.drop_last else math.ceil(steps), 1)


class Steps(Dataset):
    """Item s is this worker's data for step s."""

    def __init__(self, task: Task, options: Train, seed: int, rank: int, workers: int) -> None:
        self.task, self.options, self.seed, self.rank, self.workers = task, options, seed, rank, workers
        self.per_epoch = steps_per_epoch(len(task.examples), options)
        self._order = functools.lru_cache(maxsize=1)(self._permutation)

    def _permutation(self, epoch: int) -> Sequence[int]:
        count = len(self.task.examples)
        return numpy.random.default_rng([self.seed, epoch]).permutation(count) if self.options.shuffle else range(count)

    def whole(self, step: int) -> tuple[list[int], int]:
        """The global batch, and its epoch."""
        epoch, position = divmod(step - 1, self.per_epoch)
        size = self.options.batch_size
        return [int(index) for index in self._order(epoch)[position * size : (position + 1) * size]], epoch

    def __getitem__(self, step: int) -> StepData:
        whole, epoch = self.whole(step)
        passes = self._passes(whole, epoch)
        parts = [part for part in passes if part]
        batches = self.task.training_batches([*parts, *[whole[:1]] * (len(passes) - len(parts))], whole, epoch)
        real = batches[: len(parts)]
        tokens = sum(map(real_tokens, real))
        return StepData(batches, len(parts), len(whole), sum(map(self.task.count, real)), tokens, step)

    def _passes(self, whole: list[int], epoch: int) -> list[list[int]]:
        """This worker's. All workers have equally many, so some may be empty."""
        most = self.options.micro_batch_size or self.options.batch_size
        if layout := self.task.layout:
            groups = layout.passes(self.task.lengths(whole, epoch), self.workers, most)
            return [[whole[at] for at in group[self.rank :: self.workers]] for group in groups]
        shares = split(whole, self.workers)
        return split(shares[self.rank], math.ceil(len(shares[0]) / most))

    def stream(self, steps: range) -> Iterator[StepData]:
        if not self.options.loader_workers:
            return (self[step] for step in steps)
        options = {"num_workers": self.options.loader_workers, "multiprocessing_context": "fork"}
        # Its own generator, or starting it would draw from the random state that a resume has just restored.
        return iter(DataLoader(self, None, sampler=steps, collate_fn=_same, generator=torch.Generator(), **options))


def _same(data: StepData) -> StepData:
    return data


def to_device(batch: Batch, device: torch.device) -> Batch:
    """From pinned memory a GPU copies while the host goes on."""
    pin = device.type == "cuda"
    return {name: (x.pin_memory() if pin else x).to(device, non_blocking=pin) for name, x in batch.items()}
