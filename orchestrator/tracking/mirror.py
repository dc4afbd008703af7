"""Brings one sweep's MLflow runs in line with its ledger.

Each run's `sweep.synced` tag says how much of the ledger it holds, so a pass that was cut short, or an
empty database, needs no other state.
"""

import contextlib
import json
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow.entities import Metric

from orchestrator.core import ranking
from orchestrator.core.history import ENDED, SCHEDULER, History, Record, TrialRecord
from orchestrator.core.ranking import Objective
from orchestrator.core.values import digest, flatten, is_number, show
from orchestrator.results.view import from_history
from orchestrator.spec.writing import to_yaml
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.artifacts import Artifacts, local_folder
from orchestrator.tracking.database import open_client
from orchestrator.tracking.names import legal
from orchestrator.tracking.sinks import ClientSink, Sink, SqliteSink
from orchestrator.tracking.target import Target

STATUS = {"running": "RUNNING", "completed": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
SWEEP_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
LONGEST_VALUE = 6000
MOST_COPIES = 50  # checkpoints of one trial, so that their list fits a tag
QUICK = 0.5  # seconds for one call
SLOWEST_UPLOAD = 5e6  # bytes a second that the driver will wait for


@dataclass
class _Run:
    """One trial's run: what the ledger has for it, and what MLflow has."""

    records: int = 0
    points: list[tuple[int, Metric]] = field(default_factory=list)  # with the number of the record
    uploads: dict[str, int] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)  # the latest of each metric
    floors: dict[str, int] = field(default_factory=dict)  # the same, before the latest start
    id: str = ""
    artifact_uri: str = ""
    synced: dict[str, Any] = field(default_factory=dict)

    def note(self, metrics: dict[str, Any], step: int, when: float) -> None:
        for name, value in metrics.items():
            if step > self.floors.get(name, -1) and step != self.steps.get(name):  # a resume repeats steps
                self.steps[name] = step
                self.points.append((self.records, Metric(legal(name), float(value), int(when * 1000), step)))


class Mirror:
    def __init__(self, store: SweepStore, target: Target, job: dict[str, Any], say: Callable[..., None]) -> None:
        self.store, self.target, self.job, self.say = store, target, job, say
        self.client = open_client(target)
        self.reader, self.history = store.reader(), History()
        self.runs: dict[str, _Run] = {}
        self.count = 0
        self.parent: _Run | None = None
        self._saved = 0, 0.0  # the records and the time at which the run ids were last written
        self._tags = {legal(name): value[:LONGEST_VALUE] for name, value in job["tags"].items()}

    def _timed(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        result = function(*arguments, **options)
        self.say(quick=time.monotonic() - started < QUICK)
        return result

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return self._timed(getattr(self.client, method), *arguments, **options)

    def _artifacts(self, run: _Run) -> Artifacts:
        return Artifacts(run.artifact_uri, self.target.uri, self._timed)

    def _to_upload(self, folder: str) -> contextlib.AbstractContextManager[Path]:
        """A folder of the store on this machine. The driver is told to allow for its size."""
        self.say(allow=2 * sum(self.store.files.list(folder).values()) / SLOWEST_UPLOAD)
        return local_folder(self.store.files, folder)

    def push(self, last: bool) -> None:
        records = self.reader.read()
        touched = dict.fromkeys(self._take(record) for record in records)
        if not self.history.runs:
            return
        if self.parent is None:
            self._find_runs()
        objectives = [Objective(**objective) for objective in self.history.runs[-1]["objective"]]
        for name in self.history.trials if "run" in touched else touched:
            if name in self.runs and self.history.trials[name].starts:
                self._push_trial(self.history.trials[name], self.runs[name], objectives)
        if last or "run" in touched:
            self._push_parent(last)
        self.sink.flush()
        if last or (self.count > self._saved[0] and time.monotonic() - self._saved[1] > 2 + len(self.runs) / 1000):
            self._saved = self.count, time.monotonic()
            assert self.parent
            state = {"stamp": self.job["stamp"], "records": self.count if last else None, "uri": self.target.shown}
            state |= {"experiment": self.experiment, "parent": self.parent.id}
            state |= {"runs": {name: run.id for name, run in self.runs.items() if run.id}}
            self.store.files.write(f"{self.store.name}/mlflow.json", json.dumps(state).encode())

    def _take(self, record: Record) -> str:
        self.history.apply(record)
        self.count += 1
        if "id" not in record:
            return str(record["kind"])
        run = self.runs.setdefault(record["id"], _Run())
        run.records += 1
        if record["kind"] in ("report", "log"):
            run.note(record["metrics"], record["step"], record["time"])
        elif record["kind"] == "artifact":
            run.uploads[record["name"]] = run.records
        elif record["kind"] == "start":
            run.floors = dict(run.steps)
            if change := record.get("change"):
                first = self.history.trials[record["id"]].params
                for step, params in ((0, first), (change["step"], change["params"])):
                    run.note({f"pbt/{key}": x for key, x in params.items() if is_number(x)}, step, record["time"])
        return str(record["id"])

    def _find_runs(self) -> None:
        experiment = self._call("get_experiment_by_name", self.job["experiment"])
        if experiment and experiment.lifecycle_stage != "active":
            self._call("restore_experiment", experiment.experiment_id)
        # The tag makes MLflow's UI open the table of runs, not its pages for traces.
        kind = {"mlflow.experimentKind": "custom_model_development"}
        if not experiment:
            created = self._call("create_experiment", self.job["experiment"], self.target.artifacts, kind)
            experiment = self._call("get_experiment", created)
        self.experiment = experiment.experiment_id
        direct = SqliteSink(self.target.database, experiment, self.say) if self.target.database else None
        self.sink: Sink = direct if direct and direct.knows_schema() else ClientSink(self._call, experiment)
        self.uid, parent, token = self.history.runs[0]["uid"], _Run(), None
        while True:
            query = f"tags.`sweep.uid` = '{self.uid}'"
            page = self._call("search_runs", [self.experiment], query, max_results=1000, page_token=token)
            for found in page:
                trial = found.data.tags.get("sweep.trial")
                run = self.runs.setdefault(trial, _Run()) if trial else parent
                run.id, run.artifact_uri = found.info.run_id, found.info.artifact_uri
                run.synced = json.loads(found.data.tags.get("sweep.synced", "{}"))
            if not (token := page.token):
                break
        if not parent.id:
            self._create(parent, self.store.name, self.history.runs[0]["time"], {})
        self.parent = parent

    def _create(self, run: _Run, name: str, started: float, tags: dict[str, Any]) -> None:
        tags = {
            **self._tags,
            **tags,
            "sweep.uid": self.uid,
            "sweep.name": self.store.name,
            "mlflow.source.name": "sweep",
        }
        run.id, run.artifact_uri = self.sink.create(name, int(started * 1000), tags)

    def _write(self, run: _Run, metrics: list[Metric], params: dict[str, Any], tags: dict[str, Any]) -> None:
        labels = {key: _text(value) for key, value in tags.items() if value is not None}
        self.sink.write(run.id, metrics, {legal(key): _text(value) for key, value in params.items()}, labels)

    def _push_trial(self, trial: TrialRecord, run: _Run, objectives: list[Objective]) -> None:
        assert self.parent
        synced, report = run.synced, ranking.standing(trial, objectives).report
        # MLflow sorts by a metric's last value, so the score has a key of its own. NaN sorts last.
        scores = {x.metric: report.metrics[x.metric] for x in objectives if report}
        scores = dict.fromkeys(scores, math.nan) if trial.state in ("diverged", "failed") else scores
        points = [point for number, point in run.points if number > synced.get("records", 0)]
        now = {
            "records": run.records,
            "scores": digest(scores),
            "step": synced.get("step", -1),
            "copies": synced.get("copies", []),
        }
        if now["records"] == synced.get("records") and now["scores"] == synced.get("scores"):
            run.points = []
            return
        if not run.id:
            family = {"sweep.trial": trial.id, "mlflow.parentRunId": self.parent.id}
            self._create(run, trial.id, trial.spans[0].start, family)
        if report and now["scores"] != synced.get("scores"):
            now["step"] = max(report.step, now["step"] + 1)
            points += [
                Metric(legal(f"best/{x}"), value, int(report.time * 1000), now["step"]) for x, value in scores.items()
            ]
        params = {}
        if not synced:  # a param cannot change, and is cut, so the whole configuration is an artifact too
            params = {
                key: value for key, value in flatten(trial.config).items() if value not in (None, {}, [])
            } | trial.params
            self._artifacts(run).put_text("config.yaml", to_yaml(trial.config, flow=False))
        self._push_uploads(trial, run)
        now["copies"] = self._push_checkpoints(trial, run, report.weights if report else None)
        status = "SCHEDULED" if trial.reason == SCHEDULER else STATUS.get(trial.state, "KILLED")
        if status != synced.get("status", "RUNNING"):
            self.sink.set_status(run.id, status, int((trial.spans[-1].end or time.time()) * 1000))
        run.synced = now | {"status": status}
        tags = {"sweep.state": trial.state, "sweep.device": trial.device, "sweep.synced": json.dumps(run.synced)}
        if trial.error or synced.get("status") == "FAILED":
            tags["sweep.error"] = (trial.error or "")[-LONGEST_VALUE:]
        if run.synced["copies"] or synced.get("copies"):
            kept = (
                report and report.weights in trial.checkpoints and self.store.checkpoint(trial.id, report.weights or "")
            )
            tags["sweep.checkpoint"] = self.store.files.address(kept) if kept else ""
        self._write(run, points, params, tags)
        run.points = []

    def _push_uploads(self, trial: TrialRecord, run: _Run) -> None:
        if names := [name for name, number in run.uploads.items() if number > run.synced.get("records", 0)]:
            with self._to_upload(self.store.trial_folder(trial.id, "artifacts")) as folder:
                for name in names:
                    if (folder / name).exists():  # an empty folder leaves nothing in the store
                        self._artifacts(run).put(folder / name)

    def _push_checkpoints(self, trial: TrialRecord, run: _Run, best: str | None) -> list[list[str]]:
        """The weights of the score are `checkpoint`, and any others that are kept lie under `checkpoints`."""
        kept = [
            x.weights for x in trial.reports if x.weights and x.weights in trial.checkpoints and trial.state in ENDED
        ]
        wanted = [[name, "checkpoint" if name == best else f"checkpoints/{name}"] for name in kept]
        wanted = sorted(wanted, key=lambda item: item[0] == best)[-MOST_COPIES:]
        have = run.synced.get("copies", [])
        for _, path in (item for item in have if item not in wanted):
            self._artifacts(run).delete(path)
        for name, path in (item for item in wanted if item not in have):
            with (
                contextlib.suppress(FileNotFoundError, shutil.Error),  # dropped meanwhile: the next pass learns of it
                self._to_upload(self.store.checkpoint(trial.id, name)) as folder,
            ):
                self._artifacts(run).put_checkpoint(folder, path)
        return wanted

    def _push_parent(self, last: bool) -> None:
        assert self.parent
        latest, results = self.history.runs[-1], from_history(self.store, self.history)
        self._artifacts(self.parent).put_text("spec.yaml", to_yaml(latest["spec"]))
        for path in self.job.get("attach", []) if last else []:
            self._artifacts(self.parent).put(Path(path))
        tags = {"sweep.best": results.best, "sweep.store": self.store.address, "ray.job_id": latest["job"]}
        tags |= {"mlflow.source.git.commit": latest["git"], **self._tags}
        if best := results.ranking.best:
            tags["sweep.best_score"] = show(results.score(best.losses))
        self._write(self.parent, [], {}, tags)
        end = latest.get("end", {"state": "stopped" if last else "running", "time": time.time()})
        self.sink.set_status(self.parent.id, SWEEP_STATUS[end["state"]], int(end["time"] * 1000))


def _text(value: Any) -> str:
    return (json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value))[:LONGEST_VALUE]
