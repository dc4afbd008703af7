"""How the trials under `auto` stand at one moment."""

import heapq
import math
import statistics
from collections.abc import Sequence
from functools import cached_property

from orchestrator.search.models import curves
from orchestrator.search.schedulers.base import SLACK, Candidate, Phase
from orchestrator.search.schedulers.costs import Costs

PROMOTED = 4  # one in so many, at each rung


class Field:
    """`end` is the progress of a whole run, or a guess at it."""

    def __init__(self, trials: Sequence[Candidate], end: float, rungs: list[float]) -> None:
        self.trials, self.end, self.rungs = trials, end, rungs
        self.known = [x for x in trials if x.record.state == "diverged" or (x.scores and x.record.state != "failed")]

    def loss(self, trial: Candidate) -> float:
        return trial.scores[-1] if trial.scores and trial.record.state != "diverged" else math.inf

    def top(self, count: int) -> list[Candidate]:
        return heapq.nsmallest(count, self.known, key=self.loss)

    @cached_property
    def _stuck(self) -> set[Candidate]:
        flags = curves.stuck([trial.values for trial in self.known], list(map(self.loss, self.known)))
        return {trial for trial, flag in zip(self.known, flags, strict=True) if flag}

    def losses(self, until: float = math.inf, doubt: bool = False) -> list[float]:
        """Of the known trials, as the models see them: one that is stuck is as bad as one that diverged.

        With `doubt` it is not while it leads, since it may have converged before its first report.
        """
        stuck = () if doubt and min(self.known, key=self.loss) in self._stuck else self._stuck
        found = []
        for trial in self.known:
            then = trial.at(until) if self.loss(trial) < math.inf else None
            found.append(math.inf if trial in stuck else self.loss(trial) if then is None else then)
        return found

    def early_losses(self) -> list[float]:
        return self.losses(until=max(self.rungs, default=math.inf))

    @cached_property
    def _flat(self) -> dict[Phase, tuple[float, Candidate]]:
        found: dict[Phase, tuple[float, Candidate]] = {}
        for trial in self.known:
            if (flat := trial.last_flat()) and flat[1] < found.get(flat[0], [math.inf])[0]:
                found[flat[0]] = flat[1], trial
        return found

    def flat_leaders(self) -> list[Candidate]:
        """Under wsd: the best of each length, before the cooldown."""
        return [trial for _, trial in self._flat.values()]

    def on_the_way_to(self, trial: Candidate) -> Candidate:
        """The shortest such leader of its lineage. That will run anyway, and leaves a fork point for longer ones."""
        length = trial.phase(trial.reached).length
        kin = [
            (phase.length, x) for phase, (_, x) in self._flat.items() if x.waiting and x.spec.root == trial.spec.root
        ]
        shorter = [pair for pair in kin if pair[0] < length and trial.spec.root]
        return min(shorter, key=lambda pair: pair[0])[1] if shorter else trial

    @cached_property
    def _bests(self) -> dict[Phase, float]:
        """A cooldown has none, since its first pace says nothing of its end."""
        flat = {phase: score for phase, (score, _) in self._flat.items()}
        return {Phase(): min(map(self.loss, self.known), default=math.inf), **flat}

    def is_hopeless(self, trial: Candidate) -> bool:
        best = self._bests.get(trial.phase(trial.reached)) if len(trial.scores) > 1 else None
        return best is not None and curves.is_hopeless(trial, best, self.end)

    @cached_property
    def settled(self) -> list[Candidate]:
        return [x for x in self.known if x.record.state in ("completed", "diverged") or self.is_hopeless(x)]

    @cached_property
    def open(self) -> list[Candidate]:
        """Paused, and still worth going on with."""
        return [trial for trial in self.known if trial.waiting and not self.is_hopeless(trial)]

    def _ranked(self, rung: float) -> list[list[Candidate]]:
        """Those that have reached it, best first, in each phase."""
        scores = {x: score for x in self.trials if x.record.state != "diverged" and (score := x.at(rung)) is not None}
        phases: dict[Phase, list[Candidate]] = {}
        for trial in sorted(scores, key=lambda x: (x in self._stuck, scores[x])):
            phases.setdefault(trial.phase(rung), []).append(trial)
        return list(phases.values())

    def leaders(self, rung: float, lenient: bool) -> list[Candidate]:
        return [trial for own in self._ranked(rung) for trial in own[: max(len(own) // PROMOTED, lenient)]]

    def promotable(self, costs: Costs, lenient: bool) -> list[Candidate]:
        """One that costs four times the usual must be in the better half of the leaders."""
        waiting, found = set(self.open), []
        for rung, above in reversed(list(zip(self.rungs, self.rungs[1:], strict=False))):
            for own in self._ranked(rung):
                room = max(len(own) // PROMOTED, lenient)
                due = [(at, x) for at, x in enumerate(own[:room]) if x in waiting and x.reached < above * SLACK]
                usual = statistics.median(costs.between(x, 0, self.end) for x in own) if due else 1
                found += [x for at, x in due if at * math.sqrt(costs.between(x, 0, self.end) / usual) < room]
        # The rungs move up once a run has turned out long.
        return found + [x for x in self.open if self.rungs and x.reached < self.rungs[0] * SLACK]
