"""Keeps values from the environment out of what is stored or printed."""

import json
import re
from collections.abc import Mapping
from typing import Any

SHORTEST_SECRET = 6  # characters. Hiding a shorter value, such as 1 or true, would blot out ordinary text


class Redactor:
    """Replaces each secret by its reference, such as `${env:TOKEN}`. It is false if there is nothing to hide."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        """`secrets` maps each reference to the value that it stands for."""
        self._references: dict[str, str] = {}
        for reference, value in secrets.items():
            for spelling in _spellings(value):
                if len(spelling) >= SHORTEST_SECRET:
                    self._references[spelling] = reference
        # A pattern takes the first alternative that matches, and one secret may begin with another.
        longest_first = sorted(self._references, key=len, reverse=True)
        self._pattern = re.compile("|".join(re.escape(spelling) for spelling in longest_first))

    def __bool__(self) -> bool:
        return bool(self._references)

    def __call__(self, value: Any) -> Any:
        """Return a text, or nested dicts and lists of texts, without the secrets."""
        if not self:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._references[match[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value


def _spellings(secret: str) -> list[str]:
    """Return the forms in which a secret may be printed: as it is, escaped by repr or JSON, and line by line."""
    return [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *secret.splitlines()]


def without_password(address: str) -> str:
    """Return a URL without the user name and the password in it."""
    return re.sub(r"//[^/]*@", "//", address)
