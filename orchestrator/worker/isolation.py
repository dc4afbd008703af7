"""Lets each trial on a warm worker begin as if the process were new.

The run's copy of the code holds the user's files as they were when the run began. The overlay is the patch to `import`
and `open` that makes Python read that copy in place of the disk.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.core.assignment import Assignment
from orchestrator.store.cache import SharedCache
from orchestrator.trial.inputs import InputGuard, with_startup
from orchestrator.trial.overlay import Overlay
from orchestrator.trial.reads import Reads
from orchestrator.trial.trial import Trial
from orchestrator.worker import failures
from orchestrator.worker.inputs import LocalInputs, localize
from orchestrator.worker.leftovers import Leftovers
from orchestrator.worker.process_state import ProcessSnapshot
from orchestrator.worker.trial_setup import LoadedRecipe
from orchestrator.worker.user_modules import UserModules

MAX_GLOBALS_SHOWN = 5


class TrialIsolation:
    """Sets the process up for each trial, and undoes afterwards what the trial has changed.

    The process's settings are reset after any trial. Threads, children and modules are watched only once the user's
    own code runs in this process.

    Attributes:
        code_copy: As much of the run's copy of the user's code as this worker has been sent, by path.
    """

    def __init__(self, stack_variables: Mapping[str, str]) -> None:
        """Take a first snapshot of the process. The user's code is not imported until `begin`.

        `stack_variables` are environment variables that tell child processes where to dump their stack traces.
        """
        self.code_copy: dict[str, bytes] = {}
        self._stack_variables = dict(stack_variables)
        self._overlay_variables: dict[str, str] = {}  # environment variables that lead child Pythons to the overlay
        self._reads = Reads()
        self._overlay = Overlay(self._reads.note_here)
        self._snapshot = ProcessSnapshot()
        self._is_recipe_loaded = False
        self._leftovers: Leftovers | None = None  # made by the first trial that imports the user's files
        self._modules: UserModules | None = None  # made once the recipe has imported a user's module, if it has one

    @property
    def runs_user_code(self) -> bool:
        """Whether a trial has imported files of the user's into this process."""
        return self._leftovers is not None

    def localize(self, assignment: Assignment, cache: SharedCache) -> LocalInputs:
        """Return the trial's configuration for this node, and the guard on its input files."""
        # Imported modules outlive a trial, so the record of what has been read must outlive it too.
        reads = self._reads if _imports_user_files(assignment) else Reads()
        return localize(assignment, cache, self.code_copy, reads)

    def begin(self, assignment: Assignment, trial: Trial, recipe: LoadedRecipe) -> None:
        """Make the process ready for a trial, and begin to watch what it changes.

        The worker's first trial also imports the user's code.
        """
        if _imports_user_files(assignment):
            if self.runs_user_code:
                self._overlay.add(assignment.environment.code)
            else:
                self._install_overlay(trial.context.inputs)
                self._leftovers = Leftovers(self._overlay.is_local)
        if not self._is_recipe_loaded:
            self._load_recipe(assignment, recipe)
        variables = self._set_variables(assignment)
        self._warn_of_changed_globals(trial)
        if self._leftovers:
            self._leftovers.begin_trial()
        if self._modules:
            self._modules.begin_trial(self._snapshot.environment | variables)

    def _install_overlay(self, inputs: InputGuard) -> None:
        """Have this process and its children read the run's copy of the code in place of the disk."""
        self._overlay.root = inputs.root
        self._overlay.generated = inputs.generated
        self._overlay.add(inputs.copy)
        self._overlay.install()
        self._overlay_variables = inputs.share_with_children()

    def _load_recipe(self, assignment: Assignment, recipe: LoadedRecipe) -> None:
        """Import the user's module, and take the snapshot to which the process is reset after each trial.

        The snapshot comes last, so what the module sets when it is imported holds for all trials, not only the first.
        """
        names_set_before = set(os.environ)
        self._set_variables(assignment)
        if os.path.isdir(assignment.environment.folder):
            os.chdir(assignment.environment.folder)
        has_user_module = recipe.import_user_code(self.outliving_trial)
        if has_user_module:
            self._modules = UserModules(self._overlay)
        self._snapshot = ProcessSnapshot()
        self._is_recipe_loaded = True
        # This trial's own variables must not be restored for the next.
        for name, value in assignment.environment.variables.items():
            if self._snapshot.environment.get(name) == value and name not in names_set_before:
                del self._snapshot.environment[name]

    def _set_variables(self, assignment: Assignment) -> dict[str, str]:
        """Set the trial's environment variables and those that its children need, and return them all."""
        variables = assignment.environment.variables | self._overlay_variables | self._stack_variables
        python_path = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", "")
        has_startup_folder = python_path.startswith(with_startup(None))
        if self._overlay_variables and not has_startup_folder:
            variables["PYTHONPATH"] = with_startup(python_path)
        os.environ.update(variables)
        return variables

    def _warn_of_changed_globals(self, trial: Trial) -> None:
        changed = self._modules.changed_globals() if self._modules else []
        if changed:
            trial.warn(
                f"Trials began with {', '.join(changed[:MAX_GLOBALS_SHOWN])} as earlier ones had left it, since a "
                "module's globals outlive a trial. If results depend on that, move it into the function or set "
                "resources.reuse: false."
            )

    @contextlib.contextmanager
    def outliving_trial(self) -> Iterator[None]:
        """Exempt a `with` block from the cleanup after the trial, so that it can build something for later trials.

        The threads, child processes, exit hooks, imports and library state that the block creates are all kept.
        """
        with contextlib.ExitStack() as stack:
            for watcher in (self._leftovers, self._modules, self._snapshot):
                if watcher is not None:  # the first two exist only once the user's code runs here
                    stack.enter_context(watcher.outliving_trial())
            yield

    def may_blame_earlier_trial(self, error: BaseException) -> bool:
        """Tell whether an exception of the user's code may come from running a second time in this process."""
        return self._modules is not None and failures.may_be_leftover(error, self._modules.unloaded_files)

    def reset(self, failed: bool) -> bool:
        """Undo the trial's changes to the process.

        Return False if a setting would not go back, or a run that the trial left open in MLflow or W&B would not end.
        `failed` says whether such a run is ended as failed.
        """
        runs_ended = self._leftovers.end_trial(failed) if self._leftovers else True
        if self._modules:
            # An unloaded module must count for a later trial only if that trial imports it again.
            for file in self._modules.reset():
                self._reads.modules.pop(os.path.realpath(file), None)
        settings_restored = self._snapshot.restore(self._overlay.is_local)
        return runs_ended and settings_restored

    def find_leftover(self, outputs: Path | None) -> str | None:
        """Describe something that the trial left behind and that calls for a new worker process, or return None.

        Call this after `reset`. It also kills the trial's child processes. `outputs` is the trial's folder, or None
        if the trial has not used it.
        """
        leftover = self._leftovers.find_remaining(outputs) if self._leftovers else None
        if leftover or not self._modules:
            return leftover
        return self._modules.find_survivor()


def _imports_user_files(assignment: Assignment) -> bool:
    """Tell whether the trial runs files of the user's in the worker's own process."""
    return any(input_file.is_imported(key) for key, input_file in assignment.task.files.items())
