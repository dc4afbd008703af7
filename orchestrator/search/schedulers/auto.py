"""Implements `scheduler: auto`: two ways of spending compute, and a measure of which to trust.

Screening pauses each trial at rungs that lie three times apart. Every stage from one rung to the next gets about the
same compute, and gives it to the trial with the best expected end. Following takes a trial, paused or new, and runs it
for as long as its curve could still win. It goes by the known final results, with a trial's early rank as only one
input. So it finds the late starters that screening drops, and the less weight that input earns, the more it gets.

Compute is counted in typical whole runs. A "source" is an earlier sweep or another cell that the search learns from.
Under `search.share_cells`, the "pilot" is the first cell, which runs ahead so that the others can learn from it.
"""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Report
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import SLACK, Candidate
from orchestrator.search.models import curves
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.outlook import Outlook
from orchestrator.search.run_length import RunLengths
from orchestrator.search.schedulers.auto_models import AutoModels
from orchestrator.search.schedulers.base import Decision, Scheduler, SearchProgress
from orchestrator.search.schedulers.compute_use import compute_use
from orchestrator.search.schedulers.costs import Costs
from orchestrator.search.schedulers.final_score_model import FinalScoreModel
from orchestrator.search.schedulers.leaderboard import EARLY_SHARE, Leaderboard
from orchestrator.search.schedulers.prospects import outlook_of
from orchestrator.search.schedulers.screening import Screening
from orchestrator.search.schedulers.situation import Situation
from orchestrator.search.schedulers.trial_sample import Sample, TrialSampler
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.search.warm_start.surrogate import OPENING_TRIALS, Surrogate, best_first
from orchestrator.spec import methods
from orchestrator.spec.space import Cell, Point

LOWEST_RUNG = 0.01  # of a run
HIGHEST_RUNG = 0.6  # of a run
RUNG_FACTOR = 3  # from one rung to the next
MAX_RUNGS = 40
# Until a trial has completed, a run is guessed to have so many reports, or to be so much longer than the furthest.
GUESSED_REPORTS = 40
GUESSED_LENGTH_FACTOR = 1.5
MAX_REPORTS_OF_NAMED_LENGTH = 1000

MIN_FOLLOW_SHARE = 0.25  # the fraction of the compute for following, if early ranks predict final ones
MAX_FOLLOW_SHARE = 0.6  # the same fraction, if they do not
FOLLOW_STEP = 0.3  # whole runs that one more followed trial is expected to take
COMPUTE_SHARE = 0.42  # a search with `search.trials` takes this fraction of the compute of running them all in full
MIN_PLANNED_RUNS = 2
MIN_RESERVED_TRIALS = 10  # new trials that are held back until some runs have ended
RACE_LEADERS = 3  # so many trials run to their ends under `seeds: auto`, so that the race has entrants
PILOT_RUNS = 6  # whole runs by which the pilot cell goes ahead
MAX_PAUSED = 64  # trials. Each holds a checkpoint to resume from, and perhaps its best weights


def _runs_for_trials(size: float) -> float:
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


def _may_follow(board: Leaderboard) -> bool:
    """Tell whether following differs from screening, and has a completed run to go by."""
    return bool(board.rungs) and any(trial.record.state == "completed" for trial in board.scored)


class Auto(Scheduler):
    """Screens many trials and follows the promising ones. The module's docstring gives the idea."""

    def __init__(self, options: methods.Scheduler, seed: int, end: float | None, size: int, cells: list[Cell]) -> None:
        super().__init__(options, seed, end, size, cells)
        self._followed: dict[Candidate, float] = {}  # each with the progress at which it was taken up
        self._promoted_at: dict[Candidate, float] = {}  # as the trial's own reports give its progress
        self._sampler = TrialSampler()
        self._given_up_ids: list[str] = []  # from a stored note, in case the driver died before it pruned them

    @classmethod
    def expected_runs(cls, options: methods.Scheduler, search: SearchProgress) -> float:
        # Without the cap, every trial runs until its curve can be extrapolated, and each new leader runs to its end.
        # The number of new leaders grows with the logarithm of the number of trials.
        fraction_until_judged = max(curves.MIN_RUN_SHARE, curves.MIN_POINTS * search.first_report / search.end)
        runs_of_leaders = 1.2 * math.log(search.size + 1)
        uncapped = search.size * fraction_until_judged + runs_of_leaders
        cap = _runs_for_trials(search.size) + 0.5  # the last trial that is followed runs on past the plan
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
            if "promoted" in note:
                self._promoted_at[trial] = note["promoted"]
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
        all_levels = (first_report * RUNG_FACTOR**level for level in range(MAX_RUNGS))
        typical_end = self.mean_end or end
        rungs = [rung for rung in all_levels if LOWEST_RUNG * typical_end * SLACK <= rung < HIGHEST_RUNG * typical_end]
        return Leaderboard(sample, end, rungs)

    def _costs(self, board: Leaderboard) -> Costs:
        return Costs(board.sample, self._models.points, self.mean_end or board.end, self._budget, self.run_lengths)

    def _followed_and_active(self) -> list[Candidate]:
        return [trial for trial in self._sampler.open_trials() if trial.active and trial in self._followed]

    def _owed_runs(self, board: Leaderboard, costs: Costs) -> float:
        """Return what it costs to finish the leaders that are paused."""
        return float(costs.to_finish([trial for trial in self._leaders(board) if trial.waiting]).sum())

    def _leaders(self, board: Leaderboard) -> list[Candidate]:
        """Return the trials that must run to their ends: the best, or the best few if only those are repeated."""
        if not self.trials:
            return []
        seeds = self.trials[0].spec.settings.seeds
        if seeds.races:
            return board.top(min(seeds.top or RACE_LEADERS, RACE_LEADERS))
        return board.top(seeds.top or 1)

    def _affordable_runs(self, board: Leaderboard, costs: Costs) -> float:
        """Return the whole runs that the budget pays for, after finishing the leader and the followed trials.

        The result is infinite without a budget, or while no trial has shown what a run costs.
        """
        if not self._budget or not costs.typical_run:
            return math.inf
        owed_runs = self._owed_runs(board, costs) + costs.to_finish(self._followed_and_active()).sum()
        return float(self._budget.left_for_scope(self.trials, self._budget_share) / costs.typical_run - owed_runs)

    @property
    def _planned_runs(self) -> float:
        """The compute that the search may take, if no budget ends it first."""
        return methods.SEARCH_RUNS * len(self.cells) if self.open_ended else _runs_for_trials(self.size)

    @property
    def _trials_to_screen(self) -> float:
        """The number of trials that may start at once. The others are spread over the rest of the search.

        A grid screens all. A search holds back a fifth of its trials, to choose them by the runs that have ended. It
        holds back at least MIN_RESERVED_TRIALS, but never more than half.
        """
        if not self.cells[0].searched:
            return self.size
        return self.size - min(max(MIN_RESERVED_TRIALS, self.size / 5), self.size / 2)

    def outlook(self, cell: Cell) -> Outlook:
        """Return the cell's outlook. What it costs to finish its leader counts as spent."""
        board = self._leaderboard()
        costs = self._costs(board)
        if len(self.cells) > 1:
            own_trials = [trial for trial in self.trials if trial.spec.cell is cell]
            board = Leaderboard(Sample(trials=own_trials, weights={}), board.end, board.rungs)
        spent_runs = compute_use(board, costs, self._followed).total + self._owed_runs(board, costs)
        return outlook_of(board, cell, spent_runs)

    def goes_first(self) -> bool:
        """Tell whether this is the pilot cell, with less than half of its compute and of its reserved trials used."""
        if not self._is_pilot:
            return False
        board = self._leaderboard()
        costs = self._costs(board)
        used_runs = compute_use(board, costs, self._followed).total
        runs_in_all = min(self._planned_runs, used_runs + self._affordable_runs(board, costs))
        head_start = min(PILOT_RUNS, runs_in_all / 2)
        return used_runs < head_start and len(self.trials) < (self._trials_to_screen + self.size) / 2 - 1

    def has_ended(self, trial: Candidate) -> bool:
        """Tell whether the trial counts against `limits.patience`. One that was only screened says too little."""
        has_stopped = trial.waiting or super().has_ended(trial)
        is_past_screening = trial in self._followed or trial.reached > EARLY_SHARE * (self.end or math.inf)
        return has_stopped and (trial.record.state in ("completed", "diverged") or is_past_screening)

    # Judging a running trial

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Set a trial aside if it is hopeless, or if it has reached a rung and is not followed.

        A trial that can save is paused. One that cannot is stopped for good, though not at a rung where it leads.
        """
        is_repeating_steps = report.progress <= self._promoted_at.get(trial, -1)  # it was paused without a checkpoint
        if is_repeating_steps or self.is_at_end(trial):
            return Action.CONTINUE
        board = self._leaderboard()
        set_aside = Action.PAUSE if report.saves else Action.STOP
        # A guess at the run's length is no ground for a stop that cannot be undone.
        if (self.end or report.saves) and board.is_hopeless(trial):
            return set_aside
        has_crossed_a_rung = any(trial.previously_reached < rung * SLACK <= trial.reached for rung in board.rungs)
        if trial in self._followed or not has_crossed_a_rung:
            return Action.CONTINUE
        if report.saves:
            return Action.PAUSE
        return Action.CONTINUE if board.is_among_leaders(trial) else Action.STOP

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
        """Go on with the search until it has stopped or its budget is spent, and otherwise finish a paused leader."""
        board = self._leaderboard()
        costs = self._costs(board)
        affordable_runs = self._affordable_runs(board, costs)
        if affordable_runs <= 0:
            self._budget.refused = True
        if self.closing or affordable_runs <= 0:
            return self._finish_a_leader(board)
        with gp.one_thread():
            self._models.surrogate.refresh()
            decision = self._explore(open_cell, board, costs, affordable_runs)
        return decision or self._finish_a_leader(board)

    def _explore(self, cell: Cell | None, board: Leaderboard, costs: Costs, affordable_runs: float) -> Decision | None:
        """Return the search's next step, or None if it has none for now.

        The first of these that applies is taken: start one of the opening trials, which need no model; spend the last
        trial on a source's best point; follow a trial; screen one.
        """
        if cell and (not board.scored or len(self.trials) < self._opening_trials(cell, board)):
            points = self._models.surrogate.opening_points(cell, len(self.trials)) if cell.searched else []
            return Decision(points=tuple(points))
        if not board.scored:
            return None

        is_last_trial = len(self.trials) == self.size - 1
        if cell and self._shares_results and is_last_trial and affordable_runs >= 1:
            winners = self._models.untried_winners(cell, board)
            if winners:
                return self._follow_new(winners)

        situation = self._situation(cell, board, costs, affordable_runs)
        return self._follow_if_due(situation) or self._screen(situation)

    def _opening_trials(self, cell: Cell, board: Leaderboard) -> float:
        """Return how many trials start before a model chooses. They are fewer where each costs a whole run."""
        count = OPENING_TRIALS if board.rungs else min(len(cell.dimensions()) + 2, OPENING_TRIALS)
        return min(count, self._trials_to_screen)

    def _situation(self, cell: Cell | None, board: Leaderboard, costs: Costs, affordable_runs: float) -> Situation:
        """Gather the options for a free slot. If the budget pays for none, this marks it as having refused work.

        The random seed depends only on counts that a restart restores, so a restart does not change the draws.
        """
        generator = random.Random(f"{self._cell_seed} {len(self.trials)} {len(self._followed)}")
        new_points = self._models.untried_points(cell, board, generator) if cell and cell.searched else []
        paused = board.contenders
        used = compute_use(board, costs, self._followed)

        to_finish = costs.to_finish(paused, new_points)
        may_start = [self._budget.lets_start(trial) for trial in paused] + [True] * len(new_points)
        is_within_budget = (to_finish <= affordable_runs) & numpy.array(may_start, bool)
        if may_start and not is_within_budget.any():
            self._budget.refused = True
        runs_left = self._runs_left(board, costs, used.total)
        is_within_plan = to_finish <= runs_left if self.open_ended else runs_left > 0
        return Situation(
            board=board,
            used=used,
            open_cell=cell,
            new_points=new_points,
            prices=costs.prices(paused, new_points),
            is_payable=is_within_budget & is_within_plan,
            generator=generator,
        )

    def _runs_left(self, board: Leaderboard, costs: Costs, used_runs: float) -> float:
        """Return the planned compute that is left, less what is owed to the leaders or to the trials yet to start."""
        if not self.end:
            return math.inf
        if self.open_ended:
            owed_runs = self._owed_runs(board, costs)
        else:
            owed_runs = max(self.size - len(self.trials), 0) * min(board.rungs, default=0) / board.end
        return self._planned_runs - used_runs - owed_runs

    def _screen(self, situation: Situation) -> Decision | None:
        """Promote a paused trial or start a new one. If screening has nothing worth doing, follow a trial instead."""
        screening = Screening(situation, self._models)
        trial = screening.trial_to_promote(self._may_start_another(situation))
        leaders_of_lengths = situation.board.leaders_before_cooldown()
        if trial and trial in leaders_of_lengths and len(leaders_of_lengths) > 1:
            # The best of each length runs to its end anyway. Without pauses, the longer ones can share its steps.
            return self._follow_paused(situation.board.first_to_run_for(trial))
        if trial:
            self._promoted_at[trial] = trial.record.progress
            return Decision(trial=trial, note={"promoted": trial.record.progress})
        if _may_follow(situation.board) and (not situation.open_cell or screening.has_started_too_many):
            decision = self._follow_best(situation, self._models.final_score_model(situation.board))
            if decision:
                return decision
        return Decision(points=tuple(screening.points_to_start())) if situation.open_cell else None

    def _may_start_another(self, situation: Situation) -> bool:
        """Tell whether a new trial is due. Those that are held back start in step with the compute that is used."""
        reserved_trials = self.size - self._trials_to_screen
        due_trials = self._trials_to_screen + reserved_trials * situation.used.total / self._planned_runs
        return situation.open_cell is not None and len(self.trials) < due_trials

    def _follow_if_due(self, situation: Situation) -> Decision | None:
        """Return a decision to follow a trial, if following has had less than its share of the compute."""
        share_with_one_more = (situation.used.on_following + FOLLOW_STEP) / max(situation.used.total, FOLLOW_STEP)
        # The upper bound is checked first, since the exact share needs a model to be fitted.
        if not _may_follow(situation.board) or share_with_one_more >= MAX_FOLLOW_SHARE:
            return None
        model = self._models.final_score_model(situation.board)
        if share_with_one_more >= MAX_FOLLOW_SHARE - (MAX_FOLLOW_SHARE - MIN_FOLLOW_SHARE) * model.agreement:
            return None
        return self._follow_best(situation, model)

    def _follow_best(self, situation: Situation, model: FinalScoreModel) -> Decision | None:
        """Follow the paused trial or the new point that promises most for its price, if any is payable."""
        if not situation.is_payable.any():
            return None
        paused = situation.board.contenders
        gains = model.gains(situation.new_points, running=self._followed_and_active())
        gains = numpy.where(situation.is_payable, gains / situation.prices, -math.inf)
        best = int(gains.argmax())
        if best < len(paused):
            return self._follow_paused(situation.board.first_to_run_for(paused[best]))
        return self._follow_new(best_first(situation.new_points, gains[len(paused) :]))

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
        for leader in (*self._leaders(board), *board.leaders_before_cooldown()):
            if leader.waiting:
                trial = board.first_to_run_for(leader)
                return Decision(trial=trial) if trial in self._followed else self._follow_paused(trial)
        return None

    def resumable(self) -> Iterable[Candidate]:
        board = self._leaderboard()
        return filter(board.is_among_leaders, board.contenders)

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
                both_gains = self._models.rung_model(board).gains() + self._models.final_score_model(board).gains()
            gains = dict(zip(board.contenders, both_gains, strict=True))
        best_by_loss = set(sorted(paused, key=board.loss)[: max(MAX_PAUSED // 4, 1)])
        return sorted(
            paused, key=lambda trial: (trial in gains, trial in best_by_loss, gains.get(trial, 0), -board.loss(trial))
        )
