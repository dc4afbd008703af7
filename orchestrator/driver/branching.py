"""Hands a branch what it takes over, and names the states that attempts save."""

import time
from dataclasses import replace

from orchestrator.core.assignment import ParentHistory
from orchestrator.core.messages import ForkPoint
from orchestrator.core.records import Checkpoint, Fork, Origin
from orchestrator.core.values import exact_json, flatten, is_within
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention


class Branching:
    def __init__(self, planner: Planner, retention: Retention) -> None:
        self.sharing, self.history, self.retention = planner.sharing, planner.history, retention
        self.branch = planner.settings.branch

    def begin(self, attempt: Attempt, ran_on: str) -> tuple[Origin | None, ParentHistory | None]:
        """Points the attempt at another trial's state, where one is deeper than its own."""
        if not (trunk := attempt.trunk):
            return None, None
        record, point = attempt.trial.record, self.sharing.begin(trunk, ran_on)
        attempt.ran_on = ran_on
        if not (point and point.fork):
            attempt.past = record.resume_point.fork if record.resume_point else None
            return None, None
        stand = record.reports if record.reason == "scheduler" else record.reports[: attempt.reports]
        attempt.judged_until = stand[-1].progress if stand else -1.0
        attempt.source, attempt.reports = (point.id, point.name), 0
        origin = Origin(
            donor=point.id, step=point.step, seconds=point.fork["seconds"], branch=self._crossed(attempt, point)
        )
        length = self.sharing.lineages[attempt.spec.root].path(attempt.trial).length
        return origin, self._inheritance(point, point.fork, length)

    def _crossed(self, attempt: Attempt, point: Checkpoint) -> dict[str, int]:
        """If `branch` is later corrected to an earlier step for one of these, the trial is stale."""
        donor = self.history.trials[point.id]
        crossed = {key: min(step, point.step) for key, step in donor.origin["branch"].items()} if donor.origin else {}
        ours, theirs = flatten(attempt.trial.record.config), flatten(donor.config)
        differing = [key for key in ours | theirs if exact_json([ours.get(key)]) != exact_json([theirs.get(key)])]
        return crossed | {name: point.step for name in self.branch if any(is_within(key, name) for key in differing)}

    def _inheritance(self, point: Checkpoint, fork: Fork, length: int) -> ParentHistory:
        donor, last = self.history.trials[point.id], fork["record"]
        then = replace(
            donor,
            reports=donor.reports[: point.reports],
            checkpoints={name: donor.checkpoints[name] for name in self.retention.weights(donor, point.reports)},
            parts=list(donor.parts),
            logs=[log for log in donor.logs if log.number <= last],
            attributions=dict(donor.attributions),
            cache={},
        )
        return ParentHistory(then, length)

    def saving(self, attempt: Attempt, point: ForkPoint) -> int | None:
        """Gives a step for which trials now wait in vain."""
        if not (trunk := attempt.trunk):
            return None
        point.open &= (not attempt.spec.recipe.forks_at_any_step) or not attempt.ended_itself
        trunk.saving[point.name] = point
        trunk.forks -= set(point.forks)
        return None if point.open or not point.forks else self.sharing.missed(trunk, point.forks)

    def name(self, attempt: Attempt, checkpoint: Checkpoint) -> None:
        """Before its record is made."""
        trunk, record, past = attempt.trunk, attempt.trial.record, attempt.past
        if not trunk or not (point := trunk.saving.pop(checkpoint.name, None)) or not trunk.exact:
            return
        path = attempt.spec.trajectory(record.scale)
        checkpoint.fork = Fork(
            root=path.root,
            state=path.state(point.needs),
            needs=point.needs,
            ran_on=attempt.ran_on,
            open=point.open and point.needs <= path.horizon,
            serves=max(point.forks, default=0),
            spare=next((path.spares[step] for step in reversed(point.forks) if step in path.spares), ""),
            logs=(past["logs"] if past else {}) | {str(record.starts): point.logs},
            record=record.count,
            seconds=round(record.clock + time.monotonic() - attempt.started, 3),
        )
