"""Gives the planner's attempts to worker groups, and keeps the pool at the size that the coming trials need.

A shape is what a worker group asks of the cluster. A trial can run on any idle group of the shape that it needs.
"""

import functools
import itertools
import logging
import time
from collections.abc import Iterable, Sequence

from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.messages import AttemptEnded, CoreLoan, GroupReady
from orchestrator.driver import idle_cores
from orchestrator.driver.assignments import FileTransfer
from orchestrator.driver.background import BackgroundTasks
from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.data_preparation import DataPreparation, DataState, known_trials
from orchestrator.driver.pool import MAX_STARTING, Pool, WorkerGroup
from orchestrator.driver.preparation import Preparation
from orchestrator.driver.shares.keeper import ShareKeeper
from orchestrator.search.attempt import Attempt
from orchestrator.search.demand import MAX_QUEUED_COUNTED
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.spec.validation import Context

log = logging.getLogger(__name__)
UNLIMITED_CONCURRENCY = 10**9
MAX_SET_ASIDE = 16  # attempts that wait for their data while later ones start
# The following are in seconds.
LINGER = 5.0  # for which an idle group is kept
LINGER_BETWEEN_ROUNDS = 60.0  # for which it is kept if paused trials, repeats or another sweep may want it again
WARN_OF_UNPLACED_AFTER = 60.0
SET_ASIDE_AFTER = 15.0  # for which an attempt's data is awaited before later attempts go first

NO_GROUP = GroupReady(group=-1, device="cpu", description="cpu", has_bf16=False)  # for a trial that fails on its data


def has_resource_key(keys: Iterable[str]) -> bool:
    """Tell whether any of these dotted keys lies under `resources`."""
    return any(key.startswith("resources.") for key in keys)


class Dispatcher:
    """Fills the free slots of one sweep.

    Attributes:
        capacity: What the cluster had at the latest poll.
        next_attempt: The attempt that has been chosen, and waits for its files, its data or a group.
        busy: The group of each running attempt, by the attempt's uid.
        is_preparing: A thread is asking the hub or copying files, and nothing starts until it has posted `Prepared`.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        pool: Pool,
        *,
        capacity: Capacity,
        first: Attempt,
        preparation: Preparation,
        data: DataPreparation,
        code: CodeCopy,
        background: BackgroundTasks,
        shares: ShareKeeper | None,
    ) -> None:
        self.capacity = capacity
        self.next_attempt: Attempt | None = first
        self.busy: dict[str, WorkerGroup] = {}
        self.is_preparing = True  # the driver is already looking up the commits of the spec's hub names
        self._coordinator = coordinator
        self._pool = pool
        self._preparation = preparation
        self._data = data
        self._set_aside: list[Attempt] = []  # these were chosen before `next_attempt`, and wait for their data
        self._code = code
        self._background = background
        self._shares = shares
        self._warn_once = coordinator.warnings.warn_once
        records = [trial.record for trial in coordinator.planner.trials.values()]
        trained = [record for record in records if record.state != "failed" or record.reports]
        self._devices_used = {record.ran_on for record in trained if record.device}

    @property
    def _concurrency_left(self) -> int:
        """The number of further trials that limits.concurrency lets run."""
        return (self._coordinator.limits.concurrency or UNLIMITED_CONCURRENCY) - len(self.busy)

    @property
    def _is_suspended(self) -> bool:
        """Whether the sweep has been halted, or waits for its store."""
        return self._coordinator.halted or self._coordinator.holding

    @property
    def has_chosen_attempts(self) -> bool:
        """Whether the planner has chosen any attempt that has not started yet."""
        return self.next_attempt is not None or bool(self._set_aside)

    @property
    def waiting_for(self) -> str:
        """The group that the sweep lacks because others hold the cluster, or an empty text."""
        return self._shares.notices.waiting_for if self._shares else ""

    def forget_chosen_attempts(self) -> None:
        """Forget all attempts that have not started, since another planner chooses from now on."""
        self.next_attempt = None
        self._set_aside = []
        self._data.forget_requests()

    def forget_cancelled_attempts(self) -> None:
        """Forget the attempts whose trials were cancelled before they could start."""
        if self.next_attempt and not self.next_attempt.evaluation and not self.next_attempt.trial.active:
            self.next_attempt = None
        self._set_aside = [attempt for attempt in self._set_aside if attempt.trial.active]

    def free_slots(self, trial: TrialSpec) -> int:
        """Return how many more trials like this one could run now."""
        return min(self._concurrency_left, self._pool.room(self.capacity.shape(trial), self.capacity))

    def check_fit(self, spec: Spec, trials: Sequence[TrialSpec] = ()) -> None:
        """Raise SpecError if the cluster could never run one of these trials.

        Without `trials`, the first trial of each cell (each combination of the grid axes) is checked.
        """
        trials = trials or [planned.first for planned in spec.cells]
        shapes = dict.fromkeys(self.capacity.shape(trial) for trial in trials)
        too_large = [shape for shape in shapes if not self.capacity.room(shape)]
        if too_large:
            context = Context(spec.document.settings, spec.document.origin, ())
            reason = f"which can never fit: the cluster {self.capacity}."
            raise SpecError(context.problem("resources", f"A trial needs {shape}, {reason}") for shape in too_large)

    def fill_slots(self) -> None:
        """Start attempts until there is none to start, or the next must wait for its files, its data or a group."""
        self._requeue_held_back()
        while not self._is_suspended and not self.is_preparing and self._concurrency_left > 0:
            # The choice is put off while running trials occupy every group, so that it can use their results.
            must_wait_for_running = bool(self.busy) and not self._pool.having("idle")
            if not self.next_attempt:
                self.next_attempt = self._take_back()
            if not self.next_attempt and not must_wait_for_running:
                self.next_attempt = self._choose()
            if not self.next_attempt or not self._place(self.next_attempt):
                break
        self._start_data_task()

    def _requeue_held_back(self) -> None:
        """Hand back the chosen attempts that must not run, since another configuration stands at the target."""
        planner = self._coordinator.planner
        if self.next_attempt and not self.next_attempt.evaluation and planner.is_held_back(self.next_attempt.trial):
            planner.settle(self.next_attempt.trial, again=True)
            self.next_attempt = None
        for attempt in list(self._set_aside):
            if planner.is_held_back(attempt.trial):
                planner.settle(attempt.trial, again=True)
                self._set_aside.remove(attempt)

    def _place(self, attempt: Attempt) -> bool:
        """Start the next attempt, fail it or set it aside. Return False if it must wait instead."""
        if not self._require_files(attempt.spec):
            return False
        data_state = DataState.READY if attempt.evaluation else self._data_state(attempt.spec)
        if data_state is DataState.FAULTY:
            self._fail_on_data(attempt)
            return True
        if data_state is DataState.PENDING:
            if not self._has_waited_long(attempt) or len(self._set_aside) >= MAX_SET_ASIDE:
                return False
            self._set_aside.append(attempt)
            self.next_attempt = None
            return True
        group = self._pool.take(self.capacity.shape(attempt.placed_as))
        if group:
            self._start(attempt, group)
        return group is not None

    def _require_files(self, trial: TrialSpec) -> bool:
        """Tell whether a trial's hub names are pinned and its files are uploaded, and otherwise begin to do that."""
        needs_uploads = not self.capacity.one_node  # other nodes get the trial's input files through the store
        if self._preparation.is_ready(trial, needs_uploads):
            return True
        self.is_preparing = True
        self._background.run(functools.partial(self._preparation.prepare, trial, needs_uploads))
        return False

    # Data

    def request_known_data(self) -> None:
        """Ask for all the data that the sweep is known to need, which is then prepared before any accelerator."""
        trials = known_trials(self._coordinator.planner)
        if self.next_attempt and not self.next_attempt.evaluation:
            trials.insert(0, self.next_attempt.spec)
        self._data.request_up_front(trial for trial in trials if self._needs_data_first(trial))

    def _needs_data_first(self, trial: TrialSpec) -> bool:
        return self._data.applies_to(trial, self.capacity)

    def _data_state(self, trial: TrialSpec) -> DataState:
        """Return whether a trial's data lets it start, and ask for that data if need be."""
        return self._data.request(trial) if self._needs_data_first(trial) else DataState.READY

    def _has_waited_long(self, attempt: Attempt) -> bool:
        """Tell whether an attempt's data takes so long that trials whose data is ready should not wait behind it."""
        return self._data.has_ready_data and self._data.seconds_pending(attempt.spec) > SET_ASIDE_AFTER

    def _take_back(self) -> Attempt | None:
        """Return the first of the attempts that were set aside whose data is no longer pending, if there is one."""
        for attempt in self._set_aside:
            if self._data_state(attempt.spec) is not DataState.PENDING:
                self._set_aside.remove(attempt)
                return attempt
        return None

    def _start_data_task(self) -> None:
        """Begin to prepare the data that has waited longest, unless other data is being prepared."""
        trial = self._data.next_trial()
        if trial and not self._is_suspended and not self.is_preparing and self._require_files(trial):
            self._data.start(trial, self.capacity.shape(trial), self._preparation.uploads(trial))

    def _fail_on_data(self, attempt: Attempt) -> None:
        """Record that an attempt has failed with the error that it would meet in its data, without a group."""
        self.next_attempt = None
        fault = self._data.fault(attempt.spec)
        self._coordinator.begin(attempt, slot=0, group=NO_GROUP)
        self._coordinator.handle(attempt, fault)
        self._coordinator.handle(attempt, AttemptEnded())

    # Attempts and groups

    def _choose(self) -> Attempt | None:
        """Return the planner's next attempt. Give up if the planner fails, or if the attempt could never fit."""
        try:
            attempt = self._coordinator.planner.next()
            # Only a trial with swept resources can need more than those that were checked at the start.
            if attempt and has_resource_key(attempt.spec.params):
                self.check_fit(self._coordinator.spec, [attempt.spec])
        except SweepError as error:
            self._coordinator.give_up(str(error))
            return None
        return attempt

    def _start(self, attempt: Attempt, group: WorkerGroup) -> None:
        """Record the attempt's start, and send its assignment to the group."""
        assert group.hardware
        files_for = functools.partial(self._files_to_send, group)
        assignment = self._coordinator.begin(attempt, group.slot, group.hardware, files_for)
        self.next_attempt = None
        self.busy[attempt.uid] = group
        group.trial_id = attempt.id
        group.pulse_every = assignment.options.pulse_every
        group.may_borrow_cores = assignment.options.may_borrow_cores
        group.loan = CoreLoan()
        group.note_activity("assigned")
        self._pool.cluster.assign(group.number, assignment)
        log.debug("Trial %s starts on group %d, from %s.", attempt.id, group.number, attempt.source or "nothing")
        if not attempt.evaluation:
            self._warn_of_mixed_devices(attempt)

    def release(self, attempt_uid: str, is_group_broken: bool) -> None:
        """Free the group of an attempt that has ended. If others wait for its room, it takes no further trial."""
        self._pool.give_back(self.busy.pop(attempt_uid), is_group_broken)
        if self._shares and self._shares.owes_groups:
            self._shares.review(self.busy, self.capacity)

    def _files_to_send(self, group: WorkerGroup, trial: TrialSpec) -> FileTransfer:
        """Return the trial's uploads and the code that the group still lacks, and count that code as sent."""
        self._code.add(trial)
        unsent_code = self._code.files_after(group.code_files_sent)
        group.code_files_sent += len(unsent_code)
        return FileTransfer(code=dict(unsent_code), uploads=self._preparation.uploads(trial))

    def _warn_of_mixed_devices(self, attempt: Attempt) -> None:
        """Warn if an attempt has started on another device than all earlier trials, unless an axis asks for that."""
        record = attempt.trial.record
        is_new_device = bool(self._devices_used) and record.ran_on not in self._devices_used
        device_is_swept = any(key in record.params for key in self._coordinator.spec.recipe.keys.device)
        if is_new_device and not device_is_swept:
            earlier = " and ".join(sorted(self._devices_used))
            self._warn_once(
                f"Earlier trials ran on {earlier}, and new ones run on {record.ran_on}. They are ranked together."
            )
        self._devices_used.add(record.ran_on)

    def resize_pool(self, more_sweeps_follow: bool) -> None:
        """Start the groups that the coming trials need, and release those that have been idle for long."""
        if self.is_preparing or self._expects_data_soon():
            if self._shares:  # others must not wait for that, so it goes by the last forecast
                self._shares.review_if_due(self.busy, self.capacity)
            return
        demand = self._demand()
        if self._shares:
            self._shares.demand = demand
            self._shares.review_if_due(self.busy, self.capacity)
        if demand:
            first_shape, _ = demand[0]
            if not self.capacity.room(first_shape):
                self._warn_once(f"A trial needs {first_shape}, but the cluster {self.capacity}. Waiting for nodes.")
        planner = self._coordinator.planner
        more_rounds_follow = planner.pauses or planner.spec.replicates.repeats_only_the_best or more_sweeps_follow
        more_rounds_follow |= not planner.evaluations.is_finished
        linger = LINGER_BETWEEN_ROUNDS if more_rounds_follow else LINGER
        self._pool.resize(demand, self.capacity, linger)
        for group in self._pool.having("starting"):
            if time.monotonic() - group.since > WARN_OF_UNPLACED_AFTER and not self.waiting_for:
                self._warn_once(f"Still waiting for a group of {group.shape}. The cluster {self.capacity}.")

    def lend_idle_cores(self) -> None:
        """Tell each running attempt of any change in the cores that it may borrow from idle groups."""
        lenders_of = idle_cores.share_out(list(self.busy.values()), self._pool.having("idle"))
        lent = {lender for lenders in lenders_of.values() for lender in lenders}
        for group in self._pool.groups.values():
            group.is_lent = group in lent
        for uid, group in self.busy.items():
            cores = sum(idle_cores.whole_cores(lender) for lender in lenders_of.get(group, ()))
            if cores != group.loan.cores:
                group.loan = CoreLoan(number=group.loan.number + 1, cores=cores)
                log.debug("Trial %s may borrow %d cores.", group.trial_id, cores)
                self._pool.cluster.lend_cores(group.number, uid, group.loan)

    def _next_waits_for_data(self) -> bool:
        attempt = self.next_attempt
        return attempt is not None and not attempt.evaluation and self._data_state(attempt.spec) is not DataState.READY

    def _expects_data_soon(self) -> bool:
        """Tell whether the next attempt has only just begun to wait for its data, so that idle groups should stay."""
        if not self.next_attempt or not self._data.has_ready_data or not self._next_waits_for_data():
            return False
        return not self._has_waited_long(self.next_attempt)

    def _demand(self) -> list[tuple[Shape, int]]:
        """Return the shape and the number of the trials that are due by the time a new group would be ready.

        The list is in the order in which the trials would start. It has no more than limits.concurrency lets run, and
        is empty while the sweep is suspended.
        """
        planner = self._coordinator.planner
        # Groups that start together take longer, by about a second each.
        starting_together = min(len(planner.sharing.waiting()), MAX_STARTING)
        lead_seconds = 1.5 * self._pool.start_seconds + 1 + starting_together
        coming: list[tuple[TrialSpec, int]] = list(planner.demand(lead_seconds))
        if self._is_suspended:
            return []
        evaluations = list(itertools.islice(planner.evaluations.queue, MAX_QUEUED_COUNTED))
        if self.next_attempt and self.next_attempt.evaluation:
            evaluations.insert(0, self.next_attempt)
        elif self.next_attempt:
            coming.insert(0, (self.next_attempt.spec, 1))
        # A forecast gives only examples, so it cannot tell which of the coming trials have their data.
        if not self._data.has_ready_data or self._next_waits_for_data():
            coming = [(trial, count) for trial, count in coming if not self._needs_data_first(trial)]
        coming[:0] = [(attempt.placed_as, 1) for attempt in evaluations]
        demand = []
        trials_left = self._concurrency_left
        for trial, count in coming:
            if trials_left <= 0:
                break
            demand.append((self.capacity.shape(trial), min(count, trials_left)))
            trials_left -= count
        return demand

    def leave_draining_nodes(self) -> None:
        """Close the idle groups on nodes that are about to go, and have the trials there save and move."""
        if self.capacity.driver_draining:
            self._coordinator.halt("The driver's own node is being drained. Pausing the running trials.")
        if not self.capacity.draining:
            return
        for group in self._pool.having("idle", "busy"):
            if group.hardware and not group.draining:
                draining_nodes = self.capacity.draining.keys() & set(group.hardware.nodes)
                if draining_nodes:
                    self._evacuate(group, draining_nodes)

    def _evacuate(self, group: WorkerGroup, draining_nodes: Iterable[str]) -> None:
        """Mark a group as draining, and close it if it is idle, or else ask its trial to save before any node goes."""
        group.draining = True
        if group.state == "idle":
            self._pool.close(group, "its node is being drained")
        seconds_left = [self.capacity.draining[node] for node in draining_nodes]
        soonest = min((seconds for seconds in seconds_left if seconds), default=None)
        for uid in self.attempts_on(group.number):
            log.info(f"A node of trial {group.trial_id} is being drained. The trial saves, and goes on elsewhere.")
            self._coordinator.pause_for_drain(self._coordinator.attempts[uid], soonest)

    def attempts_on(self, group_number: int) -> list[str]:
        """Return the uid of the attempt that a group runs, in a list that is empty if the group runs none."""
        return [uid for uid, group in self.busy.items() if group.number == group_number]
