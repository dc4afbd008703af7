"""Implements `scheduler: auto`: two ways of spending compute, and a measure of which to trust.

Screening starts many trials, and pauses each at an early rung. Following takes the trial, paused or new, that promises
most for its cost, and runs it for as long as its own curve could still win. A model of the known final results makes
that choice, with a trial's early rank as one input. The less weight that input earns, the more goes to following.

Compute is counted in typical whole runs. A "source" is an earlier sweep or another cell that the search learns from.
Under `search.share_cells`, the "pilot" is the first cell, which runs ahead so that the others can learn from it.
"""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Report
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import SLACK, Candidate
from orchestrator.search.models import curves
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.run_length import RunLengths
from orchestrator.search.schedulers.auto_models import COST_LEADERS, AutoModels
from orchestrator.search.schedulers.base import Decision, Scheduler, SearchProgress
from orchestrator.search.schedulers.costs import Costs
from orchestrator.search.schedulers.final_score_model import FinalScoreModel
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.schedulers.trial_sample import Sample, Training, TrialSampler
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.search.warm_start.surrogate import OPENING_TRIALS, Surrogate, best_first
from orchestrator.spec import methods
from orchestrator.spec.space import Cell, Point

LOWEST_RUNG = 0.01  # of a run
HIGHEST_RUNG = 0.14  # of a run
RUNG_FACTOR = 3  # from one rung to the next
MAX_RUNGS = 40
# Until a trial has completed, a run is guessed to have so many reports, or to be so much longer than the furthest.
GUESSED_REPORTS = 40
GUESSED_LENGTH_FACTOR = 1.5
MAX_REPORTS_OF_NAMED_LENGTH = 1000

WARM_UP_TRIALS = 36  # so many trials are screened before any is followed
WARM_UP_SAVED_BY_TRUST = 0.75  # the fraction of those trials that a fully trusted source makes needless
MIN_FOLLOW_SHARE = 0.4  # the fraction of the compute for following, if early ranks predict final ones
MAX_FOLLOW_SHARE = 0.7  # the same fraction, if they do not
COMPUTE_SHARE = 0.42  # following ends at this fraction of the compute that running all trials in full would take
MIN_PLANNED_RUNS = 2
MIN_RESERVED_TRIALS = 10  # new trials that are held back for following
PILOT_RUNS = 6  # whole runs by which the pilot cell goes ahead
MAX_PAUSED = 64  # trials. Each holds a checkpoint to resume from, and perhaps its best weights


class _Situation(NamedTuple):
    """What one decision rests on."""

    open_cell: Cell | None  # the cell that a new trial would be in, if one may start
    board: Leaderboard
    costs: Costs
    affordable_runs: float
    generator: random.Random


def _planned_runs(size: float) -> float:
    """Return the compute, in whole runs, that a search of so many trials is meant to take."""
    return max(COMPUTE_SHARE * size, MIN_PLANNED_RUNS)


def _guess_end(sample: Sample, first_report: float, run_lengths: RunLengths | None) -> float:
    """Return a guess at the progress of a whole run, for use until a trial has completed.

    If a param such as `epochs` sets the length, the steps are taken to count it until a trial has run past its value.
    """
    furthest = max((trial.reached for trial in sample.trials), default=0)
    named_length = run_lengths.named_length() if run_lengths else None
    if named_length and furthest < named_length <= MAX_REPORTS_OF_NAMED_LENGTH * first_report:
        return named_length
    return max(GUESSED_REPORTS * first_report, GUESSED_LENGTH_FACTOR * furthest) or 1.0


class Auto(Scheduler):
    """Screens many trials and follows the promising ones. The module's docstring gives the idea."""

    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        super().__init__(options, seed, end, size, cells)
        self._followed: dict[Candidate, float] = {}  # each with the progress at which it was taken up
        self._sampler = TrialSampler()
        self._given_up_ids: list[str] = []  # from a stored note, in case the driver died before it pruned them

    @classmethod
    def expected_runs(cls, options: methods.Scheduler, search: SearchProgress) -> float:
        # Without the cap, every trial runs until its curve can be extrapolated, and each new leader runs to its end.
        # The number of new leaders grows with the logarithm of the number of trials.
        fraction_until_judged = max(curves.MIN_RUN_SHARE, curves.MIN_POINTS * search.first_report / search.end)
        runs_of_leaders = 1.2 * math.log(search.size + 1)
        uncapped = search.size * fraction_until_judged + runs_of_leaders
        cap = _planned_runs(search.size) + 0.5  # the last trial that is followed runs on past the plan
        first_reports_owed = (search.size - search.started) * search.first_report / search.end
        return max(min(uncapped, cap, search.size) - search.spent, first_reports_owed)

    def join(self, budget: Budget, share: float, warm_start: WarmStartSources) -> None:
        self._budget = budget
        self._budget_share = share
        self._is_pilot = warm_start.is_pilot(self.cells)
        self._shares_results = warm_start.shares(self.cells[0])
        self._cell_seed = warm_start.seed(self.cells[0])
        self._models = AutoModels(Surrogate(self.cells, warm_start), self._save_note)

    def add(self, trial: Candidate, notes: list[dict[str, Any]]) -> None:
        super().add(trial, notes)
        self._models.add(trial, notes)
        starts = trial.record.starts
        for note in notes:
            # The note is stored before the start that it announces. If the driver died in between, a paused trial
            # does not count as followed and must be chosen again. A new trial does count, since it is queued anyway.
            if "followed" in note and (note["starts"] < starts or not starts):
                self._followed[trial] = note["followed"]
            if "given_up" in note:
                self._given_up_ids = note["given_up"]

    def observe(self, trial: Candidate) -> None:
        super().observe(trial)
        self._sampler.note_change(trial)

    def _save_note(self, facts: dict[str, Any]) -> None:
        """Queue a note about the whole scope. It is stored with the scope's first trial."""
        self.unsaved_notes.append(Note(id=self.trials[0].record.id, facts=facts))

    # What is known

    def _leaderboard(self) -> Leaderboard:
        """Return the present standings, with rungs that start from the first report and suit the length of a run."""
        first_report = self.first_report or 0
        sample = self._sampler.sample()
        end = self.end or _guess_end(sample, first_report, self.run_lengths)
        if not first_report:
            return Leaderboard(sample, end, rungs=[])
        # A run with few reports still gets one rung, and a second if that lies within its first third.
        highest = max(HIGHEST_RUNG * end, min(RUNG_FACTOR * first_report, end / 3), first_report)
        all_levels = (first_report * RUNG_FACTOR**level for level in range(MAX_RUNGS))
        rungs = [rung for rung in all_levels if rung * SLACK <= highest and rung >= LOWEST_RUNG * end * SLACK]
        return Leaderboard(sample, end, rungs)

    def _costs(self, board: Leaderboard) -> Costs:
        return Costs(board.sample, self._models.points, board.end, self._budget, self.run_lengths)

    def _followed_and_active(self) -> list[Candidate]:
        return [trial for trial in self._sampler.open_trials() if trial.active and trial in self._followed]

    def _compute_used(self, board: Leaderboard, costs: Costs) -> Training:
        """Return the compute used so far and what is as good as committed, in typical whole runs.

        Every trial will at least reach its first report, and one that is being followed is taken to go half the rest.
        Training counts as following from where the trial was taken up, or else from the highest rung.
        """
        highest_rung = max(board.rungs, default=0)
        total = 0.0
        on_following = 0.0
        for trial in board.sample.trials:
            if trial.active and trial in self._followed:
                heading_for = (trial.reached + board.end) / 2
            else:
                heading_for = self.first_report or 0
            progress = max(trial.reached, heading_for)
            total += costs.between(trial, 0, progress)
            on_following += costs.between(trial, self._followed.get(trial, highest_rung), progress)
        if board.sample.weights:
            left_out = self._progress_left_out(board.sample, highest_rung)
            total += costs.of_left_out(left_out.total)
            on_following += costs.of_left_out(left_out.on_following)
        return Training(total=total, on_following=on_following)

    def _progress_left_out(self, sample: Sample, highest_rung: float) -> Training:
        """Return the progress of all trials that are not in the sample, counted as in `_compute_used`."""
        first_report = self.first_report or 0

        def progress_of(trial: Candidate) -> Training:
            progress = max(trial.reached, first_report)
            return Training(total=progress, on_following=max(progress - self._followed.get(trial, highest_rung), 0))

        return self._sampler.training_left_out(sample, progress_of, rule=(first_report, highest_rung))

    def _affordable_runs(self, board: Leaderboard, costs: Costs) -> float:
        """Return the whole runs that the budget pays for, after finishing the leader and the followed trials.

        The result is infinite without a budget, or while no trial has shown what a run costs.
        """
        if not self._budget or not costs.typical_run:
            return math.inf
        paused_leader = [trial for trial in board.top(1) if trial.waiting]
        owed_runs = costs.to_finish([*paused_leader, *self._followed_and_active()]).sum()
        return float(self._budget.left_for_scope(self.trials, self._budget_share) / costs.typical_run - owed_runs)

    def _runs_in_all(self, used_runs: float, affordable_runs: float) -> float:
        """Return the compute that the search will have had at its end: as planned, or what the budget allows."""
        return min(_planned_runs(self.size), used_runs + affordable_runs)

    @property
    def _trials_to_screen(self) -> float:
        """The number of trials that are screened.

        A grid screens all. A search holds back a fifth of its trials, to follow them from their start. It holds back at
        least MIN_RESERVED_TRIALS, but never more than half.
        """
        if not self.cells[0].searched:
            return self.size
        return self.size - min(max(MIN_RESERVED_TRIALS, self.size / 5), self.size / 2)

    def goes_first(self) -> bool:
        """Tell whether this is the pilot cell, with less than half of its compute and of its reserved trials used."""
        if not self._is_pilot:
            return False
        board = self._leaderboard()
        costs = self._costs(board)
        used_runs = self._compute_used(board, costs).total
        head_start = min(PILOT_RUNS, self._runs_in_all(used_runs, self._affordable_runs(board, costs)) / 2)
        return used_runs < head_start and len(self.trials) < (self._trials_to_screen + self.size) / 2 - 1

    def has_ended(self, trial: Candidate) -> bool:
        """Tell whether the trial counts against `limits.patience`. One that was only screened says too little."""
        has_stopped = trial.waiting or super().has_ended(trial)
        return has_stopped and (trial.record.state in ("completed", "diverged") or trial in self._followed)

    # Judging a running trial

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Set a trial aside if it is hopeless, if it trails at a rung, or if its screening is over.

        A trial that can save is paused. One that cannot is stopped for good, and never just for ending its screening.
        """
        if self.is_at_end(trial):
            return Action.CONTINUE
        board = self._leaderboard()
        set_aside = Action.PAUSE if report.saves else Action.STOP
        # A guess at the run's length is no ground for a stop that cannot be undone.
        if (self.end or report.saves) and board.is_hopeless(trial):
            return set_aside
        just_crossed = [rung for rung in board.rungs if trial.previously_reached < rung * SLACK <= trial.reached]
        if trial in self._followed or not just_crossed:
            return Action.CONTINUE
        rung = just_crossed[-1]
        if report.saves and rung == board.rungs[-1]:  # its screening is over
            return Action.PAUSE
        return Action.CONTINUE if trial in board.leaders_at(rung, at_least_one=not report.saves) else set_aside

    def is_worth_saving(self, trial: Candidate, seconds: float, pause: float) -> bool:
        """Tell whether the training `seconds` that a checkpoint is expected to save exceed the `pause` to write it.

        They are only saved if the trial goes on. The chance of that is taken to fall with its rank at this progress.
        """
        board = self._leaderboard()
        if board.is_hopeless(trial):
            return False
        losses_at_same_progress = [other.loss_at(trial.reached) for other in board.scored]
        rival_losses = [loss for loss in losses_at_same_progress if loss is not None]
        better_count = len([loss for loss in rival_losses if loss < trial.running_losses[-1]])
        chance_to_go_on = (1 - better_count / max(len(rival_losses), 1)) ** 2
        return chance_to_go_on * seconds > pause

    # Filling a free slot

    def pick(self, open_cell: Cell | None) -> Decision | None:
        """Go on with the search while patience and budget last, and otherwise finish a paused leader.

        The random seed depends only on counts that a restart restores, so a restart does not change the draws.
        """
        board = self._leaderboard()
        costs = self._costs(board)
        affordable_runs = self._affordable_runs(board, costs)
        if affordable_runs <= 0:
            self._budget.refused = True
        if self.closing or affordable_runs <= 0:
            return self._finish_a_leader(board)
        generator = random.Random(f"{self._cell_seed} {len(self.trials)} {len(self._followed)}")
        situation = _Situation(
            open_cell=open_cell, board=board, costs=costs, affordable_runs=affordable_runs, generator=generator
        )
        with gp.one_thread():
            self._models.surrogate.refresh()
            decision = self._explore(situation)
        return decision or self._finish_a_leader(board)

    def _explore(self, situation: _Situation) -> Decision | None:
        """Return the search's next step, or None if it has none for now.

        The first of these that applies is taken: start one of the opening trials, which need no model; spend the last
        trial on a source's best point; follow a trial; promote a paused trial to its next rung; screen a new trial.
        """
        cell = situation.open_cell
        board = situation.board
        is_screening = cell is not None and len(self.trials) < self._trials_to_screen
        is_opening = not board.scored or (is_screening and len(self.trials) < OPENING_TRIALS)
        if cell and is_opening:
            points = self._models.surrogate.opening_points(cell, len(self.trials)) if cell.searched else []
            return Decision(points=tuple(points))
        if not board.scored:
            return None

        is_last_trial = len(self.trials) == self.size - 1
        if cell and self._shares_results and is_last_trial and situation.affordable_runs >= 1:
            winners = self._models.untried_winners(cell, board)
            if winners:
                return self._follow_new(winners)

        promotable = board.promotable(situation.costs, at_least_one=not is_screening)
        promotable = [trial for trial in promotable if self._budget.lets_start(trial)]
        decision = self._follow_if_due(situation, has_other_work=bool(promotable) or is_screening)
        if decision:
            return decision
        if promotable:
            return Decision(trial=promotable[0])
        if not cell:
            return None
        if not cell.searched:
            return Decision()
        return Decision(points=tuple(self._models.points_to_screen(cell, board, situation.costs, situation.generator)))

    def _follow_if_due(self, situation: _Situation, has_other_work: bool) -> Decision | None:
        """Return a decision to follow a trial, or None if the slot should not go to following.

        Nothing is followed once the planned compute is used up. Before that, following gets the slot if there is no
        other work (no trial to screen or promote), or if it has had less than its fraction of the compute so far.
        """
        board = situation.board
        used = self._compute_used(board, situation.costs)
        unstarted_trials = max(self.size - len(self.trials), 0)
        owed_to_unstarted = unstarted_trials * min(board.rungs, default=0) / board.end
        if self.end and used.total + owed_to_unstarted >= _planned_runs(self.size):
            return None
        if not has_other_work:
            return self._follow_best(situation, self._models.final_score_model(board))
        # The upper bound is checked first, since the exact fraction needs a model to be fitted.
        if used.on_following >= MAX_FOLLOW_SHARE * used.total or not self._is_warmed_up(situation, used.total):
            return None
        model = self._models.final_score_model(board)
        follow_share = MAX_FOLLOW_SHARE - (MAX_FOLLOW_SHARE - MIN_FOLLOW_SHARE) * model.agreement
        if used.on_following >= follow_share * used.total:
            return None
        return self._follow_best(situation, model)

    def _is_warmed_up(self, situation: _Situation, used_runs: float) -> bool:
        """Tell whether enough trials have been screened, or a third of the compute used, for following to begin.

        The more the sources are trusted, the fewer screened trials are enough.
        """
        if len(self.trials) >= min(WARM_UP_TRIALS, self._trials_to_screen):
            return True
        if used_runs > self._runs_in_all(used_runs, situation.affordable_runs) / 3:
            return True
        trust = self._models.trust_in_sources(situation.board)
        return len(self.trials) >= WARM_UP_TRIALS * (1 - WARM_UP_SAVED_BY_TRUST * trust)

    def _follow_best(self, situation: _Situation, model: FinalScoreModel) -> Decision | None:
        """Follow the paused trial or the new point that promises most for its cost, if one is worth it and payable.

        Otherwise return None. If none is payable, this also marks the budget as having refused work.
        """
        cell = situation.open_cell
        board = situation.board
        costs = situation.costs
        paused = board.contenders
        new_points = self._models.untried_points(cell, board, situation.generator) if cell and cell.searched else []
        if not paused and not new_points:
            return self._follow_new() if cell else None

        # Each array has an entry for each paused trial, followed by one for each new point.
        may_start = [self._budget.lets_start(trial) for trial in paused] + [True] * len(new_points)
        is_payable = (costs.to_finish(paused, new_points) <= situation.affordable_runs) & may_start
        if not is_payable.any():
            self._budget.refused = True
            return None
        gains = model.gains(new_points, running=self._followed_and_active())
        gain_per_cost = costs.gain_per_cost(gains, paused, new_points, board.top(COST_LEADERS))
        gain_per_cost = numpy.where(is_payable, gain_per_cost, -math.inf)
        best = int(gain_per_cost.argmax())
        if gain_per_cost[best] < 0:
            return None
        if best < len(paused):
            return self._follow_paused(board.first_to_run_for(paused[best]))
        return self._follow_new(best_first(new_points, gain_per_cost[len(paused) :]))

    def _follow_paused(self, trial: Candidate) -> Decision:
        """Return the decision to follow a paused trial, with the note that restores this after a restart."""
        self._followed[trial] = trial.reached
        return Decision(trial=trial, note={"followed": trial.reached, "starts": trial.record.starts})

    def _follow_new(self, points: Sequence[Point] = ()) -> Decision:
        """Return the decision to start a trial and follow it. `add` learns of that from the note."""
        return Decision(points=tuple(points), note={"followed": 0.0, "starts": 0})

    def _finish_a_leader(self, board: Leaderboard) -> Decision | None:
        """Return a decision to continue a paused leader, so that the winner is a whole run, or None if none is paused.

        Under wsd schedules, the best trial before the cooldown counts as a leader too.
        """
        for leader in (*board.top(1), *board.leaders_before_cooldown()):
            if leader.waiting:
                trial = board.first_to_run_for(leader)
                return Decision(trial=trial) if trial in self._followed else self._follow_paused(trial)
        return None

    def resumable(self) -> Iterable[Candidate]:
        board = self._leaderboard()
        return board.promotable(self._costs(board), at_least_one=True)

    # Bounding the paused trials

    def give_up(self) -> list[Candidate]:
        """Return the least promising paused trials, once more than MAX_PAUSED are paused.

        Their ids are noted for the ledger, so that the same trials are pruned if the driver dies before it is done.
        """
        paused = [trial for trial in self._sampler.open_trials() if trial.waiting]
        given_up_before_restart = [trial for trial in paused if trial.record.id in self._given_up_ids]
        self._given_up_ids = []
        if given_up_before_restart:
            return given_up_before_restart
        if len(paused) <= MAX_PAUSED:
            return []
        kept_count = MAX_PAUSED * 7 // 8  # well below the bound, so that the models are not fitted at every pause
        given_up = self._least_promising_first(paused)[: len(paused) - kept_count]
        self._save_note({"given_up": [trial.record.id for trial in given_up]})
        return given_up

    def _least_promising_first(self, paused: list[Candidate]) -> list[Candidate]:
        """Order paused trials: the hopeless first, those with the best losses last, and between by expected gain."""
        board = self._leaderboard()
        gains: dict[Candidate, float] = {}
        if board.contenders:
            with gp.one_thread():
                self._models.surrogate.refresh()
                gains = dict(zip(board.contenders, self._models.final_score_model(board).gains(), strict=True))
        best_by_loss = set(sorted(paused, key=board.loss)[: max(MAX_PAUSED // 4, 1)])
        return sorted(
            paused, key=lambda trial: (trial in gains, trial in best_by_loss, gains.get(trial, 0), -board.loss(trial))
        )
