"""The warnings that go with a ranking."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.core.error_text import error_summary
from orchestrator.core.errors import StoreDown
from orchestrator.core.formatting import format_count
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.standing import FULL_BUDGET, ScoredTrial
from orchestrator.core.trial_record import ENDED
from orchestrator.core.values import format_value
from orchestrator.outcomes import staleness

if TYPE_CHECKING:
    from orchestrator.outcomes.sweep_outcome import SweepOutcome

MOST_FROM_TRIALS = 20


def all_of(results: "SweepOutcome") -> Iterator[str]:
    yield from results.spec_warnings
    topics: dict[str, str] = {}
    for record in results.records:
        topics |= {topic: text for topic, text in record.warnings.items() if topic not in topics}
    yield from list(topics.values())[:MOST_FROM_TRIALS]
    yield from _devices(results)
    yield from _lowered(results)
    yield from _cut_short(results)
    if best := results.ranking.best:
        yield from _unfinished(results, best)
        yield from _damaged_weights(results, best)
    for state in ("failed", "diverged"):
        yield from _lost(results, state)
    yield from staleness.warning(results.stale, len(results.records))


def _devices(results: "SweepOutcome") -> Iterator[str]:
    ran = [
        record
        for record in results.records
        if record.device and set(results.recipe.keys.device).isdisjoint(record.params)
    ]
    kinds = sorted({record.ran_on for record in ran})
    if len(kinds) > 1:
        yield f"Trials ran on {' and on '.join(kinds)}. They are ranked together."


def _lowered(results: "SweepOutcome") -> Iterator[str]:
    if sizes := [min(record.micro_batches.values()) for record in results.records if record.micro_batches]:
        yield (
            f"To fit their devices, {format_count(len(sizes), 'trial')} ran with a lower micro batch, down to {min(sizes)}. "
            "That changes only rounding and dropout's draws."
        )


def _cut_short(results: "SweepOutcome") -> Iterator[str]:
    runs, best = results.history.runs, results.ranking.best
    if runs and runs[-1].end and (limit := runs[-1].end.limit):
        started = sum(record.starts > 0 for record in results.records)
        text = f"{limit} ended the sweep, when {started:,} of {format_count(max(runs[-1].total, started), 'trial')} had started."
        yield f"{text} With a higher one, the same command goes on."
    if best and best.trial.state == "pruned" and "budget" in (best.trial.verdict or ()):
        yield f"The budget was too small for the best trial to finish. It was {_stop(best)}."


def _damaged_weights(results: "SweepOutcome", best: ScoredTrial) -> Iterator[str]:
    saved = best.trial.checkpoints.get((best.report and best.report.weights) or "")
    with contextlib.suppress(StoreDown):
        if saved and best.trial.state in ENDED and (lack := results.store.lacks(saved)):
            yield f"The winner's weights are damaged: {lack}. `sweep export --retrain` makes them again."


def _stop(item: ScoredTrial) -> str:
    return f"{item.trial.state} at step {item.trial.reports[-1].step}"


def _unfinished(results: "SweepOutcome", best: ScoredTrial) -> Iterator[str]:
    if best.reach < FULL_BUDGET and best.trial.state in ENDED:
        yield f"No trial ran to its end. The best one was {_stop(best)}."
    if (made := len(LearningCurve.of(best.trial, results.objectives).points)) < (size := results.objectives[0].smooth):
        yield f"objective.smooth is {size}, but the best trial has {format_count(made, 'report')}, so its score is of fewer."
    others = (x for x in results.ranking.order if x.tier == 0 and x.trial.group != best.trial.group)
    passed = [x for x in others if x.reach < best.reach and _leads(x, best)]
    if passed := [item for item in passed if item.trial.state in ENDED]:
        first = min(passed, key=lambda item: item.losses or ())
        yield (
            f"{format_count(len(passed), 'trial')} stopped early with a better score than the winner's, such as "
            f"{first.trial.id}, {_stop(first)}. A score from earlier in a run cannot be held against a final one."
        )
    leader = results.ranking.groups[0] if results.ranking.groups else None
    if leader and not leader.is_complete and all(x.trial.state in (*ENDED, "failed") for x in leader.members):
        yield f"The best configuration has a score from {len(leader.samples)} of {len(results.seeds)} seeds."


def _leads(item: ScoredTrial, best: ScoredTrial) -> bool:
    return bool(item.losses and best.losses and item.losses[0] < best.losses[0])


def _lost(results: "SweepOutcome", state: str) -> Iterator[str]:
    if not (lost := [item for item in results.ranking.order if item.trial.state == state]):
        return
    first, best = lost[0], results.ranking.best
    cause = format_value(error_summary(first.trial.error), 200).rstrip(".")
    text = f"{len(lost):,} of {format_count(len(results.records), 'trial')} {state}, such as {first.trial.id}: {cause}."
    if best and _leads(first, best):
        metric, score = next(iter(results.scores(first).items()))
        text += f" It had reached {metric} = {format_value(score)}, which is better than the winner's."
    yield text
