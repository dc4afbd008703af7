"""`scheduler: auto`: two ways of spending compute, and a measure of which to trust.

Screening starts many trials, pauses each at a rung, and promotes the best third. That is cheap, but
believes early ranks. Following ignores them: it takes the trial, paused or new, that a model of the
settled results alone likes best, and runs it for as long as its own curve could still win. The less
early ranks agree with settled ones, the more of the compute goes to following.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Report
from orchestrator.search import gaussian_process as gp
from orchestrator.search.schedulers.base import LAST_RUNG, SLACK, Candidate, Decision, Phase, Scheduler
from orchestrator.spec.space import Cell, Point

REDUCTION = 3
FOLLOW_SHARE = (0.1, 0.7)  # of the compute, under full agreement and under none
BUDGET = 0.42  # of an unscheduled sweep's compute, after which following starts no more
RESERVE = 0.4  # of the new trials are held back for following
MOST_PAUSED = 64  # each holds one checkpoint
MODELLED = 96  # trials, which bounds the time that a decision takes
CANDIDATES = 128
SCREEN_AFTER, FOLLOW_AFTER = 12, 3  # results that each model needs
WARM_UP = 16  # trials that are screened before any is followed
RANDOM_SHARE = 0.3  # of screened trials are drawn at random
EXPLORATION = 0.5  # standard deviations in screening's upper confidence bound
LEAST_RUN = 0.2  # of a run, before its own curve is believed
TAKE_OFF = 0.03  # of the way to the best, before which a curve counts as flat
LONGEST_PLATEAU = 0.5  # of a run
SLOWEST = 0.4  # the least share of its recent pace that a curve is taken to keep
LAST_RUNS = 8  # with no more whole runs than this left in the budget, following explores less
LEADERS = 3  # settled trials by whose early places the agreement is measured
UPSET = (0.25, 0.6)  # an early place in the first quarter is none, and one behind 60% of the field a whole one


class Auto(Scheduler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.followed: dict[Candidate, float] = {}  # to the progress at which it was taken up
        self._encoder = gp.Encoder(self.cells)
        self._rows: dict[Candidate, Any] = {}
        self._hyperparameters: Any = None
        self._fitted = 0
        self._given_up: list[str] = []

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        super().add(trial, notes)
        self._rows[trial] = self._encoder.rows(trial.spec.cell, [trial.spec.point])[0]
        for note in notes:
            # A paused trial whose driver died before it started again is still to be chosen.
            if "followed" in note and (note["starts"] < trial.record.starts or not trial.record.starts):
                self.followed[trial] = note["followed"]
            if "model" in note and len(note["model"]) == len(gp.prior_hyperparameters(len(self._rows[trial]))):
                self._hyperparameters, self._fitted = numpy.array(note["model"]), note["fitted"]
            self._given_up = note.get("given_up", self._given_up)

    def _remember(self, **facts: Any) -> None:
        self.unsaved.append(Note(self.trials[0].record.id, facts))

    def _take_up(self, trial: Candidate | None, points: tuple[Point, ...] = ()) -> Decision:
        """Follow this trial, or a new one."""
        if trial:
            self.followed[trial] = trial.reached
        note = {"followed": trial.reached, "starts": trial.record.starts} if trial else {"followed": 0.0, "starts": 0}
        return Decision(trial, points=points, note=note)

    # What is known

    def _rungs(self) -> list[float]:
        rungs, rung = [], self.first
        limit = self.end * LAST_RUNG if self.end else max((trial.reached for trial in self.trials), default=0)
        while rung and rung * SLACK <= limit:
            rungs.append(rung)
            rung *= REDUCTION
        return rungs

    def _loss(self, trial: Candidate) -> float:
        return trial.scores[-1] if trial.scores and trial.record.state != "diverged" else math.inf

    def _known(self) -> list[Candidate]:
        return [x for x in self.trials if x.record.state == "diverged" or (x.scores and x.record.state != "failed")]

    def _flat_leaders(self, known: Sequence[Candidate]) -> dict[Phase, tuple[float, Candidate]]:
        found: dict[Phase, tuple[float, Candidate]] = {}
        for trial in known:
            if (flat := trial.last_flat()) and flat[1] < found.get(flat[0], [math.inf])[0]:
                found[flat[0]] = flat[1], trial
        return found

    def _best(self, known: Sequence[Candidate]) -> dict[Phase, float]:
        """A cooldown has none, since its first pace says nothing of its end."""
        flat = {phase: score for phase, (score, _) in self._flat_leaders(known).items()}
        return {Phase(): min(map(self._loss, known), default=math.inf), **flat}

    def _hopeless(self, trial: Candidate, bests: dict[Phase, float]) -> bool:
        """At its recent pace it would not catch the best."""
        if (best := bests.get(trial.phase(trial.reached))) is None:
            return False
        if not self.end or len(trial.scores) < 4 or trial.reached < LEAST_RUN * self.end * SLACK:
            return False
        flat = trial.scores[0] - trial.scores[-1] < TAKE_OFF * (trial.scores[0] - best)
        if flat and trial.reached < LONGEST_PLATEAU * self.end:  # its pace says nothing before it has started to learn
            return False
        back = len(trial.scores) - 1 - max(2, len(trial.scores) // 3)
        span = trial.reached - trial.progress[back]
        pace = (trial.scores[back] - trial.scores[-1]) / span if span > 0 else math.inf
        since_start = (trial.scores[0] - trial.scores[back]) / (trial.progress[back] - trial.progress[0] or math.inf)
        if 0 < pace < since_start:  # it is slowing down, and will go on doing so
            pace *= max(pace / since_start, SLOWEST)
        return trial.scores[-1] - max(pace, 0) * max(self.end - trial.reached, span) > best

    def _settled(self, known: Sequence[Candidate]) -> list[Candidate]:
        best = self._best(known)
        return [x for x in known if x.record.state in ("completed", "diverged") or self._hopeless(x, best)]

    def agreement(self) -> float:
        """From 0 to 1: how well the best settled trials already stood at the first rungs."""
        settled = sorted((x for x in self._settled(self._known()) if self._loss(x) < math.inf), key=self._loss)
        upsets = 0.0
        fields = {rung: [score for x in self.trials if (score := x.at(rung)) is not None] for rung in self._rungs()[:2]}
        for trial in settled[:LEADERS]:
            own = {rung: score for rung in fields if (score := trial.at(rung)) is not None}
            place = max(
                (sum(x < score for x in fields[rung]) / len(fields[rung]) for rung, score in own.items()), default=0
            )
            upsets += min(max((place - UPSET[0]) / (UPSET[1] - UPSET[0]), 0), 1)
        return 1 - upsets / LEADERS

    def _spent(self) -> tuple[float, float]:
        """In all, and on following. A trial that has started will at least reach its first report."""
        followed = [trial for trial in self.trials if trial in self.followed]  # in an order that a restart keeps
        following = sum(max(trial.reached - self.followed[trial], self.first or 0) for trial in followed)
        running = [trial for trial in followed if trial.active]
        promised = sum(max((self.end or 0) - trial.reached, 0) for trial in running) / 2
        return sum(max(x.reached, self.first or 0) for x in self.trials) + promised, following + promised

    def _leaders(self, rung: float, lenient: bool) -> list[Candidate]:
        scores = {x: score for x in self.trials if x.record.state != "diverged" and (score := x.at(rung)) is not None}
        fields: dict[Phase, list[Candidate]] = {}
        for trial in sorted(scores, key=scores.__getitem__):
            fields.setdefault(trial.phase(rung), []).append(trial)
        return [trial for own in fields.values() for trial in own[: max(len(own) // REDUCTION, lenient)]]

    # What to do

    def judge(self, trial: Candidate, report: Report) -> Action:
        aside = Action.PAUSE if report.saves else Action.STOP
        if self.finishing(trial):
            return Action.CONTINUE
        if self._hopeless(trial, self._best(self._known())):
            return aside
        before = trial.progress[-2] if len(trial.progress) > 1 else 0
        crossed = [rung for rung in self._rungs() if before < rung * SLACK <= trial.reached]
        if trial in self.followed or not crossed or trial in self._leaders(crossed[-1], not report.saves):
            return Action.CONTINUE
        return aside

    def _open(self) -> list[Candidate]:
        best = self._best(self._known())
        return [trial for trial in self.trials if trial.waiting and not self._hopeless(trial, best)]

    def _promotable(self, lenient: bool) -> list[Candidate]:
        rungs, waiting = self._rungs(), set(self._open())
        found = []
        for rung, above in reversed(list(zip(rungs, [*rungs[1:], math.inf], strict=False))):
            found += [x for x in self._leaders(rung, lenient) if x in waiting and x.reached < above * SLACK]
        return found

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not self.trials:  # one whole run tells how long a run is
            return None if not open_cell else Decision() if self.known_end else self._take_up(None)
        generator = random.Random(f"{self.seed} {len(self.trials)} {len(self.followed)}")
        spent, following = self._spent()
        owed_to_new = max(self.size - len(self.trials), 0) * (self.first or 0)
        runs_left = max(BUDGET * self.size, 2) - (spent + owed_to_new) / self.end if self.end else 0
        low, high = FOLLOW_SHARE
        owed = following < (high - (high - low) * self.agreement()) * spent
        screens = open_cell is not None and len(self.trials) < self.size * (1 - RESERVE)
        promotable = self._promotable(lenient=not screens)
        with gp.one_thread():
            warmed_up = len(self.trials) >= min(WARM_UP, self.size * (1 - RESERVE))
            if runs_left > 0 and ((owed and warmed_up) or not (promotable or screens)):
                if move := self._follow(open_cell, generator, explores=runs_left > LAST_RUNS):
                    return move
            if promotable:
                return Decision(promotable[0])
            if open_cell:
                return Decision(points=self._screen(open_cell, generator))
        return self._finish()

    def _finish(self) -> Decision | None:
        """The winner is always a whole run. One that leads before the cooldown gets its own."""
        known = self._known()
        flat = [trial for _, trial in self._flat_leaders(known).values()]
        for leader in (min(known, key=self._loss, default=None), *flat):
            if leader and leader.waiting:
                return Decision(leader) if leader in self.followed else self._take_up(leader)
        return None

    def resumable(self) -> list[Candidate]:
        return self._promotable(lenient=True)

    def _model(self, trials: Sequence[Candidate], running: Sequence[Candidate]) -> gp.GaussianProcess:
        rows, targets = self._data(trials)
        known = self._known()
        if self._hyperparameters is None or len(known) > 1.2 * self._fitted:
            start = gp.prior_hyperparameters(rows.shape[1]) if self._hyperparameters is None else self._hyperparameters
            self._hyperparameters, self._fitted = gp.fit_hyperparameters(*self._data(known), start), len(known)
            self._remember(model=self._hyperparameters.tolist(), fitted=self._fitted)
        settings = self._hyperparameters
        if len(trials) < len(known):  # what matters early is a hint of what matters late, and no more
            settings = (settings + gp.prior_hyperparameters(rows.shape[1])) / 2
        return gp.GaussianProcess(rows, targets, settings, numpy.array([self._rows[x] for x in running[-MODELLED:]]))

    def _data(self, trials: Sequence[Candidate]) -> tuple[Any, Any]:
        if len(trials) > MODELLED:
            order = sorted(trials, key=self._loss)
            rest = order[MODELLED // 2 :]
            trials = order[: MODELLED // 2] + rest[:: math.ceil(len(rest) / (MODELLED // 2))]
        return numpy.array([self._rows[x] for x in trials]), gp.normal_scores([self._loss(x) for x in trials])

    def _ranked(
        self, gain: Callable[[Any], Any], cell: Cell, among: Sequence[Candidate], generator: random.Random
    ) -> list[tuple[float, Point]]:
        leaders = [x.spec.point for x in sorted((x for x in among if x.spec.cell is cell), key=self._loss)[:5]]
        tried = {tuple(x.spec.point.items()) for x in self.trials if x.spec.cell is cell}
        points = [x for x in gp.candidates(cell, leaders, generator, CANDIDATES) if tuple(x.items()) not in tried]
        gains = gain(self._encoder.rows(cell, points)) if points else []
        return sorted(zip(gains, points, strict=True), key=lambda item: -item[0])

    def _screen(self, cell: Cell, generator: random.Random) -> tuple[Point, ...]:
        known = self._known()
        if not cell.searched:
            return ()
        if len(known) < SCREEN_AFTER or generator.random() < RANDOM_SHARE:
            return tuple(gp.candidates(cell, [], generator, 20))
        model = self._model(known, [x for x in self.trials if x.active and not x.scores])
        return tuple(
            point
            for _, point in self._ranked(
                lambda rows: model.upper_confidence_bound(rows, EXPLORATION), cell, known, generator
            )
        )

    def _follow(self, open_cell: Cell | None, generator: random.Random, explores: bool) -> Decision | None:
        settled, waiting = self._settled(self._known()), self._open()
        trial: Candidate | None = None
        points: tuple[Point, ...] = ()
        if len(settled) < FOLLOW_AFTER:  # too little to model, so try the early leader and then others
            waiting.sort(key=self._loss)
            trial = waiting[min(len(settled) * len(waiting) // 4, len(waiting) - 1)] if waiting else None
        else:
            model = self._model(settled, [x for x in self.followed if x.active])
            gain = model.expected_improvement if explores else lambda rows: model.upper_confidence_bound(rows, 1.0)
            gains = gain(numpy.array([self._rows[x] for x in waiting])) if waiting else numpy.zeros(0)
            new = self._ranked(gain, open_cell, settled, generator) if open_cell and open_cell.searched else []
            if len(gains) and (not new or gains.max() >= new[0][0]):
                trial = waiting[int(gains.argmax())]
            points = tuple(point for _, point in new)
        if trial:
            return self._take_up(trial)
        return self._take_up(None, points) if open_cell else None

    def give_up(self) -> list[Candidate]:
        waiting = [trial for trial in self.trials if trial.waiting]
        if left := [trial for trial in waiting if trial.record.id in self._given_up]:  # the driver died meanwhile
            self._given_up = []
            return left
        self._given_up = []
        if len(waiting) <= MOST_PAUSED:
            return []
        hopeful, settled = set(self._open()), self._settled(self._known())
        gains = dict.fromkeys(waiting, 0.0)
        if len(settled) >= FOLLOW_AFTER:
            with gp.one_thread():
                rows = numpy.array([self._rows[trial] for trial in waiting])
                gains = dict(zip(waiting, self._model(settled, []).expected_improvement(rows), strict=True))
        early = set(sorted(waiting, key=self._loss)[: MOST_PAUSED // 4])
        waiting.sort(key=lambda x: (x in hopeful, x in early, gains[x], -self._loss(x)))
        del waiting[len(waiting) - MOST_PAUSED * 7 // 8 :]
        self._remember(given_up=[trial.record.id for trial in waiting])
        return waiting
