"""Computes the metrics of one evaluation, and the score of each example."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import display_text
from orchestrator.recipes.chat.turns import Message, Record, Turn, messages_of
from orchestrator.training.losses import perplexity

if TYPE_CHECKING:
    from orchestrator.recipes.chat.judge import Client

MAX_BLEU = 100.0  # rounding can take sacrebleu's score just above it


@dataclass
class Scores:
    """The result of one way to score the validation examples."""

    metrics: dict[str, float]
    per_example: Sequence[float | None]
    explanations: Sequence[str] = ()
    # For each metric that is a mean of `per_example`, the examples that it is taken over.
    means: dict[str, list[int]] = field(default_factory=dict)


def perplexities(losses: Sequence[Sequence[float]]) -> Scores:
    """Return the loss and the perplexities, given each example's summed loss and its number of labels."""
    label_count = sum(count for _, count in losses)
    if not label_count:
        raise TrialError("The validation data has no token to predict: its answers are empty.")
    loss = sum(total for total, _ in losses) / label_count
    per_example = [perplexity(total / count) if count else None for total, count in losses]
    metrics = {
        "eval/loss": loss,
        "eval/perplexity": perplexity(loss),
        "eval/perplexity_per_example": statistics.fmean(value for value in per_example if value is not None),
    }
    return Scores(metrics=metrics, per_example=per_example)


def bleu(predictions: Sequence[str], references: Sequence[str]) -> Scores:
    """Return each prediction's sentence BLEU, and their mean. A blank reference gives 0."""
    from sacrebleu import BLEU

    metric = BLEU(effective_order=True)
    per_example = [
        min(metric.sentence_score(prediction, [reference]).score, MAX_BLEU) if reference.strip() else 0.0
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    return Scores(
        metrics={"eval/bleu": statistics.fmean(per_example)},
        per_example=per_example,
        means={"eval/bleu": list(range(len(per_example)))},
    )


def transcript(turns: Sequence[Turn]) -> str:
    """Return all that comes before the final answer, as plain text. A lone prompt gets no speaker's name."""
    *before_final_answer, _ = messages_of(turns[0].system, turns)
    if [message["role"] for message in before_final_answer] == ["user"]:
        return str(before_final_answer[0]["content"])
    return "\n\n".join(map(_transcript_entry, before_final_answer))


def _transcript_entry(message: Message) -> str:
    entry = f"{message['role'].title()}: {message['content']}"
    if "tool_calls" in message:
        entry += display_text([call["function"] for call in message["tool_calls"]])
    return entry


def rubric_fields(record: Record, reference: str, prediction: str) -> dict[str, str]:
    """Return the values that a judge's rubric may show of one example: its cells, and the three standard fields."""
    return {**record.cells, "prompt": transcript(record.turns), "reference": reference, "prediction": prediction}


def judge_grades(client: "Client", examples: Sequence[dict[str, str]]) -> Scores:
    """Have the judge grade each example, given as its `rubric_fields`, and return the grades and their means.

    A failed call is left out of every mean. If all fail, there is no `eval/judge`.
    """
    rubric = client.rubric
    grades = client.grade([rubric.fill(fields) for fields in examples])
    graded = {index: grade.score for index, grade in enumerate(grades) if grade.score is not None}
    means: dict[str, list[int]] = {}
    for index in graded:
        means.setdefault("eval/judge", []).append(index)
        group = examples[index].get(rubric.group_by, "").strip() if rubric.group_by else ""
        if group:
            means.setdefault(f"eval/judge/{group}", []).append(index)
    metrics = {name: statistics.fmean(graded[index] for index in indices) for name, indices in means.items()}
    metrics["eval/judge_failed"] = sum(grade.score is None for grade in grades)
    return Scores(
        metrics=metrics,
        per_example=[grade.score for grade in grades],
        explanations=[grade.explanation for grade in grades],
        means=means,
    )
