"""Chooses the full-size trials of one cell, for as long as its proxy predicts."""

import math

from orchestrator.core.history import History
from orchestrator.core.proxy import ProxyVerdict, verdict_facts, verdicts_in
from orchestrator.core.records import Note
from orchestrator.core.scoring.standing import score_trial
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.gaussian_process import one_thread
from orchestrator.search.outlook import Outlook
from orchestrator.search.proxy.evidence import CellEvidence, default_tolerance
from orchestrator.search.schedulers.base import Decision
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import PlannedCell, Spec

CONFIRMING_RUNS = 2  # the predicted optimum and its rival. One run alone cannot show that a proxy misleads
FAR_BEHIND = 0.75  # as a share of the typical gap between two settings
REFUTED = 0.95  # the probability that the full size has nothing to do with the rungs, above which the proxy is dropped


class FullSizeGuide:
    """A `Guide` that runs the predicted optimum and its best rivals, and gives up if the proxy does not predict."""

    def __init__(self, spec: Spec, planned: PlannedCell, trials: list[Candidate], history: History) -> None:
        self._spec = spec
        self._trials = trials
        self._evidence = CellEvidence(spec, planned.cell, trials, cost=1.0)
        self._notes = history.notes

    @property
    def steers(self) -> bool:
        return bool(self._evidence.cheaper_results) and not any(verdict.drops for verdict in self._stored_verdicts())

    def _stored_verdicts(self) -> list[ProxyVerdict]:
        notes = (note for trial in self._trials for note in self._notes.get(trial.record.id, []))
        return verdicts_in(notes, self._spec.ladder.rungs)

    def review(self) -> Note | None:
        stored = self._stored_verdicts()
        if not self._trials or any(verdict.drops for verdict in stored):
            return None
        reason = self._reason_to_drop()
        if reason:
            verdict = ProxyVerdict(reason=reason, drops=True, was_corrected=bool(stored))
        elif not stored and self._was_first_choice_poor():
            verdict = ProxyVerdict(reason="other settings beat its choice by far at full size", drops=False)
        else:
            return None
        return Note(id=self._trials[-1].record.id, facts=verdict_facts(verdict, self._spec.ladder.rungs))

    def _was_first_choice_poor(self) -> bool:
        """Tell whether the first full run, which was the proxy's own choice, lies far behind the best one."""
        own = self._evidence.own_results()
        if len(own.losses) < CONFIRMING_RUNS or own.points[0] != self._trials[0].spec.point:
            return False
        surface = self._evidence.assess().surface
        return own.losses[0] - min(own.losses) > FAR_BEHIND * surface.unit(surface.full_size)

    def _reason_to_drop(self) -> str | None:
        """Return why the proxy is of no use in this cell, to follow "since", or None if it still is."""
        if not self._evidence.cheaper_results:
            return "its scores do not show which settings are better"
        objectives = self._spec.settings.objective
        ended = [trial for trial in self._trials if not trial.active]
        if any(score_trial(trial.record, objectives).breaks_constraints for trial in ended):
            return "its choice breaks objective.constraints at full size"
        losses = self._evidence.own_results().losses
        if len(ended) >= CONFIRMING_RUNS and min(losses, default=math.inf) == math.inf:
            return "its choices gave no score at full size"
        if len(losses) >= CONFIRMING_RUNS and self._evidence.assess().surface.jump_probability > REFUTED:
            return "the full-size trials did not score as it predicted"
        return None

    @property
    def _fewest_runs(self) -> int:
        """The full runs that are made whatever the rungs show.

        One is enough where the recipe chose the rungs and several of them can be held against each other. The expected
        gain then still includes the risk that the full size differs from them all.
        """
        is_vouched_for = self._spec.settings.proxy == "auto" and len(self._evidence.cheaper_results) > 1
        return 1 if is_vouched_for else CONFIRMING_RUNS

    def room(self) -> int:
        """Return how many full runs may start. After the confirming ones, each waits for the results before it."""
        return max(self._fewest_runs - len(self._trials), 0 if self._evidence.running_points() else 1)

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not open_cell:
            return None
        tried = [*self._evidence.own_results().points, *self._evidence.running_points()]
        with one_thread():
            points = self._evidence.assess().forecast.most_promising(tried)
        return Decision(points=tuple(points))

    def outlook(self, cell: Cell) -> Outlook:
        own = self._evidence.own_results()
        best_loss = min(own.losses, default=math.inf)
        if len(own.losses) < self._fewest_runs or best_loss == math.inf:
            return Outlook(spent_runs=len(self._trials))
        surface, forecast = self._evidence.assess()
        is_trusted = not self._reason_to_drop()
        with one_thread():
            expected_gain = forecast.regret_of_best(own.points) if is_trusted else None
        noise = default_tolerance(surface, surface.full_size, best_loss)
        return Outlook(spent_runs=len(self._trials), best_loss=best_loss, expected_gain=expected_gain, noise=noise)
