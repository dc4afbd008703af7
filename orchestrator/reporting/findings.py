"""Puts the analysis of a sweep into sentences, which the terminal, the notebook and the report all show.

The leader is the best configuration. A cell is one combination of the values of the grid axes, with a search of its
own.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis.range_advice import edges
from orchestrator.analysis.size_effects import SizeEffects
from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, losses_of, params_of
from orchestrator.analysis.time_use import time_use
from orchestrator.core.formatting import format_bytes, format_count, format_duration, format_params, format_usage
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.trial_record import STATES
from orchestrator.core.values import format_param, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import documents, fit_text, transfer_text
from orchestrator.reporting.score_text import configuration_scores, format_gap, settings_text
from orchestrator.spec.methods import SCHEDULERS

MAX_TIES_NAMED = 3


@dataclass(kw_only=True)
class Advice:
    """A change to the sweep that is worth trying next."""

    text: str  # it is shown followed by "with" and the arguments
    arguments: str  # to add to `sweep run`, quoted for a shell


def state_counts(outcome: SweepOutcome) -> dict[str, int]:
    """Return the number of trials in each state that has any."""
    counts = Counter(record.state for record in outcome.records)
    return {state: counts[state] for state in STATES if counts[state]}


def tally(outcome: SweepOutcome) -> str:
    """Return the number of trials in each state on one line, such as `8 completed, 2 failed (3 stale)`."""
    counts = [f"{count:,} {state}" for state, count in state_counts(outcome).items()]
    text = ", ".join(counts) if counts else "no trials"
    if outcome.stale:
        text += f" ({len(outcome.stale):,} stale)"
    return text


def headline(analysis: Analysis) -> str:
    """Return the sweep's answer in one line: the best score with its values, or the size of the Pareto front."""
    outcome = analysis.outcome
    if outcome.best is None:
        return no_winner(outcome)
    if len(outcome.pareto) > 1:
        return f"{format_count(len(outcome.pareto), 'configuration')} trade {' against '.join(outcome.metrics)}."
    scores = configuration_scores(outcome, analysis.leader)
    settings = settings_text(outcome, best_member(analysis.leader), analysis.varied_keys)
    return f"{scores} with {settings}" if settings else scores


def no_winner(outcome: SweepOutcome) -> str:
    """Return a sentence that says why a sweep has no winner."""
    if outcome.ranking.awaits_series:
        return "There is no winner until `objective.series` says which series is the score."
    if any(scored.losses for scored in outcome.ranking.order):
        return "There is no winner: every trial with a score failed or diverged."
    return "No trial has a score."


def verdicts(analysis: Analysis) -> Iterator[str]:
    """Yield the sentences that say how large the winner's lead is, and how far it can be trusted."""
    outcome = analysis.outcome
    unfinished = len(outcome.trials_to_finish)
    if unfinished:
        yield f"The ranking may still change, with {format_count(unfinished, 'trial')} unfinished."
    yield from _tied_axis_verdicts(outcome)
    if not outcome.best or len(outcome.objectives) > 1 or not analysis.rivals:
        return
    compares_tuned_cells = analysis.has_search and len(analysis.cells) > 1
    rival_cell = analysis.best_rival_cell
    if compares_tuned_cells and rival_cell and losses_of(rival_cell.best):
        yield _best_cell_verdict(analysis, rival_cell)

    verdict = _confidence_verdict(analysis) or _equal_scores_verdict(analysis)
    if verdict is None and not compares_tuned_cells:
        verdict = _runner_up_verdict(analysis)
    if verdict:
        yield verdict


def _tied_axis_verdicts(outcome: SweepOutcome) -> Iterator[str]:
    """Yield a sentence for each axis whose values all gave identical curves."""
    for key, values in outcome.tied_axes.items():
        names = [format_param(key, value) for value in values[:MAX_TIES_NAMED]]
        if len(values) > MAX_TIES_NAMED:
            names.append("…")
        yield f"The values of {key} are tied, with identical curves: {', '.join(names)}."


def _best_cell_verdict(analysis: Analysis, second: Cell) -> str:
    """Return a sentence that compares the best cell of the grid with another."""
    first_name = format_params(analysis.untied(analysis.cells[0].fixed))
    second_name = format_params(analysis.untied(second.fixed))
    margin = _margin_over(analysis, second.best)
    comparison = f"leads {second_name} by {margin}" if margin else f"ranks before {second_name}"
    if analysis.is_tied(second.best):
        comparison += ", which is within the noise of the seeds"
    return f"With each at its own best settings, {first_name} {comparison}."


def _confidence_verdict(analysis: Analysis) -> str | None:
    """Return a sentence on whether the leader's advantage exceeds the noise between seeds, or None if unknown."""
    tied = analysis.tied
    if tied:
        names = [format_params(params_of(configuration)) for configuration in tied[:MAX_TIES_NAMED]]
        if len(tied) > MAX_TIES_NAMED:
            names.append("…")
        others = format_count(len(tied), "other")
        return f"The leader cannot be told apart from {others} at 95% confidence: {'; '.join(names)}."
    lead = analysis.lead(analysis.rivals[0])
    if lead and lead.low > 0:
        bounds = f"{format_gap(lead.low)} to {format_gap(lead.high)}"
        return f"The leader is ahead of the runner-up by {bounds}, at 95% confidence."
    return None


def _equal_scores_verdict(analysis: Analysis) -> str | None:
    """Return a sentence if other configurations came as far as the leader, with exactly its score."""
    leader_reach = analysis.leader.reach
    leader_losses = losses_of(analysis.leader)
    equals = [
        other
        for other in analysis.rivals
        if best_member(other).may_win and other.reach == leader_reach and losses_of(other) == leader_losses
    ]
    if not equals:
        return None
    return f"The best score is shared with {format_count(len(equals), 'other configuration')}."


def _runner_up_verdict(analysis: Analysis) -> str | None:
    """Return a sentence on how far the second configuration is behind, or None if it is not behind."""
    runner_up = analysis.rivals[0]
    margin = _margin_over(analysis, runner_up)
    if not margin:
        return None
    scored = best_member(runner_up)
    name = scored.trial.id if scored.was_mutated else format_params(analysis.untied(scored.trial.params))
    return f"The runner-up, {name}, is behind by {margin}."


def _margin_over(analysis: Analysis, other: ScoredConfiguration) -> str | None:
    """Return as text how far the leader is ahead of another configuration, or None if it is not ahead.

    If the other one stopped early, the two are compared at the point where it stopped, and the text names that step.
    """
    scored = best_member(other)
    at_stop = analysis.gap_at_stop(other)
    if at_stop:
        if at_stop.gap > 0:
            return f"{format_gap(at_stop.gap)} at step {at_stop.step}, where that was {scored.trial.state}"
        return None
    losses = losses_of(other)
    leader_losses = losses_of(analysis.leader)
    if scored.may_win and losses and leader_losses and losses[0] > leader_losses[0]:
        return format_gap(losses[0] - leader_losses[0])
    return None


def size_verdicts(effects: SizeEffects) -> Iterator[str]:
    """Yield the sentences on what a sweep says about other sizes."""
    for transfer in effects.transfers:
        yield transfer_text.verdict(transfer)
    if effects.fit:
        yield from fit_text.sentences(effects.fit)
        yield from effects.fit.warnings


def advice(analysis: Analysis) -> Iterator[Advice]:
    """Yield what to try next: wider ranges, and more seeds."""
    yield from edge_advice(analysis)
    outcome = analysis.outcome
    scheduler_name = outcome.spec.get("scheduler", {}).get("name")
    scheduler = SCHEDULERS.get(scheduler_name, SCHEDULERS["none"])
    has_one_seed = not outcome.replicates and not analysis.axes("seed")
    if outcome.best and len(outcome.records) > 1 and has_one_seed and not scheduler.mutates:
        yield Advice(
            text="One seed cannot show how much of a gap is noise. Repeat the best",
            arguments="'seeds={count: 5, top: 3}'",
        )


def edge_advice(analysis: Analysis) -> Iterator[Advice]:
    """Yield advice to widen each axis at whose edge the winner lies."""
    for edge in edges(analysis):
        axis = edge.axis
        span = f"{format_value(min(axis.values))} to {format_value(max(axis.values))}"
        finding = f"The best {axis.key}, {format_value(edge.value)}, is at the {edge.side} edge of its range, {span}."
        action = "If it may be negative, widen it" if edge.crosses_zero else "Widen it"
        yield Advice(text=f"{finding} {action}", arguments=edge.arguments)


def compute_summary(outcome: SweepOutcome) -> str:
    """Return a paragraph on the time and the money that a sweep has used.

    Where trials started from each other's checkpoints, which are called fork points, it also gives the steps that this
    saved and the disk space that it takes.
    """
    sentences = list(_time_sentences(outcome))
    compute = documents.compute_totals(outcome)
    if compute["cost"] is not None:
        sentences.append(f"That is {format_usage(compute['device_hours'], compute['cost'])}.")
    shared_steps = sum(record.shared_steps for record in outcome.records)
    if shared_steps:
        trained = format_count(compute["steps"], "step")
        sentences.append(f"Trials trained {trained}, and took {shared_steps:,} more from each other.")
    disk = documents.disk_totals(outcome)
    if disk["forks"]:
        forks = f"{format_bytes(disk['fork_bytes'])} in {format_count(disk['forks'], 'fork point')}"
        sentences.append(f"Checkpoints take {format_bytes(disk['bytes'])}, with {forks}.")
    return " ".join(sentences)


def _time_sentences(outcome: SweepOutcome) -> Iterator[str]:
    """Yield the sentences on a sweep's time in trials and on the clock, and on how busy its worker groups were."""
    used = time_use(outcome)
    in_trials = f"{format_duration(used.trial_seconds)} in trials"
    if used.worker_seconds:
        by_device = [f"{format_duration(seconds)} on {device}" for device, seconds in used.worker_seconds.items()]
        in_trials += f" (worker time: {', '.join(by_device)})"
    yield f"Compute: {in_trials}, over {format_duration(used.wall_seconds)} of wall time."
    if used.busy_share is not None:
        yield f"The slots were busy for {used.busy_share:.0%} of their time."
