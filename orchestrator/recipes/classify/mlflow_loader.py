"""Loads a text classifier as an MLflow model. This file is copied into the model, so it imports only libraries."""

from typing import Any

import pandas
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

Prediction = str | list[str] | float


class Classifier:
    """Predicts as the trial did when it was scored. Its saved tokenizer holds the length and the lower-casing."""

    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        trust = {"trust_remote_code": settings["trust_remote_code"]}
        device = settings["device"]
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(folder, **trust)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, **trust)
        self.model.to(device).eval()
        self._batch_size = settings["batch_size"]

    def predict(self, table: pandas.DataFrame, params: dict[str, Any] | None = None) -> list[Prediction]:
        """Return a prediction for each row of a table that has one column of texts, or two for pairs."""
        rows = table.fillna("").to_numpy().tolist()
        shortest_first = sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index])))
        predictions: dict[int, Prediction] = {}
        for start in range(0, len(rows), self._batch_size):
            indices = shortest_first[start : start + self._batch_size]
            logits = self._logits([rows[index] for index in indices])
            predictions.update(zip(indices, map(self._prediction, logits), strict=True))
        return [predictions[index] for index in range(len(rows))]

    def _logits(self, rows: list[list[str]]) -> torch.Tensor:
        columns = [list(column) for column in zip(*rows, strict=True)]
        batch = self.tokenizer(*columns, truncation="longest_first", padding=True, return_tensors="pt")
        with torch.inference_mode():
            return self.model(**batch.to(self.model.device)).logits.cpu()

    def _prediction(self, logits: torch.Tensor) -> Prediction:
        config = self.model.config
        if config.problem_type == "regression":
            return float(logits[0])
        if config.problem_type == "multi_label_classification":  # a class applies when its probability is above a half
            return [config.id2label[index] for index, logit in enumerate(logits.tolist()) if logit > 0]
        return str(config.id2label[int(logits.argmax())])


def _load_pyfunc(folder: str, settings: dict[str, Any]) -> Classifier:
    """Return the model in a folder of weights. MLflow calls this."""
    return Classifier(folder, settings)
