"""Defines the Document, which gathers all that a spec's files and overrides say, one layer over the other.

A layer is one spec file or one override. A file comes after the files that it extends, the overrides come last, and a
later layer wins. `needs` names the sweeps that must run first, because this spec takes values from their results.
"""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.core.config import as_list
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import is_within, parent_keys
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import needs, reading
from orchestrator.spec.axes import Setting, Space
from orchestrator.spec.layers import AxisPinner, LayerFlattener
from orchestrator.spec.needs import Need, Upstream
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.space import axis_keys, variant_keys
from orchestrator.spec.space_reader import SpaceReader

MAX_EXTENDED_FILES = 100
# A layer that gives one of a section's defining keys replaces the whole section. Any other key only amends it.
DEFINING_KEYS = {
    "objective": ("objective.minimize", "objective.maximize"),
    "scheduler": ("scheduler.name",),
    "search.sampler": ("search.sampler.class",),
}


@dataclass
class Document:
    """Everything that a spec says, merged but not yet validated."""

    origin: Origin
    stem: str | None = None  # of the spec's file. It is the sweep's default name
    path: Path | None = None
    overrides: list[Node] = field(default_factory=list)
    recipe_name: str | None = None  # the recipe says in which keys null is a value

    settings: dict[str, Setting] = field(default_factory=dict)  # all but `extends`, `needs`, `space` and `where`
    space: Space = field(default_factory=dict)
    where: list[Setting] = field(default_factory=list)

    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)  # keys whose mistake is reported, so that later checks skip them

    needs: dict[str, Need] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)  # the names in any layer's `needs`, inherited or not
    upstream: dict[str, Upstream] = field(default_factory=dict)  # for each of `needs`, once a chain has read it
    unknown: dict[str, str] = field(default_factory=dict)  # keys that await a needed sweep, each with a description
    full_size: "Document | None" = None  # for a rung of a `proxy`, the document that it is a cheaper version of

    files: set[Path] = field(default_factory=set)  # those that it extends
    layers: int = 0  # how many have been added
    layer_of: dict[str, int] = field(default_factory=dict)  # the last layer that set or varied a key
    ever_varied: set[str] = field(default_factory=set)  # the keys of all variants, even those that a layer dropped
    pinned: set[str] = field(default_factory=set)  # keys that were only an axis until a layer gave them one value
    null_keys: set[str] = field(default_factory=set)  # keys that any layer has set to null

    redact: Redactor = field(default_factory=Redactor, repr=False, compare=False)  # loading adds the spec's own secrets

    def copy(self) -> "Document":
        """Return a copy with containers of its own. Loading adds to a document, so it is given a copy."""
        return Document(**{name: copy.copy(value) for name, value in vars(self).items()})

    def folder_of(self, key: str) -> Path:
        """Return the folder that a path under this key starts from.

        It is the folder of the file that sets the key or a key beneath it, or else the spec's own folder.
        """
        for name, setting in self.settings.items():
            if is_within(name, key):
                return setting.origin.folder
        return self.origin.folder

    def keeps_null(self, key: str) -> bool:
        """Tell whether null is a value of this key, and not a request for its default."""
        recipe = registry.load_stored(self.recipe_name) if self.recipe_name else Recipe
        return recipe.keys.keeps_null(key)

    def add(self, root: Node, chain: tuple[Path, ...] = (), inherited: bool = False) -> None:
        """Lay a file or an override over the document, after the files that it extends.

        Args:
            chain: The files whose `extends` led to this one, by which a cycle is found.
            inherited: Whether another spec extends this one. Its `name` and its `needs` are then left out.
        """
        if not isinstance(root.value, dict):
            fault = "is empty" if root.value is None else "is not a mapping"
            message = f"the spec {fault}. It needs keys such as `recipe: function`; see `sweep init`."
            raise SpecError(message, root.origin)
        entries: dict[str, Node] = dict(root.value)
        self.note_needed_names(root)
        if "extends" in entries:
            self._add_extended_files(entries.pop("extends"), chain)
        self.layers += 1

        needs_entries = _pop_section(entries, "needs")
        space_entries = _pop_section(entries, "space")
        if inherited:
            entries.pop("name", None)
        else:
            self._add_needs(needs_entries)
        if "where" in entries:
            self._add_conditions(entries.pop("where"))
        flattener = LayerFlattener(problems=self.problems, broken=self.broken, needed=self.needed)
        self._add_settings(flattener.flatten(entries))
        self._add_axes(space_entries)

    def note_needed_names(self, root: Node) -> None:
        """Add the names in a layer's `needs` to `needed`.

        This must come before any space is read, since `near` and `top` are axes only where they name one of these.
        """
        if not isinstance(root.value, dict):
            return
        for key, node in root.value.items():
            if is_within(key, "needs"):
                with contextlib.suppress(SpecError):  # adding the layer reports it
                    self.needed.update(name for name, _ in needs.entries(key, node))

    def _add_extended_files(self, extends: Node, chain: tuple[Path, ...]) -> None:
        """Add each file that `extends` names, in order."""
        if extends.value is None:
            return
        for name in as_list(extends.data()):
            if not isinstance(name, str) or "\0" in name:
                raise SpecError("extends takes the path of a spec, or a list of them.", extends.origin)
            path = reading.locate(name, extends.origin.folder).resolve()
            if path in chain:
                cycle = " -> ".join(reading.display(file) for file in (*chain[chain.index(path) :], path))
                raise SpecError(f"extends goes round in a cycle: {cycle}.", extends.origin)
            if path in self.files:  # a second merge of a shared base would undo the files merged since the first
                continue
            self.files.add(path)
            if len(self.files) > MAX_EXTENDED_FILES:
                raise SpecError(f"a spec may extend at most {MAX_EXTENDED_FILES} files.", extends.origin)
            self.add(reading.read_file(path, extends.origin), (*chain, path), inherited=True)

    def _add_needs(self, entries: Mapping[str, Node]) -> None:
        """Apply a layer's `needs`, and its dotted keys under that. `needs: null` removes all needed sweeps."""
        for key, node in entries.items():
            if key == "needs" and node.value is None:
                self.needs.clear()
                continue
            try:
                for name, entry in needs.entries(key, node):
                    needs.amend(self.needs, name, entry)
            except SpecError as error:
                self.problems += error.problems

    def _add_conditions(self, where: Node) -> None:
        """Add a layer's conditions to the inherited ones. `where: null` removes them all."""
        if where.value is None:
            self.where = []
        else:
            self.where = self.where + [Setting(item.data(), item.origin) for item in where.as_list()]

    def _add_settings(self, layer: dict[str, Setting]) -> None:
        """Lay a layer's dotted keys over the settings, and drop the inherited axes that it sets to one value.

        A value replaces all that was set at or beneath its key. Null does too, and then leaves the key unset, unless
        the recipe takes null as a value for that key.
        """
        assigned = {key: setting for key, setting in layer.items() if setting.value != {}}  # `{}` changes nothing
        self.layer_of |= dict.fromkeys(assigned, self.layers)
        self.pinned |= (assigned.keys() & axis_keys(self.space)) - self.settings.keys()
        pinner = AxisPinner(assigned, self.problems)
        self.space = pinner.pin(self.space)
        # A label has only picked one of the variants, and is no key of a trial.
        layer = {key: setting for key, setting in layer.items() if key not in pinner.labels}

        # Drop the old keys that this layer replaces, and any old value whose key becomes a section.
        replaced = set(assigned)
        for section, defining_keys in DEFINING_KEYS.items():
            if any(key in layer for key in defining_keys):
                replaced.add(section)
        new_sections = {parent for key in layer for parent in parent_keys(key)}
        self.settings = {
            key: setting
            for key, setting in self.settings.items()
            if key not in new_sections and key not in replaced and replaced.isdisjoint(parent_keys(key))
        }

        # Add the new keys. One that has keys beneath it is a section, and holds no value of its own.
        sections = new_sections | {parent for key in self.settings for parent in parent_keys(key)}
        for key, setting in layer.items():
            if key in sections:
                continue
            if setting.value is None:
                self.null_keys.add(key)
            if setting.value is not None or self.keeps_null(key):
                self.settings[key] = setting

    def _add_axes(self, entries: Mapping[str, Node]) -> None:
        """Lay a layer's `space`, and its dotted keys under that, over the space. `space: null` removes all axes."""
        written: list[tuple[str, Node]] = []
        for key, node in entries.items():
            if key != "space":
                written.append((key.removeprefix("space."), node))
            elif isinstance(node.value, dict):
                written += node.value.items()
            elif node.value is None:
                self.space = {}
            else:
                self.problems.append(node.origin.problem("space must map keys to axes, such as `seed: [0, 1]`."))

        reader = SpaceReader(
            problems=self.problems, warnings=self.warnings, broken=self.broken, needed=self.needed, layer=self.layers
        )
        layer = reader.read(written)
        new_axes = {key: axis for key, axis in layer.items() if axis is not None}
        self.layer_of |= dict.fromkeys(axis_keys(new_axes), self.layers)
        # An entry for a section replaces the inherited axes beneath it. An entry that is None removes its axis.
        inherited = {key: axis for key, axis in self.space.items() if layer.keys().isdisjoint(parent_keys(key))}
        self.space = {key: axis for key, axis in {**inherited, **layer}.items() if axis is not None}
        self.ever_varied |= variant_keys(self.space)


def _pop_section(entries: dict[str, Node], section: str) -> dict[str, Node]:
    """Remove a section from a layer's entries, with any dotted keys under it, and return what was removed."""
    return {key: entries.pop(key) for key in list(entries) if is_within(key, section)}
