"""What a worker is told of a trial that starts from nothing."""

import os
from collections.abc import Mapping

from orchestrator.core.messages import Assignment
from orchestrator.core.ranking import scored_by
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


def assignment_for(trial: TrialSpec, spec: Spec, pins: Mapping[str, str]) -> Assignment:
    settings = spec.settings
    passed = {name: os.environ[name] for name in trial.config.secret_variables() if name in os.environ}
    return Assignment(
        id=trial.id,
        seed=trial.seed,
        objectives=tuple(objective.metric for objective in settings.objective),
        scored_by=scored_by(settings.objective),
        mutates=settings.scheduler.kind.mutates,
        pins=dict(pins),
        files=trial.inputs,
        data_revision=sum(correction.data for correction in trial.config.corrections),
        recipe=settings.recipe,
        config=trial.config.model_dump(by_alias=True, exclude_unset=True),
        shown={} if trial.config.own_code else trial.shown(),
        params=trial.params,
        env=passed | trial.resources.env,
        secrets=spec.secrets | trial.secrets | {f"${{env:{name}}}": value for name, value in passed.items()},
        sweep=settings.name,
        folder=os.getcwd(),
        upload_threads=settings.checkpoints.threads,
        upload_in_background=settings.checkpoints.background,
        cache_folder=settings.cache.folder,
        prepare_with=settings.cache.packages if settings.cache.prepare_remotely else None,
        compiler_cache=settings.cache.compiler,
    )
