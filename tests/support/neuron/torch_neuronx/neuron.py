"""`torch.neuron`, after neuron.py. That has no `_lazy_init`, so `torch.accelerator` does not start the runtime."""

import contextlib
import struct
import types

import torch

from . import runtime
from .python_ops.nki_kernels import rng_state

init = runtime.start
_generator, _last_set = (0, 0), None  # a seed and an offset, on the host. Drawing changes neither


def is_initialized():
    return bool(runtime.held)


def _is_in_bad_fork():
    return runtime.forked


def device_count():
    return runtime.local_size or len(runtime.held or runtime.visible())


def current_device():
    return runtime.current


def set_device(device):
    runtime.current = runtime.own(getattr(device, "index", device))


def get_device_properties(device=None):
    runtime.start()
    return types.SimpleNamespace(name="trn2", total_memory=runtime.MEMORY)


def manual_seed(seed):
    global _generator
    _generator = seed % 2**64, 0
    rng_state._seed(seed)


def get_rng_state(device=None):
    return torch.tensor(list(struct.pack("QQ", *_generator)), dtype=torch.uint8, device="cpu")


def set_rng_state(state, device=None):
    """A state other than the last one set seeds the CPU's generator anew, and starts the device's over."""
    global _generator, _last_set
    _generator = seed, offset = struct.unpack("QQ", bytes(state.tolist()))
    if _generator != _last_set:
        _last_set = _generator
        torch.default_generator.manual_seed(seed ^ offset)
        rng_state._seed(seed ^ offset)


def get_amp_supported_dtype():
    return [torch.float32, torch.float16, torch.bfloat16]


def is_available():
    return True


def current_stream(device=None):
    return torch.Stream("neuron")


def Stream(**options):
    return current_stream()


def stream(chosen):
    return contextlib.nullcontext()


def synchronize(device=None):
    """Every operation is done when it returns."""


manual_seed_all, is_bf16_supported, device, Event = manual_seed, is_available, stream, torch.Event
empty_cache = reset_peak_memory_stats = synchronize
