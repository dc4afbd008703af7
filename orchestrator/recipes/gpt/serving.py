"""Says how the weights of a `gpt` trial make predictions. Nothing here imports torch."""

from pathlib import Path

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten
from orchestrator.recipes.serving import ServedModel


def served_model(record: TrialRecord) -> ServedModel:
    """Return the model that continues each text."""
    return ServedModel(
        loader=Path(__file__).with_name("mlflow_loader.py"),
        settings={"device": "auto", "has_character_tokens": flatten(record.config).get("data.tokenizer") == "char"},
        params={"max_new_tokens": 64, "temperature": 0.0},
    )
