"""A worker's peak memory by arithmetic, for `sweep plan`. The tests hold it to within 20% of a dry run."""

from typing import TYPE_CHECKING

from orchestrator.training.config import LOSS_CHUNK, Train
from orchestrator.training.optimizer_config import Optimizer

if TYPE_CHECKING:
    from orchestrator.recipes.gpt.config import Config


def estimate(config: "Config", workers: int, accelerator: str, device_bytes: float) -> int:
    """The highest of three moments: the loss, the first block's backward pass, and the end of the backward pass."""
    model, vocabulary = config.model, config.likely_vocabulary
    train: Train = config.train
    optimizer: Optimizer = config.optimizer
    value = 4 if config.precision(accelerator, has_bf16=True) == "fp32" else 2  # bytes
    count, block = model.parameters(vocabulary), 12 * model.width**2
    ends, share = count - model.depth * block, count / (1 if train.strategy == "ddp" else workers)
    tokens = train.pass_size(workers) * config.length
    several = train.pass_size(workers) * workers < train.batch_size or train.strategy == "pipeline"

    # A pipeline's stage has its share of the blocks, but a micro batch for each worker, so it comes to the same.
    in_block = tokens * model.width * (64 if value == 4 else 36)
    stream = tokens * model.width * (value if train.sharded else 4)
    activations = model.depth * (stream if train.activation_checkpointing else in_block) + 2 * stream
    recomputed = in_block * (0.5 + train.activation_checkpointing)
    logits = tokens * vocabulary
    loss = 12 * logits if logits <= LOSS_CHUNK else 2 * value * logits + (8 if value == 2 else 2) * LOSS_CHUNK

    state, gradients = share * (4 + 4 * optimizer.moments), 4.0 * share
    if not train.sharded:
        earlier = gradients if several or (workers > 1 and train.strategy == "ddp") else 0
        casts = 2 * share * (value == 2)  # autocast's copies of the weights
        last = gradients + 4 * ends * (1 + model.tie_embeddings)
        return int(state + max(earlier + casts + activations + max(loss, recomputed), last))
    whole = train.holds_gradients(count, device_bytes) and several
    earlier = 4.0 * count if whole else gradients * several
    gathered = value * (count if train.strategy == "zero2" else ends + block)
    reducing = (2 * value + 4 * (value == 2)) * block + value * ends
    kept = value * count * (train.strategy == "zero2" and several)
    last = gradients + (4 + (4 if whole else value)) * ends + 4 * block + kept * (not whole)
    last = max(last, earlier + max(kept, value * ends) + value * ends * (1 + model.tie_embeddings))
    return int(state + max(earlier + gathered + activations + max(loss, recomputed + reducing), last))
