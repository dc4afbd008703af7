"""`sweep compare`: what differs between sweeps, and their winners side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.core.formatting import format_table, format_usage, printable
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.core.values import exact_json, flatten, format_param, format_value, is_number, is_within, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings

PLACES = ("name", "store", "tracking")  # they change no result
MOST_METRICS = 8


def _differing(trees: Sequence[dict[str, Any] | None]) -> dict[str, list[Any]]:
    """A key that a tree lacks is None there. A sweep without a winner has no say."""
    present = [tree for tree in trees if tree is not None]
    keys = dict.fromkeys(key for tree in present for key in tree)
    differ = (key for key in keys if len({exact_json(tree.get(key)) for tree in present}) > 1)
    return {key: [(tree or {}).get(key) for tree in trees] for key in differ}


def _written(results: SweepOutcome) -> dict[str, Any]:
    keys = {key: x for key, x in flatten({**results.spec, "space": None}).items() if not is_within(key, PLACES)}
    return keys | {f"space.{key}": axis for key, axis in results.spec.get("space", {}).items()}


class Comparison:
    def __init__(self, sweeps: Sequence[SweepOutcome]) -> None:
        self.sweeps, names = sweeps, Counter(results.name for results in sweeps)
        self.names = [x.name if names[x.name] == 1 else x.store.address for x in sweeps]
        self._winners: list[TrialRecord | None] = [x.ranking.best.trial if x.ranking.best else None for x in sweeps]
        self.specs = _differing([_written(results) for results in sweeps])
        self.winners = _differing([self._config(x) if x else None for x in self._winners])
        if len({results.spec.get("recipe") for results in sweeps}) > 1:  # each has its own keys and defaults
            self.winners = _differing([x.params if x else None for x in self._winners])
        self.warnings = list(self._doubts())

    @staticmethod
    def _config(winner: TrialRecord) -> dict[str, Any]:
        return {key: x for key, x in (flatten(winner.config) | winner.params).items() if x not in ({}, [])}

    def _doubts(self) -> Iterator[str]:
        if len({exact_json([x.model_dump(exclude={"target"}) for x in own.objectives]) for own in self.sweeps}) > 1:
            yield "The objectives differ, so the scores cannot be compared."
        for key, contents in _differing([winner.inputs if winner else None for winner in self._winners]).items():
            if len(set(filter(None, contents))) > 1:
                yield f"The winners' {key} differs in content, so a gap may come from that."
        if len({winner.ran_on for winner in self._winners if winner}) > 1:
            yield "The winners ran on different devices or precisions."
        for name, results, winner in zip(self.names, self.sweeps, self._winners, strict=True):
            if any(record.state in UNFINISHED for record in results.records):
                yield f"{name} has unfinished trials, so its winner may change."
            if winner and winner.changes:
                yield f"{name}: the winner's values changed in mid-run, and those shown are its first."
            yield from (f"{name}: {text}" for text in results.warnings)

    def to_json(self) -> dict[str, Any]:
        sweeps = [
            {
                "name": results.name,
                "address": results.store.address,
                "objective": [objective.metric for objective in results.objectives],
                "score": findings.best_score(results),
                "best": results.row(results.ranking.best) if results.ranking.best else None,
                "trials": findings.states(results),
                "compute": results.compute,
            }
            for results in self.sweeps
        ]
        return dict(
            json_safe({"sweeps": sweeps, "spec": self.specs, "winners": self.winners, "warnings": self.warnings})
        )

    def text(self) -> str:
        sweeps, reports = self.sweeps, [x.ranking.best.report if x.ranking.best else None for x in self.sweeps]
        rows = [["trials", *map(findings.tally, sweeps)]]
        rows += [["compute", *(format_usage(x.compute["device_hours"], x.compute["cost"]) for x in sweeps)]]
        rows += [["winner", *(x.best or "none" for x in sweeps)], ["score", *map(findings.best_score_text, sweeps)]]
        goals = {objective.metric for results in sweeps for objective in results.objectives}
        metrics = _differing([report.metrics if report else None for report in reports])
        others = [name for name in metrics if name not in goals or len(goals) > 1][:MOST_METRICS]
        rows += [[name, *(format_value(x) if is_number(x) else "-" for x in metrics[name])] for name in others]
        parts = [self._table("The specs differ in", self.specs), self._table("The winners differ in", self.winners)]
        parts += [format_table(["", *self.names], rows), "\n".join(f"Warning: {printable(x)}" for x in self.warnings)]
        return "\n\n".join(filter(None, parts))

    def _table(self, title: str, found: dict[str, list[Any]]) -> str:
        rows = [
            [key, *("-" if x is None else _end(format_param(key, x, 1000)) for x in own)] for key, own in found.items()
        ]
        return format_table([title, *self.names], rows) if rows else f"{title} nothing."


def _end(text: str, width: int = 60) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= width else f"{text[: width // 3]}…{text[-2 * width // 3 :]}"
