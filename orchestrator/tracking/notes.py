"""Keeps a note of what each run holds in a file, for a tracker that cannot be asked what it holds."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.core.values import digest
from orchestrator.store.backends.protocol import Files
from orchestrator.tracking.adapter import PARENT_KEY, Job, Point, SendNews, Tags, TrackedRun

READER_THREADS = 16
ID_LENGTH = 16


@dataclass
class NotedRun(TrackedRun):
    """A run with the facts that would otherwise be read back from the tracker. Its file stores these fields by name."""

    key: str = ""
    name: str = ""
    steps: dict[str, int] = field(default_factory=dict)  # the last step that was sent of each metric
    generation: int = 0  # how many runs under this key were discarded before it
    discarded: bool = False


class NotingAdapter:
    """The base of an Adapter that keeps a small file for each run. It takes no artifacts, and saves no table.

    A subclass defines `send`, and calls `save_note` once the tracker has all that the note says.
    """

    keeps_files = False

    def __init__(self, job: Job, send_news: SendNews, files: Files, notes_root: str) -> None:
        """The notes go to `files`, in a folder under `notes_root` that has the sweep's uid as its name."""
        self.job = job
        self.send_news = send_news
        self.runs: dict[str, NotedRun] = {}  # by key, the discarded ones too
        self._files = files
        self._notes_root = notes_root
        self._uid = ""
        self._steps_at_open: dict[str, dict[str, int]] = {}  # by the run's id

    @property
    def _notes_folder(self) -> str:
        return f"{self._notes_root}/{self._uid}"

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, object], tags: Mapping[str, str]) -> None:
        """Give the tracker more of a trial's run."""
        raise NotImplementedError

    def new_id(self, key: str, generation: int) -> str:
        """Return the id for a new run."""
        return digest([self._uid, key, generation], ID_LENGTH)

    def save_note(self, run: NotedRun) -> None:
        """Write a run's file."""
        file_name = "sweep" if run.key == PARENT_KEY else run.key
        self._files.write(f"{self._notes_folder}/{file_name}.json", json.dumps(vars(run)).encode())

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        self._uid = uid
        paths = [f"{self._notes_folder}/{name}" for name in self._files.list(self._notes_folder)]
        with ThreadPoolExecutor(READER_THREADS) as pool:
            noted_runs = [NotedRun(**json.loads(note)) for note in pool.map(self._files.read, paths) if note]
        self.runs = {run.key: run for run in noted_runs}
        self.runs.setdefault(PARENT_KEY, NotedRun(id=""))
        self._steps_at_open = {run.id: dict(run.steps) for run in self.runs.values()}
        return {key: run for key, run in self.runs.items() if not run.discarded}

    def last_step(self, run: TrackedRun, metric: str) -> int:
        return self._steps_at_open.get(run.id, {}).get(metric, -1)

    def create(self, key: str, started: float, name: str) -> TrackedRun:
        generation = self.runs[key].generation + 1 if key in self.runs else 0
        run = NotedRun(id=self.new_id(key, generation), key=key, name=name, generation=generation)
        self.runs[key] = run
        self.save_note(run)
        return run

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, object], tags: Tags) -> None:
        assert isinstance(run, NotedRun)
        if run.key != PARENT_KEY:
            self.send(run, points, params, {key: value for key, value in tags.items() if value is not None})
            for point in sorted(points, key=lambda point: point.step):
                if point.step > run.steps.get(point.key, -1):
                    run.steps[point.key] = point.step
        elif "sweep.store" in tags:  # the parent run exists only as a note of where it was written from
            run.synced = {"store": tags["sweep.store"], "host": tags["sweep.host"]}
            self.save_note(run)

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        run.discarded = True
        self.save_note(run)

    def models(self) -> None:
        return None

    def erase(self) -> None:
        self._files.delete(self._notes_folder)

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        pass

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        pass

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        pass

    def delete(self, run: TrackedRun, path: str) -> None:
        pass

    def location(self) -> dict[str, str]:
        return {"uri": self.job.uri}
