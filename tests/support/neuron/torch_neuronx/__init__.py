"""A stand-in for native TorchNeuron: a `neuron` device that computes on the CPU and keeps the real package's rules.

With its parent folder on PYTHONPATH, `import torch` loads it. It changes torch for good, so use it in subprocesses.
The comments name files under torch_neuronx/ in github.com/aws-neuron/torch-neuronx. Where the versions there differ,
this demands what satisfies them all.

NEURON_STANDIN_LOCKS  A folder that stands for one machine. Without it, processes do not keep each other from a core.
NEURON_STANDIN_EFA    Set it to allow send and recv.
"""


def _autoload():
    """Defined first: when this package is imported before torch, torch calls it from within the import below."""


def _compile(graph, inputs, **options):
    """Inductor has no code for the device, and this takes only fixed shapes (neuron_dynamo_backend/fx/passes/)."""
    if any(isinstance(x, torch.SymInt) for x in inputs):
        raise RuntimeError("The neuron backend needs static shapes")
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


import torch  # noqa: E402
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend  # noqa: E402

from . import distributed, neuron, operators, runtime  # noqa: E402
from .neuron import current_device, device_count, empty_cache, set_device, synchronize  # noqa: E402, F401

_lazy_init, is_neuron_runtime_initialized = runtime.start, neuron.is_initialized

_setup_privateuseone_for_python_backend("neuron", neuron)
# A backend in Python cannot give torch its own device guard, which these would ask.
torch._C._accelerator_setDeviceIndex, torch._C._accelerator_getDeviceIndex = set_device, current_device
torch._C._accelerator_synchronizeDevice = synchronize
operators.register()
distributed.register()
