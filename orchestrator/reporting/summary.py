"""The ranking and the plan, for people."""

import dataclasses

from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import Table, format_bytes, format_count, format_params, format_table, printable
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.values import format_param, format_value, to_plain
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.planning.plan import Plan
from orchestrator.reporting import findings, fit_text
from orchestrator.spec import needs, writing
from orchestrator.spec.axes import Axis, Choice, Grid, Setting
from orchestrator.spec.space import walk

PLAN_ROWS = 10


def ranking(results: SweepOutcome, rows: int = 20) -> str:
    return f"{printable(results.name)}: {findings.tally(results)}\n\n{_text(findings.ranking(results, rows))}"


def _text(found: Table) -> str:
    return f"{format_table(found.header, found.rows)}\n{found.more}".rstrip()


def full(results: SweepOutcome, rows: int = 20) -> str:
    """The answer comes last, where a terminal leaves it in view."""
    parts = [ranking(results, rows)]
    analysis = Analysis(results)
    parts += [f"{found.title}\n{_text(found)}" for found in findings.tables(analysis, rows)]
    parts += filter(None, ["\n".join(map(printable, findings.scaling_verdicts(analysis)))])
    parts += [printable(findings.compute(analysis))] if results.records else []
    parts += ["\n".join(f"Warning: {printable(text)}" for text in results.warnings)] * bool(results.warnings)
    parts.append("\n".join([winner(results), *map(printable, findings.verdicts(analysis))]))
    parts += [f"{printable(x.text)} with\n  {printable(x.arguments)}" for x in findings.advice(analysis)]
    return "\n\n".join(parts)


def winner(results: SweepOutcome) -> str:
    if results.ranking.best is None:
        return findings.no_winner(results)
    best, trial, report = results.row(results.ranking.best), results.ranking.best.trial, results.ranking.best.report
    scores = ", ".join(f"{name} = {format_value(x)}" for name, x in results.scores(results.ranking.best).items())
    if (size := results.objectives[0].smooth) > 1:
        points = [(x.losses, x.report) for x in LearningCurve.of(trial, results.objectives).points]
        made = next(at for at, (_, other) in enumerate(points, start=1) if other is report)
        scores += f" (the mean of {format_count(min(size, made), 'report')})"
    if len(results.seeds) > 1:
        scores += f" (over its seeds, {findings.best_score_text(results)})"
    weights = best["checkpoint"] or "none are kept" + ". `sweep export --retrain` makes them again" * trial.saves
    if best["checkpoint"] and report and (step := trial.weights_step(report)) != report.step:
        weights += f" (of {'an unknown step' if step is None else f'step {step}'}, and the score is of {report.step})"
    chosen = findings.settings(results, results.ranking.best)
    headline = printable(f"Best: {best['id']}{' (stale)' * best['stale']} with {scores}  {chosen}".rstrip())
    headline += f"\nFrom needed sweeps: {format_params(best['borrowed'])}" if "borrowed" in best else ""
    return f"{headline}\nWeights: {printable(weights)}"


def fit(found: Fit, rows: int) -> str:
    cells = fit_text.table(found, rows)
    parts = [f"{printable(found.ladder.name)}: {cells.title.lower()}\n{_text(cells)}"]
    parts += ["\n".join(f"Warning: {printable(text)}" for text in found.warnings)] * bool(found.warnings)
    return "\n\n".join([*parts, "\n".join(map(printable, fit_text.sentences(found)))])


def _axis(key: str, axis: Axis) -> str:
    if not isinstance(axis, Grid | Choice):
        return str(axis)
    options = [Setting(format_param(key, to_plain(x.value)), x.origin) for x in axis.options[:9]]
    return str(dataclasses.replace(axis, options=[*options, *axis.options[9:]]))


def _standing(planned: Plan) -> str:
    return "finished" if planned.finished else "waits for results" if planned.spec.provisional else "ready"


def plan(planned: Plan) -> str:
    spec, settings = planned.spec, planned.spec.settings
    goals = " and ".join(f"{'minimize' if x.minimize else 'maximize'} {x.metric}" for x in settings.objective)
    sampler = getattr(settings.search.sampler, "path", settings.search.sampler)
    cells = f" in {format_count(len(spec.cells), 'cell')}, by {sampler}" if spec.searched else ""
    stale = f" ({len(planned.stale):,} stale)" * bool(planned.stale)
    parts = [
        f"{planned.name}: {format_count(planned.total, 'trial')} of {settings.recipe}{cells}, to {goals}\n"
        f"{planned.done:,} done{stale} and {planned.total - planned.done:,} to run, in {planned.store.address}"
    ]
    if planned.needs:
        chain = [*planned.needs, planned]
        rows = [[x.name, f"{x.total:,}", f"{x.done:,}", _standing(x)] for x in chain]
        parts[0] = f"{format_table(['in order', 'trials', 'done', 'state'], rows)}\n\n{parts[0]}"
    if planned.knows_steps and (steps := planned.sharing.text()):
        parts[0] += f"\n{steps}"
    if planned.memory:
        parameters, size, _ = planned.memory
        parts[0] += (
            f"\nThe largest model has {parameters:,} parameters, and needs about {size / 2**30:,.2f} GiB on each worker"
        )
    if found := planned.dry_run:
        peak, weights, state = (format_bytes(found[name]) for name in ("peak", "weights", "optimizer"))
        parts[0] += f"\nIn a dry run of {found['trial']}, a worker peaks at {peak}, "
        parts[0] += f"with {weights} of weights and {state} of optimizer state"
    parts[0] += "".join(f"\n{printable(line)}" for line in planned.costs())
    if unknown := [[x.name, key, text] for x in (*planned.needs, planned) for key, text in x.unknown.items()]:
        parts.append(format_table(["sweep", "not known yet", "will be"], unknown))
    taken = needs.borrowed_keys(writing.merged(spec.document)) if planned.needs else []
    taken = [key for key in taken if key not in planned.unknown]
    known = [needs.borrowed(taken, trial.shown()) for trial in planned.listed[:PLAN_ROWS]]
    if known[0]:
        rows = [[key, ", ".join(dict.fromkeys(format_value(x.get(key), 200) for x in known))] for key in known[0]]
        parts.append(format_table(["from needed sweeps", "value"], rows))
    axes = [
        [path + key, _axis(key, axis)] for path, key, axis in walk(spec.document.space) if key not in planned.unknown
    ]
    if axes := axes + [["seeds", format_value(spec.seeds)]] * bool(spec.seeds):
        parts.append(format_table(["axis", "values"], axes))
    first = planned.listed[:PLAN_ROWS]
    keys = list(dict.fromkeys(key for trial in first for key in trial.params))
    states = [planned.state(x) + " (stale)" * (x.id in planned.stale) for x in first]
    rows = [
        [
            "?" if spec.provisional else x.id,
            state,
            *("?" if key in planned.unknown else format_param(key, x.params.get(key, "-"), 40) for key in keys),
        ]
        for x, state in zip(first, states, strict=True)
    ]
    more = f"\n… and {planned.total - len(first):,} more" if planned.total > len(first) else ""
    parts.append(format_table(["trial", "state", *keys], rows) + more)
    return "\n\n".join(parts)
