"""A script's calls to torch.save. Their file may be shared with other trials, so weights get a spare of their own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from . import channel, trainers
from .wrapping import watch


def _holds_weights(value: Any, depth: int = 2) -> bool:
    """A module, or what its `state_dict` gave. Tensors alone may be a cache of data."""
    if isinstance(value, (Mapping, list, tuple)) and not hasattr(value, "_metadata"):
        items = list(value.values()) if isinstance(value, Mapping) else value
        return depth > 0 and any(_holds_weights(item, depth - 1) for item in items[:100])
    return isinstance(value, Mapping) or hasattr(value, "named_parameters")


def _spare_for(path: str) -> str | None:
    spares = os.environ.get("SWEEP_SPARES")
    if not spares or not channel.is_first_rank() or trainers.is_training():  # their loops are followed exactly
        return None
    roots = (os.path.dirname(spares), os.getcwd(), os.path.dirname(os.path.dirname(path)))
    root = next(root for root in roots if os.path.commonpath([root, path]) == root)
    return os.path.join(spares, os.path.relpath(path, root))


def torch_save(module: Any) -> None:
    plain = module.save

    def saving(obj: Any, f: Any, **_: Any) -> Iterator[dict[str, Any]]:
        if not isinstance(name := f if isinstance(f, os.PathLike) else getattr(f, "name", f), (str, os.PathLike)):
            return
        if spare := _holds_weights(obj) and _spare_for(os.path.abspath(name)):
            os.makedirs(os.path.dirname(spare), exist_ok=True)
            try:
                plain(obj, spare)
            except Exception:  # half a file would pass for weights
                with contextlib.suppress(OSError):
                    os.unlink(spare)
                raise
        yield {"kind": "wrote", "path": os.path.abspath(name)}

    watch(module, "save", saving, before=True)
