"""Defines the Adapter for W&B, through its client: one run for each trial, in a group that has the sweep's name."""

import contextlib
import itertools
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

import wandb

from orchestrator.core.values import digest, json_safe
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.local import LocalFiles
from orchestrator.tracking.adapter import (
    PARENT_KEY,
    RUN_NAME_TAG,
    Job,
    Point,
    Refused,
    RunGone,
    SendNews,
    Status,
    TrackedRun,
)
from orchestrator.tracking.notes import ID_LENGTH, NotedRun, NotingAdapter
from orchestrator.tracking.wandb_target import WandbTarget

# The trial's step is sent as this metric, and not as W&B's own step. W&B drops a value whose step goes back, and that
# would happen, since logged values are sent after reports of later steps.
STEP_METRIC = "trial_step"
MAX_OPEN_RUNS = 64
TIMEOUT = 30  # seconds, for a run to start or to end
MAX_TAG_LENGTH = 64
# The writer's machine, code and output say nothing of a trial.
CLIENT_SETTINGS = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
    "init_timeout": TIMEOUT,
}
# These would tie our runs to a run or a sweep of the user's own.
INHERITED_VARIABLES = (
    "WANDB_RUN_ID",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_CONFIG_PATHS",
    "WANDB_SERVICE",
)

_abandoned_run_ids: set[str] = set()  # the client would try for days to finish these, which were deleted while open


class WandbAdapter(NotingAdapter):
    """Writes runs to W&B. A run's note is saved when it is finished, since only then has the client sent it all."""

    name = "wandb"

    def __init__(self, job: Job, send_news: SendNews) -> None:
        self._target = WandbTarget(job.uri)
        self._offline_folder = self._target.path
        if self._offline_folder:
            super().__init__(job, send_news, LocalFiles(self._offline_folder), ".notes")
        else:
            super().__init__(job, send_news, open_files(job.store), f"{job.name}/wandb/.notes/{digest(job.uri)}")
        self._scratch = tempfile.TemporaryDirectory(prefix="sweep-wandb-", ignore_cleanup_errors=True)
        self._open_runs: dict[str, wandb.Run] = {}  # by key, the least recently used first
        self._used_in_this_pass: set[str] = set()
        self._unopened_ids: set[str] = set()  # of the runs that this adapter has made, and not yet opened
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for name in INHERITED_VARIABLES:
            os.environ.pop(name, None)

    def new_id(self, key: str, generation: int) -> str:
        """Return a random id. W&B never takes that of a deleted run again, and the notes may be deleted too."""
        run_id = secrets.token_hex(ID_LENGTH // 2)
        self._unopened_ids.add(run_id)
        return run_id

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, object], tags: Mapping[str, str]) -> None:
        client_run = self._client_run(run)
        if params:
            config = json_safe({_legal_name(key): value for key, value in params.items()})
            client_run.config.update(config, allow_val_change=True)
        name = tags.get(RUN_NAME_TAG, run.name)
        if name != run.name:
            client_run.name = name
            run.name = name
        for step, points_of_step in itertools.groupby(points, key=lambda point: point.step):
            values = {_legal_name(point.key): point.value for point in points_of_step}
            client_run.log(values | {STEP_METRIC: step})
        summary = {key.replace(".", "/"): value for key, value in tags.items() if key != RUN_NAME_TAG}
        if summary:
            trial_id = run.key.partition(".")[0]
            client_run.summary.update(summary | {"sweep/trial": trial_id})
        self.send_news()

    def _client_run(self, run: NotedRun) -> "wandb.Run":
        """Return the client's object for a run, opened if need be, and make it the most recently used."""
        self._used_in_this_pass.add(run.key)
        client_run = self._open_runs.pop(run.key, None)
        if not client_run:
            if len(self._open_runs) >= MAX_OPEN_RUNS:
                least_recent_key = next(iter(self._open_runs))
                self._finish(least_recent_key)
            try:
                client_run = self._start_or_resume(run)
            except wandb.errors.CommError as error:
                raise self._meaning_of(error, run) from None
            self._unopened_ids.discard(run.id)
        self._open_runs[run.key] = client_run
        return client_run

    def _start_or_resume(self, run: NotedRun) -> "wandb.Run":
        """Open a run in the client, with the trial's step as the axis of all its metrics."""
        self.send_news(allow=TIMEOUT)
        client_run = wandb.init(
            entity=self._target.entity,
            project=self._target.project,
            dir=self._offline_folder.parent if self._offline_folder else self._scratch.name,  # it adds `wandb` itself
            id=run.id,
            name=run.name,
            group=self.job.name,
            job_type="trial",
            tags=[f"{key}={value}"[:MAX_TAG_LENGTH] for key, value in self.job.tags.items()],
            mode="offline" if self._offline_folder else "online",
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(**CLIENT_SETTINGS),
        )
        client_run.define_metric(STEP_METRIC, hidden=True)
        client_run.define_metric("*", step_metric=STEP_METRIC)
        return client_run

    def _meaning_of(self, error: Exception, run: NotedRun) -> Exception:
        """Return what to raise for a run that cannot be opened. Only a service that is down stops the other runs.

        The error itself does not tell, since the client retries a deleted run's id until its time is up.
        """
        exists = self._exists(run)
        if exists is None:
            return error
        self.send_news()
        if not exists:
            super().discard(run)
            if run.id not in self._unopened_ids:
                return RunGone(run.id)
        return Refused(f"{type(error).__name__}: {error}")

    def _exists(self, run: NotedRun) -> bool | None:
        """Tell whether the service has a run. Return None if it cannot be asked."""
        if self._offline_folder:
            return None
        try:
            return bool(self._find_on_server(run))
        except Exception:
            return None

    def _find_on_server(self, run: NotedRun) -> list[Any]:
        """Return a list with the service's object for the run, or an empty one."""
        api = wandb.Api(timeout=TIMEOUT)
        entity = self._target.entity or api.default_entity
        return list(api.runs(f"{entity}/{self._target.project}", {"name": run.id}))

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        """Do nothing yet. The status is taken from the run's note when the run is finished."""

    def _finish(self, key: str) -> None:
        """Close an open run, which waits until the client has sent it all, and save its note. Raises RunGone."""
        run = self.runs[key]
        self.send_news(allow=TIMEOUT)
        exit_code = 1 if run.synced.get("status") == "FAILED" else 0
        finishing = _finish_in_background(self._open_runs.pop(key), exit_code)
        while not wait([finishing], TIMEOUT).done:
            if self._exists(run) is False:
                _abandoned_run_ids.add(run.id)
                super().discard(run)
                self.send_news()
                raise RunGone(run.id)
        finishing.result()
        self.save_note(run)

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        if run.key in self._open_runs:
            self._finish(run.key)
        self._delete_run(run)
        super().discard(run)

    def _delete_run(self, run: NotedRun) -> None:
        """Delete a run's offline folders, or the run on the server."""
        if self._offline_folder:
            for folder in self._offline_folder.glob(f"offline-run-*-{run.id}"):
                shutil.rmtree(folder)
            return
        for server_run in self._find_on_server(run):
            server_run.delete()
        self.send_news(allow=TIMEOUT)

    def flush(self) -> None:
        """Finish the open runs whose trials have ended, if this pass has written nothing to them.

        A run that was written to in this pass stays open, since more of its logged values may follow.
        """
        idle_keys = [key for key in self._open_runs if key not in self._used_in_this_pass]
        for key in idle_keys:
            if self.runs[key].synced.get("status") not in ("RUNNING", "SCHEDULED"):
                self._finish(key)
        self._used_in_this_pass.clear()

    def close(self) -> None:
        gone: RunGone | None = None
        for key in list(self._open_runs):
            try:
                self._finish(key)
            except RunGone as error:
                gone = error
        if not _abandoned_run_ids:  # it would wait for them. The client's process ends with this one anyway
            wandb.teardown()
        self._scratch.cleanup()
        if gone:
            raise gone

    def erase(self) -> None:
        for run in self.runs.values():
            if run.key != PARENT_KEY and not run.discarded:
                self._delete_run(run)
        super().erase()
        with contextlib.suppress(OSError):
            if self._offline_folder and not any(self._offline_folder.glob("offline-run-*")):
                shutil.rmtree(self._offline_folder)  # what is left is the client's own logs and links


def _finish_in_background(client_run: "wandb.Run", exit_code: int) -> Future[None]:
    """Finish a run on a thread that can be abandoned, which those of an executor cannot."""
    finishing: Future[None] = Future()

    def finish() -> None:
        try:
            client_run.finish(exit_code=exit_code)
        except Exception as error:
            finishing.set_exception(error)
        else:
            finishing.set_result(None)

    threading.Thread(target=finish, name="wandb-finish", daemon=True).start()
    return finishing


def _legal_name(name: str) -> str:
    """Return a name that clashes neither with our step nor with W&B's own names, which begin with an underscore."""
    return f"metrics/{name}" if name.startswith("_") or name == STEP_METRIC else name
