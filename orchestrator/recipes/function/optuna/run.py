"""Calls an Optuna objective, and turns its ending into the trial's."""

import numbers
from collections.abc import Mapping

import optuna

from orchestrator.core.errors import NoObjective
from orchestrator.core.records import Metrics, Params
from orchestrator.recipes.capture.saved_outputs import MAX_PARAM_LENGTH
from orchestrator.recipes.function.optuna.progress import Progress
from orchestrator.recipes.function.optuna.trial import SweepTrial
from orchestrator.recipes.function.signatures import UserFunction
from orchestrator.trial.metrics import describe_result, metrics_from_result, to_metrics
from orchestrator.trial.trial import Trial

CONSTRAINT_WARNING = "trial.set_constraint has no effect here, so a trial that breaks a constraint can win."


def call_objective(objective: UserFunction, params: Mapping[str, object], trial: Trial) -> Metrics | None:
    """Return the objective's values with its numeric user attributes, on rank 0.

    Raises TrialStopped if the trial is pruned. That includes an objective that returns after `should_prune` was true,
    since it may have cut its training short.
    """
    progress = Progress(trial)
    optuna_trial = SweepTrial(trial, params, progress)
    takes_none = trial.rank > 0 and _uses_distributed_trial(objective)
    has_result = False
    try:
        result = objective(None if takes_none else optuna_trial)
        has_result = not progress.was_told_to_stop
    except optuna.TrialPruned as pruned:
        if not optuna_trial.unusable_param:
            progress.prune(str(pruned))
    except Exception:
        if not optuna_trial.unusable_param:
            raise
    finally:
        attributes = _keep_user_attributes(optuna_trial, trial)
        if attributes and not has_result:
            trial.log(attributes)
    if optuna_trial.unusable_param:
        raise optuna_trial.unusable_param
    if not has_result:
        progress.stop()
    if getattr(optuna_trial, "constraints", None):
        trial.warn(CONSTRAINT_WARNING, topic="constraints")
    return attributes | _scores(result, trial.context.judging.objectives) if trial.rank == 0 else None


def _uses_distributed_trial(objective: UserFunction) -> bool:
    """Tell whether the objective makes a TorchDistributedTrial, which wants None on all ranks but the first."""
    return "TorchDistributedTrial" in getattr(getattr(objective, "__code__", None), "co_names", ())


def _keep_user_attributes(optuna_trial: SweepTrial, trial: Trial) -> Metrics:
    """Store the user attributes that are no numbers as logged params, and return the others."""
    metrics: Metrics = {}
    texts: dict[str, str] = {}
    for name, value in optuna_trial.attributes.items():
        is_number = isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0
        if is_number and not isinstance(value, bool):
            metrics |= to_metrics({name: value})
        else:
            text = str(value)
            texts[str(name)] = text if len(text) <= MAX_PARAM_LENGTH else "(too long)"
    if texts:
        trial.context.tell(Params(id=trial.id, values=texts))
    return metrics


def _scores(result: object, objectives: tuple[str, ...]) -> Metrics:
    """Return what the objective has returned by the objectives' names, or raise NoObjective."""
    scores = metrics_from_result(result, objectives) or {}
    if all(name in scores for name in objectives):
        return scores
    raise NoObjective(
        f"The objective returned {describe_result(result)}, but the spec wants one number for each of its objectives: "
        f"{', '.join(objectives)}."
    )
