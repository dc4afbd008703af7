"""Writes a run to MLflow as a sweep would, reads it back and deletes it, for `sweep doctor`."""

import os
import time
import uuid

from orchestrator.core.errors import SweepError
from orchestrator.tracking.adapter import Job, Point
from orchestrator.tracking.mlflow.target import IMPATIENT, QUIET, Target


def try_tracker(target: Target, experiment: str) -> None:
    os.environ.update(QUIET | IMPATIENT | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "15"} | dict(os.environ))
    from orchestrator.tracking.mlflow.adapter import MlflowAdapter

    with target.write_lock():
        adapter = MlflowAdapter(Job("", "sweep doctor", target.uri, "", experiment, {}), lambda **news: None)
        run = adapter.open(uuid.uuid4().hex, time.time())[""]
        try:
            adapter.write(run, [Point("doctor", 1.0, int(time.time() * 1000), 0)], {}, {})
            adapter.put_text(run, "doctor.txt", "An artifact.")
            adapter.flush()
            if adapter.client.get_run(run.id).data.metrics != {"doctor": 1.0}:
                raise SweepError("A metric that it took cannot be read back.")
        finally:
            adapter.discard(run)
