"""Copies a trial's configuration, artifacts and weights to its run, and deletes weights that the store has dropped."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.core.values import flatten
from orchestrator.spec.writing import to_yaml
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Refused, SendNews, TrackedRun
from orchestrator.tracking.tracked_sweep import TrackedSweep

MAX_COPIES = 50  # the most checkpoints that one run holds, so that their list fits in a tag
SLOWEST_UPLOAD = 5e6  # in bytes a second. The driver does not wait for a slower one


class _Copy(NamedTuple):
    """A checkpoint that a run holds."""

    checkpoint: str  # its name in the store
    path: str  # among the run's artifacts


def push_trial_files(
    sweep: TrackedSweep, trial: TrialRecord, run: TrackedRun, after: int, best_checkpoint: str | None
) -> list[list[str]]:
    """Bring a run's files up to date, and return the checkpoints that it now holds, as [name, path] for its note.

    `after` is the number of the last record whose artifacts the run has, or 0 for a run without files. Checkpoints that
    the run should no longer hold are deleted from it. `best_checkpoint` names the one that goes with the trial's score.
    """
    if not sweep.adapter.keeps_files:
        return []
    if not after:  # a param cannot change, and may be cut, so the whole configuration is an artifact too
        sweep.adapter.put_text(run, "config.yaml", to_yaml(trial.config, flow=False))
    _push_artifacts(sweep, trial, run, after)

    wanted = _wanted_copies(sweep, trial, best_checkpoint)
    present = [_Copy(*copy) for copy in run.synced.get("copies", [])]
    for copy in present:
        if copy not in wanted:
            try:
                sweep.adapter.delete(run, copy.path)
            except Refused as error:  # deleting takes more rights than writing, and some servers never do it
                sweep.send_news(undeleted=str(error)[:300])
    for copy in wanted:
        if copy not in present:
            # The checkpoint may have been deleted from the store meanwhile. The next pass reads that in the ledger.
            with (
                contextlib.suppress(FileNotFoundError, shutil.Error),
                as_local_folder(
                    sweep.store, sweep.store.checkpoint(trial.id, copy.checkpoint), sweep.send_news
                ) as folder,
            ):
                sweep.adapter.put(run, folder, checkpoint=copy.path)
    return [list(copy) for copy in wanted]


def _push_artifacts(sweep: TrackedSweep, trial: TrialRecord, run: TrackedRun, after: int) -> None:
    new_names = [name for name, record_number in trial.artifacts.items() if record_number > after]
    if not new_names:
        return
    with as_local_folder(sweep.store, sweep.store.trial_folder(trial.id, "artifacts"), sweep.send_news) as folder:
        for name in new_names:
            if (folder / name).exists():  # an empty folder was not stored
                sweep.adapter.put(run, folder / name)


def _wanted_copies(sweep: TrackedSweep, trial: TrialRecord, best_checkpoint: str | None) -> list[_Copy]:
    """Return the checkpoints that a run should hold, which are none until its trial has ended.

    The weights of the score go to `checkpoint`, and any others that the store keeps go under `checkpoints`.
    """
    if trial.state not in ENDED:
        return []
    names = [report.weights for report in trial.reports if report.weights and report.weights in trial.checkpoints]
    has_fork_points = any(checkpoint.fork for checkpoint in trial.checkpoints.values())
    if has_fork_points and flatten(sweep.latest_invocation.spec).get("checkpoints.save") != "all":
        # Only the best and the last are wanted. The store keeps the rest just for other trials to start from.
        names = [name for name in names if name in (best_checkpoint, trial.reports[-1].weights)]
    others = [_Copy(checkpoint=name, path=f"checkpoints/{name}") for name in names if name != best_checkpoint]
    best = [_Copy(checkpoint=name, path="checkpoint") for name in names if name == best_checkpoint]
    return (others + best)[-MAX_COPIES:]


@contextlib.contextmanager
def as_local_folder(store: SweepStore, folder: str, send_news: SendNews) -> Iterator[Path]:
    """Yield a folder of the store as a local path, downloading it into a temporary folder if need be.

    The driver is first told how much longer to wait for the transfer, judged by the folder's size.
    """
    files = store.files
    size = sum(files.list(folder).values())
    send_news(allow=2 * size / SLOWEST_UPLOAD)  # for a download and an upload
    with tempfile.TemporaryDirectory() as scratch:
        path = files.local(folder)
        if not path:
            path = Path(scratch)
            files.download(folder, path)
        yield path
