"""The tables that a trial sends to MLflow."""

import csv
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from orchestrator.recipes.chat.scores import Scores
from orchestrator.recipes.chat.turns import Record
from orchestrator.training.task import IGNORED, Batch
from orchestrator.trial.trial import Trial

EXTREMES = 10
Row = dict[str, Any]


def prediction_rows(
    records: Sequence[Record], references: Sequence[str], predictions: Sequence[str], scores: Scores
) -> list[Row]:
    rows = []
    for record, *values in itertools.zip_longest(records, references, predictions, scores.each, scores.explanations):
        own = dict(zip(("reference", "prediction", "score", "explanation"), values, strict=True))
        rows.append({f"source_{name}" if name in own else name: cell for name, cell in record.cells.items()} | own)
    return rows


def log_predictions(trial: Trial, step: int, rows: list[Row], higher_is_better: bool) -> None:
    schema = pyarrow.schema((name, pyarrow.float64() if name == "score" else pyarrow.string()) for name in rows[0])
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"predictions-step-{step}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path)
        trial.log_artifact(path)
    _log_csv(trial, f"predictions-step-{step}.csv", rows)
    ranked = sorted((x for x in rows if x["score"] is not None), key=lambda x: x["score"], reverse=higher_is_better)
    if ranked:
        _log_csv(trial, f"best-step-{step}.csv", ranked[:EXTREMES])
        _log_csv(trial, f"worst-step-{step}.csv", ranked[::-1][:EXTREMES])


def log_first_batch(trial: Trial, batches: Sequence[Batch], tokenizer: Any) -> None:
    """What the model reads and what it learns, so that a wrong template shows at a glance."""
    rows = []
    for batch in batches:
        for tokens, positions, labels in zip(batch["input_ids"], batch["position_ids"], batch["labels"], strict=True):
            real, learned = tokens[-int(positions[-1]) - 1 :].tolist(), labels[labels != IGNORED].tolist()
            texts = {"text": tokenizer.decode(real), "learned": tokenizer.decode(learned)}
            rows.append({**texts, "tokens": len(real), "labels": len(learned)})
    _log_csv(trial, "first-batch.csv", rows)


def _log_csv(trial: Trial, name: str, rows: list[Row]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with open(path := Path(scratch, name), "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        trial.log_artifact(path)
