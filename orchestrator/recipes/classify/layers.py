"""BERT-style classifiers as layers for the pipeline: the embeddings, three parts for each block, and the head."""

from functools import partial
from typing import Any

import torch
from transformers.masking_utils import create_bidirectional_mask

from orchestrator.core.errors import TrialError
from orchestrator.recipes.classify.config import pipeline_refusal
from orchestrator.training.pipeline.layers import Activations, Layer
from orchestrator.training.task import Batch


def split(model: Any) -> list[Layer]:
    config = model.config
    if refusal := pipeline_refusal(config.model_type):
        raise TrialError(refusal)
    if getattr(config, "is_decoder", False) or not config.num_hidden_layers:
        raise TrialError("train.strategy: pipeline needs an encoder with at least one block. Use zero3 or ddp.")
    return _distilbert(model) if config.model_type == "distilbert" else _bert(model)


def _mask(config: Any, batch: Batch, stream: torch.Tensor) -> Any:
    return create_bidirectional_mask(config=config, inputs_embeds=stream, attention_mask=batch["attention_mask"])


def _bert(model: Any) -> list[Layer]:
    base = model.base_model
    widening = [base.embeddings_project] if hasattr(base, "embeddings_project") else []  # ELECTRA's

    def embed(batch: Batch) -> Activations:
        stream = base.embeddings(input_ids=batch["input_ids"], token_type_ids=batch.get("token_type_ids"))
        return (widening[0](stream) if widening else stream,)

    def attend(block: Any, batch: Batch, stream: torch.Tensor) -> Activations:
        return (block.attention(stream, _mask(model.config, batch, stream))[0],)

    def expand(block: Any, batch: Batch, stream: torch.Tensor) -> Activations:
        return block.intermediate(stream), stream

    def project(block: Any, batch: Batch, expanded: torch.Tensor, stream: torch.Tensor) -> Activations:
        return (block.output(expanded, stream),)

    layers = [Layer("embeddings", (base.embeddings, *widening), embed)]
    for at, block in enumerate(base.encoder.layer):
        layers += [
            Layer("attention", (block.attention,), partial(attend, block), at),
            Layer("expansion", (block.intermediate,), partial(expand, block), at),
            Layer("projection", (block.output,), partial(project, block), at),
        ]
    if getattr(base, "pooler", None) is None:  # the classifier then pools for itself
        return [*layers, Layer("classifier", (model.classifier,), lambda batch, x: (model.classifier(x),))]
    return [*layers, Layer("pooler", (base.pooler,), lambda batch, x: (base.pooler(x),)), _classifier(model)]


def _distilbert(model: Any) -> list[Layer]:
    base = model.base_model

    def attend(block: Any, batch: Batch, stream: torch.Tensor) -> Activations:
        update = block.attention(stream, attention_mask=_mask(model.config, batch, stream))[0]
        return (block.sa_layer_norm(update + stream),)

    def expand(block: Any, batch: Batch, stream: torch.Tensor) -> Activations:
        return block.ffn.activation(block.ffn.lin1(stream)), stream

    def project(block: Any, batch: Batch, expanded: torch.Tensor, stream: torch.Tensor) -> Activations:
        return (block.output_layer_norm(block.ffn.dropout(block.ffn.lin2(expanded)) + stream),)

    layers = [Layer("embeddings", (base.embeddings,), lambda batch: (base.embeddings(batch["input_ids"]),))]
    for at, block in enumerate(base.transformer.layer):
        layers += [
            Layer("attention", (block.attention, block.sa_layer_norm), partial(attend, block), at),
            Layer("expansion", (block.ffn.lin1, block.ffn.activation), partial(expand, block), at),
            Layer(
                "projection", (block.ffn.lin2, block.ffn.dropout, block.output_layer_norm), partial(project, block), at
            ),
        ]
    pooler = Layer("pooler", (model.pre_classifier,), lambda batch, x: (model.pre_classifier(x[:, 0]).relu(),))
    return [*layers, pooler, _classifier(model)]


def _classifier(model: Any) -> Layer:
    return Layer(
        "classifier", (model.dropout, model.classifier), lambda batch, x: (model.classifier(model.dropout(x)),)
    )
