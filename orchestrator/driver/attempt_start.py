"""Starts an attempt: decides where it begins, and builds its Start record and its Assignment.

An attempt is one stay of a trial on a worker group. It begins from nothing, from the trial's own checkpoint, or from
the checkpoint of another trial, the donor. A donor has either trained the same first steps, or is copied under PBT.
"""

import itertools
from dataclasses import dataclass

from orchestrator.core.assignment import Assignment, AttemptOptions, ForkPlan, Resume
from orchestrator.core.history import History
from orchestrator.core.messages import GroupReady
from orchestrator.core.records import Checkpoint, MicroBatch, Start
from orchestrator.core.trial_record import describe_device
from orchestrator.core.values import flatten, is_number
from orchestrator.driver.assignments import FileTransfer, build_assignment, pulse_interval
from orchestrator.driver.branching import Branch, Branching
from orchestrator.driver.checkpoint_removal import CheckpointRemover
from orchestrator.driver.micro_batches import MicroBatchLimits
from orchestrator.driver.program_profiles import ProgramProfiles
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.store.journal import Journal


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint and the device settings with which an attempt begins. They depend on its group."""

    device: str
    precision: str | None
    micro_batch: MicroBatch | None  # the limit that was set when a trial with the same memory needs ran out
    branch: Branch | None  # set if it takes over another trial's steps
    checkpoint: Checkpoint | None  # the one that it continues from, which may be another trial's


class AttemptStarter:
    """Prepares the attempts of one planner. Call `prepare`, emit `start_record`, and then ask for the `assignment`."""

    def __init__(
        self,
        journal: Journal,
        remover: CheckpointRemover,
        planner: Planner,
        branching: Branching,
        micro_batches: MicroBatchLimits,
        profiles: ProgramProfiles,
    ) -> None:
        self._journal = journal
        self._remover = remover
        self._planner = planner
        self._branching = branching
        self._micro_batches = micro_batches
        self._profiles = profiles
        self._numbers: dict[str, int] = {}  # by the trial's id

    def prepare(self, attempt: Attempt, group: GroupReady) -> StartingPoint:
        """Decide where the attempt begins on this group, and delete the trial's checkpoints that then no longer apply.

        This updates `attempt`. Its `source`, the checkpoint to continue from, may change.
        """
        record = attempt.trial.record
        attempt.saves = record.saves
        attempt.retried = record.state == "failed"
        if attempt.source and not self._source_checkpoint(attempt):
            self._planner.without_donor(attempt)  # the donor's checkpoint was dropped while this waited for a group

        trial = attempt.spec
        precision = trial.recipe.memory_model.precision(trial.config, group.device, group.has_bf16)
        # Trials share steps only if this text is the same for both, so it also names a lowered micro batch.
        ran_on = describe_device(group.description, precision)
        micro_batch = self._micro_batches.limit_for(attempt, ran_on)
        if micro_batch:
            ran_on = f"{ran_on} by {micro_batch.size}"
        branch = self._branching.begin(attempt, ran_on)

        starts_over = branch is not None or not attempt.source
        self._remover.drop_void(record, kept_reports=None if starts_over else attempt.reports)
        # A trial that starts over should report this step first again. If not, `self_resume_warning` says so.
        if record.reports and not attempt.source:
            attempt.first_step = record.reports[0].step
        if record.starts:
            self._journal.discard_unfinished(record.id)
        checkpoint = self._source_checkpoint(attempt)
        assert checkpoint or not attempt.source
        return StartingPoint(
            device=group.description,
            precision=precision,
            micro_batch=micro_batch,
            branch=branch,
            checkpoint=checkpoint,
        )

    def _source_checkpoint(self, attempt: Attempt) -> Checkpoint | None:
        """Return the checkpoint that the attempt is to continue from, or None if it has none or that is gone."""
        if not attempt.source:
            return None
        owner_id, name = attempt.source
        return self._journal.history.trials[owner_id].checkpoints.get(name)

    def _number_of(self, trial_id: str) -> int:
        """Return a trial's place among all that the sweep has ever defined."""
        trials = self._journal.history.trials
        if len(self._numbers) < len(trials):
            newest_first = itertools.islice(reversed(trials), len(trials) - len(self._numbers))
            self._numbers.update(zip(newest_first, itertools.count(len(trials) - 1, -1)))
        return self._numbers[trial_id]

    def start_record(self, attempt: Attempt, start: StartingPoint, slot: int, now: float) -> Start:
        """Return the ledger's record of the attempt's start."""
        return Start(
            id=attempt.id,
            time=now,
            reports=attempt.reports,
            resumed=start.checkpoint is not None,
            change=attempt.change,
            slot=slot,
            device=start.device,
            precision=start.precision,
            revision=attempt.spec.recipe.revision,
            origin=start.branch.origin if start.branch else None,
        )

    def assignment(self, attempt: Attempt, start: StartingPoint, files: FileTransfer) -> Assignment:
        """Return what the workers are told.

        Emit the Start record first. It removes the reports that will be made again from the trial's record, and the
        assignment counts those that remain.
        """
        settings = self._planner.spec.settings
        return build_assignment(
            attempt.spec,
            self._planner.spec,
            trial_id=attempt.id,
            attempt_id=attempt.uid,
            number=self._number_of(attempt.id),
            start_count=attempt.trial.record.starts,
            refresh_count=len(attempt.trial.record.archived_sweeps),
            store=self._journal.store,
            pins=self._journal.history.pins,
            judge_every_report=settings.scheduler.kind.judges and not attempt.trial.repeat,
            resume=_resume(attempt, start, self._journal.history),
            fork_plan=_fork_plan(attempt),
            options=AttemptOptions(
                program_profile=dict(self._profiles.profile_of(attempt)),
                max_micro_batch_size=start.micro_batch.size if start.micro_batch else 0,
                pulse_every=pulse_interval(settings),
                # More threads change the rounding. Without a proxy, a rerun on CPUs stays the same bit for bit.
                may_borrow_cores=bool(settings.proxy) and attempt.spec.recipe.borrows_cores,
            ),
            files=files,
        )


def _resume(attempt: Attempt, start: StartingPoint, history: History) -> Resume:
    """Return the checkpoint, the step and the reports from which the worker goes on."""
    parent = start.branch.parent if start.branch else None
    reports = parent.donor.reports if parent else attempt.trial.record.reports
    if attempt.change:  # PBT gives the trial new values at this start
        step = attempt.change["step"]
    elif reports:
        step = reports[-1].step
    else:
        step = 0
    checkpoint = start.checkpoint
    return Resume(
        source=attempt.source,
        checkpoint=checkpoint,
        parent=parent,
        step=step,
        reports=len(reports),
        void_reports=[] if parent else attempt.void_reports,
        logged_steps=checkpoint.logged if checkpoint else {},
        reader_state=checkpoint.reader_state if checkpoint else {},
        changed_numbers=_changed_numbers(attempt, checkpoint, history) if attempt.change and checkpoint else None,
    )


def _changed_numbers(attempt: Attempt, source: Checkpoint, history: History) -> dict[str, tuple[float, float]]:
    """Return the old and the new value of each number in which an attempt differs from what trained its checkpoint."""
    donor = history.trials[source.id]
    earlier_changes = [change for change in donor.changes if change["reports"] < source.reports]
    old_values = flatten(earlier_changes[-1].get("config", {}) if earlier_changes else donor.config)
    changed = {}
    for key, new in flatten(attempt.spec.shown()).items():
        old = old_values.get(key, new)
        if is_number(old) and is_number(new) and old != new:
            changed[key] = (old, new)
    return changed


def _fork_plan(attempt: Attempt) -> ForkPlan:
    """Return the steps at which the attempt must save for other trials, and mark those steps as sent."""
    steps = attempt.tell_forks()
    if not attempt.trunk:  # no other trial can share its steps
        return ForkPlan(mode="", steps=steps)
    return ForkPlan(mode="steps" if attempt.spec.recipe.forks_at_any_step else "reports", steps=steps)
