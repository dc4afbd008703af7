"""Builds the Assignment that tells a worker what to run, in a sweep and under `sweep debug` alike."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.core.assignment import (
    Assignment,
    AttemptOptions,
    Environment,
    ForkPlan,
    Judging,
    Resume,
    Storage,
    Task,
)
from orchestrator.core.evaluation import EvaluationTask
from orchestrator.core.permissions import current_umask
from orchestrator.core.redaction import secrets_among
from orchestrator.core.scoring.objective import reported_objectives, scored_by
from orchestrator.spec.settings import Settings
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.sweeps import SweepStore
from orchestrator.worker import hub_token

MAX_PULSE_INTERVAL = 30.0  # seconds
PULSES_PER_STALL_LIMIT = 10


@dataclass(repr=False)  # code may hold secrets
class FileTransfer:
    """The user's files that travel with an assignment."""

    code: dict[str, bytes] = field(default_factory=dict)  # the files of the run's copy that the group lacks, by path
    uploads: dict[str, tuple[str, str]] = field(default_factory=dict)  # by key: a copy's cache entry and file name


def build_assignment(
    trial: TrialSpec,
    spec: Spec,
    *,
    trial_id: str,
    store: SweepStore,
    pins: Mapping[str, str],
    judge_every_report: bool,
    options: AttemptOptions,
    attempt_id: str = "",
    number: int = 0,
    start_count: int = 1,
    refresh_count: int = 0,
    resume: Resume | None = None,
    fork_plan: ForkPlan | None = None,
    files: FileTransfer | None = None,
    evaluation: EvaluationTask | None = None,
) -> Assignment:
    """Return the assignment for one attempt. By default it is a first start from nothing, which shares no steps.

    `trial_id` is the id in the ledger. It differs from `trial.id` once PBT has given the trial new values. `pins`
    gives the commit for each Hugging Face hub name. With `judge_every_report`, each report waits for the scheduler.
    With an `evaluation`, `trial` is its program, and `resume` names the weights.
    """
    settings = spec.settings
    return Assignment(
        id=trial_id,
        attempt_id=attempt_id,
        number=number,
        start_count=start_count,
        refresh_count=refresh_count,
        task=Task(
            recipe=trial.recipe.name,
            seed=trial.seed,
            fold=trial.fold,
            folds=trial.folds,
            refers_to_fold=trial.refers_to_fold,
            config=trial.config.model_dump(by_alias=True, exclude_unset=True),
            shown_config={} if trial.recipe.takes_params else trial.shown(),
            params=trial.params,
            files=trial.inputs,
            pins=dict(pins),
            data_revision=trial.recipe.data_revision,
            evaluation=evaluation,
        ),
        resume=resume or Resume(),
        fork_plan=fork_plan or ForkPlan(),
        judging=Judging() if evaluation else _judging(settings, judge_every_report),
        environment=_environment(trial, spec, files or FileTransfer()),
        storage=Storage(
            store=store.location,
            sweep=store.name,
            upload_threads=settings.checkpoints.threads,
            upload_in_background=settings.checkpoints.background,
            cache_folder=settings.cache.folder,
            prepare_with=settings.cache.packages if settings.cache.prepare_remotely else None,
            compiler_cache=settings.cache.compiler,
            keeps_weights=spec.saves_weights and not evaluation,
        ),
        options=options,
    )


def pulse_interval(settings: Settings) -> float:
    """Return the seconds between a worker's signs of life."""
    return min((settings.limits.stall or math.inf) / PULSES_PER_STALL_LIMIT, MAX_PULSE_INTERVAL)


def _judging(settings: Settings, every_report: bool) -> Judging:
    """Return how a trial's reports are judged. It has no objective if evaluations give them all."""
    objectives = reported_objectives(settings.objective)
    return Judging(
        objectives=tuple(objective.metric for objective in objectives),
        series={objective.metric: objective.series for objective in objectives if objective.series},
        scored_by=scored_by(objectives) if objectives else "last",
        every_report=every_report,
        mutates=settings.scheduler.kind.mutates,
        signs=tuple(objective.sign for objective in objectives),
    )


def _environment(trial: TrialSpec, spec: Spec, files: FileTransfer) -> Environment:
    """Return the worker's environment, with the secret variables that the recipe needs from the driver's own."""
    passed_on = {name: os.environ[name] for name in trial.config.secret_variables() if name in os.environ}
    hub_variables = {}
    if any(trial.config.hub_names()) and hub_token.TOKEN_VARIABLE not in trial.resources.env:
        hub_variables = hub_token.variables_for_workers()
    # In the trial's output, each secret value is replaced by its reference, such as ${env:HF_TOKEN}.
    passed_on_by_reference = {f"${{env:{name}}}": value for name, value in passed_on.items()}
    # A script's process is started in its folder, while a function runs in the worker's own.
    own_folder = None if trial.recipe.launches_process else getattr(trial.config, "folder", None)
    return Environment(
        variables=hub_variables | passed_on | trial.resources.env,
        secrets=spec.secrets
        | trial.secrets
        | secrets_among(hub_variables | trial.resources.env)
        | passed_on_by_reference,
        umask=current_umask(),
        folder=own_folder or os.getcwd(),
        code=files.code,
        uploads=files.uploads,
    )
