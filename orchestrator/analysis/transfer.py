"""Where a grid crosses a size with a setting: each size's best value, and whether it stays put."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.range_advice import buys_compute
from orchestrator.analysis.scaling.ladder import amount
from orchestrator.analysis.sweep_analysis import Analysis, params_of, stopped_early
from orchestrator.core.formatting import Table, format_params
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.scoring.ranking import ScoredConfiguration
from orchestrator.core.values import exact_json, format_value, is_within
from orchestrator.outcomes.stored_axes import Dimension

MOST = 8  # crossings that are shown


@dataclass
class Crossing:
    """One setting against the size, with the rest of the grid's choices held."""

    axis: Dimension
    held: dict[str, Any]
    sizes: list[
        tuple[dict[str, Any], dict[float, ScoredConfiguration]]
    ]  # smallest first, each with its values, best first

    @property
    def best(self) -> list[float]:
        return [next(iter(tried)) for _, tried in self.sizes]

    @property
    def steps(self) -> int:
        """How far the best value moves on its grid."""
        places = [sorted(set(self.axis.values)).index(value) for value in self.best]
        return max(places) - min(places)

    def is_at_edge(self, value: float) -> bool:
        return len(set(self.axis.values)) > 2 and value in (min(self.axis.values), max(self.axis.values))


def _order(group: ScoredConfiguration, axes: list[Dimension]) -> list[float]:
    """By what it reported, or else by its sizes, or else as the spec lists them."""
    metrics, params = group.members[0].trial.reports[-1].metrics, params_of(group)
    own = [(axis, params[axis.key]) for axis in axes if axis.applies(params)]
    listed = [axis.values.index(x) if x in axis.values else 0 for axis, x in own]
    return [metrics.get(PARAMETERS, 0), metrics.get(TOKENS, 0), *(amount(x) or 0 for _, x in own), *listed]


def crossings(analysis: Analysis) -> list[Crossing]:
    if len(analysis.results.objectives) > 1:
        return []
    axes = [x for x in analysis.dimensions if x.compared and x.key != "seed" and not is_within(x.key, "resources")]
    large = [x for x in axes if not x.label and (x.varies or x.path) and buys_compute(analysis, x)]
    labels = {x.path[0][0] for x in large if x.path}  # variants that each set a size
    sizes = list(dict.fromkeys([*labels, *(x.key for x in large if not x.path)]))
    rest = [x for x in axes if x.varies and not x.path and x.key not in sizes]
    whole = [x for x in analysis.configurations if x.mean and not stopped_early(x.members[0].trial)] if sizes else []
    choice_keys, found = [x.key for x in rest if not x.numeric], []
    for axis in (x for x in rest if x.numeric):
        held: dict[str, Crossing] = {}
        by_size: dict[tuple[str, str], dict[float, ScoredConfiguration]] = {}
        for group in (x for x in whole if params_of(x).get(axis.key) in axis.values and not x.members[0].was_mutated):
            params = params_of(group)
            choices = {key: params[key] for key in choice_keys if key in params}
            size = {key: params[key] for key in sizes if key in params}
            if (name := (exact_json(choices), exact_json(size))) not in by_size:
                crossing = held.setdefault(name[0], Crossing(axis, choices, []))
                crossing.sizes.append((size, by_size.setdefault(name, {})))
            by_size[name].setdefault(params[axis.key], group)
        for _, crossing in sorted(held.items()):
            crossing.sizes = [item for item in crossing.sizes if len(item[1]) > 1]
            crossing.sizes.sort(
                key=lambda item: _order(next(iter(item[1].values())), [*large, *(x for x in axes if x.key in labels)])
            )
            found += [crossing] * (len(crossing.sizes) > 1)
    return found[:MOST]


def loss_of(group: ScoredConfiguration) -> float:
    assert group.mean
    return group.mean[0]


def _cost_of_copying(crossing: Crossing, tried: dict[float, ScoredConfiguration]) -> str:
    """Of the smallest size's value, against this size's own best."""
    if not (copied := tried.get(crossing.best[0])):
        return "no whole run"
    best = loss_of(next(iter(tried.values())))
    return f"{(loss_of(copied) - best) / abs(best):.1%}" if best else format_value(loss_of(copied))


def tables(analysis: Analysis, rows: int) -> Iterator[Table]:
    objective = analysis.results.objectives[0]
    for crossing in analysis.crossings:
        keys, lines = list(dict.fromkeys(key for size, _ in crossing.sizes for key in size)), []
        for (size, tried), best in list(zip(crossing.sizes, crossing.best, strict=True))[:rows]:
            cells = [
                format_value(best) + " (edge)" * crossing.is_at_edge(best),
                format_value(objective.sign * loss_of(tried[best])),
            ]
            lines.append(
                [*(format_value(size.get(key, "-"), 40) for key in keys), *cells, _cost_of_copying(crossing, tried)]
            )
        header = [*keys, f"best {crossing.axis.key}", objective.metric, "cost of the smallest's value"]
        yield Table(
            f"The best {crossing.axis.key} at each size{held_text(crossing)}", header, lines, len(crossing.sizes)
        )


def held_text(crossing: Crossing) -> str:
    return f", with {format_params(crossing.held)}" * bool(crossing.held)


def verdicts(analysis: Analysis) -> Iterator[str]:
    for crossing in analysis.crossings:
        best, (first, _), (last, tried) = crossing.best, crossing.sizes[0], crossing.sizes[-1]
        start = (
            f"From {format_params(first)} to {format_params(last)}{held_text(crossing)}, the best {crossing.axis.key}"
        )
        if not crossing.steps:
            text = f"{start} stays put at {format_value(best[0])}."
        elif crossing.steps == 1:
            text = f"{start} stays within one step of its grid, {format_value(min(best))} to {format_value(max(best))}."
        else:
            text = f"{start} moves by {crossing.steps} steps of its grid, between {format_value(min(best))} and {format_value(max(best))}."
        if best[0] != best[-1] and best[0] in tried:
            text += f" The smallest's value costs the largest {_cost_of_copying(crossing, tried)}."
        yield text + " Some are at the grid's edge, and may lie beyond it." * any(map(crossing.is_at_edge, best))
