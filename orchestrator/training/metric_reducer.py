"""Buffers training metrics on the device, so that no step waits for them, and reduces them over the workers."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

from orchestrator.core.errors import TrialError
from orchestrator.training.peers import Peers
from orchestrator.training.sections.train import Bookkeeping
from orchestrator.trial.trial import Trial

REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "sum": sum,
    "max": max,
    "l2": lambda values: math.hypot(*values),
}
MetricsByStep = dict[int, dict[str, float]]


class _MetricKey(NamedTuple):
    """Identifies the values of different ranks that are reduced together."""

    step: int
    name: str
    reduction: str


class MetricReducer:
    """Collects each rank's metrics, and at every flush hands the reduced values to `deliver`, in order of steps.

    Reducing and delivering run on a thread, unless `train.bookkeeping.async` is false or torch lacks Gloo.
    """

    def __init__(self, trial: Trial, options: Bookkeeping, deliver: Callable[[MetricsByStep], None]) -> None:
        has_gloo = dist.is_gloo_available()
        if options.background and not has_gloo:
            raise TrialError("train.bookkeeping.async needs Gloo, which this build of torch lacks.")
        self._trial = trial
        self._options = options
        self._deliver = deliver
        self._peers = Peers(trial, "bookkeeping")
        self._executor: ThreadPoolExecutor | None = None
        if has_gloo and options.background is not False:
            self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="bookkeeping")
        self._pending: deque[Future[None]] = deque()
        self._tensors: dict[_MetricKey, torch.Tensor] = {}
        self._numbers: dict[_MetricKey, float] = {}

    def record(self, step: int, name: str, value: torch.Tensor | float, reduce: str) -> None:
        """Buffer this rank's value of a metric. A tensor is copied on the device, and not read until it is flushed."""
        if reduce not in REDUCTIONS:
            raise TrialError(f"A metric is reduced by one of {', '.join(REDUCTIONS)}, not {reduce!r}.")
        key = _MetricKey(step=step, name=name, reduction=reduce)
        if isinstance(value, torch.Tensor):
            self._tensors[key] = value.detach().float().reshape(()).to(self._trial.device, copy=True)
        else:
            self._numbers[key] = float(value)

    def flush(self) -> None:
        """Start to reduce and deliver what is buffered, and raise any error that an earlier flush had on the thread.

        Every rank must call this at the same steps.
        """
        tensor_keys = list(self._tensors)
        stacked_tensors = torch.stack(list(self._tensors.values())) if self._tensors else None
        numbers = self._numbers
        self._tensors = {}
        self._numbers = {}
        if self._executor:
            self._pending.append(self._executor.submit(self._reduce_and_deliver, tensor_keys, stacked_tensors, numbers))
        else:
            self._reduce_and_deliver(tensor_keys, stacked_tensors, numbers)
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def drain(self) -> None:
        """Flush, and wait until everything has been delivered."""
        self.flush()
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """Shut the thread down, and drop the flushes that it has not begun.

        With several workers this does not wait for the thread, which may be stuck in a reduction with a failed worker.
        """
        if self._executor:
            self._executor.shutdown(wait=self._peers.size == 1, cancel_futures=True)

    def _reduce_and_deliver(
        self, tensor_keys: list[_MetricKey], stacked_tensors: torch.Tensor | None, numbers: dict[_MetricKey, float]
    ) -> None:
        """Read one flush's values from the device, reduce them over the ranks, and deliver the result."""
        started = time.monotonic()
        tensor_values = [] if stacked_tensors is None else stacked_tensors.tolist()
        values = dict(zip(tensor_keys, tensor_values, strict=True)) | numbers
        metrics_by_step = _reduce(self._peers.gather(values))
        if metrics_by_step:
            self._deliver(metrics_by_step)
        soft_timeout = self._options.soft_timeout
        if time.monotonic() - started > soft_timeout:
            self._trial.warn(f"Delivering metrics took over train.bookkeeping.soft_timeout, {soft_timeout:g} s.")


def _reduce(values_by_rank: list[dict[_MetricKey, float]]) -> MetricsByStep:
    """Reduce each metric over the ranks that have recorded it."""
    keys = {key for values in values_by_rank for key in values}
    metrics_by_step: MetricsByStep = {}
    for key in sorted(keys):
        recorded = [values[key] for values in values_by_rank if key in values]
        metrics_by_step.setdefault(key.step, {})[key.name] = REDUCTIONS[key.reduction](recorded)
    return metrics_by_step
