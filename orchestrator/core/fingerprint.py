"""Hashes a function by what it computes, so that the same function has the same trial ids in every Python process."""

import dis
import functools
import hashlib
import re
import sys
import types
from collections.abc import Iterator

PICKLE_PROTOCOL = 4
# These members of a class say nothing about what it computes, or differ between processes.
IGNORED_MEMBERS = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__doc__", "_abc_impl")


class Fingerprinter:
    """Hashes all that a pickle would hold, except line numbers, notebook cell names, addresses and set order."""

    def __init__(self) -> None:
        self._ancestors: list[int] = []  # the addresses of the objects that are being visited
        self._fingerprints: dict[int, str] = {}  # by address
        self._visited: list[object] = []  # kept alive, so that no other object gets one of their addresses

    def fingerprint(self, value: object) -> str:
        """Return a text that is the same for all values that behave the same."""
        if value is None or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        address = id(value)
        if address in self._ancestors:  # a cycle is named by how far up it leads
            return f"up {len(self._ancestors) - self._ancestors.index(address)}"
        if address not in self._fingerprints:
            self._ancestors.append(address)
            parts = [type(value).__name__, *map(self.fingerprint, _parts(value))]
            self._ancestors.pop()
            self._visited.append(value)
            self._fingerprints[address] = hashlib.sha256("\0".join(parts).encode()).hexdigest()
        return self._fingerprints[address]


def is_importable(value: object) -> bool:
    """Tell whether another process gets this very function or class by importing its module and looking up its name."""
    module_name = getattr(value, "__module__", None)
    qualified_name = getattr(value, "__qualname__", "<nameless>")
    target: object = None
    if module_name and module_name != "__main__":
        target = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        target = getattr(target, name, None)
    return target is value


def is_local_cache(value: object) -> bool:
    """Tell whether a value is a function with a `functools` cache that no other process could import."""
    return isinstance(value, functools._lru_cache_wrapper) and not is_importable(value)


def global_generator_method(value: object) -> str | None:
    """Return `MODULE:NAME` if the value is a function such as `random.uniform`, and None otherwise.

    Those are methods of the global generator that a trial seeds, so they must be sent by name and not be copied.
    """
    name = getattr(value, "__name__", None) if callable(value) else None
    if isinstance(name, str):
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                return f"{module}:{name}"
    return None


def _parts(value: object) -> list[object]:
    """Return the values that decide how an object behaves. Any change here renames the trials of pickled functions."""
    if type(value) is list or type(value) is tuple:
        return list(value)
    if type(value) is dict or type(value) is types.MappingProxyType:
        return list(value.items())
    if type(value) is set or type(value) is frozenset:
        return [*sorted(Fingerprinter().fingerprint(item) for item in value)]
    if isinstance(value, types.ModuleType):
        return _module_parts(value)
    generator_method = global_generator_method(value)
    if generator_method:
        return [generator_method]
    if isinstance(value, types.CodeType):
        return _code_parts(value)
    if callable(value) and is_importable(value):
        return [value.__module__, value.__qualname__]  # type: ignore[attr-defined]
    if is_local_cache(value):
        return [value.__wrapped__]  # type: ignore[attr-defined]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
        raw_bytes = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
        return [str(value.dtype), tuple(value.shape), value.requires_grad, raw_bytes.numpy().tobytes()]
    return _pickled_parts(value)


def _module_parts(module: types.ModuleType) -> list[object]:
    """Return a module's name, and its members too if it cannot be imported by that name."""
    members: dict[str, object] = {}
    if module.__name__ not in sys.modules:
        members = {name: member for name, member in vars(module).items() if not name.startswith("__")}
    return [module.__name__, members]


def _code_parts(code: types.CodeType) -> list[object]:
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_flags)
    return [code.co_code, code.co_consts, code.co_names, code.co_varnames, code.co_exceptiontable, signature]


def _function_parts(function: types.FunctionType) -> list[object]:
    """Return a function's code, its signature, and the variables that it reads from outside."""
    all_globals = function.__globals__
    used_globals = {name: all_globals[name] for name in _global_names(function.__code__) if name in all_globals}
    signature = (function.__defaults__, function.__kwdefaults__, function.__annotations__)
    return [function.__code__, signature, function.__closure__, used_globals, vars(function)]


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the global names that some code reads, with those that the functions and classes inside it read."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _class_parts(cls: type) -> list[object]:
    """Return a class's name, its metaclass, its bases and its members."""
    members = {name: member for name, member in sorted(vars(cls).items()) if name not in IGNORED_MEMBERS}
    # The docstring counts, since it may be a prompt. A dataclass's generated one may hold addresses.
    members["__doc__"] = re.sub(r" at 0x\w+", "", str(cls.__doc__))
    return [cls.__name__, type(cls), cls.__bases__, None if cls.__module__ == "builtins" else members]


def _pickled_parts(value: object) -> list[object]:
    """Return what pickle would store for an object: its constructor, arguments and state, and any items."""
    import cloudpickle

    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    constructor_arguments_and_state = reduced[:3]
    item_iterators = reduced[3:5]
    return [*constructor_arguments_and_state, *(list(items) for items in item_iterators if items is not None)]
