"""The GPT as layers for the pipeline: the embeddings, three parts for each block, and the head."""

from functools import partial

import torch

from orchestrator.recipes.gpt.model import GPT, Block
from orchestrator.training.pipeline.layers import Activations, Layer
from orchestrator.training.task import Batch


def _attend(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return (block.attend(stream),)


def _expand(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return block.expand(stream), stream


def _project(block: Block, batch: Batch, expanded: torch.Tensor, stream: torch.Tensor) -> Activations:
    return (block.project(expanded, stream),)


def split(gpt: GPT) -> list[Layer]:
    layers = [Layer("embeddings", (gpt.tokens, gpt.positions), lambda batch: (gpt.embed(batch["input_ids"]),))]
    for at, block in enumerate(gpt.blocks):
        layers += [
            Layer("attention", (block.attention_norm, block.qkv, block.attention_out), partial(_attend, block), at),
            Layer("expansion", (block.mlp_norm, block.mlp_in), partial(_expand, block), at),
            Layer("projection", (block.mlp_out,), partial(_project, block), at),
        ]
    return [*layers, Layer("head", (gpt.norm, gpt.head or gpt.tokens), lambda batch, stream: (gpt.logits(stream),))]
