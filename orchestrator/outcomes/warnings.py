"""Finds what a user should know before trusting a sweep's ranking."""

from collections import Counter
from collections.abc import Iterable, Iterator

from orchestrator.core.error_text import error_summary
from orchestrator.core.errors import StoreDown
from orchestrator.core.evaluation import TEST
from orchestrator.core.formatting import format_count, format_params
from orchestrator.core.proxy import verdicts_in
from orchestrator.core.records import Evaluation, State
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.standing import FULL_TIME, ScoredTrial
from orchestrator.core.trial_record import ENDED
from orchestrator.core.values import format_value, is_within
from orchestrator.outcomes import staleness
from orchestrator.outcomes.sweep_outcome import SweepOutcome

MAX_TRIAL_WARNINGS = 20
MAX_CAUSE_LENGTH = 200  # characters


def ranking_warnings(outcome: SweepOutcome) -> list[str]:
    """Return all warnings about a sweep's results, in the order in which they are shown."""
    warnings = list(outcome.spec_warnings)
    warnings += _raised_by_trials(outcome)
    warnings += _mixed_devices(outcome)
    warnings += _lowered_micro_batches(outcome)
    warnings += _misleading_proxy(outcome)
    warnings += _ended_by_limit(outcome)
    blocks = outcome.blocks or [outcome]
    winners = [(block, block.ranking.best) for block in blocks if block.ranking.best]
    for block, winner in winners:
        warnings += _in_block(block, winner, _about_winner(block, winner))
    warnings += _trials_in_bad_state(outcome, "failed")
    warnings += _trials_in_bad_state(outcome, "diverged")
    warnings += _failed_evaluations(outcome)
    warnings += _missing_evaluations(outcome)
    warnings += staleness.warning(outcome.stale, len(outcome.records))
    warnings += _tied_axes(outcome)
    for block, winner in winners:  # these come last, where they stand next to the winner
        if winner.report:
            warnings += _in_block(block, winner, outcome.recipe.doubts_about_winner(winner.report.metrics))
    return warnings


def _about_winner(outcome: SweepOutcome, winner: ScoredTrial) -> Iterator[str]:
    yield from _winner_stopped_early(winner)
    yield from _partial_smoothing_window(outcome, winner)
    yield from _better_scores_of_stopped_trials(outcome, winner)
    yield from _missing_replicates(outcome)
    yield from _damaged_weights(outcome, winner)


def _in_block(block: SweepOutcome, winner: ScoredTrial, warnings: Iterable[str]) -> list[str]:
    """Return warnings about a winner, each with the name of its block if the sweep has blocks."""
    name = format_params(block.replicates.grid.block_values(winner.trial.params))
    return [f"For {name}: {warning}" if name else warning for warning in warnings]


def _failed_evaluations(outcome: SweepOutcome) -> Iterator[str]:
    """Warn of each evaluation that has failed, with the best-ranked trial as the example."""
    failures_by_name: dict[str, list[tuple[ScoredTrial, Evaluation]]] = {}
    for scored, result in outcome.failed_evaluations:
        failures_by_name.setdefault(result["name"], []).append((scored, result))
    for name, failures in failures_by_name.items():
        example, result = failures[0]
        cause = format_value(error_summary(result["error"]), MAX_CAUSE_LENGTH).rstrip(".")
        trials = format_count(len(failures), "trial")
        yield f"{_evaluation_key(name)} failed for {trials}, such as {example.trial.id}: {cause}."


def _missing_evaluations(outcome: SweepOutcome) -> Iterator[str]:
    """Warn of each evaluation that has yet to run, once no trial is left to finish."""
    if not outcome.evaluations or outcome.trials_to_finish:
        return
    for name, count in Counter(name for _, name in outcome.missing_evaluations).items():
        yield f"{_evaluation_key(name)} has yet to score {format_count(count, 'trial')}. `sweep run` does that."


def _evaluation_key(name: str) -> str:
    return "data.test" if name == TEST else f"evaluate.{name}"


def _raised_by_trials(outcome: SweepOutcome) -> list[str]:
    """Return the warnings that the trials have stored, with only the first of each topic."""
    text_by_topic: dict[str, str] = {}
    for record in outcome.records:
        for topic, text in record.warnings.items():
            text_by_topic.setdefault(topic, text)
    return list(text_by_topic.values())[:MAX_TRIAL_WARNINGS]


def _mixed_devices(outcome: SweepOutcome) -> Iterator[str]:
    """Warn if trials ran on different devices or precisions, unless the sweep varies those on purpose."""
    device_keys = set(outcome.recipe.keys.device)
    devices = {record.ran_on for record in outcome.records if record.device and device_keys.isdisjoint(record.params)}
    if len(devices) > 1:
        yield f"Trials ran on {' and on '.join(sorted(devices))}. They are ranked together."


def _lowered_micro_batches(outcome: SweepOutcome) -> Iterator[str]:
    """Warn if trials lowered their micro batch after running out of device memory."""
    sizes = [min(record.micro_batches.values()) for record in outcome.records if record.micro_batches]
    if sizes:
        yield (
            f"To fit their devices, {format_count(len(sizes), 'trial')} ran with a lower micro batch, "
            f"down to {min(sizes)}. That changes only rounding and dropout's draws."
        )


def _misleading_proxy(outcome: SweepOutcome) -> Iterator[str]:
    """Warn of each way in which the proxy has failed to predict."""
    if not outcome.proxies:
        return
    notes = (note for record in outcome.records for note in outcome.history.notes.get(record.id, []))
    verdicts = verdicts_in(notes, outcome.history.runs[-1].rungs)
    replaced_count = len([verdict for verdict in verdicts if verdict.was_corrected])
    corrections = [verdict for verdict in verdicts if not verdict.drops][replaced_count:]
    drops = [verdict._replace(was_corrected=False) for verdict in verdicts if verdict.drops]
    for verdict, cells in Counter([*corrections, *drops]).items():
        finding = f"The proxy did not predict in {format_count(cells, 'cell')}, since {verdict.reason}."
        if verdict.drops:
            yield f"{finding} It was dropped, and the search went on without it."
        else:
            yield f"{finding} Its choice was dropped, and the search followed the full-size results."


def _ended_by_limit(outcome: SweepOutcome) -> Iterator[str]:
    """Warn if a limit ended the latest run before its last trial."""
    if not outcome.history.runs:
        return
    run = outcome.history.runs[-1]
    if run.end and run.end.limit:
        started = sum(record.starts > 0 for record in outcome.records)
        trials = f"{started:,} of {format_count(max(run.total, started), 'trial')}"
        if run.open_ended:
            trials = format_count(started, "trial")
        ending = f"{run.end.limit} ended the sweep, when {trials} had started."
        yield f"{ending} With a higher one, the same command goes on."


def _tied_axes(outcome: SweepOutcome) -> Iterator[str]:
    """Warn of each axis whose values all gave identical curves, unless its key is known not to change results."""
    roles = outcome.recipe.keys
    for key, values in outcome.tied_axes.items():
        if is_within(key, roles.neutral) and not is_within(key, roles.never_neutral):
            continue
        finding = f"All {len(values):,} values of {key} gave identical curves, so it seems to have no effect."
        yield f"{finding} {_usual_cause_of_a_tie(outcome, key, values)}".rstrip()


def _usual_cause_of_a_tie(outcome: SweepOutcome, key: str, values: list[object]) -> str:
    """Return a sentence on why the user's own code mostly ignores such an axis, or nothing for a built-in recipe."""
    if not outcome.recipe.takes_params:
        return ""
    if key == "seed":
        return "Either the program has no randomness, or it does not use the trial's seed."
    are_booleans = all(value is None or str(value).lower() in ("true", "false") for value in values)
    if are_booleans and outcome.recipe.launches_process and not outcome.spec.get("config"):
        return (
            "The usual cause is argparse's type=bool, to which the text `false` is true. Give the option "
            'action="store_true", and the spec `arguments: {flags: true}`.'
        )
    return "The usual cause is a name that is misspelt, or that the program accepts and then ignores or overwrites."


def _winner_stopped_early(winner: ScoredTrial) -> Iterator[str]:
    """Warn if the sweep's budget stopped the best trial, and if its score is only that of a part of a run.

    Both warnings can apply. The budget is `limits.device_hours` or `limits.cost`. The second warning is not given for a
    score that more training could not take away, or for a trial that used up its own time limit or cancelled itself.
    """
    trial = winner.trial
    # A pruned trial's verdict holds the settings that it was judged by. The budget is among them only if it ran short.
    was_pruned_for_budget = trial.state == "pruned" and "budget" in (trial.verdict or ())
    if was_pruned_for_budget:
        yield f"The budget was too small for the best trial to finish. It was {_describe_stop(winner)}."
    is_score_of_partial_run = winner.reach < FULL_TIME  # this is the trial's own time, not the sweep's budget
    if is_score_of_partial_run and trial.state in ENDED:
        yield f"No trial ran to its end. The best one was {_describe_stop(winner)}."


def _partial_smoothing_window(outcome: SweepOutcome, winner: ScoredTrial) -> Iterator[str]:
    """Warn if the best trial has fewer reports than `objective.smooth` takes the mean of."""
    report_count = len(LearningCurve.of(winner.trial, outcome.objectives).points)
    window = outcome.objectives[0].smooth
    if report_count < window:
        yield (
            f"objective.smooth is {window}, but the best trial has {format_count(report_count, 'report')}, "
            "so its score is of fewer."
        )


def _better_scores_of_stopped_trials(outcome: SweepOutcome, winner: ScoredTrial) -> Iterator[str]:
    """Warn if trials of other configurations have a better score, and rank lower only because they stopped early.

    The ranking goes by `reach`, which is how far a trial came, before it goes by score. Trials of one `group` are the
    same configuration with different seeds.
    """
    outranked = [
        scored
        for scored in outcome.ranking.order
        if scored.reach < winner.reach
        and scored.tier is winner.tier
        and scored.trial.group != winner.trial.group
        and scored.trial.state in ENDED
        and _has_better_score(scored, winner)
    ]
    if outranked:
        example = min(outranked, key=lambda scored: scored.losses or ())
        yield (
            f"{format_count(len(outranked), 'trial')} stopped early with a better score than the winner's, such as "
            f"{example.trial.id}, {_describe_stop(example)}. "
            "A score from earlier in a run cannot be held against a final one."
        )


def _missing_replicates(outcome: SweepOutcome) -> Iterator[str]:
    """Warn if the best configuration's mean is of fewer runs than there are seeds."""
    if not outcome.ranking.groups:
        return
    leader = outcome.ranking.groups[0]
    if not leader.is_complete:
        scored_seeds = len(leader.counted) + leader.identical
        wanted = format_count(outcome.replicates.count, outcome.replicates.unit)
        yield f"The best configuration has a score from {scored_seeds} of {wanted}."
    if leader.identical:
        yield (
            "Repeats of the best configuration have identical curves, "
            f"so its mean is of {format_count(len(leader.counted), 'run')}."
        )


def _damaged_weights(outcome: SweepOutcome, winner: ScoredTrial) -> Iterator[str]:
    """Warn if the store lacks files of the checkpoint that goes with the winner's score."""
    if winner.report is None or winner.trial.state not in ENDED:
        return
    checkpoint = winner.trial.checkpoints.get(winner.report.weights or "")
    if checkpoint is None:
        return
    try:
        damage = outcome.store.checkpoint_damage(checkpoint)
    except StoreDown:
        return
    if damage:
        yield f"The winner's weights are damaged: {damage}. `sweep export --retrain` makes them again."


def _trials_in_bad_state(outcome: SweepOutcome, state: State) -> Iterator[str]:
    """Warn of the trials that failed, or of those that diverged, with the best-ranked one as the example."""
    affected = [scored for scored in outcome.ranking.order if scored.trial.state == state]
    if not affected:
        return
    example = affected[0]
    cause = format_value(error_summary(example.trial.error), MAX_CAUSE_LENGTH).rstrip(".")
    all_trials = format_count(len(outcome.records), "trial")
    text = f"{len(affected):,} of {all_trials} {state}, such as {example.trial.id}: {cause}."
    winner = next(block.best for block in outcome.ranking.within_blocks if example in block.order)
    if winner and _has_better_score(example, winner):
        metric, score = next(iter(outcome.scores(example).items()))
        text += f" It had reached {metric} = {format_value(score)}, which is better than the winner's."
    yield text


def _describe_stop(scored: ScoredTrial) -> str:
    return f"{scored.trial.state} at step {scored.trial.reports[-1].step}"


def _has_better_score(scored: ScoredTrial, other: ScoredTrial) -> bool:
    """Tell whether both trials have a score, and the first one's is better on the first objective."""
    if not scored.losses or not other.losses:
        return False
    return scored.losses[0] < other.losses[0]
