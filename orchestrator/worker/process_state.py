"""Resets what a trial changed in its process, so that the next one on a warm worker does not see it."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable
from typing import Any


def _switches() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """torch's process-wide settings, each as a getter and a setter."""
    import torch

    def attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)

    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(
            (functools.partial(torch.is_autocast_enabled, kind), functools.partial(torch.set_autocast_enabled, kind))
            for kind in ("cpu", "cuda")
        ),
        *(attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    ]


class Snapshot:
    """The process's state at one moment."""

    def __init__(self) -> None:
        self._switches = [(get, put, get()) for get, put in _switches()]
        self._environment, self._folder = dict(os.environ), os.getcwd()
        self._streams, self._arguments = (sys.stdout, sys.stderr), list(sys.argv)

    def restore(self) -> None:
        for get, put, value in self._switches:
            changed = True
            with contextlib.suppress(RuntimeError):  # torch refuses to read a precision that was set in two ways
                changed = get() != value
            if changed:
                put(value)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in self._environment.items() if os.environ.get(name) != value})
        os.chdir(self._folder)
        sys.stdout, sys.stderr = self._streams
        sys.argv = list(self._arguments)


class Collector:
    """Frees a finished trial's tensors, without walking every imported module each time."""

    def __init__(self) -> None:
        self._modules = 0

    def collect(self) -> None:
        gc.collect()
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            gc.freeze()
