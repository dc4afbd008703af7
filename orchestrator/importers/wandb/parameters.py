"""W&B's `parameters` to our `params` and `space`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import parent_keys
from orchestrator.importers.wandb.distributions import Parameter
from orchestrator.recipes.script.arguments import protect_dots
from orchestrator.spec.reading import Node, Origin
from orchestrator.spec.references import escape


@dataclass
class Entry:
    key: str  # under params
    form: dict[str, Any]
    origin: Origin
    notes: list[str]

    @property
    def constant(self) -> bool:
        """A mapping stays under `space`, where none of its keys can be taken for an axis form."""
        return "value" in self.form and not isinstance(self.form["value"], dict)


@dataclass
class Parameters:
    grid: bool
    problems: list[Problem]
    entries: list[Entry] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)  # the keys that reach the script as one mapping

    def read(self, node: Node) -> None:
        for name, child in self._members("parameters", node):
            # A dotted name is ours too, unless it would nest under another name or has an empty part.
            nests = "" not in name.split(".") and not any(parent in node.value for parent in parent_keys(name))
            key = ".".join(map(protect_dots, name.split("."))) if nests else protect_dots(name)
            count = len(self.entries)
            self._add(name, key, child)
            added = self.entries[count:]
            if any(entry.key != key or any(isinstance(x, dict) for x in _options(entry.form)) for entry in added):
                self.groups.append(key)
            if added and not nests:
                added[0].notes.append(f"%2E is a dot that does not nest. The script gets the name {name}.")

    def _members(self, name: str, node: Node) -> Iterator[tuple[str, Node]]:
        if not isinstance(node.value, dict) or not node.value:
            self.problems.append(node.origin.problem(f"{name} must map at least one name to its values."))
            return
        for member, child in sorted(node.value.items()) if self.grid else node.value.items():  # W&B's grid order
            if member.strip():
                yield member, child
            else:
                self.problems.append(child.origin.problem("a parameter needs a name."))

    def _add(self, name: str, key: str, node: Node) -> None:
        if isinstance(node.value, dict) and "parameters" in node.value:
            if others := [other for other in node.value if other != "parameters"]:
                self.problems.append(node.origin.problem(f"{name} is a group, so it cannot also have {others[0]}."))
            for member, child in self._members(f"{name}.parameters", node.value["parameters"]):
                self._add(f"{name}.{member}", f"{key}.{protect_dots(member)}", child)
            return
        try:
            parameter = Parameter(name, node)
            form = parameter.form(self.grid)
        except SpecError as error:
            self.problems += error.problems
            return
        for word in form.keys() & {"grid", "choice", "value"}:
            form[word] = _protect(form[word]) if word == "value" else [_protect(item) for item in form[word]]
        self.entries.append(Entry(key, escape(form), node.origin, parameter.notes))


def _options(form: dict[str, Any]) -> list[Any]:
    return [form["value"]] if "value" in form else form.get("grid") or form.get("choice") or []


def _protect(value: Any) -> Any:
    return {protect_dots(name): _protect(item) for name, item in value.items()} if isinstance(value, dict) else value
