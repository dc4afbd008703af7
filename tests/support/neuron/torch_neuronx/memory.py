"""Device tensors that share the memory of CPU tensors."""

import ctypes
import warnings

import torch

CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SET = torch.ops.aten.set_.source_Storage_storage_offset
CONTENT = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "neuron"


def point(storage, memory, device):
    storage._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes()))
    storage.memory = memory  # torch keeps a storage's attributes for as long as the storage


def host(tensor):
    memory = getattr(tensor.untyped_storage(), "memory", None) or torch.UntypedStorage(device="cpu")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def follow(tensor, twin, device):
    """Give a device tensor the memory and the layout of one on the CPU."""
    storage = tensor.untyped_storage()
    point(storage, twin.untyped_storage(), device)
    return SET.redispatch(CPU, tensor, storage, twin.storage_offset(), twin.shape, twin.stride())


def wrap(twin, device):
    """Only DLPack makes a tensor with any device index from Python. Its type 12 is the backend that we renamed."""
    capsule = torch.to_dlpack(twin.new_empty(0))
    (ctypes.c_int32 * 4).from_address(CONTENT(capsule, b"dltensor"))[2:] = 12, device.index
    return follow(torch._C._from_dlpack(capsule), twin, device)


def pin(tensor, wanted=True):
    tensor.untyped_storage().pinned = bool(wanted)
    return tensor


def offer_pinning(aten):
    """The real one has pinned memory (csrc/core/NeuronHooksInterface.h), and DDP needs it to find unused weights."""
    plain = torch.library.get_kernel("aten::empty_strided", "CPU")

    def empty(*layout, pin_memory=False, **options):
        return pin(plain.call_boxed(CPU, *layout, **options), pin_memory)

    with warnings.catch_warnings(action="ignore"):  # of the override
        aten.impl("empty_strided", empty, "CPU")
    aten.impl("_pin_memory", lambda x, device=None: pin(x.clone()), "CPU")
    aten.impl("is_pinned", lambda x, device=None: getattr(x.untyped_storage(), "pinned", False), "CPU")


def new_storage(kind, *size, **options):
    """Torch has no allocator for the device, and would crash in a deep copy or a load."""
    if torch.device(options.get("device") or "cpu").type != "neuron":
        return torch._C.StorageBase.__new__(kind, *size, **options)
    return torch.empty(size or 0, dtype=torch.uint8, device="neuron").untyped_storage()


def resize(storage, size, plain=torch.UntypedStorage.resize_):
    """FSDP frees and restores whole weights this way."""
    if storage.device.type != "neuron":
        return plain(storage, size)
    point(storage, plain(storage.memory, size), storage.device)
    return storage
