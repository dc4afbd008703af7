"""Decides when the stored weights of which trial are evaluated.

A "deciding" evaluation gives an objective or a constraint's metric, and runs as soon as a trial has finished. The
others run on the best trials once the search and its repeats have ended, so nothing that they find can steer those.
"""

from collections import deque
from collections.abc import Callable, Sequence

from orchestrator.core.errors import SpecError
from orchestrator.core.evaluation import NO_WEIGHTS, EvaluationTask
from orchestrator.core.records import Evaluated, Evaluation, Record
from orchestrator.core.scoring.evaluated import deciding_evaluations, required_metrics, wanted_evaluations
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.standing import ScoredTrial, has_finished, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.attempt import Attempt
from orchestrator.search.candidate import Candidate
from orchestrator.search.evaluation_results import new_result
from orchestrator.search.roster import Roster
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

WEIGHTS_ARE_GONE = (
    "Its weights are no longer stored. Lower `top`, or add the evaluation to the spec that trains it again, "
    "which `sweep export --no-weights --trial ID` writes."
)


class EvaluationSchedule:
    """Holds the queue of evaluations. Each is tried once in a run, and one that has failed again in the next.

    Attributes:
        queue: The attempts that wait for a slot.
        is_stale: Tells whether a stored trial is stale, so that it ranks as it does in the results.
    """

    def __init__(self, spec: Spec, roster: Roster, emit: Callable[[Record], None]) -> None:
        self.queue: deque[Attempt] = deque()
        self.is_stale: Callable[[TrialRecord], object] = lambda record: False
        self._spec = spec
        self._objectives = spec.settings.objective
        self._roster = roster
        self._emit = emit
        self._tops = spec.evaluations
        self._deciding = deciding_evaluations(self._tops, self._objectives)
        self._unfinished: dict[str, set[str]] = {}  # the names of those that are queued or running, by trial id
        self._tried: set[tuple[str, str]] = set()  # each as a trial's id and a name
        self._has_queued_the_best = False

    @property
    def is_busy(self) -> bool:
        """Whether any evaluation is queued or running."""
        return bool(self._unfinished)

    @property
    def under_way(self) -> int:
        """The number of evaluations that have left the queue, and have not ended."""
        return sum(map(len, self._unfinished.values())) - len(self.queue)

    @property
    def is_finished(self) -> bool:
        """Whether the sweep has no evaluation left to run, now or after its search."""
        return not self._tops or (self._has_queued_the_best and not self.is_busy)

    def is_awaited_by(self, trial: Candidate) -> bool:
        """Tell whether an evaluation of the trial is queued or running."""
        return trial.record.id in self._unfinished

    def queue_deciding(self, trial: Candidate) -> bool:
        """Queue the deciding evaluations that a trial lacks, if it has finished. Return whether it now awaits any."""
        if self._deciding and has_finished(trial.record):
            scored = score_trial(trial.record, self._objectives)
            for name in self._deciding:
                self._queue(trial, scored, name)
        return self.is_awaited_by(trial)

    def queue_for_the_best(self) -> None:
        """Queue what the best trials lack. Call this once nothing else is left to run."""
        self._has_queued_the_best = True
        records = [trial.record for trial in self._roster.trials.values()]
        stale_ids = {record.id for record in records if self.is_stale(record)}
        ranking = rank(records, self._objectives, self._spec.replicates, stale_ids)
        for scored, name in wanted_evaluations(ranking, self._tops, self._objectives):
            self._queue(self._roster.trials[scored.trial.id], scored, name)

    def settle(self, attempt: Attempt, again: bool) -> None:
        """Take note that an evaluation has left its slot. With `again`, it goes back to the front of the queue."""
        assert attempt.evaluation
        if again:
            self.queue.appendleft(attempt.renewed())
            return
        self._unfinished[attempt.id].remove(attempt.evaluation.name)
        if not self._unfinished[attempt.id]:
            del self._unfinished[attempt.id]

    def adopt(self, attempt: Attempt) -> bool:
        """Take over a running evaluation after the spec was edited, and return whether this spec asks for it too."""
        assert attempt.evaluation
        name = attempt.evaluation.name
        trial = self._roster.trials.get(attempt.id)
        if not trial or not self._asks_for(attempt, trial, name):
            return False
        for queued in list(self.queue):
            if (queued.id, queued.evaluation) == (attempt.id, attempt.evaluation):
                self.queue.remove(queued)
        self._tried.add((attempt.id, name))
        self._unfinished.setdefault(attempt.id, set()).add(name)
        attempt.trial = trial
        return True

    def _asks_for(self, attempt: Attempt, trial: Candidate, name: str) -> bool:
        """Tell whether this spec would evaluate the same weights in the same way as an attempt does."""
        report = score_trial(trial.record, self._objectives).report
        if name not in self._tops or not report or attempt.source != (attempt.id, report.weights):
            return False
        try:
            program = self._spec.evaluation(trial.spec, name)
        except SpecError:
            return False
        is_same_task = attempt.evaluation == evaluation_task(name, trial.spec, self._objectives)
        return is_same_task and program is not None and program.id == attempt.spec.id

    def _queue(self, trial: Candidate, scored: ScoredTrial, name: str) -> None:
        """Queue one evaluation unless the trial has its result, or record at once why it cannot run."""
        record = trial.record
        stored = record.evaluations_of(scored.report).get(name)
        if scored.report is None or (record.id, name) in self._tried or (stored and not stored["error"]):
            return
        self._tried.add((record.id, name))
        weights = scored.report.weights or ""
        try:
            program = self._spec.evaluation(trial.spec, name)
        except SpecError as error:
            self._record_obstacle(record, new_result(name, None, weights, str(error)), stored)
            return
        if program is None:  # its variant has no test rows
            return
        if weights not in record.checkpoints:
            if not record.could_save:
                self._record_obstacle(record, new_result(name, program, weights, NO_WEIGHTS), stored)
            elif name not in self._deciding:  # otherwise the trial is trained again if it could win
                self._record_obstacle(record, new_result(name, program, weights, WEIGHTS_ARE_GONE), stored)
            return
        task = evaluation_task(name, trial.spec, self._objectives)
        self.queue.append(Attempt(trial=trial, spec=program, source=(record.id, weights), reports=0, evaluation=task))
        self._unfinished.setdefault(record.id, set()).add(name)

    def _record_obstacle(self, record: TrialRecord, result: Evaluation, stored: Evaluation | None) -> None:
        if not stored or stored["error"] != result["error"]:
            self._emit(Evaluated(id=record.id, result=result))


def evaluation_task(name: str, trial: TrialSpec, objectives: Sequence[Objective]) -> EvaluationTask:
    """Return what a worker is told of one evaluation of a trial, beside its program."""
    return EvaluationTask(name=name, params=trial.params, required=required_metrics(name, objectives))
