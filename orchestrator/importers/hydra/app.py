"""Finds the Hydra app that a config belongs to, from the source of its `@hydra.main`."""

import ast
import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.core.errors import SpecError

MAX_SEARCH_DEPTH = 3
MAX_SEARCHED_SCRIPTS = 2000
MAX_NAMED_SCRIPTS = 5
MAIN_ARGUMENTS = ("config_path", "config_name", "version_base")
IMPLICIT_VERSION_BASE = "1.1"  # under it, an app without `config_path` has its configs beside its script
CONFIG_REGISTRARS = (b"ConfigStore", b"hydra_zen", b"SearchPathPlugin")


@dataclass(kw_only=True)
class App:
    """A script with `@hydra.main`, and its configs."""

    script: Path | None  # None if no such script was found
    root: Path  # its folder of configs
    name: str | None = None  # of the config that it loads by default
    version_base: str | None = IMPLICIT_VERSION_BASE  # None asks for the installed version's behaviour
    knows_root: bool = True  # otherwise its command line must name that folder

    @functools.cached_property
    def registers_configs(self) -> bool:
        """Whether code of the project gives Hydra configs that are in no file below `root`."""
        files = itertools.chain([self.script] if self.script else [], _nearby_python_files())
        return any(word in source for source in map(_source_of, files) for word in CONFIG_REGISTRARS)


def find_app(config: Path, script: Path | None) -> App:
    """Return the app whose configs hold this file. Without `script`, it is looked for below the working folder.

    If no script's `@hydra.main` fits, the config's own folder is taken as the app's folder of configs. Raises SpecError
    if several fit equally well.
    """
    apps = [app for file in ([script] if script else _nearby_python_files()) for app in _apps_in(file, config)]
    candidates = [app for app in apps if config.is_relative_to(app.root)]
    if not candidates:
        return App(script=script, root=config.parent, knows_root=not (script and apps))

    def likelihood(app: App) -> tuple[bool, bool, bool, int, bool]:
        """Rank an app: first if it loads this config, then if its config has "train" in its name, then by depth."""
        loads_config = app.root / str(app.name) == config.with_suffix("")
        is_training_script = app.script is not None and "train" in app.script.name
        return app.knows_root, loads_config, "train" in str(app.name), len(app.root.parts), is_training_script

    best = max(candidates, key=likelihood)
    rivals = {os.path.relpath(str(app.script)) for app in candidates if likelihood(app) == likelihood(best)}
    if len(rivals) > 1:
        named = ", ".join(sorted(rivals)[:MAX_NAMED_SCRIPTS])
        message = f"{len(rivals)} scripts can load this config, such as {named}. Choose one with --script."
        raise SpecError(message, os.path.relpath(config))
    return best


def _nearby_python_files() -> Iterator[Path]:
    return itertools.islice(_python_files(Path.cwd()), MAX_SEARCHED_SCRIPTS)


def _python_files(top: Path) -> Iterator[Path]:
    """Yield the Python files a few levels down a folder, without entering hidden folders or virtual environments."""
    for folder, subfolders, names in os.walk(top):
        depth = len(Path(folder).parts) - len(top.parts)
        if depth >= MAX_SEARCH_DEPTH or "pyvenv.cfg" in names:
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "_")))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _source_of(script: Path) -> bytes:
    """Return a script's source, which is empty if it cannot be read."""
    try:
        return script.read_bytes()
    except OSError:
        return b""


def _apps_in(script: Path, config: Path) -> Iterator[App]:
    """Yield an app for each call of `hydra.main` in a script. A script that cannot be read has none."""
    source = _source_of(script)
    if b"hydra" not in source:
        return
    with contextlib.suppress(SyntaxError, ValueError):
        module = ast.parse(source)
        names_of_main = {"hydra.main"}
        for node in ast.walk(module):
            if isinstance(node, ast.ImportFrom) and node.module == "hydra":
                names_of_main |= {alias.asname or alias.name for alias in node.names if alias.name == "main"}
        for node in ast.walk(module):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in names_of_main:
                yield _app_of(_arguments_of(node, module), script, config)


def _app_of(arguments: dict[str, ast.expr], script: Path, config: Path) -> App:
    """Return the app that these arguments of `hydra.main` describe. What they leave open is taken from `config`."""
    literals = {name: node.value for name, node in arguments.items() if isinstance(node, ast.Constant)}
    name = str(literals.get("config_name") or "").removesuffix(".yaml")
    version_base = literals.get("version_base") if "version_base" in arguments else IMPLICIT_VERSION_BASE
    config_path = literals.get("config_path")
    if "config_path" not in arguments and version_base == IMPLICIT_VERSION_BASE:
        config_path = "."

    knows_root = True
    if isinstance(config_path, str) and not config_path.startswith("pkg://"):
        root = Path(os.path.normpath(script.parent / config_path))
    else:  # the folder is computed, or is left to the command line
        holders = [folder for folder in config.parents if os.path.isfile(folder / f"{name}.yaml")]
        root = holders[0] if holders else config.parent
        is_left_out = "config_path" not in arguments or literals.get("config_path", "") is None
        knows_root = bool(holders) and not is_left_out
    return App(
        script=script,
        root=root,
        name=name or None,
        version_base=version_base if isinstance(version_base, str) else None,
        knows_root=knows_root,
    )


def _arguments_of(call: ast.Call, module: ast.Module) -> dict[str, ast.expr]:
    """Return the arguments of a call of `hydra.main` by name, with the module's constants in place of their names."""
    constants = {
        ast.unparse(statement.targets[0]): statement.value
        for statement in module.body
        if isinstance(statement, ast.Assign)
    }

    def value_of(node: ast.expr) -> ast.expr:
        return constants.get(node.id, node) if isinstance(node, ast.Name) else node

    arguments = dict(zip(MAIN_ARGUMENTS, call.args, strict=False))
    for keyword in call.keywords:
        value = value_of(keyword.value)
        if keyword.arg:
            arguments[keyword.arg] = value
        elif isinstance(value, ast.Dict):  # given with **
            entries = zip(value.keys, value.values, strict=True)
            arguments |= {str(key.value): item for key, item in entries if isinstance(key, ast.Constant)}
    return {name: value_of(node) for name, node in arguments.items()}
