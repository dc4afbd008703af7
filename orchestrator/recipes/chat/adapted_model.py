"""Puts a LoRA adapter on a base model, and converts its tensors to and from the files that peft reads."""

import copy
import dataclasses
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import export, token_rows, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.saved_settings import ADAPTER_WEIGHTS, PEFT_PREFIX, TOKEN_ROWS_SUFFIX, Adapter
from orchestrator.recipes.chat.stop_token import TokenSwap
from orchestrator.recipes.chat.templates import Template
from orchestrator.recipes.chat.token_rows import DELTAS, TokenRows
from orchestrator.training.pretrained import ModelSource


class AdaptedModel:
    """A base model with an adapter, and with trainable embeddings for the special tokens that need them.

    Attributes:
        swap: The two tokens that trade their ids in the export, if the base would not stop after an answer.
        saved: The parameters that a checkpoint must hold, by name. The base's files have all the others.
    """

    def __init__(
        self, model: PreTrainedModel, config: Config, template: Template, start: Adapter | None, new_tokens: range
    ) -> None:
        """Change the model in place. `start` is a saved adapter, and `new_tokens` those that got new rows."""
        self._model = model
        self._start = start
        self._vocabulary_size = model.get_input_embeddings().weight.shape[0]
        self.swap = _find_swap(model, template, self._vocabulary_size)
        vocabulary_layers = token_rows.vocabulary_layers(model)
        names = {layer: name for name, layer in model.named_modules()}
        self._vocabulary_prefixes = tuple(f"{names[layer]}." for group in vocabulary_layers.values() for layer in group)
        tokens = {*new_tokens, *(self.swap or ()), *_tokens_to_learn(model, template)}

        self._settings = start or Adapter.from_keys(config.lora)
        self._peft_config = tuning.attach_adapter(model, config.lora, self._settings)
        self._kept = self._carried_parameters() if config.model.pretrained else set(model.parameters())
        self._token_rows: dict[str, TokenRows] = {}
        for name, layers in vocabulary_layers.items():
            is_adapted = any(names[layer] in self._peft_config.target_modules for layer in layers)
            self._train_tokens(name, layers, tokens, is_adapted)
        self.saved = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad or parameter in self._kept
        }
        # A strategy may replace the parameters, so what is needed later is noted by name.
        saved_name = {parameter: name for name, parameter in self.saved.items()}
        self._name_by_alias = {
            export.adapter_key(alias): saved_name[parameter]
            for alias, parameter in model.named_parameters(remove_duplicate=False)
            if parameter in saved_name
        }

    def _carried_parameters(self) -> set[nn.Parameter]:
        """Return the base's parameters of which the saved adapter has its own values."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for name in self._settings.base_tensors:
            if name not in parameters:
                raise TrialError(f"The saved adapter holds {name}, for which its base model has no place.")
        return {parameters[name] for name in self._settings.base_tensors}

    def _train_tokens(self, name: str, layers: list[nn.Module], tokens: set[int], is_adapted: bool) -> None:
        """Make tokens learnable in the layers that share one weight, by their rows alone where peft can load that.

        Otherwise the whole weight is saved. It is then trained too, unless an adapter already changes it.
        """
        saved_tokens = self._settings.trained_tokens.get(name, [])
        if not tokens and not saved_tokens:
            return
        weight = layers[0].weight
        has_bias_to_swap = self.swap and any(getattr(layer, "bias", None) is not None for layer in layers)
        is_saved_whole = weight.requires_grad or weight in self._kept
        if saved_tokens or not (is_adapted or is_saved_whole or has_bias_to_swap):
            self._token_rows[name] = TokenRows(layers, sorted({*tokens, *saved_tokens}))
            return
        for layer in layers:
            self._kept.update(layer.parameters())
        if not is_adapted and not is_saved_whole:
            weight.requires_grad_(True)

    def describe(self, unfreeze: list[str]) -> dict[str, object]:
        """Return the adapter's settings, as a checkpoint holds them."""
        settings = dataclasses.replace(
            self._settings,
            targets=sorted(self._peft_config.target_modules),
            unfreeze=unfreeze,
            trained_tokens={name: rows.tokens for name, rows in self._token_rows.items()},
        )
        return dataclasses.asdict(settings)

    def may_start_without(self, name: str) -> bool:
        """Tell whether a tensor has the base's own value until it is trained, so that a checkpoint may lack it."""
        return "lora_" not in name

    def write(self, weights: dict[str, torch.Tensor], base: ModelSource, folder: Path) -> None:
        """Write the weights as a peft adapter, with a config that names the base model and its revision."""
        weights = dict(weights)
        tensors: dict[str, torch.Tensor] = {}
        token_indices: dict[str, list[int]] = {}
        for layer, rows in self._token_rows.items():
            tensors[PEFT_PREFIX + layer + TOKEN_ROWS_SUFFIX] = rows.to_rows(weights.pop(f"{layer}.{DELTAS}"))
            token_indices[layer] = [self.swap.new_id(token) for token in rows.tokens] if self.swap else rows.tokens
        for name, tensor in weights.items():
            tensors[export.adapter_key(name)] = self._swapped(name, tensor)
        export.write_safetensors(tensors, folder / ADAPTER_WEIGHTS)

        settings = copy.copy(self._peft_config)
        settings.base_model_name_or_path = base.name
        settings.revision = base.options.get("revision")
        settings.inference_mode = True
        settings.trainable_token_indices = token_indices or None
        settings.save_pretrained(str(folder))

    def _swapped(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a parameter's value with the two tokens of `swap` exchanged, if it has an entry for each token."""
        if self.swap and name.startswith(self._vocabulary_prefixes) and self._vocabulary_size in tensor.shape:
            return self.swap.apply_to_tensor(tensor, tensor.shape.index(self._vocabulary_size))
        return tensor

    def from_own_export(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the weights that `write` was given, from the tensors that it wrote. This undoes the swap."""
        own_tokens = {layer: rows.tokens for layer, rows in self._token_rows.items()}
        weights = self._as_parameters(tensors, own_tokens)
        return {name: self._swapped(name, tensor) for name, tensor in weights.items()}

    def from_peft(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the tensors of peft's file as the model's parameters, by their names."""
        return self._as_parameters(tensors, self._settings.trained_tokens)

    def _as_parameters(
        self, tensors: dict[str, torch.Tensor], trained_tokens: dict[str, list[int]]
    ) -> dict[str, torch.Tensor]:
        """Rename the tensors of peft's file. `trained_tokens` says for each layer whose rows the file holds."""
        weights: dict[str, torch.Tensor] = {}
        for key, tensor in tensors.items():
            if key.endswith(TOKEN_ROWS_SUFFIX):
                layer = key.removeprefix(PEFT_PREFIX).removesuffix(TOKEN_ROWS_SUFFIX)
                rows_by_token = dict(zip(trained_tokens[layer], tensor.float(), strict=True))
                weights[f"{layer}.{DELTAS}"] = self._token_rows[layer].to_deltas(rows_by_token)
                continue
            name = self._name_by_alias.get(key)
            if name is None or (name in weights and not torch.equal(weights[name], tensor)):
                raise TrialError(f"The saved adapter holds {key}, for which its base model has no place.")
            weights[name] = tensor
        return weights


def _find_swap(model: PreTrainedModel, template: Template, vocabulary_size: int) -> TokenSwap | None:
    """Return the tokens that must trade their ids for the base's own settings to stop an answer, if any must."""
    stops = model.generation_config.eos_token_id
    base_stops = [stops] if isinstance(stops, int) else stops or []
    if template.end_of_turn is None or template.end_of_turn in base_stops or not template.tokenizer.is_fast:
        return None
    added_tokens = template.tokenizer.added_tokens_decoder
    base_stop = next((token for token in base_stops if token in added_tokens and token < vocabulary_size), None)
    return None if base_stop is None else TokenSwap(end_of_turn=template.end_of_turn, base_stop=base_stop)


def _tokens_to_learn(model: PreTrainedModel, template: Template) -> list[int]:
    """Return the added markers and, if the end of a turn is untrained, all untrained special tokens in use."""
    tokenizer = template.tokenizer
    tokens = []
    if template.data.add_marker_tokens and template.stop_strings:
        tokens += tokenizer.convert_tokens_to_ids(template.data.markers)
    untrained = token_rows.untrained_tokens(model, template.special_tokens_in_use(), tokenizer.added_tokens_decoder)
    if template.end_of_turn in untrained:
        tokens += untrained
    return tokens
