"""Implements the evaluator `choice`, in which the model answers a question with the choice that has the lowest loss."""

import contextlib
import math
import statistics
from dataclasses import dataclass
from typing import Any

from orchestrator.data import cells, tables
from orchestrator.data.faults import TableError
from orchestrator.training.evaluators.sequences import ScoredSequences
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.sections.evaluator import CHOICE_COLUMNS, Evaluator
from orchestrator.training.task import LanguageTask


@dataclass
class Question:
    """A multiple-choice question."""

    text: str
    choices: list[str]
    answer: int  # the index of the right choice

    @property
    def right_choice(self) -> str:
        return self.choices[self.answer]


class MultipleChoiceEvaluator:
    """Scores each choice as the continuation of its question."""

    def __init__(self, options: Evaluator, task: LanguageTask) -> None:
        self._sequences = ScoredSequences(task)  # one for each choice, in the order of the questions
        self._questions_by_task: dict[str, list[Question]] = {}
        for name, path in options.tasks.items():
            questions = [_parse_question(path, line, row) for line, row in tables.rows(path, CHOICE_COLUMNS)]
            self._questions_by_task[name] = questions[: options.limit]
            for question in self._questions_by_task[name]:
                prompt_tokens = task.encode(_few_shot_prompt(question, questions, options.shots))
                if not prompt_tokens:  # a choice's first token must follow something
                    prompt_tokens = [0]
                for choice in question.choices:
                    choice_tokens = task.encode(f" {choice}")
                    self._sequences.add([*prompt_tokens, *choice_tokens], scored=len(choice_tokens))

    def run(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return the mean of each metric over each task's questions, as `TASK/METRIC`."""
        losses = iter(self._sequences.losses(trainer))
        scores_by_name: dict[str, list[float]] = {}
        for task_name, questions in self._questions_by_task.items():
            for question in questions:
                choice_losses = [next(losses).total for _ in question.choices]
                for metric, score in _scores(question, choice_losses).items():
                    scores_by_name.setdefault(f"{task_name}/{metric}", []).append(score)
        return {name: statistics.fmean(scores) for name, scores in scores_by_name.items()}


def _parse_question(path: str, line: int, row: dict[str, Any]) -> Question:
    """Return a table's row as a question, or raise TableError."""
    with contextlib.suppress(ValueError, TypeError):
        choices = cells.structure(row["choices"])
        answer = float(row["answer"])
        has_choices = isinstance(choices, list) and "" not in choices
        if row["question"] and has_choices and answer in range(len(choices)):
            return Question(
                text=_cell_text(row["question"]),
                choices=[_cell_text(choice) for choice in choices],
                answer=int(answer),
            )
    raise TableError(f"{path}:{line}: a row needs a question, a list of choices, and the right one's index from 0.")


def _cell_text(cell: object) -> str:
    """Return a cell's value as text, without the warnings that a training table would give."""
    return cells.text_of(cell, "", lambda _: None)


def _few_shot_prompt(question: Question, all_questions: list[Question], shots: int) -> str:
    """Return a question's text, preceded by the first `shots` other questions, each with its right answer."""
    solved = [other for other in all_questions[: shots + 1] if other is not question][:shots]
    return "".join(f"{other.text} {other.right_choice}\n\n" for other in solved) + question.text


def _scores(question: Question, choice_losses: list[float]) -> dict[str, float]:
    """Return one question's metrics, given the summed loss of each choice. A single choice has no accuracy."""
    answer_bytes = len(question.right_choice.encode())
    scores = {"bits_per_byte": choice_losses[question.answer] / (answer_bytes * math.log(2))}
    if len(choice_losses) > 1:
        per_character = [loss / len(choice) for loss, choice in zip(choice_losses, question.choices, strict=True)]
        scores["accuracy"] = float(_index_of_lowest(choice_losses) == question.answer)
        scores["accuracy_norm"] = float(_index_of_lowest(per_character) == question.answer)
    return scores


def _index_of_lowest(losses: list[float]) -> int:
    return losses.index(min(losses))
