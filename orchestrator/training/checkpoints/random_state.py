"""Captures and restores the state of the random generators of Python, NumPy, torch and the device."""

import random
from typing import Any

import numpy
import torch


def capture_random_state(device: torch.device) -> dict[str, object]:
    """Return the generators' states as tensors and plain values, which `torch.load` accepts with `weights_only`."""
    algorithm, keys, *rest = numpy.random.get_state()
    state = {"python": random.getstate(), "numpy": (algorithm, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state()
    return state


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore what `capture_random_state` returned. The state of another kind of device is ignored."""
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])
    torch.set_rng_state(state["torch"])  # last, since restoring Neuron's state seeds the CPU's generator anew
