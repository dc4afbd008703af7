"""Holds the hooks by which a worker follows the user's code in its own process. Trials and evaluations share them."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.core.assignment import Assignment
from orchestrator.core.usercode import import_root
from orchestrator.trial.inputs import with_startup
from orchestrator.trial.overlay import Overlay, is_installed
from orchestrator.trial.reads import Reads
from orchestrator.worker.leftovers import Leftovers


class ProcessWatch:
    """The overlay, the auditor and the watch on threads and children. They cost nothing until `install` is called.

    Attributes:
        own_modules: The names of the modules that the worker had loaded before it ran any code of the user's.
    """

    def __init__(self, stack_variables: Mapping[str, str]) -> None:
        """`stack_variables` are environment variables that tell child processes where to dump their stack traces."""
        self.reads = Reads()
        self.overlay = Overlay(self.reads.note_here)
        self.own_modules = frozenset(sys.modules)
        self._stack_variables = dict(stack_variables)
        self._leftovers: Leftovers | None = None

    def install(self) -> Leftovers:
        """Hook this process unless that has been done. What runs in it by now will not be taken for a leftover."""
        if self._leftovers is None:
            self.reads.watch_this_process(self.overlay)
            self.overlay.install()
            self._leftovers = Leftovers(self.overlay.is_local)
        self._leftovers.allow_present()
        return self._leftovers

    def set_variables(self, assignment: Assignment, overlay_variables: Mapping[str, str]) -> dict[str, str]:
        """Set an attempt's environment variables and those that its children need, and return them all.

        `overlay_variables` lead child Pythons to the overlay.
        """
        variables = {**assignment.environment.variables, **overlay_variables, **self._stack_variables}
        if overlay_variables:
            variables["PYTHONPATH"] = with_startup(variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH"))
        os.environ.update(variables)
        return variables

    def users_files(self, assignment: Assignment) -> Callable[[str], bool]:
        """Return a test for the files whose globals are watched: the local ones, and those of the function's package.

        The second matters only where that package is installed.
        """
        installed_paths = []
        for key, input_file in assignment.task.files.items():
            if input_file.is_imported(key) and is_installed(input_file.location):
                file = Path(input_file.location)
                folder = import_root(file)
                top_level = folder / file.relative_to(folder).parts[0]
                installed_paths.append(str(file) if top_level == file else f"{top_level}/")
        prefixes = tuple(path for path in installed_paths if not __file__.startswith(path))
        return lambda file: file.startswith(prefixes) or self.overlay.is_local(file)


def imports_user_files(assignment: Assignment) -> bool:
    """Tell whether an attempt runs files of the user's in the worker's own process."""
    return any(input_file.is_imported(key) for key, input_file in assignment.task.files.items())


def enter_working_folder(assignment: Assignment) -> None:
    """Go to the driver's working folder, if this node has it."""
    if os.path.isdir(assignment.environment.folder):
        os.chdir(assignment.environment.folder)
