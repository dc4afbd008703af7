"""Lists a GPT's layers for the pipeline: the embeddings, three parts for each block, and the head."""

from functools import partial

import torch

from orchestrator.recipes.gpt.model import GPT, Block
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Activations, Layer


def split(gpt: GPT) -> list[Layer]:
    """Return the layers that, run one after another, give the model's logits."""
    layers = [Layer(kind="embeddings", modules=(gpt.tokens, gpt.positions), run=partial(_embed, gpt))]
    for index, block in enumerate(gpt.blocks):
        attention_modules = (block.attention_norm, block.qkv, block.attention_out)
        layers += [
            Layer(kind="attention", modules=attention_modules, run=partial(_attend, block), block=index),
            Layer(kind="expansion", modules=(block.mlp_norm, block.mlp_in), run=partial(_expand, block), block=index),
            Layer(kind="projection", modules=(block.mlp_out,), run=partial(_project, block), block=index),
        ]
    layers.append(Layer(kind="head", modules=(gpt.norm, gpt.output_layer), run=partial(_logits, gpt)))
    return layers


def _embed(gpt: GPT, batch: Batch) -> Activations:
    return (gpt.embed(batch["input_ids"]),)


def _attend(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return (block.attend(stream),)


def _expand(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return block.expand(stream), stream


def _project(block: Block, batch: Batch, expanded: torch.Tensor, stream: torch.Tensor) -> Activations:
    return (block.project(expanded, stream),)


def _logits(gpt: GPT, batch: Batch, stream: torch.Tensor) -> Activations:
    return (gpt.logits(stream, for_loss=True),)
