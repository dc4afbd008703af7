"""`scheduler: auto`: two ways of spending compute, and a measure of which to trust.

Screening starts many trials, and pauses each at an early rung. Following takes the trial, paused or new, that promises
most for its cost, and runs it for as long as its own curve could still win. A model of the settled results makes that
choice, with a trial's early rank as one input. The less weight that input earns, the more compute goes to following.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy

from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Report
from orchestrator.search.budget.budget import Budget
from orchestrator.search.models import curves
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.schedulers.base import SLACK, Candidate, Decision, Scheduler
from orchestrator.search.schedulers.costs import Costs
from orchestrator.search.schedulers.field import Field
from orchestrator.search.schedulers.outlook import Outlook
from orchestrator.search.warm_start.sources import Sources
from orchestrator.search.warm_start.surrogate import OPENING, Place, Surrogate, best_first
from orchestrator.spec import methods
from orchestrator.spec.space import Cell, Point

RUNGS = 0.01, 0.14  # the shares of a run between which they lie, three times apart
USUAL_REPORTS = 40  # in a run, until one has ended
WARM_UP = 36  # trials that are screened before any is followed. A quarter of them, with a trusted source
FOLLOW_SHARE = 0.4, 0.7  # of the compute, where early ranks hold and where they do not
BUDGET = 0.42  # of an unscheduled sweep's compute, after which following starts no more
RESERVE = 10  # new trials are held back for following, or a fifth if that is more. At most half
RANDOM_SHARE = 0.1  # of screened trials are drawn at random
PILOT = 6  # whole runs by which the first of the cells that share goes ahead
MOST_PAUSED = 64  # each holds a checkpoint to resume from, and perhaps its best weights


class Auto(Scheduler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.followed: dict[Candidate, float] = {}  # to the progress at which it was taken up
        self._places: dict[Candidate, Place] = {}
        self._hyperparameters: Any = None
        self._fitted = 0
        self._given_up: list[str] = []

    @classmethod
    def expected_runs(
        cls, options: methods.Scheduler, size: float, first: float, end: float, started: float, spent: float
    ) -> float:
        # Given time, every trial is followed until its curve is believed, and each new leader to its end.
        uncapped = size * max(curves.LEAST_RUN, 4 * first / end) + 1.2 * math.log(size + 1)
        return max(min(uncapped, max(BUDGET * size, 2) + 0.5, size) - spent, (size - started) * first / end)

    def join(self, budget: Budget, share: float, sources: Sources) -> None:
        self._budget, self._share, self._pilot = budget, share, sources.is_pilot(self.cells)
        self._surrogate, self._seed = Surrogate(self.cells, sources), sources.seed(self.cells[0])
        self._shares = sources.shares(self.cells[0])

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        super().add(trial, notes)
        (self._places[trial],) = self._surrogate.places(trial.spec.cell, [trial.spec.point])
        for note in notes:
            # A paused trial whose driver died before it started again is still to be chosen.
            if "followed" in note and (note["starts"] < trial.record.starts or not trial.record.starts):
                self.followed[trial] = note["followed"]
            if "model" in note and len(note["model"]) == self._surrogate.encoder.width + 1:
                self._hyperparameters, self._fitted = numpy.array(note["model"]), note["fitted"]
            self._given_up = note.get("given_up", self._given_up)

    def _remember(self, **facts: Any) -> None:
        self.unsaved.append(Note(self.trials[0].record.id, facts))

    def _take_up(self, trial: Candidate | None, points: Sequence[Point] = ()) -> Decision:
        """Follow this trial, or a new one."""
        note = {"followed": trial.reached, "starts": trial.record.starts} if trial else {"followed": 0.0, "starts": 0}
        if trial:
            self.followed[trial] = trial.reached
        return Decision(trial, points=tuple(points), note=note)

    # What is known

    def _field(self) -> Field:
        first, furthest = self.first or 0, max((trial.reached for trial in self.trials), default=0)
        end = self.end or max(USUAL_REPORTS * first, 1.5 * furthest) or 1.0
        last = max(RUNGS[1] * end, min(3 * first, end / 3), first)
        rungs = [first * 3**n for n in range(40) if first and first * 3**n * SLACK <= last]
        return Field(self.trials, end, [rung for rung in rungs if rung >= RUNGS[0] * end * SLACK])

    def _spent(self, field: Field, costs: Costs) -> tuple[float, float]:
        """In all, and on following. A trial that has started will at least reach its first report."""
        total = following = 0.0
        for trial in self.trials:
            is_followed = trial in self.followed
            heading = (trial.reached + field.end) / 2 if is_followed and trial.active else self.first or 0
            reach, since = max(trial.reached, heading), self.followed.get(trial, max(field.rungs, default=0))
            total += costs.between(trial, 0, reach)
            following += costs.between(trial, since, reach)
        return total, following

    def _affordable(self, field: Field, costs: Costs) -> float:
        """The runs that a budget still pays for, beyond the end of the leader and of those that are followed."""
        if not self._budget or not costs.unit:
            return math.inf
        owed = [*(x for x in field.top(1) if x.waiting), *(x for x in self.trials if x.active and x in self.followed)]
        return float(self._budget.share_of(self.trials, self._share) / costs.unit - costs.to_finish(owed).sum())

    def _planned(self, spent: float, affordable: float) -> float:
        return min(max(BUDGET * self.size, 2), spent + affordable)

    def goes_first(self) -> bool:
        if not self._pilot:
            return False
        field = self._field()
        spent, _ = self._spent(field, costs := Costs(self._places, field.end, self._budget))
        half = self._planned(spent, self._affordable(field, costs)) / 2
        return spent < min(PILOT, half) and len(self.trials) < (self._screened + self.size) / 2 - 1

    def has_ended(self, trial: Candidate) -> bool:
        """A trial that was only screened says too little."""
        over = trial.waiting or super().has_ended(trial)
        return over and (trial.record.state in ("completed", "diverged") or trial in self.followed)

    # What to do

    def judge(self, trial: Candidate, report: Report) -> Action:
        aside, field = Action.PAUSE if report.saves else Action.STOP, self._field()
        if self.finishing(trial):
            return Action.CONTINUE
        if (self.end or report.saves) and field.is_hopeless(trial):
            return aside
        before = trial.progress[-2] if len(trial.progress) > 1 else 0
        crossed = [rung for rung in field.rungs if before < rung * SLACK <= trial.reached]
        if trial in self.followed or not crossed:
            return Action.CONTINUE
        if report.saves and crossed[-1] == field.rungs[-1]:
            return aside
        return Action.CONTINUE if trial in field.leaders(crossed[-1], lenient=not report.saves) else aside

    def is_worth_saving(self, trial: Candidate, seconds: float, pause: float) -> bool:
        """By the chance that it goes on, which is lower the further back it lies."""
        field = self._field()
        scores = [score for other in field.known if (score := other.at(trial.reached)) is not None]
        ahead = sum(score < trial.scores[-1] for score in scores) / max(len(scores), 1)
        return not field.is_hopeless(trial) and (1 - ahead) ** 2 * seconds > pause

    def pick(self, open_cell: Cell | None) -> Decision | None:
        field = self._field()
        costs = Costs(self._places, field.end, self._budget)
        if (affordable := self._affordable(field, costs)) <= 0:
            self._budget.refused = True
        if self.closing or affordable <= 0:
            return self._finish(field)
        with gp.one_thread():
            self._surrogate.refresh()
            return self._choose(open_cell, field, costs, affordable) or self._finish(field)

    def _choose(self, cell: Cell | None, field: Field, costs: Costs, affordable: float) -> Decision | None:
        generator = random.Random(f"{self._seed} {len(self.trials)} {len(self.followed)}")
        searched = cell is not None and bool(cell.searched)
        screens = cell is not None and len(self.trials) < self._screened
        if cell and (not field.known or (screens and len(self.trials) < OPENING)):
            return Decision(points=tuple(self._surrogate.opening(cell, len(self.trials)) if searched else ()))
        if not field.known:
            return None
        if cell and self._shares and len(self.trials) == self.size - 1 and affordable >= 1:
            if winners := self._surrogate.winners(cell, self._model(field, field.losses()), [*self._places.values()]):
                return self._take_up(None, winners)
        spent, following = self._spent(field, costs)
        owed_to_new = max(self.size - len(self.trials), 0) * min(field.rungs, default=0) / field.end
        may_follow = not self.end or spent + owed_to_new < max(BUDGET * self.size, 2)
        promotable = [x for x in field.promotable(costs, lenient=not screens) if self._budget.lets_start(x)]
        idle = not (promotable or screens)
        if may_follow and (idle or (following < FOLLOW_SHARE[1] * spent and self._is_warm(field, spent, affordable))):
            outlook = self._outlook(field)
            share = FOLLOW_SHARE[1] - (FOLLOW_SHARE[1] - FOLLOW_SHARE[0]) * outlook.agreement
            if idle or following < share * spent:
                if move := self._follow(cell, field, outlook, costs, affordable, generator):
                    return move
        if promotable:
            return Decision(promotable[0])
        return Decision(points=self._screen(cell, field, costs, generator) if searched else ()) if cell else None

    @property
    def _screened(self) -> float:
        return self.size - min(max(RESERVE, self.size / 5), self.size / 2) * bool(self.cells[0].searched)

    def _is_warm(self, field: Field, spent: float, affordable: float) -> bool:
        if len(self.trials) >= min(WARM_UP, self._screened) or spent > self._planned(spent, affordable) / 3:
            return True
        trust = self._surrogate.trust(self._model(field, field.losses())) if self._surrogate.sources else 0
        return len(self.trials) >= WARM_UP * (1 - 0.75 * trust)

    def _finish(self, field: Field) -> Decision | None:
        """The winner is always a whole run. One that leads before the cooldown gets its own."""
        for leader in (*field.top(1), *field.flat_leaders()):
            if leader.waiting:
                leader = field.on_the_way_to(leader)
                return Decision(leader) if leader in self.followed else self._take_up(leader)
        return None

    def resumable(self) -> list[Candidate]:
        field = self._field()
        return field.promotable(Costs(self._places, field.end, self._budget), lenient=True)

    # The models

    def _inputs(self, trials: Sequence[Candidate]) -> gp.Inputs:
        return self._surrogate.inputs([self._places[trial] for trial in trials])

    def _model(self, field: Field, losses: Sequence[float]) -> gp.GaussianProcess:
        """Of all the trials that have a score."""
        kept = gp.thinned(scores := gp.normal_scores(losses))
        data, prior = self._inputs([field.known[at] for at in kept]), self._surrogate.prior
        if self._hyperparameters is None or len(losses) > 1.2 * self._fitted:
            self._hyperparameters = gp.fit_hyperparameters(data, scores[kept], prior, self._hyperparameters)
            self._fitted = len(losses)
            self._remember(model=self._hyperparameters.tolist(), fitted=self._fitted)
        return gp.GaussianProcess(data, scores[kept], self._hyperparameters, prior)

    def _candidates(self, cell: Cell, model: gp.GaussianProcess, field: Field, generator: random.Random) -> list[Place]:
        losses = dict(zip(field.known, field.losses(), strict=True))
        ranked = [self._places[x] for x in sorted(self.trials, key=lambda x: losses.get(x, math.inf))]
        return self._surrogate.candidates(cell, model, ranked, generator)

    def _screen(self, cell: Cell, field: Field, costs: Costs, generator: random.Random) -> tuple[Point, ...]:
        if generator.random() < RANDOM_SHARE:
            return tuple(gp.candidates(cell, [], generator, 20))
        model = self._model(field, field.losses(doubt=generator.random() < 1 / 3))
        if not (places := self._candidates(cell, model, field, generator)):
            return ()
        model.expect(self._inputs([x for x in self.trials if x.active and not x.scores][-gp.MODELLED :]))
        gains = model.expected_improvement(self._surrogate.inputs(places))
        return tuple(best_first(places, costs.worth(gains, [], places, field.top(3))))

    def _outlook(self, field: Field) -> Outlook:
        return Outlook(field, self._places, self._surrogate, self._model(field, field.early_losses()))

    def _follow(
        self, cell: Cell | None, field: Field, outlook: Outlook, costs: Costs, affordable: float, draw: random.Random
    ) -> Decision | None:
        new = self._candidates(cell, self._model(field, field.losses()), field, draw) if cell and cell.searched else []
        if not (field.open or new):
            return self._take_up(None) if cell else None
        prices, count = costs.to_finish(field.open, new), len(field.open)
        payable = (prices <= affordable) & [*map(self._budget.lets_start, field.open), *[True] * len(new)]
        if not payable.any():
            self._budget.refused = True
            return None
        gains = outlook.gains(new, [trial for trial in self.trials if trial.active and trial in self.followed])
        worths = numpy.where(payable, costs.worth(gains, field.open, new, field.top(3)), -math.inf)
        if worths[best := int(worths.argmax())] < 0:
            return None
        if best < count:
            return self._take_up(field.on_the_way_to(field.open[best]))
        return self._take_up(None, best_first(new, worths[count:]))

    def give_up(self) -> list[Candidate]:
        waiting = [trial for trial in self.trials if trial.waiting]
        if left := [trial for trial in waiting if trial.record.id in self._given_up]:  # the driver died meanwhile
            self._given_up = []
            return left
        self._given_up = []
        if len(waiting) <= MOST_PAUSED:
            return []
        field, gains = self._field(), {}
        if field.open:
            with gp.one_thread():
                self._surrogate.refresh()
                gains = dict(zip(field.open, self._outlook(field).gains(), strict=True))
        early = set(sorted(waiting, key=field.loss)[: max(MOST_PAUSED // 4, 1)])
        waiting.sort(key=lambda x: (x in gains, x in early, gains.get(x, 0), -field.loss(x)))
        del waiting[len(waiting) - MOST_PAUSED * 7 // 8 :]
        self._remember(given_up=[trial.record.id for trial in waiting])
        return waiting
