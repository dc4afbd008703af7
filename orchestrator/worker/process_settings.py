"""Lists the process-wide settings of Python and of libraries that a trial may change, with how to read and set each."""

import decimal
import functools
import gc
import locale
import multiprocessing
import operator
import os
import resource
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

SMALLEST_NORMAL_FLOAT = sys.float_info.min


class Setting(NamedTuple):
    """One setting of the process. `write` takes what `read` has returned, whose type differs for each setting."""

    read: Callable[[], object]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> Setting:
    """Return the setting that is an attribute of a module or another object."""
    return Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _keyed(read: Callable[..., object], write: Callable[..., object], key: object) -> Setting:
    """Return one of a family of settings, whose two functions take its key as their first argument."""
    return Setting(functools.partial(read, key), functools.partial(write, key))


def _irreversible(read: Callable[[], object]) -> Setting:
    """Return a setting that cannot be set back, so that the worker is replaced if a trial changes it."""
    return Setting(read, lambda value: None)


def torch_settings() -> Iterator[Setting]:
    """Yield torch's global settings, in the order in which to restore them."""
    import torch

    def set_default_device(device: "torch.device") -> None:
        torch.set_default_device(None if device.type == "cpu" else device)

    def read_determinism() -> dict[str, bool]:
        return {
            "mode": torch.are_deterministic_algorithms_enabled(),
            "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        }

    def flushes_denormals() -> bool:
        return SMALLEST_NORMAL_FLOAT / 2 == 0  # torch has no getter for this

    yield Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield Setting(torch.get_default_device, set_default_device)
    yield Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield Setting(torch.get_num_threads, torch.set_num_threads)
    yield Setting(read_determinism, lambda options: torch.use_deterministic_algorithms(**options))
    yield from _float32_precision_settings()
    yield Setting(flushes_denormals, torch.set_flush_denormal)
    yield Setting(torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy)
    yield _irreversible(torch.is_inference_mode_enabled)
    device_types = ["cpu", "cuda", "mps"]
    if hasattr(torch, "neuron"):
        device_types.append("neuron")
    for device_type in device_types:
        yield _keyed(torch.is_autocast_enabled, torch.set_autocast_enabled, device_type)
        yield _keyed(torch.get_autocast_dtype, torch.set_autocast_dtype, device_type)
    yield from _kernel_settings()


def _float32_precision_settings() -> list[Setting]:
    """Return torch's switches for TF32, in the order in which to restore them.

    There is an old and a new set of switches. Setting an old one also sets new ones, and a mix cannot be read. So the
    new ones are restored both before the old, to make those readable, and after them.
    """
    import torch

    backends = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # Each comes before those that inherit from it.
    owners = (backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    new_switches = [_attribute(owner, "fp32_precision") for owner in owners]
    old_switches = [
        Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _attribute(cudnn, "allow_tf32"),
    ]
    return [*new_switches, *old_switches, *new_switches]


def _kernel_settings() -> Iterator[Setting]:
    """Yield the settings that choose torch's kernels, and how precisely those add up."""
    import torch

    cuda = torch.backends.cuda
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        yield Setting(getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
    yield _attribute(torch.backends.mkldnn, "enabled")
    for name in ("enabled", "benchmark", "deterministic"):
        yield _attribute(torch.backends.cudnn, name)
    for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
        yield _attribute(cuda.matmul, f"allow_{name}")
    yield Setting(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp)


def python_settings() -> Iterator[Setting]:
    """Yield the settings of the interpreter, of the standard library and of the operating system's process."""
    for name in ("stdin", "stdout", "stderr", "excepthook", "unraisablehook", "displayhook"):
        yield _attribute(sys, name)
    yield Setting(lambda: list(sys.argv), lambda words: setattr(sys, "argv", list(words)))
    yield Setting(os.getcwd, os.chdir)
    yield Setting(_read_umask, os.umask)
    yield Setting(sys.getrecursionlimit, sys.setrecursionlimit)
    yield Setting(sys.gettrace, sys.settrace)
    yield Setting(sys.getprofile, sys.setprofile)
    yield _attribute(threading, "excepthook")
    yield _attribute(warnings, "showwarning")
    yield Setting(lambda: list(warnings.filters), _set_warning_filters)
    yield Setting(gc.isenabled, _set_gc_enabled)
    yield Setting(gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds))
    yield Setting(tempfile.gettempdir, functools.partial(setattr, tempfile, "tempdir"))
    yield Setting(socket.getdefaulttimeout, socket.setdefaulttimeout)
    yield _keyed(locale.setlocale, locale.setlocale, locale.LC_ALL)  # without a value, it reads
    for name in ("prec", "rounding"):
        yield _attribute(decimal.getcontext(), name)
    yield Setting(
        functools.partial(multiprocessing.get_start_method, allow_none=True),
        functools.partial(multiprocessing.set_start_method, force=True),
    )
    for limit in (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE):
        yield _keyed(resource.getrlimit, resource.setrlimit, limit)
    yield _irreversible(lambda: os.nice(0))
    yield _irreversible(lambda: getattr(sys.__stdout__, "closed", None))
    yield _irreversible(lambda: getattr(sys.stdout, "closed", None))
    if sys.platform == "linux":
        this_process = 0
        yield _keyed(os.sched_getaffinity, os.sched_setaffinity, this_process)


def _read_umask() -> int:
    mask = os.umask(0o022)  # it can only be read by setting it
    os.umask(mask)
    return mask


def _set_warning_filters(filters: list[object]) -> None:
    warnings.resetwarnings()  # this also forgets which warnings have been shown once
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _set_gc_enabled(enabled: bool) -> None:
    if enabled:
        gc.enable()
    else:
        gc.disable()


def numeric_library_settings() -> Iterator[Setting]:
    """Yield the settings of numpy, scikit-learn and pandas, without importing the last two."""
    import numpy

    yield Setting(numpy.geterr, lambda handling: numpy.seterr(**handling))
    yield Setting(numpy.get_printoptions, lambda options: numpy.set_printoptions(**options))
    yield Setting(_read_sklearn_changes, _set_sklearn_changes)
    yield Setting(_read_pandas_changes, _set_pandas_changes)


def _read_pandas_changes() -> dict[str, object]:
    """Return the options of pandas that differ from its defaults, which is none before it is imported."""
    config = sys.modules.get("pandas._config.config")
    if not config:
        return {}
    changes = {}
    for name, option in config._registered_options.items():
        value = functools.reduce(operator.getitem, name.split("."), config._global_config)
        if value is not option.defval and value != option.defval:
            changes[name] = value
    return changes


def _set_pandas_changes(changes: dict[str, object]) -> None:
    config = sys.modules["pandas._config.config"]
    for name in _read_pandas_changes().keys() | changes.keys():
        config.set_option(name, changes.get(name, config._registered_options[name].defval))


def _read_sklearn_changes() -> dict[str, object]:
    """Return the options of scikit-learn that differ from its defaults, which is none before it is imported."""
    config = sys.modules.get("sklearn._config")
    if not config:
        return {}
    return {name: value for name, value in config.get_config().items() if value != config._global_config[name]}


def _set_sklearn_changes(changes: dict[str, object]) -> None:
    sklearn = sys.modules["sklearn"]
    sklearn.set_config(**(sklearn._config._global_config | changes))


def library_globals() -> Iterator[Setting]:
    """Yield the global state that objects such as a run, an Accelerator or a hook leave in their libraries."""
    yield _library_global("mlflow.tracking._tracking_service.utils", "_tracking_uri", None)
    yield _library_global("mlflow.tracking.fluent", "_active_experiment_id", None)
    for state_class in ("PartialState", "AcceleratorState", "GradientState"):
        yield _library_global("accelerate.state", f"{state_class}._shared_state", {})
    for hooks in ("_global_forward_hooks", "_global_forward_pre_hooks", "_global_backward_hooks"):
        yield _library_global("torch.nn.modules.module", hooks, {})
    for hooks in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        yield _library_global("torch.optim.optimizer", hooks, {})


def _library_global(module_name: str, dotted_name: str, after_import: object) -> Setting:
    """Return the setting for a global of a library, without importing that library.

    `after_import` is the value that the global has in a freshly imported library. It is what the setting reads as long
    as the library has not been imported.
    """
    *owner_path, name = dotted_name.split(".")

    def find_owner() -> object:
        owner: object = sys.modules.get(module_name)
        for attribute in owner_path:
            owner = getattr(owner, attribute, None)
        return owner

    def read() -> object:
        value = getattr(find_owner(), name, after_import)
        return dict(value) if isinstance(value, dict) else value

    def write(value: object) -> None:
        if isinstance(value, dict):
            shared_dict = getattr(find_owner(), name)  # others hold the same dict, so it is changed in place
            shared_dict.clear()
            shared_dict.update(value)
        else:
            setattr(find_owner(), name, value)

    return Setting(read, write)
