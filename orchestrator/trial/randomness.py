"""The random state of Python, NumPy, torch and the devices."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any


def seed_everything(seed: int) -> None:
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def derived_seed(seed: int, index: int) -> int:
    """Another for each index, and far from the seeds of a trial's repeats, which count up."""
    return (seed + 0x9E3779B1 * (index + 1)) % 2**32


def _generators() -> list[tuple[Any, Any]]:
    """The module and the device of each that `torch.manual_seed` also seeds."""
    import torch

    found = [(torch.cuda, x) for x in range(torch.cuda.device_count())] if torch.cuda.is_initialized() else []
    if hasattr(torch, "neuron") and torch.neuron.is_initialized():
        found.append((torch.neuron, torch.neuron.current_device()))
    return found + [(torch.mps, "mps")] * torch.backends.mps.is_available()


@contextlib.contextmanager
def separate_randomness(seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn inside, the random state is the same afterwards."""
    import numpy
    import torch

    python_state, numpy_state, torch_state = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    on_devices = [(module, device, module.get_rng_state(device)) for module, device in _generators()]
    earlier_seed = torch.initial_seed()
    try:
        if seed is not None:
            seed_everything(seed)
        yield
    finally:
        if on_devices and seed is not None:  # a NeuronCore's own generator can only be seeded, not restored
            torch.manual_seed(earlier_seed)
        for module, device, state in on_devices:
            module.set_rng_state(state, device)
        torch.set_rng_state(torch_state)  # after the devices', since Neuron's seeds the CPU anew
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
