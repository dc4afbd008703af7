"""Works out what a trial starts from: its base model, its tokenizer, and any adapter that it trains on from."""

import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import saved_settings
from orchestrator.recipes.chat.config import Config
from orchestrator.training.pretrained import ModelSource, silence_transformers
from orchestrator.trial.trial import Trial

TOKENIZER_CONFIG = "tokenizer_config.json"


class StartingModel(NamedTuple):
    """The places that a trial's model comes from."""

    config: Config  # with the saved adapter's settings, and with its folder as `train.load.path`
    base: ModelSource
    tokenizer: ModelSource  # the one that was saved with the weights, where there is one
    adapter: saved_settings.Adapter | None  # the saved one


def find(config: Config, trial: Trial) -> StartingModel:
    """Return what the trial starts from. Raises TrialError if a key contradicts that."""
    model = config.model
    named = ModelSource(trial, "model.name", model.name, model.revision, model.trust_remote_code)
    base = named
    tokenizer = named
    named_adapter = trial.cached(("adapter", named.name, named.identity), lambda: _adapter_folder(named))
    if model.base and not named_adapter:
        raise TrialError(f"model.base is set, but {model.name} holds no adapter. Leave it out.")
    if named_adapter:
        base_name = model.base or saved_settings.base_name(named_adapter)
        revision = saved_settings.base_revision(named_adapter, base_name)
        base = ModelSource(trial, "model.base", base_name, revision, model.trust_remote_code)
        tokenizer = named if (named_adapter / TOKENIZER_CONFIG).exists() else base

    folder = config.train.load.folder()
    if folder and (folder / TOKENIZER_CONFIG).exists():
        tokenizer = ModelSource(trial, "train.load.path", str(folder), trust_remote_code=model.trust_remote_code)
    if not folder and named_adapter:
        folder = named_adapter
        config = config.loading(folder)
    if not folder:
        return StartingModel(config=config, base=base, tokenizer=tokenizer, adapter=None)
    adapter = saved_settings.read_adapter(folder)
    lora = saved_settings.adopt(config.lora, adapter, folder, model.model_copy(update={"name": base.name}))
    return StartingModel(config.model_copy(update={"lora": lora}), base=base, tokenizer=tokenizer, adapter=adapter)


def _adapter_folder(source: ModelSource) -> Path | None:
    """Return a local folder with the source's files if it is an adapter, and None if it is a whole model."""
    if os.path.isabs(source.name):
        return Path(source.name) if saved_settings.is_adapter(source.name) else None
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    silence_transformers()
    revision = source.options["revision"]
    if not find_adapter_config_file(source.name, revision=revision):
        return None
    patterns = [saved_settings.ADAPTER_WEIGHTS, "*.json", "*.jinja"]
    return Path(snapshot_download(source.name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
