"""Measures the speed of training, and logs and prints it with the other training metrics."""

import time
from typing import NamedTuple

from orchestrator.core.metric_names import PROGRESS, TOKENS
from orchestrator.training import devices
from orchestrator.training.metric_reducer import MetricsByStep
from orchestrator.training.sections.train import Train
from orchestrator.trial.trial import Trial

EXAMPLES = "train/examples"
COUNTERS = (EXAMPLES, TOKENS, PROGRESS)
SECONDS_BETWEEN_PRINTS = 5.0


class _Reading(NamedTuple):
    """How much had been trained on at one moment."""

    time: float
    examples: float
    tokens: float


class ThroughputMeter:
    """Adds the throughput to reduced metrics, and passes them on to the trial and to the terminal.

    It takes the time when metrics are delivered, since only then has the device really done their steps' work.
    """

    def __init__(self, trial: Trial, options: Train, total_steps: int, flops_per_token: float) -> None:
        self._trial = trial
        self._total_steps = total_steps
        self._prints = trial.rank == 0 or options.log_all_ranks
        peak_flops = devices.of(trial.device).peak_flops()
        # How long a token would take if all devices ran at their peak, where that peak is known.
        self._ideal_seconds_per_token = flops_per_token / (peak_flops * trial.world_size) if peak_flops else None
        self._last_reading = _Reading(time=time.monotonic(), examples=0.0, tokens=0.0)
        self._last_print_time = 0.0

    def restart(self, examples: int, tokens: int) -> None:
        """Measure from now on, so that time spent on something else, such as an evaluation, does not count.

        `examples` and `tokens` are the totals that have been trained on so far.
        """
        self._last_reading = _Reading(time=time.monotonic(), examples=examples, tokens=tokens)

    def add_throughput(self, metrics: dict[str, float]) -> None:
        """Add the speed since the last reading to a step's metrics, if those hold the step's counters."""
        if EXAMPLES not in metrics:
            return
        before = self._last_reading
        now = _Reading(time=time.monotonic(), examples=metrics[EXAMPLES], tokens=metrics[TOKENS])
        self._last_reading = now
        seconds = now.time - before.time
        tokens_per_second = (now.tokens - before.tokens) / seconds
        metrics["throughput/examples_per_second"] = (now.examples - before.examples) / seconds
        metrics["throughput/tokens_per_second"] = tokens_per_second
        if self._ideal_seconds_per_token:
            metrics["throughput/flops_share"] = tokens_per_second * self._ideal_seconds_per_token

    def log(self, metrics_by_step: MetricsByStep) -> None:
        """Log each step's metrics to the trial, and every few seconds print the latest step's."""
        latest_step = max(metrics_by_step)
        for step, metrics in metrics_by_step.items():
            # The counters rise evenly, so they are logged only for the latest step.
            self._trial.log(metrics if step == latest_step else _without_counters(metrics), step)
        if time.monotonic() - self._last_print_time > SECONDS_BETWEEN_PRINTS:
            self._last_print_time = time.monotonic()
            self.print(latest_step, _without_counters(metrics_by_step[latest_step]))

    def print(self, step: int, metrics: dict[str, float]) -> None:
        """Print a line of progress, if this rank is one that prints."""
        if self._prints:
            values = [f"{name}={value:.5g}" for name, value in metrics.items()]
            print(f"step {step}/{self._total_steps}", *values, flush=True)


def _without_counters(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name not in COUNTERS}
