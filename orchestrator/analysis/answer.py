"""Gives a sweep's answer: its winner, how good that really is, and which rivals it cannot be told apart from.

Every place that shows a sweep's result takes it from here.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.analysis.sweep_analysis import Analysis, best_member, losses_of
from orchestrator.core.evaluation import TEST
from orchestrator.core.formatting import format_count
from orchestrator.core.records import SearchStop
from orchestrator.core.scoring.intervals import Interval
from orchestrator.core.scoring.standing import ScoredTrial, Tier
from orchestrator.core.scoring.target import ended_on_target
from orchestrator.outcomes.sweep_outcome import Score, SweepOutcome

VALIDATION_PREFIX = "eval/"
Source = Literal["test", "seeds", "folds"]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The winner's quality on the first objective, from rows, seeds or folds that took no part in choosing it."""

    metric: str
    value: float
    interval: Interval | None  # None for a test metric that is no statistic of rows
    source: Source
    sample: str  # what it is from, such as "2,000 rows" or "4 seeds"


@dataclass(kw_only=True)
class Answer:
    """What a sweep, or one block of it, has found."""

    winner: ScoredTrial | None = None
    selected_on: Score | None = None  # the score by which it won, which is its mean if it has replicates
    estimate: Estimate | None = None
    ties: list[str] = field(default_factory=list)  # the best trial of each rival that it cannot be told apart from
    lead: Interval | None = None  # over the runner-up, and only if it is clearly ahead of every rival
    nearest: ScoredTrial | None = None  # if no trial meets the constraints, the one that comes closest


def answer_of(analysis: Analysis) -> Answer:
    """Return a sweep's answer. Under `blocks` it is that of the first block, which the best method wins."""
    analysis = analysis.within_blocks[0]
    outcome = analysis.outcome
    winner = outcome.ranking.best
    if winner is None:
        infeasible = [scored for scored in outcome.ranking.order if scored.tier is Tier.INFEASIBLE]
        return Answer(nearest=min(infeasible, key=lambda scored: scored.sort_key, default=None))
    close_rivals = [*analysis.tied, *analysis.equals]
    tie_ids = [*(best_member(rival).trial.id for rival in close_rivals), *outcome.ties]
    return Answer(
        winner=winner,
        selected_on=outcome.score(losses_of(analysis.leader)),
        estimate=_estimate_from_test_rows(outcome, winner) or _estimate_from_replicates(analysis),
        ties=list(dict.fromkeys(tie_ids)),
        lead=analysis.clear_lead,
    )


def metric_on_test_rows(outcome: SweepOutcome) -> str | None:
    """Return the name that the first objective's metric has on `data.test`, or None if those rows cannot give it."""
    metric = outcome.metrics[0]
    if not outcome.recipe.keys.test_data or not metric.startswith(VALIDATION_PREFIX):
        return None
    return f"{TEST}/{metric.removeprefix(VALIDATION_PREFIX)}"


def _estimate_from_test_rows(outcome: SweepOutcome, winner: ScoredTrial) -> Estimate | None:
    metric = metric_on_test_rows(outcome)
    result = winner.trial.evaluations_of(winner.report).get(TEST)
    if metric is None or result is None or metric not in result["metrics"]:
        return None
    bounds = result["intervals"].get(metric)
    return Estimate(
        metric=metric,
        value=result["metrics"][metric],
        interval=Interval(*bounds) if bounds else None,
        source="test",
        sample=result["sample"],
    )


def _estimate_from_replicates(analysis: Analysis) -> Estimate | None:
    replicates = analysis.outcome.replicates
    held_out = analysis.held_out(analysis.configurations)
    if held_out is None:
        return None
    objective = analysis.outcome.objectives[0]
    return Estimate(
        metric=objective.metric,
        value=objective.to_score(held_out.mean),
        interval=held_out.interval(replicates.folds).times(objective.sign),
        source="folds" if replicates.folds else "seeds",
        sample=format_count(len(held_out.losses), replicates.unit),
    )


def why_stopped(outcome: SweepOutcome) -> str | None:
    """Return what ended the latest run, or None if it has not ended.

    That is `target`, the name of a key under `limits`, `stopped` or `failed`. It is `trials` if all have run.
    Where searches have stopped by themselves it is `tolerance`, or `compute` if any of them came to its cap.
    """
    end = outcome.history.runs[-1].end if outcome.history.runs else None
    if end is None:
        return None
    if end.limit:
        return end.limit.rpartition(".")[2]
    if end.state != "finished":
        return end.state
    fresh = (record for record in outcome.records if record.id not in outcome.stale)
    if ended_on_target(fresh, outcome.objectives, outcome.replicates):
        return "target"
    stop = deciding_stop(outcome)
    return stop["reason"] if stop else "trials"


def deciding_stop(outcome: SweepOutcome) -> SearchStop | None:
    """Return the stop that leaves the most to gain: among those at their cap if there are any, and else among all."""

    def what_is_left(stop: SearchStop) -> tuple[bool, float]:
        return stop["reason"] == "compute", math.inf if stop["expected_gain"] is None else stop["expected_gain"]

    return max(outcome.search_stops, key=what_is_left, default=None)
