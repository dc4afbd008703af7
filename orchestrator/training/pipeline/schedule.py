"""Moves micro-batches through the stages, on the schedules of torch.distributed.pipelining."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from orchestrator.training.pipeline.layers import Activations, Form
from orchestrator.training.pipeline.stage import Clock, Stage
from orchestrator.training.task import Batch

Loss = Callable[[torch.Tensor, Batch], torch.Tensor]


@dataclass(frozen=True)
class Route:
    ranks: list[int]  # of the stages, in their order
    index: int  # this worker's stage
    group: Any  # of those ranks
    wire: torch.device  # where tensors lie while they are sent
    inputs: tuple[Form, ...]  # none on the first stage
    outputs: tuple[Form, ...]  # none on the last


class _Timed(PipelineStage):
    clock: Clock

    def forward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self.clock.timing("forward"):
            return super().forward_one_chunk(*arguments, **options)

    def backward_one_chunk(self, *arguments: Any, **options: Any) -> Any:
        with self.clock.timing("backward"):
            return super().backward_one_chunk(*arguments, **options)


class _Passes(nn.Module):
    """Torch sends tensors of one shape. A step's micro-batches are padded to it on the wire, and only there."""

    def __init__(self, stage: Stage, route: Route) -> None:
        super().__init__()
        self.stage, self.route = stage, route

    def begin(self, batches: Sequence[Batch], loss: Loss, draw: Sequence[int]) -> None:
        self.batches, self.loss, self.draw = batches, loss, draw
        self.extent = [max(batch["input_ids"].shape[axis] for batch in batches) for axis in (0, 1)]

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Activations:
        route, batch = self.route, self.batches[int(number)]
        inputs = tuple(
            tensor[tuple(map(slice, form.shape(*batch["input_ids"].shape)))].to(self.stage.device)
            for tensor, form in zip(received, route.inputs, strict=True)
        )
        outputs = self.stage(batch, inputs, (*self.draw, int(number)))
        if not route.outputs:
            return (self.loss(outputs[0], batch),)
        return tuple(self._padded(tensor, form) for tensor, form in zip(outputs, route.outputs, strict=True))

    def _padded(self, tensor: torch.Tensor, form: Form) -> torch.Tensor:
        missing = [full - own for full, own in zip(form.shape(*self.extent), tensor.shape, strict=True)]
        if any(missing):
            tensor = nn.functional.pad(tensor, [side for count in reversed(missing) for side in (0, count)])
        return tensor.to(self.route.wire, form.dtype).contiguous()


class Flow:
    def __init__(self, stage: Stage, route: Route, clock: Clock) -> None:
        self.stage, self.route, self.clock = stage, route, clock
        self._passes = _Passes(stage, route)
        self._schedule: Any = None
        self._built_for: tuple[int, ...] = ()

    def train(self, batches: Sequence[Batch], loss: Loss, draw: Sequence[int]) -> None:
        """Add the gradients of these micro-batches. Only the last stage calls `loss`."""
        self._passes.begin(batches, loss, draw)
        if (layout := (len(batches), *self._passes.extent)) != self._built_for:
            self._schedule, self._built_for = self._build(*layout), layout
        numbers = torch.arange(len(batches))  # torch deals these out, and each stage looks its micro-batch up
        self._schedule.step(number=numbers, target=numbers, return_outputs=False)

    def _build(self, passes: int, examples: int, tokens: int) -> Any:
        route = self.route
        inputs, outputs = (
            tuple(torch.empty(x.shape(examples, tokens), dtype=x.dtype, device="meta").requires_grad_() for x in forms)
            for forms in (route.inputs, route.outputs)
        )
        outputs = outputs or (torch.empty((), device="meta", requires_grad=True),)
        stage = _Timed(self._passes, route.index, len(route.ranks), route.wire, inputs, outputs, group=route.group)
        stage.clock = self.clock
        stage.stage_index_to_group_rank = {at: sorted(route.ranks).index(rank) for at, rank in enumerate(route.ranks)}
        kind = Schedule1F1B if passes >= len(route.ranks) else ScheduleGPipe  # 1F1B needs one for each stage
        return kind(stage, passes, loss_fn=lambda output, target: output[0], scale_grads=False)

    def infer(self, batch: Batch) -> torch.Tensor | None:
        """The last stage gives the logits. The others go on to their next batch without waiting for it."""
        route, extent = self.route, batch["input_ids"].shape
        received = [torch.empty(form.shape(*extent), dtype=form.dtype, device=route.wire) for form in route.inputs]
        for tensor in received:
            dist.recv(tensor, route.ranks[route.index - 1], route.group)
        with self.clock.timing("evaluation"):
            outputs = self.stage(batch, tuple(tensor.to(self.stage.device) for tensor in received))
        if not route.outputs:
            return outputs[0]
        for tensor, form in zip(outputs, route.outputs, strict=True):
            dist.send(tensor.to(route.wire, form.dtype).contiguous(), route.ranks[route.index + 1], route.group)
        return None
