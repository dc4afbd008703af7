"""Lets a recipe give a shared section other defaults."""

from typing import Any

from pydantic import create_model

from orchestrator.core.config import Section, key


def with_defaults(base: type[Section], **defaults: object) -> Any:
    """Return a subclass of a section that differs only in these defaults.

    The result is typed as Any, because a type checker cannot follow a class that is made at run time.
    """
    fields: dict[str, Any] = {}
    for name, default in defaults.items():
        field = base.model_fields[name]
        fields[name] = (field.rebuild_annotation(), key(default, field.description or ""))
    return create_model(base.__name__, __base__=base, **fields)
