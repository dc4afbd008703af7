"""The generator on the device, from which dropout draws (python_ops/torch_mlir/ops/dropout.py and random.py).

`torch.neuron.get_rng_state` does not cover it. Only the two functions here do, as in the real file of this name.
"""

import contextlib

import torch

NUM_RNG_SEEDS = 6
_has_nki_rng = True
_words = [0] * NUM_RNG_SEEDS


def get_rng_state():
    return torch.tensor(_words, dtype=torch.uint32, device="neuron")


def set_rng_state(seed):
    if seed.device.type != "neuron" or seed.shape != (1, NUM_RNG_SEEDS):
        raise RuntimeError(f"The state must be on the device, with the shape (1, {NUM_RNG_SEEDS})")
    _words[:] = seed.cpu().view(torch.uint32)[0].tolist()


def _seed(seed):
    _words[:] = [seed % 2**32] + [0] * (NUM_RNG_SEEDS - 1)


@contextlib.contextmanager
def _drawing():
    """Lends the CPU's generator to one operation."""
    before = torch.default_generator.get_state()
    _words[1] += 1
    torch.default_generator.manual_seed(hash(tuple(_words)))
    try:
        yield
    finally:
        torch.default_generator.set_state(before)
