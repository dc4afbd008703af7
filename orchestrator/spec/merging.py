"""Reads a spec and its overrides into one Document: the spec over what it extends, and the overrides over that."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import reading
from orchestrator.spec.document import Document
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reading import OVERRIDE_SOURCE, locate
from orchestrator.spec.references import Resolver

Source = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


def read_document(source: Source, overrides: Overrides = ()) -> Document:
    """Read a spec and merge it with its overrides.

    Args:
        source: A file, `-` for standard input, inline JSON or a mapping.
        overrides: Texts of the form `KEY=VALUE`, or a mapping.
    """
    root, path = _read_root(source)
    if isinstance(overrides, Mapping):
        layer = reading.from_python(overrides, Origin(source=OVERRIDE_SOURCE, line=1, folder=Path.cwd()))
        document = merge(root, path, [layer])
        # One node for each key, as texts give them, so that some can be handed on to needed sweeps.
        document.overrides = [Node({key: node}, layer.origin) for key, node in layer.value.items()]
        return document

    texts = [overrides] if isinstance(overrides, str) else overrides
    layers: list[Node] = []
    problems: list[Problem] = []
    for number, text in enumerate(texts, start=1):
        try:
            layers.append(reading.read_override(text, number))
        except SpecError as error:
            problems += error.problems
    document = merge(root, path, layers)
    document.problems += problems
    return document


def _read_root(source: Source) -> tuple[Node, Path | None]:
    """Return the tree of a spec, and its path if it is a file."""
    working_folder = Path.cwd()
    if isinstance(source, Mapping):
        return reading.from_python(source, Origin(source="<spec>", line=1, folder=working_folder)), None
    if source == "-":
        return reading.read_file(None), None
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return reading.read_text(source, "<inline>", working_folder), None
    path = locate(str(source), working_folder)
    return reading.read_file(path), path


def merge(root: Node, path: Path | None, overrides: list[Node]) -> Document:
    """Return the document of a spec with its overrides. `path` is the file that `root` was read from, if any.

    The recipe says in which keys null is a value, but any layer may name the recipe. So the layers are merged as for a
    recipe with all defaults, and merged again in the rare case that the real recipe reads one of their nulls otherwise.
    """
    document = _merge_layers(root, path, overrides, recipe_name=None)
    document.recipe_name = _recipe_name(document)
    if any(document.keeps_null(key) != Recipe.keys.keeps_null(key) for key in document.null_keys):
        return _merge_layers(root, path, overrides, document.recipe_name)
    return document


def _merge_layers(root: Node, path: Path | None, overrides: list[Node], recipe_name: str | None) -> Document:
    """Add the spec and then each override to a new document. A mistake in an override is noted and not raised."""
    document = Document(
        origin=root.origin,
        stem=path.stem if path else None,
        path=path.resolve() if path else None,
        overrides=overrides,
        recipe_name=recipe_name,
    )
    chain = (document.path,) if document.path else ()
    for override in overrides:
        document.note_needed_names(override)
    document.add(root, chain)
    for override in overrides:
        try:
            document.add(override, chain)
        except SpecError as error:
            document.problems += error.problems
    return document


def _recipe_name(document: Document) -> str | None:
    """Return the text that `recipe` holds or refers to, or None if there is none. Loading reports what is wrong."""
    if "recipe" not in document.settings:
        return None
    try:
        name = Resolver(document.settings, defaults={}).value("recipe")
    except SpecError:
        return None
    return name if isinstance(name, str) else None
