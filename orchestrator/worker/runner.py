"""Runs one trial after another in a warm worker, and cleans up after each."""

import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator import recipes
from orchestrator.core.errors import InputChanged, LostCheckpoint, StoreError, TrialError
from orchestrator.core.messages import Assignment, AttemptEnded, Failed, Remark
from orchestrator.core.platforms import keep_freed_memory
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import show_param
from orchestrator.store.cache import SharedCache
from orchestrator.store.files import LONGEST_OUTAGE
from orchestrator.store.sweeps import SweepStore, unshared_store
from orchestrator.store.workspace import Workspace
from orchestrator.trial import Trial, TrialStopped
from orchestrator.trial.inputs import Reads, with_startup
from orchestrator.trial.keepsakes import Keepsakes
from orchestrator.trial.link import Link
from orchestrator.trial.overlay import Overlay
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.ranks import END, FAILED, disagreement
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
        self.kept, self.growth, self._evict = Keepsakes(), Growth(), False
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
        store = SweepStore(assignment.store, assignment.sweep, assignment.upload_threads, LONGEST_OUTAGE)
        cache = SharedCache(store.files, assignment.cache_folder)
        workspace = Workspace(store, assignment.id, assignment.attempt_id, assignment.upload_in_background)
        workspace.begin(assignment.start, mirrors=self.member.local_rank == 0)
        values = ", ".join(f"{key}={show_param(key, value)}" for key, value in assignment.params.items())
        print(f"Trial {assignment.id} of {assignment.sweep}, rank {rank} of {self.member.size}: {values}", flush=True)
        self.output.begin(Redactor(assignment.secrets), lambda: workspace.log_file(f"rank-{rank}", assignment.start))
        self.ranks.ending = None
        self.code |= assignment.code
        # The user's keys for `trial.cached` need only tell apart what differs within one sweep.
        if self._sweep != (sweep := (assignment.store, assignment.sweep)) and self.leftovers:
            self.kept.clear()
        self._sweep = sweep
        trial = Trial(assignment, self.link, self.ranks, workspace, self.member.device, cache, self.kept, self._keeping)
        self._running = trial, workspace
        ending = self._attempt(assignment, trial, workspace)
        spent = self._clean_up(trial, workspace, ending.error)
        if trial.stopped_alone:
            workspace.close()
        if (broken := trial.stopped_alone or self._end_together(ending.error, workspace, spent)) or rank == 0:
            self.link.tell(AttemptEnded(trial.stopped, time.monotonic() - started, broken, returned=ending.returned))
        del trial
        self.used, self._running = True, None
        thawed = self.kept.thawed
        self.kept.next_trial(self._evict)
        self.collector.collect(thorough=self._evict or thawed)
        self.member.held.release()
        self.growth.note(self.kept.weight)

    def pulse(self) -> object:
        """It changes whenever the trial shows life. Waiting for the store counts as that."""
        trial, workspace = self._running or (None, None)
        waiting = workspace and (workspace.is_transferring or workspace.files.failing)
        return self.output.writes, trial and trial.heartbeats, waiting and time.monotonic()

    def _attempt(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> _Ending:
        """Returning frees the traceback, and with it the tensors of its frames."""
        returned = None
        try:
            try:
                returned = trial.report_result(self._run(assignment, trial, workspace))
            except TrialStopped:
                pass
            except SystemExit as leaving:
                if leaving.code not in (0, None):
                    raise
            finally:
                trial.end()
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
            trial.inputs.check(starting=True)
        except InputChanged as changed:  # the likelier cause
            raised = changed
        error = failures.explain(raised, workspace.root, bool(trial.saving))
        if self.used and self.modules and not (error.halts or isinstance(raised, TrialError)):
            error.leftover = failures.may_be_leftover(raised, self.modules.unloaded)
            error.group_broken |= error.leftover
            if error.leftover:
                self.link.tell(Remark("A trial failed in a way that a used worker can cause, so it gets a new one."))
        return error

    def _run(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> object:
        if (folder := workspace.files.local(assignment.sweep)) and not folder.is_dir():
            raise StoreError(unshared_store(assignment.store, self.member.address))
        self.member.ensure_process_group()
        self.stack_file.listen()
        self._check_checkpoint(assignment, workspace.store)
        trial.inherit()
        imports = any(found.is_imported(key) for key, found in assignment.files.items())
        values, trial.inputs = localize(assignment, trial.cache, self.code, self.reads if imports else Reads())
        trial.inputs.check(starting=True)
        config = recipes.load(assignment.recipe).model_validate(values)
        recipe = importlib.import_module(f"orchestrator.recipes.{assignment.recipe}.run")
        if imports and not self.leftovers:
            self.overlay.root, self.overlay.generated = trial.inputs.root, trial.inputs.generated
            self.overlay.add(trial.inputs.copy)
            self.overlay.install()
            self.for_children = self.reads.share(trial.inputs)
            self.leftovers = Leftovers(self.overlay.is_local)
        elif imports:
            self.overlay.add(assignment.code)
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
        return recipe.run(config, trial)

    def _check_checkpoint(self, assignment: Assignment, store: SweepStore) -> None:
        if not assignment.saved:
            return
        lack = store.lacks(assignment.saved) if self.member.rank == 0 else None
        if lack:  # a network disk may take a moment to show another node's files
            time.sleep(PATIENCE)
            lack = store.lacks(assignment.saved)
        if lack := self.ranks.share(lack)[0]:
            raise LostCheckpoint(lack)

    def _set_variables(self, assignment: Assignment) -> dict[str, str]:
        variables = assignment.env | self.for_children | self.stack_file.variables
        search_path = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", "")
        if self.for_children and not search_path.startswith(with_startup(None)):
            variables["PYTHONPATH"] = with_startup(search_path)
        os.environ.update(variables)
        return variables

    def _load(self, assignment: Assignment, recipe: Any, config: Any) -> None:
        """What the user's module sets when it is imported holds for each of its trials, not only the first."""
        before = dict(os.environ)
        self._set_variables(assignment)
        if os.path.isdir(assignment.folder):
            os.chdir(assignment.folder)
        if hasattr(recipe, "load"):
            sys.argv = [config.function.rpartition(":")[0]]  # in place of Ray's, for code that parses them
            seed_everything(0)
            with self._keeping():
                recipe.load(config)
            self.modules = UserModules(self.overlay)
        self.snapshot, self.loaded = Snapshot(), True
        for name, value in assignment.env.items():  # these are the trial's own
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
            self.link.tell(Remark(f"A trial left {left}, so its worker is replaced. Each time costs a start."))
        if grown := self.growth.is_too_much():
            self.link.tell(Remark("A worker's memory keeps growing from trial to trial, so it is replaced."))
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
