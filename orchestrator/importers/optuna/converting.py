"""Writes the spec for an Optuna objective."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.core import usercode
from orchestrator.core.errors import Problem, SpecError
from orchestrator.importers.optuna.conditions import Exploration, SpaceWriter, WrittenSpace, explore
from orchestrator.importers.optuna.methods import StudyMethods
from orchestrator.importers.optuna.study import DIRECTIONS, directions_of
from orchestrator.importers.optuna.suggestions import METHODS
from orchestrator.importers.optuna.walk.modules import Sources
from orchestrator.importers.optuna.walk.values import TooLong
from orchestrator.importers.page import INDENT, CommentedYaml, Imported
from orchestrator.recipes.function.optuna.study_file import find_study_file, needs_arguments
from orchestrator.spec.reference_syntax import escape


def convert(reference: str, directions: Sequence[str] = ()) -> Imported:
    """Return the spec for the objective `FILE.py:NAME`. Nothing of the file is run or imported.

    Args:
        directions: One for each objective. They hold in place of the study's.
    """
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise SpecError(f"Name the objective as FILE.py:FUNCTION, such as train.py:objective, not as {reference}.")
    if not set(directions) <= set(DIRECTIONS):
        raise SpecError("--direction must be minimize or maximize.")
    sources = Sources(Path(file))
    try:
        exploration = explore(sources, name)
    except (TooLong, RecursionError):
        message = "The program is too long to follow. Write the spec by hand: a trial gives each line that it lacks."
        raise SpecError(message, file) from None
    if all(isinstance(walk.returned, dict) for walk in exploration.findings):
        raise SpecError(f"{name} returns a dict, as a search space does. Name the objective, which returns the score.")
    study_file = find_study_file(reference)
    problem = study_file.find_problem() if study_file else usercode.find_problem(reference, arguments=1)
    if problem:
        raise SpecError(problem if study_file else needs_arguments(name, file))
    return _SpecWriter(sources, exploration).write(reference, directions)


class _SpecWriter:
    """Writes the spec for one objective, from top to bottom."""

    def __init__(self, sources: Sources, exploration: Exploration) -> None:
        self._sources = sources
        self._exploration = exploration
        self._findings = exploration.findings[0]  # all walks find the same study
        self._page = CommentedYaml()
        self._notes: list[Problem] = []

    def write(self, reference: str, directions: Sequence[str]) -> Imported:
        """Return the whole spec with its notes."""
        page = self._page
        page.comment([f"Imported from the Optuna objective {reference}. Keep it in the folder where it was made."])
        page.put("name", escape(self._sources.entry_file.stem.lstrip(".") or "sweep"))
        page.put("recipe", "function")
        page.put("function", escape(reference))
        self._write_space(reference)
        page.blank_line()
        directions = directions or self._directions()
        self._write_objective(directions)
        may_prune = len(directions) == 1 and any(walk.asks_to_prune for walk in self._exploration.findings)
        self._write_methods(StudyMethods(self._findings, may_prune))
        return Imported(text=str(page), notes=self._notes)

    def _add_notes(self, notes: Iterable[Problem]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._page.comment([str(note)])

    def _write_space(self, reference: str) -> None:
        notes = [note for walk in self._exploration.findings for note in walk.notes]
        space = SpaceWriter(self._exploration.rules).space()
        notes += self._unreached_suggestions()
        if not space:
            raise SpecError([*dict.fromkeys(notes), Problem("", f"No axis was found in {reference}.")])
        self._page.blank_line()
        self._add_notes(notes)
        self._page.start_section("space")
        self._write_axes(space, INDENT)

    def _write_axes(self, space: WrittenSpace, indent: str) -> None:
        for key, axis in space.items():
            variants = axis.get("choice") if isinstance(axis, dict) else None
            if not isinstance(axis, dict) or not isinstance(variants, dict):
                self._page.put(key, escape(axis), indent)
                continue
            self._page.open_key(key, indent)
            if "weights" in axis:
                self._page.put("weights", axis["weights"], indent + INDENT)
            self._page.open_key("choice", indent + INDENT)
            for name, variant in variants.items():
                self._page.open_key(name, indent + 2 * INDENT)
                self._write_axes(variant, indent + 3 * INDENT)

    def _unreached_suggestions(self) -> Iterator[Problem]:
        """Yield a note for each file with functions that suggest something, and that no walk has come to."""
        for file, tree in self._sources.trees.items():
            functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
            unreached = [node for node in functions if node not in self._exploration.entered and _suggests(node)]
            if unreached:
                names = ", ".join(dict.fromkeys(node.name for node in unreached))
                message = f"The objective was not seen to call {names}. If it does, add the axes from there."
                yield Problem(place=f"{file}:{unreached[0].lineno}", message=message)

    def _directions(self) -> list[str]:
        """Return the study's directions, or else Optuna's default for each value that the objective returns."""
        try:
            stated = directions_of(self._findings, self._sources)
        except SpecError as error:
            problem = error.problems[0]
            raise SpecError(f"{problem.message} Give --direction, once for each objective.", problem.place) from None
        if stated:
            return stated
        message = "No create_study here states a direction, so the spec has Optuna's default, minimize. Check that."
        self._add_notes([Problem(place=str(self._sources.entry_file), message=message)])
        returned = self._findings.returned
        return ["minimize"] * (len(returned) if isinstance(returned, tuple) and returned else 1)

    def _write_objective(self, directions: Sequence[str]) -> None:
        names = ["value"] if len(directions) == 1 else [f"value_{index}" for index in range(len(directions))]
        for study in self._findings.studies:
            for call in study.calls_to("set_metric_names"):
                stated = call.get("metric_names", 0)
                if isinstance(stated, list) and [type(name) for name in stated] == [str] * len(names):
                    names = stated
        goals = [{direction: escape(name)} for direction, name in zip(directions, names, strict=True)]
        self._page.put("objective", goals if len(goals) > 1 else goals[0])

    def _write_methods(self, methods: StudyMethods) -> None:
        self._add_notes(methods.notes)
        if methods.search:
            self._page.put("search", methods.search)
        self._page.put("scheduler", methods.scheduler if len(methods.scheduler) > 1 else methods.scheduler["name"])
        if methods.limits:
            self._page.put("limits", methods.limits)


def _suggests(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr in METHODS for node in ast.walk(function))
