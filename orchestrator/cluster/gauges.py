"""Shows a running sweep among Ray's metrics."""

import copy
import dataclasses
import math
import threading
import time
from collections.abc import Callable

from ray.util.metrics import Gauge

from orchestrator.core.history import History
from orchestrator.core.records import Record, Run
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import Ranking, rank_scored
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import STATES, TrialRecord

PUBLISH_EVERY = 1.0  # seconds
MAX_RANKING_SHARE = 0.02  # the fraction of time spent on ranking, which takes the GIL from the driver's loop


class WinnerScore:
    """Keeps up with the score of a sweep's present winner, as the ranking gives it.

    It ranks the trials of the ledger's latest run (one call of `sweep run`), by that run's objective and seeds.
    `sweep update` also begins a new run, so its edits take effect here. The driver's thread calls `follow`, which
    costs next to nothing, and another thread calls `current`.
    """

    def __init__(self, history: History, clock: Callable[[], float] = time.monotonic) -> None:
        self._history = history
        self._clock = clock
        self._changed_trials: set[str] = set()
        self._scored: dict[str, ScoredTrial] = {}  # as of the last ranking
        self._ranked_run: Run | None = None
        self._ranked_by_last = False
        self._next_ranking_time = -math.inf
        self._score: float | None = None

    def follow(self, record: Record) -> None:
        """Note which trial a new record has changed, if any."""
        trial_id = getattr(record, "id", None)
        if trial_id:
            self._changed_trials.add(trial_id)

    def current(self) -> float | None:
        """Return the winner's score for the first objective, or None if no trial may win.

        The score may lag behind. The trials are ranked again only after a change, and seldom enough that ranking takes
        at most MAX_RANKING_SHARE of the time.
        """
        if not self._history.runs:
            return None
        run = self._history.runs[-1]
        has_changed = bool(self._changed_trials) or run is not self._ranked_run
        started = self._clock()
        if has_changed and started >= self._next_ranking_time:
            self._score = self._rank(run)
            cost = self._clock() - started
            self._next_ranking_time = started + cost / MAX_RANKING_SHARE
        return self._score

    def _rank(self, run: Run) -> float | None:
        """Rank a run's trials, and return the winner's score. Only trials that have changed are scored again."""
        scores_last = self._history.scores_last
        if run is not self._ranked_run or scores_last != self._ranked_by_last:  # a run may have another objective
            self._scored.clear()
            self._ranked_run = run
            self._ranked_by_last = scores_last
        for _ in range(len(self._changed_trials)):  # one by one, since the driver's thread may be adding more
            self._scored.pop(self._changed_trials.pop(), None)

        objectives = [Objective.from_stored(stored) for stored in run.objective]
        member_ids = list(run.trials)
        for trial_id in member_ids:
            if trial_id not in self._scored:
                self._scored[trial_id] = _score_off_thread(self._history.trials[trial_id], objectives)
        members = [self._scored[trial_id] for trial_id in member_ids]
        ranking = rank_scored(members, objectives, Replicates.of_run(run))
        loss = _winning_loss(ranking)
        return None if loss is None else objectives[0].to_score(loss)


def _score_off_thread(trial: TrialRecord, objectives: list[Objective]) -> ScoredTrial:
    """Score a trial from a copy, since the driver's thread may be changing its reports and its cached curve."""
    private = copy.copy(trial)
    private.reports = list(trial.reports)
    private.cache = {}
    return dataclasses.replace(score_trial(private, objectives), trial=trial)


def _winning_loss(ranking: Ranking) -> float | None:
    """Return the winner's loss for the first objective, or None if there is no winner.

    If each configuration is run with several seeds, this is the mean over the seeds of the winner's configuration.
    """
    winner = ranking.best
    if not winner or not winner.losses:
        return None
    for configuration in ranking.groups:
        if configuration.members[0].trial.group == winner.trial.group and configuration.mean:
            return configuration.mean[0]
    return winner.losses[0]


class Gauges:
    """A sweep's gauges, which a thread sets at intervals from `start` until `close`."""

    def __init__(self, sweep_name: str, history: History) -> None:
        self._history = history
        self._tags = {"sweep": sweep_name}
        self._winner_score = WinnerScore(history)
        self._has_had_winner = False  # the gauge of the best score stays unset until the first winner
        self._closed = threading.Event()
        self._trials = Gauge("sweep_trials", "Trials by state.", ("sweep", "state"))
        self._busy_slots = Gauge("sweep_busy_slots", "Worker groups that are running a trial.", ("sweep",))
        self._best_score = Gauge("sweep_best_score", "The score of the sweep's present winner.", ("sweep",))

    def follow(self, record: Record) -> None:
        """Take note of a new record of the ledger."""
        self._winner_score.follow(record)

    def start(self) -> None:
        """Begin to publish at intervals."""
        threading.Thread(target=self._publish_until_closed, name="gauges", daemon=True).start()

    def close(self) -> None:
        """Stop publishing, without waiting for a ranking that is under way."""
        self._closed.set()

    def publish(self) -> None:
        """Set all gauges to the sweep's present state."""
        score = self._winner_score.current()
        if self._closed.is_set():  # Ray may have been shut down during the ranking
            return
        for state in STATES:
            self._trials.set(self._history.counts[state], {**self._tags, "state": state})
        self._busy_slots.set(self._history.counts["running"], self._tags)
        if score is not None:
            self._has_had_winner = True
            self._best_score.set(score, self._tags)
        elif self._has_had_winner:  # a gauge cannot be unset
            self._best_score.set(math.nan, self._tags)

    def _publish_until_closed(self) -> None:
        while not self._closed.is_set():
            self.publish()
            self._closed.wait(PUBLISH_EVERY)
