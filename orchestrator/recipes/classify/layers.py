"""Cuts a BERT-style classifier into layers for the pipeline: the embeddings, three for each block, and the head."""

from functools import partial

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.masking_utils import create_bidirectional_mask

from orchestrator.core.errors import TrialError
from orchestrator.recipes.classify.config import pipeline_refusal
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Activations, Layer


def split(model: PreTrainedModel) -> list[Layer]:
    """Return layers that, run in order, compute the model's logits. Raises TrialError for an unsupported model."""
    config = model.config
    refusal = pipeline_refusal(config.model_type)
    if refusal:
        raise TrialError(refusal)
    if getattr(config, "is_decoder", False) or not config.num_hidden_layers:
        raise TrialError("train.strategy: pipeline needs an encoder with at least one block. Use zero3 or ddp.")
    if config.model_type == "distilbert":
        return _distilbert_layers(model)
    return _bert_layers(model)


def _attention_mask(config: PretrainedConfig, batch: Batch, hidden: torch.Tensor) -> torch.Tensor | None:
    """Return the batch's padding mask in the form that the model's attention kernel takes."""
    return create_bidirectional_mask(config=config, inputs_embeds=hidden, attention_mask=batch["attention_mask"])


def _sequential_layer(kind: str, *modules: nn.Module) -> Layer:
    """Return a layer that passes its one activation through the modules in turn."""

    def run(batch: Batch, hidden: torch.Tensor) -> Activations:
        for module in modules:
            hidden = module(hidden)
        return (hidden,)

    return Layer(kind=kind, modules=modules, run=run)


def _bert_layers(model: PreTrainedModel) -> list[Layer]:
    """Return the layers of BERT, or of a model with the same modules, such as RoBERTa or ELECTRA."""
    base = model.base_model
    projection = getattr(base, "embeddings_project", None)  # ELECTRA's embeddings may be narrower than its blocks

    def embed(batch: Batch) -> Activations:
        hidden = base.embeddings(input_ids=batch["input_ids"], token_type_ids=batch.get("token_type_ids"))
        if projection is not None:
            hidden = projection(hidden)
        return (hidden,)

    def attend(block: nn.Module, batch: Batch, hidden: torch.Tensor) -> Activations:
        attended = block.attention(hidden, _attention_mask(model.config, batch, hidden))[0]
        return (attended,)

    def expand(block: nn.Module, batch: Batch, hidden: torch.Tensor) -> Activations:
        return block.intermediate(hidden), hidden

    def project(block: nn.Module, batch: Batch, expanded: torch.Tensor, residual: torch.Tensor) -> Activations:
        return (block.output(expanded, residual),)

    embedding_modules = (base.embeddings,) if projection is None else (base.embeddings, projection)
    layers = [Layer(kind="embeddings", modules=embedding_modules, run=embed)]
    for index, block in enumerate(base.encoder.layer):
        layers += [
            Layer(kind="attention", modules=(block.attention,), run=partial(attend, block), block=index),
            Layer(kind="expansion", modules=(block.intermediate,), run=partial(expand, block), block=index),
            Layer(kind="projection", modules=(block.output,), run=partial(project, block), block=index),
        ]
    if getattr(base, "pooler", None) is None:  # the classifier then pools for itself
        layers.append(_sequential_layer("classifier", model.classifier))
    else:
        layers.append(_sequential_layer("pooler", base.pooler))
        layers.append(_sequential_layer("classifier", model.dropout, model.classifier))
    return layers


def _distilbert_layers(model: PreTrainedModel) -> list[Layer]:
    """Return the layers of DistilBERT, whose blocks add their residuals outside their submodules."""
    base = model.base_model

    def embed(batch: Batch) -> Activations:
        return (base.embeddings(batch["input_ids"]),)

    def attend(block: nn.Module, batch: Batch, hidden: torch.Tensor) -> Activations:
        attended = block.attention(hidden, attention_mask=_attention_mask(model.config, batch, hidden))[0]
        return (block.sa_layer_norm(attended + hidden),)

    def expand(block: nn.Module, batch: Batch, hidden: torch.Tensor) -> Activations:
        return block.ffn.activation(block.ffn.lin1(hidden)), hidden

    def project(block: nn.Module, batch: Batch, expanded: torch.Tensor, residual: torch.Tensor) -> Activations:
        projected = block.ffn.dropout(block.ffn.lin2(expanded))
        return (block.output_layer_norm(projected + residual),)

    def pool(batch: Batch, hidden: torch.Tensor) -> Activations:
        first_token = hidden[:, 0]
        return (model.pre_classifier(first_token).relu(),)

    layers = [Layer(kind="embeddings", modules=(base.embeddings,), run=embed)]
    for index, block in enumerate(base.transformer.layer):
        attention_modules = (block.attention, block.sa_layer_norm)
        expansion_modules = (block.ffn.lin1, block.ffn.activation)
        projection_modules = (block.ffn.lin2, block.ffn.dropout, block.output_layer_norm)
        layers += [
            Layer(kind="attention", modules=attention_modules, run=partial(attend, block), block=index),
            Layer(kind="expansion", modules=expansion_modules, run=partial(expand, block), block=index),
            Layer(kind="projection", modules=projection_modules, run=partial(project, block), block=index),
        ]
    layers.append(Layer(kind="pooler", modules=(model.pre_classifier,), run=pool))
    layers.append(_sequential_layer("classifier", model.dropout, model.classifier))
    return layers
