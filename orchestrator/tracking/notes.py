"""The part of an Adapter that keeps the follower's notes, for a tracker that cannot be asked what it holds."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.core.values import digest
from orchestrator.store.backends.files import Files
from orchestrator.tracking.adapter import Job, Point, Say, TrackedRun


@dataclass
class NotedRun(TrackedRun):
    key: str = ""
    name: str = ""
    steps: dict[str, int] = field(default_factory=dict)  # the last of each metric
    generation: int = 0  # how many runs of this trial were discarded before it
    discarded: bool = False


class NotingAdapter:
    """Each run has a small file, which is written once the tracker has what it says. Files of trials stay out."""

    keeps_files = False

    def __init__(self, job: Job, say: Say, files: Files, folder: str) -> None:
        self.job, self.say, self._files, self._root = job, say, files, folder
        self.runs: dict[str, NotedRun] = {}
        self._held: dict[str, dict[str, int]] = {}

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        self.uid, self._folder = uid, f"{self._root}/{uid}"
        with ThreadPoolExecutor(16) as pool:
            notes = pool.map(self._files.read, [f"{self._folder}/{name}" for name in self._files.list(self._folder)])
            self.runs = {run.key: run for run in (NotedRun(**json.loads(note)) for note in notes if note)}
        self.runs.setdefault("", NotedRun("", ""))
        self._held = {run.id: dict(run.steps) for run in self.runs.values()}
        return {key: run for key, run in self.runs.items() if not run.discarded}

    def last_step(self, run: TrackedRun, metric: str) -> int:
        return self._held.get(run.id, {}).get(metric, -1)

    def create(self, trial: str, started: float, name: str) -> TrackedRun:
        generation = self.runs[trial].generation + 1 if trial in self.runs else 0
        run = self.runs[trial] = NotedRun(
            digest([self.uid, trial, generation], 16), "", {}, trial, name, {}, generation
        )
        self.save(run)
        return run

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        assert isinstance(run, NotedRun)
        if run.key:
            self.send(run, points, params, {key: value for key, value in tags.items() if value is not None})
            run.steps |= {
                x.key: x.step for x in sorted(points, key=lambda x: x.step) if x.step > run.steps.get(x.key, -1)
            }
        elif "sweep.store" in tags:
            run.synced = {"store": tags["sweep.store"], "host": tags["sweep.host"]}
            self.save(run)

    def send(self, run: NotedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def save(self, run: NotedRun) -> None:
        self._files.write(f"{self._folder}/{run.key or 'sweep'}.json", json.dumps(vars(run)).encode())

    def discard(self, run: TrackedRun) -> None:
        assert isinstance(run, NotedRun)
        run.discarded = True
        self.save(run)

    def erase(self) -> None:
        self._files.delete(self._folder)

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        pass

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        pass

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        pass

    def delete(self, run: TrackedRun, path: str) -> None:
        pass

    def place(self) -> dict[str, str]:
        return {"uri": self.job.uri}
