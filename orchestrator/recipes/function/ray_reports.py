"""Carries out tune.report and ray.train.report in a trial. The cluster's hooks lead Ray's calls here."""

import contextlib
import enum
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Attribution
from orchestrator.trial.metrics import to_metrics
from orchestrator.trial.randomness import derived_seed, seed_everything
from orchestrator.trial.ranks import REPORT
from orchestrator.trial.trial import Trial

WriteCheckpoint = Callable[[str], object]  # copies one of Ray's checkpoints into the folder that it is given
_running: "RayReports | None" = None


def running() -> "RayReports":
    """Return the handler of the trial whose function is running, or raise TrialError if none is."""
    if _running is None:
        raise TrialError("Ray's report, get_checkpoint and get_context work only while the trial's function runs.")
    return _running


class _Call(enum.IntFlag):
    """The facts about one call to Ray's report. They fit one integer, which is what ranks can exchange cheaply."""

    HAS_OBJECTIVES = enum.auto()
    IS_DONE = enum.auto()
    HAS_CHECKPOINT = enum.auto()
    CAN_RESUME = enum.auto()  # the function has asked for its checkpoint


class RayReports:
    """Turns a function's calls to Ray's report into the trial's reports, logs and checkpoints.

    A function that was written for Ray saves when it likes, so its latest checkpoint is kept in a scratch folder until
    the sweep wants one. That may be some reports later, and the checkpoint stores that number as `behind`. When the
    function resumes from the checkpoint, it makes those reports a second time, and the repeats are skipped.

    Attributes:
        metric_names: The names of all metrics that Ray's report has been given.
    """

    def __init__(self, trial: Trial, stop: Mapping[str, float]) -> None:
        """`stop` maps a metric's name to the value at or above which the trial is complete."""
        resume = trial.context.resume
        self.trial = trial
        self.metric_names: set[str] = set()
        self._context = trial.context
        self._stop = stop
        self._reports_since_save: int = resume.reader_state.get("behind", 0)
        self._repeats_to_skip = self._reports_since_save
        self._saved_step: int | None = resume.reader_state.get("step")  # of the kept checkpoint, if known
        self._has_checkpoint = bool(resume.source)
        self._scratch: Path | None = None  # holds the latest checkpoint
        self._has_asked_for_checkpoint = False
        # A resumed function would otherwise draw the random numbers of its first start again.
        self._must_reseed = "behind" in resume.reader_state

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Receive Ray's calls while the block runs."""
        global _running
        _running = self
        if self._context.judging.mutates:  # as under PBT, see `_reseed_once`
            self._reseed_once()
        try:
            yield
        finally:
            _running = None
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def checkpoint(self) -> Path | None:
        """Return the folder to resume from, or None, for Ray's get_checkpoint, and note that the function has asked.

        A function that never asks would start from nothing after a pause. So its checkpoints are only exported as
        weights, and are not offered for resuming.
        """
        self._has_asked_for_checkpoint = True
        return self.trial.checkpoint

    def report(self, metrics: Mapping[str, object], write: WriteCheckpoint | None = None) -> None:
        """Carry out one call to Ray's report, on every rank. Raise SystemExit if the trial is then complete.

        `write` copies the checkpoint that came with the call, and is None if this rank gave none.
        """
        values = to_metrics(metrics, self._context.judging.objectives)
        self.metric_names.update(values)
        self._reseed_once()
        call = self._agree_on_call(values, has_checkpoint=write is not None)
        has_objectives = _Call.HAS_OBJECTIVES in call
        has_checkpoint = _Call.HAS_CHECKPOINT in call
        if has_checkpoint:
            self._keep_checkpoint(write)
        if has_objectives and self._repeats_to_skip:
            self._repeats_to_skip -= 1
            if has_checkpoint:  # the new checkpoint lags the trial's last report by the repeats still to come
                self._reports_since_save = self._repeats_to_skip
            return

        if has_checkpoint:
            self._reports_since_save = 0
        elif has_objectives:
            self._reports_since_save += 1
        self._context.saver.reader_state = {"behind": self._reports_since_save, "step": self._saved_step}
        self._report_or_log(values, call)
        if has_checkpoint:
            self._saved_step = self._context.position.step if has_objectives else None
        if _Call.IS_DONE in call:
            raise SystemExit(0)  # as Tune ends a function

    def _agree_on_call(self, values: dict[str, float], has_checkpoint: bool) -> _Call:
        """Exchange the facts about this call among the ranks, and return those that all of them act on.

        Rank 0's metrics decide HAS_OBJECTIVES and IS_DONE. The two flags about checkpoints are set if any rank sets
        them.
        """
        local_call = _Call(0)
        iteration = self._context.position.reports
        if all(name in values for name in self._context.judging.objectives):
            local_call |= _Call.HAS_OBJECTIVES
            iteration += 1
        if self._is_done({"training_iteration": iteration} | values):
            local_call |= _Call.IS_DONE
        if has_checkpoint:
            local_call |= _Call.HAS_CHECKPOINT
        if self._has_asked_for_checkpoint:
            local_call |= _Call.CAN_RESUME

        call, *other_calls = [_Call(row[0]) for row in self._context.ranks.agree(REPORT, [int(local_call)])]
        for other_call in other_calls:
            call |= other_call & (_Call.HAS_CHECKPOINT | _Call.CAN_RESUME)
        return call

    def _is_done(self, values: Mapping[str, float]) -> bool:
        """Tell whether the function says that it is done, or a metric has reached its value under `stop`."""
        if values.get("done"):
            return True
        return any(name in values and values[name] >= limit for name, limit in self._stop.items())

    def _report_or_log(self, values: dict[str, float], call: _Call) -> None:
        """Make a report of values that hold the objectives, and log any others. Both offer the kept checkpoint."""
        copy_checkpoint = self._copy_checkpoint if self._has_checkpoint else None
        save = copy_checkpoint if _Call.CAN_RESUME in call else None
        export = None if _Call.CAN_RESUME in call else copy_checkpoint
        self._context.saver.saves_all_work = _Call.HAS_OBJECTIVES in call and _Call.HAS_CHECKPOINT in call
        if _Call.HAS_OBJECTIVES in call:
            self.trial.report(values, save=save, export=export, last=_Call.IS_DONE in call)
        else:
            self.trial.log(values)
            self.trial.heartbeat(self._context.position.step, save)

    def _reseed_once(self) -> None:
        """Seed a resumed function anew, once, so that it does not draw the random numbers of its first start again.

        A function that was written for Ray saves no random state, since Ray does not seed it. As a rule this is called
        at the first report, so that a random split of the data before that is the same as at the first start. Under PBT
        it is called before the function starts, since what comes before that report may be all that runs between two
        pauses.
        """
        if self._must_reseed:
            self._must_reseed = False
            seed_everything(derived_seed(self.trial.seed, self._context.resume.step))

    def _keep_checkpoint(self, write: WriteCheckpoint | None) -> None:
        """Replace the kept checkpoint. On a rank that has no part of it, the folder stays empty."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="sweep-checkpoint-"))
        latest = self._scratch / "latest"
        shutil.rmtree(latest, ignore_errors=True)
        latest.mkdir()
        if write:
            write(str(latest))
        self._has_checkpoint = True

    def _copy_checkpoint(self, target: Path) -> None:
        """Copy the kept checkpoint into `target`, and tell the driver its step if later reports have been made."""
        resumed_from = self.trial.checkpoint if not self._scratch and self.trial.rank == 0 else None
        if resumed_from:
            # The function has not saved since it resumed, so the checkpoint that it resumed from is the latest. Keep it
            # in the scratch folder: the store drops it once it has this copy, and the next save may need it again.
            self._keep_checkpoint(lambda folder: shutil.copytree(resumed_from, folder, dirs_exist_ok=True))
        if self._scratch:
            shutil.copytree(self._scratch / "latest", target, dirs_exist_ok=True)
        if self._reports_since_save:
            checkpoint_name = str(self._context.saver.writing)
            self._context.tell(Attribution(id=self.trial.id, steps={checkpoint_name: self._saved_step}))
