"""How a trial's workers share one model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.training import devices, mapped_weights
from orchestrator.training.batches import StepData, to_device
from orchestrator.training.config import TrainingConfig
from orchestrator.training.peers import Peers
from orchestrator.training.task import Batch, Measure, Task
from orchestrator.trial.trial import Trial

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Strategy:
    """Data parallelism with a whole copy on each worker: `ddp`. Nothing here changes a tensor's name."""

    def __init__(
        self, config: TrainingConfig, task: Task, model: nn.Module, trial: Trial, peers: Peers, precision: str
    ) -> None:
        self.config, self.task, self.model, self.trial, self.peers = config, task, model, trial, peers
        self.device, self.kind, self.precision = trial.device, devices.of(trial.device), precision
        self.options = config.train  # a strategy may choose what the spec leaves open
        # This worker's place among those that split a batch.
        self.data_rank, self.data_size = trial.rank, trial.world_size
        self.forward: Callable[..., Any] = model
        self.holds_gradients = False  # whole ones, by its own choice, so that memory could be saved there
        self.prepare_blocks()
        self.distribute()

    def prepare_blocks(self) -> None:
        for block in self.task.blocks(self.model):
            if self.config.train.activation_checkpointing:
                block.forward = functools.partial(_recomputed, self.kind, block, block.forward)
            if self.config.train.compile:
                # By block: all share one graph, which later trials on this worker find already compiled.
                block.compile(**self.kind.prepare_compiler())

    def place(self) -> None:
        if not any(parameter.is_meta for parameter in self.model.parameters()):
            self.model.to(self.device)
            return
        self.model.to_empty(device=self.device)
        self.task.initialize(self.model)

    def distribute(self) -> None:
        self.place()
        options = self.config.train
        if self.data_size > 1 and options.duration != "0 steps":
            unused = options.find_unused_parameters and not options.activation_checkpointing
            self.forward = nn.parallel.DistributedDataParallel(
                self.model,
                find_unused_parameters=unused,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                init_sync=False,
            )

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        wanted = self.precision in DTYPES and self.task.autocast
        return torch.autocast(self.device.type, DTYPES[self.precision]) if wanted else contextlib.nullcontext()

    @contextlib.contextmanager
    def synchronised(self, last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if last or self.forward is self.model else self.forward.no_sync():  # type: ignore[attr-defined]
            yield

    def accumulate(self, data: StepData, count: int, scale: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Add the gradients of the global batch's mean loss, and give this worker's part of that loss."""
        total = torch.zeros((), device=self.device)
        for number, on_host in enumerate(data.batches):
            batch = to_device(on_host, self.device)
            self.kind.reseed()
            with self.synchronised(last=number == len(data.batches) - 1):
                with self.autocast():
                    loss = self.task.loss(self.task.outputs(self.forward, batch), batch) * (
                        (number < data.real) / count
                    )
                scale(loss * self.data_size).backward()  # undoes the mean that DDP and FSDP take over workers
            total += loss.detach()
        return total

    def trainable(self) -> dict[str, nn.Parameter]:
        """This worker's, by the unsplit model's names."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def gradient_norm(self, parameters: list[nn.Parameter]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])

    def clip(self, parameters: list[nn.Parameter], limit: float) -> torch.Tensor:
        """Gives the global norm from before the clipping."""
        norm = self.gradient_norm(parameters)
        if limit:
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return whole(norm)

    @contextlib.contextmanager
    def updating(self, record: Callable[[str, float, str], None]) -> Iterator[None]:
        """Around the optimizer's update. `record` logs a value for this step."""
        yield

    def measure(self, batch: Batch, measure: Measure) -> torch.Tensor:
        """Every worker that splits the data calls this equally often."""
        batch = to_device(batch, self.device)
        with self.autocast():
            outputs = self.task.outputs(self.model, batch)
        return measure(outputs, batch)

    def measured(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """From all that `measure` gave this worker, the rows of each worker that splits the data."""
        return self.peers.gather(rows) if self.data_size > 1 else [rows]

    def tensors(self) -> dict[str, torch.Tensor]:
        """This worker's part of what a checkpoint holds, with a tied weight once. They share the model's memory."""
        saved, persistent = self.task.saved_names(self.model), self.model.state_dict(keep_vars=True)
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        return {name: tensor.detach() for name, tensor in named if name in persistent and saved(name)}

    def loaded(self) -> None:
        """Called after a checkpoint has been written into `tensors`."""

    def whole_weights(self) -> dict[str, torch.Tensor]:
        """Every rank calls this, and rank 0 gets them, on the CPU."""
        gathered = ((name, whole(tensor)) for name, tensor in self.tensors().items())
        return {name: tensor.cpu() for name, tensor in gathered if self.trial.rank == 0}

    def notes(self) -> dict[str, Any]:
        """What a checkpoint records about the strategy."""
        return {"name": self.config.train.strategy, "workers": self.trial.world_size}


class Sharded(Strategy):
    """FSDP2. `zero3` frees a block's whole weights after its forward pass, and `zero2` at the step's end."""

    def distribute(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = self.trial.cached("mesh", lambda: init_device_mesh(self.device.type, (self.data_size,)))
        # Autocast alone would keep a 16-bit copy of every gathered block until the forward pass ends.
        gathered = DTYPES.get(self.precision) if self.task.autocast else None
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._units = [*self.task.blocks(self.model), self.model]
        for unit in self._units:
            mapped_weights.read(unit)  # so that the host holds one whole block at a time
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.options.strategy == "zero3", mp_policy=policy)
        if any(parameter.is_meta for parameter in self.model.parameters()):
            self.place()  # only now, so that no worker ever holds the whole model
        trainable = sum(parameter.numel() for parameter in self.trainable().values())
        smallest_device = min(self.peers.gather(self.kind.memory()))
        self._once_a_step = self.options.holds_gradients(trainable, smallest_device)
        self.holds_gradients = self._once_a_step and not self.options.reduce_gradients

    @contextlib.contextmanager
    def synchronised(self, last: bool) -> Iterator[None]:
        self.model.set_requires_gradient_sync(last or not self._once_a_step)
        self.model.set_reshard_after_backward(last or self.options.strategy == "zero3")
        yield

    def tensors(self) -> dict[str, torch.Tensor]:
        self._reshard()
        return super().tensors()

    def accumulate(self, data: StepData, count: int, scale: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        self._reshard()
        return super().accumulate(data, count, scale)

    def _reshard(self) -> None:
        """A forward pass with no backward, as in an evaluation, leaves whole weights behind."""
        for unit in self._units:
            unit.reshard()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _recomputed(
    kind: devices.Device, block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*arguments, **options)
    if (seed := kind.reseed()) is not None:  # torch could not give the second pass the first one's dropout
        forward = functools.partial(_seeded, kind, seed, forward)
    return checkpoint(forward, *arguments, use_reentrant=False, **options)


def _seeded(kind: devices.Device, seed: int, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    kind.reseed(seed)
    return forward(*arguments, **options)


def strategy_class(name: str) -> type[Strategy]:
    if name == "pipeline":
        from orchestrator.training.pipeline.strategy import Pipelined  # torch's pipelining is slow to import

        return Pipelined
    return {"ddp": Strategy, "zero2": Sharded, "zero3": Sharded}[name]
