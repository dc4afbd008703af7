"""Tells from its source what a Python program may read, where its interpreter could not be watched.

That is so for one that is started with `-I` or `-E`, or without our start-up folder on its PYTHONPATH.
"""

import ast
import os
import re
from collections.abc import Iterator

from orchestrator.trial import audit, overlay
from orchestrator.trial.dependencies import named
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.reads import Access

VARIABLE = re.compile(rb"""(?:environ(?:\.get\(|\[)|getenv\()\s*["'](\w+)["']""")
SOURCE_FOLDER = "src"  # where many projects keep their packages


def accesses_in_source(path: str, place: Place) -> Iterator[Access]:
    """Yield an event for each local module that a file imports, and for each file and variable that it spells out."""
    source = overlay.on_disk(path) or b""
    for name in VARIABLE.findall(source):
        yield Access(kind=audit.ASKED, subject=name.decode(), detail="")
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    folder = os.path.dirname(path)
    search_path = (folder, place.root, place.folder, f"{place.folder}/{SOURCE_FOLDER}")
    for node in ast.walk(tree):
        for word in _paths_meant_by(node, search_path):
            for access in named.path_accesses(word, place.folder):
                if access.kind == audit.OPENED:
                    yield access


def _paths_meant_by(node: ast.AST, search_path: tuple[str, ...]) -> Iterator[str]:
    """Yield the paths that a piece of code may stand for. The first of `search_path` is the folder of its own file."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Import | ast.ImportFrom):
        package = getattr(node, "module", None) or ""
        level = getattr(node, "level", 0)
        folders = [os.path.join(search_path[0], *[".."] * (level - 1))] if level else search_path
        for alias in node.names:
            parts = [part for part in f"{package}.{alias.name}".split(".") if part]
            for folder in folders:
                for length in range(1, len(parts) + 1):
                    stem = os.path.join(folder, *parts[:length])
                    yield from (f"{stem}.py", f"{stem}/__init__.py")
