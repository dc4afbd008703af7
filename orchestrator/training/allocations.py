"""Counts the memory that tensors take. It works for fake tensors too, which no allocator ever sees."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class AllocationCounter(TorchDispatchMode):
    """Counts the bytes of every tensor that an operation returns, for as long as its storage lives."""

    def __init__(self) -> None:
        super().__init__()
        self.current = 0
        self.peak = 0
        self._bytes_by_storage_id: dict[int, int] = {}

    def add(self, *values: object) -> None:
        """Count the tensors in these values, which may be nested. A sharded one counts with this worker's shard."""
        for value in tree_leaves(values):
            if not isinstance(value, torch.Tensor):
                continue
            storage = getattr(value, "_local_tensor", value).untyped_storage()
            if id(storage) not in self._bytes_by_storage_id:
                weakref.finalize(storage, self._forget, id(storage))
                self._update(storage)

    def _update(self, storage: torch.UntypedStorage) -> None:
        """Count a storage at its present size, in place of any size that it had before."""
        self.current += storage.nbytes() - self._bytes_by_storage_id.get(id(storage), 0)
        self._bytes_by_storage_id[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.current)

    def _forget(self, storage_id: int) -> None:
        self.current -= self._bytes_by_storage_id.pop(storage_id)

    def __torch_dispatch__(
        self,
        operation: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = operation(*args, **(kwargs or {}))
        self.add(result)
        return result

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the results of all operations in this context, and follow storages that are resized.

        FSDP frees and gathers a block by resizing its storage, which torch does not dispatch as an operation.
        """
        original_resize = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            original_resize(storage, size)
            if id(storage) in self._bytes_by_storage_id:
                self._update(storage)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", resize), self:
            yield
