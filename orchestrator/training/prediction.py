"""Runs a model over a data set, with the work split between a trial's workers."""

import math
from collections.abc import Sequence

import torch

from orchestrator.training.examples import Examples, Measure
from orchestrator.training.strategies import Strategy


def predict(
    strategy: Strategy, examples: Examples, measure: Measure, order: Sequence[int], batch_size: int
) -> torch.Tensor:
    """Return the row that `measure` gives for each example, in the examples' own order, in 64 bits on the CPU.

    `order` lists the indices of all examples, which are dealt out to the workers in turn. Every rank must call this,
    and each gets all rows.
    """
    workers = strategy.data_workers
    worker_share = order[strategy.data_rank :: workers]
    largest_share = math.ceil(len(order) / workers)
    batch_rows: list[torch.Tensor] = []
    for start in range(0, largest_share, batch_size):
        indices = worker_share[start : start + batch_size]
        # A worker that has run out of examples runs a dummy one, so that it joins the others' collective calls.
        batch = examples.batch(indices or order[:1])
        batch_rows.append(strategy.measure(batch, measure)[: len(indices)])

    rows_by_worker = strategy.gather_measured(torch.cat(batch_rows).cpu().double())
    columns = rows_by_worker[0].shape[1]
    all_rows = torch.empty(len(examples), columns, dtype=torch.float64)
    for worker, rows in enumerate(rows_by_worker):
        all_rows[list(order[worker::workers])] = rows
    return all_rows
