"""Loads tokenizers and base models from the hub or a folder. Each is fetched once."""

import contextlib
import copy
import functools
import json
import os
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.values import digest
from orchestrator.training import mapped_weights
from orchestrator.training.sections.model import PretrainedModel
from orchestrator.training.splits import pinned_revision
from orchestrator.trial.trial import Trial

if TYPE_CHECKING:
    from transformers import (
        AutoConfig,
        AutoModel,
        AutoTokenizer,
        PretrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
    )


def silence_transformers() -> None:
    """Turn off transformers' warnings and progress bars."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


class ModelSource:
    """The place that a model or a tokenizer comes from: a folder, or a repository on the hub.

    A repository is read at its pinned commit, which is the one that its revision stood for when the sweep first ran.

    Attributes:
        options: The arguments that every `from_pretrained` from here needs.
        identity: A value that names the content, for use in cache keys.
    """

    def __init__(
        self, trial: Trial, key: str, name: str, revision: str = "main", trust_remote_code: bool = False
    ) -> None:
        """Locate `name`, which is the value of the spec's dotted `key`."""
        self.name = name
        self.options: dict[str, object] = {"trust_remote_code": trust_remote_code}
        self.identity: Hashable
        if os.path.isabs(name):
            self.identity = trial.context.task.file_identities.get(key, name)
        else:
            commit = pinned_revision(trial, "model", name, revision)
            self.options["revision"] = commit
            self.identity = f"{name}@{commit}"

    def load(
        self, auto_class: "type[AutoConfig | AutoModel | AutoTokenizer]", **options: object
    ) -> "PretrainedConfig | PreTrainedModel | PreTrainedTokenizerBase":
        """Return what `auto_class.from_pretrained` loads from here, or raise TrialError."""
        silence_transformers()
        try:
            return auto_class.from_pretrained(self.name, **self.options, **options)
        except OSError as error:
            raise TrialError(f"{self.name} cannot be loaded: {error}") from None

    def model(
        self, auto_class: "type[AutoModel]", config: "PretrainedConfig", mapped: bool = False, **options: object
    ) -> tuple["PreTrainedModel", dict[str, Any]]:
        """Load a model, and return it with transformers' report of missing and mismatched weights.

        With `mapped`, the blocks' weights stay in their files for now, where the model's format allows that.
        """
        # Left to itself, transformers runs unpinned kernels from the hub on a GPU, and fails where it is offline.
        options |= {"use_kernels": False, "output_loading_info": True}
        has_own_loader = self.options["trust_remote_code"] or getattr(config, "quantization_config", None)
        files = self._safetensors_files() if mapped and not has_own_loader else []
        if not files:
            model, loading_info = self.load(auto_class, config=config, **options)
            return model, loading_info

        silence_transformers()
        with torch.device("meta"):  # this is built only to find the model's concrete class
            empty_model = auto_class.from_config(copy.deepcopy(config))
        weights = mapped_weights.open_files(files, options["dtype"])
        model, loading_info = type(empty_model).from_pretrained(
            None, config=empty_model.config, state_dict=weights, **options
        )
        model.name_or_path = self.name
        model.config.name_or_path = self.name
        mapped_weights.read_into_memory(model, except_for=layers_of(model))
        return model, loading_info

    def _safetensors_files(self) -> list[str]:
        """Return the local paths of the model's safetensors files, or none if it is stored in another format."""
        from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

        fetch = functools.partial(cached_file, self.name, revision=self.options.get("revision"))
        with contextlib.suppress(OSError):
            return [fetch(SAFE_WEIGHTS_NAME)]
        with contextlib.suppress(OSError):
            index = json.loads(Path(fetch(SAFE_WEIGHTS_INDEX_NAME)).read_bytes())
            return [fetch(file) for file in sorted(set(index["weight_map"].values()))]
        return []


def architecture(model: PretrainedModel) -> "PretrainedConfig":
    """Return a model's transformers config, or raise SpecError if it cannot be loaded.

    This is for use outside a trial, so it reads the revision that the spec names. A trial uses `ModelSource` instead,
    which reads the commit that the sweep has pinned.
    """
    from transformers import AutoConfig

    silence_transformers()
    try:
        return AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise SpecError(
            f"model.name, {model.name}, is no model's folder and cannot be had from the hub: {error}"
        ) from None


def tokenizer_folder(trial: Trial, source: ModelSource, options: dict[str, Any]) -> tuple[Path, str]:
    """Return the store's copy of a tokenizer, and its cache key. Data preparation and training both use that copy."""

    def fetch(folder: Path) -> None:
        from transformers import AutoTokenizer

        source.load(AutoTokenizer, **options).save_pretrained(folder)

    key = f"tokenizer-{digest([source.identity, options], 32)}"
    return trial.shared(key, fetch), key


def open_tokenizer(folder: Path, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    """Return the tokenizer that is saved in a folder."""
    from transformers import AutoTokenizer

    silence_transformers()
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return a transformers model's blocks, which are taken to be its ModuleList with the most parameters."""

    def parameter_count(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(module_lists, key=parameter_count, default=[]))


def is_stock(model_config: "PretrainedConfig", options: PretrainedModel, model_types: Collection[str]) -> bool:
    """Tell whether a model is of one of these types, and runs transformers' own code for that type.

    A repository that brings its own code may have nothing in common with the type but its name.
    """
    runs_remote_code = options.trust_remote_code and getattr(model_config, "auto_map", None)
    return model_config.model_type in model_types and not runs_remote_code
