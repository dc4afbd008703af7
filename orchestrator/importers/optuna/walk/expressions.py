"""Works out the values of expressions, and assigns them."""

import ast
import builtins
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from orchestrator.importers.optuna.walk.memory import Memory
from orchestrator.importers.optuna.walk.operations import Operations
from orchestrator.importers.optuna.walk.values import (
    SCALAR_TYPES,
    UNKNOWN,
    Call,
    Class,
    External,
    Function,
    Instance,
    Namespace,
    Scope,
    TooLong,
    Unknown,
)

MAX_STEPS = 300_000  # expressions in one walk
MAX_UNROLLED = 300  # rounds of a loop that are followed one by one, times those of the loops around it
CONVERSIONS = {ord("s"): "{!s", ord("r"): "{!r", ord("a"): "{!a"}
CONSTANTS = {"math.pi": math.pi, "math.e": math.e, "math.inf": math.inf}


class ExpressionWalker(ABC):
    """Evaluates expressions.

    Attributes:
        steps: How many expressions have been evaluated.
    """

    def __init__(self) -> None:
        self.memory = Memory()
        self.operations = Operations(self.memory)
        self.steps = 0
        self.rounds = 1  # of all the loops that the walk is in, multiplied

    @abstractmethod
    def call(self, callee: object, call: Call) -> object:
        """Return what a call gives."""

    @abstractmethod
    def attribute(self, owner: object, name: str, call: Call) -> object:
        """Return an attribute's value. `call` gives the place at which it is read."""

    def evaluate(self, node: ast.expr | None, scope: Scope) -> object:
        """Return the value of an expression, which is None where the source has none."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise TooLong
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value if isinstance(node.value, SCALAR_TYPES) else UNKNOWN
            case ast.Name():
                return self._variable(node.id, scope)
            case ast.Attribute():
                place = Call(arguments=[], keywords={}, node=node, file=scope.file)
                value = self.attribute(self.evaluate(node.value, scope), node.attr, place)
                return CONSTANTS.get(value.name, value) if isinstance(value, External) else value
            case ast.Call():
                return self._call_expression(node, scope)
            case ast.Subscript():
                return self.operations.subscript(self.evaluate(node.value, scope), self.evaluate(node.slice, scope))
            case ast.Lambda():
                return self.function(node, scope)
            case ast.NamedExpr():
                value = self.evaluate(node.value, scope)
                self.assign(node.target, value, scope)
                return value
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.BoolOp() | ast.IfExp():
                return self._operation(node, scope)
        return self._collection(node, scope)

    def _variable(self, name: str, scope: Scope) -> object:
        owner = scope.owner_of(name)
        if owner:
            return owner.variables[name]
        return External(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN

    def _operation(self, node: ast.BinOp | ast.UnaryOp | ast.Compare | ast.BoolOp | ast.IfExp, scope: Scope) -> object:
        operations = self.operations
        match node:
            case ast.BinOp():
                return operations.apply(node.op, self.evaluate(node.left, scope), self.evaluate(node.right, scope))
            case ast.UnaryOp():
                operand = self.evaluate(node.operand, scope)
                truth = operations.truth(operand)
                if isinstance(node.op, ast.Not) and truth is not None:
                    return not truth
                return operations.apply(node.op, operand)
            case ast.Compare():
                operands = [self.evaluate(operand, scope) for operand in (node.left, *node.comparators)]
                results = [operations.apply(*parts) for parts in zip(node.ops, operands, operands[1:], strict=False)]
                return all(results) if self.memory.is_known(results) else Unknown(self.memory.unknown(results).deciders)
            case ast.BoolOp():
                return self._short_circuit(node.values, scope, stops_at=isinstance(node.op, ast.Or))
        test = self.evaluate(node.test, scope)
        return self._choose(test, lambda: self.evaluate(node.body, scope), lambda: self.evaluate(node.orelse, scope))

    def _short_circuit(self, operands: Sequence[ast.expr], scope: Scope, stops_at: bool) -> object:
        """Return the value of an `or`, which stops at a true operand, or of an `and`."""
        first = self.evaluate(operands[0], scope)
        if len(operands) == 1:
            return first
        branches = [lambda: first, lambda: self._short_circuit(operands[1:], scope, stops_at)]
        return self._choose(first, *(branches if stops_at else reversed(branches)))

    def _choose(self, test: object, if_true: Callable[[], object], if_false: Callable[[], object]) -> object:
        truth = self.operations.truth(test)
        if truth is not None:
            return if_true() if truth else if_false()
        deciders = self.memory.unknown(test).deciders
        results = self.memory.both(deciders, if_true, if_false)
        return self.memory.either(results[0], results[-1], deciders)

    def _collection(self, node: ast.expr, scope: Scope) -> object:
        """Return the value of an expression that is put together from parts, such as a list or an f-string."""
        match node:
            case ast.List() | ast.Tuple() | ast.Set():
                items, hidden = self._spread(node.elts, scope)
                if hidden:
                    return self.memory.unknown(items, hidden)
                return items if isinstance(node, ast.List) else tuple(items)
            case ast.Dict():
                return self._dict(node, scope)
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.JoinedStr():
                parts = [self.evaluate(part, scope) for part in node.values]
                return "".join(map(str, parts)) if self.memory.is_known(parts) else self.memory.unknown(parts)
            case ast.FormattedValue():
                template = CONVERSIONS.get(node.conversion, "{") + ":{}}"
                arguments = [self.evaluate(node.value, scope), self.evaluate(node.format_spec, scope) or ""]
                call = Call(arguments=arguments, keywords={}, node=node, file=scope.file)
                return self.operations.method(template, "format", call)
            case ast.Slice():
                bounds = [self.evaluate(bound, scope) for bound in (node.lower, node.upper, node.step)]
                return slice(*bounds) if self.memory.is_known(bounds) else self.memory.unknown(bounds)
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        return self.memory.unknown([self.evaluate(child, scope) for child in children])

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> tuple[list[object], Unknown | None]:
        """Return the items of a display or a call up to the first unknown `*`, and a value that stands for the rest."""
        items: list[object] = []
        hidden: list[object] = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node, scope)
            spread = self.operations.items(value) if isinstance(node, ast.Starred) else [value]
            if spread is None or hidden:
                hidden.append(value)
            else:
                items += spread
        return items, self.memory.unknown(hidden) if hidden else None

    def _dict(self, node: ast.Dict, scope: Scope) -> Namespace:
        result: Namespace = {}
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key = self.evaluate(key_node, scope)
            value = self.evaluate(value_node, scope)
            if key_node is None and isinstance(value, dict) and self.memory.is_whole(value):
                result.update(value)
            elif key_node is not None and isinstance(key, str | int | float | None):
                result[key] = value
            else:
                self.operations.set_item(result, self.memory.unknown(key), value)
        return result

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, scope: Scope) -> object:
        inner = Scope(file=scope.file, parent=scope)
        items: list[object] = []
        doubts: list[object] = []  # what keeps the items from being known

        def visit(clauses: Sequence[ast.comprehension | ast.expr]) -> None:
            if not clauses:
                parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
                values = tuple(self.evaluate(part, inner) for part in parts)
                items.append(values if len(values) > 1 else values[0])
                return
            clause = clauses[0]
            if isinstance(clause, ast.expr):
                test = self.evaluate(clause, inner)
                if self.operations.truth(test) is None:
                    doubts.append(test)
                self._choose(test, lambda: visit(clauses[1:]), lambda: None)
                return
            iterable = self.evaluate(clause.iter, inner)
            with self.looping(iterable) as rounds:
                for item in rounds:
                    self.assign(clause.target, item, inner)
                    visit(clauses[1:])
            if not self.can_unroll(iterable):
                doubts.append(iterable)

        all_clauses: list[ast.comprehension | ast.expr] = []
        for generator in node.generators:
            all_clauses.append(generator)
            all_clauses += generator.ifs
        visit(all_clauses)
        if doubts:
            return self.memory.unknown(items, doubts)
        if isinstance(node, ast.DictComp):
            return self.operations.function("builtins.dict", Call([items], keywords={}, node=node, file=scope.file))
        return items

    def can_unroll(self, iterable: object) -> bool:
        """Tell whether the items of a loop are known, and few enough to follow one by one."""
        items = self.operations.items(iterable)
        return items is not None and len(items) * self.rounds <= MAX_UNROLLED

    @contextlib.contextmanager
    def looping(self, iterable: object) -> Iterator[Iterator[object]]:
        """Give the items of a loop. If they are unknown or too many, two unknown ones stand for all.

        In the second of those rounds, whatever the first has changed is unknown, as a counter is.
        """
        with contextlib.ExitStack() as stack:
            if not self.can_unroll(iterable):
                yield self._unknown_rounds(self.memory.unknown(iterable), stack)
                return
            items = self.operations.items(iterable) or []
            stack.callback(setattr, self, "rounds", self.rounds)
            self.rounds *= max(len(items), 1)
            yield iter(items)

    def _unknown_rounds(self, item: Unknown, stack: contextlib.ExitStack) -> Iterator[object]:
        for _ in range(2):
            stack.enter_context(self.memory.perhaps(item.deciders))
            yield item
            stack.close()

    def _call_expression(self, node: ast.Call, scope: Scope) -> object:
        callee = self.evaluate(node.func, scope)
        arguments, hidden = self._spread(node.args, scope)
        keywords: dict[str, object] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, dict) and self.memory.is_whole(value):
                keywords.update({str(name): item for name, item in value.items()})
            else:
                hidden = self.memory.unknown(hidden, value)
        if callee == External("builtins.super"):
            return self.parent_of_method(scope)
        return self.call(
            callee, Call(arguments=arguments, keywords=keywords, node=node, file=scope.file, hidden=hidden)
        )

    @abstractmethod
    def parent_of_method(self, scope: Scope) -> object:
        """Return what `super()` gives in this scope."""

    def function(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Function:
        """Return the function that a definition or a lambda makes, with its defaults."""
        signature = node.args
        positional = [*signature.posonlyargs, *signature.args]
        pairs = [
            *zip(reversed(positional), reversed(signature.defaults), strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default, scope) for parameter, default in pairs if default}
        return Function(node=node, scope=scope, defaults=defaults)

    def bind(self, name: str, value: object, scope: Scope) -> None:
        """Set a variable."""
        self.memory.store(scope.outer_names.get(name, scope).variables, name, value)

    def assign(self, target: ast.expr, value: object, scope: Scope) -> None:
        """Carry out `target = value`."""
        match target:
            case ast.Name():
                self.bind(target.id, value, scope)
            case ast.Starred():
                self.assign(target.value, value, scope)
            case ast.Tuple() | ast.List():
                items = self.operations.items(value)
                has_star = any(isinstance(part, ast.Starred) for part in target.elts)
                if items is None or has_star or len(items) != len(target.elts):
                    items = [self.memory.unknown(value)] * len(target.elts)
                for part, item in zip(target.elts, items, strict=True):
                    self.assign(part, item, scope)
            case ast.Subscript():
                self.operations.set_item(self.evaluate(target.value, scope), self.evaluate(target.slice, scope), value)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value, scope), target.attr, value)

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of one of the user's objects, classes or modules. Those of a library's are not followed."""
        if isinstance(owner, Instance):
            self.memory.store(owner.attributes, name, value)
        elif isinstance(owner, Class):
            self.memory.store(owner.members, name, value)
        elif isinstance(owner, Scope):
            self.memory.store(owner.variables, name, value)
