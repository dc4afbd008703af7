"""The kinds of device, behind one small interface. Importing this module does not import torch."""

import importlib
import importlib.metadata
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.store.digests import machine_cache

# Dense 16-bit FLOPs a second, and GiB of memory, by a part of the device's name. The first match counts.
GPUS = {
    "H200": (989e12, 141),
    "H100 PCIe": (756e12, 80),
    "H100": (989e12, 80),
    "A100-40": (312e12, 40),
    "A100": (312e12, 80),
    "A10G": (70e12, 22),
    "L40S": (362e12, 44),
    "L4": (121e12, 22),
    "V100": (125e12, 16),
    "T4": (65e12, 15),
}


# What torch's allocators say, and cuBLAS, cuDNN and the Neuron runtime, which allocate for themselves.
OUT_OF_MEMORY_SIGNS: tuple[str, ...] = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
OUT_OF_MEMORY_SIGNS += ("NRT tensor allocation failed", "OOM recovery failed")


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)


def known_gpu(name: str) -> tuple[float, int] | None:
    return next((facts for part, facts in GPUS.items() if part in name), None)


class Device:
    """The CPU, and the interface of the others."""

    name = "cpu"  # as `resources.accelerator` has it
    torch_type = "cpu"
    backend = "gloo"
    resource: str | None = None  # Ray's name for it
    visible: str | None = None  # the variable that lists the devices which a process may use
    files: tuple[str, ...] = ()  # one of these exists on a machine that has it
    fixed_shapes = False  # whether each new tensor shape compiles again
    # Rough, to weigh padding against further passes: FLOPs a second, and the tokens that reading the weights costs.
    usual_flops, weight_tokens = 5e10, 48
    compiler, compiler_variable = "inductor", "TORCHINDUCTOR_CACHE_DIR"

    def environment(self, own: Sequence[str], on_node: Sequence[str], launcher: bool) -> dict[str, str]:
        """The workers of a trial on one node see each other's devices, so that they can talk directly.

        A `launcher` is a trial's only worker, and starts a program that may start ranks of its own.
        """
        return {self.visible: ",".join(sorted(set(on_node), key=lambda x: (len(x), x)))} if self.visible else {}

    def available(self) -> bool:
        return True

    def select(self, own: Sequence[str]) -> Any:
        """Once the process group stands: make this worker's device the current one, and give its torch.device."""
        import torch

        return torch.device("cpu")

    def has_bf16(self) -> bool:
        return False

    def description(self) -> str:
        return self.name

    def peak_flops(self) -> float | None:
        return None

    def memory(self) -> int:
        """In bytes. A CPU worker is taken to have one core's share of the machine's."""
        import psutil

        return int(psutil.virtual_memory().total // (os.cpu_count() or 1))

    def has_run_out(self, error: BaseException) -> bool:
        """Of its own memory, and not of its host's."""
        on_host = isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        return is_out_of_memory(error) and (self.name == "cpu" or not on_host)

    def reseed(self, seed: int | None = None) -> int | None:
        """For a device whose random state cannot be saved: seed it, by default from Python's, and give the seed."""
        return None

    def release(self) -> None:
        """Hand back the memory that a finished trial left."""

    def prepare_compiler(self) -> dict[str, Any]:
        """Gives torch.compile's options. A warm worker sees more shapes than torch's limit allows for."""
        import torch

        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
        return {"backend": self.compiler, "dynamic": False if self.fixed_shapes else None}

    def compiler_cache(self, suggested: Path) -> Path:
        os.environ[self.compiler_variable] = str(suggested)
        return suggested

    def compiler_version(self) -> str:
        return f"inductor-{importlib.metadata.version('torch')}"


class Gpu(Device):
    name, torch_type, backend = "gpu", "cuda", "cpu:gloo,cuda:nccl"
    usual_flops, weight_tokens = 1e14, 300
    resource, visible = "GPU", "CUDA_VISIBLE_DEVICES"
    files = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

    def available(self) -> bool:
        import torch

        return bool(torch.cuda.is_available())

    def select(self, own: Sequence[str]) -> Any:
        import torch

        device = torch.device("cuda", os.environ[self.visible].split(",").index(own[0]) if own else 0)
        torch.cuda.set_device(device)
        return device

    def has_bf16(self) -> bool:
        import torch

        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def description(self) -> str:
        import torch

        return f"gpu ({torch.cuda.get_device_name()})"

    def peak_flops(self) -> float | None:
        return facts[0] if (facts := known_gpu(self.description())) else None

    def memory(self) -> int:
        import torch

        return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)

    def release(self) -> None:
        import torch

        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


class Trainium(Device):
    """Native TorchNeuron. Ray's TorchXLAConfig is never used: it kills processes by name on the whole node."""

    name, torch_type, backend = "trainium", "neuron", "neuron"
    resource, visible = "neuron_cores", "NEURON_RT_VISIBLE_CORES"
    files, fixed_shapes = ("/dev/neuron0",), True
    compiler, compiler_variable = "neuron", "TORCH_NEURONX_NEFF_CACHE_DIR"

    def environment(self, own: Sequence[str], on_node: Sequence[str], launcher: bool) -> dict[str, str]:
        """A member of a process group must see exactly one core. The runtime takes its cache's place at its start."""
        graphs = os.environ.get(self.compiler_variable) or str(machine_cache() / "neuron-graphs")
        return {self.visible: ",".join(own if launcher else own[:1]), self.compiler_variable: graphs}

    def available(self) -> bool:
        try:
            importlib.import_module("torch_neuronx")
        except ImportError:
            return False
        return True

    def select(self, own: Sequence[str]) -> Any:
        import torch

        return torch.device("neuron", torch.neuron.current_device())  # the process group has chosen it

    def has_bf16(self) -> bool:
        return True

    def memory(self) -> int:
        import torch

        return int(torch.neuron.get_device_properties().total_memory)

    def reseed(self, seed: int | None = None) -> int | None:
        """Dropout draws from the core's own generator, which is no part of `get_rng_state`."""
        import torch

        torch.neuron.manual_seed(seed := random.getrandbits(32) if seed is None else seed)
        return seed

    def release(self) -> None:
        import torch

        torch.neuron.empty_cache()

    def compiler_cache(self, suggested: Path) -> Path:
        return Path(os.environ[self.compiler_variable])

    def compiler_version(self) -> str:
        return f"neuron-{importlib.metadata.version('torch-neuronx')}"


DEVICES = {device.name: device for device in (Device(), Gpu(), Trainium())}


def of(torch_device: Any) -> Device:
    return next(device for device in DEVICES.values() if device.torch_type == torch_device.type)
