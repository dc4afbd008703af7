"""Follows one sweep's store into a tracker. It works out what is new, and an Adapter writes that.

Each run keeps a note of how many of its trial's records it holds, so a pass that was cut short, or an empty tracker,
needs no other state. Scores, states and reports go first, and logged values take what time is left.
"""

import contextlib
import dataclasses
import json
import math
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import FULL_RUN, score_trial
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.core.values import digest, flatten, format_value
from orchestrator.outcomes.sweep_outcome import from_history
from orchestrator.spec.writing import to_yaml
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking import naming, ownership
from orchestrator.tracking.adapter import NAME, Adapter, Job, Point, Refused, Say, Status, TrackedRun
from orchestrator.tracking.points import Feed, unsent

STATUS: dict[str, Status] = {"running": "RUNNING", "completed": "FINISHED", "finished": "FINISHED"}
STATUS |= {"failed": "FAILED", "diverged": "FAILED"}
MOST_COPIES = 50  # checkpoints of one trial, so that their list fits a tag
SLOWEST_UPLOAD = 5e6  # bytes a second that the driver will wait for
LOGS_FOR = 3.0  # seconds in one pass


def _key(trial: TrialRecord, refreshes: int | None = None) -> str:
    """A refreshed trial gets a new run, since a tracker cannot forget a curve."""
    refreshes = len(trial.archived_sweeps) if refreshes is None else refreshes
    return f"{trial.id}.{refreshes}" if refreshes else trial.id


def _logs_done(run: TrackedRun) -> int:
    return int(run.synced.get("logs", run.synced.get("records", 0)))


class Follower:
    def __init__(self, store: SweepStore, adapter: Adapter, job: Job, say: Say) -> None:
        self.store, self.adapter, self.job, self.say = store, adapter, job, say
        self.reader, self.history, self.uid = store.reader(), History(), ""
        self.runs: dict[str, TrackedRun] = {}  # by _key, and the sweep's own under ""
        self.refused: set[tuple[str, str]] = set()  # what has been left out of which run. A new follower tries again
        self._feeds: dict[str, Feed] = {}
        self._seen: dict[str, int] = {}  # how many records each trial had in the last pass
        self._behind: dict[str, None] = {}  # the trials with logged values to send, in the order of their turns
        self._shown = 0, False  # how many runs of the sweep the parent has seen, and whether their end
        self._saved = 0, 0.0  # the records and the time at which the run ids were last written
        self._asides: dict[str, History] = {}
        self._axes: list[str] = []

    def push(self, last: bool) -> int:
        """Gives about how many logged values are still to go."""
        history = self.history = self.reader.read()
        if not history.runs:
            return 0
        if not self.runs:
            self.uid, self.runs = ownership.open_runs(self.adapter, self.store, history)
            self.adapter.write(
                self.runs[""], [], {}, {"sweep.store": self.store.address, "sweep.host": platform.node()}
            )
        if len(history.runs) != self._shown[0]:
            self._seen, self._axes = {}, naming.varied_keys(history.runs[-1])  # the objective may be another too
        for trial in history.trials.values():
            if self._seen.get(key := _key(trial)) != trial.count:
                self._push_changed(trial)
                self._seen[key] = trial.count
        if self._shown != (len(history.runs), last):
            self._push_sweep(self.runs[""], last)
            self._shown = len(history.runs), last
        backlog = self._push_some_logs()
        self.adapter.flush()
        if last and not backlog:
            self.adapter.close()
        if last or (history.count > self._saved[0] and time.monotonic() - self._saved[1] > 2 + len(self.runs) / 1000):
            self._saved, whole = (history.count, time.monotonic()), last and not backlog and not self.refused
            current = {x.id: run.id for x in history.trials.values() if (run := self.runs.get(_key(x)))}
            state = {"stamp": self.job.stamp, "records": history.count if whole else None, **self.adapter.place()}
            ids = {"uid": self.uid, "parent": self.runs[""].id, "runs": current}
            self.store.files.write(f"{self.store.name}/{self.adapter.name}.json", json.dumps(state | ids).encode())
        return backlog

    @contextlib.contextmanager
    def _unless_refused(self, trial: TrialRecord, what: str) -> Iterator[None]:
        try:
            yield
        except (Refused, StoreDamaged) as error:
            self.refused.add((_key(trial), what))
            self.say(refused=f"the {what} of trial {trial.id}: {error}"[:400])

    def _push_changed(self, trial: TrialRecord) -> None:
        with self._unless_refused(trial, "run"):
            for refreshes, aside in enumerate(trial.archived_sweeps):
                run = self.runs.get(_key(trial, refreshes))
                if not (run and run.synced.get("aside")):
                    self._push_replaced(trial.id, _key(trial, refreshes), aside)
            if trial.starts and (_key(trial), "run") not in self.refused:
                self._push_trial(trial, _key(trial))
                self._behind[trial.id] = None

    def _push_replaced(self, name: str, key: str, aside: str) -> None:
        """Its run stays, out of the sort by score. Its files have moved, so none is sent."""
        if aside not in self._asides:
            self._asides[aside] = SweepStore(self.store.location, aside).history()
        if (old := self._asides[aside].trials.get(name)) and old.starts:
            self._push_trial(dataclasses.replace(old, checkpoints={}, artifacts={}, count=old.count + 1), key, aside)
            self._feeds.pop(key, None)
        elif run := self.runs.get(key):  # that sweep has been deleted
            self.adapter.discard(run)
            del self.runs[key]

    def _feed(self, key: str) -> Feed:
        most = self.runs[key].synced.get("most") if self.runs[key].synced else self.job.max_points
        return self._feeds.get(key) or self._feeds.setdefault(key, Feed(self.store.metrics, most))

    def _is_outdated(self, run: TrackedRun, trial: TrialRecord) -> bool:
        """It has reports that were taken back, or fewer logged values than are wanted now and no room for more."""
        synced, limit = run.synced, self.job.max_points or math.inf
        thinned = synced.get("most") and unsent(trial, 0) > synced["most"]
        went_on = "filled" in synced and unsent(trial, synced["filled"])
        return bool(trial.void_reports > synced.get("records", 0) or went_on or (thinned and synced["most"] < limit))

    def _push_trial(self, trial: TrialRecord, key: str, aside: str | None = None) -> None:
        objectives = [Objective(**objective) for objective in self.history.runs[-1].objective]
        if key in self.runs and not aside and self._is_outdated(self.runs[key], trial):
            self.adapter.discard(self.runs[key])  # a tracker cannot forget a curve
            del self.runs[key]
            self._feeds.pop(key, None)
        ranked, title = not aside and trial.id in self.history.runs[-1].trials, naming.run_name(trial, self._axes)
        run = self.runs[key] = self.runs.get(key) or self.adapter.create(key, trial.spans[0].start, title)
        synced, report = run.synced, (standing := score_trial(trial, objectives)).report
        # Trackers sort by a metric's last value, so the score has a key of its own. NaN sorts last.
        scores, cut_short = standing.scores(objectives), standing.reach != FULL_RUN and trial.state == "pruned"
        if aside or cut_short or standing.tier:
            scores = dict.fromkeys(scores, math.nan)
        done, step = synced.get("records", 0), synced.get("step", -1)
        listing = digest([ranked, title])
        if (trial.count, digest(scores), done) == (done, synced.get("scores"), synced.get("files", done)):
            if listing == synced.get("listing"):
                return
        points = self._feed(key).reports(trial, done, lambda name: self.adapter.last_step(run, name))
        if report and digest(scores) != synced.get("scores"):
            step = max(report.step, step + 1)
            points += [Point(f"best/{name}", value, int(report.time * 1000), step) for name, value in scores.items()]
        params = {name: value for name, (number, value) in trial.logged_params.items() if number > done}
        if params or not synced:
            ours = {key: x for key, x in flatten(trial.config).items() if x not in (None, {}, [])} | trial.params
            params = {f"logged/{name}" if name in ours else name: value for name, value in params.items()}
            params |= {} if synced else ours
        best = report.weights if report and report.weights in trial.checkpoints else None
        note = synced | {"files": synced.get("files", done), "logs": _logs_done(run)}
        if (key, "files") not in self.refused:
            with self._unless_refused(trial, "files"):
                note |= {"copies": self._push_files(trial, run, note["files"], best), "files": trial.count}
        status = "SCHEDULED" if trial.reason == "scheduler" else STATUS.get(trial.state, "KILLED")
        if status != synced.get("status", "RUNNING"):
            self.adapter.set_status(run, status, trial.spans[-1].end or time.time())
        tags = {"sweep.state": "stale" if aside else trial.state, "sweep.device": trial.device, "sweep.aside": aside}
        if listing != synced.get("listing"):  # one that has left the space keeps the name that it had there
            tags |= {"sweep.ranked": str(ranked), NAME: title if ranked else None}
        if trial.origin or synced.get("shared"):
            origin, note["shared"] = trial.origin, True
            tags["sweep.shared"] = f"{trial.shared_steps} steps from {origin['donor']}" if origin else ""
        if trial.changes:
            tags["sweep.values_changed_at"] = ", ".join(str(change["step"]) for change in trial.changes)
        if trial.error or synced.get("status") == "FAILED":
            tags["sweep.error"] = trial.error or ""
        if note.get("copies") or synced.get("copies") or note["files"] < trial.count or not self.adapter.keeps_files:
            tags["sweep.checkpoint"] = self.store.files.address(self.store.checkpoint(trial.id, best)) if best else ""
        note |= {"records": trial.count, "scores": digest(scores), "step": step, "status": status, "listing": listing}
        run.synced = note | ({"aside": True} if aside else {}) | ({} if synced else {"most": self.job.max_points})
        self.adapter.write(run, points, params, tags)

    def _push_some_logs(self) -> int:
        deadline = time.monotonic() + LOGS_FOR
        for name in list(self._behind):
            if time.monotonic() > deadline:
                break
            del self._behind[name]
            trial = self.history.trials[name]
            if _key(trial) in self.runs and not {(_key(trial), "run"), (_key(trial), "logs")} & self.refused:
                with self._unless_refused(trial, "logs"):
                    self._behind |= {} if self._push_logs(trial, deadline) else {name: None}
        behind = [trial for name in self._behind if _key(trial := self.history.trials[name]) in self.runs]
        waiting = [x for x in behind if x.parts or x.logs]
        return sum(max(unsent(trial, _logs_done(self.runs[_key(trial)])), 1) for trial in waiting)

    def _push_logs(self, trial: TrialRecord, deadline: float) -> bool:
        """False if some are left for the next pass."""
        run, over = self.runs[key := _key(trial)], trial.state in (*ENDED, "failed")
        fills = over and run.synced.get("most") and "filled" not in run.synced and (trial.parts or trial.logs)
        try:
            if fills or unsent(trial, _logs_done(run)):
                feed = self._feed(key)
                feed.reports(trial, trial.count, lambda _: -1)  # so that it knows them
                for points, through in feed.logs(trial, _logs_done(run)):
                    self._send(run, points, logs=max(through, _logs_done(run)))
                    if time.monotonic() > deadline and through < (
                        trial.logs[-1].number if trial.logs else trial.parts[-1].last
                    ):
                        return False
            if fills:
                for points in feed.rest(trial):
                    self._send(run, points)
                self._send(run, [], filled=trial.count)
        except StoreDamaged:
            if self.store.reader().read().trials[trial.id].parts == trial.parts:
                raise
            return False  # the driver has merged that file meanwhile
        if over:
            self._feeds.pop(key, None)
        return True

    def _send(self, run: TrackedRun, points: list[Point], **note: int) -> None:
        self.say()
        before, run.synced = run.synced, run.synced | note
        try:
            self.adapter.write(run, points, {}, {})
        except Refused:
            run.synced = before  # or the trial's next write would say that these have arrived
            raise

    def _push_files(self, trial: TrialRecord, run: TrackedRun, done: int, best: str | None) -> list[list[str]]:
        """The weights of the score are `checkpoint`, and any others that are kept lie under `checkpoints`."""
        if not self.adapter.keeps_files:
            return []
        if not done:  # a param cannot change, and may be cut, so the whole configuration is an artifact too
            self.adapter.put_text(run, "config.yaml", to_yaml(trial.config, flow=False))
        if names := [name for name, number in trial.artifacts.items() if number > done]:
            with self._local(self.store.trial_folder(trial.id, "artifacts")) as folder:
                for name in (name for name in names if (folder / name).exists()):  # an empty folder was not stored
                    self.adapter.put(run, folder / name)
        kept = [x.weights for x in trial.reports if x.weights in trial.checkpoints] if trial.state in ENDED else []
        if any(x.fork for x in trial.checkpoints.values()) and not self._keeps_all_reports():
            kept = [x for x in kept if x in (best, trial.reports[-1].weights)]  # the others are held for branches
        wanted = [[name, "checkpoint" if name == best else f"checkpoints/{name}"] for name in kept if name]
        wanted, have = sorted(wanted, key=lambda item: item[0] == best)[-MOST_COPIES:], run.synced.get("copies", [])
        for _, path in (item for item in have if item not in wanted):
            try:
                self.adapter.delete(run, path)
            except Refused as error:  # that takes more rights than writing, and some servers never do it
                self.say(undeleted=str(error)[:300])
        for name, path in (item for item in wanted if item not in have):
            # If it was dropped meanwhile, the next pass learns of that.
            with (
                contextlib.suppress(FileNotFoundError, shutil.Error),
                self._local(self.store.checkpoint(trial.id, name)) as folder,
            ):
                self.adapter.put(run, folder, path)
        return wanted

    def _keeps_all_reports(self) -> bool:
        return flatten(self.history.runs[-1].spec).get("checkpoints.save") == "all"

    def _push_sweep(self, run: TrackedRun, last: bool) -> None:
        latest, results = self.history.runs[-1], from_history(self.store, self.history)
        try:
            self.adapter.put_text(run, "spec.yaml", to_yaml(latest.spec))
            for path in self.job.attach if last else []:
                self.adapter.put(run, Path(path))
        except Refused as error:
            self.refused.add(("", "files"))
            self.say(refused=f"the files of the parent run: {error}"[:400])
        tags = {
            "sweep.best": results.best or ("" if len(self.history.runs) > 1 else None),
            "ray.job_id": latest.job,
            "sweep.git": latest.git,
        }
        if best := results.ranking.best:
            tags["sweep.best_score"] = format_value(results.score(best.losses))
        elif len(self.history.runs) > 1:
            tags["sweep.best_score"] = ""
        self.adapter.write(run, [], {}, tags)
        with contextlib.suppress(Refused):  # it takes the right to edit the experiment, and the runs are whole without
            scores = [f"best/{objective.metric}" for objective in results.objectives]
            self.adapter.show_table(self._axes, scores, ascending=results.objectives[0].sign > 0)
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
