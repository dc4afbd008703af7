"""The follower's Adapter for TensorBoard: a folder of event files for each trial, with its scalars and its axes."""

import contextlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from orchestrator.core.values import format_value
from orchestrator.store.backends.files import LocalFiles
from orchestrator.tracking.adapter import Job, Point, Say, Status, TrackedRun
from orchestrator.tracking.notes import NotedRun, NotingAdapter

NOTES = ".notes"
MOST_OPEN = 128  # files, each with a thread
LONGEST_NAME = 150  # bytes
LARGEST = 3.4028234e38  # its scalars have 32 bits


class TensorBoardAdapter(NotingAdapter):
    name = "tensorboard"

    def __init__(self, job: Job, say: Say) -> None:
        self._home = Path(job.uri)
        super().__init__(job, say, LocalFiles(self._home), NOTES)
        self._writers: dict[str, EventFileWriter] = {}  # the least recently used first
        self._unsaved: dict[str, NotedRun] = {}

    def _path(self, run: NotedRun) -> Path:
        """A run is known by its folder's name. Two sweeps of one name may share the folder above."""
        name = re.sub(r"[/\x00-\x1f]", "_", run.name).encode(errors="replace")[-LONGEST_NAME:].decode(errors="ignore")
        return self._home / f"{name} {run.id[:4]}"

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        self._unsaved[run.key] = run
        events = [Event(wall_time=x.time / 1000, step=x.step, summary=Summary(value=[_scalar(x)])) for x in points]
        if params and not run.steps:  # it reads only a run's first
            values = {
                key: x if isinstance(x, bool | int | float) else format_value(x, 500) for key, x in params.items()
            }
            events.insert(0, Event(summary=hparams_pb(values, self._path(run).name)))
        if not events:
            return
        writer = self._writers.pop(run.key, None) or EventFileWriter(str(self._path(run)), max_queue_size=10_000)
        self._writers[run.key] = writer
        for event in events:
            writer.add_event(event)
        if len(self._writers) > MOST_OPEN:
            self._writers.pop(next(iter(self._writers))).close()
        self.say()

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        pass

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        if writer := self._writers.pop(run.key, None):
            writer.close()
        self._unsaved.pop(run.key, None)
        shutil.rmtree(self._path(run), ignore_errors=True)
        super().discard(run)

    def flush(self) -> None:
        for key in self._unsaved.keys() & self._writers.keys():
            self._writers[key].flush()
        while self._unsaved:
            self.save(self._unsaved.popitem()[1])

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def erase(self) -> None:
        for run in (x for x in self.runs.values() if x.key):
            shutil.rmtree(self._path(run), ignore_errors=True)
        super().erase()
        with contextlib.suppress(OSError):
            (self._home / NOTES).rmdir()
            self._home.rmdir()


def _scalar(point: Point) -> Any:
    value = point.value if not abs(point.value) > LARGEST else point.value * float("inf")
    return Summary.Value(tag=point.key.encode(errors="replace").decode(), simple_value=value)
