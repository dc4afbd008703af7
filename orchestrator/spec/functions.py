"""Names a function that a spec was given as an object, such as one from a notebook's cell."""

import base64
import hashlib
import io
import os
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.usercode import PICKLE_FOLDER, PICKLE_PREFIX, import_root

LARGEST = 200 * 2**20
LOADER = """# Written by sweep for the function {name!r}, with all that it refers to. It can be deleted between runs.
import base64, pickle

function = pickle.loads(base64.b64decode("{data}"))
"""


def reference(function: Callable[..., Any], origin: object) -> str:
    """FILE.py:NAME. One that no worker could import is pickled into a file that is named by what it computes."""
    if _is_importable(function) and str(file := getattr(sys.modules[function.__module__], "__file__", "")).endswith(
        ".py"
    ):
        return f"{file}:{function.__qualname__}"
    name = getattr(function, "__name__", type(function).__name__)
    try:
        data = _pickled(function)
        content = Fingerprint().of(function)[:32] if len(data) <= LARGEST else None
    except Exception as error:
        advice = "Make that object inside the function"
        raise SpecError(
            f"function: {name} refers to something that cannot be sent: {error}. {advice}.", origin
        ) from None
    if not content:
        advice = "Load the data inside it, with trial.cached"
        raise SpecError(f"function: {name} refers to more than the limit of {LARGEST >> 20} MiB. {advice}.", origin)
    script = getattr(sys.modules["__main__"], "__file__", None)  # its modules are found from there
    is_own = script and os.path.isfile(script) and not Path(script).is_relative_to(sys.prefix)  # and no installed tool
    folder = import_root(Path(str(script)).resolve()) if is_own else Path.cwd()
    path = folder / PICKLE_FOLDER / f"{PICKLE_PREFIX}{content}.py"
    try:
        if not path.exists():  # a pickle's bytes vary, and a running sweep holds this file to its content
            path.parent.mkdir(exist_ok=True)
            (draft := path.with_suffix(f".{os.getpid()}")).touch(0o600)
            draft.write_text(LOADER.format(name=name, data=base64.b64encode(data).decode()), encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise SpecError(f"function: {name} cannot be written to {path.parent}: {error.strerror}.", origin) from None
    return f"{path}:function"


def _shared_draw(value: Any) -> str | None:
    """Names `random.uniform` and its like. They are methods of the generator that a trial seeds, so none is copied."""
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                return f"{module}:{name}"
    return None


def _pickled(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            return (pkgutil.resolve_name, (name,)) if (name := _shared_draw(value)) else super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None)
    found = sys.modules.get(module) if module and module != "__main__" else None
    for part in getattr(value, "__qualname__", "<").split("."):
        found = getattr(found, part, None)
    return found is value


def _global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    yield from (x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, types.CodeType) else ()


class Fingerprint:
    """Goes where a pickle goes, but leaves out what differs between sessions: lines, cells, addresses, sets' order."""

    def __init__(self) -> None:
        self._open: list[int] = []
        self._done: dict[int, tuple[Any, str]] = {}  # the object is kept, so that its address is not used again

    def of(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) in self._open:
            return f"up {len(self._open) - self._open.index(id(value))}"
        if id(value) not in self._done:
            self._open.append(id(value))
            parts = [type(value).__name__, *map(self.of, self._parts(value))]
            self._open.pop()
            self._done[id(value)] = value, hashlib.sha256("\0".join(parts).encode()).hexdigest()
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return list(value)
        if kind in (dict, types.MappingProxyType):
            return list(value.items())
        if kind in (set, frozenset):
            return sorted(Fingerprint().of(item) for item in value)
        if isinstance(value, types.ModuleType):
            own = {} if value.__name__ in sys.modules else vars(value)
            return [value.__name__, {name: x for name, x in own.items() if not name.startswith("__")}]
        if draw := _shared_draw(value):
            return [draw]
        if isinstance(value, types.CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable, counts]
        if callable(value) and _is_importable(value):
            return [value.__module__, value.__qualname__]
        if isinstance(value, types.FunctionType):
            used = {
                name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__
            }
            signature = value.__defaults__, value.__kwdefaults__, value.__annotations__
            return [value.__code__, signature, value.__closure__, used, vars(value)]
        if isinstance(value, type):
            hidden = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__doc__", "_abc_impl")
            members = {name: x for name, x in sorted(vars(value).items()) if name not in hidden}
            members["__doc__"] = re.sub(r" at 0x\w+", "", str(value.__doc__))  # it may be a prompt
            return [value.__name__, kind, value.__bases__, members if value.__module__ != "builtins" else None]
        if torch and isinstance(value, torch.Tensor):  # its pickle holds an address
            plain = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
            return [str(value.dtype), tuple(value.shape), value.requires_grad, plain.numpy().tobytes()]
        return _reduced(value)


def _reduced(value: Any) -> list[Any]:
    import cloudpickle

    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    found = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(found, str):
        return [found]
    return [*found[:3], *(list(items) for items in found[3:5] if items is not None)]
