"""Defines the Adapter for TensorBoard: a folder of event files for each trial, with its scalars and its axes."""

import contextlib
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from orchestrator.core.values import format_value
from orchestrator.store.backends.local import LocalFiles
from orchestrator.tracking.adapter import PARENT_KEY, Job, Point, SendNews, Status, TrackedRun
from orchestrator.tracking.notes import NotedRun, NotingAdapter

NOTES_FOLDER = ".notes"
MAX_OPEN_WRITERS = 128  # each has a file and a thread
MAX_NAME_BYTES = 150
MAX_PARAM_LENGTH = 500
FLOAT32_MAX = 3.4028234e38  # TensorBoard's scalars have 32 bits


class TensorBoardAdapter(NotingAdapter):
    """Writes event files. A run's note is saved at the end of a pass, once its events are on the disk."""

    name = "tensorboard"

    def __init__(self, job: Job, send_news: SendNews) -> None:
        self._sweep_folder = Path(job.uri)
        super().__init__(job, send_news, LocalFiles(self._sweep_folder), NOTES_FOLDER)
        self._writers: dict[str, EventFileWriter] = {}  # by the run's key, the least recently used first
        self._unsaved: dict[str, NotedRun] = {}

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, object], tags: Mapping[str, str]) -> None:
        self._unsaved[run.key] = run
        events: list[Event] = []
        if params and not run.steps:  # TensorBoard reads only a run's first hparams
            events.append(_hparams_event(params, self._run_folder(run).name))
        events += [_scalar_event(point) for point in points]
        if not events:
            return
        writer = self._writer(run)
        for event in events:
            writer.add_event(event)
        if len(self._writers) > MAX_OPEN_WRITERS:
            least_recent_key = next(iter(self._writers))
            self._writers.pop(least_recent_key).close()
        self.send_news()

    def _writer(self, run: NotedRun) -> EventFileWriter:
        """Return a run's writer, opened if need be, and make it the most recently used."""
        writer = self._writers.pop(run.key, None)
        if writer is None:
            writer = EventFileWriter(str(self._run_folder(run)), max_queue_size=10_000)
        self._writers[run.key] = writer
        return writer

    def _run_folder(self, run: NotedRun) -> Path:
        """Return a run's folder, by whose name TensorBoard shows it.

        The name ends with the start of the run's id, since two sweeps of the same name may share the parent folder.
        """
        name = re.sub(r"[/\x00-\x1f]", "_", run.name)
        shortened = name.encode(errors="replace")[-MAX_NAME_BYTES:].decode(errors="ignore")
        return self._sweep_folder / f"{shortened} {run.id[:4]}"

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        """Do nothing, since TensorBoard's runs have no status."""

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        if run.key in self._writers:
            self._writers.pop(run.key).close()
        self._unsaved.pop(run.key, None)
        shutil.rmtree(self._run_folder(run), ignore_errors=True)
        super().discard(run)

    def flush(self) -> None:
        for key in self._unsaved.keys() & self._writers.keys():
            self._writers[key].flush()
        while self._unsaved:
            _, run = self._unsaved.popitem()
            self.save_note(run)

    def close(self) -> None:
        while self._writers:
            _, writer = self._writers.popitem()
            writer.close()

    def erase(self) -> None:
        for run in self.runs.values():
            if run.key != PARENT_KEY:
                shutil.rmtree(self._run_folder(run), ignore_errors=True)
        super().erase()
        with contextlib.suppress(OSError):  # another sweep's runs may be left in them
            (self._sweep_folder / NOTES_FOLDER).rmdir()
            self._sweep_folder.rmdir()


def _hparams_event(params: Mapping[str, object], run_name: str) -> Event:
    """Return the event for a run's params. Those that are neither numbers nor booleans are given as text."""
    values = {
        key: value if isinstance(value, bool | int | float) else format_value(value, MAX_PARAM_LENGTH)
        for key, value in params.items()
    }
    return Event(summary=hparams_pb(values, run_name))


def _scalar_event(point: Point) -> Event:
    """Return the event for one point. A value that is too large for 32 bits becomes infinite."""
    value = math.copysign(math.inf, point.value) if abs(point.value) > FLOAT32_MAX else point.value
    scalar = Summary.Value(tag=point.key.encode(errors="replace").decode(), simple_value=value)
    return Event(wall_time=point.time / 1000, step=point.step, summary=Summary(value=[scalar]))
