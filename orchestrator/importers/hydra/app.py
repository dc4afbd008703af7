"""Finds the Hydra app that a config belongs to, and the options of its config groups."""

import ast
import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_SEARCH_DEPTH = 3
MAX_SEARCHED_SCRIPTS = 2000


@dataclass
class App:
    """A script with `@hydra.main`, and its configs."""

    script: Path | None  # None if no such script was found
    root: Path  # its folder of configs
    name: str | None = None  # of the config that it loads by default

    def option_file(self, group: str, option: object) -> Path | None:
        """Return the file of one option of a config group, or None if there is no such file."""
        stem = str(option).removesuffix(".yaml")
        file = self.root / group.lstrip("/") / f"{stem}.yaml"
        return file if os.path.isfile(file) else None

    def option_names(self, group: str) -> list[str]:
        """Return the names of all options of a config group."""
        return sorted(file.stem for file in (self.root / group).glob("*.yaml"))


def find_app(config: Path, script: Path | None) -> App:
    """Return the app whose configs hold this file. Without `script`, it is looked for below the working folder.

    If no script's `@hydra.main` fits, the config's own folder is taken as the app's folder of configs.
    """
    scripts = [script] if script else itertools.islice(_python_files(Path.cwd()), MAX_SEARCHED_SCRIPTS)
    candidates = [app for file in scripts for app in _apps_in(file) if config.is_relative_to(app.root)]

    def likelihood(app: App) -> tuple[bool, bool, int]:
        """Rank an app: first if it loads this config, then if its config has "train" in its name, then by depth."""
        return app.name == config.stem, "train" in str(app.name), len(app.root.parts)

    return max(candidates, key=likelihood, default=App(script=script, root=config.parent))


def _python_files(top: Path) -> Iterator[Path]:
    """Yield the Python files a few levels down a folder, without entering hidden folders or virtual environments."""
    for folder, subfolders, names in os.walk(top):
        depth = len(Path(folder).parts) - len(top.parts)
        if depth >= MAX_SEARCH_DEPTH or "pyvenv.cfg" in names:
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "_")))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _apps_in(script: Path) -> Iterator[App]:
    """Yield an app for each call of `hydra.main` in a script. A script that cannot be read has none."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        source = script.read_bytes()
        if b"hydra.main" not in source:
            return
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                arguments = _literal_arguments(node)
                root = Path(os.path.normpath(script.parent / arguments.get("config_path", ".")))
                name = arguments.get("config_name", "").removesuffix(".yaml")
                yield App(script=script, root=root, name=name or None)


def _literal_arguments(call: ast.Call) -> dict[str, str]:
    """Return those arguments of a call of `hydra.main` that are literal texts, by name."""
    arguments = dict(zip(("config_path", "config_name"), call.args, strict=False))
    arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    return {
        name: node.value
        for name, node in arguments.items()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
