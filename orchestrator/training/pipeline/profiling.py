"""Measures each device's speed and memory, and each kind of layer's work and memory."""

import contextlib
import socket
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from orchestrator.training.batches import to_device
from orchestrator.training.peers import Peers
from orchestrator.training.pipeline import config
from orchestrator.training.pipeline.layers import Activations, Form, Layer, Layered, modules_of
from orchestrator.training.pipeline.partition import MIB
from orchestrator.training.pipeline.stage import Clock
from orchestrator.training.task import Batch
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

GPU_RESERVE = 500 * MIB
WARMUP = 2


@dataclass(frozen=True)
class LayerProfile:
    seconds: float  # forward and backward, on the worker that measured all layers
    input_bytes: int
    output_bytes: int  # of all its submodules
    parameter_bytes: int
    outputs: tuple[Form, ...]


@dataclass(frozen=True)
class DeviceProfile:
    name: str
    slowdown: float
    seconds: float  # for one block, forward and backward, with the slowdown
    memory: int
    shared: bool  # with another worker


@dataclass(frozen=True)
class Profiles:
    layers: dict[str, LayerProfile]  # by kind
    devices: list[DeviceProfile]  # by rank
    reused: bool  # nothing had to be timed


class Profiler:
    def __init__(
        self,
        model: Layered,
        batch: Batch,
        options: config.Pipeline,
        trial: Trial,
        peers: Peers,
        autocast: Callable[[], contextlib.AbstractContextManager[Any]],
        loss: Callable[[torch.Tensor, Batch], torch.Tensor],
    ) -> None:
        self.model, self.options, self.trial, self.peers = model, options, trial, peers
        self.device, self.autocast, self.loss = trial.device, autocast, loss
        self.batch = to_device(batch, self.device)

    def profile(self, precision: str) -> Profiles:
        """Every rank calls this, and gets the same."""
        rank, gather = self.trial.rank, self.peers.gather
        own = self.options.devices[rank] if self.options.devices else config.Device()
        place, free = _free_memory(self.device)
        sharing = gather(place).count(place)
        memory = int(own.memory_limit * MIB) if own.memory_limit else free // sharing
        kept: dict[Hashable, Any] = self.trial.cached("pipeline profiles", dict)
        key = self.model.signature, tuple(self.batch["input_ids"].shape), precision, self.options.profile.iterations
        # Decided together: a rank that reused its copy alone would miss the others' collective calls.
        known, memories = zip(*gather((key in kept, memory)), strict=True)
        timed = (key, own.slowdown) in kept
        with separate_randomness(0):
            if not all(known):
                roomiest = memories.index(max(memories))
                kept[key] = gather(self._layers() if rank == roomiest else None)[roomiest]
            if not timed:
                kept[key, own.slowdown] = self._block(kept[key], own.slowdown)
        mine = DeviceProfile(own.name or str(rank), own.slowdown, kept[key, own.slowdown], memory, sharing > 1)
        return Profiles(kept[key], gather(mine), all(gather(timed)) and all(known))

    def _layers(self) -> dict[str, LayerProfile]:
        profiles: dict[str, LayerProfile] = {}
        inputs: Activations = ()
        for layer in self.model.layers:
            if layer.kind in profiles:
                continue
            with _on_device([layer], self.device) as module:
                outputs, output_bytes = self._outputs(layer, module, inputs)
                profiles[layer.kind] = LayerProfile(
                    seconds=self._time([layer], inputs, slowdown=1),
                    input_bytes=sum(x.nbytes for x in inputs),
                    output_bytes=output_bytes,
                    parameter_bytes=sum(x.nbytes for x in module.parameters()),
                    outputs=tuple(map(Form.of, outputs)),
                )
            inputs = outputs
        return profiles

    def _outputs(self, layer: Layer, module: torch.nn.Module, inputs: Activations) -> tuple[Activations, int]:
        """And the bytes of every distinct tensor that the layer or a submodule gave."""
        seen: list[Any] = []

        def note(module: torch.nn.Module, arguments: Any, output: Any) -> None:
            seen.extend(output if isinstance(output, tuple) else [output])

        with contextlib.ExitStack() as hooks, torch.no_grad(), self.autocast():
            for part in module.modules():
                hooks.enter_context(part.register_forward_hook(note))
            outputs = layer.run(self.batch, *inputs)
        sizes = {id(x): x.nbytes for x in (*seen, *outputs) if isinstance(x, torch.Tensor)}
        return outputs, sum(size for tensor, size in sizes.items() if tensor not in map(id, inputs))

    def _block(self, profiles: dict[str, LayerProfile], slowdown: float) -> float:
        layers = self.model.layers
        first = next(at for at, layer in enumerate(layers) if layer.block == 0)
        inputs = tuple(
            torch.randn(form.shape(*self.batch["input_ids"].shape), dtype=form.dtype, device=self.device)
            for form in profiles[layers[first - 1].kind].outputs
        )
        block = [layer for layer in layers if layer.block == 0]
        with _on_device(block, self.device):
            return self._time(block, inputs, slowdown)

    def _time(self, layers: Sequence[Layer], inputs: Activations, slowdown: float) -> float:
        clock, seconds = Clock(self.device, slowdown), []
        for _ in range(WARMUP + self.options.profile.iterations):
            flowing = tuple(x.detach().requires_grad_() for x in inputs)
            with clock.timing("forward"), self.autocast():
                for layer in layers:
                    flowing = layer.run(self.batch, *flowing)
                if layers[-1] is self.model.layers[-1]:  # over a large vocabulary the loss is real work
                    flowing = (self.loss(flowing[0], self.batch),)
            gradients = [torch.ones_like(x) for x in flowing]
            with clock.timing("backward"):
                torch.autograd.backward(flowing, gradients)
            seconds.append(sum(clock.take().values()))
        return statistics.median(seconds[WARMUP:])


@contextlib.contextmanager
def _on_device(layers: Sequence[Layer], device: torch.device) -> Iterator[torch.nn.Module]:
    """Only these layers, since the whole model may fit on no device. They are put back as they were."""
    module = modules_of(layers).train()
    home = next(module.parameters()).device
    if home.type == "meta":
        for parameter in module.to_empty(device=device).parameters():
            torch.nn.init.normal_(parameter, std=0.02)
    try:
        yield module.to(device)
    finally:
        module.zero_grad(set_to_none=True)
        module.to(home)


def _free_memory(device: torch.device) -> tuple[str, int]:
    """A name for the memory that this worker uses, and its free bytes."""
    if device.type != "cuda":
        return socket.gethostname(), int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return str(torch.cuda.get_device_properties(device).uuid), max(torch.cuda.mem_get_info(device)[0] - GPU_RESERVE, 0)
