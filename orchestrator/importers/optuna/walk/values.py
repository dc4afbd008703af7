"""Defines the values that a walk computes with, beside Python's own numbers, texts and containers.

A "decider" is a suggestion with few values, on which other suggestions may depend. A walk is given values for some
deciders, and asks for another's with `NeedsDecision` when it cannot go on without it.
"""

import ast
from dataclasses import dataclass, field
from pathlib import Path

Deciders = frozenset[str]
Namespace = dict[object, object]  # the variables of a scope, the attributes of an object, or a dict's items
NO_DECIDERS: Deciders = frozenset()


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be worked out."""

    deciders: Deciders = NO_DECIDERS  # with their values it may be
    may_be_code: bool = False  # it may be or hold the trial, or a function or an object of the user's


UNKNOWN = Unknown()


@dataclass(frozen=True)
class External:
    """Something that a library or Python itself defines, by its dotted name."""

    name: str


@dataclass(eq=False)
class Call:
    """The arguments of one call, and the place at which it is written."""

    arguments: list[object]
    keywords: dict[str, object]
    node: ast.AST
    file: Path
    hidden: Unknown | None = None  # set if `*` or `**` gives further arguments that are not known

    @property
    def values(self) -> list[object]:
        """The positional arguments and the keyword arguments together."""
        return [*self.arguments, *self.keywords.values()]

    @property
    def place(self) -> str:
        """The file and the line, as a message names them."""
        return f"{self.file}:{getattr(self.node, 'lineno', 1)}"

    def get(self, keyword: str, position: int | None = None, default: object = None) -> object:
        """Return the argument that is given by this keyword or at this position."""
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword, self.hidden or default)

    def with_arguments(self, *arguments: object) -> "Call":
        """Return a call at the same place that has only these arguments."""
        return Call(arguments=list(arguments), keywords={}, node=self.node, file=self.file)


@dataclass(eq=False)
class Built:
    """What a call to a library has returned. It is unknown, apart from how it was made and which methods were used."""

    name: str
    call: Call
    method_calls: list[tuple[str, Call]] = field(default_factory=list)

    @property
    def short_name(self) -> str:
        """The name of the class or the function that was called, without its module."""
        return self.name.rpartition(".")[2]

    def calls_to(self, method: str) -> list[Call]:
        """Return the calls that one of its methods has had."""
        return [call for name, call in self.method_calls if name == method]


@dataclass(eq=False)
class Scope:
    """The variables of a module, a class body or one call of a function."""

    file: Path
    parent: "Scope | None" = None
    variables: Namespace = field(default_factory=dict)
    outer_names: dict[str, "Scope"] = field(default_factory=dict)  # where `global` and `nonlocal` names are stored
    function: "Function | None" = None

    @property
    def module(self) -> "Scope":
        """The outermost scope."""
        return self.parent.module if self.parent else self

    def owner_of(self, name: str) -> "Scope | None":
        """Return the nearest scope that has this variable."""
        if name in self.variables:
            return self
        return self.parent.owner_of(name) if self.parent else None


@dataclass(eq=False)
class Function:
    """A function or a lambda of the user's."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, object]
    decorators: frozenset[str] = frozenset()  # the names of those that come from libraries, such as `staticmethod`
    owner: "Class | None" = None  # the class whose method it is


@dataclass(eq=False)
class Partial:
    """A callable with some of its arguments: a `functools.partial`, or a method of one of the user's objects."""

    function: object
    arguments: list[object]
    keywords: dict[str, object] = field(default_factory=dict)


@dataclass(eq=False)
class Class:
    """A class of the user's."""

    node: ast.ClassDef
    bases: list[object]
    members: Namespace

    @property
    def lineage(self) -> list["Class"]:
        """This class and those of the user's that it inherits from, in the order in which they are searched."""
        return [self, *(ancestor for base in self.bases if isinstance(base, Class) for ancestor in base.lineage)]


@dataclass(eq=False)
class Instance:
    """An object of one of the user's classes, or a namespace of parsed arguments if it has no class."""

    kind: Class | None
    attributes: Namespace = field(default_factory=dict)


@dataclass(eq=False)
class Super:
    """What `super()` gives in a method of the class `after`."""

    instance: Instance
    after: Class


@dataclass(eq=False)
class Method:
    """A method of a container, a text, a library's object or the trial."""

    receiver: object
    name: str


class TrialValue:
    """The Optuna trial that the objective is given."""


CODE_TYPES = (Function, Partial, Class, Instance, Scope, TrialValue)
SCALAR_TYPES = (type(None), bool, int, float, str, range, slice, frozenset)


class NeedsDecision(Exception):
    """The walk must be made again for each value of this decider."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Raises(Exception):
    """The program raises an exception or exits here."""


class TooLong(Exception):
    """The program takes too many steps to follow."""
