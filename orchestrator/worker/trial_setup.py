"""Builds, loads and seeds a trial. A worker and `sweep debug` both do it this way, so they give the same results."""

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from orchestrator.core.assignment import Assignment, Task
from orchestrator.recipes import registry
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.guarding import guarding
from orchestrator.trial.link import Link
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker.process_group import Member

IMPORT_SEED = 0  # what a module draws when it is imported must not depend on which trial comes first
OutlivingBlock = Callable[[], AbstractContextManager[object]]  # gives a block whose changes outlive the trial


def open_workspace(assignment: Assignment, store: SweepStore, background: bool = True) -> Workspace:
    """Return the attempt's workspace. An evaluation has a folder of its own, beneath its trial's."""
    evaluation = assignment.task.evaluation
    name = evaluation.name if evaluation else None
    return Workspace(store, assignment.id, assignment.attempt_id, background, evaluation=name)


def build_trial(
    assignment: Assignment,
    member: Member,
    *,
    link: Link,
    workspace: Workspace,
    shared_cache: SharedCache,
    worker_cache: WorkerCache,
    outliving_trial: OutlivingBlock = contextlib.nullcontext,
) -> Trial:
    """Return the `Trial` that the recipe is given, on this member's device and among its group's ranks."""
    context = TrialContext(
        assignment,
        link=link,
        ranks=member.ranks,
        workspace=workspace,
        shared_cache=shared_cache,
        worker_cache=worker_cache,
        outliving_trial=outliving_trial,
    )
    return Trial(context, member.device)


class LoadedRecipe:
    """A recipe whose libraries have been imported, with the checked configuration of one trial."""

    def __init__(self, task: Task, config_values: Mapping[str, object]) -> None:
        """Load what trains the task's trial, or what scores its weights on the test rows if it is an evaluation."""
        self._recipe = registry.load(task.recipe)
        self._is_test = task.evaluation is not None
        self._config = self._recipe.config_class.model_validate(config_values)
        self._runner = self._recipe.tester() if self._is_test else self._recipe.runner()

    @property
    def has_user_module(self) -> bool:
        """Whether the recipe calls a module of the user's, which is imported before the trial is seeded."""
        return self._recipe.user_code_loader() is not None

    def import_user_code(self) -> None:
        """Import the user's own module under a fixed seed, if the recipe has one."""
        load = self._recipe.user_code_loader()
        if load is not None:
            seed_everything(IMPORT_SEED)
            load(self._config)

    def run(self, trial: Trial) -> object:
        """Seed the process for the trial and run it. Return what the recipe returns."""
        seed_everything(trial.seed)
        is_known_to_resume = self._recipe.saves_on_request or self._recipe.saves_unasked  # a script has its own check
        with contextlib.nullcontext() if is_known_to_resume or self._is_test else guarding(trial.context):
            return self._runner(self._config, trial)


def is_clean_exit(request: SystemExit) -> bool:
    """Tell whether a trial's call of `sys.exit` means success, so that it counts as a plain return."""
    return request.code in (0, None)
