"""Pretrained weights that stay in their files until they are read, so that a model is sharded block by block.

The files are memory-mapped, so all workers of a node share one copy in its page cache.
"""

from collections.abc import Iterable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_map_only


class Mapped(torch.Tensor):
    """A file's tensor in another type. Each use converts it anew, and keeps nothing."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    stored: torch.Tensor

    def __new__(cls, stored: torch.Tensor, dtype: torch.dtype) -> "Mapped":
        self = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=dtype, device="cpu")
        self.stored = stored
        return self

    def read(self) -> torch.Tensor:
        return self.stored.to(self.dtype, copy=True)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        first = arguments[0]
        if operation in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return Mapped(first.stored, first.dtype)
        if operation._schema.is_mutable and isinstance(first, Mapped):
            raise RuntimeError(f"{operation} would write to a weight that has not been read from its file.")
        arguments, options = tree_map_only(Mapped, Mapped.read, (arguments, options or {}))
        return operation(*arguments, **options)


def open_files(files: Iterable[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Only matrices wait. The rest is small, and transformers keeps some of it in a type of its own choice."""
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return {name: Mapped(x, dtype) if x.is_floating_point() and x.ndim > 1 else x for name, x in tensors.items()}


def read(module: nn.Module, but: Iterable[nn.Module] = ()) -> None:
    """In place, so that tied weights stay tied."""
    spared = {id(tensor) for part in but for tensor in (*part.parameters(), *part.buffers())}
    for tensor in (*module.parameters(), *module.buffers()):
        if isinstance(tensor, Mapped) and id(tensor) not in spared:
            whole = tensor.read()
            whole = nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole
            torch.utils.swap_tensors(tensor, whole)
