"""Follows one sweep's ledger into a tracker. It works out what is new, and an Adapter writes that.

Each run keeps a note of how much of the ledger it holds, so a pass that was cut short, or an empty tracker,
needs no other state.
"""

import contextlib
import dataclasses
import json
import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.core import ranking, records
from orchestrator.core.history import ENDED, History, TrialRecord
from orchestrator.core.records import Record
from orchestrator.core.values import digest, flatten, is_number, show
from orchestrator.results.view import from_history
from orchestrator.spec.writing import to_yaml
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Adapter, Job, Point, Say, Status, TrackedRun

STATUS: dict[str, Status] = {"running": "RUNNING", "completed": "FINISHED", "finished": "FINISHED"}
STATUS |= {"failed": "FAILED", "diverged": "FAILED"}
MOST_COPIES = 50  # checkpoints of one trial, so that their list fits a tag
SLOWEST_UPLOAD = 5e6  # bytes a second that the driver will wait for


@dataclass
class _Pending:
    """What the ledger has for one trial. Points and uploads carry the number of their record."""

    records: int = 0
    points: list[tuple[int, Point]] = field(default_factory=list)
    uploads: dict[str, int] = field(default_factory=dict)
    latest: dict[str, tuple[int, float]] = field(default_factory=dict)  # the step and value of each metric
    floors: dict[str, int] = field(default_factory=dict)  # those steps, before the latest start
    params: dict[str, tuple[int, str]] = field(default_factory=dict)
    void: tuple[int, int] = (0, 0)  # the last record that took reports back, and the last that took logs back too

    def take(self, record: Record, first_params: dict[str, Any]) -> None:
        self.records += 1
        if isinstance(record, records.Report | records.Log):
            if self.records > self.void[isinstance(record, records.Log)]:
                self.add(record.metrics, record.step, record.time)
        elif isinstance(record, records.Artifact):
            self.uploads[record.name] = self.records
        elif isinstance(record, records.Params):
            self.params = {name: (self.records, value) for name, value in record.values.items()} | self.params
        elif isinstance(record, records.Retraction) and self.records > self.void[0]:
            self.void = self.records, self.records if record.restarted else self.void[1]
        elif isinstance(record, records.Start):
            self.floors = {name: step for name, (step, _) in self.latest.items()}
            if change := record.change:
                for step, params in ((0, first_params), (change["step"], change["params"])):
                    self.add({f"pbt/{key}": x for key, x in params.items() if is_number(x)}, step, record.time)

    def add(self, metrics: dict[str, float], step: int, when: float) -> None:
        for name, value in metrics.items():
            if step > self.floors.get(name, -1) and (step, value) != self.latest.get(name):  # a resume repeats steps
                self.latest[name] = step, value
                self.points.append((self.records, Point(name, float(value), when, step)))


def _key(trial: TrialRecord) -> str:
    """A refreshed trial gets a new run, since a tracker cannot forget a curve."""
    return f"{trial.id}.{len(trial.asides)}" if trial.asides else trial.id


class Follower:
    def __init__(self, store: SweepStore, adapter: Adapter, job: Job, say: Say) -> None:
        self.store, self.adapter, self.job, self.say = store, adapter, job, say
        self.reader, self.history, self.count = store.reader(), History(), 0
        self.pending: dict[str, _Pending] = defaultdict(_Pending)
        self.runs: dict[str, TrackedRun] = {}  # by _key, and the sweep's own under ""
        self._replaced: list[tuple[TrialRecord, _Pending, str]] = []  # by a refresh, with the sweep that has them now
        self._saved = 0, 0.0  # the records and the time at which the run ids were last written

    def push(self, last: bool) -> None:
        new = self.reader.read()
        touched = dict.fromkeys(filter(None, map(self._take, new)))
        if not self.history.runs:
            return
        if not self.runs:
            self.runs = self.adapter.open(self.history.runs[0].uid, self.history.runs[0].time)
        began = any(isinstance(record, records.Run) for record in new)
        objectives = [ranking.Objective(**objective) for objective in self.history.runs[-1].objective]
        while self._replaced:
            self._push_replaced(*self._replaced.pop(0), objectives)
        for name in self.history.trials if began else touched:
            if self.history.trials[name].starts:
                self._push_trial(self.history.trials[name], self.pending[name], objectives)
        if last or began:
            self._push_sweep(self.runs[""], last)
        self.adapter.flush()
        if last or (self.count > self._saved[0] and time.monotonic() - self._saved[1] > 2 + len(self.runs) / 1000):
            self._saved = self.count, time.monotonic()
            state: dict[str, object] = {
                "stamp": self.job.stamp,
                "records": self.count if last else None,
                **self.adapter.place(),
            }
            current = {x.id: run.id for x in self.history.trials.values() if (run := self.runs.get(_key(x)))}
            state |= {"parent": self.runs[""].id, "runs": current}
            self.store.files.write(f"{self.store.name}/{self.adapter.name}.json", json.dumps(state).encode())

    def _take(self, record: Record) -> str | None:
        """Gives the trial that the record is about."""
        if isinstance(record, records.Refresh):
            old = self.history.trials[record.id]
            self._replaced.append((old, self.pending.pop(record.id), record.aside))
        self.history.apply(record)
        self.count += 1
        if isinstance(record, records.Run | records.RunEnd | records.Pin | records.Note | records.Refresh):
            return None
        self.pending[record.id].take(record, self.history.trials[record.id].params)
        return record.id

    def _without_retracted(self, trial: TrialRecord, pending: _Pending) -> _Pending:
        """Points that were sent are not kept, so the ledger is read again."""
        own: list[Record] = []
        for record in self.store.reader().read()[: self.count]:
            if getattr(record, "id", None) == trial.id and not isinstance(record, records.Note):
                own.clear() if isinstance(record, records.Refresh) else own.append(record)
        again = _Pending(void=pending.void)
        for record in own:
            again.take(record, trial.params)
        return again

    def _push_replaced(
        self, trial: TrialRecord, pending: _Pending, aside: str, objectives: list[ranking.Objective]
    ) -> None:
        """Its run stays, out of the sort by score. Its files have moved, so none is sent."""
        if trial.starts and not (_key(trial) in self.runs and self.runs[_key(trial)].synced.get("aside")):
            pending.uploads, pending.records = {}, pending.records + 1
            self._push_trial(dataclasses.replace(trial, checkpoints={}), pending, objectives, aside)

    def _push_trial(
        self, trial: TrialRecord, pending: _Pending, objectives: list[ranking.Objective], aside: str | None = None
    ) -> None:
        key = _key(trial)
        if pending.void[0] > (self.runs[key].synced.get("records", 0) if key in self.runs else 0) and not aside:
            pending = self.pending[trial.id] = self._without_retracted(trial, pending)
            if key in self.runs:  # a tracker cannot forget a curve
                self.adapter.discard(self.runs.pop(key))
        run = self.runs[key] = self.runs.get(key) or self.adapter.create(key, trial.spans[0].start)
        synced, report = run.synced, (standing := ranking.standing(trial, objectives)).report
        # Trackers sort by a metric's last value, so the score has a key of its own. NaN sorts last.
        scores, cut_short = standing.scores(objectives), standing.reach != ranking.WHOLE and trial.state == "pruned"
        if aside or cut_short or standing.tier:
            scores = dict.fromkeys(scores, math.nan)
        done, step = synced.get("records", 0), synced.get("step", -1)
        points, pending.points = [point for number, point in pending.points if number > done], []
        if (pending.records, digest(scores)) == (done, synced.get("scores")):
            return
        if report and digest(scores) != synced.get("scores"):
            step = max(report.step, step + 1)
            points += [Point(f"best/{name}", value, report.time, step) for name, value in scores.items()]
        params = {name: value for name, (number, value) in pending.params.items() if number > done}
        if params or not synced:
            ours = {key: x for key, x in flatten(trial.config).items() if x not in (None, {}, [])} | trial.params
            params = {f"logged/{name}" if name in ours else name: value for name, value in params.items()}
            params |= {} if synced else ours
        if not synced:  # a param cannot change, and may be cut, so the whole configuration is an artifact too
            self.adapter.put_text(run, "config.yaml", to_yaml(trial.config, flow=False))
        if names := [name for name, number in pending.uploads.items() if number > done]:
            with self._local(self.store.trial_folder(trial.id, "artifacts")) as folder:
                for name in (name for name in names if (folder / name).exists()):  # an empty folder was not stored
                    self.adapter.put(run, folder / name)
        best = report.weights if report and report.weights in trial.checkpoints else None
        copies = self._push_checkpoints(trial, run, best)
        status = "SCHEDULED" if trial.reason == "scheduler" else STATUS.get(trial.state, "KILLED")
        if status != synced.get("status", "RUNNING"):
            self.adapter.set_status(run, status, trial.spans[-1].end or time.time())
        tags = {"sweep.state": "stale" if aside else trial.state, "sweep.device": trial.device, "sweep.aside": aside}
        if trial.changes:
            tags["sweep.values_changed_at"] = ", ".join(str(change["step"]) for change in trial.changes)
        if trial.error or synced.get("status") == "FAILED":
            tags["sweep.error"] = trial.error or ""
        if copies or synced.get("copies"):
            tags["sweep.checkpoint"] = self.store.files.address(self.store.checkpoint(trial.id, best)) if best else ""
        run.synced = {
            "records": pending.records,
            "scores": digest(scores),
            "step": step,
            "copies": copies,
            "status": status,
        } | ({"aside": True} if aside else {})
        self.adapter.write(run, points, params, tags)

    def _push_checkpoints(self, trial: TrialRecord, run: TrackedRun, best: str | None) -> list[list[str]]:
        """The weights of the score are `checkpoint`, and any others that are kept lie under `checkpoints`."""
        kept = [
            x.weights for x in trial.reports if x.weights and x.weights in trial.checkpoints and trial.state in ENDED
        ]
        wanted = [[name, "checkpoint" if name == best else f"checkpoints/{name}"] for name in kept]
        wanted, have = sorted(wanted, key=lambda item: item[0] == best)[-MOST_COPIES:], run.synced.get("copies", [])
        for _, path in (item for item in have if item not in wanted):
            self.adapter.delete(run, path)
        for name, path in (item for item in wanted if item not in have):
            # If it was dropped meanwhile, the next pass learns of that.
            with (
                contextlib.suppress(FileNotFoundError, shutil.Error),
                self._local(self.store.checkpoint(trial.id, name)) as folder,
            ):
                self.adapter.put(run, folder, path)
        return wanted

    def _push_sweep(self, run: TrackedRun, last: bool) -> None:
        latest, results = self.history.runs[-1], from_history(self.store, self.history)
        self.adapter.put_text(run, "spec.yaml", to_yaml(latest.spec))
        for path in self.job.attach if last else []:
            self.adapter.put(run, Path(path))
        tags = {
            "sweep.best": results.best or ("" if len(self.history.runs) > 1 else None),
            "sweep.store": self.store.address,
            "ray.job_id": latest.job,
            "sweep.git": latest.git,
        }
        if best := results.ranking.best:
            tags["sweep.best_score"] = show(results.score(best.losses))
        elif len(self.history.runs) > 1:
            tags["sweep.best_score"] = ""
        self.adapter.write(run, [], {}, tags)
        state = latest.end.state if latest.end else "stopped" if last else "running"
        self.adapter.set_status(run, STATUS.get(state, "KILLED"), latest.end.time if latest.end else time.time())

    @contextlib.contextmanager
    def _local(self, folder: str) -> Iterator[Path]:
        """A folder of the store on this machine. The driver is told to allow for its size."""
        self.say(allow=2 * sum(self.store.files.list(folder).values()) / SLOWEST_UPLOAD)
        with tempfile.TemporaryDirectory() as scratch:
            if not (path := self.store.files.local(folder)):
                self.store.files.download(folder, path := Path(scratch))
            yield path
