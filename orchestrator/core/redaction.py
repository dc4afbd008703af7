"""Keeps values from the environment out of what is stored or printed."""

import json
import re
from collections.abc import Mapping
from typing import Any

SHORTEST = 6  # a shorter value, such as 1 or true, would blot out ordinary text


class Redactor:
    """Replaces each secret by its reference, also where it was quoted by repr or JSON."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._references = {
            spelling: reference
            for reference, value in secrets.items()
            for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1], *value.splitlines())
            if len(spelling) >= SHORTEST
        }
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._references, key=len, reverse=True))))

    def __bool__(self) -> bool:
        return bool(self._references)

    def __call__(self, value: Any) -> Any:
        if not self:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._references[found[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


def without_password(address: str) -> str:
    return re.sub(r"//[^/]*@", "//", address)
