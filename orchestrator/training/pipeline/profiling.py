"""Measures each device's speed and memory, and each kind of layer's work and memory."""

import contextlib
import socket
import statistics
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import psutil
import torch
from torch import nn

from orchestrator.training.examples import Batch, to_device
from orchestrator.training.layers import Activations, Layer, Layered, modules_of
from orchestrator.training.peers import Peers
from orchestrator.training.pipeline import config
from orchestrator.training.pipeline.activation_spec import ActivationSpec
from orchestrator.training.pipeline.clock import Clock
from orchestrator.training.pipeline.partition import MIB
from orchestrator.training.pipeline.schedule import Loss
from orchestrator.training.pipeline.stage import Autocast
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

GPU_RESERVE = 500 * MIB  # of a GPU's free memory, which the plan leaves alone
WARMUP_ITERATIONS = 2


@dataclass(frozen=True)
class LayerProfile:
    """The time and memory that one kind of layer takes for one micro-batch."""

    seconds: float  # forward and backward, on the one worker that measured all layers
    input_bytes: int
    output_bytes: int  # including the outputs of all its submodules
    parameter_bytes: int
    outputs: tuple[ActivationSpec, ...]


@dataclass(frozen=True)
class DeviceProfile:
    """The speed and memory of one worker's device."""

    name: str
    slowdown: float
    block_seconds: float  # for one of the model's blocks, forward and backward, with the slowdown
    memory: int  # the bytes that this worker may use
    shared: bool  # whether another worker uses the same device


@dataclass(frozen=True)
class Profiles:
    """All that was measured to plan a pipeline."""

    layers: dict[str, LayerProfile]  # by kind
    devices: list[DeviceProfile]  # by rank
    reused: bool  # whether all timings came from earlier trials


@dataclass
class _Timings:
    """The timings that a worker keeps from its earlier trials, so that later ones need not repeat them."""

    layers: dict[Hashable, dict[str, LayerProfile]] = field(default_factory=dict)
    block_seconds: dict[Hashable, float] = field(default_factory=dict)


class Profiler:
    """Times a model on a sample micro-batch. One worker times every kind of layer, and each worker times one block."""

    def __init__(
        self,
        model: Layered,
        batch: Batch,
        options: config.Pipeline,
        trial: Trial,
        peers: Peers,
        autocast: Autocast,
        loss: Loss,
    ) -> None:
        self._model = model
        self._batch = to_device(batch, trial.device)
        self._options = options
        self._trial = trial
        self._device = trial.device
        self._peers = peers
        self._autocast = autocast
        self._loss = loss

    def profile(self, precision: str) -> Profiles:
        """Return the profiles of all layers and devices. Every rank must call this, and each gets the same."""
        rank = self._trial.rank
        device_options = self._options.devices[rank] if self._options.devices else config.Device()
        memory_id, free_bytes = _free_memory(self._device)
        workers_on_device = self._peers.gather(memory_id).count(memory_id)
        memory_limit = device_options.memory_limit
        memory = int(memory_limit * MIB) if memory_limit else free_bytes // workers_on_device

        timings = self._trial.cached("pipeline profiles", _Timings)
        batch_shape = tuple(self._batch["input_ids"].shape)
        layers_key = (self._model.signature, batch_shape, precision, self._options.profile.iterations)
        block_key = (layers_key, device_options.slowdown)
        # The ranks decide together, since one that reused its copy alone would miss the others' collective calls.
        all_know_layers = all(self._peers.gather(layers_key in timings.layers))
        knows_block = block_key in timings.block_seconds
        with separate_randomness(0):
            if not all_know_layers:
                timings.layers[layers_key] = self._profile_layers_on_largest_device(memory)
            layer_profiles = timings.layers[layers_key]
            if not knows_block:
                timings.block_seconds[block_key] = self._time_first_block(layer_profiles, device_options.slowdown)

        device_profile = DeviceProfile(
            name=device_options.name or str(rank),
            slowdown=device_options.slowdown,
            block_seconds=timings.block_seconds[block_key],
            memory=memory,
            shared=workers_on_device > 1,
        )
        device_profiles = self._peers.gather(device_profile)
        all_know_block = all(self._peers.gather(knows_block))
        return Profiles(layers=layer_profiles, devices=device_profiles, reused=all_know_layers and all_know_block)

    def _profile_layers_on_largest_device(self, memory: int) -> dict[str, LayerProfile]:
        """Profile the layers on the rank with the largest `memory`, and return the result on every rank."""
        memory_by_rank = self._peers.gather(memory)
        largest_rank = memory_by_rank.index(max(memory_by_rank))
        profiles = self._profile_layers() if self._trial.rank == largest_rank else {}
        return self._peers.gather(profiles)[largest_rank]

    def _profile_layers(self) -> dict[str, LayerProfile]:
        """Profile the first layer of each kind, each on the outputs of the one that was profiled before it."""
        profiles: dict[str, LayerProfile] = {}
        inputs: Activations = ()
        for layer in self._model.layers:
            if layer.kind in profiles:
                continue
            with _on_device([layer], self._device) as module:
                outputs, output_bytes = self._run_and_count_outputs(layer, module, inputs)
                profiles[layer.kind] = LayerProfile(
                    seconds=self._time([layer], inputs, slowdown=1),
                    input_bytes=sum(tensor.nbytes for tensor in inputs),
                    output_bytes=output_bytes,
                    parameter_bytes=sum(parameter.nbytes for parameter in module.parameters()),
                    outputs=tuple(ActivationSpec.of(tensor) for tensor in outputs),
                )
            inputs = outputs
        return profiles

    def _run_and_count_outputs(self, layer: Layer, module: nn.Module, inputs: Activations) -> tuple[Activations, int]:
        """Return a layer's outputs, and the bytes of all new tensors that it or one of its submodules returned."""
        returned: list[object] = []

        def collect(submodule: nn.Module, arguments: object, output: object) -> None:
            returned.extend(output if isinstance(output, tuple) else [output])

        with contextlib.ExitStack() as hooks, torch.no_grad(), self._autocast():
            for submodule in module.modules():
                hooks.enter_context(submodule.register_forward_hook(collect))
            outputs = layer.run(self._batch, *inputs)
        bytes_by_id = {id(value): value.nbytes for value in (*returned, *outputs) if isinstance(value, torch.Tensor)}
        input_ids = {id(tensor) for tensor in inputs}
        return outputs, sum(size for tensor_id, size in bytes_by_id.items() if tensor_id not in input_ids)

    def _time_first_block(self, profiles: dict[str, LayerProfile], slowdown: float) -> float:
        """Return the seconds that this worker takes for the model's first block, on random inputs."""
        layers = self._model.layers
        block_start = next(index for index, layer in enumerate(layers) if layer.block == 0)
        input_specs = profiles[layers[block_start - 1].kind].outputs
        examples, tokens = self._batch["input_ids"].shape
        inputs = tuple(
            torch.randn(spec.shape(examples, tokens), dtype=spec.dtype, device=self._device) for spec in input_specs
        )
        block = [layer for layer in layers if layer.block == 0]
        with _on_device(block, self._device):
            return self._time(block, inputs, slowdown)

    def _time(self, layers: Sequence[Layer], inputs: Activations, slowdown: float) -> float:
        """Return the median seconds of a forward and a backward pass through consecutive layers."""
        clock = Clock(self._device, slowdown)
        ends_the_model = layers[-1] is self._model.layers[-1]
        seconds: list[float] = []
        for _ in range(WARMUP_ITERATIONS + self._options.profile.iterations):
            activations = tuple(tensor.detach().requires_grad_() for tensor in inputs)
            with clock.timing("forward"), self._autocast():
                for layer in layers:
                    activations = layer.run(self._batch, *activations)
                if ends_the_model:  # over a large vocabulary the loss is real work
                    activations = (self._loss(activations[0], self._batch),)
            gradients = [torch.ones_like(tensor) for tensor in activations]
            with clock.timing("backward"):
                torch.autograd.backward(activations, gradients)
            seconds.append(sum(clock.take().values()))
        return statistics.median(seconds[WARMUP_ITERATIONS:])


@contextlib.contextmanager
def _on_device(layers: Sequence[Layer], device: torch.device) -> Iterator[nn.Module]:
    """Move only these layers to the device for a while, since the whole model may fit on none. Yield their modules.

    Layers on the meta device get random weights, and go back there afterwards.
    """
    module = modules_of(layers).train()
    original_device = next(module.parameters()).device
    if original_device.type == "meta":
        module.to_empty(device=device)
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=0.02)
    try:
        yield module.to(device)
    finally:
        module.zero_grad(set_to_none=True)
        module.to(original_device)


def _free_memory(device: torch.device) -> tuple[str, int]:
    """Return an id of the memory that this worker uses, which is its GPU's or else its host's, and its free bytes."""
    if device.type != "cuda":
        return socket.gethostname(), int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return str(torch.cuda.get_device_properties(device).uuid), max(free_bytes - GPU_RESERVE, 0)
