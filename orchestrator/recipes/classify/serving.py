"""Says how the weights of a `classify` trial make predictions. Nothing here imports torch."""

from pathlib import Path

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten
from orchestrator.recipes.classify.config import PROBLEM_TYPES
from orchestrator.recipes.serving import Output, ServedModel
from orchestrator.training import starting_point

OUTPUT_BY_PROBLEM_TYPE: dict[str, Output] = {
    PROBLEM_TYPES["single_label"]: "text",
    PROBLEM_TYPES["multi_label"]: "texts",
    PROBLEM_TYPES["regression"]: "number",
}


def served_model(record: TrialRecord, weights: Path) -> ServedModel:
    """Return the model that gives a label, a list of labels or a number for each text or pair of texts."""
    keys = flatten(record.config)
    problem_type = starting_point.read_settings(weights / "config.json")["problem_type"]
    return ServedModel(
        loader=Path(__file__).with_name("mlflow_loader.py"),
        settings={"device": "auto", "batch_size": 32, "trust_remote_code": keys.get("model.trust_remote_code") is True},
        texts_per_row=2 if keys.get("data.text_pair") else 1,
        output=OUTPUT_BY_PROBLEM_TYPE[problem_type],
    )
