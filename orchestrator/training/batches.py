"""Decides which examples each step, worker and pass gets.

The order of the examples depends on the seed and the epoch alone. A pass is one forward and backward run over one
micro-batch. All workers must make equally many passes, so a worker that has run out of examples gets a filler: a
micro-batch of one example whose loss is weighted with zero.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from orchestrator.training.examples import Batch, real_tokens
from orchestrator.training.sections.train import Train
from orchestrator.training.task import Task


@dataclass
class StepData:
    """One worker's data for one step."""

    step: int
    batches: list[Batch]  # its micro-batches
    # The first so many batches are real. The rest are fillers, which keep the workers' collective calls matched.
    real_batches: int
    global_examples: int  # over all workers
    loss_terms: int  # the number of terms in the summed loss of this worker's real batches: see `Task.count`
    tokens: int  # in this worker's real batches, without padding


def split_evenly(items: Sequence[int], parts: int) -> list[list[int]]:
    """Split items into so many consecutive parts, as evenly as possible, with the longer parts first."""
    return [part.tolist() for part in numpy.array_split(numpy.asarray(items, dtype=numpy.int64), parts)]


def steps_per_epoch(examples: int, options: Train) -> int:
    """Return the number of steps in one pass over so many examples, which is at least 1."""
    batches = examples / options.batch_size
    steps = math.floor(batches) if options.drop_last else math.ceil(batches)
    return max(steps, 1)


class Steps(Dataset):
    """One worker's training data, indexed by the step, from 1."""

    def __init__(self, task: Task, options: Train, seed: int, rank: int, workers: int) -> None:
        self.task = task
        self.options = options
        self.seed = seed
        self.rank = rank
        self.workers = workers
        self.per_epoch = steps_per_epoch(len(task.examples), options)
        self._cached_order = functools.lru_cache(maxsize=1)(self._order)

    def _order(self, epoch: int) -> Sequence[int]:
        """Return the indices of all examples, in the order in which this epoch takes them."""
        count = len(self.task.examples)
        if not self.options.shuffle:
            return range(count)
        return numpy.random.default_rng([self.seed, epoch]).permutation(count)

    def global_batch(self, step: int) -> tuple[list[int], int]:
        """Return the indices of a step's examples over all workers, and the step's epoch, from 0."""
        epoch, steps_before = divmod(step - 1, self.per_epoch)
        start = steps_before * self.options.batch_size
        indices = self._cached_order(epoch)[start : start + self.options.batch_size]
        return [int(index) for index in indices], epoch

    def __getitem__(self, step: int) -> StepData:
        """Return this worker's data for a step. A pass that has no example for this worker gets a filler."""
        global_batch, epoch = self.global_batch(step)
        passes = self._passes(global_batch, epoch)
        real_passes = [indices for indices in passes if indices]
        filler_passes = [global_batch[:1]] * (len(passes) - len(real_passes))
        batches = self.task.training_batches(real_passes + filler_passes, global_batch, epoch)
        real_batches = batches[: len(real_passes)]
        return StepData(
            step=step,
            batches=batches,
            real_batches=len(real_batches),
            global_examples=len(global_batch),
            loss_terms=sum(self.task.count(batch) for batch in real_batches),
            tokens=sum(real_tokens(batch) for batch in real_batches),
        )

    def _passes(self, global_batch: list[int], epoch: int) -> list[list[int]]:
        """Return the indices in each of this worker's passes. All workers have equally many, so some may be empty."""
        max_examples = self.options.micro_batch_size or self.options.batch_size
        layout = self.task.layout
        if layout:
            groups = layout.passes(self.task.lengths(global_batch, epoch), self.workers, max_examples)
            return [[global_batch[position] for position in group[self.rank :: self.workers]] for group in groups]
        worker_shares = split_evenly(global_batch, self.workers)
        largest_share = len(worker_shares[0])
        return split_evenly(worker_shares[self.rank], math.ceil(largest_share / max_examples))

    def stream(self, steps: range) -> Iterator[StepData]:
        """Yield the data of these steps, loaded ahead in subprocesses if `train.loader_workers` is set."""
        if not self.options.loader_workers:
            return (self[step] for step in steps)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=self.options.loader_workers,
            multiprocessing_context="fork",
            # Without its own generator, the loader would draw from the random state that a resume has just restored.
            generator=torch.Generator(),
        )
        return iter(loader)


def _unchanged(data: StepData) -> StepData:
    return data
