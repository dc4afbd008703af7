"""Tells from a function's signature and source what it expects to be given."""

import ast
import contextlib
import enum
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType

UserFunction = Callable[..., object]

MAX_HELPER_DEPTH = 4
PARAMS_NAMES = ("params", "config", "cfg", "conf", "hparams", "hyperparameters", "hp", "args", "parameters", "options")
OPTUNA_MEMBERS = ("suggest_", "should_prune", "set_user_attr")  # the beginnings of their names
MAPPING_MEMBERS = frozenset({"[]", "get", "items", "keys", "values", "pop", "copy", "update", "setdefault"})
TRIAL_MEMBERS = frozenset(
    {"report", "heartbeat", "checkpoint", "folder", "cached", "shared", "log", "log_artifact", "warn", "cancel"}
    | {"id", "seed", "fold", "folds", "rank", "world_size", "device"}
)


class Takes(enum.Enum):
    """The arguments with which a function is called."""

    NOTHING = enum.auto()
    PARAMS = enum.auto()
    PARAMS_AND_NONE = enum.auto()  # Tune's older `(config, checkpoint_dir)`
    PARAMS_AND_TRIAL = enum.auto()
    OPTUNA_TRIAL = enum.auto()


def what_it_takes(function: UserFunction, has_study: bool = False) -> Takes:
    """Return how to call a function. A further argument that has a default keeps it, unless it is meant for a Trial.

    `has_study` says that the function's file has an Optuna study, of which it seems to be the objective.
    """
    parameters = _positional_parameters(function)
    if not parameters:
        return Takes.NOTHING
    if accepts(function, argument_count=1) and _is_for_optuna_trial(function, parameters[0], has_study):
        return Takes.OPTUNA_TRIAL
    if not accepts(function, argument_count=2):
        return Takes.PARAMS
    second = parameters[min(1, len(parameters) - 1)]  # `*args` may stand for both
    if second.default is second.empty:
        return Takes.PARAMS_AND_NONE if second.name == "checkpoint_dir" else Takes.PARAMS_AND_TRIAL
    is_for_trial = _is_called_trial(second) or not TRIAL_MEMBERS.isdisjoint(_members_used(function, second.name))
    return Takes.PARAMS_AND_TRIAL if second.default is None and is_for_trial else Takes.PARAMS


def accepts(function: UserFunction, argument_count: int) -> bool:
    """Tell whether the function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * argument_count)
    except (TypeError, ValueError):
        return False
    return True


def _positional_parameters(function: UserFunction) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter for parameter in parameters if parameter.kind <= parameter.VAR_POSITIONAL]


def _is_called_trial(parameter: inspect.Parameter) -> bool:
    return "trial" in parameter.name.lower().split("_")[-1:] or "Trial" in str(parameter.annotation)


def _is_for_optuna_trial(function: UserFunction, first: inspect.Parameter, has_study: bool) -> bool:
    """Tell whether a first parameter is for Optuna's trial, by its use, or else its name or the file's imports."""
    helper_levels = 0 if first.name in PARAMS_NAMES else MAX_HELPER_DEPTH  # a config goes to many, and that takes time
    members = _members_used(function, first.name, helper_levels)
    if any(member.startswith(OPTUNA_MEMBERS) for member in members):
        return True
    if not MAPPING_MEMBERS.isdisjoint(members) or first.name in PARAMS_NAMES:
        return False
    if has_study or _is_called_trial(first):
        return True
    inner = _plain_function(function)
    if inner is None or first.kind is first.VAR_POSITIONAL:
        return False
    suggests = any(name.startswith(OPTUNA_MEMBERS) for name in inner.__code__.co_names)
    imports_only_optuna = "optuna" in inner.__globals__ and inner.__globals__.keys().isdisjoint(("ray", "tune"))
    return suggests or imports_only_optuna


def _plain_function(function: object) -> FunctionType | None:
    """Return the Python function inside a partial, a decorator, a method, a class or a callable object."""
    if isinstance(function, functools.partial):
        return _plain_function(function.func)
    if inspect.ismethod(function):
        return _plain_function(function.__func__)
    if isinstance(function, FunctionType):
        wrapped = getattr(function, "__wrapped__", None)
        return _plain_function(wrapped) if wrapped else function
    kind = function if isinstance(function, type) else type(function)
    method = inspect.getattr_static(kind, "__init__" if kind is function else "__call__", None)
    return _plain_function(method) if isinstance(method, FunctionType) else None


def _members_used(function: object, parameter: str, helper_levels: int = MAX_HELPER_DEPTH) -> set[str]:
    """Return the attributes of a parameter that a function and its helpers use, with `[]` for use as a mapping."""
    inner = _plain_function(function)
    tree = _syntax_tree(inner.__code__) if inner else None
    if inner is None or tree is None:
        return set()

    def is_parameter(node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == parameter

    members: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_parameter(node.value):
            members.add(node.attr)
        elif isinstance(node, ast.Subscript | ast.keyword) and is_parameter(node.value):
            if isinstance(node, ast.Subscript) or node.arg is None:
                members.add("[]")
        elif isinstance(node, ast.Call) and helper_levels:
            positions = [position for position, argument in enumerate(node.args) if is_parameter(argument)]
            names = [keyword.arg for keyword in node.keywords if keyword.arg and is_parameter(keyword.value)]
            helper = _global_named(node.func, inner) if positions or names else None
            if callable(helper):
                names += [item.name for index, item in enumerate(_positional_parameters(helper)) if index in positions]
                members.update(*(_members_used(helper, name, helper_levels - 1) for name in names))
    return members


def _global_named(node: ast.expr, function: FunctionType) -> object:
    """Return the global that `helper` or `module.helper` names in a function, or None."""
    if isinstance(node, ast.Name):
        return function.__globals__.get(node.id)
    owner = _global_named(node.value, function) if isinstance(node, ast.Attribute) else None
    return vars(owner).get(node.attr) if isinstance(node, ast.Attribute) and isinstance(owner, ModuleType) else None


@functools.lru_cache(maxsize=256)
def _syntax_tree(code: CodeType) -> ast.Module | None:
    """Return the source of a user's function as a tree, or None if it is a library's or has no source."""
    if "-packages/" in code.co_filename:
        return None
    with contextlib.suppress(OSError, SyntaxError, TypeError):
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    return None
