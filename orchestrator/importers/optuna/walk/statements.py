"""Follows statements: assignments, branches, loops and definitions."""

import ast
import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.importers.optuna.walk.expressions import MAX_UNROLLED, ExpressionWalker
from orchestrator.importers.optuna.walk.values import (
    NO_DECIDERS,
    UNKNOWN,
    Call,
    Class,
    Deciders,
    External,
    Function,
    Partial,
    Raises,
    Scope,
    Unknown,
)


@dataclass(frozen=True)
class Exit:
    """How a piece of code may be left before its end."""

    kinds: frozenset[type[ast.stmt]] = frozenset()  # of `return`, `break` and `continue`
    returned: tuple[object, ...] = ()  # the values that it may return
    is_certain: bool = False  # it never runs to its end
    deciders: Deciders = NO_DECIDERS  # they may say whether and how it is left

    def then(self, later: "Exit") -> "Exit":
        """Return the exit of this code together with the code that follows it."""
        return Exit(
            kinds=self.kinds | later.kinds,
            returned=self.returned + later.returned,
            is_certain=later.is_certain,
            deciders=self.deciders | later.deciders,
        )


NO_EXIT = Exit()


class StatementWalker(ExpressionWalker):
    """Follows statements. Where a condition is unknown it takes both branches."""

    @abstractmethod
    def import_names(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        """Bind the names that an import statement gives."""

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> Exit:
        """Follow a block. What comes after a statement that may leave it is doubtful."""
        total = NO_EXIT
        with contextlib.ExitStack() as stack:
            for statement in statements:
                latest = self._statement(statement, scope)
                total = total.then(latest)
                if latest.is_certain:
                    break
                if latest.kinds:
                    stack.enter_context(self.memory.perhaps(latest.deciders))
        return total

    def _statement(self, node: ast.stmt, scope: Scope) -> Exit:
        match node:
            case ast.Return():
                return Exit(
                    kinds=frozenset([ast.Return]), returned=(self.evaluate(node.value, scope),), is_certain=True
                )
            case ast.Break() | ast.Continue():
                return Exit(kinds=frozenset([type(node)]), is_certain=True)
            case ast.Raise():
                raise Raises
            case ast.If():
                test = self.evaluate(node.test, scope)
                return self._branch(test, lambda: self.run(node.body, scope), lambda: self.run(node.orelse, scope))
            case ast.For():
                return self._for(node, scope)
            case ast.While():
                return self._while(node, scope)
            case ast.Match():
                return self._match(self.evaluate(node.subject, scope), node.cases, scope)
            case ast.Try():
                return self._try(node, scope)
            case ast.With():
                for item in node.items:
                    self.evaluate(item.context_expr, scope)
                    if item.optional_vars:
                        self.assign(item.optional_vars, UNKNOWN, scope)
                return self.run(node.body, scope)
        self._simple_statement(node, scope)
        return NO_EXIT

    def _simple_statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Expr():
                self.evaluate(node.value, scope)
            case ast.Assign():
                value = self.evaluate(node.value, scope)
                for target in node.targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.evaluate(node.value, scope), scope)
            case ast.AugAssign():
                value = self.operations.apply(
                    node.op, self.evaluate(node.target, scope), self.evaluate(node.value, scope)
                )
                self.assign(node.target, value, scope)
            case ast.Delete():
                for target in node.targets:
                    if isinstance(target, ast.Subscript):
                        self.operations.set_item(self.evaluate(target.value, scope), UNKNOWN, UNKNOWN)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node, scope)
            case ast.Global():
                scope.outer_names.update(dict.fromkeys(node.names, scope.module))
            case ast.Nonlocal():
                scope.outer_names.update({name: scope.owner_of(name) or scope for name in node.names})
            case ast.FunctionDef():
                self.bind(node.name, self._decorated_function(node, scope), scope)
            case ast.ClassDef():
                self.bind(node.name, self._class(node, scope), scope)

    def _branch(self, test: object, if_true: Callable[[], Exit], if_false: Callable[[], Exit]) -> Exit:
        truth = self.operations.truth(test)
        if truth is not None:
            return if_true() if truth else if_false()
        deciders = self.memory.unknown(test).deciders
        exits = self.memory.both(deciders, if_true, if_false)
        joined = exits[0].then(exits[-1])
        if not joined.kinds:
            return NO_EXIT
        is_certain = all(branch.is_certain for branch in exits)
        return replace(joined, is_certain=is_certain, deciders=joined.deciders | deciders)

    def _match(self, subject: object, cases: Sequence[ast.match_case], scope: Scope) -> Exit:
        if not cases:
            return NO_EXIT
        case = cases[0]
        test = self._matches(subject, case.pattern, scope)
        if case.guard and test is not False:
            guard = self.evaluate(case.guard, scope)
            test = guard if test is True else self.memory.unknown(test, guard)
        return self._branch(test, lambda: self.run(case.body, scope), lambda: self._match(subject, cases[1:], scope))

    def _matches(self, subject: object, pattern: ast.pattern, scope: Scope) -> object:
        """Return whether a pattern matches, which is known only for values, alternatives and a catch-all."""
        match pattern:
            case ast.MatchValue():
                return self.operations.apply(ast.Eq(), subject, self.evaluate(pattern.value, scope))
            case ast.MatchSingleton():
                return self.operations.apply(ast.Is(), subject, pattern.value)
            case ast.MatchOr():
                results = [self._matches(subject, option, scope) for option in pattern.patterns]
                return any(results) if self.memory.is_known(results) else self.memory.unknown(results)
            case ast.MatchAs(pattern=None):
                self.bind(pattern.name or "_", subject, scope)
                return True
        return self.memory.unknown(subject)

    def _for(self, node: ast.For, scope: Scope) -> Exit:
        iterable = self.evaluate(node.iter, scope)
        total = NO_EXIT
        with self.looping(iterable) as items:
            total = self._loop(node, scope, items, is_exact=self.can_unroll(iterable))
        if total.kinds:
            total = replace(total, deciders=total.deciders | self.memory.unknown(iterable).deciders)
        return total

    def _while(self, node: ast.While, scope: Scope) -> Exit:
        """Follow the rounds for as long as the condition is known to hold, and then unknown ones if it may."""
        total = NO_EXIT
        test = self.evaluate(node.test, scope)
        for _ in range(MAX_UNROLLED // self.rounds):
            if not self.operations.truth(test):
                break
            latest = self.run(node.body, scope)
            if latest.kinds - {ast.Continue}:
                total = _after_loop(latest)
                if latest.is_certain and ast.Continue not in latest.kinds:
                    return total
                test = Unknown(latest.deciders)
                break
            test = self.evaluate(node.test, scope)
        if self.operations.truth(test) is False:
            return self.run(node.orelse, scope)
        with self.looping(self.memory.unknown(test)) as items:
            total = total.then(self._loop(node, scope, items, is_exact=False))
        return total

    def _loop(self, node: ast.For | ast.While, scope: Scope, items: Iterator[object], is_exact: bool) -> Exit:
        """Follow a loop's rounds and its `else`. Unless `is_exact`, each round stands for any number of them."""
        total = NO_EXIT
        with contextlib.ExitStack() as stack:
            for item in items:
                if isinstance(node, ast.For):
                    self.assign(node.target, item, scope)
                latest = self.run(node.body, scope)
                if not latest.kinds - {ast.Continue}:
                    continue
                ends_loop = is_exact and latest.is_certain and ast.Continue not in latest.kinds
                if ends_loop:
                    return _after_loop(total.then(latest))
                total = replace(total.then(latest), is_certain=False)
                if is_exact:
                    stack.enter_context(self.memory.perhaps(latest.deciders))
            with self.memory.perhaps(total.deciders) if total.kinds else contextlib.nullcontext():
                closing = self.run(node.orelse, scope)
                return _after_loop(total).then(replace(closing, is_certain=closing.is_certain and not total.kinds))
        return _after_loop(total)

    def _try(self, node: ast.Try, scope: Scope) -> Exit:
        total = NO_EXIT
        only_imports = all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in node.body)
        try:
            total = self.run([*node.body, *node.orelse], scope)
        except Raises:
            if not node.handlers:
                raise
        for handler in [] if only_imports else node.handlers:
            with self.memory.perhaps(NO_DECIDERS, is_condition=True):
                total = replace(total.then(self.run(handler.body, scope)), is_certain=total.is_certain)
        closing = self.run(node.finalbody, scope)
        return replace(total.then(closing), is_certain=total.is_certain or closing.is_certain)

    def _decorated_function(self, node: ast.FunctionDef, scope: Scope) -> object:
        """Return a function with the user's own decorators applied. A library's is taken to leave it as it is."""
        function = self.function(node, scope)
        result: object = function
        for decorator_node in reversed(node.decorator_list):
            decorator = self.evaluate(decorator_node, scope)
            if isinstance(decorator, Function | Partial):
                result = self.call(decorator, Call(arguments=[result], keywords={}, node=node, file=scope.file))
            elif isinstance(decorator, External):
                function.decorators |= {decorator.name.rpartition(".")[2]}
        return result

    def _class(self, node: ast.ClassDef, scope: Scope) -> Class:
        bases = [self.evaluate(base, scope) for base in node.bases]
        body = Scope(file=scope.file, parent=scope)
        self.run(node.body, body)
        defined = Class(node=node, bases=bases, members=body.variables)
        is_enum = any(isinstance(base, External) and base.name.startswith("enum.") for base in bases)
        for name, member in body.variables.items():
            if isinstance(member, Function) and member.scope is body:
                member.scope = scope  # a method does not see the variables of its class's body
                member.owner = defined
            elif is_enum:
                body.variables[name] = External(f"{node.name}.{name}")
        return defined


def _after_loop(inside: Exit) -> Exit:
    """Return what is left of the exits of a loop's body for the code around the loop, which is only `return`."""
    if ast.Return not in inside.kinds:
        return NO_EXIT
    return replace(inside, kinds=frozenset([ast.Return]), is_certain=inside.is_certain and len(inside.kinds) == 1)
