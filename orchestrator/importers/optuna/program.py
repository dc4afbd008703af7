"""Walks an Optuna program once: through its file up to `study.optimize`, and then through its objective."""

import ast
import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.importers.optuna import suggestions
from orchestrator.importers.optuna.suggestions import Suggestion, Unreadable
from orchestrator.importers.optuna.walk.memory import parts_of
from orchestrator.importers.optuna.walk.modules import Sources
from orchestrator.importers.optuna.walk.values import (
    UNKNOWN,
    Built,
    Call,
    Class,
    External,
    Function,
    Instance,
    Method,
    NeedsDecision,
    Partial,
    Raises,
    Scope,
    TrialValue,
    Unknown,
)
from orchestrator.importers.optuna.walk.walker import Walker

HARMLESS_RECEIVERS = ("builtins.", "logging.", "optuna.", "optuna_integration.")  # they suggest nothing
LEFT_OUT = "so it is left out. Add its axis under `space`: the first trial that asks for it gives the line."


@dataclass
class Findings:
    """What one walk has found."""

    studies: list[Built] = field(default_factory=list)  # the results of `create_study` and `load_study`
    optimize: Call | None = None  # the call that starts the search of the objective
    suggestions: dict[str, Suggestion] = field(default_factory=dict)  # by name, in the order of their calls
    notes: list[Problem] = field(default_factory=list)
    returned: object = None
    reports: bool = False  # whether the objective calls `report`
    asks_to_prune: bool = False  # whether it calls `should_prune`, or hands the trial to a library that may


class _SearchStarts(Exception):
    """The program calls `optimize` with the objective, so the rest of its file does not matter."""


class ProgramWalker(Walker):
    """Finds the study of a file, and the suggestions that its objective makes under some decisions.

    Args:
        name: The objective's name, or "" for whichever function the first study is given.
        decisions: For each decider that has been given a value, the position of that value.
        max_deciders: A condition on more deciders than this is treated as one that cannot be worked out.
    """

    def __init__(self, sources: Sources, name: str, decisions: Mapping[str, int], max_deciders: int = 0) -> None:
        super().__init__(sources)
        self.findings = Findings()
        self.value_counts: dict[str, int] = {}  # of each name that has been suggested
        self._name = name
        self._decisions = decisions
        self._max_deciders = max_deciders
        self._main = self.new_module(sources.entry_file, "__main__")
        self._start = Call(arguments=[], keywords={}, node=ast.Module([], []), file=sources.entry_file)
        self._trial = TrialValue()
        self._is_in_objective = False
        self._blind_calls: set[ast.AST] = set()  # the callbacks that have been followed
        self._given: dict[str, object] = {}  # what each name's suggestion returns
        self._doubtful_names: set[str] = set()  # those whose first suggestion may not have been made

    def walk_file(self) -> None:
        """Follow the file as if it were started, until it starts the search.

        If it makes no study on the way, the functions that would make one are followed too.
        """
        with contextlib.suppress(_SearchStarts):
            with contextlib.suppress(Raises):
                self.run(self.sources.tree(self.sources.entry_file).body, self._main)
            for function in list(self._main.variables.values()):
                if not self.findings.studies and isinstance(function, Function) and makes_study(function.node):
                    self.call_blindly(function, self._start)

    def walk_objective(self) -> None:
        """Follow the objective, after `walk_file`. Raises NeedsDecision, or SpecError if the file has no objective."""
        optimize = self.findings.optimize
        objective = optimize.get("func", 0) if optimize else self._named()
        if not isinstance(objective, Function | Partial | Instance):
            file = self.sources.entry_file
            if objective is not UNKNOWN:
                raise SpecError(f"{self._name} is no function that {file} gives to study.optimize.")
            hint = did_you_mean(self._name, [str(name) for name in self._main.variables])
            raise SpecError(f"{file} defines no {self._name}.{hint}")
        self._is_in_objective = True
        with contextlib.suppress(Raises):
            self.findings.returned = self.call(objective, self._start.with_arguments(self._trial))

    def _named(self) -> object:
        """Return what the objective's name stands for in the file."""
        value: object = self._main
        for part in self._name.split("."):
            value = self.attribute(value, part, self._start) if isinstance(value, Scope | Class | Instance) else UNKNOWN
        return value

    def _is_objective(self, value: object) -> bool:
        """Tell whether what `optimize` is given is the named objective, or wraps it."""
        name = self._name.rpartition(".")[2]
        if not name or (value is self._named() and value is not UNKNOWN):
            return True
        match value:
            case Partial():
                return any(map(self._is_objective, [value.function, *value.arguments, *value.keywords.values()]))
            case Instance() if value.kind:
                return value.kind.node.name == self._name.partition(".")[0]
            case Function():
                maker = value.scope.function  # a factory may be named in place of the function that it returns
                return name in _names_in(value.node) or (maker is not None and maker is self._named())
        return False

    # Calls that leave the user's code

    def attribute(self, owner: object, name: str, call: Call) -> object:
        if owner is self._trial and name == "params":
            return dict(self._given)
        return super().attribute(owner, name, call)

    def call_outside(self, callee: object, call: Call) -> object:
        if self._is_in_objective:
            return self._call_in_objective(callee, call)
        if isinstance(callee, External) and callee.name.rpartition(".")[2] in ("create_study", "load_study"):
            self.findings.studies.append(Built(name=callee.name, call=call))
            return self.findings.studies[-1]
        if isinstance(callee, Method) and callee.name == "optimize" and self._is_objective(call.get("func", 0)):
            self.findings.optimize = call
            if any(study is callee.receiver and study.short_name == "create_study" for study in self.findings.studies):
                self.findings.studies = [study for study in self.findings.studies if study is callee.receiver]
            raise _SearchStarts
        return NotImplemented

    def _call_in_objective(self, callee: object, call: Call) -> object:
        if isinstance(callee, Method) and callee.receiver is self._trial:
            self.findings.reports |= callee.name == "report"
            self.findings.asks_to_prune |= callee.name == "should_prune"
            return self._suggest(callee.name, call) if callee.name in suggestions.METHODS else UNKNOWN
        if isinstance(callee, Method) and callee.name in suggestions.METHODS:
            self._note(call, f"It is not clear that this {callee.name} is the trial's, {LEFT_OUT}")
            return UNKNOWN
        if any(part is self._trial for part in parts_of(call.values)):
            name = callee.name if isinstance(callee, External) else ""
            if name.endswith(".TorchDistributedTrial"):
                return self._trial
            self._hand_over_trial(name, callee, call)
        for callback in self.callbacks_in(call):
            function = callback.function if isinstance(callback, Partial) else callback
            if isinstance(function, Function) and function.node not in self._blind_calls:
                is_method = function.owner is not None
                if not is_method or function.node not in self.entered:
                    self._blind_calls.add(function.node)
                    self.call_blindly(callback, call)
        return NotImplemented

    def _hand_over_trial(self, name: str, callee: object, call: Call) -> None:
        """Take note of a call that gives the trial to code which cannot be read."""
        if "Pruning" in name:
            self.findings.reports = True
            self.findings.asks_to_prune = True
        elif not name.startswith(HARMLESS_RECEIVERS):
            self.memory.require_decided(callee)
            self.findings.asks_to_prune = True
            receiver = ast.unparse(call.node.func) if isinstance(call.node, ast.Call) else "a function"
            self._note(call, f"The trial is given to {receiver}, which was not read. Add any axes that it suggests.")

    # Suggestions

    def _suggest(self, method: str, call: Call) -> object:
        """Take note of a suggestion, and return its value as far as the decisions give it."""
        memory = self.memory
        name = call.get("name", 0)
        is_settled = isinstance(name, str) and name in self._given and name not in self._doubtful_names
        if is_settled:  # as in Optuna, the first call for a name holds
            return self._given[str(name)]
        for doubt in memory.doubts:
            if 0 < len(doubt.deciders) <= self._max_deciders:
                raise NeedsDecision(min(doubt.deciders))
        if not isinstance(name, str):
            memory.require_decided(name)
            self._note(call, f"The name in this {method} cannot be worked out, {LEFT_OUT}")
            return UNKNOWN
        try:
            suggestion = suggestions.read_suggestion(method, call, self.operations)
        except Unreadable as unreadable:
            memory.require_decided(unreadable.cause)
            self._note(call, f"The values of {name} cannot be worked out from the source, {LEFT_OUT}")
            return UNKNOWN
        if name in self._given:
            self._check_repeat(name, suggestion, call)
        else:
            self._add(name, suggestion, call)
        return self._given[name]

    def _add(self, name: str, suggestion: Suggestion, call: Call) -> None:
        suggestion = self._grid_values(name) or suggestion
        self.findings.suggestions[name] = suggestion
        self.value_counts[name] = len(suggestion.values)
        if name in self._decisions or len(suggestion.values) == 1:
            self._given[name] = suggestion.values[self._decisions.get(name, 0)]
        elif suggestion.values:
            self._given[name] = self.memory.unknown(suggestion.values, Unknown(frozenset([name])))
        else:
            self._given[name] = UNKNOWN
        if any(doubt.is_condition for doubt in self.memory.doubts):
            self._doubtful_names.add(name)
            self._note(call, f"It cannot be worked out when {name} is asked for, so every trial gets a value for it.")

    def _check_repeat(self, name: str, suggestion: Suggestion, call: Call) -> None:
        """Leave a name out if two branches give it different values, and it is not known which one runs."""
        if self.findings.suggestions.get(name, suggestion) != (self._grid_values(name) or suggestion):
            del self.findings.suggestions[name]
            self._given[name] = UNKNOWN
            self.findings.notes = [note for note in self.findings.notes if f"when {name} is" not in note.message]
            self._note(call, f"The values of {name} depend on a condition that cannot be worked out, {LEFT_OUT}")

    def _grid_values(self, name: str) -> Suggestion | None:
        """Return the values that the study's GridSampler has for a name, which hold in place of the call's own."""
        studies = self.findings.studies
        sampler = studies[0].call.get("sampler") if studies else None
        if isinstance(sampler, Built) and sampler.short_name == "GridSampler":
            try:
                values = self.operations.subscript(sampler.call.get("search_space", 0), name)
                return suggestions.choice_of(values, self.operations)
            except Unreadable:
                self._note(
                    sampler.call, f"The grid's values for {name} cannot be worked out, so its range is searched."
                )
        return None

    def _note(self, call: Call, message: str) -> None:
        self.findings.notes.append(Problem(place=call.place, message=message))


def makes_study(node: ast.AST) -> bool:
    """Tell whether a piece of source names `create_study`."""
    return "create_study" in _names_in(node)


@functools.lru_cache(maxsize=256)
def _names_in(node: ast.AST) -> frozenset[str]:
    """Return the variables and attributes that a piece of source uses, with its own name if it is a function."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    names |= {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    return frozenset(names | {node.name} if isinstance(node, ast.FunctionDef) else names)
