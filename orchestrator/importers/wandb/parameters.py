"""Turns W&B's `parameters`, with their nested groups, into the entries of our `params` and `space`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import parent_keys
from orchestrator.importers.wandb.distributions import Form, ParameterConverter
from orchestrator.recipes.script.arguments import protect_dots
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reference_syntax import escape


@dataclass
class Entry:
    """One converted parameter."""

    key: str  # under params
    form: Form
    origin: Origin
    notes: list[str]

    @property
    def is_constant(self) -> bool:
        """Whether it is one fixed value that is written under `params`.

        A fixed mapping goes under `space` as `{value: ...}`, so that a key in it such as `grid` is not read as an axis.
        """
        return "value" in self.form and not isinstance(self.form["value"], dict)

    @property
    def has_mapping_value(self) -> bool:
        """Whether any of the values that it lists is a mapping."""
        if "value" in self.form:
            return isinstance(self.form["value"], dict)
        values = self.form.get("grid") or self.form.get("choice") or []
        return any(isinstance(value, dict) for value in values)


class ParametersReader:
    """Converts all parameters, and adds each mistake to `problems`.

    Attributes:
        entries: The converted parameters, in the order in which W&B varies them.
        groups: The keys that reach the script as one mapping.
        has_dotted_names: Whether some name has a dot that nests in our spec, though it does not for W&B.
    """

    def __init__(self, is_grid: bool, problems: list[Problem]) -> None:
        self._is_grid = is_grid
        self._problems = problems
        self.entries: list[Entry] = []
        self.groups: list[str] = []
        self.has_dotted_names = False

    def read(self, parameters: Node) -> None:
        """Fill `entries` and `groups` from the file's `parameters`."""
        for name, node in self._members("parameters", parameters):
            # A dotted name becomes a dotted key, unless it would nest under another name or has an empty part.
            # Then `protect_dots` writes its dots as %2E, which does not nest.
            parts = name.split(".")
            can_nest = "" not in parts and not any(parent in parameters.value for parent in parent_keys(name))
            key = ".".join(map(protect_dots, parts)) if can_nest else protect_dots(name)
            self.has_dotted_names |= "." in key
            entries = list(self._convert(name, key, node))
            # A nested group has entries beneath its key. Like a mapping value, it reaches the script as one mapping.
            if any(entry.key != key or entry.has_mapping_value for entry in entries):
                self.groups.append(key)
            if entries and not can_nest:
                entries[0].notes.append(f"%2E is a dot that does not nest. The script gets the name {name}.")
            self.entries += entries

    def _members(self, section_name: str, section: Node) -> Iterator[tuple[str, Node]]:
        """Yield the parameters in a section with their names. W&B runs a grid in the order of the names."""
        if not isinstance(section.value, dict) or not section.value:
            self._problems.append(section.origin.problem(f"{section_name} must map at least one name to its values."))
            return
        names = sorted(section.value) if self._is_grid else list(section.value)
        for name in names:
            node = section.value[name]
            if name.strip():
                yield name, node
            else:
                self._problems.append(node.origin.problem("a parameter needs a name."))

    def _convert(self, name: str, key: str, node: Node) -> Iterator[Entry]:
        """Yield the entry of a parameter, or all entries of a nested group of parameters.

        `name` is W&B's dotted name, which messages use, and `key` is the key under our `params`. A parameter with a
        mistake yields nothing, and the mistake is added to `problems`.
        """
        is_group = isinstance(node.value, dict) and "parameters" in node.value
        if is_group:
            other_keys = [other for other in node.value if other != "parameters"]
            if other_keys:
                message = f"{name} is a group, so it cannot also have {other_keys[0]}."
                self._problems.append(node.origin.problem(message))
            for member, child in self._members(f"{name}.parameters", node.value["parameters"]):
                yield from self._convert(f"{name}.{member}", f"{key}.{protect_dots(member)}", child)
            return
        try:
            converter = ParameterConverter(name, node)
            form = converter.convert(self._is_grid)
        except SpecError as error:
            self._problems += error.problems
            return
        if "value" in form:
            form["value"] = _protect_dots_in_keys(form["value"])
        for listing in form.keys() & {"grid", "choice"}:
            form[listing] = [_protect_dots_in_keys(value) for value in form[listing]]
        yield Entry(key=key, form=escape(form), origin=node.origin, notes=converter.notes)


def _protect_dots_in_keys(value: Any) -> Any:
    """Return a value in whose nested mappings no dot in a key is taken for nesting."""
    if isinstance(value, dict):
        return {protect_dots(name): _protect_dots_in_keys(item) for name, item in value.items()}
    return value
