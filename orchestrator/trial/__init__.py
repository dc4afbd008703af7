"""What a recipe, or your own function, sees of the sweep."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import (
    Action,
    Assignment,
    Cancelled,
    CanSave,
    Message,
    Pacing,
    Remark,
    Reported,
    Saving,
)
from orchestrator.core.records import EMPTY, Artifact, Checkpoint, Imported, Log, Measured, Report, Retraction, Warned
from orchestrator.store.cache import SharedCache
from orchestrator.store.files import files_under
from orchestrator.store.sweeps import checkpoint_name
from orchestrator.store.workspace import Workspace
from orchestrator.trial import belongings
from orchestrator.trial.forks import Forks
from orchestrator.trial.inheritance import Heir
from orchestrator.trial.inputs import Inputs
from orchestrator.trial.keepsakes import Keepsakes
from orchestrator.trial.link import AttemptLink, Link
from orchestrator.trial.metrics import are_finite, describe, from_result, numbers
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.ranks import ANSWER, HEARTBEAT, REPORT, Ranks

if TYPE_CHECKING:
    import torch

Save = Callable[[Path], object]
Kept = TypeVar("Kept")
FOR_OTHERS = 2  # as the reason for a checkpoint, among the ranks
SAVE_SHARE = 0.02  # of a trial's time, for checkpoints to resume from
SAVE_INTERVAL = (2.0, 600.0)  # but no more and no less often than this, in seconds


class TrialStopped(BaseException):
    """Unwinds the function when its trial is stopped or paused. `except Exception` lets it through."""


def _build_checked(build: Callable[[Path], None], inputs: Inputs, folder: Path) -> None:
    """What was made from an edited file must not stay in the cache under the old content's name."""
    build(folder)
    inputs.check()


def _whole(step: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if step == int(step) and 0 <= int(step) < 2**63:
            return int(step)
    raise TrialError(f"A step must be a whole number from 0 up, not {step!r}.")


class Trial:
    """One trial, on one of its workers.

    Attributes:
        id: The trial's id.
        seed: Python, NumPy and torch have been seeded with it.
        rank, world_size: This worker's place in the group. `torch.distributed` is initialised.
        device: This worker's `torch.device`.
    """

    def __init__(
        self,
        assignment: Assignment,
        link: Link,
        ranks: Ranks,
        workspace: Workspace,
        device: "torch.device",
        cache: SharedCache,
        kept: Keepsakes,
        keeping: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.id, self.seed, self.device = assignment.id, assignment.seed, device
        self.rank, self.world_size = ranks.rank, ranks.size
        self.assignment, self.cache = assignment, cache
        self.brief = assignment  # a name that programs may know it by
        self.stopped = self.stopped_alone = False
        self.saving: str | None = None  # the checkpoint that is being written
        self.bookmark: dict[str, Any] = {}  # it is stored with each checkpoint
        self.reported_names: set[str] = set()
        self.before_report: Callable[[], None] = lambda: None
        self._link, self._outlet = AttemptLink(link, self.id), link
        self.ranks, self.inputs = ranks, Inputs()
        self._workspace, self._kept, self._keeping = workspace, kept, keeping
        self._logged = dict(assignment.logged)
        self._step, self._reports, self._saves = assignment.step, assignment.reports, 0
        self._offered, self._parts = False, 1
        self.forks = Forks(assignment, link)
        self._unproven = bool(assignment.inheritance) and assignment.shares == "reports"
        self.describes_saves = False  # a recipe that copies a running program's files says itself what they hold
        self.heartbeats = 0  # each is a sign of life, unless a recipe makes them for a program that may hang
        self.beats_for_another = False
        self._saved_at, self._save_cost = time.monotonic(), 0.0

    @property
    def folder(self) -> Path:
        """The trial's own folder for outputs. It is kept in the store, and is there again after a resume."""
        return self._workspace.outputs

    @functools.cached_property
    def checkpoint(self) -> Path | None:
        """A folder to continue from, filled by an earlier `save`. Only read from it."""
        return self._workspace.checkpoint(*self.assignment.source) if self.assignment.source else None

    def report(
        self,
        metrics: Mapping[str, Any],
        step: int | None = None,
        save: Save | None = None,
        *,
        export: Save | None = None,
        progress: float | None = None,
        due: bool | None = None,
        last: bool = False,
    ) -> None:
        """Record an evaluation. Every rank calls this, and rank 0's metrics count.

        `save(folder)` is called only when a checkpoint is wanted, on every rank with a folder of its
        own, and the folders are merged. When the trial is stopped or paused, this raises a BaseException.

        Args:
            step: By default one more than the last.
            export: Writes the weights that outlive the trial, where those differ from what `save` writes.
            progress: What schedulers compare trials at. By default the step.
            due: Whether to write a checkpoint to resume from. By default, so often that saving takes
                about 2% of the time.
            last: No report will follow, so that stopping the trial here would save nothing.
        """
        self._refuse_if_stopped()
        self.before_report()
        self._vouch()
        self.inputs.release_data()
        self._step = self._step + 1 if step is None else _whole(step)
        self._reports += 1
        self._check_resumed()
        self.ranks.agree(REPORT)
        name = self._name(self._step)
        weights_name = f"{name}-weights" if export else name
        answer, forks = [0, 0, 0], list[int]()
        if self.rank == 0:
            values = numbers(metrics, self.assignment.objectives)
            self.reported_names.update(values)
            at, offer = self._step if progress is None else float(progress), weights_name if save or export else None
            report = Report(self.id, self._step, at, values, time.time(), save is not None, offer)
            finite = are_finite(values, self.assignment.objectives)
            if self.assignment.judged or save or export or not finite or self._outlet.notice():
                given = self._link.ask(Reported(report, waits=True, last=last))
                self.forks.asked |= given.forks
                action, forks = given.action, self.forks.due(self._step, at_report=True) if save else []
                timed = action is Action.PAUSE or (not action and self._is_due(due))
                answer = [action, given.save_weights, FOR_OTHERS if forks or given.save_state else timed]
            else:
                self._link.tell(Reported(report, last=last))
        action_code, weights, resume = self.ranks.agree(ANSWER, answer)[0]
        if weights and export:
            self._save(weights_name, export, self._step, resumable=False)
        if save and (resume or (weights and not export)):
            self._save(name, save, self._step, True, forks if resume == FOR_OTHERS else None, at_report=True)
        self._obey(action_code)

    def heartbeat(self, step: int, save: Save | None = None, *, due: bool | None = None) -> None:
        """A cheap call for every rank between reports. It saves when that is due, and lets a stop take effect."""
        self._refuse_if_stopped()
        self.heartbeats += not self.beats_for_another
        if save and not self._offered and self.rank == 0:
            self._offered = True
            self._link.tell(CanSave())
        forks = self.forks.due(step, at_report=False) if self.rank == 0 else []
        own = [self._outlet.notice(), self._is_due(due), bool(forks)] if self.rank == 0 else []
        action, is_due, is_fork = self.ranks.agree(HEARTBEAT, own)[0]
        if save and (is_fork or action == Action.PAUSE or (is_due and not action)):
            self._save(self._name(_whole(step)), save, _whole(step), True, forks if is_fork else None)
        self._obey(action)

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record rank 0's metrics without waiting for a decision. They do not count towards the score.

        Args:
            step: By default the last report's, or one more than these metrics had, whichever is higher.
        """
        self._link.require_open()
        if self.rank == 0:
            values = numbers(metrics)
            if step is None:
                step = max([self._step, *(self._logged.get(name, -1) + 1 for name in values)])
                self._logged |= dict.fromkeys(values, step)
            self.forks.logs += bool(values)
            self._link.tell(Log(_whole(step), values, time.time(), self.id))

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Copy a file or a folder to the store, and from there to the trial's MLflow run, by default under its name."""
        self._link.require_open()
        if not os.path.exists(path):
            raise TrialError(f"log_artifact was given {os.fspath(path)}, which does not exist.")
        source = Path(os.path.abspath(path))
        if not {"", ".", ".."}.isdisjoint((name := name or source.name).split("/")):
            raise TrialError(f"An artifact's name must be a plain relative path, not {name}.")
        stored = Artifact(name.partition("/")[0], self.id)
        self._workspace.add_artifact(source, name, lambda: self._outlet.tell(stored))

    def cached(self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """The object that this worker keeps under `key` for later trials, built if need be. Do not change it.

        `build` draws from a fixed seed of its own, so a trial gives the same result on a new worker and a used one.
        What the last two trials have not asked for is let go once it takes a GiB.
        """
        if key not in self._kept:
            self._link.require_open()
            with self._kept.weighing(key), separate_randomness(0), self._keeping():
                built = build()
            self.inputs.check(starting=True)
            self._kept[key] = built
        found: Kept = self._kept[key]
        return found

    def shared(self, key: str, build: Callable[[Path], None]) -> Path:
        """A folder that all sweeps of the store share. The first trial that needs it fills it, and others wait."""
        key += f"-r{self.assignment.data_revision}" * bool(self.assignment.data_revision)
        checked = functools.partial(_build_checked, build, self.inputs.watched())
        return self.cached(
            ("shared", self.cache.files.address(), key), lambda: self._outlet.build(self.cache, key, checked)
        )

    def warn(self, message: str, topic: str = "") -> None:
        """Show this once in the sweep's own output. Of several with one `topic`, only the first is shown."""
        self.tell(Warned(self.id, message, topic))

    def cancel(self, reason: str) -> None:
        """End the trial as cancelled, with the score that it has. Every rank calls this, and it does not return."""
        if self.rank == 0:
            self._link.tell(Cancelled(reason))
        self._obey(Action.STOP)

    # The rest is for recipes and the worker.

    @property
    def reports(self) -> int:
        return self._reports

    @property
    def step(self) -> int:
        return self._step

    def inherit(self) -> None:
        """The worker calls this before the recipe. It raises if a scheduler stops the trial on the way."""
        if not self.assignment.inheritance:
            return
        heir = Heir(self.assignment, self._workspace, self._link, self.forks)
        self._obey(self.ranks.agree(ANSWER, [heir.retell(self.world_size)] if self.rank == 0 else [])[0][0])
        if self.rank == 0 or (self._workspace.remote and self.ranks.local_rank == 0):
            point = self._workspace.checkpoint(heir.point.id, heir.point.name)
            belongings.restore_outputs(point, self.folder)
            for path in belongings.artifacts(point) if self.rank == 0 else ():
                self.log_artifact(path)
        self.ranks.agree(ANSWER)

    def measured(self, steps_per_epoch: int, tokens_per_step: float, step: int) -> None:
        """Only with these can the driver tell at which steps other trials leave a built-in recipe."""
        self.tell(Measured(self.id, steps_per_epoch, tokens_per_step, step))
        if self.assignment.shares and self.rank == 0:
            self.forks.asked |= self._link.ask(Pacing()).forks

    def offer_fork(self, step: int, save: Save) -> None:
        """For every rank of a built-in recipe, before a report. Between reports `heartbeat` does it."""
        forks = self.forks.due(step, at_report=False) if self.rank == 0 else []
        if self.assignment.shares and self.ranks.agree(HEARTBEAT, [bool(forks)])[0][0]:
            self._save(self._name(step), save, step, True, forks)

    def keep_belongings(self, checkpoint: Path, without: Collection[Path] = ()) -> None:
        """If the checkpoint that is being written is for other trials."""
        if self.forks.serving is not None and self.ranks.local_rank == 0:
            belongings.keep(self._workspace, checkpoint, self.rank == 0, without)

    def free_dropped(self) -> None:
        """After taking something large out of a `cached` object."""
        self._kept.free_dropped()

    def tell(self, message: Message) -> None:
        """Rank 0's goes to the driver."""
        if self.rank == 0:
            self._link.tell(message)

    def retract(self, restarted: bool = False) -> None:
        """Takes back all reports, with their checkpoints. Every rank calls this."""
        self._workspace.drain()
        self.ranks.agree(REPORT)
        self._step = self._reports = 0
        self.tell(Retraction(self.id, restarted))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """In here rank 0 reports and saves for all. The others cannot hear of a stop, so one ends the group."""
        ranks, self.ranks, self._parts = self.ranks, Ranks(), self.world_size
        try:
            yield
        finally:
            self.ranks, self._parts, self.stopped_alone = ranks, 1, self.stopped and self.world_size > 1

    def end(self) -> None:
        """The worker calls this when the function has ended. From then on every call raises."""
        self._link.close()
        self._tell_of_code(self._outlet)

    def report_result(self, result: object) -> str | None:
        """The worker calls this with what the function returned. If that is no last report, it says what it is."""
        self.end()
        self.inputs.check()
        # After reports, a list is a history that happens to be of one epoch.
        history = self._reports and isinstance(result, list) and len(self.assignment.objectives) == 1
        if self.rank > 0 or self.stopped or history:
            return None
        if (values := from_result(result, self.assignment.objectives)) is None:
            return describe(result)
        report = Report(self.id, self._step + 1, self._step + 1, values, time.time())
        self._outlet.tell(Reported(report, returned=True))
        return None

    def _vouch(self) -> None:
        """Before anything is stored that a result could rest on."""
        self.inputs.check()
        self._tell_of_code(self._link)

    def _tell_of_code(self, link: Link | AttemptLink) -> None:
        if modules := self.inputs.new_modules():
            link.tell(Imported(self.id, modules))
        while self.inputs.reads.edited:
            path = self.inputs.reads.edited.pop()
            link.tell(Remark(f"{path} has been edited. This run goes on with the copy from its start."))

    def _check_resumed(self) -> None:
        """At the first report of a function's branch. An error here has it trained from the start."""
        unproven, self._unproven = self._unproven, False
        if unproven and self.rank == 0 and not self.describes_saves:
            if "checkpoint" not in vars(self):
                raise TrialError("The function did not read trial.checkpoint.")
            if self._step <= (step := self.assignment.step):
                raise TrialError(f"The function reported step {self._step}, although its checkpoint is of step {step}.")

    def _refuse_if_stopped(self) -> None:
        self._link.require_open()
        if self.stopped:
            raise TrialStopped

    def _obey(self, action: int) -> None:
        self.stopped = action != Action.CONTINUE
        self._refuse_if_stopped()

    def _name(self, step: int) -> str:
        self._saves += 1
        return checkpoint_name(step, self.assignment.start, self._saves)

    def _is_due(self, due: bool | None) -> bool:
        interval = min(max(self._save_cost / SAVE_SHARE, SAVE_INTERVAL[0]), SAVE_INTERVAL[1])
        if due is not None:
            return due
        return time.monotonic() - self._saved_at >= interval and not self._workspace.files.failing

    def _save(
        self, name: str, save: Save, step: int, resumable: bool, forks: list[int] | None = None, at_report: bool = False
    ) -> None:
        """With `forks`, other trials will start from it."""
        started, self.forks.serving = time.monotonic(), forks
        self._vouch()
        if self.rank == 0:
            self._link.tell(Saving())
        staged = self._workspace.staging(name, self.rank)
        with separate_randomness():  # whether a checkpoint is wanted must not change the result
            self.saving = name
            save(staged)
            self.saving = None
        if resumable and self.assignment.shares and not self.describes_saves:
            self.keep_belongings(staged)
            has_files = self.rank == 0 and (any(self.folder.iterdir()) or self._workspace.has_artifacts())
            self.tell(self.forks.point(name, step, at_report, has_files))
        # Where several ranks wrote one name, the lowest rank's file stands.
        written = self.ranks.share(
            {x: 0 if y.is_symlink() else y.stat().st_size for x, y in files_under(staged).items()}
        )
        sizes = {x: size for own in reversed(written) for x, size in own.items()}
        facts = dict(self._logged), self.bookmark, len(sizes) or EMPTY, sum(sizes.values())
        saved = Checkpoint(name, step, self._reports, resumable, self.id, *facts)
        taken, parts = {x for own in written[: self.rank] for x in own}, [saved] * self._parts
        self._workspace.publish(name, staged, taken, lambda: list(map(self._outlet.tell, parts)))
        if resumable:
            self._saved_at = time.monotonic()
            self._save_cost = self._saved_at - started
