"""Decides which stored fork points are worth keeping: those that trials need, and a few spares for later runs.

A fork point is a checkpoint that other trials can start from. The package's docstring explains the other terms.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from orchestrator.core.records import Checkpoint
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trajectory import Trajectory
from orchestrator.search.candidate import Candidate
from orchestrator.search.sharing.lineages import Lineage, PointKey, fork_of, lies_on, point_key, spread_evenly
from orchestrator.spec.settings import Settings

MAX_COMING_CELLS = 256  # of a lineage, for which fork points are kept
MAX_POINTS_PER_SEARCH = 8  # that are kept for a searched cell's draws to come


def needed_points(lineage: Lineage) -> Iterator[Checkpoint]:
    """Yield the lineage's fork points that must be kept for its trials, perhaps some more than once.

    Each unfinished trial needs the deepest one that it could start from, and a running trial needs the one that it did
    start from until it has a checkpoint of its own. A grid cell that has yet to start needs its deepest one. A searched
    cell's next draws are unknown, so a few evenly spaced spares are kept for it.
    """
    if not lineage.points:
        return
    for trial in lineage.unfinished:
        resume_point = trial.record.resume_point
        deepest = lineage.deepest_point(trial.spec)
        if deepest and deepest.id != trial.record.id and (not resume_point or deepest.step > resume_point.step):
            yield deepest
        trunk = lineage.trunks.get(trial)
        if trunk and trunk.borrowed and not resume_point:
            yield trunk.borrowed
    for first in itertools.islice(lineage.coming.values(), MAX_COMING_CELLS):
        if first.cell.searched:
            usable = lineage.points_on(lineage.path(first), lineage.ran_on)
            yield from spread_evenly([point for point in usable if fork_of(point)["spare"]], MAX_POINTS_PER_SEARCH)
        else:
            deepest = lineage.deepest_point(first)
            if deepest:
                yield deepest


class SparePoints:
    """The fork points that are kept although no trial needs them, so that a later run can branch off there."""

    def __init__(self, settings: Settings, trials: Mapping[str, Candidate]) -> None:
        self._limit = settings.checkpoints.most_spares
        self._objectives = settings.objective
        self._trials = trials
        self._contenders: dict[Lineage, list[Checkpoint]] = {}
        self._kept: set[PointKey] = set()

    def __contains__(self, point: Checkpoint) -> bool:
        return point_key(point) in self._kept

    def reconsider(self, lineage: Lineage) -> None:
        """Let a lineage's deepest spares compete at the next `choose`."""
        self._contenders.pop(lineage, None)
        spares = self._deepest_spares(lineage)
        if spares:
            self._contenders[lineage] = spares

    def _deepest_spares(self, lineage: Lineage) -> list[Checkpoint]:
        """Return the lineage's spares, leaving out each that lies on the way to a deeper spare of the same kind.

        A spare's kind is "end" or "cooldown", by where in its run it was saved. Trials outside the spec have no spares.
        """
        spares = []
        # The trajectories of the spares so far, by the spare's kind and by each state that they pass through.
        deeper_paths: dict[tuple[str, str], list[Trajectory]] = defaultdict(list)
        for point in lineage.points:  # deepest first
            fork = fork_of(point)
            kind = fork["spare"]
            if not kind or point.id not in self._trials:
                continue
            if any(lies_on(point, path) for path in deeper_paths[kind, fork["state"]]):
                continue
            spares.append(point)
            path = lineage.path(self._trials[point.id])
            for state in path.states:
                deeper_paths[kind, state].append(path)
        return spares

    def choose(self) -> None:
        """Keep the spares of the best ended trials, and those of all unfinished trials, which have no final rank.

        At most `checkpoints.forks` spares of ended trials are kept. Those that are dropped stop competing.
        """
        contenders = [point for points in self._contenders.values() for point in points] if self._limit else []
        of_ended_trials = [point for point in contenders if self._has_final_rank(self._trials[point.id])]
        if len(of_ended_trials) > self._limit:
            of_ended_trials.sort(key=self._best_trial_first)
        dropped = {point_key(point) for point in of_ended_trials[self._limit :]}
        self._kept = {point_key(point) for point in contenders} - dropped

        still_contending = {}
        for lineage, points in self._contenders.items():
            kept_points = [point for point in points if point in self]
            if kept_points:
                still_contending[lineage] = kept_points
        self._contenders = still_contending

    @staticmethod
    def _has_final_rank(trial: Candidate) -> bool:
        return not trial.active and trial.record.state != "paused"

    def _best_trial_first(self, point: Checkpoint) -> tuple[object, int]:
        """Return a key that sorts spares by their trial's rank, and one trial's spares from the deepest up."""
        return score_trial(self._trials[point.id].record, self._objectives).sort_key, -point.step
