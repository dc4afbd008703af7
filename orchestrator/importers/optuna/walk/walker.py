"""Follows calls, attributes and imports through the user's own functions, classes and modules."""

import ast
import contextlib
import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.importers.optuna.walk.memory import parts_of
from orchestrator.importers.optuna.walk.modules import Sources, default_arguments, find_module
from orchestrator.importers.optuna.walk.statements import StatementWalker
from orchestrator.importers.optuna.walk.values import (
    NO_DECIDERS,
    SCALAR_TYPES,
    UNKNOWN,
    Built,
    Call,
    Class,
    External,
    Function,
    Instance,
    Method,
    Partial,
    Raises,
    Scope,
    Super,
    TrialValue,
    Unknown,
)

MAX_CALL_DEPTH = 12
EXITS = ("sys.exit", "builtins.exit", "builtins.quit")
PROGRESS_BARS = ("tqdm", "track")  # they give the items of their first argument
NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


class Walker(StatementWalker):
    """Follows one program. A subclass says what the calls that leave the user's code mean.

    Attributes:
        entered: The definitions of the functions that have been called.
    """

    def __init__(self, sources: Sources) -> None:
        super().__init__()
        self.sources = sources
        self.entered: set[ast.AST] = set()
        self._modules: dict[Path, Scope] = {}
        self._depth = 0

    @abstractmethod
    def call_outside(self, callee: object, call: Call) -> object:
        """Take note of a call that cannot be followed. Return its result, or NotImplemented for the usual one."""

    # Modules

    def new_module(self, file: Path, name: str) -> Scope:
        """Return the empty scope of a module, which later imports of its file get too."""
        scope = Scope(file=file, variables={"__name__": name})
        self._modules[file.resolve()] = scope
        return scope

    def _module(self, name: str, folders: Sequence[Path]) -> Scope | External:
        file = find_module(name, folders)
        if file is None:
            return External(name)
        if file.resolve() not in self._modules:
            with contextlib.suppress(Raises):
                self.run(self.sources.tree(file).body, self.new_module(file, name))
        return self._modules[file.resolve()]

    def import_names(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        folders = self.sources.import_path
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self.bind(alias.asname or name, self._module(name, folders), scope)
            return
        if node.level:
            folders = [scope.file.parent.joinpath(*[".."] * (node.level - 1))]
        module = self._module(node.module or "__init__", folders)
        place = Call(arguments=[], keywords={}, node=node, file=scope.file)
        for alias in node.names:
            if alias.name != "*":
                self.bind(alias.asname or alias.name, self.attribute(module, alias.name, place), scope)
            elif isinstance(module, Scope):
                for key, value in list(module.variables.items()):
                    if not str(key).startswith("_"):
                        self.bind(str(key), value, scope)

    # Attributes

    def attribute(self, owner: object, name: str, call: Call) -> object:
        match owner:
            case External():  # it may be a folder of the user's that has no __init__.py
                return self._module(f"{owner.name}.{name}", self.sources.import_path)
            case Scope():
                if name in owner.variables:
                    return owner.variables[name]
                is_submodule = owner.file.name == "__init__.py" and find_module(name, [owner.file.parent])
                return self._module(name, [owner.file.parent]) if is_submodule else UNKNOWN
            case Instance():
                if name in owner.attributes:
                    return owner.attributes[name]
                return self._member(owner, owner.kind.lineage if owner.kind else [], name, call)
            case Class():
                return self._member(owner, owner.lineage, name, call)
            case Super():
                return self._member(owner.instance, owner.after.lineage[1:], name, call)
            case Built() | TrialValue() | list() | tuple() | dict():
                return Method(receiver=owner, name=name)
            case Unknown() if not owner.deciders:
                return Method(receiver=owner, name=name)
        return Method(receiver=owner, name=name) if isinstance(owner, SCALAR_TYPES) else self.memory.unknown(owner)

    def _member(self, owner: Instance | Class, classes: Sequence[Class], name: str, call: Call) -> object:
        """Return what the first of the classes that has this name gives for it, bound as Python would bind it."""
        member = next((kind.members[name] for kind in classes if name in kind.members), UNKNOWN)
        if not isinstance(member, Function) or "staticmethod" in member.decorators:
            return member
        if "classmethod" in member.decorators:
            return Partial(function=member, arguments=[owner.kind if isinstance(owner, Instance) else owner])
        if isinstance(owner, Class):
            return member
        if member.decorators & {"property", "cached_property"}:
            return self.call(member, call.with_arguments(owner))
        return Partial(function=member, arguments=[owner])

    def parent_of_method(self, scope: Scope) -> object:
        instance = next(iter(scope.variables.values()), None)
        if scope.function and scope.function.owner and isinstance(instance, Instance):
            return Super(instance=instance, after=scope.function.owner)
        return UNKNOWN

    # Calls

    def call(self, callee: object, call: Call) -> object:
        match callee:
            case Function():
                return self._call_function(callee, call)
            case Partial():
                arguments = [*callee.arguments, *call.arguments]
                keywords = callee.keywords | call.keywords
                return self.call(callee.function, replace(call, arguments=arguments, keywords=keywords))
            case Class():
                return self._instantiate(callee, call)
            case Instance():
                return self.call(self.attribute(callee, "__call__", call), call)
            case Method() if isinstance(callee.receiver, (*SCALAR_TYPES, list, tuple, dict)):
                return self.operations.method(callee.receiver, callee.name, call)
            case External():
                result = self._call_standard_library(callee.name, call)
                if result is not NotImplemented:
                    return result
            case Unknown() if callee.may_be_code:
                self.memory.require_decided(callee)
        result = self.call_outside(callee, call)
        return self._call_library(callee, call) if result is NotImplemented else result

    def _call_function(self, function: Function, call: Call) -> object:
        if self._depth >= MAX_CALL_DEPTH:
            return UNKNOWN
        node = function.node
        self.entered.add(node)
        scope = Scope(file=function.scope.file, parent=function.scope, function=function)
        scope.variables.update(_parameters(function, call).items())
        self._depth += 1
        try:
            if isinstance(node, ast.Lambda):
                return self.evaluate(node.body, scope)
            ending = self.run(node.body, scope)
        finally:
            self._depth -= 1
        if _is_generator(node):
            return UNKNOWN
        results = ending.returned if ending.is_certain else (*ending.returned, None)
        return functools.reduce(lambda first, second: self.memory.either(first, second, ending.deciders), results)

    def _instantiate(self, kind: Class, call: Call) -> Instance:
        """Make an object. A class without `__init__` is taken to be a record, such as a dataclass."""
        instance = Instance(kind=kind)
        if any("__init__" in ancestor.members for ancestor in kind.lineage):
            self.call(self.attribute(instance, "__init__", call), call)
            return instance
        fields = [
            statement.target.id
            for ancestor in reversed(kind.lineage)
            for statement in ancestor.node.body
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
        ]
        if call.hidden:
            instance.attributes.update(dict.fromkeys(fields, call.hidden).items())
        instance.attributes.update(zip(fields, call.arguments, strict=False))
        instance.attributes.update(call.keywords.items())
        self.call(self.attribute(instance, "__post_init__", call), call.with_arguments())
        return instance

    def _call_standard_library(self, name: str, call: Call) -> object:
        """Return the result of a function whose meaning is known, or else NotImplemented."""
        first = call.get("", 0)
        second = call.get("", 1)
        if name in EXITS:
            raise Raises
        if name == "functools.partial":
            return Partial(function=first, arguments=call.arguments[1:], keywords=call.keywords)
        if name in NAMESPACES:
            return Instance(kind=None, attributes=dict(call.keywords.items()))
        if name == "builtins.vars" and isinstance(first, Instance):
            return first.attributes
        if name == "builtins.getattr":
            is_named = isinstance(second, str)
            return self.attribute(first, str(second), call) if is_named else self.memory.unknown(first, second)
        if name == "builtins.setattr" and isinstance(second, str):
            self.set_attribute(first, second, call.get("", 2))
            return None
        if name.rpartition(".")[2] in PROGRESS_BARS and self.memory.is_whole(first):
            return first
        return self.operations.function(name, call)

    def _call_library(self, callee: object, call: Call) -> object:
        """Return what stands for the result of a call that cannot be followed."""
        if isinstance(callee, External):
            return Built(name=callee.name, call=call)
        if isinstance(callee, Unknown) and callee.deciders:  # such as a method of a text that a decider gives
            return self.memory.unknown(callee, call.values)
        if not isinstance(callee, Method) or not isinstance(callee.receiver, Built):
            return UNKNOWN
        receiver = callee.receiver
        receiver.method_calls.append((callee.name, call))
        if receiver.short_name != "ArgumentParser":
            return UNKNOWN
        if callee.name.endswith("_group"):
            return receiver
        if call.values:  # it does not parse the program's own command line
            return UNKNOWN
        namespace = default_arguments(receiver)
        return {"parse_args": namespace, "parse_known_args": (namespace, [])}.get(callee.name, UNKNOWN)

    def callbacks_in(self, call: Call) -> list[Function | Partial]:
        """Return the user's functions that a library is given in a call, with the methods of the user's objects."""
        callbacks: list[Function | Partial] = []
        for part in parts_of(call.values):
            if isinstance(part, Function | Partial):
                callbacks.append(part)
            elif isinstance(part, Instance) and part.kind:
                members = [member for kind in part.kind.lineage for member in kind.members.values()]
                methods = [member for member in members if isinstance(member, Function) and not member.decorators]
                callbacks += [Partial(function=method, arguments=[part]) for method in methods]
        return callbacks

    def call_blindly(self, function: object, place: Call) -> None:
        """Follow a function that may be called by code that cannot be followed, with unknown arguments."""
        with self.memory.perhaps(NO_DECIDERS):
            self.call(function, place.with_arguments())


def _parameters(function: Function, call: Call) -> dict[str, object]:
    """Return the value of each of a function's parameters in a call. One that the call lacks is unknown."""
    signature = function.node.args
    positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
    names = [*positional, *(parameter.arg for parameter in signature.kwonlyargs)]
    given = dict(zip(positional, call.arguments, strict=False)) | call.keywords
    values = {name: given.get(name, call.hidden or function.defaults.get(name, UNKNOWN)) for name in names}
    if signature.vararg:
        values[signature.vararg.arg] = call.hidden or tuple(call.arguments[len(positional) :])
    if signature.kwarg:
        values[signature.kwarg.arg] = call.hidden or {name: given[name] for name in given if name not in names}
    return values


@functools.lru_cache(maxsize=1024)
def _is_generator(node: ast.FunctionDef) -> bool:
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
