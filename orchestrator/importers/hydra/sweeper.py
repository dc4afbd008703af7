"""Collects what a config, and the configs that it selects, say under `hydra`."""

from pathlib import Path

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.app import App
from orchestrator.spec import reading
from orchestrator.spec.reading import Node

WHOLE = ("hydra.sweeper.params", "hydra.sweeper.search_space")  # the keys in these are the app's, dots and all


class Configs:
    """`values` has dotted keys. A choice from a group, such as hydra/sweeper, is under the group's name."""

    def __init__(self, app: App, chosen: dict[str, object]) -> None:
        self.app, self._chosen = app, chosen
        self.values: dict[str, Node] = {}
        self.files: set[Path] = set()

    def read(self, file: Path) -> None:
        if file in self.files:
            return
        self.files.add(file)
        root = reading.read_file(file)
        if not isinstance(root.value, dict):
            if len(self.files) == 1:
                raise SpecError("this is not a Hydra config, which is a mapping.", root.origin)
            return
        entries = dict(root.value)
        defaults = entries.pop("defaults", Node([], root.origin)).value
        items = defaults if isinstance(defaults, list) else []
        for item in items + [Node("_self_", root.origin)] * all(x.value != "_self_" for x in items):
            if item.value == "_self_":
                is_hydras = file.parent == self.app.root / "hydra"
                self._take(entries, "hydra." if is_hydras and "hydra" not in entries else "")
            else:
                self._select(item, file)

    def _select(self, item: Node, within: Path) -> None:
        folder = within.parent.relative_to(self.app.root).as_posix() if within.is_relative_to(self.app.root) else "."
        for written, option in item.value.items() if isinstance(item.value, dict) else [("", item)]:
            group = (written.split() or [""])[-1].partition("@")[0]
            group = group[1:] if group.startswith("/") else Path(folder, group).as_posix()
            if group.startswith("hydra/"):
                self.values[group] = option
            if file := self.app.option(group, self._chosen.get(group, option.value)):
                self.read(file)

    def _take(self, entries: dict[str, Node], prefix: str) -> None:
        for name, node in entries.items():
            if isinstance(node.value, dict) and not prefix.startswith(WHOLE):
                self._take(node.value, f"{prefix}{name}.")
            else:
                self.values[prefix + name] = node

    def under(self, key: str) -> dict[str, Node]:
        return {name.removeprefix(f"{key}."): x for name, x in self.values.items() if name.startswith(f"{key}.")}

    def get(self, key: str) -> object:
        return self.values[key].data() if key in self.values else None
