"""Lets an entry of `evaluate` run on a warm worker as if the process were new, and leaves no trace of it for trials."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.assignment import Assignment
from orchestrator.core.evaluation import EvaluationTask, Measurements
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.trial import Trial
from orchestrator.worker import evaluation as evaluating
from orchestrator.worker import failures
from orchestrator.worker.inputs import LocalInputs
from orchestrator.worker.isolation import TrialIsolation
from orchestrator.worker.leftovers import Leftovers
from orchestrator.worker.module_swap import Definitions, ModuleSwap
from orchestrator.worker.process_group import as_single_process
from orchestrator.worker.process_state import ProcessSnapshot
from orchestrator.worker.process_watch import ProcessWatch, enter_working_folder, imports_user_files


class EvaluationIsolation:
    """Sets the process up for one evaluation on rank 0, and gives it back to the trials afterwards.

    Call `run`, and then `reset` and `find_leftover`, however that has ended.
    """

    def __init__(self, watch: ProcessWatch, trials: TrialIsolation) -> None:
        self._watch = watch
        self._trials = trials
        self._undo = contextlib.ExitStack()
        self._trials_settings: ProcessSnapshot | None = None
        # Only a function has these.
        self._leftovers: Leftovers | None = None
        self._swap: ModuleSwap | None = None
        self._definitions: Definitions | None = None

    def run(self, assignment: Assignment, trial: Trial, evaluation: EvaluationTask, local: LocalInputs) -> Measurements:
        """Load the evaluation into a process without the trials' modules and settings, and run it."""
        is_function = imports_user_files(assignment)
        if is_function and self._trials.has_patched_libraries():
            raise failures.UsedWorker("The trials' code has patched a library, which the evaluation must not see.")
        self._trials_settings = ProcessSnapshot()
        self._undo.enter_context(self._trials.stepping_aside())
        overlay_variables = self._begin_function(assignment, local.guard) if is_function else {}
        self._watch.set_variables(assignment, overlay_variables)
        enter_working_folder(assignment)
        with as_single_process() if is_function else contextlib.nullcontext():
            program = evaluating.load_program(assignment.task.recipe, local.config, evaluation)
            if self._swap:
                self._swap.watch_for_patches()
            return evaluating.run_program(program, trial, evaluation)

    def _begin_function(self, assignment: Assignment, inputs: InputGuard) -> dict[str, str]:
        """Begin to watch a function, and return the variables that lead its child Pythons to the overlay."""
        watch = self._watch
        self._leftovers = watch.install()
        self._leftovers.begin_trial()
        # The trials' files are told from libraries by their own root, so their modules go before that is changed.
        self._swap = ModuleSwap(watch.own_modules, self._trials.is_users_file, watch.users_files(assignment))
        self._undo.enter_context(self._serving(inputs))
        self._undo.enter_context(watch.reads.redirected_to(inputs.reads))
        self._undo.callback(inputs.reads.close)
        self._swap.watch_for_patches()
        return inputs.share_with_children()

    @contextlib.contextmanager
    def _serving(self, inputs: InputGuard) -> Iterator[None]:
        """Have the overlay serve the evaluation's code during the block, which may lie elsewhere than the trials'."""
        overlay = self._watch.overlay
        of_trials = (overlay.root, overlay.generated, overlay.files)
        overlay.root = inputs.root
        overlay.generated = inputs.generated
        overlay.files = {}
        overlay.add(inputs.copy)
        try:
            yield
        finally:
            overlay.root, overlay.generated, overlay.files = of_trials

    def may_blame_earlier_trial(self, error: BaseException) -> bool:
        """Tell whether an exception of the function may come from running its code a second time in this process."""
        if self._swap is None:
            return False
        return failures.may_be_leftover(error, self._swap.files | self._trials.unloaded_files)

    def reset(self, failed: bool) -> bool:
        """Undo the evaluation's changes to the process. Return False if a setting or an open run would not go back."""
        runs_ended = self._leftovers.end_trial(failed) if self._leftovers else True
        if self._swap:
            self._definitions = self._swap.put_back()
            self._trials.note_unloaded(self._swap.files)
        settings = self._trials_settings
        settings_restored = settings.restore(self._watch.overlay.is_local) if settings else True
        return runs_ended and settings_restored

    def find_leftover(self, outputs: Path | None) -> str | None:
        """Describe something that the evaluation left behind and that calls for a new worker, or return None."""
        with self._undo:  # until this ends, the overlay knows which code is the evaluation's
            remaining = self._leftovers.find_remaining(outputs) if self._leftovers else None
        return remaining or (self._definitions.find_survivor() if self._definitions else None)
