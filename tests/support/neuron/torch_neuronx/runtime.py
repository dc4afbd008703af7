"""Which cores a process holds, and from when."""

import fcntl
import hashlib
import os
from pathlib import Path

CORES = 8  # of the machine
MEMORY = 24 * 2**30  # of one core of a Trn2
held = []  # the runtime has started once this has a core
forked = False
first, local_size = 0, None  # a process group sets these
current = 0
cache, compiled = None, set()


def visible():
    spans = [part.split("-") for part in (os.environ.get("NEURON_RT_VISIBLE_CORES") or f"0-{CORES - 1}").split(",")]
    return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]


def claim(names):
    """Until the process ends, since nothing closes the runtime sooner (csrc/core/NeuronBindings.cpp)."""
    folder, files = os.environ.get("NEURON_STANDIN_LOCKS"), []
    for name in names if folder else ():
        files.append(os.open(Path(folder, name), os.O_CREAT | os.O_RDWR))
        try:
            fcntl.flock(files[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            for file in files:
                os.close(file)
            raise RuntimeError(f"Failed to initialize Neuron Runtime: another process holds {name}") from None


def start():
    """The first tensor does this (csrc/core/allocator/NeuronCachingAllocator.cpp). Counting and choosing do not."""
    global cache
    if forked:  # __init__.py
        raise RuntimeError("The Neuron runtime cannot be used in a forked subprocess")
    if not held:
        claim(f"core-{core}" for core in visible())
        held.extend(visible())
        # Read once, as the runtime builds its caches (csrc/core/cache/PersistentCacheBackend.cpp).
        cache = os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR")


def own(index):
    """In a group, a process has only the device whose index is its local rank (csrc/core/NeuronDevice.cpp)."""
    index = current if index is None else index
    if not first <= index < first + len(held or visible()):
        raise ValueError(f"Device index {index} is out of range for this process, whose first is {first}")
    return index


def note_graph(key):
    """Each operation compiles anew for each shape. An empty file stands for the result."""
    if cache and key not in compiled:
        compiled.add(key)
        Path(cache).mkdir(parents=True, exist_ok=True)
        Path(cache, hashlib.sha256(key.encode()).hexdigest()[:16] + ".neff").touch()


def _after_fork():
    global forked
    forked = bool(held)


os.register_at_fork(after_in_child=_after_fork)
