"""The figures that set choices side by side: the cells, the means over seeds, and the Pareto front."""

from collections.abc import Sequence
from typing import Any

from orchestrator.analysis import intervals
from orchestrator.analysis.sweep_analysis import Analysis, Cell, params_of, stopped_early
from orchestrator.core.scoring.ranking import ScoredConfiguration
from orchestrator.core.values import format_param
from orchestrator.reporting import findings
from orchestrator.reporting.report import drawing
from orchestrator.reporting.report.drawing import BEST_MARKER, BLUE, GREY, Figure, describe, label

DOTS = 100  # beside each row


def _name(params: dict[str, Any]) -> str:
    parts = [f"{label(key.removeprefix('params.'), 24)}={label(format_param(key, x), 24)}" for key, x in params.items()]
    lines = ["  ".join(parts[at : at + 2]) for at in range(0, min(len(parts), 4), 2)]
    return "<br>".join(lines) + " …" * (len(parts) > 4)


def _rows(
    analysis: Analysis, rows: Sequence[tuple[str, ScoredConfiguration, list[float]]], names: tuple[str, str]
) -> Figure:
    """For each row a mean with its interval, among dots. All are losses of the first objective."""
    objective = analysis.results.objectives[0]
    leads = [objective.sign * group.mean[0] for _, group, _ in rows if group.mean]
    dots = [(at, objective.sign * loss) for at, row in enumerate(rows) for loss in drawing.sample(row[2], DOTS)]
    bounds = [
        intervals.interval([x[0] for x in group.samples]) if group.samples[1:] else [0, 0] for _, group, _ in rows
    ]
    places = list(range(len(rows)))
    others = {"x": [x for _, x in dots], "y": [at for at, _ in dots], "name": names[1], "hoverinfo": "x"}
    means = {"x": leads, "y": places, "name": names[0], "marker": {"color": BLUE, "size": 11}, "hoverinfo": "x+text"}
    means["hovertext"] = [describe(group.members[0], analysis.keys) for _, group, _ in rows]
    if any(low != high for low, high in bounds):
        means["error_x"] = {"array": [(high - low) / 2 for low, high in bounds], "color": BLUE}
    data = [others | {"marker": {"color": GREY, "size": 7, "opacity": 0.7}}] * bool(dots) + [means]
    layout = {
        "xaxis": drawing.score_axis(objective.metric, [*leads, *(x for _, x in dots)], leads),
        "yaxis": {"tickvals": places, "ticktext": [row[0] for row in rows], "range": [len(rows) - 0.5, -0.5]},
    }
    return Figure([x | {"mode": "markers"} for x in data], layout | {"showlegend": bool(dots)}, 120 + 34 * len(rows))


def cells(analysis: Analysis, shown: Sequence[Cell]) -> Figure:
    rows = []
    for cell in shown:
        best, whole = (
            cell.best.members[0].trial,
            [x for x in cell.configurations if not stopped_early(x.members[0].trial)],
        )
        name = _name(cell.fixed) + f"<br>({best.state} at step {best.reports[-1].step})" * stopped_early(best)
        rows.append((name, cell.best, [group.mean[0] for group in whole if group.mean and group is not cell.best]))
    return _rows(analysis, rows, ("at its best settings", "at other settings"))


def means(analysis: Analysis, shown: Sequence[ScoredConfiguration]) -> Figure:
    named = [(_name({key: x for key, x in params_of(group).items() if key in analysis.keys}), group) for group in shown]
    rows = [(name, group, [sample[0] for sample in group.samples]) for name, group in named]
    return _rows(analysis, rows, ("mean and 95% interval", "one seed"))


def pareto(analysis: Analysis, first: int, second: int, limit: int) -> Figure:
    objectives, front = analysis.results.objectives, findings.front(analysis)
    on_front = set(map(id, front))
    others = drawing.sample([x for x in analysis.configurations if x.mean and id(x) not in on_front], limit)

    def scores(groups: Sequence[ScoredConfiguration], at: int) -> list[float]:
        return [objectives[at].sign * group.mean[at] for group in groups if group.mean]

    def points(groups: Sequence[ScoredConfiguration], name: str, marker: dict[str, Any]) -> drawing.Trace:
        trace = {"x": scores(groups, first), "y": scores(groups, second), "name": name, "marker": marker}
        hover = {"hovertext": [describe(x.members[0], analysis.keys) for x in groups], "hoverinfo": "x+y+text"}
        return trace | hover | {"mode": "markers"}

    def axis(at: int) -> dict[str, Any]:
        title = f"{objectives[at].metric} ({'lower' if objectives[at].minimize else 'higher'} is better)"
        return drawing.score_axis(title, scores([*front, *others], at), scores(front, at))

    front.sort(key=lambda group: (group.mean or ())[first])
    edge = points(front, "on the front", BEST_MARKER | {"symbol": "circle", "size": 10 if len(front) < 50 else 6})
    if len(objectives) == 2:  # with more, the front is no curve in this plane
        edge |= {"mode": "lines+markers", "line": {"shape": "hv", "color": drawing.ORANGE, "width": 1.5}}
    data = [points(others, "beaten on every objective", {"color": GREY, "size": 6, "opacity": 0.7}), edge]
    return Figure(data, {"xaxis": axis(first), "yaxis": axis(second), "showlegend": True}, 400)
