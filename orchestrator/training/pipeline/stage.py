"""One worker's slice of the model, and the clock for its passes."""

import contextlib
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.core.values import digest
from orchestrator.training import devices
from orchestrator.training.config import Train
from orchestrator.training.pipeline.layers import Activations, Layer
from orchestrator.training.task import Batch


class Clock:
    def __init__(self, device: torch.device, slowdown: float = 1.0) -> None:
        self._device, self._slowdown = device, slowdown
        self._seconds: dict[str, float] = defaultdict(float)

    def now(self) -> float:
        """Once the device has done what it was given. Transfers on other streams are not waited for."""
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def timing(self, name: str, slowed: bool = True) -> Iterator[None]:
        started = self.now()
        yield
        if slowed and self._slowdown > 1:
            time.sleep((self.now() - started) * (self._slowdown - 1))
        self._seconds[name] += self.now() - started

    def take(self) -> dict[str, float]:
        """The seconds under each name since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds


Autocast = Callable[[], contextlib.AbstractContextManager[Any]]


class Stage(nn.Module):
    def __init__(self, layers: Sequence[Layer], options: Train, device: torch.device, autocast: Autocast) -> None:
        super().__init__()
        self.device, self.autocast, self.recompute = device, autocast, options.activation_checkpointing
        if options.compile:
            compiling = devices.of(device).prepare_compiler()
            layers = [
                x if x.block is None else dataclasses.replace(x, run=torch.compile(x.run, **compiling)) for x in layers
            ]
        self.units = [list(unit) for _, unit in itertools.groupby(layers, lambda layer: layer.block)]

    def forward(self, batch: Batch, flowing: Activations, draw: Sequence[int] = ()) -> Activations:
        """`draw` names a training pass, and fixes its dropout."""
        with self.autocast():
            for unit in self.units:
                if self.recompute and unit[0].block is not None and torch.is_grad_enabled():
                    flowing = checkpoint(self._run, unit, batch, draw, *flowing, use_reentrant=False)
                else:
                    flowing = self._run(unit, batch, draw, *flowing)
        return flowing

    def _run(self, unit: list[Layer], batch: Batch, draw: Sequence[int], *flowing: torch.Tensor) -> Activations:
        for layer in unit:
            if draw:  # by layer, or the result would depend on the split, and so on measured times
                source = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
                source.manual_seed(int(digest([*draw, layer.name], 15), 16))
            flowing = layer.run(batch, *flowing)
        return flowing
