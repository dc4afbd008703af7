"""Imports a file that has an Optuna study, without running that study or opening its storage.

The file runs until it calls `study.optimize`. What it gives to that call is the objective, with whatever arguments and
data the file has bound to it.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

import optuna
from optuna.storages import InMemoryStorage, journal

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError
from orchestrator.recipes.function.optuna.study_file import StudyFile, needs_arguments
from orchestrator.recipes.function.signatures import UserFunction, accepts

OBJECTIVE = "__sweep_objective__"  # the global that keeps it, so that a worker notices if a trial changes it


class _UnopenedStorage(InMemoryStorage):
    """Stands for a database or a journal, whatever its address."""

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        super().__init__()


def load_objective(study_file: StudyFile) -> UserFunction:
    """Return the named function, and an objective as a function of a trial alone. Raises TrialError if it is none."""
    module = usercode.imported_module(study_file.file)
    if module is None or OBJECTIVE not in vars(module):
        interceptor = _Interceptor(study_file)
        with interceptor.intercepting():
            module = usercode.import_module(study_file.file)
            if study_file.needs_main_block and not interceptor.has_ended_file:
                interceptor.run_main_block(module)
        objective = interceptor.objective or usercode.load(f"{study_file.file}:{study_file.name}")
        if study_file.names_objective and not _takes_only_a_trial(objective):
            raise TrialError(needs_arguments(study_file.name, study_file.file) + interceptor.exit_remark)
        vars(module)[OBJECTIVE] = objective
    loaded: UserFunction = vars(module)[OBJECTIVE]
    return loaded


class _Interceptor:
    """Stands in for Optuna's studies and storages while one file is imported.

    Attributes:
        objective: What the file has given to `optimize`, if that is the named function or wraps it.
        has_ended_file: Whether the file has come to its search, and was ended there.
        exit_remark: A sentence on how the main block has exited before that, or nothing.
    """

    def __init__(self, study_file: StudyFile) -> None:
        self.objective: UserFunction | None = None
        self.has_ended_file = False
        self.exit_remark = ""
        self._study_file = study_file

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Keep all studies in memory during the block, and end the file where it starts to search."""
        replacements: list[tuple[object, str, object]] = [
            (optuna.Study, "optimize", self._optimize),
            (optuna.Study, "ask", self._ask),
            (optuna.storages, "get_storage", _in_memory),
            (optuna.storages, "RDBStorage", _UnopenedStorage),
            (optuna.storages, "JournalStorage", _UnopenedStorage),
            (journal, "JournalFileBackend", _UnopenedStorage),
            (optuna.storages, "JournalFileStorage", _UnopenedStorage),
            (optuna, "load_study", optuna.create_study),
            (optuna, "delete_study", _UnopenedStorage),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in replacements:
                if hasattr(owner, name):
                    stack.enter_context(mock.patch.object(owner, name, replacement))
            yield

    def run_main_block(self, module: ModuleType) -> None:
        """Run the code under `if __name__ == "__main__"` among the module's globals, until it starts to search."""
        try:
            exec(compile(self._study_file.main_block, self._study_file.file, "exec", dont_inherit=True), vars(module))
        except usercode.EndOfImport:
            return
        except SystemExit as request:
            self.exit_remark = f" Started without arguments, the file exits with {request.code!r} before that call."

    def _optimize(self, func: UserFunction, *_arguments: object, **_keywords: object) -> None:
        """End the file if this is the search of the objective. Another study's is skipped."""
        name = self._study_file.name
        named = getattr(usercode.imported_module(self._study_file.file), name, None)
        if not self._study_file.names_objective:
            if named is None:
                return
        elif _wraps(func, name, named):
            self.objective = func
        elif not _takes_only_a_trial(named):
            return  # the file has yet to make the objective
        self.has_ended_file = True
        raise usercode.EndOfImport

    def _ask(self, *_arguments: object, **_keywords: object) -> None:
        self.has_ended_file = True
        raise usercode.EndOfImport


def _takes_only_a_trial(function: object) -> bool:
    return callable(function) and not inspect.isclass(function) and accepts(function, argument_count=1)


def _in_memory(storage: object) -> InMemoryStorage:
    return storage if isinstance(storage, InMemoryStorage) else InMemoryStorage()


def _wraps(function: object, name: str, named: object) -> bool:
    """Tell whether a callable is the objective, or is built around it or by it.

    `named` is the global of the objective's name, or None if there is none.
    """
    if named is not None and function is named:
        return True
    if isinstance(function, functools.partial):
        return any(_wraps(part, name, named) for part in (function.func, *function.args, *function.keywords.values()))
    names = getattr(function, "__qualname__", type(function).__qualname__).split(".")
    code = getattr(function, "__code__", None)
    if code is not None:
        names += [*code.co_names, *code.co_freevars]
    return callable(function) and name.rpartition(".")[2] in names
