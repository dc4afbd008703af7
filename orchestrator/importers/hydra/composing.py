"""Composes an app's configs with Hydra's own loader, without running any code of the app's or of a plug-in's."""

import contextlib
import copy
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra.conf
import hydra.version
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.basic_launcher import BasicLauncherConf
from hydra._internal.core_plugins.basic_sweeper import BasicSweeperConf
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.app import App
from orchestrator.importers.hydra.overrides import Override
from orchestrator.recipes.capture.taps.hydra_plugins import OPTUNA_SWEEPER, PLUGIN_CONFIGS, store_config
from orchestrator.spec import reading
from orchestrator.spec.nodes import Origin

HYDRAS_OWN_CONFIGS = Path(hydra.conf.__file__).parent
# Hydra checks much of what a config says with assertions and plain exceptions.
COMPOSITION_ERRORS = (
    HydraException,
    OmegaConfBaseException,
    yaml.YAMLError,
    OSError,
    ValueError,
    KeyError,
    AssertionError,
    RecursionError,
)
MAX_MESSAGE_LENGTH = 500


class ComposedConfig:
    """An app's config as Hydra has composed it, with Hydra's own settings under `hydra`."""

    def __init__(self, config: DictConfig, files: Sequence[Path], origin: Origin) -> None:
        """`files` are the user's configs that went into it, and `origin` is the one that the user has named."""
        self.files = files
        self._config = config
        self._origin = origin

    def get(self, key: str) -> Any:
        """Return the value of a dotted key with its references resolved, or None if it is not set.

        Raises SpecError for a reference that cannot be resolved.
        """
        HydraConfig.instance().cfg = self._config  # `${hydra:...}` is looked up there
        try:
            value = OmegaConf.select(self._config, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            failed_key = error.full_key or key
            written = self.as_written(failed_key)
            subject = f"{failed_key} is {written}, which" if isinstance(written, str) else failed_key
            reason = str(error).splitlines()[0].rstrip(".")
            message = f"{subject} cannot be resolved without running the app: {reason}. Override it with a value."
            raise SpecError(message, self.origin_of(failed_key)) from None
        return value

    def as_written(self, key: str) -> Any:
        """Return the value of a dotted key with its references as they are written, or None if it is not set."""
        value: Any = OmegaConf.to_container(self._config, resolve=False)
        names = key.split(".")
        while names and isinstance(value, dict):
            rest = ".".join(names)
            if rest in value:  # the names under `hydra.sweeper.params` have dots of their own
                return value[rest]
            value = value.get(names.pop(0))
        return None

    def place_of(self, name: str) -> Origin | None:
        """Return the last line in the user's configs that sets a key of this name, or None if there is none."""
        setting = re.compile(rf"[^#]*(?<!\w){re.escape(name)}['\"]?\s*:")
        for file in reversed(self.files):
            for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
                if setting.match(line):
                    return Origin(source=reading.display(file), line=number, folder=file.parent)
        return None

    def origin_of(self, key: str) -> Origin:
        """Return the place that a message about a dotted key points at."""
        return self.place_of(key.rpartition(".")[2]) or self._origin


class Composer:
    """Hydra's loader for one app. It works only inside `separate_hydra`.

    Attributes:
        assumed: The configs that no file holds, and that are taken to be empty since the app's code may register them.
    """

    def __init__(self, app: App, config_name: str, origin: Origin) -> None:
        """Load the primary config `config_name`. Errors point at `origin`."""
        self.assumed: list[str] = []
        self._app = app
        self._config_name = config_name
        self._origin = origin
        self._files_read: list[Path] = []
        hydra.version.setbase(app.version_base)
        JobRuntime().set("name", app.script.stem if app.script else "app")
        self._register_sources()
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", f"file://{HYDRAS_OWN_CONFIGS}")
        search_path.append("main", f"file://{app.root}")
        search_path.append("schema", "structured://")
        self._loader = ConfigLoaderImpl(search_path)
        for path, config in PLUGIN_CONFIGS.items():
            if not os.path.exists(app.root / f"{path}.yaml"):
                # Without the default direction, one that the user has stated can be told from it.
                store_config(path, {**config, "direction": None} if path == OPTUNA_SWEEPER else config)

    def options(self, group: str, overrides: Sequence[Override]) -> list[str]:
        """Return the names of a config group's options. `overrides` may add to the search path."""
        search_paths = [override.text for override in overrides if override.name == "hydra.searchpath"]
        with self._explaining_errors():
            return list(self._loader.get_group_options(group, config_name=self._config_name, overrides=search_paths))

    def is_group(self, override: Override, overrides: Sequence[Override]) -> bool:
        """Tell whether an override selects from a config group, and does not set a value."""
        search_paths = [other.text for other in overrides if other.name == "hydra.searchpath"]
        with self._explaining_errors():
            _, repository = self._loader._parse_overrides_and_create_caching_repo(self._config_name, search_paths)
            return not isinstance(override.parsed.value(), dict) and repository.group_exists(override.group)

    def compose(self, overrides: Sequence[Override], checks_keys: bool = False) -> ComposedConfig:
        """Return the config that a multirun starts from. As in Hydra, that leaves out the overrides that sweep.

        A value may be set for a key that no config has, since a plug-in or the app's code may add that key. With
        `checks_keys` that is an error, except among the launcher's keys.
        """
        texts = []
        for override in overrides:
            is_checked = checks_keys and not override.name.startswith("hydra.launcher")
            if override.is_sweep or override.name == "hydra.searchpath" or self.is_group(override, overrides):
                is_checked = True
            if is_checked:
                texts.append(override.text)
            elif not override.is_deletion:
                texts.append("++" + override.text.lstrip("+"))
            elif override.name.startswith("hydra.sweeper"):
                texts.append(override.text)
        with self._explaining_errors():
            config = self._load(texts)
        files = [file for file in dict.fromkeys(self._files_read) if not file.is_relative_to(HYDRAS_OWN_CONFIGS)]
        return ComposedConfig(config, files, self._origin)

    def _load(self, texts: list[str]) -> DictConfig:
        """Return what Hydra composes, once each config that a plug-in or the app's code may register has a stand-in."""
        stood_in: set[str] = set()
        while True:
            self._files_read.clear()
            try:
                return self._loader.load_configuration(self._config_name, texts, run_mode=RunMode.MULTIRUN)
            except MissingConfigException as error:
                path = error.missing_cfg_file
                if not path or path in stood_in or not self._stand_in(path):
                    raise
                stood_in.add(path)

    def _stand_in(self, path: str) -> bool:
        """Store a config in place of one that no file holds. Return False if nothing can be expected to provide it."""
        group, _, name = path.rpartition("/")
        if group in ("hydra/sweeper", "hydra/sweeper/sampler", "hydra/launcher"):
            store_config(path, {"_target_": name})
        elif group in ("hydra/job_logging", "hydra/hydra_logging"):  # such as colorlog
            store_config(path, {})
        elif self._app.registers_configs:
            store_config(path, {})
            self.assumed.append(path)
        else:
            return False
        return True

    def _register_sources(self) -> None:
        """Tell Hydra how to read each kind of search path. Its own way to read `pkg://` would import the package."""
        files_read = self._files_read
        app = self._app

        class FolderSource(FileConfigSource):
            def load_config(self, config_path: str) -> object:
                result = super().load_config(config_path)
                files_read.append(Path(os.path.abspath(self.path), self._normalize_file_name(config_path)))
                return result

        class PackageSource(FolderSource):
            def __init__(self, provider: str, path: str) -> None:
                super().__init__(provider, path)
                self.path = str(_package_folder(path.removeprefix("pkg://"), app))

            @staticmethod
            def scheme() -> str:
                return "pkg"

        for source in (FolderSource, PackageSource, StructuredConfigSource):
            SourcesRegistry.instance().register(source)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn whatever Hydra raises about a config into a SpecError with its message."""
        try:
            yield
        except COMPOSITION_ERRORS as error:
            texts = [str(error).partition("Config search path:")[0], str(error.__cause__ or "").partition("\n")[0]]
            reason = " ".join(" ".join(texts).split()) or type(error).__name__
            raise SpecError(f"Hydra cannot compose this config: {reason[:MAX_MESSAGE_LENGTH]}", self._origin) from None


@contextlib.contextmanager
def separate_hydra() -> Iterator[None]:
    """Give the block a Hydra that knows only its own configs, and then bring back the state that this process had."""
    singletons = Singleton._instances
    resolvers = copy.copy(BaseContainer._resolvers)
    Singleton._instances = {}
    try:
        setup_globals()
        store = ConfigStore.instance()
        store.store(group="hydra", name="config", node=hydra.conf.HydraConf(), provider="hydra")
        store.store(group="hydra/sweeper", name="basic", node=BasicSweeperConf, provider="hydra")
        store.store(group="hydra/launcher", name="basic", node=BasicLauncherConf, provider="hydra")
        with warnings.catch_warnings(action="ignore"):  # they advise the app's author on Hydra's next version
            yield
    finally:
        Singleton._instances = singletons
        BaseContainer._resolvers = resolvers


def _package_folder(name: str, app: App) -> Path:
    """Return the folder of a package such as `project.conf`, without importing it. The folder may not exist."""
    top, *rest = re.split(r"[./]", name.strip("./"))
    folders = [Path.cwd() / top, Path.cwd() / "src" / top]
    if app.script:
        folders.insert(0, app.script.parent / top)
    with contextlib.suppress(ImportError, ValueError):
        installed = importlib.util.find_spec(top)
        if installed:
            folders += map(Path, installed.submodule_search_locations or ())
    candidates = [folder.joinpath(*rest) for folder in folders]
    return next((folder for folder in candidates if folder.is_dir()), candidates[0])
