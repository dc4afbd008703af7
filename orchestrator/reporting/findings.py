"""Puts the analysis of a sweep into sentences, which the terminal, the notebook and the report all show.

The leader is the best configuration. A cell is one combination of the values of the grid axes, with a search of its
own.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis.range_advice import edges
from orchestrator.analysis.size_effects import SizeEffects
from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, losses_of
from orchestrator.analysis.time_use import time_use
from orchestrator.core.formatting import format_bytes, format_count, format_duration, format_params, format_usage
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.trial_record import STATES
from orchestrator.core.values import format_param, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import documents, fit_text, transfer_text
from orchestrator.reporting.headline import MAX_TIES_NAMED
from orchestrator.reporting.score_text import format_gap

MAX_METRICS_NAMED = 5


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


def verdicts(analysis: Analysis) -> Iterator[str]:
    """Yield the sentences that follow the headline of a sweep without blocks, or of one block."""
    outcome = analysis.outcome
    unfinished = len(outcome.trials_to_finish)
    if unfinished:
        yield f"The ranking may still change, with {format_count(unfinished, 'trial')} unfinished."
    yield from _evaluation_sentences(outcome)
    yield from _tied_axis_verdicts(outcome)
    if not outcome.best or len(outcome.objectives) > 1:
        return
    yield from _constraint_verdicts(outcome)
    if not analysis.rivals:
        return
    rival_cell = analysis.best_rival_cell
    if outcome.replicates.grid.baseline:
        return  # the table of cells compares each with the baseline
    if analysis.has_search and len(analysis.cells) > 1:
        if rival_cell and losses_of(rival_cell.best):
            yield _best_cell_verdict(analysis, rival_cell)
    elif not (analysis.tied or analysis.equals or analysis.clear_lead):  # the headline speaks of those
        yield from _runner_up_verdict(analysis)


def _evaluation_sentences(outcome: SweepOutcome) -> Iterator[str]:
    """Yield a sentence with the first metrics of each evaluation of the winner."""
    winner = outcome.ranking.best
    for name, result in winner.trial.evaluations_of(winner.report).items() if winner else ():
        figures = [f"{metric} = {format_value(value)}" for metric, value in result["metrics"].items()]
        if len(figures) > MAX_METRICS_NAMED:
            figures = [*figures[:MAX_METRICS_NAMED], f"and {len(figures) - MAX_METRICS_NAMED:,} more"]
        if figures and name in outcome.evaluations:
            yield f"Its weights give {', '.join(figures)}."


def _constraint_verdicts(outcome: SweepOutcome) -> Iterator[str]:
    """Yield a sentence if trials are out of contention because they break a constraint."""
    count = sum(scored.breaks_constraints for scored in outcome.ranking.order)
    if count:
        yield f"objective.constraints rule out {count:,} of {format_count(len(outcome.records), 'trial')}."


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
        comparison += f", which is within the noise of the {analysis.outcome.replicates.unit}s"
    return f"With each at its own best settings, {first_name} {comparison}."


def _runner_up_verdict(analysis: Analysis) -> Iterator[str]:
    """Yield a sentence on how far the second configuration is behind, if it is."""
    runner_up = analysis.rivals[0]
    margin = _margin_over(analysis, runner_up)
    if not margin:
        return
    scored = best_member(runner_up)
    name = scored.trial.id if scored.was_mutated else format_params(analysis.untied(scored.trial.params))
    yield f"The runner-up, {name}, is behind by {margin}."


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
    by_arguments = {found.arguments: found for block in analysis.within_blocks for found in edge_advice(block)}
    yield from by_arguments.values()
    outcome = analysis.outcome
    has_one_seed = not outcome.replicates and not analysis.axes("seed")
    if outcome.best and len(outcome.records) > 1 and has_one_seed and not outcome.changes_values_in_mid_run:
        yield Advice(
            text="One seed cannot show how much of a gap is noise. Repeat the best",
            arguments="seeds=auto" if len(outcome.objectives) == 1 else "'seeds={count: 5, top: 3}'",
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
    proxy_seconds = sum(record.seconds for proxy in outcome.proxies for record in proxy.results.records)
    if proxy_seconds:
        yield f"The proxy's trials took {format_duration(proxy_seconds)} more."
    evaluation_seconds = sum(record.evaluation_seconds for record in outcome.records)
    if evaluation_seconds:
        yield f"Evaluations took {format_duration(evaluation_seconds)} more."
    if used.busy_share is not None:
        yield f"The slots were busy for {used.busy_share:.0%} of their time."
