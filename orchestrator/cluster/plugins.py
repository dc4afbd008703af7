"""Builds the classes that a spec names for the driver: Tune callbacks, and Optuna samplers or Tune searchers.

A cell is one combination of the grid axes. Each cell has a search, and so a sampler, of its own.
"""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import usercode
from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import Redactor
from orchestrator.search.samplers.custom import CustomSampler, OptunaSampler
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.search.samplers.named import named_sampler
from orchestrator.spec.methods import Plugin
from orchestrator.spec.reading import locate
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import Spec

if TYPE_CHECKING:
    from ray.tune import Callback


def callbacks(spec: Spec, build: bool = True) -> list["Callback"]:
    """Check the spec's Tune callbacks, and return instances of them.

    With `build` false they are only checked, and the list is empty. That is for planning, since building a callback
    may open files or connections. A callback that cannot be used raises SpecError.
    """
    if not spec.settings.tune.callbacks:
        return []
    from ray.tune import Callback

    instances = []
    for plugin in spec.settings.tune.callbacks:
        with _as_spec_error(spec, "tune.callbacks", plugin) as folder:
            callback_class = _import_class(plugin.path, folder)
            if not issubclass(callback_class, Callback):
                raise TypeError("it is not a subclass of ray.tune.Callback")
            _check_arguments(callback_class, plugin.args, folder)
            if build:
                instances.append(_instantiate(callback_class, plugin.args, folder))
    return instances


def sampler_maker(spec: Spec) -> MakeSampler:
    """Return the function that makes each cell's sampler.

    A class that the spec names is tried on the first searched cell, so that a mistake shows before anything is rented.
    """
    plugin = spec.settings.search.sampler
    if isinstance(plugin, str):
        return named_sampler
    with _as_spec_error(spec, "search.sampler", plugin) as folder:
        sampler_class = _import_class(plugin.path, folder)
        adapter = _adapter_for(sampler_class)
        redact = Redactor(spec.secrets)

        def build_instance(**more_args: object) -> object:
            return _instantiate(sampler_class, plugin.args | more_args, folder)

        def make_sampler(cell: Cell, settings: Settings) -> CustomSampler:
            return adapter(cell, settings, sampler_class, build_instance, redact)

        searched_cell = next((planned.cell for planned in spec.cells if planned.cell.searched), None)
        if searched_cell:
            sampler = make_sampler(searched_cell, spec.settings)
            sampler.begin({})
            # An Optuna sampler first sees the space when it is asked for a point, so it is asked for one.
            # A Tune searcher is not asked, since a point may use up some of a service's quota.
            if adapter is OptunaSampler:
                sampler.suggest()
    return make_sampler


def check(spec: Spec) -> None:
    """Raise SpecError if a callback or a sampler that the spec names cannot be used."""
    callbacks(spec, build=False)
    sampler_maker(spec)


def _adapter_for(sampler_class: type) -> type[CustomSampler]:
    """Return OptunaSampler for a class with Optuna's method `sample_independent`, and TuneSearcher for any other."""
    if hasattr(sampler_class, "sample_independent"):
        return OptunaSampler
    from orchestrator.cluster.searcher import TuneSearcher  # it imports Ray

    return TuneSearcher


@contextlib.contextmanager
def _as_spec_error(spec: Spec, key: str, plugin: Plugin) -> Iterator[Path]:
    """Turn any error in the block into a SpecError that points at the line where the spec sets `key`.

    This yields the folder of that line's file, against which the plugin's relative path is resolved.
    """
    settings = spec.document.settings
    written_key = next(name for name in settings if name in (key, f"{key}.class"))
    origin = settings[written_key].origin
    try:
        yield origin.folder
    except Exception as error:
        redact = Redactor(spec.secrets)
        raise SpecError(redact(f"{key}: {plugin.path} cannot be used: {error}"), origin) from None


def _import_class(path: str, folder: Path) -> type:
    """Return the class that `file.py:Name` or a dotted name stands for.

    `folder` and the working directory are added to `sys.path`, and stay there. They go last, so that nothing in them
    hides an installed package.
    """
    file, _, name = path.rpartition(":")
    path_before = list(sys.path)
    sys.path += [str(folder), str(Path.cwd())]
    try:
        is_file = file.endswith(".py")
        imported = usercode.load(f"{locate(file, folder)}:{name}") if is_file else pkgutil.resolve_name(path)
    finally:
        sys.path[:] = dict.fromkeys([*path_before, *sys.path])  # entries that the import has added go last too
    if not isinstance(imported, type):
        raise TypeError("it is not a class")
    return imported


def _is_nested_plugin(value: object) -> bool:
    """Tell whether an argument is itself written as `{class: ..., args: ...}`."""
    return isinstance(value, dict) and "class" in value and value.keys() <= {"class", "args"}


def _check_arguments(plugin_class: type, args: dict[str, Any], folder: Path) -> None:
    """Raise unless the class takes arguments of these names, and so do any classes among them. Nothing is built."""
    signature = inspect.signature(plugin_class)
    for value in args.values():
        if _is_nested_plugin(value):
            _check_arguments(_import_class(value["class"], folder), value.get("args", {}), folder)
    signature.bind(**args)


def _instantiate(plugin_class: type, args: dict[str, Any], folder: Path) -> object:
    """Return an instance of the class, after building the arguments that name classes themselves."""
    built_args = dict(args)
    for name, value in args.items():
        if _is_nested_plugin(value):
            built_args[name] = _instantiate(_import_class(value["class"], folder), value.get("args", {}), folder)
    return plugin_class(**built_args)
