"""Works out where in a config file each param belongs, and which params cannot be meant as they are written."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.core.values import flatten
from orchestrator.recipes.script.arguments import restore_dots
from orchestrator.recipes.script.config_files.formats import Change, KeyPath, Outline

INDEX_IN_BRACKETS = re.compile(r"\[(\d+)\]")
WORD_IN_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
SHORTEST_MISSPELT_WORD = 4  # shorter words often differ by one letter on purpose, as in top_k and top_p


class Misplaced(Exception):
    """A param has no place in the file. The text continues the sentence "params.NAME ...", and says FILE for that."""


def changes_for(outline: Outline, params: Mapping[str, Any]) -> list[Change]:
    """Return the changes that merge the params into a file, at any depth. Raises Misplaced if one does not fit."""
    values: dict[KeyPath, Any] = {}
    for name, value in flatten(params).items():
        path, new_keys = locate(outline, name)
        if new_keys:
            section = values.setdefault(path, {})
            for key in new_keys[:-1]:
                section = section.setdefault(key, {})
            section[new_keys[-1]] = value
        elif value != {} or not isinstance(_value_at(outline, path), dict):  # an empty mapping has nothing to merge
            values[path] = value
    return [Change(path=path, value=value) for path, value in values.items()]


def locate(outline: Outline, name: str) -> tuple[KeyPath, list[str]]:
    """Return the path of a param in the file, and the further keys beneath that for which there is no section yet.

    `name` is dotted, and may have list indexes as in `layers.0.size` or `layers[0].size`. Raises Misplaced.
    """
    parts = [restore_dots(part) for part in INDEX_IN_BRACKETS.sub(r".\1", name).split(".")]
    path: KeyPath = ()
    node: object = outline
    while parts and node is not None:
        if isinstance(node, dict):
            key, parts = _next_key(node, parts)
            path = (*path, key)
            node = node.get(key)
        elif isinstance(node, list):
            if not parts[0].isdecimal() or int(parts[0]) >= len(node):
                indexes = f"by an index from 0 to {len(node) - 1}, or " if node else ""
                raise Misplaced(f"lies inside {dotted(path)}, which is a list in FILE. Set it {indexes}as a whole.")
            index = int(parts.pop(0))
            path = (*path, index)
            node = node[index]
        else:
            raise Misplaced(
                f"lies inside {dotted(path)}, which is a single value in FILE. Write a mapping or null there."
            )
    return path, parts


def _next_key(section: Outline, parts: list[str]) -> tuple[str, list[str]]:
    """Return the key of a section that a name leads to, and the rest of the name. The file's keys may hold dots."""
    for count in range(len(parts), 0, -1):
        key = ".".join(parts[:count])
        if key in section:
            return key, parts[count:]
    siblings_are_dotted = any(key.startswith(f"{parts[0]}.") for key in section)
    return (".".join(parts), []) if siblings_are_dotted else (parts[0], parts[1:])


def _value_at(outline: Outline, path: KeyPath) -> Any:
    node: Any = outline
    for key in path:
        node = node.get(key) if isinstance(node, dict) else node[key]
    return node


def dotted(path: Sequence[str | int]) -> str:
    """Return a path as a spec writes it."""
    return ".".join(map(str, path))


def entries(node: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield the path and the value of everything beneath a node of an outline, sections and lists included."""
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*path, key), item
            yield from entries(item, (*path, key))


def key_probably_meant(outline: Outline, name: str) -> str | None:
    """Return the file's key that a param misspells or names without its section, or None if there is no such key."""
    path, new_keys = locate(outline, name)
    section = _value_at(outline, path[:-1])
    if not isinstance(section, dict) or path[-1] in section:
        return None
    for key in section:
        if _is_misspelling(str(path[-1]), key):
            return dotted([*path[:-1], key, *new_keys])
    ending = (path[-1], *new_keys)
    for deeper_path, _ in entries(section):
        is_in_a_list = any(isinstance(key, int) for key in deeper_path)
        if deeper_path[-len(ending) :] == ending and not is_in_a_list:
            return dotted([*path[:-1], *deeper_path])
    return None


def _is_misspelling(name: str, key: str) -> bool:
    """Tell whether two names differ only in case and separators, or by one slip in a word that is not short.

    Mere likeness is no sign of a mistake, since programs have options such as eval_steps and save_steps.
    """
    name_words = [word.lower() for word in WORD_IN_A_NAME.findall(name)]
    key_words = [word.lower() for word in WORD_IN_A_NAME.findall(key)]
    if not name.isascii() or not name_words or key.startswith("_"):
        return False
    if "".join(name_words) == "".join(key_words):
        return True
    if len(name_words) != len(key_words):
        return False
    differing = [(ours, theirs) for ours, theirs in zip(name_words, key_words, strict=True) if ours != theirs]
    if len(differing) != 1:
        return False
    shorter, longer = sorted(differing[0], key=len)
    if not longer.isalpha():
        return False
    if len(longer) < SHORTEST_MISSPELT_WORD:
        return len(shorter) > 1 and re.sub(r"(.)\1", r"\1", longer) == shorter  # only a doubled letter counts
    return _differ_by_one_slip(shorter, longer)


def _differ_by_one_slip(shorter: str, longer: str) -> bool:
    """Tell whether one word becomes the other by adding or replacing a letter, or by swapping two neighbours."""
    if len(shorter) != len(longer):
        return any(longer[:index] + longer[index + 1 :] == shorter for index in range(len(longer)))
    wrong = [index for index in range(len(longer)) if shorter[index] != longer[index]]
    are_neighbours = len(wrong) == 2 and wrong[1] == wrong[0] + 1
    return len(wrong) == 1 or (are_neighbours and sorted(shorter) == sorted(longer))
