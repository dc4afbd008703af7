"""Applies `metrics.patterns`, the user's regular expressions whose named groups are metrics."""

import functools
import re
from typing import NamedTuple

NAMED_GROUP = re.compile(r"(?<!\\)\(\?P?<(?![=!])(?P<name>[^<>]+)>")  # `(?P<name>` or `(?<name>`


class CompiledPattern(NamedTuple):
    """A pattern whose groups have names that Python accepts. A metric's name may hold any character."""

    regex: re.Pattern[str]
    metric_by_group: dict[str, str]


@functools.cache
def compile_pattern(pattern: str) -> CompiledPattern:
    """Compile one of the user's patterns, and rename the groups whose names are no identifiers. Raises re.error."""
    metric_by_group: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        metric = match["name"]
        group = metric if metric.isidentifier() else f"_group{len(metric_by_group)}"
        metric_by_group[group] = metric
        return f"(?P<{group}>"

    regex = re.compile(NAMED_GROUP.sub(rename, pattern))
    return CompiledPattern(regex=regex, metric_by_group=metric_by_group)


def find_mistake(pattern: str) -> str | None:
    """Return what is wrong with a pattern, in words that continue the pattern itself, or None if it is good."""
    try:
        compiled = compile_pattern(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        return f"is no regular expression: {getattr(error, 'msg', error)}"
    return None if compiled.metric_by_group else "has no named group, such as (?P<loss>[0-9.]+)"


class Patterns:
    """All of a spec's patterns. A group such as `val_loss` also stands for an objective such as `val/loss`.

    Attributes:
        names: The metrics that they can give.
    """

    def __init__(self, patterns: list[str], objectives: tuple[str, ...]) -> None:
        self._patterns = [compile_pattern(pattern) for pattern in patterns]
        self._objective_by_alias = {re.sub(r"\W", "_", objective): objective for objective in objectives}
        self._objective_by_alias |= {objective: objective for objective in objectives}
        self.names = {self._meant(name) for pattern in self._patterns for name in pattern.metric_by_group.values()}

    def find(self, line: str) -> dict[str, float]:
        """Return the metrics that the patterns find in a line. A group whose text is no number is left out."""
        metrics: dict[str, float] = {}
        for regex, metric_by_group in self._patterns:
            match = regex.search(line)
            if not match:
                continue
            for group, text in match.groupdict(default="").items():
                try:
                    number = float(text.strip().rstrip("%.,"))
                except ValueError:
                    continue
                metrics[self._meant(metric_by_group[group])] = number
        return metrics

    def _meant(self, name: str) -> str:
        """Return the objective that a group's name stands for, or else that name."""
        return self._objective_by_alias.get(name, name)
