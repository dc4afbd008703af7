"""Writes what a trial trained so that plain peft or transformers loads it."""

import copy
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from transformers import PretrainedConfig

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.templates import Template
from orchestrator.training.pretrained import ModelSource

if TYPE_CHECKING:
    from peft import LoraConfig

DISK_MARGIN = 1.03
MEBIBYTE = 2**20


def adapter_key(parameter_name: str) -> str:
    """Return the name that a parameter has in peft's adapter file.

    It also works for a weight of the base model, which peft then loads over the base's own.
    """
    name = re.sub(r"(\.lora_\w+)\.default", r"\1", parameter_name)
    name = name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    return f"base_model.model.{name}"


def write_adapter(weights: dict[str, torch.Tensor], adapter: "LoraConfig", base: ModelSource, folder: Path) -> None:
    """Write the weights as a peft adapter, with a config that names the base model and its revision."""
    saved_config = copy.copy(adapter)
    saved_config.base_model_name_or_path = base.name
    saved_config.revision = base.options.get("revision")
    saved_config.inference_mode = True
    saved_config.save_pretrained(str(folder))
    renamed = {adapter_key(name): tensor for name, tensor in weights.items()}
    _write_safetensors(renamed, folder / "adapter_model.safetensors")


def write_model(weights: dict[str, torch.Tensor], architecture: PretrainedConfig, folder: Path) -> None:
    """Write the weights as a whole transformers model."""
    architecture.save_pretrained(folder)
    _write_safetensors(weights, folder / "model.safetensors")


def _write_safetensors(weights: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path, metadata={"format": "pt"})


def write_tokenizer(template: Template, folder: Path) -> None:
    """Write the tokenizer with the chat template that training used, so that `apply_chat_template` suits the model."""
    tokenizer = template.tokenizer
    original_template = tokenizer.chat_template
    tokenizer.chat_template = template.jinja
    try:
        tokenizer.save_pretrained(folder)
    finally:  # the worker's later trials use the same tokenizer
        tokenizer.chat_template = original_template


def check_disk(checkpoint_bytes: int, folder: Path) -> None:
    """Raise TrialError if the folder's disk has no room for a checkpoint of this size."""
    needed = checkpoint_bytes * DISK_MARGIN
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise TrialError(
            f"A checkpoint needs {needed / MEBIBYTE:,.0f} MiB, but {free / MEBIBYTE:,.0f} MiB are free "
            f"at {folder}. Free some space, or use another store."
        )
