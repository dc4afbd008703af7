"""Implements the evaluator `lm`, which reports the loss and the perplexity on further texts."""

import itertools
from collections.abc import Iterator

from orchestrator.data import streams, tables
from orchestrator.data.faults import Faults
from orchestrator.training.evaluators.sequences import ScoredSequences, SequenceLoss
from orchestrator.training.losses import perplexity
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.sections.evaluator import Evaluator
from orchestrator.training.task import LanguageTask


class LanguageModelEvaluator:
    """Cuts each source's documents into windows of the model's context, and scores every token but the first."""

    def __init__(self, options: Evaluator, task: LanguageTask) -> None:
        self._sequences = ScoredSequences(task)
        self._labels: list[str] = []  # the source of each sequence
        windows = ((label, window) for label, path in options.sources.items() for window in _windows(path, task))
        for label, window in itertools.islice(windows, options.limit):
            self._labels.append(label)
            self._sequences.add(window, scored=len(window) - 1)

    def run(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return `LABEL/loss` and `LABEL/perplexity` for each source."""
        losses_by_label: dict[str, list[SequenceLoss]] = {}
        for label, loss in zip(self._labels, self._sequences.losses(trainer), strict=True):
            losses_by_label.setdefault(label, []).append(loss)
        metrics: dict[str, float] = {}
        for label, losses in losses_by_label.items():
            mean_loss = sum(loss.total for loss in losses) / sum(loss.tokens for loss in losses)
            metrics[f"{label}/loss"] = mean_loss
            metrics[f"{label}/perplexity"] = perplexity(mean_loss)
        return metrics


def _windows(path: str, task: LanguageTask) -> Iterator[list[int]]:
    """Yield the tokens of each document in a file, in windows that overlap by one token."""
    ending = [] if task.end_of_text is None else [task.end_of_text]
    stride = task.context - len(task.start_of_text)
    for document in _documents(path):
        tokens = task.encode(document) + ending
        for start in range(0, len(tokens) - 1, stride):
            yield tokens[start : start + stride + 1]


def _documents(path: str) -> Iterator[str]:
    """Yield each cell in a table's `text` column, or the whole of any other file."""
    if tables.suffix(path) in tables.SUFFIXES:
        faults = Faults(advice="")
        yield from tables.texts(tables.Files(path), "text", faults)
        faults.settle()  # raises TableError if any row was unusable
    else:
        with streams.open_text(path) as file:
            yield file.read()
