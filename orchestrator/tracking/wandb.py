"""The follower's Adapter for W&B, through its client: one run for each trial, in a group that has the sweep's name."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb

from orchestrator.core.values import digest, json_safe
from orchestrator.store.backends.files import LocalFiles, open_files
from orchestrator.tracking.adapter import NAME, Job, Point, Say, Status, TrackedRun
from orchestrator.tracking.notes import NotedRun, NotingAdapter

STEP = "trial_step"  # W&B drops a value whose own step goes back, and logs are sent after reports
MOST_OPEN = 64
PATIENCE = 30  # seconds, for a run to start or to end
LONGEST_TAG = 64
# The writer's machine, code and output say nothing of a trial.
SETTINGS: dict[str, Any] = {"console": "off", "silent": True, "save_code": False, "disable_git": True}
SETTINGS |= {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False, "init_timeout": PATIENCE}
THE_USERS_OWN_RUN = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_CONFIG_PATHS", "WANDB_SERVICE")


class WandbAdapter(NotingAdapter):
    """A run's note is saved when the run is finished, since only then is the client known to have sent it all."""

    name = "wandb"

    def __init__(self, job: Job, say: Say, entity: str | None, project: str, offline: Path | None) -> None:
        if offline:
            super().__init__(job, say, LocalFiles(offline), ".notes")
        else:
            super().__init__(job, say, open_files(job.store), f"{job.name}/wandb/.notes/{digest(job.uri)}")
        self._entity, self._project, self._offline = entity, project, offline
        self._scratch = tempfile.TemporaryDirectory(prefix="sweep-wandb-", ignore_cleanup_errors=True)
        self._open: dict[str, Any] = {}  # the least recently used first
        self._touched: set[str] = set()
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for name in THE_USERS_OWN_RUN:
            os.environ.pop(name, None)

    def _client(self, run: NotedRun) -> Any:
        self._touched.add(run.key)
        if not (client := self._open.pop(run.key, None)):
            if len(self._open) >= MOST_OPEN:
                self._finish(next(iter(self._open)))
            self.say(allow=PATIENCE)
            client = wandb.init(
                entity=self._entity,
                project=self._project,
                dir=self._offline.parent if self._offline else self._scratch.name,  # it adds `wandb` itself
                id=run.id,
                name=run.name,
                group=self.job.name,
                job_type="trial",
                tags=[f"{key}={value}"[:LONGEST_TAG] for key, value in self.job.tags.items()],
                mode="offline" if self._offline else "online",
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(**SETTINGS),
            )
            client.define_metric(STEP, hidden=True)
            client.define_metric("*", step_metric=STEP)
        self._open[run.key] = client
        return client

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        client = self._client(run)
        if params:
            client.config.update(
                json_safe({_legal(key): value for key, value in params.items()}), allow_val_change=True
            )
        if tags.get(NAME, run.name) != run.name:
            client.name = run.name = tags[NAME]
        for step, own in itertools.groupby(points, key=lambda point: point.step):
            client.log({_legal(point.key): point.value for point in own} | {STEP: step})
        if facts := {key.replace(".", "/"): value for key, value in tags.items() if key != NAME}:
            client.summary.update(facts | {"sweep/trial": run.key.partition(".")[0]})
        self.say()

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        """It follows from the note, when the run is finished."""

    def _finish(self, key: str) -> None:
        self.say(allow=PATIENCE)
        self._open.pop(key).finish(exit_code=int(self.runs[key].synced.get("status") == "FAILED"))
        self.save(self.runs[key])

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        if run.key in self._open:
            self._finish(run.key)
        self._remove(run)
        super().discard(run)

    def _remove(self, run: NotedRun) -> None:
        if self._offline:
            for folder in self._offline.glob(f"offline-run-*-{run.id}"):
                shutil.rmtree(folder)
            return
        api = wandb.Api(timeout=PATIENCE)
        for found in api.runs(f"{self._entity or api.default_entity}/{self._project}", {"name": run.id}):
            found.delete()
        self.say(allow=PATIENCE)

    def flush(self) -> None:
        """A trial that has ended may have logs left to send, so its run stays open until a pass has brought none."""
        for key in [x for x in self._open if x not in self._touched]:
            if self.runs[key].synced.get("status") not in ("RUNNING", "SCHEDULED"):
                self._finish(key)
        self._touched.clear()

    def close(self) -> None:
        for key in list(self._open):
            self._finish(key)
        wandb.teardown()
        self._scratch.cleanup()

    def erase(self) -> None:
        for run in (x for x in self.runs.values() if x.key and not x.discarded):
            self._remove(run)
        super().erase()
        with contextlib.suppress(OSError):
            if self._offline and not any(self._offline.glob("offline-run-*")):
                shutil.rmtree(self._offline)  # what is left is the client's own logs and links


def _legal(name: str) -> str:
    """Names with a leading underscore are W&B's own."""
    return f"metrics/{name}" if name.startswith("_") or name == STEP else name
