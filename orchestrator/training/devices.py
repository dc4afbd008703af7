"""Puts the kinds of device behind one small interface. Importing this module does not import torch."""

import glob
import importlib
import importlib.metadata
import math
import os
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.errors import SweepError
from orchestrator.store.digests import machine_cache

if TYPE_CHECKING:
    import torch


class GpuModel(NamedTuple):
    """What the data sheet says of one model of GPU."""

    peak_flops: float  # dense, in 16 bits, in a second
    memory_gib: int


# Each is found by a part of the device's name. The first match counts.
GPU_MODELS = {
    "H200": GpuModel(peak_flops=989e12, memory_gib=141),
    "H100 PCIe": GpuModel(peak_flops=756e12, memory_gib=80),
    "H100": GpuModel(peak_flops=989e12, memory_gib=80),
    "A100-40": GpuModel(peak_flops=312e12, memory_gib=40),
    "A100": GpuModel(peak_flops=312e12, memory_gib=80),
    "A10G": GpuModel(peak_flops=70e12, memory_gib=22),
    "L40S": GpuModel(peak_flops=362e12, memory_gib=44),
    "L4": GpuModel(peak_flops=121e12, memory_gib=22),
    "V100": GpuModel(peak_flops=125e12, memory_gib=16),
    "T4": GpuModel(peak_flops=65e12, memory_gib=15),
}
# What torch's allocators say, and cuBLAS, cuDNN and the Neuron runtime, which allocate for themselves.
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "_STATUS_ALLOC_FAILED",
    "NRT tensor allocation failed",
    "OOM recovery failed",
)
RECOMPILE_LIMIT = 128  # a worker that runs many trials sees more shapes than torch's own limit allows for

# On ROCm, torch reads the second in preference to the first.
GPU_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
NO_DEVICES = ("", "-1", "NoDevFiles")  # values of such a variable that hide all. The last is Slurm's
NVIDIA_GPU_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so*")
# What CUDA and ROCm say when a build has no code that a GPU can run.
NO_KERNEL_MESSAGES = ("no kernel image", "kernel image is invalid", "invalid device function", "unsupported toolchain")
OLDER_BUILD_ADVICE = "install torch's CUDA 12.6 build, from https://download.pytorch.org/whl/cu126"


class UnusableDevice(SweepError):
    """This node's torch cannot use the kind of device that a trial has taken, and trying again would not help."""

    OPENING = "torch cannot use the"  # by these words `sweep doctor` knows the error in a sweep's failure

    def __init__(self, device: str, cause: str) -> None:
        super().__init__(
            f"{self.OPENING} {device} that the trial has taken. {cause} "
            "To train on the CPU, set `resources.accelerator: cpu`."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error says that a device or its host has run out of memory."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)


def known_gpu(name: str) -> GpuModel | None:
    """Return the speed and memory of the GPU with this name, or None if it is not a model that we know."""
    return next((model for name_part, model in GPU_MODELS.items() if name_part in name), None)


class Device:
    """The CPU, and the interface of the other kinds of device.

    Attributes:
        name: Its name in `resources.accelerator`.
        torch_type: The type of its torch.device.
        backend: Its backend for torch.distributed.
        resource: Ray's name for it.
        visible: The environment variable that lists the devices which a process may use.
        files: Device files, of which at least one exists on a machine that has it.
        fixed_shapes: Whether each new tensor shape is compiled again.
        typical_flops: A rough speed, in FLOPs a second, by which padding is weighed against further passes.
        weight_read_tokens: Roughly how many tokens' computation takes as long as reading the weights once.
        roomy_row_tokens: The most tokens in a row of examples, above which a pass only gets slower.
        compiler: Its backend for torch.compile.
        compiler_cache_variable: The environment variable that names the compiler's cache folder.
    """

    name = "cpu"
    torch_type = "cpu"
    backend = "gloo"
    resource: str | None = None
    visible: str | None = None
    files: tuple[str, ...] = ()
    fixed_shapes = False
    typical_flops = 5e10
    weight_read_tokens = 48
    roomy_row_tokens: float = 768  # larger tensors fall out of its caches
    compiler = "inductor"
    compiler_cache_variable = "TORCHINDUCTOR_CACHE_DIR"

    def environment(self, worker_ids: Sequence[str], node_ids: Sequence[str], launcher: bool) -> dict[str, str]:
        """Return the environment variables that a worker needs before it uses its device.

        A trial's workers on one node see each other's devices, so that they can talk directly.

        Args:
            worker_ids: The ids of this worker's devices.
            node_ids: The ids of the devices of all the trial's workers on this node.
            launcher: Whether this is a trial's only worker, and starts a program that may start ranks of its own.
        """
        if not self.visible:
            return {}
        in_numeric_order = sorted(set(node_ids), key=lambda device_id: (len(device_id), device_id))
        return {self.visible: ",".join(in_numeric_order)}

    def hiding_gpus(self, set_by_user: Collection[str]) -> dict[str, str]:
        """Return the environment variables that keep a trial on this kind of device from GPUs that it has not taken.

        `set_by_user` names the variables under `resources.env`. If they say which GPUs are visible, that holds.
        """
        is_users_choice = any(name in set_by_user for name in GPU_VISIBILITY_VARIABLES)
        if self.resource == "GPU" or is_users_choice:
            return {}
        return dict.fromkeys(GPU_VISIBILITY_VARIABLES, "")

    def is_present(self) -> bool:
        """Tell whether this process can see a device of this kind, whether or not torch can use it."""
        return True

    def why_unusable(self) -> str | None:
        """Return why torch cannot use this kind of device here, or None if it can. This takes nothing on a device."""
        return None

    def available(self) -> bool:
        """Tell whether torch can use this kind of device here."""
        return self.why_unusable() is None

    def select(self, worker_ids: Sequence[str]) -> "torch.device":
        """Make this worker's device the current one, and return it. The process group must already exist.

        Raises UnusableDevice if torch turns out to have no kernels for it.
        """
        import torch

        return torch.device("cpu")

    def has_bf16(self) -> bool:
        """Tell whether the current device computes in bfloat16 natively."""
        return False

    def description(self) -> str:
        """Return a name for the current device that includes its model, where that is known."""
        return self.name

    def peak_flops(self) -> float | None:
        """Return the current device's peak speed in FLOPs a second, or None if that is unknown."""
        return None

    def memory(self) -> int:
        """Return the current device's memory in bytes. For a CPU worker, that is the host's memory per core."""
        import psutil

        return int(psutil.virtual_memory().total // (os.cpu_count() or 1))

    def has_run_out(self, error: BaseException) -> bool:
        """Tell whether an error says that this device itself has run out of memory, and not only its host."""
        is_host_memory = isinstance(error, MemoryError) or "CPUAllocator" in str(error)
        return is_out_of_memory(error) and (self.name == "cpu" or not is_host_memory)

    def reseed(self, seed: int | None = None) -> int | None:
        """Seed the device's generator if its state cannot be saved, and return the seed. Otherwise return None.

        By default the seed is drawn from Python's generator, whose state checkpoints do hold.
        """
        return None

    def release(self) -> None:
        """Hand back the memory that a finished trial has left behind."""

    def prepare_compiler(self) -> dict[str, object]:
        """Raise torch's limit on recompilations, and return the options for torch.compile."""
        import torch

        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
        return {"backend": self.compiler, "dynamic": False if self.fixed_shapes else None}

    def use_compiler_cache(self, suggested: Path) -> Path:
        """Have the compiler cache its graphs in the suggested folder if it can. Return the folder that it will use."""
        os.environ[self.compiler_cache_variable] = str(suggested)
        return suggested

    def compiler_version(self) -> str:
        """Return the compiler's name and version, under which its cache is stored."""
        return f"inductor-{importlib.metadata.version('torch')}"


class Gpu(Device):
    """A GPU that torch reaches as `cuda`."""

    name = "gpu"
    torch_type = "cuda"
    backend = "cpu:gloo,cuda:nccl"
    resource = "GPU"
    visible = "CUDA_VISIBLE_DEVICES"
    files = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    typical_flops = 1e14
    weight_read_tokens = 300
    roomy_row_tokens = math.inf

    def is_present(self) -> bool:
        if os.environ.get(self.visible) in NO_DEVICES:
            return False
        # Many laptops have AMD's device file for their display, so it counts only beside a build for ROCm.
        has_amd_gpu = os.path.exists("/dev/kfd") and "rocm" in importlib.metadata.version("torch")
        return has_amd_gpu or any(glob.glob(pattern) for pattern in NVIDIA_GPU_FILES)

    def why_unusable(self) -> str | None:
        import torch

        if not torch.version.cuda and not torch.version.hip:
            return f"torch {torch.__version__} is a build for the CPU only. Install a build for CUDA or ROCm."
        try:
            torch.cuda.init()  # unlike `is_available`, this says what is wrong
        except Exception as error:
            if "too old" in str(error):
                return (
                    f"The node's NVIDIA driver is too old for torch {torch.__version__}, which is built for CUDA "
                    f"{torch.version.cuda}. CUDA 13 needs driver 580. Update the driver, or {OLDER_BUILD_ADVICE}."
                )
            visible_ids = os.environ.get(self.visible, "")
            return f"It finds no GPU with {self.visible}={visible_ids}, and says: {_first_line(error)}."
        return None

    def select(self, worker_ids: Sequence[str]) -> "torch.device":
        import torch

        index = os.environ[self.visible].split(",").index(worker_ids[0]) if worker_ids else 0
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        self._run_first_kernel(device)
        return device

    def _run_first_kernel(self, device: "torch.device") -> None:
        """Raise UnusableDevice if torch has no kernels for a GPU, which shows only when one is run."""
        import torch

        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            if not any(message in str(error) for message in NO_KERNEL_MESSAGES):
                raise  # it may pass, as when the memory is still held by a worker that is ending
            major, minor = torch.cuda.get_device_capability(device)
            cause = (
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, whose compute "
                f"capability is {major}.{minor}. Install a build that has them. For a V100, {OLDER_BUILD_ADVICE}."
            )
            raise UnusableDevice(self.name, cause) from None

    def has_bf16(self) -> bool:
        import torch

        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def description(self) -> str:
        import torch

        return f"gpu ({torch.cuda.get_device_name()})"

    def peak_flops(self) -> float | None:
        model = known_gpu(self.description())
        return model.peak_flops if model else None

    def memory(self) -> int:
        import torch

        return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)

    def release(self) -> None:
        import torch

        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


class Trainium(Device):
    """A NeuronCore, through native TorchNeuron.

    Ray's TorchXLAConfig is never used, because it kills processes by name on the whole node.
    """

    name = "trainium"
    torch_type = "neuron"
    backend = "neuron"
    resource = "neuron_cores"
    visible = "NEURON_RT_VISIBLE_CORES"
    files = ("/dev/neuron0",)
    fixed_shapes = True
    compiler = "neuron"
    compiler_cache_variable = "TORCH_NEURONX_NEFF_CACHE_DIR"

    def environment(self, worker_ids: Sequence[str], node_ids: Sequence[str], launcher: bool) -> dict[str, str]:
        cores = worker_ids if launcher else worker_ids[:1]  # a member of a process group must see exactly one core
        # The runtime reads the place of its cache only when it starts, so that is chosen here.
        cache_folder = os.environ.get(self.compiler_cache_variable) or str(machine_cache() / "neuron-graphs")
        return {self.visible: ",".join(cores), self.compiler_cache_variable: cache_folder}

    def is_present(self) -> bool:
        return any(os.path.exists(file) for file in self.files)

    def why_unusable(self) -> str | None:
        try:
            importlib.import_module("torch_neuronx")
        except (ImportError, OSError) as error:
            return f"torch_neuronx cannot be imported: {_first_line(error)}. Install the extra `trainium`."
        return None

    def select(self, worker_ids: Sequence[str]) -> "torch.device":
        import torch

        return torch.device("neuron", torch.neuron.current_device())  # the process group has chosen it

    def has_bf16(self) -> bool:
        return True

    def memory(self) -> int:
        import torch

        return int(torch.neuron.get_device_properties().total_memory)

    def reseed(self, seed: int | None = None) -> int | None:
        """Seed the core's own generator. Dropout draws from it, but it is no part of `get_rng_state`."""
        import torch

        if seed is None:
            seed = random.getrandbits(32)
        torch.neuron.manual_seed(seed)
        return seed

    def release(self) -> None:
        import torch

        torch.neuron.empty_cache()

    def use_compiler_cache(self, suggested: Path) -> Path:
        return Path(os.environ[self.compiler_cache_variable])

    def compiler_version(self) -> str:
        return f"neuron-{importlib.metadata.version('torch-neuronx')}"


DEVICES = {device.name: device for device in (Device(), Gpu(), Trainium())}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ")


def of(torch_device: "torch.device") -> Device:
    """Return the kind of device that a torch.device is."""
    return next(device for device in DEVICES.values() if device.torch_type == torch_device.type)
