"""Says whether a trial, and the configuration that it belongs to, have reached `objective.target`."""

from collections.abc import Collection, Iterable, Sequence

from orchestrator.core.records import Report
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.configuration import score_configuration
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, Objective, is_decided_at_end
from orchestrator.core.scoring.rule import rule_for
from orchestrator.core.scoring.standing import has_finished, score_trial
from orchestrator.core.trial_record import UNFINISHED, TrialRecord


def has_target(objectives: Sequence[Objective]) -> bool:
    """Tell whether any of the objectives has a target."""
    return any(objective.target is not None for objective in objectives)


def _meets_targets(losses: Losses, objectives: Sequence[Objective]) -> bool:
    return all(
        loss <= objective.sign * objective.target
        for loss, objective in zip(losses, objectives, strict=True)
        if objective.target is not None
    )


def losses_on_target(
    trial: TrialRecord, objectives: Sequence[Objective], arriving: Report | None = None
) -> Losses | None:
    """Return the trial's losses if it may win, and its score meets every `objective.target` and cannot get worse.

    So under `at: last`, or while the smoothing window is not full, the trial must have completed, and likewise with
    constraints or evaluated objectives. The result is None otherwise, and if no target is set. `arriving` is a report
    that is about to be recorded, and counts too.
    """
    if not has_target(objectives) or trial.state in ("failed", "diverged"):
        return None
    is_completed = trial.state == "completed"
    if is_decided_at_end(objectives):
        scored = score_trial(trial, objectives)
        stands = is_completed and scored.losses and scored.may_win and _meets_targets(scored.losses, objectives)
        return scored.losses if stands else None
    if rule_for(trial, objectives) == "last" and not is_completed:
        return None
    curve = LearningCurve.of(trial, objectives)
    candidates = [curve.best, curve.preview(arriving) if arriving else None]
    best = min((point for point in candidates if point), default=None)
    if best is None or curve.has_diverged or (best.is_partial and not is_completed):
        return None
    return best.losses if _meets_targets(best.losses, objectives) else None


def falls_short_of_target(replicates: Collection[TrialRecord], objectives: Sequence[Objective]) -> bool:
    """Tell whether a configuration is off the target, however well one of these trials of it scores.

    It is if one of them has diverged or breaks a constraint, or if the mean of the finished ones misses the target.
    """
    if any(trial.state == "diverged" for trial in replicates):
        return True
    finished = [trial for trial in replicates if has_finished(trial)]
    if not finished:
        return False
    scored = [score_trial(trial, objectives) for trial in finished]
    if any(member.breaks_constraints for member in scored):
        return True
    mean = score_configuration(scored, len(replicates), objectives).mean
    return mean is not None and not _meets_targets(mean, objectives)


def ended_on_target(
    trials: Iterable[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> TrialRecord | None:
    """Return the best trial that stands at the target, if none of its configuration's trials is unfinished.

    The other configurations then do not go on. `trials` must leave out the stale ones, which reach no target.
    """
    if not has_target(objectives):
        return None
    groups: dict[str, list[TrialRecord]] = {}
    for trial in trials:
        groups.setdefault(trial.group if replicates else trial.id, []).append(trial)
    standing: dict[TrialRecord, tuple[Losses, bool, int]] = {}  # each with a key that sorts the best first
    for members in groups.values():
        if falls_short_of_target(members, objectives):
            continue
        for trial in members:
            losses = losses_on_target(trial, objectives)
            if losses:
                standing[trial] = (losses, _has_unfinished(members), -len(members))
    best = min(standing, key=standing.__getitem__, default=None)
    if best is None or _has_unfinished(groups[best.group if replicates else best.id]):
        return None
    return best


def _has_unfinished(trials: Iterable[TrialRecord]) -> bool:
    return any(trial.state in UNFINISHED for trial in trials)
