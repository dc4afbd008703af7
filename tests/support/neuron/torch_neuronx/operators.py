"""Runs each operation of the device on the CPU."""

import contextlib
import functools
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import memory, runtime
from .python_ops.nki_kernels import rng_state

# These only describe memory, so torch's own kernels serve any device.
VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
COPIES = {"copy_", "_to_copy", "empty", "empty_strided", "resize_"}
INDEXED = {"index", "index_put_", "_index_put_impl_"}
# The common part of CUDA's lists, which csrc/amp/autocast_mode.cpp takes over.
LOW = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
FULL = "layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss binary_cross_entropy_with_logits exp log rsqrt pow.Tensor_Scalar sum sum.dim_IntList"
_libraries = []  # registrations last as long as these


def run(op, *arguments, **options):
    name = op._opname
    if name in VIEWS:
        return op.redispatch(memory.CPU, *arguments, **options)
    runtime.start()
    torch._C._set_multithreading_enabled(False)  # autograd has a thread for device 0 only
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    twins = {id(x): (x, memory.host(x)) for x in tensors if memory.on_device(x)}
    if name not in COPIES:
        _check_devices(op, [arguments[0], *arguments[2:]] if name in INDEXED else tensors)
        runtime.note_graph(f"{op} {[(x.shape, x.dtype) for x in tensors]}")
    target = options.get("device") or next(x for x, _ in twins.values()).device
    if target.type == "neuron":
        # Torch has already made neuron:0 of .to("neuron"), since it cannot ask us for the current device.
        target = torch.device("neuron", runtime.own((target.index or None) if name == "_to_copy" else target.index))
        options |= {"device": "cpu"} if "device" in options else {}
    if (
        name.startswith("empty")
        and math.prod(arguments[0]) * (options.get("dtype") or torch.float32).itemsize > runtime.MEMORY
    ):
        raise RuntimeError("OOM recovery failed: NRT tensor allocation failed")  # csrc/core/utils/ErrorRecovery.cpp
    options |= {"non_blocking": False} if "non_blocking" in options else {}
    arguments, options = tree_map(lambda x: twins[id(x)][1] if id(x) in twins else x, (arguments, options))
    with rng_state._drawing() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        results = op(*arguments, **options)
    given = {id(twin): x for x, twin in twins.values()}

    def back(result):
        if name not in COPIES:
            narrow(result)
        if (tensor := given.get(id(result))) is None:
            return memory.wrap(result, target) if target.type == "neuron" and name != "copy_" else result
        return tensor if tensor.shape == result.shape else memory.follow(tensor, result, tensor.device)

    return tree_map_only(torch.Tensor, back, results)


def narrow(tensor):
    """The device stores 64 bits, but computes in 32 without a word (csrc/core/dispatch/DtypeUtils.cpp)."""
    if dtype := {torch.float64: torch.float32, torch.int64: torch.int32}.get(tensor.dtype):
        tensor.copy_(tensor.to(dtype))


def _check_devices(op, values):
    if any(isinstance(x, torch.Tensor) and x.ndim and not memory.on_device(x) for x in values):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got both neuron and cpu")


def _autocast(op, low, *arguments, **options):
    dtype = torch.get_autocast_dtype("neuron") if low else torch.float32

    def cast(x):
        return x.to(dtype) if memory.on_device(x) and x.is_floating_point() and x.dtype != torch.float64 else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*tree_map(cast, arguments), **tree_map(cast, options))


def _find(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def register():
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((every, aten))
    every.fallback(run, "PrivateUse1")
    # Torch would take these apart, or ask for kernels that the CPU does not have.
    for name in ("copy_", "_to_copy", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
        aten.impl(name, functools.partial(run, _find(name)), "PrivateUse1")
    aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    # As in csrc/aten/NeuronNativeFunctions.cpp, so that a module keeps its parameters, and its ties, when it moves.
    aten.impl("_has_compatible_shallow_copy_type", lambda *pair: not any(x.is_meta for x in pair), "PrivateUse1")
    memory.offer_pinning(aten)
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*LOW.split(), *FULL.split()):
        aten.impl(name, functools.partial(_autocast, _find(name), name in LOW.split()), "AutocastPrivateUse1")
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = memory.new_storage, memory.resize
