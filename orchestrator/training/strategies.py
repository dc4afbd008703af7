"""Defines how a trial's workers share one model, and the plainest way to do so: a whole copy on each."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.training import activation_memory, devices, durations
from orchestrator.training.batches import StepData
from orchestrator.training.config import TrainingConfig
from orchestrator.training.examples import Batch, Measure, to_device
from orchestrator.training.peers import Peers
from orchestrator.training.task import Task
from orchestrator.trial.trial import Trial

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

ScaleLoss = Callable[[torch.Tensor], torch.Tensor]  # multiplies a loss by the loss scale of fp16 training
RecordMetric = Callable[[str, float, str], None]  # logs a name, a value and a reduction for the current step


class Strategy:
    """Data parallelism with a whole copy of the model on each worker, `ddp`, and the base of the other strategies.

    Building a strategy moves the model to its device. No strategy changes a tensor's name.

    Attributes:
        options: The keys under `train`, with whatever the strategy has chosen where the spec leaves it open.
        data_rank: This worker's index among those that split a batch between them.
        data_workers: How many workers split a batch between them.
        wrapped_model: What a training pass calls: the model itself, or its DDP wrapper.
        max_pass_tokens: The most tokens in a pass that keeps its activations. A larger pass recomputes them.
        can_free_gradients: Whether it keeps unsharded gradients between passes although the spec does not ask for that.
            A retry after running out of memory could then do without them.
    """

    def __init__(
        self, config: TrainingConfig, task: Task, model: nn.Module, trial: Trial, peers: Peers, precision: str
    ) -> None:
        self.config = config
        self.options = config.train
        self.task = task
        self.model = model
        self.trial = trial
        self.peers = peers
        self.precision = precision
        self.device = trial.device
        self.device_kind = devices.of(trial.device)
        self.data_rank = trial.rank
        self.data_workers = trial.world_size
        self.wrapped_model = model
        self.can_free_gradients = False
        self.max_pass_tokens = self._choose_max_pass_tokens()
        self._recomputes = False  # in the present pass
        self._prepare_blocks()
        self._distribute()

    def _choose_max_pass_tokens(self) -> float:
        """Follow `train.activation_checkpointing`, or else estimate what fits on the smallest of the devices."""
        if self.options.activation_checkpointing is not None:
            return 0 if self.options.activation_checkpointing else math.inf
        shards = self.data_workers if self.options.sharded else 1
        model_bytes = activation_memory.model_bytes(self.model, self.config.optimizer.moments) / shards
        free_bytes = min(self.peers.gather(self.device_kind.memory())) - model_bytes
        has_16_bit_weights = next(self.model.parameters()).dtype in AUTOCAST_DTYPES.values()
        value_bytes = 2 if has_16_bit_weights or self.precision in AUTOCAST_DTYPES else 4
        token_bytes = activation_memory.bytes_per_token(self.task.blocks(self.model), value_bytes)
        return activation_memory.tokens_that_fit(free_bytes, token_bytes)

    def _prepare_blocks(self) -> None:
        """Turn on activation checkpointing and compilation in each block, where they may be needed."""
        for block in self.task.blocks(self.model):
            if math.isfinite(self.max_pass_tokens):
                block.forward = functools.partial(self._block_forward, block, block.forward)
            if self.options.compile:
                # All blocks then share one graph, which later trials on this worker find already compiled.
                block.compile(**self.device_kind.prepare_compiler())

    def _block_forward(
        self, block: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Call a block's `forward`, so that its activations are recomputed in the backward pass if need be."""
        if not (self._recomputes and block.training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        seed = self.device_kind.reseed()
        if seed is not None:  # torch cannot restore this device's generator, so a seed makes dropout repeat
            forward = functools.partial(_seeded_forward, self.device_kind, seed, forward)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    def _distribute(self) -> None:
        """Put this worker's part of the model on its device, and connect it to the other workers' parts."""
        if is_on_meta_device(self.model):
            self._materialize()
        else:
            self.model.to(self.device)
        options = self.options
        if self.data_workers > 1 and options.duration != durations.ZERO:
            self.wrapped_model = nn.parallel.DistributedDataParallel(
                self.model,
                find_unused_parameters=options.find_unused_parameters and not options.activation_checkpointing,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                init_sync=False,  # every rank has built the same model
            )

    def _materialize(self) -> None:
        """Give a model on the meta device its memory on the real device, and have the task initialize it."""
        self.model.to_empty(device=self.device)
        self.task.initialize(self.model)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the model runs in the trial's precision."""
        if self.precision in AUTOCAST_DTYPES and self.task.autocast:
            return torch.autocast(self.device.type, AUTOCAST_DTYPES[self.precision])
        return contextlib.nullcontext()

    def _gradient_sync(self, is_last_pass: bool) -> contextlib.AbstractContextManager[object]:
        """Return the context for one pass, which says whether its gradients are reduced over the workers."""
        if is_last_pass or self.wrapped_model is self.model:
            return contextlib.nullcontext()
        return self.wrapped_model.no_sync()

    def accumulate_gradients(self, data: StepData, loss_terms: int, scale_loss: ScaleLoss) -> torch.Tensor:
        """Run a step's passes, and add up the gradients of the global batch's mean loss.

        `loss_terms` is the number of terms in that mean, over all workers. Return this worker's part of the mean.
        """
        total_loss = torch.zeros((), device=self.device)
        for index, host_batch in enumerate(data.batches):
            batch = to_device(host_batch, self.device)
            weight = 1 / loss_terms if index < data.real_batches else 0.0  # a filler batch adds no gradient
            self._recomputes = batch["input_ids"].numel() > self.max_pass_tokens
            self.device_kind.reseed()
            with self._gradient_sync(is_last_pass=index == len(data.batches) - 1):
                with self.autocast():
                    # The logits get no name, so that they are freed before the backward pass.
                    loss = self.task.loss(self.task.outputs(self.wrapped_model, batch), batch) * weight
                scale_loss(loss * self.data_workers).backward()  # undoes the mean that DDP and FSDP take over workers
            total_loss += loss.detach()
        return total_loss

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that this worker updates, by their names in the unsplit model."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> torch.Tensor:
        """Clip the gradients to a global L2 norm, unless `max_norm` is 0. Return their norm from before."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if max_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return unsharded(norm)

    @contextlib.contextmanager
    def around_update(self, record: RecordMetric) -> Iterator[None]:
        """Enclose the optimizer's update, so that a strategy can time it and record metrics of its own."""
        yield

    def measure(self, batch: Batch, measure: Measure) -> torch.Tensor:
        """Run the model on a batch, and return the measure of its outputs. Every worker calls this equally often."""
        batch = to_device(batch, self.device)
        with self.autocast():
            outputs = self.task.outputs(self.model, batch)
        return measure(outputs, batch)

    def gather_measured(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Return the rows of each worker that splits the data, given all rows that this worker has measured."""
        return self.peers.gather(rows) if self.data_workers > 1 else [rows]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return this worker's part of the model's tensors that a checkpoint holds, with a tied weight only once.

        They share the model's memory, so writing into them loads the model.
        """
        is_saved = self.task.saved_names(self.model)
        persistent = self.model.state_dict(keep_vars=True)
        named_tensors = (*self.model.named_parameters(), *self.model.named_buffers())
        return {name: tensor.detach() for name, tensor in named_tensors if name in persistent and is_saved(name)}

    def gather_weights(self) -> dict[str, torch.Tensor]:
        """Return the whole weights on the CPU to rank 0, and nothing to the others. Every rank must call this."""
        weights: dict[str, torch.Tensor] = {}
        for name, tensor in self.tensors().items():
            whole_tensor = unsharded(tensor)
            if self.trial.rank == 0:
                weights[name] = whole_tensor.cpu()
        return weights

    def describe(self) -> dict[str, object]:
        """Return what a checkpoint records about the strategy."""
        return {"name": self.options.strategy, "workers": self.trial.world_size}


def is_on_meta_device(module: nn.Module) -> bool:
    """Tell whether any of a module's parameters is on the meta device, and so has no values yet."""
    return any(parameter.is_meta for parameter in module.parameters())


def unsharded(tensor: torch.Tensor) -> torch.Tensor:
    """Return the whole of a tensor. For a sharded one that is a collective call, which every rank must make."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _seeded_forward(
    device_kind: devices.Device, seed: int, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    device_kind.reseed(seed)
    return forward(*args, **kwargs)
