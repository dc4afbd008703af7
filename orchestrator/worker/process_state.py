"""Resets the settings that a trial changed in its process, so that the next one on a warm worker does not see them."""

import contextlib
import decimal
import functools
import gc
import locale
import logging
import multiprocessing
import os
import pickle
import random
import resource
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter
TINY = sys.float_info.min
# Settings of libraries that may be imported later: the module, the attribute, and its value after the import.
LIBRARY_STATE: tuple[tuple[str, str, Any], ...] = (
    ("mlflow.tracking._tracking_service.utils", "_tracking_uri", None),
    ("mlflow.tracking.fluent", "_active_experiment_id", None),
    *(("accelerate.state", f"{x}State._shared_state", {}) for x in ("Partial", "Accelerator", "Gradient")),
    *(("torch.nn.modules.module", f"_global_{x}_hooks", {}) for x in ("forward", "forward_pre", "backward")),
    *(("torch.optim.optimizer", f"_global_optimizer_{x}_hooks", {}) for x in ("pre", "post")),
)


def _attribute(owner: Any, name: str) -> Switch:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _fixed(get: Callable[[], Any]) -> Switch:
    """One that cannot be set back."""
    return get, lambda value: None


def _torch_switches() -> Iterator[Switch]:
    import torch

    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    )
    yield from _precision_switches()
    yield lambda: TINY / 2 == 0, torch.set_flush_denormal
    yield torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy
    yield _fixed(torch.is_inference_mode_enabled)
    for kind in ("cpu", "cuda", "mps", *["neuron"] * hasattr(torch, "neuron")):
        yield functools.partial(torch.is_autocast_enabled, kind), functools.partial(torch.set_autocast_enabled, kind)
        yield functools.partial(torch.get_autocast_dtype, kind), functools.partial(torch.set_autocast_dtype, kind)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        yield (
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
    yield _attribute(torch.backends.mkldnn, "enabled")
    for name in ("enabled", "benchmark", "deterministic"):
        yield _attribute(torch.backends.cudnn, name)
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
        yield _attribute(torch.backends.cuda.matmul, f"allow_{name}")
    yield (
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp,
    )


def _precision_switches() -> list[Switch]:
    """TF32 has an old and a new set of switches. Setting an old one sets new ones, and a mix cannot be read."""
    import torch

    backends, cudnn, mkldnn = torch.backends, torch.backends.cudnn, torch.backends.mkldnn
    owners = backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    new = [_attribute(owner, "fp32_precision") for owner in owners]  # each before those that inherit from it
    old = [(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision), _attribute(cudnn, "allow_tf32")]
    return [*new, *old, *new]


def _umask() -> int:
    os.umask(mask := os.umask(0o022))
    return mask


def _python_switches() -> Iterator[Switch]:
    for name in ("stdin", "stdout", "stderr", "excepthook", "unraisablehook", "displayhook"):
        yield _attribute(sys, name)
    yield lambda: list(sys.argv), lambda words: setattr(sys, "argv", list(words))
    yield os.getcwd, os.chdir
    yield _umask, os.umask
    yield sys.getrecursionlimit, sys.setrecursionlimit
    yield sys.gettrace, sys.settrace
    yield sys.getprofile, sys.setprofile
    yield _attribute(threading, "excepthook")
    yield _attribute(warnings, "showwarning")
    yield lambda: list(warnings.filters), _set_filters
    yield gc.isenabled, lambda on: gc.enable() if on else gc.disable()
    yield gc.get_threshold, lambda limits: gc.set_threshold(*limits)
    yield tempfile.gettempdir, functools.partial(setattr, tempfile, "tempdir")
    yield socket.getdefaulttimeout, socket.setdefaulttimeout
    yield functools.partial(locale.setlocale, locale.LC_ALL), functools.partial(locale.setlocale, locale.LC_ALL)
    for name in ("prec", "rounding"):
        yield _attribute(decimal.getcontext(), name)
    yield (
        functools.partial(multiprocessing.get_start_method, allow_none=True),
        functools.partial(multiprocessing.set_start_method, force=True),
    )
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE):
        yield functools.partial(resource.getrlimit, limit), functools.partial(resource.setrlimit, limit)
    yield _fixed(lambda: (os.nice(0), getattr(sys.__stdout__, "closed", None), getattr(sys.stdout, "closed", None)))
    if sys.platform == "linux":
        yield functools.partial(os.sched_getaffinity, 0), functools.partial(os.sched_setaffinity, 0)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also forgets what has been shown once
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _library_switches() -> Iterator[Switch]:
    import numpy

    yield numpy.geterr, lambda errors: numpy.seterr(**errors)
    yield numpy.get_printoptions, lambda x: numpy.set_printoptions(**x)
    yield (
        _sklearn_changes,
        lambda x: sys.modules["sklearn"].set_config(**sys.modules["sklearn"]._config._global_config | x),
    )


def _sklearn_changes() -> dict[str, Any]:
    config = sys.modules.get("sklearn._config")
    return {name: x for name, x in config.get_config().items() if x != config._global_config[name]} if config else {}


def _late(module: str, path: str, default: Any) -> Switch:
    *above, name = path.split(".")

    def owner() -> Any:
        return functools.reduce(lambda found, part: getattr(found, part, None), above, sys.modules.get(module))

    def get() -> Any:
        value = getattr(owner(), name, default)
        return dict(value) if isinstance(value, dict) else value

    def put(value: Any) -> None:
        if isinstance(value, dict):  # others hold the same dict
            getattr(owner(), name).clear()
            getattr(owner(), name).update(value)
        else:
            setattr(owner(), name, value)

    return get, put


def _loggers() -> list[logging.Logger]:
    return [logging.root, *(x for x in list(logging.root.manager.loggerDict.values()) if isinstance(x, logging.Logger))]


def _logger_state(logger: logging.Logger) -> tuple[Any, ...]:
    return list(logger.handlers), list(logger.filters), logger.level, logger.propagate, logger.disabled


class _Logging:
    def __init__(self) -> None:
        self._states, self._disabled = {x: _logger_state(x) for x in _loggers()}, logging.root.manager.disable

    def restore(self, is_local: Callable[[str], bool]) -> None:
        for logger in _loggers():
            if logger not in self._states:
                self._states[logger] = self._first_state(logger, is_local)
            wanted = self._states[logger]
            if wanted != (logger.handlers, logger.filters, logger.level, logger.propagate, logger.disabled):
                for handler in set(logger.handlers) - set(wanted[0]):
                    with contextlib.suppress(OSError, ValueError):
                        handler.close()
                logger.handlers, logger.filters = list(wanted[0]), list(wanted[1])
                logger.setLevel(wanted[2])
                logger.propagate, logger.disabled = wanted[3:]
        if logging.root.manager.disable != self._disabled:
            logging.disable(self._disabled)

    def _first_state(self, logger: logging.Logger, is_local: Callable[[str], bool]) -> tuple[Any, ...]:
        """A library sets its loggers up once, when it is imported, so those stay but for their files."""
        file = getattr(sys.modules.get(logger.name.partition(".")[0]), "__dict__", {}).get("__file__")
        if not file or is_local(file) or logger.name == "__main__":
            return [], [], logging.NOTSET, True, False
        handlers, *rest = _logger_state(logger)
        return [handler for handler in handlers if not isinstance(handler, logging.FileHandler)], *rest


class Snapshot:
    """The process's settings at one moment."""

    def __init__(self) -> None:
        self._switches, self._late = [], [_late(*state) for state in LIBRARY_STATE]
        for get, put in (*_torch_switches(), *_python_switches(), *_library_switches(), *self._late):
            with contextlib.suppress(RuntimeError):  # torch refuses to read a precision that was set in two ways
                self._switches.append((get, put, get()))
        self.environment, self._path, self._logging = dict(os.environ), list(sys.path), _Logging()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """An object that outlives the trial, such as an Accelerator, needs the state that it gave its library."""
        before = [get() for get, _ in self._late]
        yield
        changed = {get: now for (get, _), old in zip(self._late, before, strict=True) if (now := get()) != old}
        self._switches = [(get, put, changed.get(get, value)) for get, put, value in self._switches]

    def restore(self, is_local: Callable[[str], bool]) -> bool:
        """False if something could not be set back."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        restored = all([_put_back(*switch) for switch in self._switches])  # noqa: C419 (each one must run)
        if os.environ != self.environment:
            for name in os.environ.keys() - self.environment.keys():
                del os.environ[name]
            os.environ.update({name: x for name, x in self.environment.items() if os.environ.get(name) != x})
        if sys.path != self._path:  # what a library has added, it will not add again
            self._path += [x for x in sys.path if x not in self._path and not is_local(f"{os.path.abspath(x)}/any.py")]
            sys.path[:] = self._path
        self._logging.restore(is_local)
        return restored


def settings_now() -> list[Any]:
    """All that a Snapshot would set back, and the random state. Two of these are equal if nothing has changed."""
    import numpy
    import torch

    now = Snapshot()
    drawn = random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().numpy().tobytes()
    return [[value for _, _, value in now._switches], now.environment, now._path, _logger_state(logging.root), drawn]


def _put_back(get: Callable[[], Any], put: Callable[[Any], Any], value: Any) -> bool:
    with contextlib.suppress(Exception):
        if get() == value:
            return True
    try:
        put(value)
        return bool(get() == value)
    except Exception:
        return False


class Collector:
    """Frees a finished trial's tensors, without walking every imported module each time."""

    def __init__(self) -> None:
        self._modules = 0

    def collect(self, thorough: bool = False) -> None:
        """`thorough` also frees what was alive when the last modules were imported."""
        if thorough:
            gc.unfreeze()
        gc.collect()
        if thorough or len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            gc.freeze()
