"""Seeds and restores the random state of Python, NumPy, torch and the devices."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

GOLDEN_RATIO_32 = 0x9E3779B1  # its multiples spread evenly over the 32-bit integers


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch, which also seeds every device."""
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def derived_seed(seed: int, index: int) -> int:
    """Return a different seed for each index, far from the seeds of a trial's repeats, which count up from its own."""
    return (seed + GOLDEN_RATIO_32 * (index + 1)) % 2**32


@contextlib.contextmanager
def separate_randomness(seed: int | None = None) -> Iterator[None]:
    """Restore all random state after the block, whatever it draws. With a seed, the block starts from that."""
    import numpy
    import torch

    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    torch_state = torch.get_rng_state()
    torch_seed = torch.initial_seed()
    device_states = [(backend, device, backend.get_rng_state(device)) for backend, device in _device_generators()]
    try:
        if seed is not None:
            seed_everything(seed)
        yield
    finally:
        if device_states and seed is not None:  # a NeuronCore's own generator can only be seeded, and not restored
            torch.manual_seed(torch_seed)
        for backend, device, state in device_states:
            backend.set_rng_state(state, device)
        torch.set_rng_state(torch_state)  # after the devices, since restoring Neuron's state seeds the CPU anew
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


class RandomState(NamedTuple):
    """The state of all global generators, in a form that can be compared and hashed."""

    python_and_numpy: bytes
    torch_cpu: bytes
    devices: tuple[tuple[ModuleType, int | str, bytes], ...]

    @classmethod
    def capture(cls) -> "RandomState":
        """Return the present state. A GPU that has drawn nothing is left out, as it is before CUDA is initialised."""
        import numpy
        import torch

        devices = [
            (backend, device, backend.get_rng_state(device).numpy().tobytes())
            for backend, device in _device_generators()
            if backend is not torch.cuda or torch.cuda.default_generators[device].get_offset()
        ]
        return cls(
            python_and_numpy=pickle.dumps((random.getstate(), numpy.random.get_state())),
            torch_cpu=torch.get_rng_state().numpy().tobytes(),
            devices=tuple(devices),
        )

    def restore(self) -> None:
        """Give the generators this state."""
        import numpy
        import torch

        for backend, device, state in self.devices:
            backend.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), device)
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch_cpu), dtype=torch.uint8))
        python_state, numpy_state = pickle.loads(self.python_and_numpy)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _device_generators() -> list[tuple[ModuleType, int | str]]:
    """Return each device in use that `torch.manual_seed` also seeds, with its backend module, such as `torch.cuda`."""
    import torch

    generators: list[tuple[ModuleType, int | str]] = []
    if torch.cuda.is_initialized():
        generators += [(torch.cuda, index) for index in range(torch.cuda.device_count())]
    if hasattr(torch, "neuron") and torch.neuron.is_initialized():
        generators.append((torch.neuron, torch.neuron.current_device()))
    if torch.backends.mps.is_available():
        generators.append((torch.mps, "mps"))
    return generators
