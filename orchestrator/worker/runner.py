"""Runs one trial after another in a warm worker, and cleans up after each."""

import contextlib
import errno
import importlib
import os
import shutil
import sys
import time
import traceback
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from orchestrator import recipes
from orchestrator.core.errors import Diverged, StoreError, TrialError
from orchestrator.core.messages import Assignment, AttemptEnded, Failed
from orchestrator.core.redaction import Redactor
from orchestrator.core.usercode import import_root
from orchestrator.core.values import show
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests
from orchestrator.store.sweeps import SweepStore, unshared_store
from orchestrator.store.workspace import Workspace
from orchestrator.trial import Link, Trial, TrialStopped, seed_everything
from orchestrator.trial.ranks import END, FAILED, disagreement
from orchestrator.worker.inputs import localize
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member
from orchestrator.worker.process_state import Collector, Snapshot

PATIENCE = 3.0  # how long a rank that failed waits for the others to fail too
STICKY_ERRORS = ("CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "NCCL")  # the process cannot be used again
PACKAGE = str(Path(__file__).parents[1])
OWN_FRAMES = (f"{PACKAGE}/worker", f"{PACKAGE}/recipes/function")  # left off the top of a traceback
OUT_OF_MEMORY = "Out of memory. Lower the micro batch or the model's size, or ask for more in `resources`."


class Worker:
    def __init__(self, member: Member, link: Link, output: TrialOutput) -> None:
        self.member, self.ranks, self.link, self.output = member, member.ranks, link, output
        self.kept: dict[Hashable, Any] = {}
        self.pristine = Snapshot()
        self.after_import: dict[str, Snapshot] = {}
        self.collector = Collector()
        self.collector.collect()
        self._modules: tuple[int, dict[str, str]] = (0, {})

    def work(self, assignment: Assignment) -> None:
        started, rank = time.monotonic(), self.member.rank
        store = SweepStore(assignment.store, assignment.sweep, assignment.upload_threads)
        cache = SharedCache(store.files, assignment.cache_folder)
        workspace = Workspace(store, assignment.id, assignment.attempt_id, assignment.upload_in_background)
        values = ", ".join(f"{key}={show(value)}" for key, value in assignment.params.items())
        print(f"Trial {assignment.id} of {assignment.sweep}, rank {rank} of {self.member.size}: {values}", flush=True)
        self.output.begin(Redactor(assignment.secrets), lambda: workspace.log_file(f"rank-{rank}", assignment.start))
        self.ranks.ending = None
        trial = Trial(assignment, self.link, self.ranks, workspace, self.member.device, cache, self.kept)
        error = self._attempt(assignment, trial, workspace)
        self.pristine.restore()
        self.output.end()
        if (broken := self._end_together(error, workspace)) or rank == 0:
            self.link.tell(
                AttemptEnded(trial.stopped, time.monotonic() - started, self._local_modules(assignment), broken)
            )
        del trial
        self.collector.collect()
        self.member.kind.release()

    def _attempt(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> Failed | None:
        """Returning frees the traceback, and with it the tensors of its frames."""
        try:
            try:
                self._run(assignment, trial, workspace)
            except TrialStopped:
                pass
            except SystemExit as leaving:
                if leaving.code not in (0, None):
                    raise
            workspace.drain()
        except BaseException as raised:
            error = _explain(raised, workspace)
            with contextlib.suppress(Exception):
                workspace.drain()
            self.output.copy(self.output.redact(error.text) + "\n")
            self.link.tell(error)
            return error
        return None

    def _run(self, assignment: Assignment, trial: Trial, workspace: Workspace) -> None:
        if (folder := workspace.files.local(assignment.sweep)) and not folder.is_dir():
            raise StoreError(unshared_store(assignment.store, self.member.address))
        self.member.ensure_process_group()
        config = recipes.load(assignment.recipe).model_validate(localize(assignment, trial.cache))
        recipe = importlib.import_module(f"orchestrator.recipes.{assignment.recipe}.run")
        # What the user's module sets when it is imported holds for each of its trials, not only the first.
        code = getattr(config, "function", assignment.recipe)
        if code not in self.after_import:
            os.environ.update(assignment.env)
            if os.path.isdir(assignment.folder):
                os.chdir(assignment.folder)
            if hasattr(recipe, "load"):
                seed_everything(0)
                recipe.load(config)
            self.after_import[code] = Snapshot()
        self.after_import[code].restore()
        os.environ.update(assignment.env)
        seed_everything(trial.seed)
        trial.report_result(recipe.run(config, trial))

    def _end_together(self, error: Failed | None, workspace: Workspace) -> bool:
        """True if the group is broken: its ranks did not end alike, or a collective call is half done."""
        kind, ranks = FAILED if error else END, self.ranks
        try:
            rows = ranks.ending or ranks.gather(kind, [ranks.collectives()], PATIENCE if error else None)
            broken = any(row != rows[0] for row in rows) or bool(error and error.group_broken)
            if not error and len({row[0] for row in rows}) > 1:
                self.link.tell(Failed(disagreement(rows)))
            if self.member.local_rank == 0:
                workspace.close()
            if workspace.remote and not broken:
                ranks.gather(END)
        except (TrialError, StoreError, RuntimeError) as raised:
            self.link.tell(_explain(raised, workspace))
            broken = True
        return broken

    def _local_modules(self, assignment: Assignment) -> dict[str, str]:
        """The digests of the modules beside the function that it has imported, by relative path."""
        found = assignment.files.get("function")
        if found and len(sys.modules) != self._modules[0]:
            root = f"{import_root(Path(found.location))}{os.sep}"
            files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
            local = [x for x in files if isinstance(x, str) and x.startswith(root) and x != found.location]
            local = [x for x in local if "-packages/" not in x and not x.startswith(PACKAGE) and os.path.isfile(x)]
            digests = {x[len(root) :]: self._modules[1].get(x[len(root) :]) or Digests().of(x) for x in sorted(local)}
            self._modules = len(sys.modules), digests
        return self._modules[1]


def _explain(error: BaseException, workspace: Workspace) -> Failed:
    if isinstance(error, TrialError | StoreError):
        text = str(error)
    else:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(OWN_FRAMES):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    memory = isinstance(error, MemoryError) or any(x in str(error) for x in ("out of memory", "can't allocate memory"))
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    with contextlib.suppress(OSError):  # torch.save does not say why its write failed
        full = full or shutil.disk_usage(workspace.root).free < 2**16
    if full:
        text = f"The disk is full at {workspace.root}. Free some space, and run the same command again."
    text = f"{text}\n{OUT_OF_MEMORY}" if memory else text
    unusable = memory or any(sign in str(error) for sign in STICKY_ERRORS)
    return Failed(text[-20_000:], full or isinstance(error, StoreError), isinstance(error, Diverged), unusable)
