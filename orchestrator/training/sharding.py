"""Implements the strategies `zero2` and `zero3`, which shard a model over the workers with FSDP2."""

import contextlib

import torch

from orchestrator.training import mapped_weights
from orchestrator.training.batches import StepData
from orchestrator.training.strategies import AUTOCAST_DTYPES, ScaleLoss, Strategy, is_on_meta_device


class ShardedStrategy(Strategy):
    """Shards the weights, gradients and optimizer state, and gathers each block's weights when it runs.

    `zero3` frees a block's gathered weights after its forward pass, and `zero2` only at the step's end.
    """

    def _distribute(self) -> None:
        """Shard the model block by block, and decide how often its gradients are reduced."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = self.trial.cached("mesh", lambda: init_device_mesh(self.device.type, (self.data_workers,)))
        # Autocast alone would keep a 16-bit copy of every gathered block until the forward pass ends.
        gathered_dtype = AUTOCAST_DTYPES.get(self.precision) if self.task.autocast else None
        policy = MixedPrecisionPolicy(param_dtype=gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._sharded_modules = [*self.task.blocks(self.model), self.model]
        for module in self._sharded_modules:
            mapped_weights.read_into_memory(module)  # so that the host holds one whole block at a time
            fully_shard(module, mesh=mesh, reshard_after_forward=self.options.strategy == "zero3", mp_policy=policy)
        if is_on_meta_device(self.model):
            self._materialize()  # only now, so that no worker ever holds the whole model

        trainable_count = sum(parameter.numel() for parameter in self.trainable_parameters().values())
        smallest_device_bytes = min(self.peers.gather(self.device_kind.memory()))
        self._reduces_once_per_step = self.options.reduces_once_per_step(trainable_count, smallest_device_bytes)
        # A retry after running out of memory may reduce more often, unless the spec has made that choice.
        self.can_free_gradients = self._reduces_once_per_step and not self.options.reduce_gradients

    def _gradient_sync(self, is_last_pass: bool) -> contextlib.AbstractContextManager[object]:
        """Tell FSDP whether the next pass reduces gradients and frees weights. The context itself does nothing."""
        self.model.set_requires_gradient_sync(is_last_pass or not self._reduces_once_per_step)
        self.model.set_reshard_after_backward(is_last_pass or self.options.strategy == "zero3")
        return contextlib.nullcontext()

    def tensors(self) -> dict[str, torch.Tensor]:
        self._reshard()
        return super().tensors()

    def accumulate_gradients(self, data: StepData, loss_terms: int, scale_loss: ScaleLoss) -> torch.Tensor:
        self._reshard()
        return super().accumulate_gradients(data, loss_terms, scale_loss)

    def _reshard(self) -> None:
        """Free the gathered weights that a forward pass without a backward pass, as in an evaluation, leaves behind."""
        for module in self._sharded_modules:
            module.reshard()
