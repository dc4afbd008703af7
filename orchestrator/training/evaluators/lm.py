"""Loss and perplexity on further sources. Documents are padded, never joined."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.data import tables
from orchestrator.training.evaluators.config import Evaluator
from orchestrator.training.evaluators.sequences import Sequences
from orchestrator.training.task import LanguageTask, perplexity

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer


def _documents(path: str) -> Iterator[str]:
    if tables.suffix(path) in tables.SUFFIXES:
        yield from (str(row["text"]) for _, row in tables.rows(path, ["text"]) if row["text"] is not None)
    else:
        with tables.open_text(path) as file:
            yield file.read()


class LanguageEvaluator:
    def __init__(self, options: Evaluator, task: LanguageTask) -> None:
        self.task, self.sequences = task, Sequences(task.context)
        self.labels: list[str] = []
        windows = ((label, window) for label, path in options.sources.items() for window in self._windows(path))
        for label, window in itertools.islice(windows, options.limit):
            self.labels.append(label)
            self.sequences.add(window, len(window) - 1)

    def _windows(self, path: str) -> Iterator[list[int]]:
        context, end = self.task.context, self.task.end_of_text
        for document in _documents(path):
            tokens = self.task.encode(document) + ([] if end is None else [end])
            yield from (tokens[start : start + context + 1] for start in range(0, len(tokens) - 1, context))

    def run(self, trainer: "Trainer") -> dict[str, float]:
        by_label: dict[str, list[list[float]]] = {}
        for label, row in zip(self.labels, self.sequences.losses(trainer), strict=True):
            by_label.setdefault(label, []).append(row)
        metrics = {}
        for label, rows in by_label.items():
            loss = sum(row[0] for row in rows) / sum(row[1] for row in rows)
            metrics |= {f"{label}/loss": loss, f"{label}/perplexity": perplexity(loss)}
        return metrics
