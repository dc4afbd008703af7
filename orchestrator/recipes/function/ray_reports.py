"""What tune.report and ray.train.report do in a trial. The cluster leads Ray's calls here."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Attribution
from orchestrator.trial.metrics import to_metrics
from orchestrator.trial.randomness import derived_seed, seed_everything
from orchestrator.trial.ranks import REPORT
from orchestrator.trial.trial import Trial

Write = Callable[[str], object]  # copies a checkpoint into a folder
_running: list["RayReports"] = []


def running() -> "RayReports":
    if not _running:
        raise TrialError("Ray's report, get_checkpoint and get_context work only while the trial's function runs.")
    return _running[0]


class RayReports:
    """Ray's code saves when it likes, so its latest checkpoint is kept here until the sweep wants one.

    That may be some reports later. The function then makes those again when it resumes, and they are left out.
    """

    def __init__(self, trial: Trial, stop: Mapping[str, float]) -> None:
        self.trial, self._stop = trial, stop
        self._repeats = self._behind = trial.context.resume.reader_state.get("behind", 0)
        self._saved_step: int | None = trial.context.resume.reader_state.get("step")
        self._has_saved = bool(trial.context.resume.source)
        self._scratch: Path | None = None
        self._resumes = False
        self._replays = "behind" in trial.context.resume.reader_state  # it draws the numbers of its first start again
        self.names: set[str] = set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _running[:] = [self]
        if self.trial.context.judging.mutates:
            self._reseed()
        try:
            yield
        finally:
            _running.clear()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def checkpoint(self) -> Path | None:
        """A function that never asks would start again after a pause, so its checkpoints are only weights."""
        self._resumes = True
        return self.trial.checkpoint

    def report(self, metrics: Any, write: Write | None = None) -> None:
        trial, values = self.trial, to_metrics(metrics, self.trial.context.judging.objectives)
        scored = all(name in values for name in trial.context.judging.objectives)
        self.names.update(values)
        self._reseed()
        counted = {"training_iteration": trial.context.position.reports + scored} | values
        done = bool(values.get("done")) or any(
            counted.get(name, limit - 1) >= limit for name, limit in self._stop.items()
        )
        rows = trial.context.ranks.agree(REPORT, [scored + 2 * done, write is not None, self._resumes])
        scored, done, saves = bool(rows[0][0] & 1), bool(rows[0][0] & 2), any(row[1] for row in rows)
        if saves:
            self._keep(write)
        if scored and self._repeats:
            self._repeats -= 1
            self._behind = self._repeats if saves else self._behind
            return
        self._behind = 0 if saves else self._behind + scored
        trial.context.saver.reader_state = {"behind": self._behind, "step": self._saved_step}
        offer = self._save if self._has_saved else None
        save, export = (offer, None) if any(row[2] for row in rows) else (None, offer)
        if scored:
            trial.report(values, save=save, export=export, last=done)
        else:
            trial.log(values)
            trial.heartbeat(trial.context.position.step, save)
        if saves:
            self._saved_step = trial.context.position.step if scored else None
        if done:
            raise SystemExit(0)  # as Tune ends a function

    def _reseed(self) -> None:
        """Code for Ray does not save its random state, since Ray does not seed it.

        This waits for the first report, so that a random split of the data is the same as before. Under PBT that
        may be all that runs between two pauses.
        """
        if self._replays:
            self._replays = False
            seed_everything(derived_seed(self.trial.seed, self.trial.context.resume.step))

    def _keep(self, write: Write | None) -> None:
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="sweep-checkpoint-"))
        shutil.rmtree(latest := self._scratch / "latest", ignore_errors=True)
        latest.mkdir()
        if write:
            write(str(latest))
        self._has_saved = True

    def _save(self, target: Path) -> None:
        if not self._scratch and self.trial.rank == 0 and (resumed := self.trial.checkpoint):
            # The store drops that one once it has this copy, and the next save may need it again.
            self._keep(lambda folder: shutil.copytree(resumed, folder, dirs_exist_ok=True))
        if self._scratch:
            shutil.copytree(self._scratch / "latest", target, dirs_exist_ok=True)
        if self._behind:
            self.trial.context.tell(
                Attribution(self.trial.id, {str(self.trial.context.saver.writing): self._saved_step})
            )
