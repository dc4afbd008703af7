"""Reads a ladder, which is a set of runs at several model sizes and lengths, from the trials of a sweep.

A cell of the ladder holds the runs of one size and length. A cell of the analysis holds the configurations with one
combination of the grid's values.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.analysis.scaling import tuning
from orchestrator.analysis.scaling.fit import FEWEST_SIZES, Fit
from orchestrator.analysis.scaling.ladder import Ladder, Run, amount
from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, params_of
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import exact_json, flatten, format_value, is_number
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.recipes.size_model import Sibling, SizeModel

# A sweep's sizes and tokens are looked for under these names: first a built-in recipe's metric, then the user's own.
SIZE_NAMES = (PARAMETERS, "size", "parameters")
TOKEN_NAMES = (TOKENS, "tokens")
MIN_SIZE_RATIO = 2  # of the largest size to the smallest, for a fit that nobody asked for


def read(
    outcome: SweepOutcome,
    size: str | None = None,
    tokens: str | None = None,
    score: str | None = None,
    tuned: Sequence[str] | None = None,
    only: Mapping[str, Any] | None = None,
) -> Ladder:
    """Return the ladder of a sweep's completed configurations, each with its mean over the seeds.

    Raises SpecError if a named key is unknown, or if no completed configuration has a size and tokens.

    Args:
        size: The key or metric that gives each size. By default it is one of SIZE_NAMES.
        tokens: The key or metric that gives the tokens. By default it is one of TOKEN_NAMES.
        score: The metric that gives the loss. By default it is the first objective.
        tuned: The settings to fit a law for. By default they are the numeric axes that most cells have tuned.
        only: Keep only the configurations that have these values on these axes.
    """
    objective = _objective_for(outcome, score)
    analysis = Analysis(outcome.with_objectives([objective]))
    configurations = _completed_configurations(analysis, only or {})
    rows = [_named_values(configuration) for configuration in configurations]
    _fill_in_sizes(outcome.recipe.size_model, rows)

    known_values = {key: value for row in rows for key, value in row.items()}
    size_key = (
        _given_key(outcome, known_values, size) if size else _usual_key(outcome, known_values, SIZE_NAMES, "--size")
    )
    tokens_key = (
        _given_key(outcome, known_values, tokens)
        if tokens
        else _usual_key(outcome, known_values, TOKEN_NAMES, "--tokens")
    )
    setting_keys = _setting_keys(analysis, known_values, tuned)

    runs = []
    # `Ladder.cells` replaces nearly equal sizes by one, so a run is looked up by its tokens and loss, and not its size.
    params_by_run: dict[tuple[float, float], dict[str, Any]] = {}
    for configuration, row in zip(configurations, rows, strict=True):
        run_size = amount(row.get(size_key))
        run_tokens = amount(row.get(tokens_key))
        if run_size and run_tokens and configuration.mean:
            settings = _settings_of(analysis, configuration, row, setting_keys)
            run = Run(size=run_size, tokens=run_tokens, loss=configuration.mean[0], settings=settings)
            runs.append(run)
            params_by_run[run.tokens, run.loss] = params_of(configuration)
    if not runs:
        raise SpecError(
            f"In {outcome.name}, {size_key} is {format_value(known_values[size_key])} and {tokens_key} is "
            f"{format_value(known_values[tokens_key])}. A law needs numbers above zero."
        )

    ladder = Ladder(
        name=outcome.name,
        score=objective.metric,
        runs=runs,
        tuned=setting_keys,
        keys=(size_key, tokens_key),
        minimized=bool(objective.minimize),
    )
    if tuned is None:
        ladder.tuned = [key for key in setting_keys if _is_tuned_in_most_cells(ladder, key)]
    if len(runs) < len(configurations):
        left_out = format_count(len(configurations) - len(runs), "configuration")
        ladder.warnings.append(f"{left_out} without {size_key} or {tokens_key} did not count.")
    ladder.warnings += _mixed_choice_warnings(analysis, ladder, params_by_run)
    ladder.warnings += _empty_cell_warnings(analysis)
    return ladder


def automatic_fit(analysis: Analysis) -> Fit | None:
    """Return the laws that are shown with a sweep's results, or None unless its grid sets a wide range of sizes.

    Nobody has asked for this fit, so a sweep that cannot support one gives None and no error.
    """
    if len(analysis.cells) < FEWEST_SIZES or len(analysis.outcome.objectives) > 1:
        return None
    best_rows = (_named_values(cell.best) for cell in analysis.cells)
    sizes = {amount(row[name]) for row in best_rows for name in SIZE_NAMES if name in row}
    if len(sizes - {None}) < FEWEST_SIZES:
        return None
    try:
        fit = Fit(read(analysis.outcome))
        size_key, _ = fit.ladder.keys
        if any(_has_several_values(cell, size_key) for cell in analysis.cells):  # a search chose the sizes
            return None
        if fit.ladder.sizes[-1] < MIN_SIZE_RATIO * fit.ladder.sizes[0]:
            return None
        fit.to_json()  # the laws are fitted on first use, and this makes any SpecError arise here
    except SpecError:
        return None
    return fit


def _has_several_values(cell: Cell, key: str) -> bool:
    """Tell whether the scored configurations of one cell differ in a key or a metric."""
    values = {exact_json(_named_values(entry).get(key)) for entry in cell.configurations if entry.mean}
    return len(values) > 1


def _objective_for(outcome: SweepOutcome, metric: str | None) -> Objective:
    """Return the sweep's objective for a metric, or its first one by default. Any other metric is minimized."""
    first = outcome.objectives[0]
    if not metric:
        return first
    for objective in outcome.objectives:
        if objective.metric == metric:
            return objective
    return Objective(minimize=metric, at=first.at) if first.is_at_written else Objective(minimize=metric)


def _is_completed(configuration: ScoredConfiguration) -> bool:
    """Tell whether a configuration has a mean, and all the trials that count towards that mean have completed."""
    counted = configuration.counted
    return bool(counted) and all(member.trial.state == "completed" for member in counted)


def _completed_configurations(analysis: Analysis, only: Mapping[str, Any]) -> list[ScoredConfiguration]:
    """Return the completed configurations that contradict no value in `only`. Raises SpecError if there is none."""
    configurations = []
    for configuration in analysis.configurations:
        params = params_of(configuration)
        if _is_completed(configuration) and all(params.get(key, value) == value for key, value in only.items()):
            configurations.append(configuration)
    if configurations:
        return configurations
    outcome = analysis.outcome
    metric = outcome.objectives[0].metric
    reported = {name for record in outcome.records for report in record.reports for name in report.metrics}
    hint = "" if metric in reported else did_you_mean(metric, reported)
    raise SpecError(f"No trial of {outcome.name} has run to its end with a value for {metric}.{hint}")


def _named_values(configuration: ScoredConfiguration) -> dict[str, Any]:
    """Return all values of a configuration that a user can name: its keys, and the last value of each metric.

    A key under `params` also goes by its name without that prefix.
    """
    trial = best_member(configuration).trial
    by_key = flatten(trial.config) | trial.params
    by_short_key = {key.removeprefix("params."): value for key, value in by_key.items()}
    metrics = {name: value for report in trial.reports for name, value in report.metrics.items()}
    return by_short_key | by_key | metrics


def _fill_in_sizes(size_model: SizeModel, rows: list[dict[str, Any]]) -> None:
    """Add the counts of parameters and tokens to the rows that lack them, where the recipe can compute them.

    The rows come from `_named_values`, and are changed in place. Trials in the store's older format 1 reported neither
    count. A row that did report its parameters is passed as the sibling, from which the recipe can work out other
    sizes.
    """
    sibling = next((Sibling(config=row, metrics=row) for row in rows if PARAMETERS in row), None)
    for row in rows:
        if PARAMETERS in row:
            continue
        with contextlib.suppress(ValueError, TypeError):  # a value from the environment is not stored
            parameters = size_model.parameters(row.get, sibling)
            tokens = size_model.tokens(row.get)
            if parameters:
                row[PARAMETERS] = parameters
            if tokens:
                row.setdefault(TOKENS, tokens)


def _given_key(outcome: SweepOutcome, known: Mapping[str, Any], key: str) -> str:
    """Return the name under which the trials hold a value that the user named. Raises SpecError if they have none.

    `known` holds every key and metric that some trial has.
    """
    if key == "train.duration" and TOKENS in known:  # the duration may be in any unit
        return TOKENS
    if key not in known:
        raise SpecError(f"{outcome.name} has no key or metric {format_value(key)}.{did_you_mean(key, known)}")
    return key


def _usual_key(outcome: SweepOutcome, known: Mapping[str, Any], names: Sequence[str], option: str) -> str:
    """Return the first of these names that the trials have. Raises SpecError, naming the CLI option, if none fits."""
    for name in names:
        if name in known:
            return name
    users_names = " or ".join(names[1:])
    raise SpecError(f"The trials of {outcome.name} have no param or metric {users_names}. Name it with {option}.")


def _setting_keys(analysis: Analysis, known: Mapping[str, Any], tuned: Sequence[str] | None) -> list[str]:
    """Return the keys of the settings that may get a law: those that the user named, or else all numeric axes."""
    if tuned is None:
        keys = [axis.key for axis in analysis.dimensions if axis.is_numeric and axis.varies and axis.key != "seed"]
    else:
        keys = [_given_key(analysis.outcome, known, key) for key in tuned]
    return list(dict.fromkeys(keys))


def _settings_of(
    analysis: Analysis, configuration: ScoredConfiguration, row: dict[str, Any], keys: list[str]
) -> dict[str, float]:
    """Return a configuration's numbers for these keys, without those of axes that belong to other variants.

    `row` holds the configuration's `_named_values`. A configuration whose values PBT changed gives an empty mapping,
    since no single value gave its score.
    """
    if best_member(configuration).was_mutated:
        return {}
    inactive_keys = {axis.key for axis in analysis.dimensions} - params_of(configuration).keys()
    return {
        key: row[key] for key in keys if is_number(row.get(key)) and inactive_keys.isdisjoint((key, f"params.{key}"))
    }


def _is_tuned_in_most_cells(ladder: Ladder, key: str) -> bool:
    """Tell whether most cells tried several values of a setting, and all its values are above zero."""
    values_by_cell = [set(tuning.tried_values(cell, key)) for cell in ladder.cells]
    tuned_cells = sum(len(values) > 1 for values in values_by_cell)
    all_positive = all(value > 0 for values in values_by_cell for value in values)
    return tuned_cells > len(ladder.cells) / 2 and all_positive


def _mixed_choice_warnings(
    analysis: Analysis, ladder: Ladder, params_by_run: dict[tuple[float, float], dict[str, Any]]
) -> Iterator[str]:
    """Warn where the cells won with different choices, such as optimizers, since a setting means something else then.

    `params_by_run` holds each run's params by its tokens and its loss.
    """
    choice_keys = dict.fromkeys(axis.key for axis in analysis.dimensions if axis.varies and not axis.is_numeric)
    for key in choice_keys:
        winning_choices = set()
        choices_competed = False
        for cell in ladder.cells:
            choices = [format_value(params_by_run[run.tokens, run.loss].get(key)) for run in cell]
            winning_choices.add(choices[0])
            if len(set(choices)) > 1:
                choices_competed = True
        if len(winning_choices) > 1 and choices_competed:
            example = min(winning_choices)
            yield f"The sizes did best with different {key}, and the laws mix them. Choose: {key}={example}."


def _empty_cell_warnings(analysis: Analysis) -> Iterator[str]:
    """Warn if some cells of the grid have no completed configuration."""
    empty_cells = [cell for cell in analysis.cells if not any(map(_is_completed, cell.configurations))]
    if empty_cells:
        yield f"{format_count(len(empty_cells), 'cell')} of the grid had no whole run, and did not count."
