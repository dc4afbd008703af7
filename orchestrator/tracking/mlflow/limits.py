"""Fits names and values to what MLflow accepts."""

import functools
import json
import posixpath
import re

from orchestrator.core.values import digest

MAX_NAME_LENGTH = 240
MAX_PARAM_LENGTH = 6000
MAX_TAG_LENGTH = 5000  # on older servers
DIGEST_LENGTH = 6


@functools.lru_cache(maxsize=65536)
def legal_name(name: str) -> str:
    """Return a name that MLflow accepts for a metric, a param or a tag.

    A legal name stays as it is. Any other ends with a digest of itself, so that `pass@1` and `pass#1` stay apart.
    """
    cleaned = re.sub(r"[^/\w.\- :]", "_", name)
    # MLflow's file store uses a name as a path, so it must be a plain relative one.
    if posixpath.normpath(cleaned) != cleaned or cleaned.startswith(("/", "..")) or cleaned == ".":
        cleaned = re.sub(r"[/.]", "_", cleaned)
    if cleaned == name and 0 < len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = f"-{digest(name, DIGEST_LENGTH)}"
    return cleaned[: MAX_NAME_LENGTH - len(suffix)] + suffix


def value_text(key: str, value: object, max_length: int) -> str:
    """Return the value of a param or a tag as text, cut to a length. Lists and mappings become JSON."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    if key == "sweep.error":  # a traceback ends with its cause
        return text[-max_length:]
    return text[:max_length]
