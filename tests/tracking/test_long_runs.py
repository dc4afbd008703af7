"""Many logged values, servers that refuse things, and stores that have been copied."""

import contextlib
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.commands.delete import WeightsBeyondKeep, WholeSweep
from orchestrator.core.records import Log, Start, StateChange
from orchestrator.spec.settings import Tracking
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import TRACKERS, SweepStore
from orchestrator.tracking import logged_values, points
from orchestrator.tracking.mlflow.sinks import SqliteSink
from orchestrator.tracking.mlflow.target import Target
from orchestrator.tracking.mlflow.target import target as target_of
from orchestrator.tracking.targets import KINDS
from orchestrator.tracking.tracker import Trackers
from tests.support.simulation import Simulation
from tests.tracking.test_follower import follow, mirror, runs_of, target  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(points, "BATCH_SIZE", 150)


@pytest.fixture
def mlflow(target):  # noqa: F811
    return target


def free_surplus(results):
    """Delete from the store alone what an earlier run has kept beyond `checkpoints.keep`."""
    WeightsBeyondKeep(results.outcome, Tracking(), store_only=True).carry_out()


def log(folder, trial, steps, state=None):
    with contextlib.closing(Journal(SweepStore(str(folder), "sim"))) as journal:
        journal.emit(Start(trial, 0, 1, True, None, 0, "cpu", None))
        for step in steps:
            journal.emit(Log(step, {"x": step} | ({} if step % 100 else {"rare": 1}), step, trial))
        for record in [StateChange(trial, state, time=1)] if state else []:
            journal.emit(record)
        journal.finish() if state else journal.flush()


def steps_of(mlflow, folder, metric):
    client, _, (run,) = runs_of(mlflow.uri, folder.name)
    return sorted(point.step for point in client.get_metric_history(run.info.run_id, metric))


def test_writers_that_are_cut_short_send_each_value_once(tmp_path, mlflow, monkeypatch):
    trial = Simulation(tmp_path, lambda *_: 1, steps=1).run({}).best
    log(tmp_path, trial, range(600))
    log(tmp_path, trial, range(500, 1000))
    clock = iter(range(10**6))
    monkeypatch.setattr(logged_values, "time", type("Clock", (), {"monotonic": lambda: next(clock), "time": lambda: 1}))
    backlogs = []
    for limit in range(2, 40, 2):
        monkeypatch.setattr(logged_values, "SECONDS_PER_PASS", limit)
        backlogs.append(follow(tmp_path, mlflow).push(last=False))
        if not backlogs[-1]:
            break
    assert len(backlogs) > 2 and backlogs == sorted(backlogs, reverse=True)
    assert steps_of(mlflow, tmp_path, "x") == list(range(1000))


@pytest.mark.parametrize("most", [1, 7, 50])
def test_max_points_holds_at_every_moment_and_spans_the_curve(tmp_path, mlflow, most):
    trial = Simulation(tmp_path, lambda *_: 1, steps=1).run({}).best
    log(tmp_path, trial, range(400))
    mirror(tmp_path, mlflow, most)
    assert min(most // 2, 1) <= len(steps_of(mlflow, tmp_path, "x")) <= most // 2
    for steps, state in ((range(400, 700), "pruned"), (range(700, 1000), "completed")):
        log(tmp_path, trial, steps, state)
        mirror(tmp_path, mlflow, most)
        found = steps_of(mlflow, tmp_path, "x")
        assert (len(set(found)), len(found), found[-1]) == (most, most, steps[-1])
        assert max(b - a for a, b in zip([0, *found], found, strict=False)) <= 2 * steps.stop / most
    assert len(steps_of(mlflow, tmp_path, "rare")) == min(most, 10) and steps_of(mlflow, tmp_path, "loss") == [1]
    mirror(tmp_path, mlflow)
    assert steps_of(mlflow, tmp_path, "x") == list(range(1000))


def test_an_old_and_strict_server_holds_up_no_other_trial(tmp_path, mlflow, monkeypatch):
    def log_batch(client, run, metrics, params, tags=(), real=MlflowClient.log_batch):
        if any(len(x.value) > 500 for x in params) or any(len(x.value) > 5000 for x in tags):
            raise MlflowException("too long", INVALID_PARAMETER_VALUE)
        if any((x.key, x.value) == ("params.x", "4") for x in params):
            raise MlflowException("not this one")
        real(client, run, metrics, params, tags)

    def curve(params, *_):
        assert params["x"] != 9, "long " * 2000
        return params["x"]

    def forbidden(*_):
        raise MlflowException("deleting needs more rights")

    news, spec = [], {"params": {"x": 0, "long": "y" * 900}, "checkpoints.keep": 1}
    with monkeypatch.context() as patch:
        patch.setattr(SqliteSink, "knows_schema", lambda _: False)
        patch.setattr(MlflowClient, "log_batch", log_batch)
        for module in ("adapter", "connection"):  # as on a server
            patch.setattr(f"orchestrator.tracking.mlflow.{module}.local_artifacts", lambda _: None)
        patch.setattr(LocalArtifactRepository, "delete_artifacts", forbidden)
        for values in ([4, 9, 3], [4, 9, 3, 2]):
            free_surplus(Simulation(tmp_path, curve, steps=1, logs=True).run({**spec, "space": {"params.x": values}}))
            assert len(mirror(tmp_path, mlflow, say=lambda **said: news.extend(said)).refused) == 1
    states = {
        x.data.params.get("params.x"): x.data.tags.get("sweep.state") for x in runs_of(mlflow.uri, tmp_path.name)[2]
    }
    assert states == {None: None, "9": "failed", "3": "completed", "2": "completed"}
    assert (news.count("refused"), news.count("undeleted")) == (2, 1)
    assert not mirror(tmp_path, mlflow).refused and len(runs_of(mlflow.uri, tmp_path.name)[2]) == 4


def test_a_batch_that_is_refused_once_is_sent_later(tmp_path, mlflow, monkeypatch):
    def write(sink, run, metrics, *rest, real=SqliteSink.write):
        if any(x.key == "x" for x in metrics):
            raise MlflowException("503")
        real(sink, run, metrics, *rest)

    trial = Simulation(tmp_path, lambda *_: 1, steps=1).run({}).best
    log(tmp_path, trial, range(100))
    with monkeypatch.context() as patch:
        patch.setattr(SqliteSink, "write", write)
        first = mirror(tmp_path, mlflow)
    log(tmp_path, trial, range(100, 110), "completed")
    first.push(last=True)
    mirror(tmp_path, mlflow)
    assert first.refused and steps_of(mlflow, tmp_path, "x") == list(range(110))


def test_a_backlog_that_lasts_is_mentioned_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("orchestrator.tracking.tracker.BACKLOG_WARNING_AFTER", -1)
    (tracker,) = Trackers(Tracking(), SweepStore(str(tmp_path), "s")).all
    for backlog in (0, 5000, 6000):
        tracker._log_news({"backlog": backlog})
    assert caplog.text.count("behind") == 1 and "5,000 logged values" in caplog.text


def test_each_tracker_that_the_store_names_has_its_kind():
    assert tuple(KINDS) == tuple(kind.target_class.name for kind in KINDS.values()) == TRACKERS


def test_databricks_gets_a_path():
    assert [Target("databricks").experiment(x) for x in ("a", "/Users/b")] == ["/Shared/a", "/Users/b"]


def weights(uri, experiment):
    """Of each sweep there, by the place of its store: the artifact folders of the runs that have weights."""
    _, parents, runs = runs_of(uri, experiment)
    folders = [(x.data.tags["mlflow.parentRunId"], Path(local_file_uri_to_path(x.info.artifact_uri))) for x in runs]
    return {
        Path(x.data.tags["sweep.store"]).parent: [
            y for own, y in folders if own == x.info.run_id and (y / "checkpoint").exists()
        ]
        for x in parents
    }


def test_deleting_a_copy_lists_only_runs_of_its_own(tmp_path, mlflow):
    def lists_runs(name):
        items = WholeSweep(SweepStore(str(tmp_path / name), "sim"), Tracking(), store_only=False).items
        return any("its runs" in item for item in items)

    Simulation(tmp_path / "original", lambda *_: 1.0, steps=1).run({})
    mirror(tmp_path / "original", mlflow, experiment=tmp_path.name)
    for name in ("copy", "moved"):
        shutil.copytree(tmp_path / "original", tmp_path / name)
    assert lists_runs("original") and not lists_runs("copy")
    mirror(tmp_path / "copy", mlflow, experiment=tmp_path.name)
    shutil.rmtree(tmp_path / "original")
    assert lists_runs("copy") and lists_runs("moved")


@pytest.mark.parametrize("shared", [False, True], ids=["database inside", "one for both"])
def test_a_copied_or_moved_store_is_its_own(tmp_path, mlflow, shared):
    def run(folder, *values):
        chosen = mlflow if shared else target_of(Tracking(), str(folder))
        simulation = Simulation(folder, lambda params, *_: params["x"], steps=1, logs=True)
        free_surplus(simulation.run({"space": {"params.x": list(values)}, "checkpoints.keep": 1}))
        mirror(folder, chosen, experiment=tmp_path.name)
        return weights(chosen.uri, tmp_path.name)

    original, copy, moved = (tmp_path / name for name in ("100%41?", "a #copy", "moved%20"))
    (kept,) = run(original, 3)[original]
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns(".*"))  # as `cp -r runs/*` does
    specs = {x: x.read_text() for x in original.rglob("spec.yaml")}
    (better,) = run(copy, 3, 2)[copy]
    assert (kept / "checkpoint/state").exists() and (shared or better.is_relative_to(copy))
    assert specs == {x: x.read_text() for x in specs}
    copy.rename(moved)
    found = run(moved, 3, 2, 1)
    assert found.keys() == {moved, *[original] * shared} and len(found[moved]) == 1
    assert run(original, 3)[original] == [kept] and len(list(tmp_path.iterdir())) == 2
