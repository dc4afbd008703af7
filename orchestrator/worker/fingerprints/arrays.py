"""Lists the parts of NumPy arrays, tensors and pandas objects. Their contents are given as checksums."""

import mmap
from typing import TYPE_CHECKING

from orchestrator.worker.fingerprints.checksums import device_checksum, host_checksums, read_checksum

if TYPE_CHECKING:
    import numpy
    import pandas
    import torch

DEVICES_WITH_INT64 = ("cuda", "mps", "xpu")  # the others' tensors are copied to the host for their checksum


def attributes_of(value: object) -> dict[str, object] | None:
    """Return an object's own `__dict__`, or None if it has none. This runs none of the object's code."""
    try:
        attributes: dict[str, object] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes


def array_parts(array: "numpy.ndarray") -> list[object]:
    """Return an array's layout, and its checksum or else the array that it is a view of.

    For an array of objects, the checksum is of the pointers to them.
    """
    import numpy

    plain = numpy.asarray(array)
    start, stop = numpy.lib.array_utils.byte_bounds(plain)
    parts = [attributes_of(array), array.dtype, plain.shape, plain.strides, plain.flags.writeable, start]
    if isinstance(array.base, numpy.ndarray):  # many views of one array then cost one checksum
        return [*parts, array.base]
    # What is written to a mapped file is no state of this process: a new one would find it there too.
    if isinstance(array, numpy.memmap) and array.mode in ("r", "r+"):
        return parts
    if _is_read_only_memory(array.base):
        return parts
    if isinstance(array.dtype, numpy.dtypes.StringDType):  # its texts lie outside the array's own memory
        return [*parts, *plain.ravel().tolist()]
    return [*parts, host_checksums().checksum(start, stop - start if plain.size else 0)]


def _is_read_only_memory(owner: object) -> bool:
    return isinstance(owner, bytes | mmap.mmap | memoryview) and memoryview(owner).readonly


def objects_in_array(array: "numpy.ndarray") -> list[object]:
    """Return the Python objects that an array points to. A view has none of its own."""
    import numpy

    if not array.dtype.hasobject or isinstance(array.base, numpy.ndarray):
        return []
    objects: list[object] = numpy.asarray(array).ravel(order="K").tolist()
    return objects


def tensor_parts(tensor: "torch.Tensor") -> list[object]:
    """Return a tensor's layout, gradient, hooks and storage.

    Its version counter would not do, since a write through `.data` or through NumPy leaves that as it is.
    """
    import torch

    with torch._C.DisableTorchFunction():
        parts = [tensor.dtype, tensor.device, tensor.requires_grad, tensor._backward_hooks]
        for name, value in (attributes_of(tensor) or {}).items():
            if not name.startswith("_dynamo"):  # torch.compile marks the tensors that it has seen
                parts += [name, value]
        if tensor.is_leaf:
            parts += [tensor.grad, tensor._post_accumulate_grad_hooks]
        if hasattr(type(tensor), "__tensor_flatten__"):  # such as a DTensor, which only wraps other tensors
            inner_names, _ = tensor.__tensor_flatten__()
            return parts + [getattr(tensor, name) for name in inner_names]
        if tensor.is_nested:
            return [*parts, tensor.untyped_storage()]
        parts.append(tuple(tensor.size()))
        if tensor.layout == torch.strided:
            return [*parts, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage()]
        coordinates = tensor.detach().to_sparse_coo()
        dense_pieces = (coordinates._indices(), coordinates._values())
        return parts + [_checksum_of_copy(piece) for piece in dense_pieces]


def _checksum_of_copy(tensor: "torch.Tensor") -> int:
    on_host = tensor.cpu().contiguous()
    return read_checksum(on_host.data_ptr(), on_host.nbytes)


def storage_parts(storage: "torch.UntypedStorage") -> list[object]:
    """Return the checksum of the memory behind some tensors."""
    import torch

    size = storage.nbytes()
    device = storage.device
    if not size or device.type == "meta":
        return [size]
    if device.type == "cpu":
        # A device writes to pinned memory without the kernel's knowledge.
        if torch.cuda.is_initialized() and storage.is_pinned():
            return [size, read_checksum(storage.data_ptr(), size)]
        return [size, host_checksums().checksum(storage.data_ptr(), size)]
    data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    return [size, device_checksum(data) if device.type in DEVICES_WITH_INT64 else _checksum_of_copy(data)]


def frame_parts(frame: "pandas.DataFrame | pandas.Series") -> list[object]:
    """Return the labels and the arrays of a DataFrame or a Series, without the caches that reading it fills."""
    attributes = attributes_of(frame) or {}
    parts = [*frame.axes, frame.attrs, frame.flags.allows_duplicate_labels]
    for name, value in attributes.items():
        if name == "_name" or not name.startswith("_"):
            parts += [name, value]
    for block in frame._mgr.blocks:
        parts += [block.values, block.mgr_locs.as_array.tobytes()]
    return parts


def index_parts(index: "pandas.Index") -> list[object]:
    """Return the names and the labels of a pandas index, without the lookup table that reading it builds."""
    attributes = attributes_of(index) or {}
    return [*index.names, *(attributes.get(name) for name in ("_range", "_levels", "_codes", "_data"))]
