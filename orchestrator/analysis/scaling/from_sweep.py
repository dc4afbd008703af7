"""A ladder from the trials of a sweep."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.analysis.scaling.fit import FEWEST_SIZES, Fit
from orchestrator.analysis.scaling.ladder import Ladder, Run, amount
from orchestrator.analysis.sweep_analysis import Analysis, params_of
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import ScoredConfiguration
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json, flatten, format_value, is_number
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.recipes import registry
from orchestrator.recipes.size_model import Sibling

# Where a sweep's sizes and tokens are looked for, among its metrics and params.
SIZE_NAMES, TOKEN_NAMES = (PARAMETERS, "size", "parameters"), (TOKENS, "tokens")
LEAST_SPAN = 2  # the largest size over the smallest


def _values(record: TrialRecord) -> dict[str, Any]:
    """All that a key can name. A param also goes by its short name."""
    config = flatten(record.config) | record.params
    metrics = {name: x for report in record.reports for name, x in report.metrics.items()}
    return {key.removeprefix("params."): x for key, x in config.items()} | config | metrics


def _fill_in_sizes(results: SweepOutcome, rows: list[dict[str, Any]]) -> None:
    """The first release reported neither, so there they are worked out from the keys, where a recipe can."""
    recipe = registry.load_stored(results.spec["recipe"])
    sibling = next((Sibling(row, row) for row in rows if PARAMETERS in row), None)
    for row in (row for row in rows if PARAMETERS not in row):
        with contextlib.suppress(ValueError, TypeError):  # a value from the environment is not stored
            found = {
                PARAMETERS: recipe.size_model.parameters(row.get, sibling),
                TOKENS: recipe.size_model.tokens(row.get),
            }
            row |= {name: value for name, value in found.items() if value and name not in row}


def _key(results: SweepOutcome, known: Mapping[str, Any], given: str | None, usual: Sequence[str], flag: str) -> str:
    given = TOKENS if given == "train.duration" and TOKENS in known else given  # whatever its unit
    if found := next((name for name in ([given] if given else usual) if name in known), None):
        return found
    if given:
        raise SpecError(f"{results.name} has no key or metric {format_value(given)}.{did_you_mean(given, known)}")
    raise SpecError(
        f"The trials of {results.name} have no param or metric {' or '.join(usual[1:])}. Name it with {flag}."
    )


def _scored_by(results: SweepOutcome, score: str | None) -> SweepOutcome:
    first = next((x for x in results.objectives if x.metric == score), None) if score else results.objectives[0]
    return results.with_objectives([first or Objective(minimize=score, at=results.objectives[0].at)])


def _is_whole(group: ScoredConfiguration) -> bool:
    return bool(group.mean) and all(x.trial.state == "completed" for x in group.members[: len(group.samples)])


def read(
    results: SweepOutcome,
    size: str | None = None,
    tokens: str | None = None,
    score: str | None = None,
    tuned: Sequence[str] | None = None,
    only: Mapping[str, Any] | None = None,
) -> Ladder:
    """Only whole runs count, each configuration with its mean over the seeds. By default every number is `tuned`.

    `only` keeps the configurations that have those values on those axes.
    """
    analysis = Analysis(_scored_by(results, score))
    objective, groups = analysis.results.objectives[0], list(filter(_is_whole, analysis.configurations))
    groups = [x for x in groups if all(params_of(x).get(key, value) == value for key, value in (only or {}).items())]
    if not groups:
        metrics = {name for record in results.records for report in record.reports for name in report.metrics}
        hint = did_you_mean(objective.metric, metrics) * (objective.metric not in metrics)
        raise SpecError(f"No trial of {results.name} has run to its end with a value for {objective.metric}.{hint}")
    rows = [_values(group.members[0].trial) for group in groups]
    _fill_in_sizes(results, rows)
    known = {key: value for row in rows for key, value in row.items()}
    size, tokens = (
        _key(results, known, size, SIZE_NAMES, "--size"),
        _key(results, known, tokens, TOKEN_NAMES, "--tokens"),
    )
    named = [_key(results, known, key, (), "--tuned") for key in tuned or ()]
    axes = [axis.key for axis in analysis.dimensions if axis.numeric and axis.varies and axis.key != "seed"]
    keys, runs, unsized = list(dict.fromkeys(axes if tuned is None else named)), [], 0
    choices: dict[tuple[float, float], dict[str, Any]] = {}  # by tokens and loss, since a cell merges near sizes
    for group, row in zip(groups, rows, strict=True):
        if not ((n := amount(row.get(size))) and (d := amount(row.get(tokens))) and group.mean):
            unsized += 1
            continue
        choices[d, group.mean[0]] = params_of(group)
        idle = {axis.key for axis in analysis.dimensions} - params_of(group).keys()
        own = [key for key in keys if is_number(row.get(key)) and {key, f"params.{key}"}.isdisjoint(idle)]
        runs.append(Run(n, d, group.mean[0], {} if group.members[0].was_mutated else {key: row[key] for key in own}))
    if not runs:
        found = f"{size} is {format_value(known[size])} and {tokens} is {format_value(known[tokens])}"
        raise SpecError(f"In {results.name}, {found}. A law needs numbers above zero.")
    ladder = Ladder(results.name, objective.metric, runs, keys, (size, tokens), bool(objective.minimize))
    if tuned is None:
        ladder.tuned = [key for key in keys if _is_tuned(ladder, key)]
    ladder.warnings += [f"{format_count(unsized, 'configuration')} without {size} or {tokens} did not count."] * bool(
        unsized
    )
    ladder.warnings += _mixed(analysis, ladder, choices)
    whole = {exact_json(cell.fixed) for cell in analysis.cells if any(map(_is_whole, cell.configurations))}
    if lacking := len(analysis.cells) - len(whole):
        ladder.warnings.append(f"{format_count(lacking, 'cell')} of the grid had no whole run, and did not count.")
    return ladder


def _mixed(analysis: Analysis, ladder: Ladder, by_run: dict[tuple[float, float], dict[str, Any]]) -> list[str]:
    """Where the sizes won with different choices, such as optimizers, a setting means another thing at each."""
    found = []
    for key in dict.fromkeys(x.key for x in analysis.dimensions if x.varies and not x.numeric):
        cells = [[format_value(by_run[run.tokens, run.loss].get(key)) for run in cell] for cell in ladder.cells]
        if len(won := {cell[0] for cell in cells}) > 1 and any(len(set(cell)) > 1 for cell in cells):
            found.append(f"The sizes did best with different {key}, and the laws mix them. Choose: {key}={min(won)}.")
    return found


def _is_tuned(ladder: Ladder, key: str) -> bool:
    tried = [{run.settings[key] for run in cell if key in run.settings} for cell in ladder.cells]
    several = sum(len(values) > 1 for values in tried) > len(tried) / 2
    return several and all(value > 0 for values in tried for value in values)


def unasked(analysis: Analysis) -> Fit | None:
    """The laws that the results show: where the grid sets the size, and spans enough of it."""
    if len(analysis.cells) < FEWEST_SIZES or len(analysis.results.objectives) > 1:
        return None
    leaders = (_values(cell.best.members[0].trial) for cell in analysis.cells)
    sizes = {amount(row[name]) for row in leaders for name in SIZE_NAMES if name in row} - {None}
    if len(sizes) < FEWEST_SIZES:
        return None
    with contextlib.suppress(SpecError):
        fit = Fit(read(analysis.results))
        found, size = fit.ladder.sizes, fit.ladder.keys[0]
        searched = any(
            len({exact_json(_values(x.members[0].trial).get(size)) for x in cell.configurations if x.mean}) > 1
            for cell in analysis.cells
        )
        if not searched and found[-1] >= LEAST_SPAN * found[0] and fit.to_json():
            return fit
    return None
