"""The analysis in words and tables. The terminal, the notebook and the report all show these."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis import intervals, transfer
from orchestrator.analysis.range_advice import edges
from orchestrator.analysis.sweep_analysis import Analysis, losses_of, params_of
from orchestrator.core.formatting import Table, format_bytes, format_count, format_duration, format_params, format_usage
from orchestrator.core.scoring.ranking import ScoredConfiguration, score_configuration
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import STATES, UNFINISHED
from orchestrator.core.values import format_param, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import fit_text
from orchestrator.spec.methods import SCHEDULERS


@dataclass
class Advice:
    text: str
    arguments: str  # to add to `sweep run`, quoted for a shell


def states(results: SweepOutcome) -> dict[str, int]:
    counts = Counter(record.state for record in results.records)
    return {state: counts[state] for state in STATES if counts[state]}


def _leader(results: SweepOutcome) -> ScoredConfiguration | None:
    if not (best := results.ranking.best):
        return None
    return next((x for x in results.ranking.groups if best in x.members), score_configuration([best], 0))


def best_score(results: SweepOutcome) -> Any:
    """With seeds it is the winner's mean, by which it won."""
    return results.score(losses_of(leader)) if (leader := _leader(results)) else None


def best_score_text(results: SweepOutcome) -> str:
    if not (leader := _leader(results)):
        return "-"
    return ", ".join(map(" = ".join, zip(_metrics(results), _scores(results, leader), strict=True)))


def tally(results: SweepOutcome) -> str:
    text = ", ".join(f"{number:,} {state}" for state, number in states(results).items()) or "no trials"
    return text + f" ({len(results.stale):,} stale)" * bool(results.stale)


def settings(results: SweepOutcome, item: ScoredTrial, keys: Collection[str] | None = None) -> str:
    """The values that gave its score. Under PBT that is a history."""
    stages = results.stages(item.trial, item.report.step if item.report else 0)
    texts = [
        format_params({key: x for key, x in stage["params"].items() if keys is None or key in keys}) for stage in stages
    ]
    if len(stages) == 1:
        return texts[0]
    steps = [f"{text} from step {stage['from_step']}" for text, stage in zip(texts, stages, strict=True)]
    return "values that changed in mid-run: " + "; ".join(steps if len(steps) <= 4 else [steps[0], "…", *steps[-2:]])


def _changes(item: ScoredTrial) -> str:
    steps = [str(change["step"]) for change in item.trial.changes]
    return ", ".join(steps if len(steps) <= 4 else [*steps[:2], "…", steps[-1]]) or "-"


def _cell(params: dict[str, Any], key: str) -> str:
    return format_param(key, params[key], 40) if key in params else "-"


def _short(number: float) -> str:
    return f"{number + 0.0:.3g}"


def _scores(results: SweepOutcome, group: ScoredConfiguration) -> list[str]:
    """For each objective: the score, or the mean and half of its 95% interval."""
    losses, cells = losses_of(group), []
    for at, objective in enumerate(results.objectives):
        text = format_value(objective.sign * losses[at] + 0.0) if losses else "-"
        if len(group.samples) > 1:
            low, high = intervals.interval([sample[at] for sample in group.samples])
            text += f" ± {_short((high - low) / 2)}"
        cells.append(text)
    return cells


def _metrics(results: SweepOutcome) -> list[str]:
    return [objective.metric for objective in results.objectives]


def ranking(results: SweepOutcome, rows: int) -> Table:
    first = results.ranking.order[:rows]
    keys = list(dict.fromkeys(key for item in first for key in item.trial.params))
    seed = ["seed"] * bool(results.seeds)
    changed = ["values changed at step"] * any(item.trial.changes for item in first)
    lines = [
        [
            str(place),
            item.trial.id,
            item.trial.state + " (stale)" * (item.trial.id in results.stale),
            *(format_value(results.scores(item).get(metric, "-")) for metric in _metrics(results)),
            format_value(item.report.step) if item.report else "-",
            *(str(item.trial.seed) for _ in seed),
            *(_cell(item.trial.params, key) for key in keys),
            *(_changes(item) for _ in changed),
        ]
        for place, item in enumerate(first, start=1)
    ]
    header = ["#", "trial", "state", *_metrics(results), "step", *seed, *keys, *changed]
    return Table("Ranking", header, lines, len(results.records))


def _behind(analysis: Analysis, group: ScoredConfiguration) -> str:
    ours, best = losses_of(group), losses_of(analysis.configurations[0])
    if group is analysis.configurations[0] or not (ours and best):
        return "-"
    if group.members[0].tier:
        return group.members[0].trial.state
    if early := analysis.gap_at_stop(group):
        return f"{_short(early[0])} at step {early[1]}"
    return _short(ours[0] - best[0]) + " (within noise)" * bool(analysis.is_tied(group))


def cells(analysis: Analysis, rows: int) -> Table | None:
    """Without a search each cell is one configuration, which the ranking shows already."""
    if not analysis.searched or len(analysis.cells) < 2:
        return None
    first, results = analysis.cells[:rows], analysis.results
    keys = list(dict.fromkeys(key for cell in first for key in cell.fixed))
    lines = [
        [
            *(_cell(cell.fixed, key) for key in keys),
            *_scores(results, cell.best),
            _behind(analysis, cell.best),
            str(len(cell.configurations)),
            cell.best.members[0].trial.id,
            settings(results, cell.best.members[0], cell.tuned) if losses_of(cell.best) else "-",
        ]
        for cell in first
    ]
    header = [*keys, *_metrics(results), "behind", "tried", "trial", "best settings"]
    return Table("Each cell at its own best settings", header, lines, len(analysis.cells))


def means(analysis: Analysis, rows: int) -> Table | None:
    results, groups = analysis.results, analysis.results.ranking.groups
    if not groups:
        return None
    lines = [
        [
            *_scores(results, group),
            _behind(analysis, group),
            f"{len(group.samples)} of {len(results.seeds)}",
            *(_cell(params_of(group), key) for key in analysis.keys),
        ]
        for group in groups[:rows]
    ]
    header = [*_metrics(results), "behind", "seeds", *analysis.keys]
    return Table("Means over seeds, with 95% intervals", header, lines, len(groups))


def front(analysis: Analysis) -> list[ScoredConfiguration]:
    ids = set(analysis.results.pareto)
    return [group for group in analysis.configurations if group.members[0].trial.id in ids]


def pareto(analysis: Analysis, rows: int) -> Table | None:
    results, groups = analysis.results, front(analysis)
    lines = [
        [x.members[0].trial.id, *_scores(results, x), *(_cell(params_of(x), key) for key in analysis.keys)]
        for x in groups[:rows]
    ]
    return Table("Pareto front", ["trial", *_metrics(results), *analysis.keys], lines, len(groups)) if lines else None


def failures(analysis: Analysis, rows: int) -> Table | None:
    lines = [
        [str(len(x.trials)), x.state, x.trials[0].id, format_params(x.common) or "-", format_value(x.message, 200)]
        for x in analysis.failures[:rows]
    ]
    header = ["trials", "state", "such as", "all have", "cause"]
    return Table("Failures by cause", header, lines, len(analysis.failures)) if lines else None


def tables(analysis: Analysis, rows: int) -> list[Table]:
    found = [cells(analysis, rows), means(analysis, rows), *transfer.tables(analysis, rows)]
    found += [fit_text.table(analysis.fit, rows)] if analysis.fit else []
    return list(filter(None, [*found, pareto(analysis, rows), failures(analysis, rows)]))


def scaling_verdicts(analysis: Analysis) -> Iterator[str]:
    """What the sweep says of other sizes."""
    yield from transfer.verdicts(analysis)
    if analysis.fit:
        yield from fit_text.sentences(analysis.fit)
        yield from analysis.fit.warnings


def headline(analysis: Analysis) -> str:
    results = analysis.results
    if results.best is None:
        return no_winner(results)
    if len(results.pareto) > 1:
        return f"{format_count(len(results.pareto), 'configuration')} trade {' against '.join(_metrics(results))}."
    leader = analysis.configurations[0]
    scores = ", ".join(map(" = ".join, zip(_metrics(results), _scores(results, leader), strict=True)))
    chosen = settings(results, leader.members[0], analysis.keys)
    return f"{scores} with {chosen}" if chosen else scores


def no_winner(results: SweepOutcome) -> str:
    scored = any(item.losses for item in results.ranking.order)
    return "There is no winner: every trial with a score failed or diverged." if scored else "No trial has a score."


def _lead(analysis: Analysis, group: ScoredConfiguration) -> str | None:
    """How far the leader is ahead of it, at equal progress. None if it is not."""
    ours, best = losses_of(group), losses_of(analysis.configurations[0])
    if early := analysis.gap_at_stop(group):
        state = group.members[0].trial.state
        return f"{_short(early[0])} at step {early[1]}, where that was {state}" if early[0] > 0 else None
    return _short(ours[0] - best[0]) if ours and best and ours[0] > best[0] and not group.members[0].tier else None


def verdicts(analysis: Analysis) -> Iterator[str]:
    """How far the lead can be trusted."""
    results, groups = analysis.results, analysis.configurations
    if unfinished := sum(record.state in UNFINISHED for record in results.records):
        yield f"The ranking may still change, with {format_count(unfinished, 'trial')} unfinished."
    if len(groups) < 2 or len(results.objectives) > 1 or not results.best:
        return
    if analysis.searched and len(analysis.cells) > 1 and losses_of(analysis.cells[1].best):
        first, other = (format_params(cell.fixed) for cell in analysis.cells[:2])
        margin = _lead(analysis, analysis.cells[1].best)
        gap = f"leads {other} by {margin}" if margin else f"ranks before {other}"
        noise = ", which is within the noise of the seeds" * bool(analysis.is_tied(analysis.cells[1].best))
        yield f"With each at its own best settings, {first} {gap}{noise}."
    if tied := analysis.tied:
        names = "; ".join(format_params(params_of(group)) for group in tied[:3]) + "; …" * (len(tied) > 3)
        yield f"The leader cannot be told apart from {format_count(len(tied), 'other')} at 95% confidence: {names}."
    elif (lead := analysis.lead(groups[1])) and lead[0] > 0:
        yield f"The leader is ahead of the runner-up by {_short(lead[0])} to {_short(lead[1])}, at 95% confidence."
    elif ties := sum(
        group.sort_key[1:] == groups[0].sort_key[1:] and not group.members[0].tier for group in groups[1:]
    ):
        yield f"The best score is shared with {format_count(ties, 'other configuration')}."
    elif not (analysis.searched and len(analysis.cells) > 1) and (margin := _lead(analysis, groups[1])):
        second = groups[1].members[0]
        name = second.trial.id if second.was_mutated else format_params(second.trial.params)
        yield f"The runner-up, {name}, is behind by {margin}."


def edge_advice(analysis: Analysis) -> Iterator[Advice]:
    for edge in edges(analysis):
        axis, side = edge.axis, "upper" if edge.upper else "lower"
        span = f"{format_value(min(axis.values))} to {format_value(max(axis.values))}"
        how = "If it may be negative, widen it" if edge.crosses_zero else "Widen it"
        text = f"The best {axis.key}, {format_value(edge.value)}, is at the {side} edge of its range, {span}. {how}"
        yield Advice(text, edge.arguments)


def advice(analysis: Analysis) -> Iterator[Advice]:
    """What to try next."""
    yield from edge_advice(analysis)
    results = analysis.results
    scheduler = SCHEDULERS.get(results.spec.get("scheduler", {}).get("name"), SCHEDULERS["none"])
    repeatable = not scheduler.mutates and not analysis.axes("seed")
    if results.best and repeatable and not results.seeds and len(results.records) > 1:
        yield Advice("One seed cannot show how much of a gap is noise. Repeat the best", "'seeds={count: 5, top: 3}'")


def compute(analysis: Analysis) -> str:
    used = analysis.compute
    devices = ", ".join(f"{format_duration(seconds)} on {device}" for device, seconds in used.worker_seconds.items())
    text = f"Compute: {format_duration(used.trial_seconds)} in trials" + f" (worker time: {devices})" * bool(devices)
    text += f", over {format_duration(used.wall_seconds)} of wall time."
    text += "" if used.busy_share is None else f" The slots were busy for {used.busy_share:.0%} of their time."
    results, disk = analysis.results, analysis.results.disk
    if (cost := results.compute["cost"]) is not None:
        text += f" That is {format_usage(results.compute['device_hours'], cost)}."
    if shared := sum(record.shared_steps for record in results.records):
        text += f" Trials trained {format_count(results.compute['steps'], 'step')}, and took {shared:,} more from each other."
    if disk["forks"]:
        forks = f"{format_bytes(disk['fork_bytes'])} in {format_count(disk['forks'], 'fork point')}"
        text += f" Checkpoints take {format_bytes(disk['bytes'])}, with {forks}."
    return text
