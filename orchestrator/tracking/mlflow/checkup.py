"""Tests that MLflow can be written to, for `sweep doctor`."""

import time
import uuid

from orchestrator.core.errors import SweepError
from orchestrator.tracking.adapter import PARENT_KEY, Job, Point, ignore_news
from orchestrator.tracking.mlflow.environment import FAIL_FAST, QUIET, set_defaults
from orchestrator.tracking.mlflow.target import Target
from orchestrator.tracking.points import to_milliseconds


def try_tracker(target: Target, experiment: str) -> None:
    """Write a run as a sweep would, read it back and delete it. Whatever goes wrong is raised."""
    set_defaults(QUIET | FAIL_FAST | {"MLFLOW_HTTP_REQUEST_TIMEOUT": "15"})
    from orchestrator.tracking.mlflow.adapter import MlflowAdapter  # MLflow reads some of those at its import

    job = Job(store="", name="sweep doctor", uri=target.uri, experiment=experiment)
    with target.write_lock():
        adapter = MlflowAdapter(job, ignore_news)
        run = adapter.open(uid=uuid.uuid4().hex, started=time.time())[PARENT_KEY]
        try:
            point = Point(key="doctor", value=1.0, time=to_milliseconds(time.time()), step=0)
            adapter.write(run, points=[point], params={}, tags={})
            adapter.put_text(run, "doctor.txt", "An artifact.")
            adapter.flush()
            if adapter.connection.client.get_run(run.id).data.metrics != {"doctor": 1.0}:
                raise SweepError("A metric that it took cannot be read back.")
        finally:
            adapter.discard(run)
