"""Composes a Hydra config with the configs that its defaults list selects, far enough to read its sweeper's keys."""

from pathlib import Path

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.app import App
from orchestrator.spec import reading
from orchestrator.spec.nodes import Node

# The entries of these sections are not flattened, since their names are the app's own dotted keys.
SPACE_SECTIONS = ("hydra.sweeper.params", "hydra.sweeper.search_space")


class ComposedConfig:
    """The keys of several Hydra configs, with later ones laid over earlier ones.

    Attributes:
        values: The values by dotted key. The option of one of Hydra's own groups is under a name like `hydra/sweeper`.
        files: The configs that have been read.
    """

    def __init__(self, app: App, chosen_options: dict[str, object]) -> None:
        self._app = app
        self._chosen_options = chosen_options  # by group. They beat what a defaults list selects
        self.values: dict[str, Node] = {}
        self.files: set[Path] = set()

    def get(self, key: str) -> object:
        """Return the value of a dotted key, or None if it is not set."""
        return self.values[key].data() if key in self.values else None

    def section(self, key: str) -> dict[str, Node]:
        """Return the values beneath a key, each by the rest of its dotted key."""
        prefix = f"{key}."
        return {name.removeprefix(prefix): node for name, node in self.values.items() if name.startswith(prefix)}

    def read(self, file: Path) -> None:
        """Add a config and those that it selects, in the order of its defaults list. Each file counts only once."""
        if file in self.files:
            return
        is_primary = not self.files
        self.files.add(file)
        root = reading.read_file(file)
        if not isinstance(root.value, dict):
            if is_primary:
                raise SpecError("this is not a Hydra config, which is a mapping.", root.origin)
            return

        entries = dict(root.value)
        defaults = entries.pop("defaults", None)
        items = list(defaults.value) if defaults and isinstance(defaults.value, list) else []
        # `_self_` is the place of the file's own keys among its defaults. As in Hydra, they come last by default.
        if all(item.value != "_self_" for item in items):
            items.append(Node("_self_", root.origin))
        # The keys of a file in the folder `hydra` belong under `hydra.`, unless the file nests them there itself.
        is_in_hydra_package = file.parent == self._app.root / "hydra" and "hydra" not in entries
        for item in items:
            if item.value == "_self_":
                self._add_values(entries, prefix="hydra." if is_in_hydra_package else "")
            else:
                self._read_selected(item, file)

    def _read_selected(self, item: Node, listed_in: Path) -> None:
        """Add the config that an item of a defaults list selects, such as `override /model@net: large` or `base`.

        `listed_in` is the file that has the list. A group is relative to that file's folder, unless it begins with a
        slash. An option whose file is not found, such as one that Hydra itself provides, is not read.
        """
        root = self._app.root
        parent_group = listed_in.parent.relative_to(root).as_posix() if listed_in.is_relative_to(root) else "."
        selections = item.value if isinstance(item.value, dict) else {"": item}
        for written_group, option in selections.items():
            # Drop a leading `override` or `optional`, and a trailing `@package`.
            words = written_group.split()
            group = words[-1].partition("@")[0] if words else ""
            group = group[1:] if group.startswith("/") else Path(parent_group, group).as_posix()
            if group.startswith("hydra/"):
                self.values[group] = option
            file = self._app.option_file(group, self._chosen_options.get(group, option.value))
            if file:
                self.read(file)

    def _add_values(self, entries: dict[str, Node], prefix: str) -> None:
        for name, node in entries.items():
            if isinstance(node.value, dict) and not prefix.startswith(SPACE_SECTIONS):
                self._add_values(node.value, f"{prefix}{name}.")
            else:
                self.values[prefix + name] = node
