"""Builds the tables of a sweep's results, which the terminal, the notebook and the report all show.

Each function takes `max_rows`, and the table that it returns says how many rows were left out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.analysis.baseline import CellResult, cell_results
from orchestrator.analysis.failures import failure_groups
from orchestrator.analysis.size_effects import SizeEffects
from orchestrator.analysis.sweep_analysis import Analysis, best_member, losses_of, params_of
from orchestrator.core.formatting import Table, format_count, format_params
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.objective import constraints_of
from orchestrator.core.scoring.standing import constrained_value
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import fit_text, transfer_text
from orchestrator.reporting.score_text import format_gap, score_cells, settings_text

MAX_VALUE_LENGTH = 40  # characters
MAX_CAUSE_LENGTH = 200
MAX_CHANGES_SHOWN = 4


def ranking(outcome: SweepOutcome, max_rows: int) -> Table:
    """Return the table of the best trials, with their scores and their values. Each block has its own best."""
    blocks = outcome.ranking.within_blocks
    rows_per_block = max(max_rows // len(blocks), 1)
    ranked = [entry for block in blocks for entry in enumerate(block.order[:rows_per_block], start=1)][:max_rows]
    shown = [scored for _, scored in ranked]
    constrained = [metric for metric, _ in constraints_of(outcome.objectives) if metric not in outcome.metrics]
    keys = list(dict.fromkeys(key for scored in shown for key in scored.trial.params))
    has_changes = any(scored.trial.changes for scored in shown)
    header = ["#", "trial", "state", *outcome.metrics, *constrained, "step"]
    if outcome.replicates.seeds:
        header.append("seed")
    if outcome.replicates.folds:
        header.append("fold")
    header += keys
    if has_changes:
        header.append("values changed at step")

    rows = []
    for rank, scored in ranked:
        trial = scored.trial
        scores = outcome.scores(scored)
        state = f"{trial.state} (stale)" if trial.id in outcome.stale else trial.state
        if scored.breaks_constraints:
            state += " (breaks a constraint)"
        row = [str(rank), trial.id, state]
        row += [format_value(scores.get(metric, "-")) for metric in outcome.metrics]
        values = [constrained_value(scored, metric) for metric in constrained]
        row += ["-" if value is None else format_value(value) for value in values]
        row.append(format_value(scored.report.step) if scored.report else "-")
        if outcome.replicates.seeds:
            row.append(str(trial.seed))
        if outcome.replicates.folds:
            row.append(str(trial.fold))
        row += _param_cells(trial.params, keys)
        if has_changes:
            row.append(_change_steps(trial))
        rows.append(row)
    return Table(title="Ranking", header=header, rows=rows, total=len(outcome.records))


def of_block(analysis: Analysis, effects: SizeEffects, max_rows: int) -> list[Table]:
    """Return the tables that compare scores, as far as they apply to a sweep without blocks or to one block."""
    tables = [cells(analysis, max_rows), means(analysis, max_rows)]
    objective = analysis.outcome.objectives[0]
    tables += [transfer_text.table(transfer, objective, max_rows) for transfer in effects.transfers]
    if effects.fit:
        tables.append(fit_text.table(effects.fit, max_rows))
    tables.append(pareto(analysis, max_rows))
    return [replace(table, title=titled(table.title, analysis)) for table in tables if table]


def of_whole_sweep(analysis: Analysis, max_rows: int) -> list[Table]:
    """Return the tables that span all blocks, as far as they apply to this sweep."""
    tables = [against_baseline(analysis, max_rows), mean_ranks(analysis, max_rows), failures(analysis, max_rows)]
    return [table for table in tables if table]


def titled(title: str, block: Analysis) -> str:
    """Return a title with the values of its block, if the sweep has blocks."""
    return f"{title}, for {format_params(block.block_values)}" if block.block_values else title


def against_baseline(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of each cell's difference from the baseline, or None if the sweep has no baseline."""
    outcome = analysis.outcome
    grid = outcome.replicates.grid
    if not grid.baseline or not outcome.records:
        return None
    results = cell_results(analysis)
    shown = results[:max_rows]
    keys = list(dict.fromkeys([*grid.blocks, *(key for result in shown for key in result.cell.fixed)]))
    rows = []
    for result in shown:
        row = [*_param_cells(result.cell.fixed, keys), *score_cells(outcome, result.cell.best), difference_text(result)]
        is_noise = result.difference and result.difference.interval and not result.difference.is_clear
        rows.append([*row, "within noise" if is_noise else ""])
    title = "Against the baseline, by pairs, with 95% intervals" if outcome.replicates else "Against the baseline"
    return Table(title=title, header=[*keys, *outcome.metrics, "difference", ""], rows=rows, total=len(results))


def difference_text(result: CellResult) -> str:
    """Return a cell's difference from the baseline, such as `+0.021 (0.004 to 0.038)`."""
    if result.is_baseline:
        return "baseline"
    if result.difference is None:
        return "-"
    text = f"{result.difference.value:+.3g}"
    bounds = result.difference.interval
    return f"{text} ({format_gap(bounds.low)} to {format_gap(bounds.high)})" if bounds else text


def mean_ranks(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of each method's mean rank and wins over the blocks, or None unless there are several."""
    methods = analysis.outcome.ranking.methods
    if len(methods) < 2:
        return None
    shown = methods[:max_rows]
    keys = list(dict.fromkeys(key for method in shown for key in method.values))
    rows = [
        [*_param_cells(method.values, keys), f"{method.mean_rank:.3g}", f"{method.wins} of {len(method.ranks)}"]
        for method in shown
    ]
    title = f"Mean ranks over {format_count(max(len(method.ranks) for method in methods), 'block')}"
    return Table(title=title, header=[*keys, "mean rank", "wins"], rows=rows, total=len(methods))


def cells(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of the grid's cells, each at its own best settings.

    A cell is one combination of the grid's values. The result is None with a single cell, and also without a search,
    since each cell is then one configuration, which the ranking shows already.
    """
    if not analysis.has_search or len(analysis.cells) < 2:
        return None
    outcome = analysis.outcome
    shown = analysis.cells[:max_rows]
    keys = list(dict.fromkeys(key for cell in shown for key in cell.fixed if key not in analysis.block_values))
    same_in_block = params_of(analysis.leader).keys() - analysis.varied_keys if analysis.block_values else set()
    rows = []
    for cell in shown:
        best = best_member(cell.best)
        rows.append(
            [
                *_param_cells(cell.fixed, keys),
                *score_cells(outcome, cell.best),
                _gap_to_leader(analysis, cell.best),
                str(len(cell.configurations)),
                best.trial.id,
                settings_text(outcome, best, cell.tuned.keys() - same_in_block) if losses_of(cell.best) else "-",
            ]
        )
    header = [*keys, *outcome.metrics, "behind", "tried", "trial", "best settings"]
    return Table(title="Each cell at its own best settings", header=header, rows=rows, total=len(analysis.cells))


def means(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of each configuration's mean over its seeds, or None in a sweep without replicates.

    A configuration's stale trials are ranked apart from its fresh ones. Its one row is of those that rank higher.
    """
    outcome = analysis.outcome
    parts_by_group: dict[str, list[ScoredConfiguration]] = {}
    for part in outcome.ranking.groups:
        parts_by_group.setdefault(part.members[0].trial.group, []).append(part)
    configurations = list(parts_by_group.values())
    if not configurations:
        return None
    rows = [
        [
            *score_cells(outcome, configuration),
            _gap_to_leader(analysis, configuration),
            _seed_count(configuration, other_parts, outcome.replicates.count),
            *_param_cells(params_of(configuration), analysis.varied_keys),
        ]
        for configuration, *other_parts in configurations[:max_rows]
    ]
    units = f"{outcome.replicates.unit}s"
    header = [*outcome.metrics, "behind", units, *analysis.varied_keys]
    return Table(title=f"Means over {units}, with 95% intervals", header=header, rows=rows, total=len(configurations))


def pareto(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of the configurations on the Pareto front, or None if there is no front."""
    front = analysis.pareto_front
    if not front:
        return None
    rows = [
        [
            best_member(configuration).trial.id,
            *score_cells(analysis.outcome, configuration),
            *_param_cells(params_of(configuration), analysis.varied_keys),
        ]
        for configuration in front[:max_rows]
    ]
    header = ["trial", *analysis.outcome.metrics, *analysis.varied_keys]
    return Table(title="Pareto front", header=header, rows=rows, total=len(front))


def failures(analysis: Analysis, max_rows: int) -> Table | None:
    """Return the table of the failed and the diverged trials by cause, or None if there are none."""
    groups = failure_groups(analysis)
    if not groups:
        return None
    rows = [
        [
            str(len(group.trials)),
            group.state,
            group.trials[0].id,
            format_params(group.common) or "-",
            format_value(group.message, MAX_CAUSE_LENGTH),
        ]
        for group in groups[:max_rows]
    ]
    header = ["trials", "state", "such as", "all have", "cause"]
    return Table(title="Failures by cause", header=header, rows=rows, total=len(groups))


def _seed_count(configuration: ScoredConfiguration, other_parts: Sequence[ScoredConfiguration], wanted: int) -> str:
    """Return the text for the column "seeds": how many runs a configuration's mean is of, such as `2 of 3`.

    `other_parts` holds its trials that are ranked apart, since they are stale while these are fresh, or the reverse.
    """
    text = f"{len(configuration.counted)} of {wanted}"
    if configuration.identical:
        text += f" ({configuration.identical} more identical)"
    other_count = sum(len(part.members) for part in other_parts)
    if configuration.is_stale:
        return f"{text} (stale, and {other_count} fresh)" if other_count else f"{text} (stale)"
    return f"{text} ({other_count} more stale)" if other_count else text


def _param_cells(params: Mapping[str, object], keys: Sequence[str]) -> list[str]:
    """Return the value of each key as text, with a dash for an axis that the trial does not have."""
    return [format_param(key, params[key], MAX_VALUE_LENGTH) if key in params else "-" for key in keys]


def _change_steps(trial: TrialRecord) -> str:
    """Return the steps at which PBT changed a trial's values, or a dash if it never did."""
    steps = [str(change["step"]) for change in trial.changes]
    if len(steps) > MAX_CHANGES_SHOWN:
        steps = [*steps[:2], "…", steps[-1]]
    return ", ".join(steps) or "-"


def _gap_to_leader(analysis: Analysis, configuration: ScoredConfiguration) -> str:
    """Return the text for the column "behind": the gap to the best configuration on the first objective.

    A configuration that failed or diverged shows that state instead. The best one, and one without a score, get a dash.
    """
    losses = losses_of(configuration)
    leader_losses = losses_of(analysis.leader)
    if configuration is analysis.leader or not losses or not leader_losses:
        return "-"
    best = best_member(configuration)
    if best.breaks_constraints:
        return "breaks a constraint"
    if not best.may_win:
        return best.trial.state
    if configuration.is_stale and not analysis.leader.is_stale:
        return "stale"
    if configuration.has_diverged and not analysis.leader.has_diverged:
        return "a seed diverged"
    if analysis.is_twin_of_leader(configuration):
        return "tied"
    at_stop = analysis.gap_at_stop(configuration)
    if at_stop:
        return f"{format_gap(at_stop.gap)} at step {at_stop.step}"
    gap = format_gap(losses[0] - leader_losses[0])
    return f"{gap} (within noise)" if analysis.is_tied(configuration) else gap
