"""Measures one worker's memory in a real training step, on fake tensors and a fake process group, without a device.

The strategy, the loss and the optimizer are the trainer's own. The measurement leaves out the memory of the GPU's
driver, of NCCL and of kernels' workspaces, and what the allocator loses to fragmentation.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.training import devices, durations, optimizers
from orchestrator.training.allocations import AllocationCounter
from orchestrator.training.batches import StepData
from orchestrator.training.config import TrainingConfig
from orchestrator.training.examples import Batch, Measure
from orchestrator.training.footprint import Footprint
from orchestrator.training.peers import Peers
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.strategies import Strategy
from orchestrator.training.strategy_factory import strategy_class
from orchestrator.training.task import Task
from orchestrator.trial.trial import Trial

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

MAX_PASSES = 2  # a step's third pass needs no more memory than its second


@dataclasses.dataclass
class Outline:
    """A recipe's model and its longest batch, without data or weights."""

    model: Callable[[], nn.Module]  # builds the model
    blocks: Callable[[nn.Module], Sequence[nn.Module]]  # as `Task.blocks`
    batch: Callable[[int], Batch]  # returns a batch of so many examples
    outputs: Callable[[nn.Module, Batch], torch.Tensor]  # as `Task.outputs`
    measure: Measure  # its first column is the loss
    autocast: bool = True
    loss: Callable[[torch.Tensor, Batch], torch.Tensor] | None = None  # as `Task.loss`, if `measure` does not give it


class _OutlineTask(Task):
    """A task that is made from an outline, and has only what a strategy needs."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.autocast = outline.autocast

    def build_model(self) -> nn.Module:
        return self.outline.model()

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return self.outline.blocks(model)

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self.outline.outputs(model, batch)

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.outline.loss:
            return self.outline.loss(outputs, batch)
        return self.outline.measure(outputs, batch)[:, 0].sum()

    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        raise NotImplementedError("Fake tensors have no values.")

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        raise NotImplementedError("Fake tensors have no values.")


def measure(config: TrainingConfig, outline: Outline, workers: int, accelerator: str, device_bytes: float) -> Footprint:
    """Return the memory that rank 0 needs, or raise SpecError if this configuration cannot run on fake tensors.

    The peak is that of a training step in which the optimizer's state already exists, or of an evaluation if that is
    higher. `device_bytes` is the size of the device to assume, on which the default of `train.reduce_gradients`
    depends.
    """
    for name in (config.train.strategy, config.optimizer.algorithm):
        if name in ("pipeline", "adamw8bit"):
            raise SpecError(f"A dry run cannot follow {name}, which looks at its tensors' values.")
    try:
        return _measure_on_fake_tensors(config, outline, workers, accelerator, device_bytes)
    except (RuntimeError, ValueError, TrialError) as error:
        raise SpecError(f"A dry run cannot follow this model: {textwrap.shorten(str(error), 200)}") from None


def _measure_on_fake_tensors(
    config: TrainingConfig, outline: Outline, workers: int, accelerator: str, device_bytes: float
) -> Footprint:
    """Count the allocations of the weights, the optimizer's state, a training step and an evaluation."""
    options = config.train
    task = _OutlineTask(outline)
    with torch.device("meta"):
        model = task.build_model()
    with (
        _fake_group(workers) as mesh,
        _fake_device(accelerator, device_bytes),
        mock.patch.object(model, "to"),  # torch cannot move a fake parameter, not even to where it already is
    ):
        _make_tensors_fake(model)
        matrices = optimizers.block_matrices(model, task.blocks(model))
        strategy = _build_strategy(config, task, model, mesh, workers, accelerator)
        counter = AllocationCounter()
        counter.add([*model.parameters(), *model.buffers()])
        weight_bytes = counter.current
        optimizer_bytes = 0
        with counter.counting():
            if options.duration != durations.ZERO:
                optimizer = _optimizer_with_state(strategy, matrices)
                optimizer_bytes = counter.current - weight_bytes
                batch = outline.batch(_largest_pass(strategy, outline, workers))
                _train_one_step(strategy, optimizer, batch, workers)
            if options.eval_every != "never":
                model.eval()
                with torch.no_grad():
                    strategy.measure(outline.batch(options.eval_size(workers)), outline.measure)
    return Footprint(peak=counter.peak, weights=weight_bytes, optimizer=optimizer_bytes)


def _build_strategy(
    config: TrainingConfig, task: Task, model: nn.Module, mesh: "DeviceMesh", workers: int, accelerator: str
) -> Strategy:
    """Return the spec's strategy as rank 0 would have it, with minimal fakes for the trial and its peers."""
    # DDP's buckets are the gradients themselves, so a single worker needs as much memory as one under DDP.
    world_size = workers if config.train.sharded else 1
    trial = SimpleNamespace(device=torch.device("cpu"), rank=0, world_size=world_size, cached=lambda *_: mesh)
    peers = SimpleNamespace(gather=lambda value: [value])
    precision = config.precision(accelerator, has_bf16=True)
    return strategy_class(config.train.strategy)(config, task, model, cast(Trial, trial), cast(Peers, peers), precision)


def _largest_pass(strategy: Strategy, outline: Outline, workers: int) -> int:
    """Return the most examples in a training pass. Where the spec leaves recomputing open, it has those that fit."""
    pass_size = strategy.options.pass_size(workers)
    if strategy.options.activation_checkpointing is not None:
        return pass_size
    fitting = int(strategy.max_pass_tokens) // outline.batch(1)["input_ids"].numel()
    return max(min(pass_size, fitting), 1)


def _optimizer_with_state(strategy: Strategy, matrices: Collection[str]) -> torch.optim.Optimizer:
    """Return the spec's optimizer after a first update, at which it allocates its state."""
    optimizer = optimizers.build_optimizer(strategy.trainable_parameters(), strategy.config.optimizer, matrices)
    _allocate_gradients(strategy)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _train_one_step(strategy: Strategy, optimizer: torch.optim.Optimizer, batch: Batch, workers: int) -> None:
    """Run the passes and the update of a step, with this batch in every pass."""
    options = strategy.options
    keeps_ddp_buckets = workers > 1 and not options.sharded  # those hold the gradients' memory between steps
    if keeps_ddp_buckets:
        _allocate_gradients(strategy)
    passes = min(math.ceil(options.batch_size / (workers * options.pass_size(workers))), MAX_PASSES)
    data = StepData(step=2, batches=[batch] * passes, real_batches=passes, global_examples=0, loss_terms=0, tokens=0)
    parameters = list(strategy.trainable_parameters().values())
    strategy.model.train()
    strategy.accumulate_gradients(data, loss_terms=1, scale_loss=lambda loss: loss)
    strategy.clip_gradients(parameters, options.grad_clip)
    optimizer.step()
    optimizer.zero_grad(set_to_none=not keeps_ddp_buckets)


def _allocate_gradients(strategy: Strategy) -> None:
    for parameter in strategy.trainable_parameters().values():
        parameter.grad = torch.zeros_like(parameter)


@contextlib.contextmanager
def _fake_group(workers: int) -> Iterator["DeviceMesh"]:
    """Join a fake process group as rank 0, and yield its mesh. A mesh needs real tensors, so enter this first."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    try:
        yield init_device_mesh("cpu", (workers,))
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _fake_device(accelerator: str, device_bytes: float) -> Iterator[None]:
    """Make all new tensors fake, and have the CPU stand for a device of this kind and size."""
    with (
        mock.patch.object(devices.Device, "memory", lambda _: device_bytes),
        mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True),
        FakeTensorMode(allow_non_fake_inputs=True),
        contextlib.nullcontext() if accelerator == "cpu" else _saving_activations_as_on_gpu(),
    ):
        yield


def _saving_activations_as_on_gpu() -> contextlib.AbstractContextManager[object]:
    """Patch the two functions in which the CPU keeps other tensors for the backward pass than a GPU does."""
    original_attention = functional.scaled_dot_product_attention
    original_layer_norm = functional.layer_norm

    def attention_without_dropout(*args: object, **kwargs: object) -> torch.Tensor:
        kwargs["dropout_p"] = 0.0  # with dropout, a CPU keeps all attention scores
        return original_attention(*args, **kwargs)

    def layer_norm_in_32_bits(*args: object, **kwargs: object) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        return original_layer_norm(*args, **kwargs)

    return mock.patch.multiple(
        functional, scaled_dot_product_attention=attention_without_dropout, layer_norm=layer_norm_in_32_bits
    )


def _make_tensors_fake(model: nn.Module) -> None:
    """Replace a model's parameters and buffers by new empty ones, which are fake under FakeTensorMode."""

    @functools.cache  # so that tied weights stay tied
    def empty_like(parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)

    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, empty_like(parameter))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
