"""Leaves pretrained weights in their files until they are needed, so that a model can be sharded block by block.

The files are memory-mapped, so all workers of a node share one copy in its page cache.
"""

from collections.abc import Iterable, Sequence

import torch
from safetensors.torch import load_file
from torch import nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only


class MappedTensor(torch.Tensor):
    """A read-only tensor that stands for one in a file, in another dtype. Each use converts it anew."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    stored: torch.Tensor

    def __new__(cls, stored: torch.Tensor, dtype: torch.dtype) -> "MappedTensor":
        self = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=dtype, device="cpu")
        self.stored = stored
        return self

    def read(self) -> torch.Tensor:
        """Return a plain tensor with these values, in memory of its own."""
        return self.stored.to(self.dtype, copy=True)

    @classmethod
    def __torch_dispatch__(
        cls,
        operation: OpOverload,
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Run an operation on temporary copies of the mapped tensors. Detaching or aliasing one reads nothing."""
        first_argument = args[0]
        if operation in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return MappedTensor(first_argument.stored, first_argument.dtype)
        if operation._schema.is_mutable and isinstance(first_argument, MappedTensor):
            raise RuntimeError(f"{operation} would write to a weight that has not been read from its file.")
        plain_args, plain_kwargs = tree_map_only(MappedTensor, MappedTensor.read, (args, kwargs or {}))
        return operation(*plain_args, **plain_kwargs)


def open_files(files: Iterable[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Return the tensors in safetensors files by name, with each floating-point matrix as a MappedTensor.

    The other tensors are small, and transformers keeps some of them in a dtype of its own choice.
    """
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        for name, tensor in load_file(file).items():
            is_matrix = tensor.is_floating_point() and tensor.ndim > 1
            tensors[name] = MappedTensor(tensor, dtype) if is_matrix else tensor
    return tensors


def read_into_memory(module: nn.Module, except_for: Iterable[nn.Module] = ()) -> None:
    """Turn a module's mapped tensors into plain ones. That happens in place, so that tied weights stay tied."""
    excepted_ids = {id(tensor) for submodule in except_for for tensor in _tensors_of(submodule)}
    for tensor in _tensors_of(module):
        if isinstance(tensor, MappedTensor) and id(tensor) not in excepted_ids:
            plain = tensor.read()
            if isinstance(tensor, nn.Parameter):
                plain = nn.Parameter(plain, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, plain)


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
