"""Reads from its source how a file sets up an Optuna study, and what of that its objective needs.

The "main block" is the code under `if __name__ == "__main__"`.
"""

import ast
import functools
import os
import symtable
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.recipes.function.signatures import OPTUNA_MEMBERS, PARAMS_NAMES

STUDY_FUNCTIONS = ("create_study", "load_study")
FOLDER_FUNCTIONS = ("mkdir", "makedirs")


class StudyFile:
    """A file with an Optuna study, seen from the function that a spec names in it."""

    def __init__(self, source: bytes, file: str, name: str) -> None:
        self.file = file
        self.name = name
        self._tree = ast.parse(source, file)
        self._guards = [node for node in self._tree.body if isinstance(node, ast.If) and _is_main_guard(node.test)]
        self._top_level = [node for node in self._tree.body if node not in self._guards]
        self._definition = next(
            (node for node in self._top_level if isinstance(node, ast.FunctionDef) and node.name == name), None
        )

    @property
    def main_block(self) -> ast.Module:
        """The statements of the main block."""
        return ast.Module(body=[statement for guard in self._guards for statement in guard.body], type_ignores=[])

    def has_study(self) -> bool:
        """Tell whether the file makes or runs a study at all."""
        called = set(_called_names(ast.walk(self._tree)))
        return not called.isdisjoint(STUDY_FUNCTIONS) or ("optimize" in called and _suggests(self._tree))

    def searches_on_import(self) -> bool:
        """Tell whether code outside the main block calls `optimize`."""
        statements = [node for node in self._top_level if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
        return any(_optimized(self._reached_from(statements)))

    @functools.cached_property
    def names_objective(self) -> bool:
        """Whether the named function may be the study's objective, as opposed to one that takes our params."""
        if self._definition is None:
            return True
        parameters = _parameter_names(self._definition)
        if _suggests_with(self._definition, parameters) or self._is_given_by_name(ast.walk(self._tree)):
            return True
        takes_our_trial = self._required_arguments() <= 2 and "trial" in parameters[1:2]
        takes_params = not parameters or parameters[0] in PARAMS_NAMES
        if takes_our_trial or takes_params:
            return False
        return any("trial" in parameter for parameter in parameters) or self._is_in_an_optimize_call()

    def _required_arguments(self) -> int:
        if self._definition is None or self._definition.decorator_list:
            return 0
        return len(_parameter_names(self._definition)) - len(self._definition.args.defaults)

    def _is_given_by_name(self, nodes: Iterable[ast.AST]) -> bool:
        """Tell whether a call among these nodes is `optimize(NAME)`."""
        return any(isinstance(given, ast.Name) and given.id == self.name for given in _optimized(nodes))

    def _is_in_an_optimize_call(self) -> bool:
        """Tell whether some `optimize` is given a partial or a lambda that names the function."""
        nodes = (node for given in _optimized(ast.walk(self._tree)) for node in ast.walk(given))
        return any(isinstance(node, ast.Name) and node.id == self.name for node in nodes)

    def _reached_from(self, statements: Iterable[ast.AST]) -> list[ast.AST]:
        """Return the nodes of these statements, and of the file's functions and classes that they call by name."""
        definitions = [node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        reached = [node for statement in statements for node in ast.walk(statement)]
        while True:
            called = set(_called_names(reached))
            new = [definition for definition in definitions if definition.name in called]
            if not new:
                return reached
            definitions = [definition for definition in definitions if definition not in new]
            reached += [node for definition in new for node in ast.walk(definition)]

    @functools.cached_property
    def needs_main_block(self) -> bool:
        """Whether the main block must run up to its `optimize`, since it builds or prepares the objective."""
        reached = self._reached_from(self._guards)
        if not self.names_objective or not any(_optimized(reached)):
            return False
        set_by_block = _names_set_by(self._guards)
        set_by_block |= {name for node in reached if isinstance(node, ast.Global) for name in node.names}
        is_given_as_defined = self._is_given_by_name(reached) and self.name in _names_set_by(self._top_level)
        if not is_given_as_defined or self.name in set_by_block:
            return True
        makes_folder = not set(_called_names(reached)).isdisjoint(FOLDER_FUNCTIONS)
        outside_block = ast.unparse(ast.Module(body=self._top_level, type_ignores=[]))
        read_by_functions = _globals_read_in(symtable.symtable(outside_block, self.file, "exec"))
        return makes_folder or not set_by_block.isdisjoint(read_by_functions)

    def find_problem(self) -> str | None:
        """Say why the objective cannot be called with a trial alone, or return None."""
        if self._required_arguments() <= 1 or self.needs_main_block or self.searches_on_import():
            return None
        return needs_arguments(self.name, self.file)


def needs_arguments(name: str, file: str) -> str:
    """Return the message for an objective whose further arguments nothing gives."""
    return (
        f"{name} in {file} needs more than a trial, and the file does not itself give it to study.optimize. "
        f"Name a function that takes only the trial, such as `lambda trial: {name}(trial, ...)`."
    )


def find_study_file(reference: str) -> StudyFile | None:
    """Return the file of `FILE.py:NAME` if NAME is the objective of a study in it, or importing it runs a study."""
    file, _, name = reference.rpartition(":")
    try:
        return _read(file, name, os.stat(file).st_mtime_ns)
    except (OSError, SyntaxError, ValueError):  # that is reported where the file is checked or imported
        return None


@functools.cache
def _read(file: str, name: str, _modified_ns: int) -> StudyFile | None:
    """Do the work of `find_study_file`. The time of modification is part of the cache's key, so an edit is seen."""
    source = Path(file).read_bytes()
    if b"_study" not in source and b"optimize" not in source:
        return None
    study_file = StudyFile(source, file, name)
    matters = study_file.has_study() and (study_file.names_objective or study_file.searches_on_import())
    return study_file if matters else None


def _is_main_guard(test: ast.expr) -> bool:
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _parameter_names(definition: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in (*definition.args.posonlyargs, *definition.args.args)]


def _suggests(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr.startswith("suggest_") for node in ast.walk(tree))


def _suggests_with(definition: ast.FunctionDef, parameters: list[str]) -> bool:
    """Tell whether a function uses one of its parameters as Optuna's trial."""
    uses = (node for node in ast.walk(definition) if isinstance(node, ast.Attribute))
    return any(use.attr.startswith(OPTUNA_MEMBERS) and ast.unparse(use.value) in parameters for use in uses)


def _called_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the name of the function or the method in each call."""
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            yield node.func.id if isinstance(node.func, ast.Name) else node.func.attr


def _optimized(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yield the function that each call of `optimize` is given."""
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "optimize":
            yield from [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "func")][:1]


def _names_set_by(statements: Iterable[ast.AST]) -> set[str]:
    """Return the globals that these top-level statements bind, or of which they change an item or an attribute."""
    names: set[str] = set()
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                names.add(node.name)
                continue
            case ast.alias():
                names.add((node.asname or node.name).partition(".")[0])
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case ast.Subscript(ctx=ast.Store(), value=owner) | ast.Attribute(ctx=ast.Store(), value=owner):
                names.update(part.id for part in ast.walk(owner) if isinstance(part, ast.Name))
            case ast.Attribute(attr="update" | "append" | "extend", value=ast.Name(id=name)):
                names.add(name)
        names |= _names_set_by(ast.iter_child_nodes(node))
    return names


def _globals_read_in(table: symtable.SymbolTable) -> set[str]:
    """Return the globals that the functions and classes inside a scope read."""
    names: set[str] = set()
    for child in table.get_children():
        names |= {symbol.get_name() for symbol in child.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        names |= _globals_read_in(child)
    return names
