"""`metrics.patterns`: regular expressions whose named groups are metrics."""

import contextlib
import functools
import re
from collections.abc import Iterator

GROUP = re.compile(r"(?<!\\)\(\?P?<(?![=!])([^<>]+)>")


@functools.cache
def compiled(pattern: str) -> tuple[re.Pattern[str], dict[str, str]]:
    """With the metric of each group, since those may hold characters that Python's groups may not. Raises re.error."""
    names: dict[str, str] = {}

    def rename(found: re.Match[str]) -> str:
        names[group := found[1] if found[1].isidentifier() else f"_group{len(names)}"] = found[1]
        return f"(?P<{group}>"

    return re.compile(GROUP.sub(rename, pattern)), names


def mistake(pattern: str) -> str | None:
    try:
        return None if compiled(pattern)[1] else "has no named group, such as (?P<loss>[0-9.]+)"
    except (re.error, RecursionError, OverflowError) as error:
        return f"is no regular expression: {getattr(error, 'msg', error)}"


class Patterns:
    def __init__(self, patterns: list[str], objectives: tuple[str, ...]) -> None:
        self._patterns = [compiled(pattern) for pattern in patterns]
        self._meant = {re.sub(r"\W", "_", name): name for name in objectives} | {name: name for name in objectives}
        self.names = {self._meant.get(x, x) for _, names in self._patterns for x in names.values()}

    def find(self, line: str) -> Iterator[tuple[str, float]]:
        for pattern, names in self._patterns:
            for group, text in found.groupdict().items() if (found := pattern.search(line)) else ():
                with contextlib.suppress(ValueError):
                    number = float((text or "").strip().rstrip("%.,"))
                    yield self._meant.get(names[group], names[group]), number
