"""The figure of which trial trained which steps."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param
from orchestrator.reporting.report.drawing import GREY, STATE_COLOURS, Figure, Trace, describe, label

ROWS = 60


def branches(analysis: Analysis) -> list[TrialRecord]:
    """Every trial that has given or taken steps, each trunk before its branches. Trunks of other runs count too."""
    known, children = analysis.results.history.trials, defaultdict(list)
    listed = {item.trial.id: item.trial for item in analysis.results.ranking.order}
    queue = list(listed.values())
    for trial in queue:
        if trial.origin and (donor := known.get(trial.origin["donor"])):
            children[donor.id].append(trial)
            queue += [] if donor.id in listed else [listed.setdefault(donor.id, donor)]
    taken = {trial.id for own in children.values() for trial in own}
    tops = [x for x in listed.values() if x.id in children and x.id not in taken]
    found: dict[str, TrialRecord] = {}
    for top in [*tops, *(listed[name] for name in children)]:  # two that have each started from the other have no top
        stack = [top]
        while stack:
            if (trial := stack.pop()).id not in found:
                found[trial.id] = trial
                stack += sorted(children.get(trial.id, ()), key=lambda x: x.shared_steps)
    return list(found.values())


def _names(trials: list[TrialRecord]) -> Iterator[str]:
    """By the values that differ among them."""
    keys = dict.fromkeys(key for trial in trials for key in trial.params)
    differing = [key for key in keys if len({repr(trial.params.get(key)) for trial in trials}) > 1][:3]
    for trial in trials:
        values = ", ".join(format_param(key, trial.params[key], 20) for key in differing if key in trial.params)
        yield label(f"{values}  {trial.id[:6]}".strip(), 60)


def tree(analysis: Analysis, trials: list[TrialRecord]) -> Figure:
    rows = {trial.id: at for at, trial in enumerate(trials)}
    joints: Trace = {"x": [], "y": [], "mode": "lines", "hoverinfo": "skip", "showlegend": False}
    traces: dict[str, Trace] = {}
    for trial in trials:
        start, row = trial.shared_steps, rows[trial.id]
        if trial.origin and trial.origin["donor"] in rows:
            joints["x"] += [start, start, None]
            joints["y"] += [rows[trial.origin["donor"]], row, None]
        colour = STATE_COLOURS.get(trial.state, GREY)
        style = {"line": {"color": colour, "width": 5}, "marker": {"color": colour, "size": 7}}
        trace = traces.setdefault(trial.state, {"x": [], "y": [], "hovertext": [], "name": trial.state, **style})
        trace["x"] += [start, max(trial.step, start), None]
        trace["y"] += [row, row, None]
        trace["hovertext"] += [describe(ScoredTrial(trial, None, None), analysis.keys)] * 3
    data = [joints | {"line": {"color": GREY, "width": 1.5}}]
    data += [trace | {"mode": "lines+markers", "hoverinfo": "x+text"} for trace in traces.values()]
    yaxis = {"tickvals": list(rows.values()), "ticktext": list(_names(trials)), "range": [len(rows) - 0.5, -0.5]}
    xaxis = {"title": {"text": "step"}, "rangemode": "tozero"}
    return Figure(
        data, {"xaxis": xaxis, "yaxis": yaxis | {"showgrid": False}, "showlegend": True}, 130 + 22 * len(rows)
    )
