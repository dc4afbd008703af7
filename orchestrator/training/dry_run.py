"""One worker's memory in a real training step, on fake tensors and a fake process group. It needs no device.

The strategy, the loss and the optimizer are the trainer's own. What a driver, NCCL and a kernel's workspace take,
and what the allocator loses to fragments, is not seen.
"""

import contextlib
import dataclasses
import functools
import logging
import textwrap
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.training import devices, optimizers
from orchestrator.training.batches import StepData
from orchestrator.training.config import TrainingConfig
from orchestrator.training.footprint import Footprint
from orchestrator.training.strategies import strategy_class
from orchestrator.training.task import Batch, Measure, Task


@dataclasses.dataclass
class Outline:
    """A recipe's model and its longest batch, without data or weights."""

    model: Callable[[], nn.Module]
    blocks: Callable[[Any], Sequence[nn.Module]]
    batch: Callable[[int], Batch]
    outputs: Callable[[Any, Batch], torch.Tensor]
    measure: Measure  # its first column is the loss
    autocast: bool = True


class _Outlined(Task):
    def __init__(self, outline: Outline) -> None:
        self.outline, self.autocast = outline, outline.autocast

    def build_model(self) -> nn.Module:
        return self.outline.model()

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return self.outline.blocks(model)

    def outputs(self, model: Callable[..., object], batch: Batch) -> torch.Tensor:
        return self.outline.outputs(model, batch)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.outline.measure(outputs, batch)[:, 0].sum()

    def evaluate(self, trainer: Any) -> dict[str, float]:
        raise NotImplementedError("Fake tensors have no values.")

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        raise NotImplementedError("Fake tensors have no values.")


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


class Allocations(TorchDispatchMode):
    """Counts the bytes of every tensor that an operation gives, for as long as its storage lives."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}

    def add(self, *values: Any) -> None:
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor) and id(storage := _local(value).untyped_storage()) not in self._sizes:
                weakref.finalize(storage, self._freed, id(storage))
                self._set(storage)

    def _set(self, storage: torch.UntypedStorage) -> None:
        self.now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _freed(self, key: int) -> None:
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.add(result := operation(*arguments, **(options or {})))
        return result

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees and gathers a block by resizing its storage, which is no operation."""
        plain = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
            plain(storage, size)
            if id(storage) in self._sizes:
                self._set(storage)
            return storage

        with mock.patch.object(torch.UntypedStorage, "resize_", resize), self:
            yield


def _as_on_gpu() -> contextlib.AbstractContextManager[Any]:
    """Fake tensors pose as the CPU's, which keeps other things for the backward pass in these two places."""
    attend, normalize = functional.scaled_dot_product_attention, functional.layer_norm

    def without_dropout(*arguments: Any, **options: Any) -> torch.Tensor:  # with it, a CPU keeps all of the scores
        return attend(*arguments, **options | {"dropout_p": 0.0})

    def in_32_bits(*arguments: Any, **options: Any) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            arguments, options = tree_map_only(torch.Tensor, torch.Tensor.float, (arguments, options))
        return normalize(*arguments, **options)

    return mock.patch.multiple(functional, scaled_dot_product_attention=without_dropout, layer_norm=in_32_bits)


@contextlib.contextmanager
def _fake_group(workers: int) -> Iterator[Any]:
    """Gives the mesh, which is made of real tensors."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    try:
        yield init_device_mesh("cpu", (workers,))
    finally:
        dist.destroy_process_group()


def _make_fake(model: nn.Module) -> None:
    """Tied weights stay tied."""
    empty = functools.cache(lambda x: nn.Parameter(torch.empty(x.shape, dtype=x.dtype), x.requires_grad))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, empty(parameter))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def measure(config: TrainingConfig, outline: Outline, workers: int, accelerator: str, device_bytes: float) -> Footprint:
    """The peak is that of a step after the first, or of an evaluation if that is higher."""
    for name in {config.train.strategy, config.optimizer.algorithm} & {"pipeline", "adamw8bit"}:
        raise SpecError(f"A dry run cannot follow {name}, which looks at its tensors' values.")
    try:
        return _step(config, _Outlined(outline), workers, accelerator, device_bytes)
    except (RuntimeError, ValueError, TrialError) as error:
        raise SpecError(f"A dry run cannot follow this model: {textwrap.shorten(str(error), 200)}") from None


def _step(config: TrainingConfig, task: _Outlined, workers: int, accelerator: str, device_bytes: float) -> Footprint:
    options, outline, allocations = config.train, task.outline, Allocations()
    passes = min(-(-options.batch_size // (workers * options.pass_size(workers))), 2)  # a third adds nothing
    with torch.device("meta"):
        model = task.build_model()
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(_fake_group(workers))
        stack.enter_context(mock.patch.object(devices.Device, "memory", lambda _: device_bytes))
        stack.enter_context(mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_as_on_gpu() if accelerator != "cpu" else contextlib.nullcontext())
        stack.enter_context(mock.patch.object(model, "to"))  # torch cannot move a fake parameter, even nowhere
        _make_fake(model)
        matrices = optimizers.block_matrices(model, task.blocks(model))
        # DDP's buckets are the gradients themselves, so one worker alone stands for it.
        size = workers if options.sharded else 1
        trial: Any = SimpleNamespace(device=torch.device("cpu"), rank=0, world_size=size, cached=lambda *_: mesh)
        peers: Any = SimpleNamespace(gather=lambda value: [value])
        precision = config.precision(accelerator, has_bf16=True)
        strategy = strategy_class(options.strategy)(config, task, model, trial, peers, precision)
        allocations.add([*model.parameters(), *model.buffers()])
        weights, optimizer_bytes = allocations.now, 0
        stack.enter_context(allocations.counting())
        if options.duration != "0 steps":
            parameters = list(strategy.trainable().values())
            optimizer = optimizers.build_optimizer(strategy.trainable(), config.optimizer, matrices)
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.zero_grad()
            optimizer_bytes, buckets = allocations.now - weights, workers > 1 and not options.sharded
            for parameter in parameters if buckets else ():
                parameter.grad = torch.zeros_like(parameter)
            batches = [outline.batch(options.pass_size(workers))] * passes
            model.train()
            strategy.accumulate(StepData(batches, passes, 0, 0, 0, 2), 1, lambda loss: loss)
            strategy.clip(parameters, options.grad_clip)
            optimizer.step()
            optimizer.zero_grad(set_to_none=not buckets)
        if options.eval_every != "never":
            model.eval()
            with torch.no_grad():
                strategy.measure(outline.batch(options.eval_size(workers)), outline.measure)
    return Footprint(allocations.peak, weights, optimizer_bytes)
