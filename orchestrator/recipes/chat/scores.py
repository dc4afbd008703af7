"""The metrics of one evaluation, and the score of each example."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import shown
from orchestrator.recipes.chat.turns import Record, Turn, messages_of
from orchestrator.training.task import perplexity

if TYPE_CHECKING:
    from orchestrator.recipes.chat.judge import Client


@dataclass
class Scores:
    metrics: dict[str, float]
    each: Sequence[float | None]
    explanations: Sequence[str] = ()


def perplexities(losses: Sequence[Sequence[float]]) -> Scores:
    """From each example's summed loss and its number of labels."""
    if not (labels := sum(count for _, count in losses)):
        raise TrialError("The validation data has no token to predict: its answers are empty.")
    loss = sum(total for total, _ in losses) / labels
    each = [perplexity(total / count) if count else None for total, count in losses]
    mean = statistics.fmean(value for value in each if value is not None)
    return Scores({"eval/loss": loss, "eval/perplexity": perplexity(loss), "eval/perplexity_per_example": mean}, each)


def bleu(predictions: Sequence[str], references: Sequence[str]) -> Scores:
    from sacrebleu import BLEU

    metric = BLEU(effective_order=True)
    each = [
        min(metric.sentence_score(prediction, [reference]).score, 100.0) if reference.strip() else 0.0
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    return Scores({"eval/bleu": statistics.fmean(each)}, each)


def transcript(chain: Sequence[Turn]) -> str:
    """All that the model was told, as plain text. A lone prompt stands as it is."""
    *told, _ = messages_of(chain[0].system, chain)
    if [message["role"] for message in told] == ["user"]:
        return str(told[0]["content"])
    calls = (shown([call["function"] for call in x["tool_calls"]]) if "tool_calls" in x else "" for x in told)
    return "\n\n".join(f"{x['role'].title()}: {x['content']}{own}" for x, own in zip(told, calls, strict=True))


def case(record: Record, reference: str, prediction: str) -> dict[str, str]:
    """What a judge's template may show."""
    return {**record.cells, "prompt": transcript(record.turns), "reference": reference, "prediction": prediction}


def judged(client: "Client", rows: Sequence[dict[str, str]]) -> Scores:
    """A failed call is left out of every mean. If all fail there is no `eval/judge`."""
    rubric = client.rubric
    verdicts = client.grade([rubric.fill(row) for row in rows])
    groups: dict[str, list[float]] = {}
    for row, (score, _) in zip(rows, verdicts, strict=True):
        if score is not None:
            groups.setdefault("eval/judge", []).append(score)
            if group := row.get(rubric.group_by or "", "").strip():
                groups.setdefault(f"eval/judge/{group}", []).append(score)
    metrics = {name: statistics.fmean(values) for name, values in groups.items()}
    metrics["eval/judge_failed"] = sum(verdict.score is None for verdict in verdicts)
    return Scores(metrics, [x.score for x in verdicts], [x.explanation for x in verdicts])
