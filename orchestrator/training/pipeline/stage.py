"""Runs one worker's slice of the model."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.core.values import digest
from orchestrator.training import devices
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Activations, Layer
from orchestrator.training.sections.train import Train

Autocast = Callable[[], contextlib.AbstractContextManager[object]]


class Stage(nn.Module):
    """Consecutive layers on one device. Those in the model's blocks are compiled and recomputed, if the spec asks."""

    def __init__(self, layers: Sequence[Layer], options: Train, device: torch.device, autocast: Autocast) -> None:
        super().__init__()
        self.device = device
        self._autocast = autocast
        self._recomputes = options.activation_checkpointing
        if options.compile:
            compile_options = devices.of(device).prepare_compiler()
            layers = [_compiled(layer, compile_options) for layer in layers]
        self._layers_by_block = [list(group) for _, group in itertools.groupby(layers, lambda layer: layer.block)]

    def forward(self, batch: Batch, activations: Activations, dropout_key: Sequence[int] = ()) -> Activations:
        """Return the last layer's outputs. In training, `dropout_key` identifies the pass, and so fixes its dropout."""
        with self._autocast():
            for layers in self._layers_by_block:
                is_block = layers[0].block is not None
                if self._recomputes and is_block and torch.is_grad_enabled():
                    activations = checkpoint(self._run, layers, batch, dropout_key, *activations, use_reentrant=False)
                else:
                    activations = self._run(layers, batch, dropout_key, *activations)
        return activations

    def _run(
        self, layers: list[Layer], batch: Batch, dropout_key: Sequence[int], *activations: torch.Tensor
    ) -> Activations:
        for layer in layers:
            if dropout_key:
                self._seed_dropout(dropout_key, layer)
            activations = layer.run(batch, *activations)
        return activations

    def _seed_dropout(self, dropout_key: Sequence[int], layer: Layer) -> None:
        """Seed the device's generator from the pass and the layer's name, just before the layer runs.

        Otherwise dropout would depend on how the layers are divided among the workers, and so on measured times.
        """
        generator = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        generator.manual_seed(int(digest([*dropout_key, layer.name], 15), 16))


def _compiled(layer: Layer, compile_options: dict[str, object]) -> Layer:
    """Return a layer of a block with its function compiled, and any other layer as it is."""
    if layer.block is None:
        return layer
    return dataclasses.replace(layer, run=torch.compile(layer.run, **compile_options))
