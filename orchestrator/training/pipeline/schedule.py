"""Moves micro-batches through the stages, on the schedules of torch.distributed.pipelining."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from orchestrator.training.examples import Batch
from orchestrator.training.layers import Activations
from orchestrator.training.pipeline.activation_spec import ActivationSpec
from orchestrator.training.pipeline.clock import Clock
from orchestrator.training.pipeline.stage import Stage

Loss = Callable[[torch.Tensor, Batch], torch.Tensor]


@dataclass(frozen=True)
class Route:
    """A worker's place in the pipeline, and what it receives and sends."""

    ranks: list[int]  # the rank that runs each stage, in the order of the stages
    stage_index: int  # this worker's
    group: dist.ProcessGroup | None  # of those ranks
    transfer_device: torch.device  # where tensors lie while they are sent
    inputs: tuple[ActivationSpec, ...]  # none on the first stage
    outputs: tuple[ActivationSpec, ...]  # none on the last stage

    @property
    def is_last_stage(self) -> bool:
        return not self.outputs


class _StepShape(NamedTuple):
    """The number of a step's micro-batches, and the size to which all are padded for sending."""

    micro_batches: int
    examples: int
    tokens: int


class _TimedPipelineStage(PipelineStage):
    """torch's stage, with its passes on the worker's clock."""

    clock: Clock

    def forward_one_chunk(self, *args: object, **kwargs: object) -> object:
        with self.clock.timing("forward"):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: object, **kwargs: object) -> object:
        with self.clock.timing("backward"):
            return super().backward_one_chunk(*args, **kwargs)


class _StageAdapter(nn.Module):
    """The module that torch's schedule calls, with a micro-batch's number in place of the micro-batch.

    torch sends tensors of only one shape. So this pads what the stage sends, and cuts the padding off what it receives.
    """

    def __init__(self, stage: Stage, route: Route) -> None:
        super().__init__()
        self.stage = stage
        self.route = route

    def begin_step(self, batches: Sequence[Batch], shape: _StepShape, loss: Loss, dropout_key: Sequence[int]) -> None:
        """Take what the passes of the next step will need."""
        self.batches = batches
        self.step_shape = shape
        self.loss = loss
        self.dropout_key = dropout_key

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Activations:
        """Run the stage on the micro-batch of this number. Return what to send on, or on the last stage the loss."""
        batch = self.batches[int(number)]
        inputs = tuple(
            self._unpadded(tensor, spec, batch) for tensor, spec in zip(received, self.route.inputs, strict=True)
        )
        outputs = self.stage(batch, inputs, (*self.dropout_key, int(number)))
        if self.route.is_last_stage:
            return (self.loss(outputs[0], batch),)
        return tuple(self._padded(tensor, spec) for tensor, spec in zip(outputs, self.route.outputs, strict=True))

    def _unpadded(self, tensor: torch.Tensor, spec: ActivationSpec, batch: Batch) -> torch.Tensor:
        """Return a received activation on the stage's device, cut to the size of its own micro-batch."""
        examples, tokens = batch["input_ids"].shape
        unpadded_part = tuple(slice(size) for size in spec.shape(examples, tokens))
        return tensor[unpadded_part].to(self.stage.device)

    def _padded(self, tensor: torch.Tensor, spec: ActivationSpec) -> torch.Tensor:
        """Return an activation ready to send, padded with zeros to the size of the step's largest micro-batch."""
        padded_shape = spec.shape(self.step_shape.examples, self.step_shape.tokens)
        missing = [padded_size - size for padded_size, size in zip(padded_shape, tensor.shape, strict=True)]
        if any(missing):
            # torch wants the padding before and after each dimension, from the last dimension to the first.
            tensor = nn.functional.pad(tensor, [amount for after in reversed(missing) for amount in (0, after)])
        return tensor.to(self.route.transfer_device, spec.dtype).contiguous()


class StageRunner:
    """Runs one worker's stage in step with the other stages."""

    def __init__(self, stage: Stage, route: Route, clock: Clock) -> None:
        self.route = route
        self._stage = stage
        self._clock = clock
        self._adapter = _StageAdapter(stage, route)
        self._schedule: Schedule1F1B | ScheduleGPipe | None = None
        self._scheduled_shape: _StepShape | None = None

    def train(self, batches: Sequence[Batch], loss: Loss, dropout_key: Sequence[int]) -> None:
        """Add up the gradients of a step's micro-batches.

        Only the last stage calls `loss`. `dropout_key` identifies the step, and seeds its dropout.
        """
        shape = _StepShape(
            micro_batches=len(batches),
            examples=max(batch["input_ids"].shape[0] for batch in batches),
            tokens=max(batch["input_ids"].shape[1] for batch in batches),
        )
        self._adapter.begin_step(batches, shape, loss, dropout_key)
        if self._schedule is None or shape != self._scheduled_shape:
            self._schedule = self._build_schedule(shape)
            self._scheduled_shape = shape
        numbers = torch.arange(len(batches))  # torch deals these out, and each stage looks its micro-batch up
        self._schedule.step(number=numbers, target=numbers, return_outputs=False)

    def _build_schedule(self, shape: _StepShape) -> Schedule1F1B | ScheduleGPipe:
        """Return torch's schedule for steps of this shape."""
        route = self.route
        stage_count = len(route.ranks)
        inputs = _meta_tensors(route.inputs, shape)
        if route.is_last_stage:
            outputs: Activations = (torch.empty((), device="meta", requires_grad=True),)  # the loss
        else:
            outputs = _meta_tensors(route.outputs, shape)
        stage = _TimedPipelineStage(
            self._adapter, route.stage_index, stage_count, route.transfer_device, inputs, outputs, group=route.group
        )
        stage.clock = self._clock
        # A group numbers its members in the order of their ranks, which need not be the order of the stages.
        group_members = sorted(route.ranks)
        stage.stage_index_to_group_rank = {index: group_members.index(rank) for index, rank in enumerate(route.ranks)}
        # 1F1B needs at least one micro-batch for each stage.
        schedule_class = Schedule1F1B if shape.micro_batches >= stage_count else ScheduleGPipe
        # The last stage's output is already the loss, divided by the number of terms in the whole step.
        return schedule_class(stage, shape.micro_batches, loss_fn=lambda output, target: output[0], scale_grads=False)

    def infer(self, batch: Batch) -> torch.Tensor | None:
        """Run a batch forward through this stage, and return the logits if it is the last.

        The other stages return None, and go on to their next batch without waiting for the last.
        """
        route = self.route
        examples, tokens = batch["input_ids"].shape
        received = [
            torch.empty(spec.shape(examples, tokens), dtype=spec.dtype, device=route.transfer_device)
            for spec in route.inputs
        ]
        for tensor in received:
            dist.recv(tensor, route.ranks[route.stage_index - 1], route.group)
        with self._clock.timing("evaluation"):
            outputs = self._stage(batch, tuple(tensor.to(self._stage.device) for tensor in received))
        if route.is_last_stage:
            return outputs[0]
        next_rank = route.ranks[route.stage_index + 1]
        for tensor, spec in zip(outputs, route.outputs, strict=True):
            dist.send(tensor.to(route.transfer_device, spec.dtype).contiguous(), next_rank, route.group)
        return None


def _meta_tensors(specs: Sequence[ActivationSpec], shape: _StepShape) -> Activations:
    """Return tensors without data, which tell torch what a stage receives or sends."""
    return tuple(
        torch.empty(spec.shape(shape.examples, shape.tokens), dtype=spec.dtype, device="meta").requires_grad_()
        for spec in specs
    )
