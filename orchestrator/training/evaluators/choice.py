"""Multiple choice, by the log-probability of each choice's own tokens."""

import contextlib
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from orchestrator.data import tables
from orchestrator.training.evaluators.config import CHOICE_COLUMNS, Evaluator
from orchestrator.training.evaluators.sequences import Sequences
from orchestrator.training.task import LanguageTask

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer


@dataclass
class Question:
    text: str
    choices: list[str]
    answer: int


def _question(path: str, line: int, row: dict[str, Any]) -> Question:
    with contextlib.suppress(ValueError, TypeError):
        choices = json.loads(row["choices"]) if isinstance(row["choices"], str) else row["choices"]
        answer = float(row["answer"])
        if row["question"] and isinstance(choices, list) and "" not in choices and answer in range(len(choices)):
            return Question(str(row["question"]), list(map(str, choices)), int(answer))
    raise tables.TableError(
        f"{path}:{line}: a row needs a question, a list of choices, and the right one's index from 0."
    )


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
