"""Reads what a saved model says about its head and its inputs, without its weights. Nothing here imports torch."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.recipes.classify.config import PROBLEM_TYPES, Config, TaskKind
from orchestrator.recipes.classify.labels import label_text
from orchestrator.recipes.classify.refusal import Refusal
from orchestrator.training import durations, starting_point

LOAD_KEY = "train.load.path"
NAME_KEY = "model.name"
HEAD_TENSOR = re.compile(r"(classifier|score|classification_head|logits_proj)\.")
# These have a layer of the same name as a text classifier's, which is trained for something else.
OTHER_ARCHITECTURES = ("TokenClassification", "MultipleChoice")
DEFAULT_HEAD_SIZE = 2  # transformers leaves two unnamed classes out of a config
HEADER_LENGTH_BYTES = 8  # a safetensors file begins with the length of its header
MAX_HEADER_BYTES = 100_000_000
# The keys of transformers' configs that change what a model computes, and not the shapes of its weights.
BEHAVIOUR_KEYS = (
    *("num_attention_heads", "n_heads", "hidden_act", "hidden_activation", "activation"),
    *("layer_norm_eps", "position_embedding_type", "is_decoder", "classifier_pooling"),
)


class SavedHead(NamedTuple):
    """The trained head of the model that a trial starts from."""

    key: str  # the one that names the model
    classes: tuple[str, ...]  # in the order of the outputs. Unnamed ones are LABEL_0, LABEL_1 and so on
    task: TaskKind | None  # None if it was saved without saying whether a row has one class or several
    is_required: bool  # whether it is an error that the head does not suit the data


class SavedInputs(NamedTuple):
    """How the model under `train.load.path` was run when it was scored, as far as its folder says."""

    max_length: int | None = None
    has_tokenizer: bool = False  # whether the folder holds the tokenizer itself
    tokenizer_digest: str | None = None
    tokenizer_keys: Mapping[str, object] = {}  # the `data` keys that chose another tokenizer than the model's
    behaviour: Mapping[str, object] = {}  # its values for BEHAVIOUR_KEYS


def generic_classes(size: int) -> tuple[str, ...]:
    """Return the names that transformers gives to the classes of a head when nobody has named them."""
    return tuple(f"LABEL_{index}" for index in range(size))


def uses_head_of_model(config: Config) -> bool:
    """Tell whether a head in `model.name` is to be kept, provided that nothing is loaded from `train.load.path`."""
    return config.model.pretrained and config.model.head == "auto"


def head_in_config(
    settings: Mapping[str, Any], tensor_names: Iterable[str] | None, key: str, config: Config
) -> SavedHead | None:
    """Return the head of a model with this `config.json`, or None if it has none.

    Where `tensor_names` is None, because the weights are not at hand, the config's `architectures` decide.
    """
    architectures = " ".join(settings.get("architectures") or ())
    if tensor_names is None:
        has_head = "SequenceClassification" in architectures
    else:
        is_for_other_task = any(name in architectures for name in OTHER_ARCHITECTURES)
        has_head = not is_for_other_task and any(HEAD_TENSOR.match(name) for name in tensor_names)
    if not has_head:
        return None

    names = {int(index): label_text(name) for index, name in (settings.get("id2label") or {}).items()}
    classes = tuple(names[index] for index in sorted(names))
    classes = classes or generic_classes(settings.get("num_labels") or DEFAULT_HEAD_SIZE)
    task = next((task for task, name in PROBLEM_TYPES.items() if name == settings.get("problem_type")), None)
    if task is None and len(classes) == 1:
        task = "regression"
    only_evaluates = config.train.duration == durations.ZERO
    return SavedHead(key=key, classes=classes, task=task, is_required=key == LOAD_KEY or only_evaluates)


def head_in_export(folder: Path, key: str, config: Config) -> SavedHead | None:
    """Return the head in a folder that transformers has saved, or None if it has none."""
    if not (folder / "config.json").exists():
        if starting_point.is_checkpoint(folder):
            raise Refusal(f"{key} is a checkpoint to resume from, and no exported model. Give it as {LOAD_KEY}.", key)
        return None
    return head_in_config(starting_point.read_settings(folder / "config.json"), _tensor_names(folder), key, config)


def head_to_load(folder: Path, config: Config) -> SavedHead | None:
    """Return the head in the folder that `train.load.path` gives, or None if that folder does not name its classes."""
    if config.model.head == "new":
        raise Refusal(
            f"model.head is new, but {LOAD_KEY} loads the whole model with its head. "
            f"To put a new head on an exported model, give it as {NAME_KEY}.",
            key="model.head",
        )
    if not starting_point.is_checkpoint(folder):
        return head_in_export(folder, LOAD_KEY, config)
    manifest = starting_point.read_manifest(folder)
    described = manifest.get("task") or {}
    data_keys = manifest["config"].get("data", {})
    task = described.get("task") or data_keys.get("task")
    classes = described.get("classes") or ([data_keys["label"]] if task == "regression" else data_keys.get("labels"))
    if not classes:
        return None
    return SavedHead(key=LOAD_KEY, classes=tuple(map(label_text, classes)), task=task, is_required=True)


def inputs_to_load(folder: Path) -> SavedInputs:
    """Return how the model in the folder that `train.load.path` gives was run."""
    if not starting_point.is_checkpoint(folder):
        tokenizer_settings = _settings_if_present(folder / "tokenizer_config.json")
        return SavedInputs(
            max_length=tokenizer_settings.get("model_max_length"),
            has_tokenizer=bool(tokenizer_settings),
            behaviour=behaviour_of(_settings_if_present(folder / "config.json")),
        )
    manifest = starting_point.read_manifest(folder)
    described = manifest.get("task") or {}
    data_keys = manifest["config"].get("data", {})
    overrides = manifest["config"].get("model", {}).get("overrides", {})
    return SavedInputs(
        max_length=described.get("max_length") or data_keys.get("max_length"),
        tokenizer_digest=described.get("tokenizer"),
        tokenizer_keys={name: data_keys[name] for name in ("tokenizer", "tokenizer_kwargs") if data_keys.get(name)},
        behaviour=described.get("behaviour") or behaviour_of(overrides),
    )


def behaviour_of(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the values that a model's config has for BEHAVIOUR_KEYS."""
    return {name: settings[name] for name in BEHAVIOUR_KEYS if name in settings}


def _settings_if_present(path: Path) -> dict[str, Any]:
    return starting_point.read_settings(path) if path.exists() else {}


def _tensor_names(folder: Path) -> list[str] | None:
    """Return the names in the headers of a folder's safetensors files, or None if its weights are in another format."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        return None
    names: list[str] = []
    for path in files:
        try:
            with open(path, "rb") as file:
                header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
                names += json.loads(file.read(min(header_length, MAX_HEADER_BYTES)))
        except (OSError, ValueError):
            raise TrialError(f"{path} cannot be read as a safetensors file.") from None
    return names
