"""Draws the tree of trials that shared their first steps, which shows who trained which steps.

A branch is a trial that started from another trial's checkpoint, and that other trial is its trunk. A branch's record
names its trunk in `origin["donor"]`. A branch can be the trunk of further trials.
"""

from collections.abc import Iterator

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting.report.drawing import GREY, STATE_COLOURS, Figure, PlotlyJson, hover_text, label

MAX_NAME_KEYS = 3
SHORT_ID_LENGTH = 6


def trials_in_tree_order(outcome: SweepOutcome) -> list[TrialRecord]:
    """Return every trial that has given or taken steps, with each trunk before its branches.

    A stored trunk is included even if the present spec no longer produces it, so that it is not in the ranking.
    """
    trial_by_id = {scored.trial.id: scored.trial for scored in outcome.ranking.order}
    branches_by_trunk: dict[str, list[TrialRecord]] = {}
    queue = list(trial_by_id.values())
    for trial in queue:  # the queue grows as trunks outside the space turn up
        trunk = outcome.history.trials.get(trial.origin["donor"]) if trial.origin else None
        if trunk is None:
            continue
        branches_by_trunk.setdefault(trunk.id, []).append(trial)
        if trunk.id not in trial_by_id:
            trial_by_id[trunk.id] = trunk
            queue.append(trunk)

    branch_ids = {branch.id for branches in branches_by_trunk.values() for branch in branches}
    roots = [trial for trial in trial_by_id.values() if trial.id in branches_by_trunk and trial.id not in branch_ids]
    # Two trials that have each started from the other form a cycle that no root leads to. To reach those as well, the
    # walk starts from every trunk once it is done with the roots.
    trunks = [trial_by_id[trunk_id] for trunk_id in branches_by_trunk]
    return _depth_first([*roots, *trunks], branches_by_trunk)


def _depth_first(starts: list[TrialRecord], branches_by_trunk: dict[str, list[TrialRecord]]) -> list[TrialRecord]:
    """Return each trial under these starts once, depth first. The branch that left a trunk last comes first."""
    visited: dict[str, TrialRecord] = {}
    stack = list(reversed(starts))
    while stack:
        trial = stack.pop()
        if trial.id not in visited:
            visited[trial.id] = trial
            stack += sorted(branches_by_trunk.get(trial.id, []), key=lambda branch: branch.shared_steps)
    return list(visited.values())


def tree(analysis: Analysis, trials: list[TrialRecord]) -> Figure:
    """Return a figure with a bar for the steps that each trial trained itself, joined to the trunk that it left."""
    row_by_id = {trial.id: row for row, trial in enumerate(trials)}
    trials_by_state: dict[str, list[TrialRecord]] = {}
    for trial in trials:
        trials_by_state.setdefault(trial.state, []).append(trial)
    traces = [_joints(trials, row_by_id)]
    traces += [_bars(analysis, state, group, row_by_id) for state, group in trials_by_state.items()]
    layout: PlotlyJson = {
        "xaxis": {"title": {"text": "step"}, "rangemode": "tozero"},
        "yaxis": {
            "tickvals": list(row_by_id.values()),
            "ticktext": list(_row_names(trials)),
            "range": [len(trials) - 0.5, -0.5],
            "showgrid": False,
        },
        "showlegend": True,
    }
    return Figure(data=traces, layout=layout, height=130 + 22 * len(trials))


def _joints(trials: list[TrialRecord], row_by_id: dict[str, int]) -> PlotlyJson:
    """Return the vertical lines from each trunk to its branches, at the steps where they left it."""
    steps: list[int | None] = []
    rows: list[int | None] = []
    for trial in trials:
        if trial.origin and trial.origin["donor"] in row_by_id:
            steps += [trial.shared_steps, trial.shared_steps, None]  # None makes the gap to the next line
            rows += [row_by_id[trial.origin["donor"]], row_by_id[trial.id], None]
    return {
        "x": steps,
        "y": rows,
        "mode": "lines",
        "hoverinfo": "skip",
        "showlegend": False,
        "line": {"color": GREY, "width": 1.5},
    }


def _bars(analysis: Analysis, state: str, trials: list[TrialRecord], row_by_id: dict[str, int]) -> PlotlyJson:
    """Return the horizontal lines over the steps that the trials in one state trained themselves."""
    steps: list[int | None] = []
    rows: list[int | None] = []
    hover_texts: list[str] = []
    for trial in trials:
        row = row_by_id[trial.id]
        steps += [trial.shared_steps, max(trial.step, trial.shared_steps), None]
        rows += [row, row, None]
        hover_texts += [hover_text(trial, analysis.varied_keys)] * 3
    colour = STATE_COLOURS.get(state, GREY)
    return {
        "x": steps,
        "y": rows,
        "hovertext": hover_texts,
        "name": state,
        "line": {"color": colour, "width": 5},
        "marker": {"color": colour, "size": 7},
        "mode": "lines+markers",
        "hoverinfo": "x+text",
    }


def _row_names(trials: list[TrialRecord]) -> Iterator[str]:
    """Yield a label for each trial: its values on the first axes in which these trials differ, and its id's start."""
    all_keys = dict.fromkeys(key for trial in trials for key in trial.params)
    varied_keys = [key for key in all_keys if len({repr(trial.params.get(key)) for trial in trials}) > 1]
    for trial in trials:
        keys = [key for key in varied_keys[:MAX_NAME_KEYS] if key in trial.params]
        values = ", ".join(format_param(key, trial.params[key], limit=20) for key in keys)
        yield label(f"{values}  {trial.id[:SHORT_ID_LENGTH]}".strip(), limit=60)
