"""Builds the classes that a spec names for the driver: Tune callbacks, and Optuna samplers or Tune searchers."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.core import usercode
from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import Redactor
from orchestrator.search.samplers.base import MakeSampler, named_sampler
from orchestrator.search.samplers.custom import CustomSampler, OptunaSampler
from orchestrator.spec.merging import locate
from orchestrator.spec.methods import Plugin
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import Spec


def _find(path: str, folder: Path) -> type:
    """What is imported from the user's folders may hide nothing that is installed."""
    file, _, name = path.rpartition(":")
    before = list(sys.path)
    sys.path += [str(folder), str(Path.cwd())]
    try:
        found = usercode.load(f"{locate(file, folder)}:{name}") if file.endswith(".py") else pkgutil.resolve_name(path)
    finally:
        sys.path[:] = dict.fromkeys([*before, *sys.path])
    if not isinstance(found, type):
        raise TypeError("it is not a class")
    return found


def _build(kind: type, args: dict[str, Any], folder: Path, really: bool = True) -> Any:
    """Without `really`, it only finds the classes and checks the names of their arguments."""

    def built(value: Any) -> Any:
        if isinstance(value, dict) and "class" in value and value.keys() <= {"class", "args"}:
            return _build(_find(value["class"], folder), value.get("args", {}), folder, really)
        return value

    return (kind if really else inspect.signature(kind).bind)(**{name: built(value) for name, value in args.items()})


@contextlib.contextmanager
def _blaming(spec: Spec, key: str, plugin: Plugin) -> Iterator[Path]:
    """Gives the folder of the file that names the class. Any error inside becomes a mistake at that line."""
    origin = spec.document.settings[next(x for x in spec.document.settings if x in (key, f"{key}.class"))].origin
    try:
        yield origin.folder
    except Exception as error:
        raise SpecError(Redactor(spec.secrets)(f"{key}: {plugin.path} cannot be used: {error}"), origin) from None


def callbacks(spec: Spec, build: bool = True) -> list[Any]:
    """A plan does not build them, since one may open files or connections."""
    built = []
    for plugin in spec.settings.tune.callbacks:
        from ray.tune import Callback

        with _blaming(spec, "tune.callbacks", plugin) as folder:
            if not issubclass(kind := _find(plugin.path, folder), Callback):
                raise TypeError("it is not a subclass of ray.tune.Callback")
            _build(kind, plugin.args, folder, really=False)
            built += [_build(kind, plugin.args, folder)] if build else []
    return built


def sampler_maker(spec: Spec) -> MakeSampler:
    """A class is tried on the first searched cell, so that a mistake surfaces before anything is rented."""
    plugin = spec.settings.search.sampler
    if isinstance(plugin, str):
        return named_sampler
    with _blaming(spec, "search.sampler", plugin) as folder:
        kind, adapter, redact = _find(plugin.path, folder), OptunaSampler, Redactor(spec.secrets)
        if not hasattr(kind, "sample_independent"):
            from orchestrator.cluster.searcher import TuneSearcher as adapter  # type: ignore[assignment]

        def make(cell: Cell, settings: Settings) -> CustomSampler:
            return adapter(cell, settings, kind, lambda **more: _build(kind, plugin.args | more, folder), redact)

        if cell := next((planned.cell for planned in spec.cells if planned.cell.searched), None):
            (sampler := make(cell, spec.settings)).begin({})
            if adapter is OptunaSampler:  # it sees the space only now. A searcher's point may cost a service's quota
                sampler.suggest()
    return make


def check(spec: Spec) -> None:
    callbacks(spec, build=False)
    sampler_maker(spec)
