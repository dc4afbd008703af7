"""Runs the evaluators of `train.evaluators`, each at its own interval."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from orchestrator.data import cells, streams, tables
from orchestrator.data.faults import Faults, TableError
from orchestrator.training import padding
from orchestrator.training.evaluators.config import CHOICE_COLUMNS, Evaluator
from orchestrator.training.task import IGNORED, Batch, LanguageTask, perplexity, token_losses

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer


class Sequences:
    """Token sequences of which the ends are scored. They are padded on the right, which no earlier token sees."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.items: list[tuple[list[int], int]] = []
        self.widths: tuple[int, ...] = ()

    def add(self, tokens: list[int], scored: int) -> None:
        tokens = tokens[-self.context - 1 :]
        self.items.append((tokens, min(scored, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, indices: Sequence[int]) -> Batch:
        chosen = [self.items[index] for index in indices]
        width = padding.width_for(max(len(tokens) for tokens, _ in chosen) - 1, self.widths)
        inputs = torch.zeros(len(chosen), width, dtype=torch.int64)
        labels, mask = torch.full_like(inputs, IGNORED), torch.zeros_like(inputs)
        for row, (tokens, scored) in enumerate(chosen):
            end = len(tokens) - 1
            inputs[row, :end], mask[row, :end] = torch.tensor(tokens[:-1]), 1
            labels[row, end - scored : end] = torch.tensor(tokens[len(tokens) - scored :], dtype=torch.int64)
        return {"input_ids": inputs, "attention_mask": mask, "labels": labels}

    def losses(self, trainer: "Trainer") -> list[list[float]]:
        """Each one's summed loss and its number of scored tokens."""
        self.widths = padding.fixed_widths(self.context) if trainer.strategy.kind.fixed_shapes else ()
        order = sorted(range(len(self)), key=lambda index: len(self.items[index][0]))
        return list(trainer.predict(self, token_losses, order).tolist()) if self.items else []


def _documents(path: str) -> Iterator[str]:
    if tables.suffix(path) in tables.SUFFIXES:
        yield from tables.texts(tables.Files(path), "text", faults := Faults(advice=""))
        faults.settle()
    else:
        with streams.open_text(path) as file:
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


@dataclass
class Question:
    text: str
    choices: list[str]
    answer: int


def _question(path: str, line: int, row: dict[str, Any]) -> Question:
    with contextlib.suppress(ValueError, TypeError):
        choices = cells.structure(row["choices"])
        answer = float(row["answer"])
        if row["question"] and isinstance(choices, list) and "" not in choices and answer in range(len(choices)):
            text, *others = (cells.text_of(cell, "", lambda _: None) for cell in (row["question"], *choices))
            return Question(text, others, int(answer))
    raise TableError(f"{path}:{line}: a row needs a question, a list of choices, and the right one's index from 0.")


class ChoiceEvaluator:
    def __init__(self, options: Evaluator, task: LanguageTask) -> None:
        self.sequences = Sequences(task.context)
        self.tasks: dict[str, list[Question]] = {}
        for name, path in options.tasks.items():
            questions = [_question(path, line, row) for line, row in tables.rows(path, CHOICE_COLUMNS)]
            self.tasks[name] = questions[: options.limit]
            for question in self.tasks[name]:
                shots = [other for other in questions[: options.shots + 1] if other is not question][: options.shots]
                context = task.encode("".join(f"{x.text} {x.choices[x.answer]}\n\n" for x in shots) + question.text)
                for choice in question.choices:
                    own = task.encode(f" {choice}")
                    self.sequences.add([*(context or [0]), *own], len(own))

    def run(self, trainer: "Trainer") -> dict[str, float]:
        losses = (loss for loss, _ in self.sequences.losses(trainer))
        metrics = {}
        for name, questions in self.tasks.items():
            scores: dict[str, list[float]] = {}
            for question in questions:
                for metric, value in _score(question, [next(losses) for _ in question.choices]):
                    scores.setdefault(metric, []).append(value)
            metrics |= {f"{name}/{metric}": statistics.fmean(values) for metric, values in scores.items()}
        return metrics


def _score(question: Question, losses: list[float]) -> Iterator[tuple[str, float]]:
    right = question.choices[question.answer]
    yield "bits_per_byte", losses[question.answer] / (len(right.encode()) * math.log(2))
    if len(losses) > 1:
        by_length = [loss / len(choice) for loss, choice in zip(losses, question.choices, strict=True)]
        yield "accuracy", losses.index(min(losses)) == question.answer
        yield "accuracy_norm", by_length.index(min(by_length)) == question.answer


KINDS: dict[str, Any] = {"lm": LanguageEvaluator, "choice": ChoiceEvaluator}


class Evaluators:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.options = trainer.options.evaluators if trainer.options.eval_every != "never" else {}
        self.every = {name: trainer.scale.every(x.every) for name, x in self.options.items() if x.every}
        self.get = functools.cache(lambda name: KINDS[self.options[name].type](self.options[name], trainer.task))
        for name, options in self.options.items():
            if not options.lazy:  # so that a fault in its data costs no training
                self.get(name)

    def due(self, step: int) -> list[str]:
        return [name for name, every in self.every.items() if every and step % every == 0]

    def run(self, step: int, validating: bool, last: bool) -> dict[str, float]:
        names = [x for x in self.options if last or x in self.due(step) or (validating and x not in self.every)]
        return {f"eval/{x}/{key}": value for x in names for key, value in self.get(x).run(self.trainer).items()}
