"""Writes a plan as the text that `sweep plan` prints."""

import dataclasses

from orchestrator.core.formatting import format_bytes, format_count, format_params, format_table, printable
from orchestrator.core.values import format_param, format_value, to_plain
from orchestrator.planning.memory import GIB
from orchestrator.planning.plan import SweepPlan
from orchestrator.search.configurations import scheduler_chooses_points
from orchestrator.spec import needs, writing
from orchestrator.spec.axes import Axis, Choice, Grid, RecommendedSearch, Setting
from orchestrator.spec.methods import OPEN_ENDED
from orchestrator.spec.space import key_of, walk
from orchestrator.spec.trials import TrialSpec

MAX_TRIAL_ROWS = 10
MAX_STALE_IDS = 3  # in one row
MAX_SHOWN_OPTIONS = 9  # an axis's text leaves out the later ones, so they need no formatting
PARAM_WIDTH = 40  # characters
BORROWED_VALUE_WIDTH = 200


def plan_summary(plan: SweepPlan) -> str:
    """Return the plan as text: an overview, and then tables of the values, the axes and the first trials."""
    sections = [
        _chain_table(plan),
        "\n".join(_overview_lines(plan)),
        _proxy_table(plan),
        _stale_table(plan),
        _unknown_keys_table(plan),
        _borrowed_values_table(plan),
        _axes_table(plan),
        _trials_table(plan),
    ]
    return "\n\n".join(section for section in sections if section)


def _overview_lines(plan: SweepPlan) -> list[str]:
    """Return the lines that say what the sweep is, how far it has come and what the rest will take."""
    stale_note = f" ({len(plan.stale):,} stale)" if plan.stale else ""
    to_run = f", and more to run {OPEN_ENDED}" if plan.is_open_ended else f" and {plan.to_run:,} to run"
    lines = [_headline(plan), f"{plan.done:,} done{to_run}{stale_note}, in {plan.store.address}"]
    lines += plan.evaluation_lines
    steps_line = plan.sharing.text() if plan.knows_steps and not plan.on_target else None
    if steps_line:
        lines.append(steps_line)
    if plan.memory:
        parameters, bytes_per_worker, _ = plan.memory
        lines.append(
            f"The largest model has {parameters:,} parameters, "
            f"and needs about {bytes_per_worker / GIB:,.2f} GiB on each worker"
        )
    if plan.dry_run:
        lines.append(
            f"In a dry run of {plan.dry_run['trial']}, a worker peaks at {format_bytes(plan.dry_run['peak'])}, "
            f"with {format_bytes(plan.dry_run['weights'])} of weights "
            f"and {format_bytes(plan.dry_run['optimizer'])} of optimizer state"
        )
    lines.extend(printable(line) for line in plan.costs())
    return lines


def _headline(plan: SweepPlan) -> str:
    """Return the line that names the sweep, its size, its sampler and its objectives."""
    spec = plan.spec
    settings = spec.settings
    goals = []
    for objective in settings.objective:
        direction = "minimize" if objective.minimize else "maximize"
        goals.append(f"{direction} {objective.metric}")
    search_note = ""
    if spec.searched:
        sampler = settings.search.sampler
        sampler_name = sampler if isinstance(sampler, str) else sampler.path
        search_note = f" in {format_count(len(spec.cells), 'cell')}, by {sampler_name}"
        if scheduler_chooses_points(settings) and settings.search.kind and settings.search.kind.learns:
            search_note = f" in {format_count(len(spec.cells), 'cell')}, by the {settings.scheduler.name} scheduler"
        elif settings.scheduler.kind.judges:
            search_note += f" under the {settings.scheduler.name} scheduler"
    trials = "a search" if plan.is_open_ended else format_count(plan.total, "trial")
    return f"{plan.name}: {trials} of {settings.recipe}{search_note}, to {' and '.join(goals)}"


def _chain_table(plan: SweepPlan) -> str:
    """Return a table of the needed sweeps and this one, in the order in which they run. It is empty without needs."""
    if not plan.needs:
        return ""
    rows = []
    for link in (*plan.needs, plan):
        total = "open-ended" if link.is_open_ended else f"{link.total:,}"
        rows.append([link.name, total, f"{link.done:,}", _state_in_chain(link)])
    return format_table(["in order", "trials", "done", "state"], rows)


def _state_in_chain(plan: SweepPlan) -> str:
    if plan.finished:
        return "finished"
    return "waits for results" if plan.spec.provisional else "ready"


def _proxy_table(plan: SweepPlan) -> str:
    """Return a table of the proxy's rungs, or nothing if there are none to run."""
    if not plan.rungs:
        return ""
    rows = [
        [format_params(rung["values"]), f"{rung['cost']:.2g}", f"{rung_plan.total:,}", f"{rung_plan.done:,}"]
        for rung, rung_plan in plan.rungs
    ]
    table = format_table(["first on the proxy", "full runs each", "trials", "done"], rows)
    return f"{table}\nThe proxy then chooses the full-size trials. Where it predicts well, two in each cell are enough."


def _stale_table(plan: SweepPlan) -> str:
    """Return a table of the reasons why trials are stale, each with its trials, or nothing if none is stale."""
    ids_by_reason: dict[str, list[str]] = {}
    for trial_id, reasons in plan.stale.items():
        for reason in reasons:
            ids_by_reason.setdefault(reason, []).append(trial_id)
    rows = []
    for reason, ids in list(ids_by_reason.items())[:MAX_TRIAL_ROWS]:
        unnamed = f" and {len(ids) - MAX_STALE_IDS:,} more" if len(ids) > MAX_STALE_IDS else ""
        rows.append([reason, ", ".join(ids[:MAX_STALE_IDS]) + unnamed])
    return format_table(["stale because", "trials"], rows) if rows else ""


def _unknown_keys_table(plan: SweepPlan) -> str:
    """Return a table of the keys that wait for a needed sweep's results, or nothing if there are none."""
    rows = []
    for link in (*plan.needs, plan):
        for key, description in link.unknown.items():
            rows.append([link.name, key, description])
    return format_table(["sweep", "not known yet", "will be"], rows) if rows else ""


def _borrowed_values_table(plan: SweepPlan) -> str:
    """Return a table of the values that the first trials take from needed sweeps, or nothing if there are none."""
    borrowed_keys = needs.borrowed_keys(writing.merged(plan.spec.document)) if plan.needs else []
    known_keys = [key for key in borrowed_keys if key not in plan.unknown]
    values_by_trial = [needs.borrowed(known_keys, trial.shown()) for trial in plan.listed[:MAX_TRIAL_ROWS]]
    rows = []
    for key in values_by_trial[0]:
        texts = [format_value(values.get(key), BORROWED_VALUE_WIDTH) for values in values_by_trial]
        rows.append([key, ", ".join(dict.fromkeys(texts))])
    return format_table(["from needed sweeps", "value"], rows) if rows else ""


def _axes_table(plan: SweepPlan) -> str:
    """Return a table of the axes and the seeds, or nothing if the sweep has neither."""
    rows = []
    recommended_keys: dict[str, None] = {}  # an ordered set, since several variants may have the same key
    for variant_path, key, axis in walk(plan.spec.document.space):
        if key in plan.unknown:
            continue
        if isinstance(axis, RecommendedSearch):
            recommended_keys[key] = None
        else:
            rows.append([variant_path + key, _axis_text(key, axis)])
    for key in recommended_keys:
        rows += _prior_rows(plan, key)
    replicates = plan.spec.replicates
    if replicates.races:
        rows.append(["seeds", f"auto: up to {len(replicates.seeds)} for each close contender"])
    elif replicates.seeds:
        rows.append(["seeds", format_value(list(replicates.seeds))])
    if replicates.folds:
        rows.append(["folds", str(replicates.folds)])
    return format_table(["axis", "values"], rows) if rows else ""


def _prior_rows(plan: SweepPlan, key: str) -> list[list[str]]:
    """Return the row of a key's recommended search. If its prior differs between cells, the first cells have a row."""
    text_by_place: dict[str, str] = {}
    for planned in plan.spec.cells:
        cell_values = plan.spec.replicates.grid.cell_values(planned.first.definition())
        for name, prior in planned.priors.items():
            if key_of(name) == key:
                place = format_params(cell_values | planned.cell.variants_above(name))
                axis_text = _axis_text(key, planned.cell.dimensions()[name])
                text_by_place[place] = f"{axis_text}, centre {format_value(prior.centre)}"
    texts = set(text_by_place.values())
    if len(texts) == 1:
        return [[key, f"recommended: {texts.pop()}"]]
    rows = [[f"  {place}", text] for place, text in text_by_place.items()]
    if len(rows) > MAX_TRIAL_ROWS:
        rows[MAX_TRIAL_ROWS:] = [[f"  … and {len(rows) - MAX_TRIAL_ROWS:,} more", ""]]
    return [[key, "recommended"], *rows]


def _axis_text(key: str, axis: Axis) -> str:
    """Return an axis as text, with its options written as the table of trials writes them."""
    if not isinstance(axis, Grid | Choice):
        return str(axis)
    shown = [
        Setting(format_param(key, to_plain(option.value)), option.origin) for option in axis.options[:MAX_SHOWN_OPTIONS]
    ]
    return str(dataclasses.replace(axis, options=[*shown, *axis.options[MAX_SHOWN_OPTIONS:]]))


def _trials_table(plan: SweepPlan) -> str:
    """Return a table of the first trials, and a line that counts the others."""
    trials = plan.listed[:MAX_TRIAL_ROWS]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.params))
    table = format_table(["trial", "state", *keys], [_trial_row(plan, trial, keys) for trial in trials])
    if plan.is_open_ended:
        table += "\n… and more, which the search chooses"
    elif plan.total > len(trials):
        table += f"\n… and {plan.total - len(trials):,} more"
    return table


def _trial_row(plan: SweepPlan, trial: TrialSpec, keys: list[str]) -> list[str]:
    """Return a trial's id, state and values. What depends on a needed sweep's results is shown as "?"."""
    trial_id = "?" if plan.spec.provisional else trial.id
    state = plan.state(trial)
    if trial.id in plan.stale:
        state += " (stale)"
    values = [
        "?" if key in plan.unknown else format_param(key, trial.params.get(key, "-"), PARAM_WIDTH) for key in keys
    ]
    return [trial_id, state, *values]
