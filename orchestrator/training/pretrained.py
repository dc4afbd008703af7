"""Tokenizers and base models from the hub or a folder, fetched once and kept between trials."""

import contextlib
import copy
import functools
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.values import digest
from orchestrator.training import mapped_weights, splits
from orchestrator.training.config import PretrainedModel
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

KEPT_BYTES = 4 * 2**30  # of base models beside the one in use
Loaded = TypeVar("Loaded", bound=nn.Module)


def quiet() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


class ModelSource:
    """Where a model or a tokenizer comes from. `identity` names its content."""

    def __init__(
        self, trial: Trial, key: str, name: str, revision: str = "main", trust_remote_code: bool = False
    ) -> None:
        self.name = name
        self.options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if os.path.isabs(name):
            self.identity: Any = trial.context.task.file_identities.get(key, name)
        else:
            self.options["revision"] = splits.revision(trial, "model", name, revision)
            self.identity = f"{name}@{self.options['revision']}"

    def load(self, kind: Any, **options: Any) -> Any:
        quiet()
        try:
            return kind.from_pretrained(self.name, **self.options, **options)
        except OSError as error:
            raise TrialError(f"{self.name} cannot be loaded: {error}") from None

    def model(self, kind: Any, config: Any, mapped: bool = False, **options: Any) -> tuple[Any, dict[str, Any]]:
        """And what transformers says of the load. `mapped` leaves the blocks' weights in their files, if it can."""
        # Left to itself, transformers runs unpinned kernels from the hub on a GPU, and fails where it is offline.
        options |= {"use_kernels": False, "output_loading_info": True}
        own_loader = self.options["trust_remote_code"] or getattr(config, "quantization_config", None)
        if not (mapped and not own_loader and (files := self._safetensors())):
            return tuple(self.load(kind, config=config, **options))
        quiet()
        with torch.device("meta"):
            outline = kind.from_config(copy.deepcopy(config))
        weights = mapped_weights.open_files(files, options["dtype"])
        model, loading = type(outline).from_pretrained(None, config=outline.config, state_dict=weights, **options)
        model.name_or_path = model.config.name_or_path = self.name
        mapped_weights.read(model, but=layers_of(model))
        return model, loading

    def _safetensors(self) -> list[str]:
        """Empty for a model in another format."""
        from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

        find = functools.partial(cached_file, self.name, revision=self.options.get("revision"))
        with contextlib.suppress(OSError):
            return [find(SAFE_WEIGHTS_NAME)]
        with contextlib.suppress(OSError):
            index = json.loads(Path(find(SAFE_WEIGHTS_INDEX_NAME)).read_bytes())
            return list(map(find, sorted(set(index["weight_map"].values()))))
        return []


def architecture(model: PretrainedModel) -> Any:
    """A model's config outside a trial, where no commit is pinned."""
    from transformers import AutoConfig

    quiet()
    try:
        return AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise SpecError(
            f"model.name, {model.name}, is no model's folder and cannot be had from the hub: {error}"
        ) from None


def tokenizer_folder(trial: Trial, origin: ModelSource, options: dict[str, Any]) -> tuple[Path, str]:
    """The one copy that preparation and training both use, and its key."""

    def fetch(folder: Path) -> None:
        from transformers import AutoTokenizer

        origin.load(AutoTokenizer, **options).save_pretrained(folder)

    key = f"tokenizer-{digest([origin.identity, options], 32)}"
    return trial.shared(key, fetch), key


def open_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    quiet()
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def base_model(trial: Trial, key: Hashable, load: Callable[[], Loaded]) -> Loaded:
    """Like `trial.cached`, but a sweep over many models does not keep them all."""
    kept: OrderedDict[Hashable, Any] = trial.cached("base models", OrderedDict)
    if key not in kept:
        while sum(x.nbytes for model in kept.values() for x in model.parameters()) > KEPT_BYTES:
            kept.popitem(last=False)
            trial.context.worker_cache.free_dropped()
        with separate_randomness(0):
            kept[key] = load()
    kept.move_to_end(key)
    model: Loaded = kept[key]
    return model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """A transformers model's blocks: its largest list of modules."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(x.numel() for x in layers.parameters()), default=[]))


def is_stock(shape: Any, options: PretrainedModel, types: Collection[str]) -> bool:
    """Whether it is transformers' own code for one of these types. A repository's own may only share the name."""
    return shape.model_type in types and not (options.trust_remote_code and getattr(shape, "auto_map", None))
