"""Runs one attempt after another in a warm worker, and tells the driver how each has ended."""

import contextlib
import functools
import logging
import operator
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.assignment import Assignment, Task
from orchestrator.core.errors import InputChanged, LostCheckpoint, StoreError, TrialError
from orchestrator.core.evaluation import EvaluationTask
from orchestrator.core.messages import AttemptEnded, Failed, RunWarning
from orchestrator.core.platforms import keep_freed_memory
from orchestrator.core.records import Checkpoint
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import format_param
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore, unshared_store
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.link import Link
from orchestrator.trial.ranks import ANSWER, END, FAILED, disagreement
from orchestrator.trial.reads import Reads
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache, device_memory_in_use
from orchestrator.worker import failures, hub_token
from orchestrator.worker.evaluation import send_measurements, users_evaluation
from orchestrator.worker.evaluation_isolation import EvaluationIsolation
from orchestrator.worker.inputs import LocalInputs, localize
from orchestrator.worker.isolation import TrialIsolation
from orchestrator.worker.memory import GarbageCollector, LeakDetector
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member
from orchestrator.worker.process_watch import ProcessWatch, imports_user_files
from orchestrator.worker.stacks import StackFile
from orchestrator.worker.trial_setup import LoadedRecipe, build_trial, is_clean_exit, open_workspace
from orchestrator.worker.user_modules import Renewal

WAIT_FOR_OTHER_FAILURES = 3.0  # seconds for which a rank that failed waits for the others to fail too
WAIT_FOR_NETWORK_DISK = 3.0  # seconds that another node's files may take to show
MAX_DEVICE_BYTES_KEPT = 2**28  # during an evaluation. Libraries' own workspaces take less


@dataclass
class _Result:
    """How the recipe has ended on this rank."""

    error: Failed | None = None
    returned: str | None = None  # a description of what it returned, if that was no result


class _RankEnding(NamedTuple):
    """What a rank tells the others at the end of an attempt. Ranks can exchange only integers."""

    kind: int  # END or FAILED, unless the rank was still making another call
    collective_calls: int
    must_be_replaced: int
    renewal: int


class Worker:
    """One process of a worker group.

    Its trials all import the same files of the user's, since the driver gives a group only trials that agree in those.
    """

    def __init__(self, member: Member, link: Link, output: TrialOutput, stack_file: StackFile) -> None:
        self._member = member
        self._link = link
        self._output = output
        self._stack_file = stack_file
        self._cache = WorkerCache()
        self._leak_detector = LeakDetector()
        self._collector = GarbageCollector()
        self._running: TrialContext | None = None
        self._has_run_a_trial = False
        self._last_sweep = ("", "")  # its store and its name
        self._must_evict = False  # the group has agreed to drop the cache entries that recent trials have not used
        if not member.kind.resource:  # a device has its own allocator
            keep_freed_memory()
        _remove_ray_log_handlers()
        self._watch = ProcessWatch(stack_file.variables)
        self._isolation = TrialIsolation(self._watch, self._cache, member.ranks)
        # What cleans up after the running attempt.
        self._attempt_isolation: TrialIsolation | EvaluationIsolation = self._isolation
        self._collector.collect()

    def work(self, assignment: Assignment) -> None:
        """Run one attempt, tell the driver of its end, and free its memory."""
        self._run_attempt(assignment)  # its trial is unreachable once this returns
        self._has_run_a_trial = True
        self._running = None
        was_unfrozen = self._cache.gc_unfrozen
        self._cache.next_trial(self._must_evict)
        self._collector.collect(thorough=self._must_evict or was_unfrozen)
        self._release_device(assignment)
        self._leak_detector.measure(cached_bytes=self._cache.private_bytes)

    def _release_device(self, assignment: Assignment) -> None:
        """Hand back the device memory that an attempt has freed. An evaluation may use a device that trials do not."""
        member = self._member
        has_called_function = users_evaluation(assignment.task) and imports_user_files(assignment) and member.rank == 0
        may_have_used_device = has_called_function and not member.torch_problem and device_memory_in_use() is not None
        (member.kind if may_have_used_device else member.held).release()

    def pulse(self) -> object:
        """Return a value that changes whenever the trial shows life. Waiting for the store counts as life."""
        context = self._running  # read once, since another thread calls this
        if context is None:
            return self._output.writes, None, None
        waits_for_store = context.workspace.is_transferring or context.workspace.files.failing
        return self._output.writes, context.reporter.heartbeats, time.monotonic() if waits_for_store else None

    def _run_attempt(self, assignment: Assignment) -> None:
        """Run the trial, clean up after it, and agree with the other ranks on whether the group can go on."""
        started = time.monotonic()
        trial = self._begin(assignment)
        context = trial.context
        self._running = context
        result = self._run_and_catch(assignment, trial)
        must_be_replaced = self._clean_up(context.workspace, failed=result.error is not None)
        error = result.error
        if error and users_evaluation(assignment.task):  # the other ranks took no part, and end as usual
            must_be_replaced |= error.group_broken
            error = None
        if context.stopped_alone:  # the other ranks know nothing of the stop, and would never agree
            context.workspace.close()
            group_broken = True
        else:
            group_broken = self._end_together(error, context.workspace, must_be_replaced)
        # Rank 0 announces a normal end. Any rank announces a broken group.
        if group_broken or self._member.rank == 0:
            ended = AttemptEnded(
                stopped=context.reporter.stopped,
                seconds=time.monotonic() - started,
                group_broken=group_broken,
                returned=result.returned,
            )
            self._link.tell(ended)

    def _begin(self, assignment: Assignment) -> Trial:
        """Open the attempt's workspace and log, and return its Trial."""
        member = self._member
        storage = assignment.storage
        if assignment.environment.umask is not None:
            os.umask(assignment.environment.umask)
        store = SweepStore(storage.store, storage.sweep, storage.upload_threads, LONGEST_OUTAGE)
        shared_cache = SharedCache(store.files, storage.cache_folder)
        workspace = open_workspace(assignment, store, storage.upload_in_background)
        workspace.begin(assignment.start_count, mirrors=member.local_rank == 0)

        params = ", ".join(f"{key}={format_param(key, value)}" for key, value in assignment.task.params.items())
        print(f"Trial {assignment.id} of {storage.sweep}, rank {member.rank} of {member.size}: {params}", flush=True)
        log_path = functools.partial(workspace.log_file, f"rank-{member.rank}", assignment.start_count)
        self._output.begin(assignment.environment.secrets, log_path)

        member.ranks.ending = None  # forget the exchange with which the previous trial ended
        self._isolation.add_code(assignment.environment.code)
        is_guest = users_evaluation(assignment.task) is not None
        self._attempt_isolation = EvaluationIsolation(self._watch, self._isolation) if is_guest else self._isolation
        # The user's keys for `trial.cached` need only tell apart what differs within one sweep.
        sweep = (storage.store, storage.sweep)
        if sweep != self._last_sweep and self._isolation.runs_user_code:
            self._cache.clear()
        self._last_sweep = sweep
        return build_trial(
            assignment,
            member,
            link=self._link,
            workspace=workspace,
            shared_cache=shared_cache,
            worker_cache=self._cache,
            outliving_trial=self._isolation.outliving_trial,
        )

    def _run_and_catch(self, assignment: Assignment, trial: Trial) -> _Result:
        """Run the trial and wait for its uploads. Tell the driver of any exception, and return how it ended.

        No exception leaves this function, so that its traceback is freed, and with that the tensors of its frames.
        """
        workspace = trial.context.workspace
        try:
            returned = self._run_until_stopped(assignment, trial)
            workspace.drain()
        except BaseException as raised:
            error = self._explain(raised, trial.context)
            # A new Redactor also knows the credentials that the trial itself has put into the environment.
            error.text = Redactor(assignment.environment.secrets)(error.text)
            with contextlib.suppress(Exception):
                workspace.drain()
            self._output.write_to_log(self._output.redact(error.text) + "\n")
            self._link.tell(error)
            return _Result(error=error)
        return _Result(returned=returned)

    def _run_until_stopped(self, assignment: Assignment, trial: Trial) -> str | None:
        """Run the trial and report its result. Return a description of what it returned, if that was no result."""
        context = trial.context
        try:
            self._prepare(assignment, trial)
            if assignment.task.evaluation:
                self._evaluate(assignment, trial, assignment.task.evaluation)
                return None
            return context.reporter.report_result(self._load_recipe(assignment, trial).run(trial))
        except TrialStopped:
            return None
        except SystemExit as request:
            if not is_clean_exit(request):
                raise
            return None
        finally:
            context.channel.close()

    def _prepare(self, assignment: Assignment, trial: Trial) -> None:
        """Check the store and the checkpoint, and make room on the device. Every rank does this for every attempt.

        A trial that starts from another trial's checkpoint first replays that trial's reports, and may be stopped
        there.
        """
        context = trial.context
        storage = assignment.storage
        local_folder = context.workspace.files.local(storage.sweep)
        if local_folder and not local_folder.is_dir():  # the store is on a disk that this node does not see
            raise StoreError(unshared_store(storage.store, self._member.address))
        self._member.ensure_process_group()
        self._stack_file.listen()
        self._cache.expect_model(_model_settings(assignment.task))
        if hub_token.withhold_from_other_hub(assignment.environment.variables):
            self._link.tell(RunWarning(hub_token.WITHHELD_WARNING))
        if assignment.task.evaluation:
            if self._member.rank == 0:
                context.workspace.clear_evaluation()
            self._member.ranks.agree(ANSWER)  # no rank writes there until it is empty
        if assignment.resume.checkpoint:
            self._require_whole_checkpoint(assignment.resume.checkpoint, context.workspace.store)
        context.take_over_from_parent()

    def _load_recipe(self, assignment: Assignment, trial: Trial) -> LoadedRecipe:
        """Check the inputs, make the process ready for the recipe, and return that recipe."""
        local = self._isolation.localize(assignment, trial.context.shared_cache)
        _guard_inputs(trial, local)
        recipe = LoadedRecipe(assignment.task, local.config)
        self._isolation.begin(assignment, trial, recipe)
        return recipe

    def _evaluate(self, assignment: Assignment, trial: Trial, evaluation: EvaluationTask) -> None:
        """Evaluate the stored weights, and send the result. Only the scoring of the test rows needs all ranks."""
        isolation = self._attempt_isolation
        if not isinstance(isolation, EvaluationIsolation):
            send_measurements(self._load_recipe(assignment, trial).run(trial), trial)
            return
        self._vacate_device()
        if self._member.rank == 0:
            local = localize(assignment, trial.context.shared_cache, self._isolation.code_copy, Reads())
            _guard_inputs(trial, local)
            send_measurements(isolation.run(assignment, trial, evaluation, local), trial)

    def _vacate_device(self) -> None:
        """Give back the device memory that is cached for later trials, on all ranks alike."""
        ranks = self._member.ranks
        self._cache.free_device()
        is_crowded = (device_memory_in_use() or 0) > MAX_DEVICE_BYTES_KEPT
        is_any_crowded = any(row[0] for row in ranks.agree(ANSWER, [is_crowded]))
        if is_any_crowded:  # the values of `trial.cached` are not marked as being on the device
            self._cache.drop_all()
            self._cache.free_dropped()
        self._member.held.release()
        ranks.agree(ANSWER)

    def _require_whole_checkpoint(self, checkpoint: Checkpoint, store: SweepStore) -> None:
        """Raise LostCheckpoint on every rank if rank 0 finds that the checkpoint lacks files."""
        damage = None
        if self._member.rank == 0 and store.checkpoint_damage(checkpoint):
            time.sleep(WAIT_FOR_NETWORK_DISK)
            damage = store.checkpoint_damage(checkpoint)
        damage = self._member.ranks.share(damage)[0]
        if damage:
            raise LostCheckpoint(damage)

    def _explain(self, raised: BaseException, context: TrialContext) -> Failed:
        """Return what the driver is told of an exception, which includes whether an earlier trial may be to blame."""
        try:
            context.inputs.check(starting=True)
        except InputChanged as changed:  # the likelier cause
            raised = changed
        error = failures.explain(raised, context.workspace.root, saving=bool(context.saver.writing))
        cause_is_known = error.halts or isinstance(raised, TrialError)
        if self._has_run_a_trial and not cause_is_known and self._attempt_isolation.may_blame_earlier_trial(raised):
            error.leftover = True
            error.group_broken = True
            self._link.tell(RunWarning("A trial failed in a way that a used worker can cause, so it gets a new one."))
        return error

    def _clean_up(self, workspace: Workspace, failed: bool) -> bool:
        """Undo what the trial did to this process, and close its log. Return whether the worker must be replaced."""
        was_reset = self._attempt_isolation.reset(failed)
        self._output.end()
        used_outputs = vars(workspace).get("outputs")  # the property itself would create the folder
        leftover = self._attempt_isolation.find_leftover(used_outputs)
        if not leftover and not was_reset:
            leftover = "a setting or an open run that cannot be reset"
        if leftover and not failed:
            self._warn_of_replacement(leftover)
        is_leaking = self._leak_detector.is_leaking()
        if is_leaking:
            self._link.tell(RunWarning("A worker's memory keeps growing from trial to trial, so it is replaced."))
        return bool(leftover) or is_leaking

    def _end_together(self, error: Failed | None, workspace: Workspace, must_be_replaced: bool) -> bool:
        """Wait for the other ranks to end, and close the workspace. Return whether this rank reports a broken group.

        The group must go if a rank must be replaced, if the ranks did not all end in the same way, if they have made
        different numbers of collective calls, or if the error has left this process unusable. This also sets
        `_must_evict`, and tells the driver of any error on the way.
        """
        ranks = self._member.ranks
        try:
            rows = self._gather_endings(error is not None, must_be_replaced)
            endings = [_RankEnding(*row) for row in rows]
            kinds_differ = len({ending.kind for ending in endings}) > 1
            collective_is_half_done = len({ending.collective_calls for ending in endings}) > 1
            is_broken = kinds_differ or collective_is_half_done or (error is not None and error.group_broken)
            if kinds_differ and not error:
                self._link.tell(Failed(disagreement(rows)))
            must_be_replaced = any(ending.must_be_replaced for ending in endings)
            if not is_broken and not must_be_replaced:
                must_be_replaced = not self._renew(endings, failed=error is not None)
            if self._member.local_rank == 0:
                workspace.close()
            if workspace.remote and not is_broken:
                ranks.gather(END)  # so that the attempt ends only once every node has uploaded its files
        except (TrialError, StoreError, RuntimeError) as raised:
            workspace.stop_mirroring()
            self._link.tell(failures.explain(raised, workspace.root))
            return True
        if is_broken:
            return True
        # Where the ranks agree, rank 0 alone speaks, so that its last report arrives before the end.
        return self._member.rank == 0 and must_be_replaced

    def _renew(self, endings: list[_RankEnding], failed: bool) -> bool:
        """Let go of all that any rank must let go of. Return False if only new workers would be as good as new."""
        renewal = Renewal(functools.reduce(operator.or_, (ending.renewal for ending in endings)))
        self._must_evict = Renewal.IDLE_VALUES in renewal
        leftover = self._isolation.renew(renewal)
        if leftover and not failed and self._member.rank == 0:
            self._warn_of_replacement(leftover)
        return leftover is None

    def _warn_of_replacement(self, leftover: str) -> None:
        subject = "A trial" if self._attempt_isolation is self._isolation else "An evaluation"
        self._link.tell(RunWarning(f"{subject} left {leftover}, so its worker is replaced. Each time costs a start."))

    def _gather_endings(self, failed: bool, must_be_replaced: bool) -> list[list[int]]:
        """Exchange each rank's _RankEnding with the others, and return them as rows of integers.

        If this rank has already seen another one end, as it can during a report, the rows of that exchange are
        returned. A rank that has failed waits only briefly for the others, and then raises OutOfStep.
        """
        ranks = self._member.ranks
        if ranks.ending:
            return ranks.ending
        renewal = self._isolation.needed_renewal if self._attempt_isolation is self._isolation else Renewal.NOTHING
        values = [ranks.collectives(), must_be_replaced, renewal]
        if failed:
            return ranks.gather(FAILED, values, WAIT_FOR_OTHER_FAILURES)
        return ranks.gather(END, values)


def _guard_inputs(trial: Trial, local: LocalInputs) -> None:
    """Have the attempt watch its input files. Raises InputChanged if one has changed already."""
    trial.context.channel.inputs = local.guard
    local.guard.check(starting=True)


def _model_settings(task: Task) -> tuple[object, ...]:
    """Return the settings that decide whether a trial takes a base model from the worker's cache.

    A trial that differs from the last in these may never ask for one, as under `zero3` or with the recipe `gpt`.
    """
    train = task.config.get("train")
    strategy = train.get("strategy") if isinstance(train, dict) else None
    return task.recipe, task.config.get("model"), strategy


def _remove_ray_log_handlers() -> None:
    """Remove Ray Train's handlers. With them logging.basicConfig does nothing, and they write around the redaction."""
    for name in ("", "ray.train"):
        logging.getLogger(name).handlers.clear()
    logging.root.setLevel(logging.WARNING)
