"""Defines the error that names the key which settles it, and spells the values that a user can paste."""

import json
import re
from collections.abc import Iterable

from orchestrator.core.errors import TrialError

PLAIN_NAME = re.compile(r"-?\w[\w.-]*")


class Refusal(TrialError):
    """The data or the saved model cannot be used until the spec says more. `sweep plan` reports it at `key`."""

    def __init__(self, message: str, key: str = "data") -> None:
        super().__init__(message)
        self.key = key


def yaml_list(names: Iterable[str]) -> str:
    """Return the names as a list that can be pasted into a spec."""
    return f"[{', '.join(map(_yaml_text, names))}]"


def _yaml_text(name: str) -> str:
    is_plain = PLAIN_NAME.fullmatch(name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=False)
