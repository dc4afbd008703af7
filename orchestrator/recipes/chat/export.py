"""Writes what a trial trained so that plain peft or transformers loads it."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PretrainedConfig

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import generation
from orchestrator.recipes.chat.saved_settings import PEFT_PREFIX
from orchestrator.recipes.chat.sections import Generation
from orchestrator.recipes.chat.stop_token import TokenSwap
from orchestrator.recipes.chat.templates import Template

DISK_MARGIN = 1.03
MEBIBYTE = 2**20


def adapter_key(parameter_name: str) -> str:
    """Return the name that a parameter has in peft's adapter file.

    It also works for a weight of the base model, which peft then loads over the base's own.
    """
    name = re.sub(r"(\.lora_\w+)\.default", r"\1", parameter_name)
    name = name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    return PEFT_PREFIX + name


def write_model(weights: dict[str, torch.Tensor], architecture: PretrainedConfig, folder: Path) -> None:
    """Write the weights as a whole transformers model."""
    architecture.save_pretrained(folder)
    write_safetensors(weights, folder / "model.safetensors")


def write_safetensors(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Write tensors to a file that transformers and peft accept."""
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path, metadata={"format": "pt"})


def write_tokenizer(template: Template, swap: TokenSwap | None, folder: Path) -> None:
    """Write the tokenizer with the chat template that training used, so that `apply_chat_template` suits the model."""
    tokenizer = template.tokenizer
    original_template = tokenizer.chat_template
    tokenizer.chat_template = template.jinja
    try:
        tokenizer.save_pretrained(folder)
    finally:  # the worker's later trials use the same tokenizer
        tokenizer.chat_template = original_template
    if swap:
        swap.apply_to_saved_tokenizer(folder)


def write_generation_config(options: Generation, template: Template, swap: TokenSwap | None, folder: Path) -> None:
    """Write the settings with which the model generates as it does in an evaluation."""
    settings = generation.generation_config(options, template)
    # transformers needs to be given the tokenizer for stop strings, so markers count only where nothing else stops.
    stop_strings = [*options.stop, *(template.stop_strings if template.end_of_turn is None else ())]
    settings.stop_strings = [string for string in stop_strings if string] or None
    if swap:
        settings.eos_token_id = sorted(map(swap.new_id, template.stop_tokens))
        settings.bos_token_id = swap.new_id(settings.bos_token_id)
        settings.pad_token_id = swap.new_id(settings.pad_token_id)
    settings.save_pretrained(folder)


def check_disk(checkpoint_bytes: int, folder: Path) -> None:
    """Raise TrialError if the folder's disk has no room for a checkpoint of this size."""
    needed = checkpoint_bytes * DISK_MARGIN
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise TrialError(
            f"A checkpoint needs {needed / MEBIBYTE:,.0f} MiB, but {free / MEBIBYTE:,.0f} MiB are free "
            f"at {folder}. Free some space, or use another store."
        )
