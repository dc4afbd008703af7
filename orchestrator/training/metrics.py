"""Training metrics stay on the device until they are flushed. Then they are reduced, and logged with the throughput."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from orchestrator.core.errors import TrialError
from orchestrator.training import config
from orchestrator.training.peers import Peers
from orchestrator.trial.trial import Trial

REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "sum": sum,
    "max": max,
    "l2": lambda values: math.hypot(*values),
}
Entry = tuple[int, str, str]  # the step, the name and the reduction
Steps = dict[int, dict[str, float]]


class MetricReducer:
    def __init__(self, trial: Trial, options: config.Bookkeeping, deliver: Callable[[Steps], None]) -> None:
        possible = dist.is_gloo_available()
        if options.background and not possible:
            raise TrialError("train.bookkeeping.async needs Gloo, which this build of torch lacks.")
        self._trial, self._options, self._deliver = trial, options, deliver
        self._peers = Peers(trial, "bookkeeping")
        self._thread = ThreadPoolExecutor(1, "bookkeeping") if possible and options.background is not False else None
        self._pending: deque[Future[None]] = deque()
        self._tensors: dict[Entry, torch.Tensor] = {}
        self._numbers: dict[Entry, float] = {}

    def record(self, step: int, name: str, value: torch.Tensor | float, reduce: str) -> None:
        if reduce not in REDUCTIONS:
            raise TrialError(f"A metric is reduced by one of {', '.join(REDUCTIONS)}, not {reduce!r}.")
        if isinstance(value, torch.Tensor):
            self._tensors[step, name, reduce] = value.detach().float().reshape(()).to(self._trial.device, copy=True)
        else:
            self._numbers[step, name, reduce] = float(value)

    def flush(self) -> None:
        """Every rank calls this at the same steps. It raises what an earlier flush raised in the background."""
        stacked = torch.stack(list(self._tensors.values())) if self._tensors else None
        arguments = list(self._tensors), stacked, self._numbers
        self._tensors, self._numbers = {}, {}
        if self._thread:
            self._pending.append(self._thread.submit(self._reduce, *arguments))
        else:
            self._reduce(*arguments)
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def drain(self) -> None:
        self.flush()
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=self._peers.size == 1, cancel_futures=True)  # a peer that failed never joins

    def _reduce(self, entries: list[Entry], stacked: torch.Tensor | None, numbers: dict[Entry, float]) -> None:
        started = time.monotonic()
        own = dict(zip(entries, [] if stacked is None else stacked.tolist(), strict=True)) | numbers
        ranks = self._peers.gather(own)
        steps: Steps = {}
        for entry in sorted({entry for values in ranks for entry in values}):
            step, name, reduce = entry
            steps.setdefault(step, {})[name] = REDUCTIONS[reduce](
                [values[entry] for values in ranks if entry in values]
            )
        if steps:
            self._deliver(steps)
        if time.monotonic() - started > self._options.soft_timeout:
            self._trial.warn(
                f"Delivering metrics took over train.bookkeeping.soft_timeout, {self._options.soft_timeout:g} s."
            )


COUNTERS = ("train/examples", "train/tokens", "train/progress")
PRINT_EVERY = 5.0  # seconds


class ThroughputMeter:
    """Passes reduced metrics on to the trial. Time is taken on delivery, when the device has really done the work."""

    def __init__(self, trial: Trial, total_steps: int, prints: bool, flops_share_per_token: float | None) -> None:
        self._trial, self._total, self._prints, self._share = trial, total_steps, prints, flops_share_per_token
        self._mark = time.monotonic(), 0.0, 0.0
        self._printed = 0.0

    def restart(self, examples: int, tokens: int) -> None:
        """After anything that is not training, such as an evaluation."""
        self._mark = time.monotonic(), examples, tokens

    def add_throughput(self, metrics: dict[str, float]) -> None:
        if "train/examples" in metrics:
            (then, examples, tokens), now = self._mark, time.monotonic()
            self._mark = now, metrics["train/examples"], metrics["train/tokens"]
            metrics["throughput/examples_per_second"] = (metrics["train/examples"] - examples) / (now - then)
            metrics["throughput/tokens_per_second"] = speed = (metrics["train/tokens"] - tokens) / (now - then)
            if self._share:
                metrics["throughput/flops_share"] = speed * self._share

    def log(self, steps: Steps) -> None:
        last = max(steps)
        for step, metrics in steps.items():  # the counters rise evenly, so one value for each delivery says it all
            self._trial.log({key: value for key, value in metrics.items() if step == last or key not in COUNTERS}, step)
        if time.monotonic() - self._printed > PRINT_EVERY:
            self._printed = time.monotonic()
            self.print(last, {key: value for key, value in steps[last].items() if key not in COUNTERS})

    def print(self, step: int, metrics: dict[str, float]) -> None:
        if self._prints:
            print(f"step {step}/{self._total}", *(f"{key}={value:.5g}" for key, value in metrics.items()), flush=True)
