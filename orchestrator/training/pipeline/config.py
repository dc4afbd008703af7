"""Defines the keys under `pipeline`."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from orchestrator.core.config import Seconds, Section, Text, key, section
from orchestrator.core.findings import Finding, Level
from orchestrator.training.sections.optimizer import Optimizer
from orchestrator.training.sections.train import Train


class Device(Section):
    """The keys of one worker's entry in `pipeline.devices`."""

    name: Text | None = key(None, "Its label in the plan. By default the rank.")
    memory_limit: PositiveFloat | None = key(None, "In MiB. By default what is free.")
    slowdown: float = key(1.0, "The worker sleeps until each pass has taken this many times as long.", ge=1)


class Profile(Section):
    """The keys that say how the layers' time and memory are measured."""

    iterations: PositiveInt = key(10, "How often each layer and each device is timed.")
    param_scale: PositiveFloat | None = key(
        None, "Bytes held for each byte of parameters. By default the optimizer's: 2 for plain SGD, and 4 for Adam."
    )

    def bytes_per_parameter_byte(self, optimizer: Optimizer) -> float:
        """Return `param_scale`, which by default counts the weights, their gradients and the optimizer's state."""
        return self.param_scale or 2 + optimizer.moments


class Pipeline(Section):
    """The keys of `train.strategy: pipeline`."""

    allocation: Literal["even", "dynamic", "optimal"] = key("optimal", "How the layers are divided among the workers.")
    time_limit: Seconds = key(10.0, "How long the `optimal` solver may search.")
    devices: list[Device] = key([], "One `{name, memory_limit, slowdown}` for each worker, by rank.")
    profile: Profile = section(Profile)
    transfer: Literal["auto", "cpu"] = key(
        "auto", "`cpu` passes activations through host memory. `auto` does so unless each worker has its own GPU."
    )

    def inactive(self) -> Iterator[str]:
        """Yield the dotted keys that the chosen allocation does not use."""
        if self.allocation != "optimal":
            yield "pipeline.time_limit"

    def preload(self, train: Train) -> list[str]:
        """Return the modules that are worth importing before the workers start."""
        return ["orchestrator.training.pipeline.strategy"] if train.strategy == "pipeline" else []

    def check(self, train: Train, workers: int) -> Iterator[Finding]:
        """Yield a finding if `pipeline.devices` does not match the workers, or if the stages could not overlap."""
        if train.strategy != "pipeline":
            return
        if self.devices and len(self.devices) != workers:
            yield Finding(
                key="pipeline.devices",
                message=f"pipeline.devices lists {len(self.devices)}, but resources.workers is {workers}. "
                "Give one entry for each worker; {} leaves a worker as it is.",
            )
        if workers == 1:
            yield Finding(key="train.strategy", message="pipeline on one worker splits nothing.", level=Level.WARNING)
            return
        micro_batches = math.ceil(train.batch_size / train.pass_size(workers))
        if micro_batches < workers:
            yield Finding(
                key="train.micro_batch_size" if train.micro_batch_size else "train.batch_size",
                message=f"A step has fewer micro-batches ({micro_batches}) than workers ({workers}), "
                "so stages mostly wait. Lower train.micro_batch_size, or raise train.batch_size.",
                level=Level.WARNING,
            )
