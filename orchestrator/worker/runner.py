"""Runs one trial after another in a warm worker, and cleans up after each."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import InputChanged, LostCheckpoint, StoreError, TrialError
from orchestrator.core.messages import AttemptEnded, Failed, RunWarning
from orchestrator.core.platforms import keep_freed_memory
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import format_param
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.store.backends.files import LONGEST_OUTAGE
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore, unshared_store
from orchestrator.store.workspace import Workspace
from orchestrator.trial.context import TrialContext
from orchestrator.trial.inputs import with_startup
from orchestrator.trial.link import Link
from orchestrator.trial.overlay import Overlay
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.ranks import END, FAILED, disagreement
from orchestrator.trial.reads import Reads
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial
from orchestrator.trial.worker_cache import WorkerCache
from orchestrator.worker import failures
from orchestrator.worker.growth import Growth
from orchestrator.worker.inputs import localize
from orchestrator.worker.leftovers import Leftovers
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member
from orchestrator.worker.process_state import Collector, Snapshot
from orchestrator.worker.stacks import StackFile
from orchestrator.worker.user_modules import UserModules

PATIENCE = 3.0  # how long a rank that failed waits for the others to fail too


@dataclass
class _Ending:
    error: Failed | None = None
    returned: str | None = None


class Worker:
    """All its trials import the same files of the user's, since those are part of a group's shape."""

    def __init__(self, member: Member, link: Link, output: TrialOutput, stack_file: StackFile) -> None:
        self.member, self.ranks, self.link, self.output = member, member.ranks, link, output
        self.kept, self.growth, self._evict = WorkerCache(), Growth(), False
        self.stack_file = stack_file
        if not member.kind.resource:  # a device has its own allocator
            keep_freed_memory()
        self._running: tuple[Trial, Workspace] | None = None
        self.code: dict[str, bytes] = {}
        self._sweep = "", ""
        self.reads, self.for_children = Reads(), dict[str, str]()
        self.overlay = Overlay(self.reads.note_here)
        # With Ray Train's handlers there, logging.basicConfig would do nothing. They also write around the redaction.
        for name in ("", "ray.train"):
            logging.getLogger(name).handlers.clear()
        logging.root.setLevel(logging.WARNING)
        self.snapshot, self.loaded, self.used = Snapshot(), False, False
        self.leftovers: Leftovers | None = None  # these two only where the user's code runs in this process
        self.modules: UserModules | None = None
        self.collector = Collector()
        self.collector.collect()

    def work(self, assignment: Assignment) -> None:
        started, rank = time.monotonic(), self.member.rank
        store = SweepStore(
            assignment.storage.store, assignment.storage.sweep, assignment.storage.upload_threads, LONGEST_OUTAGE
        )
        cache = SharedCache(store.files, assignment.storage.cache_folder)
        workspace = Workspace(store, assignment.id, assignment.attempt_id, assignment.storage.upload_in_background)
        workspace.begin(assignment.start_count, mirrors=self.member.local_rank == 0)
        values = ", ".join(f"{key}={format_param(key, value)}" for key, value in assignment.task.params.items())
        print(
            f"Trial {assignment.id} of {assignment.storage.sweep}, rank {rank} of {self.member.size}: {values}",
            flush=True,
        )
        self.output.begin(
            Redactor(assignment.environment.secrets), lambda: workspace.log_file(f"rank-{rank}", assignment.start_count)
        )
        self.ranks.ending = None
        self.code |= assignment.environment.code
        # The user's keys for `trial.cached` need only tell apart what differs within one sweep.
        if self._sweep != (sweep := (assignment.storage.store, assignment.storage.sweep)) and self.leftovers:
            self.kept.clear()
        self._sweep = sweep
        trial = Trial(
            TrialContext(
                assignment,
                link=self.link,
                ranks=self.ranks,
                workspace=workspace,
                shared_cache=cache,
                worker_cache=self.kept,
                outliving_trial=self._keeping,
            ),
            self.member.device,
        )
        self._running = trial, workspace
        ending = self._attempt(assignment, trial, workspace)
        spent = self._clean_up(trial, workspace, ending.error)
        if trial.context.stopped_alone:
            workspace.close()
        if (broken := trial.context.stopped_alone or self._end_together(ending.error, workspace, spent)) or rank == 0:
            self.link.tell(
                AttemptEnded(
                    trial.context.reporter.stopped, time.monotonic() - started, broken, returned=ending.returned
                )
            )
        del trial
        self.used, self._running = True, None
        thawed = self.kept.gc_unfrozen
        self.kept.next_trial(self._evict)
        self.collector.collect(thorough=self._evict or thawed)
        self.member.held.release()
        self.growth.note(self.kept.total_bytes)

    def pulse(self) -> object:
        """It changes whenever the trial shows life. Waiting for the store counts as that."""
        trial, workspace = self._running or (None, None)
        waiting = workspace and (workspace.is_transferring or workspace.files.failing)
        return self.output.writes, trial and trial.context.reporter.heartbeats, waiting and time.monotonic()

    def _attempt(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> _Ending:
        """Returning frees the traceback, and with it the tensors of its frames."""
        returned = None
        try:
            try:
                returned = trial.context.reporter.report_result(self._run(assignment, trial, workspace))
            except TrialStopped:
                pass
            except SystemExit as leaving:
                if leaving.code not in (0, None):
                    raise
            finally:
                trial.context.channel.close()
            workspace.drain()
        except BaseException as raised:
            error = self._explain(raised, trial, workspace)
            with contextlib.suppress(Exception):
                workspace.drain()
            self.output.copy(self.output.redact(error.text) + "\n")
            self.link.tell(error)
            return _Ending(error)
        return _Ending(returned=returned)

    def _explain(self, raised: BaseException, trial: Trial, workspace: Workspace) -> Failed:
        try:
            trial.context.inputs.check(starting=True)
        except InputChanged as changed:  # the likelier cause
            raised = changed
        error = failures.explain(raised, workspace.root, bool(trial.context.saver.writing))
        if self.used and self.modules and not (error.halts or isinstance(raised, TrialError)):
            error.leftover = failures.may_be_leftover(raised, self.modules.unloaded)
            error.group_broken |= error.leftover
            if error.leftover:
                self.link.tell(
                    RunWarning("A trial failed in a way that a used worker can cause, so it gets a new one.")
                )
        return error

    def _run(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> object:
        if (folder := workspace.files.local(assignment.storage.sweep)) and not folder.is_dir():
            raise StoreError(unshared_store(assignment.storage.store, self.member.address))
        self.member.ensure_process_group()
        self.stack_file.listen()
        self._check_checkpoint(assignment, workspace.store)
        trial.context.take_over_from_parent()
        imports = any(found.is_imported(key) for key, found in assignment.task.files.items())
        values, trial.context.channel.inputs = localize(
            assignment, trial.context.shared_cache, self.code, self.reads if imports else Reads()
        )
        trial.context.inputs.check(starting=True)
        config = registry.load(assignment.task.recipe).config_class.model_validate(values)
        recipe = registry.load(assignment.task.recipe)
        run = recipe.runner()
        if imports and not self.leftovers:
            self.overlay.root, self.overlay.generated = trial.context.inputs.root, trial.context.inputs.generated
            self.overlay.add(trial.context.inputs.copy)
            self.overlay.install()
            self.for_children = trial.context.inputs.share_with_children()
            self.leftovers = Leftovers(self.overlay.is_local)
        elif imports:
            self.overlay.add(assignment.environment.code)
        if not self.loaded:
            self._load(assignment, recipe, config)
        variables = self._set_variables(assignment)
        if self.modules and (changed := self.modules.changed_globals()):
            trial.warn(
                f"Trials began with {', '.join(changed[:5])} as earlier ones had left it, since a module's globals "
                "outlive a trial. If results depend on that, move it into the function or set resources.reuse: false."
            )
        if self.leftovers:
            self.leftovers.begin()
        if self.modules:
            self.modules.begin(self.snapshot.environment | variables)
        seed_everything(trial.seed)
        return run(config, trial)

    def _check_checkpoint(self, assignment: Assignment, store: SweepStore) -> None:
        if not assignment.resume.checkpoint:
            return
        lack = store.lacks(assignment.resume.checkpoint) if self.member.rank == 0 else None
        if lack:  # a network disk may take a moment to show another node's files
            time.sleep(PATIENCE)
            lack = store.lacks(assignment.resume.checkpoint)
        if lack := self.ranks.share(lack)[0]:
            raise LostCheckpoint(lack)

    def _set_variables(self, assignment: Assignment) -> dict[str, str]:
        variables = assignment.environment.variables | self.for_children | self.stack_file.variables
        search_path = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", "")
        if self.for_children and not search_path.startswith(with_startup(None)):
            variables["PYTHONPATH"] = with_startup(search_path)
        os.environ.update(variables)
        return variables

    def _load(self, assignment: Assignment, recipe: Recipe, config: Any) -> None:
        """What the user's module sets when it is imported holds for each of its trials, not only the first."""
        before = dict(os.environ)
        self._set_variables(assignment)
        if os.path.isdir(assignment.environment.folder):
            os.chdir(assignment.environment.folder)
        if load_user_code := recipe.user_code_loader():
            seed_everything(0)
            with self._keeping():
                load_user_code(config)
            self.modules = UserModules(self.overlay)
        self.snapshot, self.loaded = Snapshot(), True
        for name, value in assignment.environment.variables.items():  # these are the trial's own
            if self.snapshot.environment.get(name) == value and name not in before:
                del self.snapshot.environment[name]

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in (self.leftovers, self.modules, self.snapshot):
                if part:
                    stack.enter_context(part.keeping())
            yield

    def _clean_up(self, trial: Trial, workspace: Workspace, error: Failed | None) -> bool:
        """True if this process can no longer pass for a new one."""
        closed = not self.leftovers or self.leftovers.close(failed=error is not None)
        for file in self.modules.reset() if self.modules else ():
            self.reads.modules.pop(os.path.realpath(file), None)
        restored = self.snapshot.restore(self.overlay.is_local)
        self.output.end()
        left = self.leftovers.remaining(vars(workspace).get("outputs")) if self.leftovers else None
        left = left or (self.modules.survivor() if self.modules else None)
        left = left or (None if closed and restored else "a setting or an open run that cannot be reset")
        if left and not error:
            self.link.tell(RunWarning(f"A trial left {left}, so its worker is replaced. Each time costs a start."))
        if grown := self.growth.is_too_much():
            self.link.tell(RunWarning("A worker's memory keeps growing from trial to trial, so it is replaced."))
        return bool(left) or grown

    def _end_together(self, error: Failed | None, workspace: Workspace, spent: bool) -> bool:
        """True if the group must go: a rank is spent, they did not end alike, or a collective call is half done."""
        kind, ranks = FAILED if error else END, self.ranks
        try:
            own = [ranks.collectives(), spent, self.kept.is_crowded]
            rows = ranks.ending or ranks.gather(kind, own, PATIENCE if error else None)
            self._evict = any(row[3] for row in rows)  # on all ranks or none, since a build may be a collective call
            broken = any(row[:2] != rows[0][:2] for row in rows) or bool(error and error.group_broken)
            if not error and len({row[0] for row in rows}) > 1:
                self.link.tell(Failed(disagreement(rows)))
            if self.member.local_rank == 0:
                workspace.close()
            if workspace.remote and not broken:
                ranks.gather(END)
        except (TrialError, StoreError, RuntimeError) as raised:
            workspace.stop_mirroring()
            self.link.tell(failures.explain(raised, workspace.root))
            return True
        # Where the ranks agree, rank 0 alone speaks, so that its last report arrives before the end.
        return broken or (self.member.rank == 0 and any(row[2] for row in rows))
