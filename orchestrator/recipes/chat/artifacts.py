"""Writes the tables that a trial sends to its tracker: its predictions, and its first batch."""

import csv
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import pyarrow
import pyarrow.parquet
from transformers import PreTrainedTokenizerBase

from orchestrator.recipes.chat.scores import Scores
from orchestrator.recipes.chat.templates import Encoded
from orchestrator.recipes.chat.turns import Record
from orchestrator.trial.trial import Trial

BEST_AND_WORST_ROWS = 10
Row = Mapping[str, str | float | None]


def prediction_rows(
    records: Sequence[Record], references: Sequence[str], predictions: Sequence[str], scores: Scores
) -> list[Row]:
    """Return a row for each validation example, with its cells and its results. What a metric lacks is None.

    A column of the data that has the name of a result gets the prefix `source_`.
    """
    rows: list[Row] = []
    columns = itertools.zip_longest(records, references, predictions, scores.per_example, scores.explanations)
    for record, reference, prediction, score, explanation in columns:
        results = {"reference": reference, "prediction": prediction, "score": score, "explanation": explanation}
        cells = {f"source_{name}" if name in results else name: cell for name, cell in record.cells.items()}
        rows.append({**cells, **results})
    return rows


def log_predictions(trial: Trial, step: int, rows: list[Row], higher_is_better: bool) -> None:
    """Log all the rows as Parquet and as CSV, and the best and the worst few as CSV files of their own."""
    types = {name: pyarrow.float64() if name == "score" else pyarrow.string() for name in _column_names(rows)}
    schema = pyarrow.schema(types.items())
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"predictions-step-{step}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path)
        trial.log_artifact(path)
    _log_csv(trial, f"predictions-step-{step}.csv", rows)
    scored_rows = [row for row in rows if row["score"] is not None]
    if not scored_rows:
        return
    best_first = sorted(scored_rows, key=lambda row: cast(float, row["score"]), reverse=higher_is_better)
    worst_first = best_first[::-1]
    _log_csv(trial, f"best-step-{step}.csv", best_first[:BEST_AND_WORST_ROWS])
    _log_csv(trial, f"worst-step-{step}.csv", worst_first[:BEST_AND_WORST_ROWS])


def log_first_batch(trial: Trial, examples: Sequence[Encoded], tokenizer: PreTrainedTokenizerBase) -> None:
    """Log what the model reads and what it learns of each example, so that a wrong template shows at a glance."""
    rows: list[Row] = []
    for example in examples:
        learned = list(itertools.compress(example.tokens[1:], example.labelled[1:]))  # nothing predicts the first
        rows.append(
            {
                "text": tokenizer.decode(example.tokens),
                "learned": tokenizer.decode(learned),
                "tokens": len(example.tokens),
                "labels": len(learned),
            }
        )
    _log_csv(trial, "first-batch.csv", rows)


def _column_names(rows: list[Row]) -> list[str]:
    """Return the names that any row has. The rows of a fold may come from two tables."""
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def _log_csv(trial: Trial, name: str, rows: list[Row]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, fieldnames=_column_names(rows))
            writer.writeheader()
            writer.writerows(rows)
        trial.log_artifact(path)
