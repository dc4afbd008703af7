"""Lets each trial on a warm worker begin as if the process were new.

The run's copy of the code holds the user's files as they were when the run began. The overlay is the patch to `import`
and `open` that makes Python read that copy in place of the disk.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.core.assignment import Assignment
from orchestrator.store.cache import SharedCache
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.ranks import END, Ranks
from orchestrator.trial.reads import Reads
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures
from orchestrator.worker.inputs import LocalInputs, localize
from orchestrator.worker.leftovers import Leftovers
from orchestrator.worker.process_state import ImportEffects, ProcessSnapshot
from orchestrator.worker.process_watch import ProcessWatch, enter_working_folder, imports_user_files
from orchestrator.worker.trial_setup import LoadedRecipe
from orchestrator.worker.user_modules import Renewal, UserModules


class TrialIsolation:
    """Sets the process up for each trial, and undoes afterwards what the trial has changed.

    The process's settings are reset after any trial. Threads, children and modules are watched only once the user's
    own code runs in this process.

    Attributes:
        code_copy: As much of the run's copy of the user's code as this worker has been sent, by path.
        is_users_file: Tells whether a file is one of the trials' own modules.
    """

    def __init__(self, watch: ProcessWatch, worker_cache: WorkerCache, ranks: Ranks) -> None:
        """Take a first snapshot of the process. The user's code is not imported until `begin`."""
        self.code_copy: dict[str, bytes] = {}
        self.is_users_file: Callable[[str], bool] = watch.overlay.is_local
        self._watch = watch
        self._evaluated_files: set[str] = set()  # of the modules that evaluations have imported
        self._overlay_variables: dict[str, str] = {}  # environment variables that lead child Pythons to the overlay
        self._worker_cache = worker_cache
        self._ranks = ranks
        self._reads = watch.reads
        self._overlay = watch.overlay
        self._snapshot = ProcessSnapshot()
        self._is_recipe_loaded = False
        self._leftovers: Leftovers | None = None  # made by the first trial that imports the user's files
        self._modules: UserModules | None = None  # made before the recipe imports a user's module, if it has one
        self._before_import: ProcessSnapshot | None = None
        self._import_effects: ImportEffects | None = None
        self._import_has_children = False
        self._renewal = Renewal.NOTHING

    @property
    def runs_user_code(self) -> bool:
        """Whether a trial has imported files of the user's into this process."""
        return self._leftovers is not None

    def add_code(self, files: dict[str, bytes]) -> None:
        """Take in the files of the run's copy that have come with an attempt, whether or not that imports them."""
        self.code_copy |= files
        if self.runs_user_code:
            self._overlay.add(files)

    def localize(self, assignment: Assignment, cache: SharedCache) -> LocalInputs:
        """Return the trial's configuration for this node, and the guard on its input files."""
        # A built-in recipe keeps the user's modules loaded and is not told what they read, so there the record stays.
        if self._modules:
            self._reads.begin_trial()
        reads = self._reads if imports_user_files(assignment) else Reads()
        return localize(assignment, cache, self.code_copy, reads)

    def begin(self, assignment: Assignment, trial: Trial, recipe: LoadedRecipe) -> None:
        """Make the process ready for a trial, and begin to watch what it changes.

        This also imports the user's code, for the worker's first trial and after one that has changed its globals.
        """
        if imports_user_files(assignment) and not self.runs_user_code:
            self._install_overlay(trial.context.inputs)
        if recipe.has_user_module and not self._modules:
            self.is_users_file = self._watch.users_files(assignment)
            self._modules = UserModules(self._overlay, self._reads, self._worker_cache, self._ranks, self.is_users_file)
            self._before_import = ProcessSnapshot()
        if not self._is_recipe_loaded or (self._modules and not self._modules.is_imported):
            self._load_recipe(assignment, recipe)
        variables = self._watch.set_variables(assignment, self._overlay_variables)
        if self._leftovers:
            self._leftovers.begin_trial()
        if self._modules:
            self._modules.begin_trial(self._snapshot.environment | variables)

    def _install_overlay(self, inputs: InputGuard) -> None:
        """Have this process and its children read the run's copy of the code in place of the disk."""
        self._overlay.root = inputs.root
        self._overlay.generated = inputs.generated
        self._overlay.add(inputs.copy)
        self._leftovers = self._watch.install()
        self._overlay_variables = inputs.share_with_children()

    def _load_recipe(self, assignment: Assignment, recipe: LoadedRecipe) -> None:
        """Import the user's module, and take the snapshot to which the process is reset after each trial.

        The snapshot comes last, so what the module sets when it is imported holds for all trials, not only the first.
        """
        names_set_before = set(os.environ)
        self._watch.set_variables(assignment, self._overlay_variables)
        enter_working_folder(assignment)
        if self._modules:
            self._import_user_code(self._modules, recipe)
        self._snapshot = ProcessSnapshot()
        self._is_recipe_loaded = True
        # This trial's own variables must not be restored for the next.
        for name, value in assignment.environment.variables.items():
            if self._snapshot.environment.get(name) == value and name not in names_set_before:
                del self._snapshot.environment[name]
        if self._before_import and not self._import_effects:
            self._import_effects = ImportEffects(self._before_import, self._snapshot)

    def _import_user_code(self, modules: UserModules, recipe: LoadedRecipe) -> None:
        assert self._leftovers is not None
        children_before = self._leftovers.lasting_children
        with modules.importing(), self._leftovers.outliving_trial():
            recipe.import_user_code()
        self._import_has_children = self._leftovers.lasting_children > children_before
        if self._import_effects:
            self._import_effects.repeat()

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

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Take back the settings that the import of the user's file has made, and leave the block's imports alone.

        This is for an evaluation, which must then restore the settings that it has found.
        """
        if self._before_import:
            self._before_import.restore(self._overlay.is_local, is_final=False)
        with self._modules.stepping_aside() if self._modules else contextlib.nullcontext():
            yield

    def has_patched_libraries(self) -> bool:
        """Tell whether the import of the user's file has put a function of its own into a library."""
        return self._modules is not None and self._modules.has_patched_libraries()

    @property
    def unloaded_files(self) -> set[str]:
        """The files of all modules that have run in this process and have then been unloaded."""
        return self._evaluated_files | (self._modules.unloaded_files if self._modules else set())

    def note_unloaded(self, files: set[str]) -> None:
        """Take note of the files of the modules that an evaluation has run."""
        self._evaluated_files |= files

    def may_blame_earlier_trial(self, error: BaseException) -> bool:
        """Tell whether an exception of the user's code may come from running a second time in this process."""
        return self._modules is not None and failures.may_be_leftover(error, self.unloaded_files)

    def reset(self, failed: bool) -> bool:
        """Undo the trial's changes to the process.

        Return False if a setting or a patch would not go back, or a run that the trial left open in MLflow or W&B would
        not end. `failed` says whether such a run is ended as failed.
        """
        runs_ended = self._leftovers.end_trial(failed) if self._leftovers else True
        self._renewal = self._modules.end_trial() if self._modules else Renewal.NOTHING
        settings_restored = self._snapshot.restore(self._overlay.is_local)
        patches_undone = self._modules.are_libraries_unpatched() if self._modules else True
        return runs_ended and settings_restored and patches_undone

    def find_leftover(self, outputs: Path | None) -> str | None:
        """Describe something that the trial left behind and that calls for a new worker process, or return None.

        Call this after `reset`. It also kills the trial's child processes. `outputs` is the trial's folder, or None
        if the trial has not used it.
        """
        return self._leftovers.find_remaining(outputs) if self._leftovers else None

    @property
    def needed_renewal(self) -> Renewal:
        """What this rank must let go of before the next trial. It is known after `reset`."""
        return self._renewal | (Renewal.IDLE_VALUES if self._worker_cache.is_crowded else Renewal.NOTHING)

    def renew(self, renewal: Renewal) -> str | None:
        """Let go of the modules and the changed values that any rank has asked for. All ranks call this alike.

        If that is not enough on some rank, describe what calls for new worker processes, and otherwise return None.
        """
        if renewal <= Renewal.IDLE_VALUES:
            return None
        if not self._modules:  # this rank has failed before the import, and another has not
            self._ranks.gather(END)
            self._ranks.gather(END, [True])
            return "its ranks with different modules"
        is_reset = True
        if Renewal.ALL_MODULES in renewal and self._before_import:
            if self._snapshot.serves_lasting_object:
                self._worker_cache.drop_all()
            # The next import must find the process as the first one did, without the handlers and hooks that it set.
            self._snapshot = self._before_import
            is_reset = self._snapshot.restore(self._overlay.is_local)
        obstacle = self._modules.renew(renewal)
        if not is_reset or (Renewal.ALL_MODULES in renewal and self._import_has_children):
            obstacle = "a global changed, in a module that cannot be imported twice"
        rows = self._ranks.gather(END, [obstacle is not None])
        if any(has_obstacle for _, has_obstacle, *_ in rows):
            return obstacle or "an object of an unloaded module in use on another rank"
        return None
