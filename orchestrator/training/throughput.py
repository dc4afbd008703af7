"""Throughput, and the progress lines in a worker's log."""

import time

from orchestrator.training.bookkeeping import Steps
from orchestrator.trial import Trial

COUNTERS = ("train/examples", "train/tokens", "train/progress")
PRINT_EVERY = 5.0  # seconds


class Meter:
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
