"""Finds the Hydra app that a config belongs to, and the options of its config groups."""

import ast
import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DEEPEST, MOST_FILES = 3, 2000


@dataclass
class App:
    script: Path | None
    root: Path  # its folder of configs
    name: str | None = None  # of the config that it loads by default

    def option(self, group: str, name: object) -> Path | None:
        file = self.root / group.lstrip("/") / f"{str(name).removesuffix('.yaml')}.yaml"
        return file if os.path.isfile(file) else None

    def options(self, group: str) -> list[str]:
        return sorted(file.stem for file in (self.root / group).glob("*.yaml"))


def find(config: Path, script: Path | None) -> App:
    """Among the scripts below the working folder, the one whose configs hold this file."""
    found = [
        app for file in ([script] if script else _scripts()) for app in _apps(file) if config.is_relative_to(app.root)
    ]
    found.sort(key=lambda app: (app.name != config.stem, "train" not in str(app.name), -len(app.root.parts)))
    return found[0] if found else App(script, config.parent)


def _scripts() -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for folder, inner, names in os.walk(here := Path.cwd()):
            stops = len(Path(folder).parts) - len(here.parts) >= DEEPEST or "pyvenv.cfg" in names
            inner[:] = [] if stops else sorted(name for name in inner if name[0] not in "._")
            yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))

    return itertools.islice(walk(), MOST_FILES)


def _apps(script: Path) -> Iterator[App]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)) if b"hydra.main" in (source := script.read_bytes()) else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), node.args, strict=False))
                given |= {str(x.arg): x.value for x in node.keywords}
                texts = {
                    name: x.value
                    for name, x in given.items()
                    if isinstance(x, ast.Constant) and isinstance(x.value, str)
                }
                root = Path(os.path.normpath(script.parent / texts.get("config_path", ".")))
                yield App(script, root, texts.get("config_name", "").removesuffix(".yaml") or None)
