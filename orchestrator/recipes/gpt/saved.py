"""Checks that the weights of `train.load.path` are for this very model, in ways that their shapes cannot show."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding
from orchestrator.core.values import digest
from orchestrator.training import starting_point

# The name that transformers' config has for each key under `model`.
EXPORTED_NAMES = {
    "depth": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "context": "n_positions",
    "tie_embeddings": "tie_word_embeddings",
}
MUP_KEYS = ("base_width", "base_depth", "input_multiplier", "output_multiplier")
KEYS_OF_CHECKPOINTS = ("bias", "parametrization")  # an export has these and muP's folded into its weights


def conflicts(model: dict[str, object], folder: Path) -> Iterator[Finding]:
    """Yield an error for each key under `model` that had another value when the folder's weights were saved."""
    for name, saved_value in _saved_model(folder).items():
        if model[name] != saved_value:
            message = f"model.{name} is {model[name]}, but {folder} was saved with {saved_value}. Set it to that."
            yield Finding(key=f"model.{name}", message=message)


def _saved_model(folder: Path) -> dict[str, object]:
    if starting_point.is_checkpoint(folder):
        saved = starting_point.read_manifest(folder)["config"].get("model", {})
        names = [*EXPORTED_NAMES, *KEYS_OF_CHECKPOINTS, *(MUP_KEYS if saved.get("parametrization") == "mup" else ())]
        return {name: saved[name] for name in names if name in saved}
    config_file = folder / "config.json"
    saved = starting_point.read_settings(config_file) if config_file.exists() else {}
    return {name: saved[exported] for name, exported in EXPORTED_NAMES.items() if exported in saved}


def vocabulary_digest(folder: Path) -> str | None:
    """Return a digest of the ids that the tokenizer in a folder gives its tokens, or None if there is none."""
    tokenizer_file = folder / "tokenizer.json"
    return digest(starting_point.read_settings(tokenizer_file)["model"]["vocab"]) if tokenizer_file.exists() else None


def require_same_vocabulary(vocabulary: str | None, folder: Path) -> None:
    """Raise TrialError if the folder's weights were trained with another vocabulary than the one with this digest."""
    if starting_point.is_checkpoint(folder):
        saved = starting_point.read_manifest(folder).get("task", {}).get("vocabulary")
    else:
        saved = vocabulary_digest(folder)
    if saved and vocabulary and saved != vocabulary:
        raise TrialError(
            f"data.tokenizer gives its tokens other ids than those that {folder} was trained with. "
            "Set it to the folder of that model's exported weights, which holds its tokenizer."
        )
