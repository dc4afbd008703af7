"""Words a sweep's answer. The terminal, the report, notebooks, MLflow and `notify` all show these sentences."""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.analysis.answer import Answer, Estimate, answer_of, metric_on_test_rows
from orchestrator.analysis.sweep_analysis import Analysis, best_member
from orchestrator.core.evaluation import TEST
from orchestrator.core.formatting import format_count, format_params
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.intervals import Interval
from orchestrator.core.scoring.objective import Bounds, constraints_of
from orchestrator.core.scoring.standing import ScoredTrial, constrained_value
from orchestrator.core.values import format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import stop_text
from orchestrator.reporting.score_text import configuration_scores, format_gap, settings_text

MAX_TIES_NAMED = 3
WHAT_INTERVALS_COVER = {
    "test": "The interval covers the sample of rows, and not the noise of training.",
    "seeds": "The interval covers the noise of seeds, and not the sample of validation rows.",
    "folds": "The interval covers the sample of rows and the noise of training.",
}


class Headline(NamedTuple):
    """A sweep's answer in one line, and the sentences that say what its figure is worth."""

    title: str
    details: list[str]

    @property
    def text(self) -> str:
        """All of it as one paragraph."""
        title = self.title if self.title.endswith(".") else f"{self.title}."
        return " ".join([title, *self.details])


def headlines(analysis: Analysis) -> list[Headline]:
    """Return the headline of the whole sweep. Under `blocks`, that of each block follows it."""
    if not analysis.outcome.blocks:
        return [headline(analysis)]
    return [over_blocks(analysis), *map(headline, analysis.within_blocks)]


def headline(analysis: Analysis) -> Headline:
    """Return the headline of a sweep without blocks, or of one block."""
    outcome = analysis.outcome
    answer = answer_of(analysis)
    block = format_params(analysis.block_values)
    winner = answer.winner
    if winner is None:
        return Headline(title=f"For {block}: {no_winner(outcome)}" if block else no_winner(outcome), details=[])

    selecting_scores = _selecting_scores(analysis, winner)
    if answer.estimate:
        scores = f"{answer.estimate.metric} = {format_value(answer.estimate.value)}"
        if answer.estimate.interval:
            scores += f" (95% interval {format_interval(answer.estimate.interval)})"
        worth = _worth_of_estimate(answer.estimate, selecting_scores, len(analysis.configurations))
    else:
        scores = selecting_scores
        worth = f"That is the score that selected it, so it may flatter. {_way_to_an_estimate(analysis)}".rstrip()
    label = f"Best for {block}" if block else "Best"
    name = f"{winner.trial.id} (stale)" if winner.is_stale else winner.trial.id
    keys = analysis.varied_keys if block else None
    title = f"{label}: {name} with {scores}  {settings_text(outcome, winner, keys)}".rstrip()
    if answer.estimate and answer.estimate.source == "test" and outcome.replicates.folds:
        worth += " Those weights trained without one fold, and `sweep export --refit` trains on all."
    details = [worth, *_standing_among_rivals(analysis, answer), *stop_text.sentences(outcome)]
    return Headline(title=title, details=details)


def over_blocks(analysis: Analysis) -> Headline:
    """Return the headline that sums up over the blocks, by the places that each method takes in them."""
    methods = analysis.outcome.ranking.methods
    blocks = [block for block in analysis.within_blocks if block.outcome.best]
    block_count = format_count(len(analysis.within_blocks), "block")
    if len(methods) < 2:
        return Headline(title=f"There is a winner in {len(blocks):,} of {block_count}.", details=[])
    over = f"Over {block_count}"
    if len(blocks) < len(analysis.within_blocks):
        over = f"Over the {len(blocks):,} of {block_count} that have a winner"
    best = methods[0]
    leaders = [method for method in methods if method.mean_rank == best.mean_rank]
    names = [format_params(method.values) for method in leaders]
    if len(leaders) > 1:
        return Headline(
            title=f"{over}, these are tied at a mean rank of {best.mean_rank:.3g}: {_some(names)}.", details=[]
        )
    title = f"{over}, {names[0]} has the best mean rank, {best.mean_rank:.3g}, and is first in {best.wins:,}."
    if not analysis.outcome.replicates:
        return Headline(title=title, details=["Without `seeds` or `folds`, each place may be luck."])
    grid = analysis.outcome.replicates.grid
    won_blocks = [block for block in blocks if grid.method_values(best_member(block.leader).trial) == best.values]
    clear_wins = sum(block.is_leading_cell_clear for block in won_blocks)
    return Headline(title=title, details=[f"Its lead is beyond the noise in {clear_wins:,} of them."])


def no_winner(outcome: SweepOutcome) -> str:
    """Return the sentences that say why a sweep has no winner."""
    if outcome.ranking.awaits_series:
        return "There is no winner until `objective.series` says which series is the score."
    nearest = answer_of(Analysis(outcome)).nearest
    if nearest:
        misses = "; ".join(_missed_constraints(outcome, nearest))
        settings = settings_text(outcome, nearest)
        name = f"{nearest.trial.id} ({settings})" if settings else nearest.trial.id
        return f"There is no winner: no trial meets objective.constraints. The nearest is {name}, where {misses}."
    if any(scored.losses for scored in outcome.ranking.order):
        return "There is no winner: every trial with a score failed or diverged."
    return "No trial has a score."


def format_interval(interval: Interval) -> str:
    """Return an interval's bounds, with as many digits as tell them apart."""
    for digits in range(3, 7):
        low, high = (f"{bound:.{digits}g}" for bound in interval)
        if abs(float(high) - float(low) - 2 * interval.half_width) <= 0.1 * interval.half_width:
            break
    return f"{low} to {high}"


def _selecting_scores(analysis: Analysis, winner: ScoredTrial) -> str:
    """Return the scores by which the winner won, and say what they are means of."""
    outcome = analysis.outcome
    text = configuration_scores(outcome, analysis.leader)
    runs = len(analysis.leader.samples)
    if runs > 1:
        return f"{text} over {format_count(runs, outcome.replicates.unit)}"
    window = outcome.objectives[0].smooth
    if window > 1:
        points = LearningCurve.of(winner.trial, outcome.objectives).points
        scoring_point = next(point for point in points if point.report is winner.report)
        report_count = min(window, scoring_point.position + 1)
        return f"{text} (the mean of {format_count(report_count, 'report')})"
    return text


def _worth_of_estimate(estimate: Estimate, selecting_scores: str, configuration_count: int) -> str:
    """Return the sentences that say where an estimate is from, and what its interval covers."""
    covers = WHAT_INTERVALS_COVER[estimate.source] if estimate.interval else ""
    selected = f"It was selected on {selecting_scores}."
    if estimate.source == "test":
        sentences = [f"That is on {estimate.sample} of data.test, which took no part in choosing it.", covers, selected]
    elif configuration_count == 1:
        sentences = [f"That is the mean of {estimate.sample}.", covers]
    else:
        sentences = [f"That is from {estimate.sample}, each held out of the choice that it scores.", covers, selected]
    return " ".join(filter(None, sentences))


def _way_to_an_estimate(analysis: Analysis) -> str:
    """Return a sentence that names the one key which would give an honest score, or nothing if there is none."""
    outcome = analysis.outcome
    if TEST in outcome.evaluations and metric_on_test_rows(outcome):
        return "It has no score on data.test yet."
    if metric_on_test_rows(outcome):
        return "`data.test` would give an honest one, without training again."
    if outcome.changes_values_in_mid_run:
        return "`evaluate` can score its weights on other data."
    if analysis.leader.identical:
        return "Its seeds all run alike, and `folds: 5` would give an honest one."
    if outcome.replicates.count > 1:
        return f"An honest one needs more of its {outcome.replicates.unit}s."
    can_race = len(outcome.objectives) == 1
    return f"`seeds: {'auto' if can_race else 5}` would give an honest one."


def _standing_among_rivals(analysis: Analysis, answer: Answer) -> Iterator[str]:
    """Yield a sentence on the winner's ties or on its lead, if the sweep can tell."""
    outcome = analysis.outcome
    if len(outcome.pareto) > 1:
        front = format_count(len(outcome.pareto), "configuration")
        yield f"It is one of {front} that trade {' against '.join(outcome.metrics)}."
    elif len(outcome.objectives) > 1:
        return
    elif analysis.tied:
        names = [
            settings_text(outcome, best_member(rival), analysis.varied_keys)
            for rival in analysis.tied[: MAX_TIES_NAMED + 1]
        ]
        others = format_count(len(analysis.tied), "other")
        yield f"It is tied with {others}, which it cannot be told apart from at 95% confidence: {_some(names)}."
    elif analysis.equals:
        yield f"The best score is shared with {format_count(len(analysis.equals), 'other configuration')}."
    elif answer.lead:
        bounds = f"{format_gap(answer.lead.low)} to {format_gap(answer.lead.high)}"
        yield f"It is ahead of the runner-up by {bounds}, at 95% confidence."


def _some(names: list[str]) -> str:
    """Join the first few names, with an ellipsis if there are more."""
    shown = names if len(names) <= MAX_TIES_NAMED else [*names[:MAX_TIES_NAMED], "…"]
    return "; ".join(shown)


def _missed_constraints(outcome: SweepOutcome, nearest: ScoredTrial) -> Iterator[str]:
    """Yield a clause for each constraint that a trial, or another replicate of its configuration, does not meet."""
    replicates = [scored for scored in outcome.ranking.order if scored.trial.group == nearest.trial.group]
    for metric, bounds in constraints_of(outcome.objectives):
        values = [constrained_value(scored, metric) for scored in replicates]
        measured = [value for value in values if value is not None]
        if not measured:
            yield f"{metric} was never reported"
            continue
        worst = max(measured, key=bounds.violation)
        if bounds.violation(worst):
            yield f"{metric} is {format_value(worst)} and must be {_allowed_range(bounds)}"


def _allowed_range(bounds: Bounds) -> str:
    if bounds.min is None:
        return f"at most {format_value(bounds.max)}"
    if bounds.max is None:
        return f"at least {format_value(bounds.min)}"
    return f"from {format_value(bounds.min)} to {format_value(bounds.max)}"
