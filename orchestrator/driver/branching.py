"""Lets trials share steps: starts a branch from another trial's checkpoint, and marks checkpoints as fork points.

Trials that would train alike up to some step need to train that far only once. A trunk is a running attempt that saves
checkpoints for such trials, and a fork point is a checkpoint that records which training state it holds. A branch is a
trial that starts from another trial's fork point, and that other trial is its donor or parent. A fork step is a step at
which a trunk has been asked to save.
"""

import dataclasses
import time
from typing import NamedTuple

from orchestrator.core.assignment import ParentHistory
from orchestrator.core.messages import ForkPoint
from orchestrator.core.records import Checkpoint, Fork, Origin
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json, flatten, is_within
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention


class Branch(NamedTuple):
    """The start of a trial from another trial's checkpoint."""

    origin: Origin  # what the ledger records of it
    parent: ParentHistory  # what the worker takes over


class Branching:
    """The driver's side of step sharing. The planner's `Sharing` decides who shares with whom."""

    def __init__(self, planner: Planner, retention: Retention) -> None:
        self._sharing = planner.sharing
        self._history = planner.history
        self._retention = retention
        self._branch_keys = planner.settings.branch

    def begin(self, attempt: Attempt, ran_on: str) -> Branch | None:
        """Make the attempt start from another trial's fork point, if one is further along than its own checkpoint.

        Return the branch, or None if the attempt starts as it was planned. `ran_on` describes the device, since only
        checkpoints from the same kind can be shared.
        """
        if not attempt.trunk:
            return None
        record = attempt.trial.record
        checkpoint = self._sharing.begin(attempt.trunk, ran_on)
        attempt.ran_on = ran_on
        if not checkpoint or not checkpoint.fork:
            attempt.past = record.resume_point.fork if record.resume_point else None
            return None

        # The donor's reports will be replayed in place of the trial's own. The scheduler must not judge them up to the
        # progress at which it has judged this trial already.
        judged_reports = record.reports if record.reason == "scheduler" else record.reports[: attempt.reports]
        attempt.judged_until = judged_reports[-1].progress if judged_reports else -1.0
        attempt.source = (checkpoint.id, checkpoint.name)
        attempt.reports = 0
        origin = Origin(
            donor=checkpoint.id,
            step=checkpoint.step,
            seconds=checkpoint.fork["seconds"],
            branch=self._steps_under_other_values(record, checkpoint),
        )
        run_length = self._sharing.lineages[attempt.spec.root].path(attempt.trial).length
        parent = ParentHistory(donor=self._donor_at(checkpoint, checkpoint.fork), length=run_length)
        return Branch(origin=origin, parent=parent)

    def _steps_under_other_values(self, record: TrialRecord, checkpoint: Checkpoint) -> dict[str, int]:
        """Return the keys under the spec's `branch` that had other values in the steps taken over from the donor.

        Each key maps to the last such step. `branch` is where the user says from which step a key begins to act. If the
        user later corrects that to an earlier step for one of these keys, the trial's stored result is out of date.
        """
        donor = self._history.trials[checkpoint.id]
        last_steps: dict[str, int] = {}
        if donor.origin:  # the donor is a branch itself
            last_steps = {key: min(step, checkpoint.step) for key, step in donor.origin["branch"].items()}
        trial_config = flatten(record.config)
        donor_config = flatten(donor.config)
        differing_keys = [
            key
            for key in trial_config | donor_config
            if exact_json([trial_config.get(key)]) != exact_json([donor_config.get(key)])
        ]
        for branch_key in self._branch_keys:
            if any(is_within(key, branch_key) for key in differing_keys):
                last_steps[branch_key] = checkpoint.step
        return last_steps

    def _donor_at(self, checkpoint: Checkpoint, fork: Fork) -> TrialRecord:
        """Return a copy of the donor's record as it was at a fork point, with only the weights that a branch copies."""
        donor = self._history.trials[checkpoint.id]
        kept_weights = self._retention.weights(donor, checkpoint.reports)
        return dataclasses.replace(
            donor,
            reports=donor.reports[: checkpoint.reports],
            checkpoints={name: donor.checkpoints[name] for name in kept_weights},
            parts=list(donor.parts),
            logs=[log for log in donor.logs if log.number <= fork["record"]],
            attributions=dict(donor.attributions),
            cache={},
        )

    def expect_fork_point(self, attempt: Attempt, point: ForkPoint) -> int | None:
        """Note that the attempt is writing a fork point, for `mark_as_fork_point` to complete once it is stored.

        If other trials may not start from it (it is not `open`), return the first of its fork steps that a trial was
        waiting for. In all other cases return None.
        """
        trunk = attempt.trunk
        if not trunk:
            return None
        # A recipe that can fork at any step makes its last report differently, so no trial may take that report over.
        if attempt.spec.recipe.forks_at_any_step and attempt.ended_itself:
            point.open = False
        trunk.saving[point.name] = point
        trunk.forks -= set(point.forks)
        if point.open or not point.forks:
            return None
        return self._sharing.missed(trunk, point.forks)

    def mark_as_fork_point(self, attempt: Attempt, checkpoint: Checkpoint) -> None:
        """Fill in which state a checkpoint holds, if it was announced as a fork point. Call this before emitting it."""
        trunk = attempt.trunk
        if not trunk:
            return
        point = trunk.saving.pop(checkpoint.name, None)
        if not point or not trunk.exact:  # the state of an inexact trunk is not the one that its trajectory names
            return
        record = attempt.trial.record
        trajectory = attempt.spec.trajectory(record.scale)
        # A spare is a fork point that is worth keeping for the trials of later runs.
        spare_kinds = [trajectory.spares[step] for step in point.forks if step in trajectory.spares]
        earlier_logs = attempt.past["logs"] if attempt.past else {}
        checkpoint.fork = Fork(
            root=trajectory.root,
            state=trajectory.state(point.needs),
            needs=point.needs,
            ran_on=attempt.ran_on,
            open=point.open and point.needs <= trajectory.horizon,
            serves=max(point.forks, default=0),
            spare=spare_kinds[-1] if spare_kinds else "",
            logs=earlier_logs | {str(record.starts): point.logs},
            record=record.count,
            seconds=round(record.clock + time.monotonic() - attempt.started, 3),
        )
