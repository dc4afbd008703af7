"""Names the metrics that come beside the objectives, and explains an objective that never comes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from orchestrator.core.config import did_you_mean
from orchestrator.core.metric_names import COUNTERS
from orchestrator.recipes.capture.choice import PHASES
from orchestrator.recipes.capture.readings import MAX_CACHED_LAYOUTS, Field, Label, Layout

MAX_LISTED_NAMES = 50


class Routes(NamedTuple):
    """Says where each number of a layout goes. The integers are indexes into a reading's numbers."""

    objectives: list[tuple[int, Field]]
    others: list[tuple[str, int]]  # with the name under which each is recorded
    near_objectives: list[Field]  # those whose name differs from an objective's only in case and punctuation


class MetricNames:
    """Makes sure that no recorded name mixes the values of different sources or phases.

    Attributes:
        by_source: The names that each source has given.
    """

    def __init__(self, objectives: tuple[str, ...], sources: Iterable[str], redact: Callable[[str], str]) -> None:
        """Values from other `sources` are left out. `redact` hides secrets in a name."""
        self.by_source: dict[str, set[str]] = defaultdict(set)
        self._objectives = objectives
        self._objective_by_letters = {_letters(objective): objective for objective in objectives}
        self._sources = frozenset(sources)
        self._redact = redact
        self._owners: dict[str, Label] = {}  # the first label with which each name came
        self._routes: dict[Layout, Routes] = {}
        self._near_counts: Counter[str] = Counter()

    def routes(self, layout: Layout) -> Routes:
        """Return where the numbers of a layout go."""
        routes = self._routes.get(layout)
        if routes is None:
            if len(self._routes) >= MAX_CACHED_LAYOUTS:
                self._routes.clear()
            routes = self._routes[layout] = self._find_routes(layout)
        return routes

    def _find_routes(self, layout: Layout) -> Routes:
        """Give each metric its name.

        A name belongs to the source and the phase that first gave it. A value from another source is left out, and one
        from another phase gets that phase as a prefix, as in `train loss`. `step` is no metric, unless it is an
        objective.
        """
        fields = [(index, field) for index, field in enumerate(layout.fields) if field.label.source in self._sources]
        routes = Routes(objectives=[], others=[], near_objectives=[])
        routes.objectives.extend((index, field) for index, field in fields if field.name in self._objectives)
        for index, field in sorted(fields, key=lambda item: PHASES.index(item[1].label.phase)):
            name = field.name
            label = field.label
            self.by_source[label.source].add(name)
            if name in self._objectives or name == "step" or label.rank:
                continue
            if _letters(name) in self._objective_by_letters:
                routes.near_objectives.append(field)
            owner = label if name.lower() in COUNTERS else self._owners.setdefault(name, label)
            if label.phase not in ("", owner.phase):
                name = f"{label.phase} {name}"
            if owner.source == label.source and name not in self._objectives:
                routes.others.append((self._redact(name), index))
        return routes

    def likely_objective(self, field: Field) -> str | None:
        """Return the objective that a metric of almost that name may be meant as, the second time that it comes."""
        self._near_counts[field.name] += 1
        objective = self._objective_by_letters[_letters(field.name)]
        has_come = any(objective in names for names in self.by_source.values())
        return objective if self._near_counts[field.name] == 2 and not has_come else None

    def explain_missing(self, objective: str) -> str:
        """Return the error for a trial that never gave an objective. It continues a subject such as "The script"."""
        sentences = [f"did not report its objective, {objective}."]
        known_names: set[str] = set()
        for source, names in self.by_source.items():
            known_names.update(names)
            sentences.append(f"From {source}: {', '.join(sorted(names)[:MAX_LISTED_NAMES])}.")
        return " ".join(sentences) + did_you_mean(objective, known_names)


def _letters(name: str) -> str:
    """Return a name in lower case and without punctuation."""
    return re.sub(r"[\W_]", "", name.lower())
