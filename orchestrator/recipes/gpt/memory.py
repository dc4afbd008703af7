"""Estimates a worker's peak memory by arithmetic, for `sweep plan`.

The tests check that the estimate is within 20% of a dry run's measurement. A pass is one forward and backward run over
a micro-batch. The outer parameters are those outside the blocks' matrices, and whole means not sharded.
"""

from orchestrator.recipes.gpt.config import Config
from orchestrator.training.footprint import LOSS_CHUNK

FP32_BYTES = 4
HALF_BYTES = 2
# What a block keeps for its backward pass, in bytes for each token and each unit of the model's width.
BLOCK_ACTIVATION_BYTES_FP32 = 64
BLOCK_ACTIVATION_BYTES_MIXED = 36


def estimate(config: Config, workers: int, accelerator: str, device_bytes: float) -> int:
    """Return the most bytes that one worker holds during a training step.

    That is the highest of three moments: computing the loss, the start of the backward pass while all activations are
    still held, and the end of the backward pass. `device_bytes`, the size of the device's memory, is no cap on the
    result. It matters because a sharded model by default keeps whole gradients between passes if they fit easily.
    """
    step = _StepMemory(config, workers, accelerator)
    peak = step.sharded_peak(device_bytes) if config.train.sharded else step.unsharded_peak()
    return int(step.weights_and_optimizer + peak)


class _StepMemory:
    """The sizes of what a worker holds during a step. All are in bytes, unless their names say otherwise."""

    def __init__(self, config: Config, workers: int, accelerator: str) -> None:
        model = config.model
        train = config.train
        self.train = train
        self.workers = workers
        self.is_mixed_precision = config.precision(accelerator, has_bf16=True) != "fp32"
        self.value_bytes = HALF_BYTES if self.is_mixed_precision else FP32_BYTES

        self.all_parameters = model.parameters(config.likely_vocabulary)
        self.block_parameters = model.block_weights
        self.outer_parameters = self.all_parameters - model.depth * model.block_weights  # mostly the embeddings
        self.worker_parameters = self.all_parameters / (1 if train.strategy == "ddp" else workers)
        # A tied table gets one gradient from the head and one from the lookup, before the two are added.
        self.outer_gradient_copies = 2 if model.tie_embeddings else 1
        self.weights_and_optimizer = self.worker_parameters * (FP32_BYTES + FP32_BYTES * config.optimizer.moments)
        self.gradients = FP32_BYTES * self.worker_parameters

        pass_size = train.pass_size(workers)
        self.has_several_passes = pass_size * workers < train.batch_size or train.strategy == "pipeline"
        # A pipeline's stage has 1/workers of the blocks but holds `workers` micro-batches, so the same formula applies.
        tokens = pass_size * config.sequence_length
        stream_values = tokens * model.width
        per_value = BLOCK_ACTIVATION_BYTES_MIXED if self.is_mixed_precision else BLOCK_ACTIVATION_BYTES_FP32
        block_activations = stream_values * per_value
        stream = stream_values * (self.value_bytes if train.sharded else FP32_BYTES)  # one copy of the residual stream
        kept_per_block = stream if train.activation_checkpointing else block_activations
        self.activations = model.depth * kept_per_block + 2 * stream
        # A block's backward pass needs half as much again for gradients, and all its activations if it recomputes.
        self.block_backward = block_activations * (1.5 if train.activation_checkpointing else 0.5)
        self.loss = self._loss_bytes(tokens * config.likely_vocabulary)

    def _loss_bytes(self, logits: int) -> int:
        """Return what the cross entropy holds for so many logits."""
        if logits <= LOSS_CHUNK:  # torch's own then holds the logits, their log probabilities and their gradients
            return 3 * FP32_BYTES * logits
        chunk_workspace = (8 if self.is_mixed_precision else 2) * LOSS_CHUNK
        return 2 * self.value_bytes * logits + chunk_workspace

    def unsharded_peak(self) -> float:
        """Return the peak under `ddp` or `pipeline`, beyond the weights and the optimizer's state."""
        keeps_ddp_buckets = self.workers > 1 and self.train.strategy == "ddp"
        # Gradients exist during a forward pass if an earlier pass has made them, or if DDP's buckets hold their memory.
        earlier_gradients = self.gradients if self.has_several_passes or keeps_ddp_buckets else 0
        autocast_weights = HALF_BYTES * self.worker_parameters if self.is_mixed_precision else 0
        after_forward = earlier_gradients + autocast_weights + self.activations + max(self.loss, self.block_backward)
        after_backward = self.gradients + FP32_BYTES * self.outer_parameters * self.outer_gradient_copies
        return max(after_forward, after_backward)

    def sharded_peak(self, device_bytes: float) -> float:
        """Return the peak under `zero2` or `zero3`, beyond the worker's shard of the weights and optimizer's state."""
        value_bytes = self.value_bytes
        is_zero2 = self.train.strategy == "zero2"
        reduces_once = self.train.reduces_once_per_step(self.all_parameters, device_bytes)
        keeps_whole_gradients = reduces_once and self.has_several_passes
        if keeps_whole_gradients:
            earlier_gradients = float(FP32_BYTES * self.all_parameters)
        else:
            earlier_gradients = self.gradients if self.has_several_passes else 0

        whole_weights = value_bytes * self.all_parameters
        outer_weights = value_bytes * self.outer_parameters
        gathered_weights = whole_weights if is_zero2 else outer_weights + value_bytes * self.block_parameters
        upcast_bytes = FP32_BYTES if self.is_mixed_precision else 0  # gradients are reduced in 32 bits
        reduction_buffers = (2 * value_bytes + upcast_bytes) * self.block_parameters + outer_weights
        working_memory = max(self.loss, self.block_backward + reduction_buffers)
        after_forward = earlier_gradients + gathered_weights + self.activations + working_memory

        # The backward pass ends with the outer parameters, in a pass that either reduces their gradients or does not.
        weights_between_passes = whole_weights if is_zero2 and self.has_several_passes else 0
        outer_gradient_bytes = FP32_BYTES + (FP32_BYTES if keeps_whole_gradients else value_bytes)
        while_reducing = (
            self.gradients + outer_gradient_bytes * self.outer_parameters + FP32_BYTES * self.block_parameters
        )
        if not keeps_whole_gradients:
            while_reducing += weights_between_passes
        before_reducing = (
            earlier_gradients + max(weights_between_passes, outer_weights) + outer_weights * self.outer_gradient_copies
        )
        return max(after_forward, while_reducing, before_reducing)
