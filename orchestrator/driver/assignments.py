"""What a worker is told of a trial that starts from nothing."""

import os
from collections.abc import Mapping

from orchestrator.core.assignment import Assignment, Environment, Judging, Storage, Task
from orchestrator.core.scoring.objective import scored_by
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


def assignment_for(trial: TrialSpec, spec: Spec, pins: Mapping[str, str]) -> Assignment:
    settings = spec.settings
    passed = {name: os.environ[name] for name in trial.config.secret_variables() if name in os.environ}
    return Assignment(
        id=trial.id,
        task=Task(
            recipe=settings.recipe,
            seed=trial.seed,
            config=trial.config.model_dump(by_alias=True, exclude_unset=True),
            shown_config={} if trial.recipe.takes_params else trial.shown(),
            params=trial.params,
            files=trial.inputs,
            pins=dict(pins),
            data_revision=trial.recipe.data_revision,
        ),
        judging=Judging(
            objectives=tuple(objective.metric for objective in settings.objective),
            scored_by=scored_by(settings.objective),
            mutates=settings.scheduler.kind.mutates,
        ),
        environment=Environment(
            variables=passed | trial.resources.env,
            secrets=spec.secrets | trial.secrets | {f"${{env:{name}}}": value for name, value in passed.items()},
            folder=os.getcwd(),
        ),
        storage=Storage(
            sweep=settings.name,
            upload_threads=settings.checkpoints.threads,
            upload_in_background=settings.checkpoints.background,
            cache_folder=settings.cache.folder,
            prepare_with=settings.cache.packages if settings.cache.prepare_remotely else None,
            compiler_cache=settings.cache.compiler,
        ),
    )
