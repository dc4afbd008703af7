"""MLflow's rules for names."""

import functools
import posixpath
import re

from orchestrator.core.values import digest

LONGEST = 240


@functools.lru_cache(maxsize=65536)
def legal(name: str) -> str:
    """A legal name stays. Any other gets a digest of itself, so that `pass@1` and `pass#1` stay apart."""
    cleaned = re.sub(r"[^/\w.\- :]", "_", name)
    if posixpath.normpath(cleaned) != cleaned or cleaned.startswith(("/", "..")) or cleaned == ".":
        cleaned = re.sub(r"[/.]", "_", cleaned)
    return name if cleaned == name and 0 < len(name) <= LONGEST else f"{cleaned[: LONGEST - 7]}-{digest(name, 6)}"
