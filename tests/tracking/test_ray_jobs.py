"""MLflow's runs name their Ray jobs, and a job's log leads to MLflow."""

import json
import logging

import pytest

from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import Target
from orchestrator.tracking.tracker import Tracker
from tests.support.simulation import Simulation
from tests.tracking.test_follower import follow, mirror, runs_of


def enter_job(monkeypatch, name):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": name}}))


def test_each_run_names_the_jobs_that_ran_it_whenever_it_is_written(tmp_path, monkeypatch):
    target = Target(f"sqlite:///{tmp_path}/mlflow.db")
    simulation = Simulation(tmp_path, lambda params, step, state: {"loss": params["x"]}, steps=2)
    enter_job(monkeypatch, "first")
    simulation.run({"space": {"params.x": [1, 2, 3]}}, die_after=3)
    mirror(tmp_path, target, experiment="live")
    enter_job(monkeypatch, "second")
    simulation.run({"space": {"params.x": [1, 2, 3]}})
    mirror(tmp_path, target, experiment="live")
    monkeypatch.delenv("RAY_JOB_CONFIG_JSON_ENV_VAR")
    simulation.run({"space": {"params.x": [1, 2, 3, 4]}})

    for experiment in ("live", "afterwards"):
        mirror(tmp_path, target, experiment=experiment)
        _, parents, trials = runs_of(target.uri, experiment)
        assert {
            run.data.params.get("params.x"): (run.data.tags.get("ray.job_id"), run.data.tags.get("ray.job_ids"))
            for run in parents + trials
        } == {
            None: ("second", "first, second"),
            "1": ("first", None),
            "2": ("second", "first, second"),
            "3": ("second", None),
            "4": (None, None),
        }

    news = []
    follow(tmp_path, target, experiment="live", say=lambda **told: news.append(told)).push(last=False)
    assert {"page": SweepStore(str(tmp_path), "sim").tracked()["page"]} in news


@pytest.mark.parametrize(
    ("uri", "lines"),
    [
        ("https://me:secret@mlflow.test/team/?key=k", ["MLflow's table of sim: https://mlflow.test/team/#/t"]),
        ("sqlite:///m.db", ["MLflow's table of sim, while `sweep ui STORE/sim` runs: http://127.0.0.1:5000/#/t"]),
        ("databricks", []),
    ],
)
def test_a_jobs_log_gives_the_table_once_and_without_credentials(tmp_path, monkeypatch, caplog, uri, lines):
    enter_job(monkeypatch, "job")
    tracker = Tracker(Target(uri), Tracking(), SweepStore(str(tmp_path), "sim"))
    with caplog.at_level(logging.INFO, "orchestrator"):
        tracker._log_news({"page": "/#/t"})
        tracker._log_news({"page": "/#/t"})
    assert [line.replace(str(tmp_path), "STORE") for line in caplog.messages] == lines
