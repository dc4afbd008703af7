"""Gives an importable name to a function that a spec holds as an object, such as one from a notebook's cell."""

import base64
import functools
import io
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.fingerprint import Fingerprinter, global_generator_method, is_importable, is_local_cache
from orchestrator.core.usercode import PICKLE_FOLDER, PICKLE_PREFIX, import_root
from orchestrator.spec.nodes import Origin

MAX_PICKLE_BYTES = 200 * 2**20
LOADER = """# Written by sweep for the function {name!r}, with all that it refers to. It can be deleted between runs.
import base64, pickle

function = pickle.loads(base64.b64decode("{data}"))
"""


def importable_name(function: Callable[..., object], origin: Origin) -> str:
    """Return `FILE.py:NAME` for a function.

    A function that no worker could import is pickled into a new file, which is named by what the function computes.
    """
    if is_importable(function):
        module_file = str(getattr(sys.modules[function.__module__], "__file__", ""))
        if module_file.endswith(".py"):
            return f"{module_file}:{function.__qualname__}"

    name = getattr(function, "__name__", type(function).__name__)
    try:
        pickled = _pickle(function)
        fingerprint = Fingerprinter().fingerprint(function) if len(pickled) <= MAX_PICKLE_BYTES else None
    except Exception as error:
        raise SpecError(
            f"function: {name} refers to something that cannot be sent: {error}. Make that object inside the function.",
            origin,
        ) from None
    if fingerprint is None:
        raise SpecError(
            f"function: {name} refers to more than the limit of {MAX_PICKLE_BYTES // 2**20} MiB. "
            "Load the data inside it, with trial.cached.",
            origin,
        )

    path = _project_folder() / PICKLE_FOLDER / f"{PICKLE_PREFIX}{fingerprint[:32]}.py"
    try:
        # Never rewrite the file: a pickle's bytes vary, and a running sweep expects the content that it first saw.
        if not path.exists():
            _write_loader(path, name, pickled)
    except OSError as error:
        raise SpecError(f"function: {name} cannot be written to {path.parent}: {error.strerror}.", origin) from None
    return f"{path}:function"


def _project_folder() -> Path:
    """Return the folder from which the function's modules are found: the user's script's, or else the working one."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not script or not os.path.isfile(script):
        return Path.cwd()
    is_installed_tool = Path(script).is_relative_to(sys.prefix)
    return Path.cwd() if is_installed_tool else import_root(Path(script).resolve())


def _write_loader(path: Path, name: str, pickled: bytes) -> None:
    """Write a module that unpickles the function. The write is atomic, and only the file's owner can read it."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.touch(0o600)
    draft.write_text(LOADER.format(name=name, data=base64.b64encode(pickled).decode()), encoding="utf-8")
    draft.replace(path)


def _pickle(function: Callable[..., object]) -> bytes:
    """Pickle a function with all that it refers to, except the global random generators, which a trial seeds."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            method = global_generator_method(value)
            if method:
                return pkgutil.resolve_name, (method,)
            if is_local_cache(value):  # pickle would send only its name
                options = value.cache_parameters()  # type: ignore[attr-defined]
                return _with_cache, (value.__wrapped__, options)  # type: ignore[attr-defined]
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def _with_cache(function: Callable[..., object], options: dict[str, Any]) -> Callable[..., object]:
    """Give an unpickled function its `functools` cache again, which starts empty."""
    return functools.lru_cache(**options)(function)
