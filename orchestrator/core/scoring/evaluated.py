"""Says which trials each evaluation is for. A "deciding" evaluation gives an objective or a constraint's metric."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from orchestrator.core.scoring.objective import Objective, deciding_metrics
from orchestrator.core.scoring.ranking import Ranking
from orchestrator.core.scoring.standing import ScoredTrial, has_finished


def required_metrics(name: str, objectives: Sequence[Objective]) -> tuple[str, ...]:
    """Return the metrics of one evaluation that an objective or a constraint needs, without their `NAME/`."""
    prefix = f"{name}/"
    needed = (metric.removeprefix(prefix) for metric in deciding_metrics(objectives) if metric.startswith(prefix))
    return tuple(dict.fromkeys(needed))


def deciding_evaluations(names: Iterable[str], objectives: Sequence[Objective]) -> list[str]:
    """Return those of the evaluations that every finished trial needs before it can win."""
    return [name for name in names if required_metrics(name, objectives)]


def best_trials(ranking: Ranking, top: int) -> list[ScoredTrial]:
    """Return the best `top` trials of each block, the Pareto front, and the winner of each cell that is compared."""
    best = [scored for block in ranking.within_blocks for scored in block.order[:top]]
    best += ranking.pareto
    best += [winner.members[0] for winner in ranking.cell_winners]
    return list({scored.trial.id: scored for scored in best if scored.may_win}.values())


def wanted_evaluations(
    ranking: Ranking, tops: Mapping[str, int], objectives: Sequence[Objective]
) -> Iterator[tuple[ScoredTrial, str]]:
    """Yield each trial with the name of each evaluation that it should have, given how many of the best get each."""
    if ranking.awaits_series:
        return
    deciding = deciding_evaluations(tops, objectives)
    for name, top in tops.items():
        if name in deciding:
            yield from ((scored, name) for scored in ranking.order if scored.report and has_finished(scored.trial))
        else:
            yield from ((scored, name) for scored in best_trials(ranking, top))
