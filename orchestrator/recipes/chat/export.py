"""Writes what a trial trained so that plain peft or transformers loads it."""

import copy
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.templates import Template
from orchestrator.training.pretrained import ModelSource

DISK_MARGIN = 1.03


def adapter_key(name: str) -> str:
    """A tensor's name in peft's file. Base weights may be there too, and peft loads them over the base's."""
    name = re.sub(r"(\.lora_\w+)\.default", r"\1", name)
    return "base_model.model." + name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def write_adapter(weights: dict[str, torch.Tensor], adapter: Any, origin: ModelSource, folder: Path) -> None:
    saved = copy.copy(adapter)
    saved.base_model_name_or_path, saved.revision = origin.name, origin.options.get("revision")
    saved.inference_mode = True
    saved.save_pretrained(str(folder))
    _write({adapter_key(name): x for name, x in weights.items()}, folder / "adapter_model.safetensors")


def write_model(weights: dict[str, torch.Tensor], architecture: Any, folder: Path) -> None:
    architecture.save_pretrained(folder)
    _write(weights, folder / "model.safetensors")


def _write(weights: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path, {"format": "pt"})


def write_tokenizer(template: Template, folder: Path) -> None:
    """Its chat template is the one that training used, so that `apply_chat_template` serves the model rightly."""
    tokenizer = template.tokenizer
    original, tokenizer.chat_template = tokenizer.chat_template, template.jinja
    try:
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = original


def check_disk(needed: int, folder: Path) -> None:
    if (free := shutil.disk_usage(folder).free) < needed * DISK_MARGIN:
        raise TrialError(
            f"A checkpoint needs {needed * DISK_MARGIN / 2**20:,.0f} MiB, but {free / 2**20:,.0f} MiB are free "
            f"at {folder}. Free some space, or use another store."
        )
