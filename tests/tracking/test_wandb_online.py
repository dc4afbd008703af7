"""W&B's real client, against a stand-in for its service in which runs get deleted."""

import contextlib
import shutil
import threading

import pytest
import wandb

from orchestrator.tracking import wandb as adapter
from orchestrator.tracking.adapter import Job
from orchestrator.tracking.writer import Writer
from tests.support.simulation import Simulation
from tests.support.wandb_service import WandbService

SPEC = {"space": {"params.x": [1, 2]}}


@pytest.fixture
def service(folder, monkeypatch):
    with contextlib.closing(WandbService()) as made:
        for name, value in (made.variables | {"HOME": str(folder.folder), "WANDB_ERROR_REPORTING": "false"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(adapter.CLIENT_SETTINGS, "init_timeout", 3)
        yield made
        made.deleted.clear()  # so that the client can finish a run that was abandoned
        wandb.teardown()
        adapter._abandoned_run_ids.clear()


@pytest.fixture
def simulation(folder):
    return Simulation(folder.folder / "runs", lambda params, step, state: params["x"] / step, steps=4, save_every=1)


def sync(simulation, on_news=lambda news: None):
    """Returns all that the writer has said, after it has said whether it is done."""
    said, finishing = {}, threading.Event()

    def send_news(**news):
        said.update(news)
        on_news(news)

    finishing.set()
    job = Job(store=str(simulation.folder), name="sim", uri="team/p", experiment="sim", tracker="wandb")
    Writer(job, send_news).run(finishing)
    return said


def steps_by_trial(service):
    return {run["name"][:3]: [x["trial_step"] for x in run["history"] if "loss" in x] for run in service.runs.values()}


def test_a_deleted_run_is_written_anew_and_so_is_all_once_the_notes_are_gone(service, simulation):
    simulation.run(SPEC, die_after=2)
    sync(simulation)
    service.delete(*service.runs)
    simulation.run(SPEC)
    for _ in range(2):
        said = sync(simulation)
        assert said["done"] and "error" not in said
        assert steps_by_trial(service) == {"x=1": [1, 2, 3, 4], "x=2": [1, 2, 3, 4]}
        for run_id in list(service.runs):
            service.delete(run_id)
        shutil.rmtree(simulation.folder / "sim/wandb")


@pytest.mark.long
def test_so_is_one_that_is_deleted_while_it_is_open(service, simulation, monkeypatch):
    def delete_the_first(news):
        if service.runs and not service.deleted:
            service.delete(*service.runs)

    monkeypatch.setattr(adapter, "TIMEOUT", 2)
    simulation.run(SPEC)
    assert sync(simulation, delete_the_first)["done"] and len(service.deleted) == 1
    assert steps_by_trial(service) == {"x=1": [1, 2, 3, 4], "x=2": [1, 2, 3, 4]}


def test_runs_that_are_refused_hold_up_no_other(service, simulation):
    service.refused_names = ["x=1", "x=2"]
    simulation.run({"space": {"params.x": [1, 2, 3]}})
    for _ in range(2):
        said = sync(simulation)
        assert not said["done"] and "not this one" in said["refused"]
        assert steps_by_trial(service) == {"x=3": [1, 2, 3, 4]}
    service.refused_names = []
    assert sync(simulation)["done"] and len(service.runs) == 3
